//! What calibration remembers of each tensor. Its size does not depend on the number of samples.

use std::collections::{HashMap, HashSet};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_tensor::{Range, Tensor};

use super::histogram::Histogram;
use crate::accuracy::{HIGHEST_MASK, Parts};

/// The range with a mask of minus infinity or the lowest float taken for a number that leaves a usable scale.
pub(super) fn with_moderate_mask(range: Range) -> Range {
    const ONLY_A_MASK: f32 = -1e9;
    const MODERATE: f32 = -131_072.0;
    if range.low <= ONLY_A_MASK {
        range.within(Range::new(MODERATE, f32::MAX))
    } else {
        range
    }
}

#[derive(Clone)]
pub(crate) struct Statistics {
    pub range: Range,
    pub(super) histogram: Option<Histogram>,
    /// For a tensor on the way to an output: the range of each of its parts.
    pub part_ranges: Vec<Range>,
    /// For a Softmax: the lowest of the largest scores of the rows that were not wholly masked.
    pub lowest_peak: f32,
    /// For a layer with weights: the sum over all samples of the mean of each input channel.
    channel_sums: Vec<f64>,
}

/// The values of which more than the range is kept.
#[derive(Default)]
pub(crate) struct Detail {
    pub(super) histograms: HashSet<Value>,
    pub parts: HashMap<Value, Parts>,
    /// The values whose tensors a run hands back.
    pub watched: HashSet<Value>,
}

/// What one sample gave.
pub(crate) struct Run {
    pub observations: Observations,
    pub watched: HashMap<Value, Tensor>,
    pub outputs: Vec<Tensor>,
}

#[derive(Clone, Default)]
pub(crate) struct Observations {
    pub samples: usize,
    statistics: Vec<Option<Statistics>>,
}

impl Observations {
    /// Runs one sample.
    pub fn run(g: &Graph, inputs: &[Tensor], detail: &Detail) -> Result<Run> {
        let mut observations = Self {
            samples: 1,
            statistics: vec![None; g.size()],
        };
        let mut watched = HashMap::new();
        let outputs = g.run_with(inputs, |value, operands| {
            let result = g.compute(value, &operands)?;
            observations.statistics[value.index()] =
                Some(observations.measure(g, value, &operands[0], &result, detail)?);
            if detail.watched.contains(&value) {
                watched.insert(value, result.clone());
            }
            Ok(result)
        })?;
        Ok(Run {
            observations,
            watched,
            outputs,
        })
    }

    fn measure(
        &self,
        g: &Graph,
        value: Value,
        operand: &Tensor,
        result: &Tensor,
        detail: &Detail,
    ) -> Result<Statistics> {
        let mut own = Statistics {
            range: Range::EMPTY,
            histogram: None,
            part_ranges: Vec::new(),
            lowest_peak: f32::INFINITY,
            channel_sums: Vec::new(),
        };
        // To read these would be to carry out every transpose.
        if matches!(g.op(value), Some(Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_)))
            && let Some(source) = self.get(g.operands(value)[0])
        {
            return Ok(Statistics {
                range: source.range,
                ..own
            });
        }
        let numbers = result.floats();
        check_finite(g, value, &numbers)?;
        own.range = with_moderate_mask(Range::of(&numbers));
        if detail.histograms.contains(&value) {
            own.histogram = Some(Histogram::of(&numbers));
        }
        if let Some(parts) = detail.parts.get(&value) {
            own.part_ranges = part_ranges(parts, &numbers);
        }
        let width = operand.shape().last().copied().unwrap_or(1);
        match g.op(value) {
            Some(Op::Softmax(_)) => own.lowest_peak = lowest_peak(&operand.floats(), width),
            Some(op) if op.has_weights() => own.channel_sums = channel_means(&operand.floats(), width),
            _ => {}
        }
        Ok(own)
    }

    pub fn add(&mut self, other: Self) {
        if self.samples == 0 {
            *self = other;
            return;
        }
        self.samples += other.samples;
        for (own, more) in self
            .statistics
            .iter_mut()
            .flatten()
            .zip(other.statistics.iter().flatten())
        {
            own.range = own.range.union(more.range);
            own.part_ranges
                .iter_mut()
                .zip(&more.part_ranges)
                .for_each(|(own, more)| *own = own.union(*more));
            own.lowest_peak = own.lowest_peak.min(more.lowest_peak);
            own.histogram
                .iter_mut()
                .zip(&more.histogram)
                .for_each(|(own, more)| own.add(more));
            own.channel_sums
                .iter_mut()
                .zip(&more.channel_sums)
                .for_each(|(sum, more)| *sum += more);
        }
    }

    pub fn get(&self, value: Value) -> Option<&Statistics> {
        self.statistics.get(value.index())?.as_ref()
    }

    /// The mean of each input channel of a layer.
    pub fn input_means(&self, layer: Value) -> Option<Vec<f32>> {
        Some(
            self.get(layer)?
                .channel_sums
                .iter()
                .map(|sum| (sum / self.samples as f64) as f32)
                .collect(),
        )
    }
}

fn check_finite(g: &Graph, value: Value, numbers: &[f32]) -> Result<()> {
    let is_bad = |x: &f32| x.is_nan() | (*x == f32::INFINITY);
    if !numbers.iter().fold(false, |found, x| found | is_bad(x)) {
        return Ok(());
    }
    let what = if numbers.iter().any(|x| x.is_nan()) {
        "NaN"
    } else {
        "infinity"
    };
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
    values
        .chunks(width)
        .for_each(|pixel| sums.iter_mut().zip(pixel).for_each(|(sum, x)| *sum += x));
    sums.into_iter()
        .map(|sum: f32| f64::from(sum) * width as f64 / values.len() as f64)
        .collect()
}
