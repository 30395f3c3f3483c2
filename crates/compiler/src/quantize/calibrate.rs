//! Streams calibration data through the graph.

use std::collections::HashMap;

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::{InputRole, Value};
use hexlift_tensor::{Encoding, Range, Tensor};
use rayon::prelude::*;

use super::{
    groups::{Groups, required_encoding},
    hessians::{HessianSums, MOST_ROWS},
    observe::{Detail, Observations},
    quantizer::Quantizer,
    settings::{RangeMethod, Rounding},
};
use crate::accuracy::trace_parts;

/// One input to calibrate on.
pub struct Sample {
    /// What errors call it.
    pub name: String,
    /// A tensor for each of the graph's inputs.
    pub inputs: Vec<Tensor>,
}

/// A search calibrates several times, so its Hessians get about this many rows of all samples together.
const SEARCH_ROWS: usize = 8192;

/// How many samples are in memory at once.
fn batch_size() -> usize {
    2 * rayon::current_num_threads().min(8)
}

impl Quantizer {
    /// Measures the activations on `count` samples, which `load` gives by their number.
    pub fn calibrate(&mut self, count: usize, load: impl Fn(usize) -> Result<Sample> + Sync) -> Result<()> {
        self.calibrate_with_outputs(count, &load, &mut drop)
    }

    /// Calibrates, and hands the float outputs of each sample to `keep`, in order.
    pub fn calibrate_with_outputs(
        &mut self,
        count: usize,
        load: &(dyn Fn(usize) -> Result<Sample> + Sync),
        keep: &mut dyn FnMut(Vec<Tensor>),
    ) -> Result<()> {
        self.optimized.graph_mut().pack_weights();
        let g = self.graph();
        let rows_per_sample = if self.setup.is_searched {
            SEARCH_ROWS.div_ceil(count.max(1)).min(MOST_ROWS)
        } else {
            MOST_ROWS
        };
        let mut sums = HessianSums::new(
            g,
            &self.layers_for_gptq(),
            rows_per_sample,
            self.setup.settings.block_size,
        );
        let detail = self.detail(&sums);
        let observe = |index: usize| {
            let Sample { name, inputs } = load(index)?;
            g.check_inputs(&inputs)?;
            Observations::run(g, &inputs, &detail).map_err(|error| error.at(name))
        };

        // Samples are added up in order, so that the result does not depend on the number of cores.
        let mut observations = Observations::default();
        for first in (0..count).step_by(batch_size()) {
            let batch: Vec<_> = (first..count.min(first + batch_size()))
                .into_par_iter()
                .map(observe)
                .collect();
            let mut layer_inputs = Vec::new();
            for run in batch {
                let run = run?;
                observations.add(run.observations);
                layer_inputs.push(run.watched);
                keep(run.outputs);
            }
            sums.add(&layer_inputs);
        }
        self.observations = observations;
        self.hessians = sums.factor(self.setup.damping);

        if !self.setup.file.repeats_a_build() {
            self.joins = self.find_joins();
            if !self.joins.in_fp16.is_empty() {
                self.groups = Groups::of(self.graph(), &self.joins.in_fp16, &self.setup.settings.state);
                self.overrides = self.overrides_by_name()?;
            }
        }
        self.cover_first_states();
        self.check_inputs_vary()
    }

    /// State has the range of its output, which the states that the samples began with may lie outside.
    fn cover_first_states(&mut self) {
        let seen = |value: Value| Some(self.observations.get(value)?.range);
        let mut needed = HashMap::<Value, Range>::new();
        for &input in &self.groups.state {
            let representative = self.groups.representative(input).expect("it is an activation");
            if let (Some(first), Some(later)) = (seen(input), seen(representative))
                && !later.union(Range::new(0.0, 0.0)).contains(first)
            {
                let range = needed.entry(representative).or_insert(later);
                *range = range.union(first);
            }
        }
        for (representative, range) in needed {
            let asked = self.overrides.activations.get(&representative).copied();
            if let Some(bits) = asked.unwrap_or(self.activation_bits(representative)) {
                // As for any other tensor, 16 bits leave room for what was not seen.
                let encoding = Encoding::covering(range.times(if bits > 8 { 2.0 } else { 1.0 }).union(range), bits);
                self.presets.activations.entry(representative).or_insert(Some(encoding));
            }
        }
    }

    /// The layers whose weights are still to be rounded, if GPTQ is to do that.
    fn layers_for_gptq(&self) -> Vec<Value> {
        let g = self.graph();
        if self.setup.settings.rounding != Rounding::Gptq {
            return Vec::new();
        }
        let is_unrounded = |layer: &Value| {
            g.op(*layer).is_some_and(|op| op.has_weights())
                && g.quant_params(g.operands(*layer)[1]).is_none()
                && !self.presets.weights.contains_key(layer)
        };
        self.groups
            .activations()
            .map(|(_, value)| value)
            .filter(is_unrounded)
            .collect()
    }

    fn detail(&self, sums: &HessianSums) -> Detail {
        let g = self.graph();
        let mut detail = Detail {
            watched: sums.sources().collect(),
            ..Detail::default()
        };
        for (_, value) in self.groups.representatives() {
            let bits = self
                .overrides
                .activations
                .get(&value)
                .copied()
                .unwrap_or(self.activation_bits(value));
            let wants_histogram = match self.setup.settings.ranges {
                RangeMethod::MinMax => false,
                RangeMethod::Auto => bits == Some(8) || self.setup.is_searched,
                RangeMethod::Percentile(_) | RangeMethod::LeastError => true,
            };
            if wants_histogram && g.op(value).is_none_or(|op| required_encoding(op, 8).is_none()) {
                detail.histograms.insert(value);
            }
        }
        // Quantized outputs have one encoding, whatever they join.
        if !self.setup.settings.quantized_io {
            let outputs: Vec<_> = g
                .outputs()
                .iter()
                .filter_map(|(_, output)| self.groups.representative(*output))
                .collect();
            detail.parts = trace_parts(g);
            detail
                .parts
                .retain(|value, parts| parts.count() > 1 || outputs.contains(value));
        }
        detail
    }

    fn check_inputs_vary(&self) -> Result<()> {
        for ((name, input), role) in self.graph().inputs().iter().zip(&self.setup.roles) {
            let Some(representative) = self.groups.representative(*input) else {
                continue;
            };
            let is_mask = matches!(role, InputRole::AdditiveMask | InputRole::KeepMask);
            let has_encoding =
                self.is_imported(representative) || self.presets.activations.contains_key(&representative);
            let is_blank = self
                .observations
                .get(*input)
                .is_some_and(|statistics| statistics.range.magnitude() == 0.0);
            if is_blank && !is_mask && !has_encoding && !self.groups.state.contains(input) {
                let message =
                    format!("input `{name}` is zero throughout the calibration data, so its range is unknown");
                let fix = "Calibrate on inputs like those that the app will pass.";
                return Err(Error::bad_input(Code::CalibrationInvalid, message, fix));
            }
        }
        Ok(())
    }
}
