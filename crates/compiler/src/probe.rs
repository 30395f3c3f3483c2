//! Looks inside a graph: compares each named tensor as the NPU computed it with the CPU's.
//!
//! A layer's own error is its distance from what floats make of the very inputs that the NPU gave it. The same layer is
//! also simulated, and what the simulation does not explain is the fault of the lowering.

use std::collections::{HashMap, HashSet};

use hexlift_diag::Result;
use hexlift_ir::{
    Graph, Origin, Value,
    ops::{Op, Unary},
};
use hexlift_tensor::{FP16_MAX, Range, Tensor};
use serde::Serialize;

use crate::{
    accuracy::{Deviation, Noise, Parts},
    htp::plan::Plan,
    precision::Precision,
    program::Program,
    quantize::{
        observe::{Detail, Observations},
        ranges,
    },
    simulation::Simulation,
};

/// Where most of a layer's own error comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Drift {
    /// Values lie outside the tensor's encoded range.
    Clipping,
    /// The tensor's scale is too large for its values.
    CoarseScale,
    /// The scale of the layer's weights, or of what it requantizes on the way, is too large.
    CoarseWeights,
    /// Values lie beyond fp16's range.
    Fp16Overflow,
    /// The NPU, or a rewrite, computes something else than the model says.
    Lowering,
}

/// How one tensor compared.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerError {
    /// The tensor's name in the model.
    pub tensor: String,
    /// The node that does most of the work of computing it.
    pub origin: Origin,
    /// How it is computed.
    pub precision: Precision,
    /// The error against the CPU's tensor.
    pub total: Noise,
    /// The part that this layer added.
    pub own: Noise,
    /// Why it added that.
    pub cause: Drift,
    /// Whether the NPU's result is further from the simulation of this layer than its kernels' errors explain.
    pub is_miscompiled: bool,
    /// The smallest and the largest value that it should have held.
    pub values: [f32; 2],
    /// The ends of its encoded range, if it is quantized.
    pub range: Option<[f32; 2]>,
}

/// What has been measured of one tensor.
#[derive(Clone)]
struct DebugOutput {
    value: Value,
    /// The NPU's tensor against the model's.
    total: Noise,
    /// The NPU's tensor against what floats make of the NPU's inputs to the layer.
    own: Noise,
    clipping: Noise,
    rounding: Noise,
    deviation: Deviation,
    /// The optimized graph in floats against the model.
    optimized: Noise,
    values: Range,
    overflows: bool,
}

/// A program with its named tensors as further outputs.
pub struct Probe {
    program: Program,
    outputs: Vec<DebugOutput>,
}

/// The NPU's tensors for one sample.
struct Observed<'a> {
    g: &'a Graph,
    inputs: &'a [Tensor],
    actual: &'a [Tensor],
    /// The position of each debug output.
    places: HashMap<Value, usize>,
    needed: HashMap<Value, Range>,
}

impl Observed<'_> {
    /// The position of a value among the debug outputs, and the NPU's tensor for it.
    fn get(&self, value: Value) -> Option<(usize, Tensor)> {
        let place = *self.places.get(&value)?;
        Some((
            place,
            self.actual[place]
                .reshape(&self.g.shape(value))
                .cast(self.g.dtype(value)),
        ))
    }

    /// The range beyond which a value's users see no difference.
    fn needed(&self, value: Value) -> Range {
        self.needed
            .get(&value)
            .copied()
            .filter(|range| range.low < range.high)
            .unwrap_or(Range::ALL)
    }

    fn compare(&self, noise: &mut Noise, value: Value, actual: &Tensor, expected: &Tensor) {
        let needed = self.needed(value);
        let clamp = |x: &f32| if x.is_nan() { *x } else { needed.clamp(*x) };
        noise.add_pairs(
            actual
                .floats()
                .iter()
                .map(clamp)
                .zip(expected.floats().iter().map(clamp)),
        );
    }
}

/// The first of the nodes that the NPU runs as one: a layer, and the clipping and rounding of its result.
fn layer_of(g: &Graph, mut value: Value, users: &HashMap<Value, u32>) -> Value {
    let mut layer = value;
    while let Some(Op::FakeQuant(_) | Op::Unary(Unary::Clip(..)) | Op::Reshape(_) | Op::Transpose(_)) = g.op(value) {
        value = g.operands(value)[0];
        if users[&value] > 1 || matches!(g.op(value), Some(Op::FakeQuant(_))) {
            break;
        }
        if !matches!(g.op(value), Some(Op::Reshape(_) | Op::Transpose(_))) {
            layer = value;
        }
    }
    layer
}

impl DebugOutput {
    fn new(g: &Graph, value: Value) -> Self {
        Self {
            value,
            total: Noise::default(),
            own: Noise::default(),
            clipping: Noise::default(),
            rounding: Noise::default(),
            deviation: Deviation::new(&Parts::whole(&g.shape(value))),
            optimized: Noise::default(),
            values: Range::EMPTY,
            overflows: false,
        }
    }

    fn is_miscompiled(&self) -> bool {
        !self.overflows && !self.deviation.is_explained()
    }

    fn cause(&self, is_quantized: bool) -> Drift {
        let explains = |part: Noise| part.noise >= 0.4 * self.own.noise;
        if self.is_miscompiled() {
            Drift::Lowering
        } else if self.overflows {
            Drift::Fp16Overflow
        } else if is_quantized && explains(self.clipping) {
            Drift::Clipping
        } else if is_quantized && explains(self.rounding) {
            Drift::CoarseScale
        } else if explains(self.deviation.noise()) {
            Drift::Lowering
        } else {
            Drift::CoarseWeights
        }
    }
}

impl Probe {
    /// Makes a debug output of each named tensor, but for those inside what the NPU runs as one layer.
    pub fn new(mut program: Program) -> Self {
        program.pack_weights();
        let g = program.graph();
        let users = g.live().into_iter().collect();
        let mut inside_layers = HashSet::new();
        let mut outputs = Vec::new();
        for (value, count) in g
            .live()
            .into_iter()
            .rev()
            .filter(|(value, _)| !g.labels(*value).is_empty())
        {
            if count > 0 && !inside_layers.contains(&value) {
                outputs.push(DebugOutput::new(g, value));
            }
            let layer = layer_of(g, value, &users);
            let mut inside = value;
            while inside != layer {
                inside = g.operands(inside)[0];
                inside_layers.insert(inside);
            }
        }
        outputs.reverse();
        Self { program, outputs }
    }

    /// The model's names of the tensors that are compared.
    pub fn names(&self) -> Vec<String> {
        self.outputs
            .iter()
            .map(|output| self.program.graph().labels(output.value)[0].name.clone())
            .collect()
    }

    /// The plan, whose outputs are the model's and then one for each of the first `count` names.
    pub fn plan(&self, count: usize) -> Plan {
        let values: Vec<_> = self.outputs[..count].iter().map(|output| output.value).collect();
        self.program.lower_with_debug_outputs(&values)
    }

    /// Adds a sample: for each name, the plan's output as floats, and the model's tensor on the CPU.
    pub fn add(&mut self, inputs: &[Tensor], actual: &[Tensor], expected: &[Tensor]) -> Result<()> {
        let program = self.program.clone();
        let g = program.graph();
        // Where the model's own values are not finite, nothing is known of what their users need.
        let observations = Observations::run(g, inputs, &Detail::default())
            .map(|run| run.observations)
            .unwrap_or_default();
        let observed = Observed {
            g,
            inputs,
            actual,
            places: self
                .outputs
                .iter()
                .enumerate()
                .map(|(place, output)| (output.value, place))
                .collect(),
            needed: ranges::needed(g, &ranges::reachable(g, &[], &observations).ranges, &observations),
        };
        self.compare_with_model(&observed, expected)?;
        let in_floats = self.measure_own_errors(&observed)?;
        self.compare_with_simulation(&observed, &in_floats)
    }

    fn compare_with_model(&mut self, observed: &Observed, expected: &[Tensor]) -> Result<()> {
        let g = observed.g;
        g.run_with(observed.inputs, |value, operands| {
            let result = g.compute(value, &operands)?;
            if let Some((place, actual)) = observed.get(value) {
                let output = &mut self.outputs[place];
                let label = &g.labels(value)[0];
                observed.compare(&mut output.total, value, &label.view_of(&actual), &expected[place]);
                observed.compare(&mut output.optimized, value, &label.view_of(&result), &expected[place]);
            }
            Ok(result)
        })?;
        Ok(())
    }

    /// Runs each layer in floats on the NPU's own inputs to it, and returns those results.
    fn measure_own_errors(&mut self, observed: &Observed) -> Result<HashMap<Value, Tensor>> {
        let g = observed.g;
        let mut overflowed = HashSet::new();
        let mut in_floats = HashMap::new();
        g.run_with(observed.inputs, |value, operands| {
            let exact = match g.op(value) {
                Some(Op::FakeQuant(_)) => operands[0].clone(),
                _ => g.compute(value, &operands)?,
            };
            let encoding = self.program.encoding(value);
            let range = || Range::of_tensor(&exact).within(observed.needed(value));
            let is_fp16 = g.dtype(value).is_float() && encoding.is_none();
            let is_hidden_overflow = |operand| overflowed.contains(operand) && !observed.places.contains_key(operand);
            if g.operands(value).iter().any(is_hidden_overflow)
                || (is_fp16 && f64::from(range().magnitude()) > FP16_MAX)
            {
                overflowed.insert(value);
            }

            let Some((place, actual)) = observed.get(value) else {
                return Ok(exact);
            };
            let output = &mut self.outputs[place];
            output.values = output.values.union(range());
            output.overflows |= overflowed.contains(&value);
            observed.compare(&mut output.own, value, &actual, &exact);
            if let Some(encoding) = encoding {
                let limits = encoding.range();
                let clipped = exact.map(|x| limits.clamp(x as f32).into());
                observed.compare(&mut output.clipping, value, &clipped, &exact);
                observed.compare(&mut output.rounding, value, &encoding.fake_quant(&clipped), &clipped);
            }
            in_floats.insert(value, exact);
            Ok(actual)
        })?;
        Ok(in_floats)
    }

    /// Simulates each layer on the NPU's own inputs to it: once exactly, and then with errors the size of the NPU's.
    fn compare_with_simulation(&mut self, observed: &Observed, in_floats: &HashMap<Value, Tensor>) -> Result<()> {
        let mut without_errors = HashMap::new();
        for seed in [None, Some(0), Some(1), Some(2)] {
            let mut simulation = Simulation::new(observed.g, self.program.scheme(), seed);
            observed.g.run_with(observed.inputs, |value, operands| {
                let result = simulation.step(value, operands)?;
                let Some((place, actual)) = observed.get(value) else {
                    return Ok(result);
                };
                let deviation = &mut self.outputs[place].deviation;
                if seed.is_some() {
                    deviation.add_simulation(&simulation.with_last_bit(value, result), &without_errors[&value]);
                } else {
                    deviation.add_result(&actual, &result, &in_floats[&value]);
                    without_errors.insert(value, result);
                }
                Ok(actual)
            })?;
        }
        Ok(())
    }

    /// Each tensor over all samples, in the order in which they are computed.
    pub fn layers(&self) -> Vec<LayerError> {
        let g = self.program.graph();
        let scheme = self.program.scheme();
        let users = g.live().into_iter().collect();
        let first_wrong_rewrite = self.first_wrong_rewrite();
        let mut layers = Vec::new();
        for output in &self.outputs {
            let value = output.value;
            let layer = layer_of(g, value, &users);
            let range = self.program.encoding(value).map(|encoding| encoding.range());
            let mut error = LayerError {
                tensor: g.labels(value)[0].name.clone(),
                origin: Origin::clone(g.origin(layer)),
                precision: scheme.precision(g, layer).min(scheme.precision(g, value)),
                total: output.total,
                own: output.own,
                cause: output.cause(range.is_some()),
                is_miscompiled: output.is_miscompiled(),
                values: [output.values.low, output.values.high],
                range: range.map(|range| [range.low, range.high]),
            };
            if first_wrong_rewrite == Some(value) {
                error.own = output.optimized;
                error.cause = Drift::Lowering;
            }
            layers.push(error);
        }
        layers
    }

    /// The first tensor at which the optimized graph, in floats, leaves the model.
    fn first_wrong_rewrite(&self) -> Option<Value> {
        /// Float32 in another order of operations agrees far better than this.
        const REWRITES_AGREE_DB: f64 = 30.0;
        let g = self.program.graph();
        // After a fake-quantization the CPU's tensor may be another model's, or differ by whole LSBs.
        if g.live()
            .iter()
            .any(|(value, _)| matches!(g.op(*value), Some(Op::FakeQuant(_))))
        {
            return None;
        }
        self.outputs
            .iter()
            .find(|output| output.optimized.db() < REWRITES_AGREE_DB)
            .map(|output| output.value)
    }
}
