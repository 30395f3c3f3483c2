//! What calibration remembers of each tensor. Its size does not depend on the number of samples.

use std::collections::{HashMap, HashSet};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_tensor::Tensor;

use super::histogram::Histogram;
use crate::{
    Parts,
    accuracy::HIGHEST_MASK,
    encoding::Range,
    graph::{Graph, Value},
    ops::Op,
};

/// The range with a mask of minus infinity or the lowest float taken for a number that has usable steps.
pub(super) fn with_moderate_mask(range: Range) -> Range {
    const ONLY_A_MASK: f32 = -1e9;
    const MODERATE: f32 = -131_072.0;
    if range.low <= ONLY_A_MASK { range.within(Range::new(MODERATE, f32::MAX)) } else { range }
}

#[derive(Clone)]
pub(super) struct Seen {
    pub range: Range,
    pub histogram: Option<Histogram>,
    /// Of a tensor on the way to an output: the range of each of its parts.
    pub part_ranges: Vec<Range>,
    /// Of a Softmax: the lowest of the largest scores of the rows that were not wholly masked.
    pub lowest_peak: f32,
    /// Of a layer with weights: the sum over all samples of the mean of each input channel.
    channel_sums: Vec<f64>,
}

/// The values of which more than the range is kept.
#[derive(Default)]
pub(super) struct Detail {
    pub histograms: HashSet<Value>,
    pub parts: HashMap<Value, Parts>,
}

#[derive(Clone, Default)]
pub(super) struct Observations {
    pub samples: usize,
    seen: Vec<Option<Seen>>,
}

impl Observations {
    /// Runs one sample.
    pub fn of(g: &Graph, inputs: &[Tensor], detail: &Detail) -> Result<Self> {
        Ok(Self::watching(g, inputs, detail, &[])?.0)
    }

    /// The same, with the tensors of the `watched` values, which are in order, followed by the outputs.
    pub fn watching(g: &Graph, inputs: &[Tensor], detail: &Detail, watched: &[Value]) -> Result<(Self, Vec<Tensor>)> {
        let (mut seen, mut tensors) = (vec![None::<Seen>; g.size()], Vec::new());
        let outputs = g.run_with(inputs, |value, operands| {
            let result = g.compute(value, &operands)?;
            let mut own = Seen {
                range: Range::EMPTY,
                histogram: None,
                part_ranges: Vec::new(),
                lowest_peak: f32::INFINITY,
                channel_sums: Vec::new(),
            };
            let width = operands[0].shape().last().copied().unwrap_or(1);
            match (g.op(value), g.operands(value).first().and_then(|first| seen[first.index()].as_ref())) {
                // Reading these would spell out every transpose.
                (Some(Op::Repeat(_) | Op::Reshape(_) | Op::Transpose(_)), Some(source)) => own.range = source.range,
                _ => {
                    let numbers = result.floats();
                    check_finite(g, value, &numbers)?;
                    own.range = with_moderate_mask(Range::of(&numbers));
                    own.histogram = detail.histograms.contains(&value).then(|| Histogram::of(&numbers));
                    if let Some(parts) = detail.parts.get(&value) {
                        own.part_ranges = part_ranges(parts, &numbers);
                    }
                }
            }
            match g.op(value) {
                Some(Op::Softmax(_)) => own.lowest_peak = lowest_peak(&operands[0].floats(), width),
                Some(op) if op.has_weights() => own.channel_sums = channel_means(&operands[0].floats(), width),
                _ => {}
            }
            seen[value.index()] = Some(own);
            tensors.extend(watched.contains(&value).then(|| result.clone()));
            Ok(result)
        })?;
        Ok((Self { samples: 1, seen }, [tensors, outputs].concat()))
    }

    pub fn add(&mut self, other: Self) {
        if self.samples == 0 {
            return *self = other;
        }
        self.samples += other.samples;
        for (own, more) in self.seen.iter_mut().flatten().zip(other.seen.iter().flatten()) {
            own.range = own.range.union(more.range);
            own.part_ranges.iter_mut().zip(&more.part_ranges).for_each(|(own, more)| *own = own.union(*more));
            own.lowest_peak = own.lowest_peak.min(more.lowest_peak);
            own.histogram.iter_mut().zip(&more.histogram).for_each(|(own, more)| own.add(more));
            own.channel_sums.iter_mut().zip(&more.channel_sums).for_each(|(sum, more)| *sum += more);
        }
    }

    pub fn get(&self, value: Value) -> Option<&Seen> {
        self.seen.get(value.index())?.as_ref()
    }

    /// The mean of each input channel of a layer.
    pub fn input_means(&self, layer: Value) -> Option<Vec<f32>> {
        Some(self.get(layer)?.channel_sums.iter().map(|sum| (sum / self.samples as f64) as f32).collect())
    }
}

fn check_finite(g: &Graph, value: Value, numbers: &[f32]) -> Result<()> {
    let is_bad = |x: &f32| x.is_nan() | (*x == f32::INFINITY);
    if !numbers.iter().fold(false, |found, x| found | is_bad(x)) {
        return Ok(());
    }
    let what = if numbers.iter().any(|x| x.is_nan()) { "NaN" } else { "infinity" };
    let fix = "Remove that sample, or prepare it as the model expects. No range can hold such a value.";
    let finding = Finding::error(Code::CalibrationInvalid, format!("it holds {what}"), fix);
    Err(Error::new(ErrorKind::BadInput, [g.origin(value).blame(finding)]))
}

fn part_ranges(parts: &Parts, numbers: &[f32]) -> Vec<Range> {
    let mut ranges = vec![Range::EMPTY; parts.count()];
    for (part, &number) in parts.labels().into_iter().zip(numbers) {
        ranges[part] = ranges[part].union(Range::new(number, number));
    }
    ranges
}

fn lowest_peak(scores: &[f32], width: usize) -> f32 {
    scores
        .chunks(width)
        .map(|row| Range::of(row).high)
        .filter(|&peak| peak > HIGHEST_MASK)
        .fold(f32::INFINITY, f32::min)
}

fn channel_means(values: &[f32], width: usize) -> Vec<f64> {
    let mut sums = vec![0.0; width];
    values.chunks(width).for_each(|pixel| sums.iter_mut().zip(pixel).for_each(|(sum, x)| *sum += x));
    sums.into_iter().map(|sum: f32| f64::from(sum) * width as f64 / values.len() as f64).collect()
}
