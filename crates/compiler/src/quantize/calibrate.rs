//! Streams calibration data through the graph.

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::Tensor;

use super::{
    Quantizer, RangeMethod,
    observe::{Detail, Observations},
    ties::{self, Ties},
};
use crate::{
    InputRole,
    accuracy::trace_parts,
    cpu::{in_parallel, thread_count},
    graph::Value,
};

impl Quantizer {
    /// Measures the tensors on `count` samples. `load` gives each, with a name for errors; only a few are held at once.
    pub fn calibrate(
        &mut self,
        count: usize,
        load: impl Fn(usize) -> Result<(String, Vec<Tensor>)> + Sync,
    ) -> Result<()> {
        self.program.graph.pack_weights();
        let has_histogram = |bits: Option<u8>| match self.settings.ranges {
            RangeMethod::MinMax => false,
            RangeMethod::Auto => bits == Some(8),
            _ => true,
        };
        let bits = |it: &Value| self.by_name.activations.get(it).copied().unwrap_or(self.activation_bits(*it));
        let is_free = |it: &Value| self.program.graph.op(*it).is_none_or(|op| ties::required_encoding(op, 8).is_none());
        let histograms =
            self.ties.leaders().map(|(_, leader)| leader).filter(|it| is_free(it) && has_histogram(bits(it))).collect();
        let (g, mut parts) = (&self.program.graph, trace_parts(&self.program.graph));
        let outputs: Vec<_> = g.outputs().iter().filter_map(|(_, output)| self.ties.leader(*output)).collect();
        parts.retain(|value, parts| parts.count() > 1 || outputs.contains(value));
        let detail = Detail { histograms, parts };
        let observe = |&index: &usize| {
            let (name, inputs) = load(index)?;
            self.program.check_inputs(&inputs)?;
            Observations::of(&self.program.graph, &inputs, &detail).map_err(|mut error| {
                error.findings.iter_mut().for_each(|it| it.message = format!("{name}: {}", it.message));
                error
            })
        };
        // They are added up in order, so that the result does not depend on the number of cores.
        let mut all = Observations::default();
        for batch in Vec::from_iter(0..count).chunks(2 * thread_count()) {
            in_parallel(batch, observe).into_iter().try_for_each(|sample| sample.map(|it| all.add(it)))?;
        }
        self.observations.add(all);
        if !self.program.repeats_a_build() {
            self.joins = self.find_joins();
            self.ties = Ties::of(&self.program.graph, &self.joins.in_float);
            self.by_name = self.overrides_by_name()?;
        }
        self.check_inputs_vary()
    }

    fn check_inputs_vary(&self) -> Result<()> {
        let g = &self.program.graph;
        for ((name, input), role) in g.inputs().iter().zip(&self.roles) {
            let is_blank = self.observations.get(*input).is_some_and(|seen| seen.range.magnitude() == 0.0);
            if is_blank && g.dtype(*input).is_float() && !matches!(role, InputRole::AdditiveMask | InputRole::KeepMask)
            {
                let message =
                    format!("input `{name}` is zero throughout the calibration data, so its range is unknown");
                return Err(Error::bad_input(
                    Code::CalibrationInvalid,
                    message,
                    "Calibrate on inputs like those that the app will pass.",
                ));
            }
        }
        Ok(())
    }
}
