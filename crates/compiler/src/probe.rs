//! Looks inside a graph: compares each named tensor as the NPU computed it with the CPU's.
//!
//! A layer's own error is its distance from what floats make of the very inputs that the NPU gave it. The same step is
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
    /// The tensor's steps are too large for its values.
    CoarseScale,
    /// The steps of the layer's weights, or of what it converts on the way, are too large.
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
    /// Against the CPU's tensor.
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

#[derive(Clone)]
struct DebugOutput {
    value: Value,
    total: Noise,
    own: Noise,
    clipping: Noise,
    rounding: Noise,
    deviation: Deviation,
    /// Of the rewritten graph in floats against the model.
    rewritten: Noise,
    values: Range,
    overflows: bool,
}

/// A program with its named tensors as further outputs.
pub struct Probe {
    program: Program,
    taps: Vec<DebugOutput>,
}

/// The first of the nodes that the NPU runs as one: a layer, and the clipping and rounding of its result.
fn layer_of(g: &Graph, mut value: Value, users: &HashMap<Value, u32>) -> Value {
    let mut layer = value;
    while let Some(Op::FakeQuant(_) | Op::Unary(Unary::Clip(..)) | Op::Reshape(_) | Op::Transpose(_)) = g.op(value) {
        value = g.operands(value)[0];
        if users[&value] > 1 || matches!(g.op(value), Some(Op::FakeQuant(_))) {
            break;
        }
        layer = if matches!(g.op(value), Some(Op::Reshape(_) | Op::Transpose(_))) { layer } else { value };
    }
    layer
}

impl Probe {
    /// For an optimized or a quantized program.
    pub fn new(mut program: Program) -> Self {
        program.pack_weights();
        let (g, mut inner) = (program.graph(), HashSet::new());
        let users = g.live().into_iter().collect();
        let mut taps = Vec::new();
        for (value, count) in g.live().into_iter().rev().filter(|(value, _)| !g.labels(*value).is_empty()) {
            if count > 0 && !inner.contains(&value) {
                let (total, values) = (Noise::default(), Range::EMPTY);
                taps.push(DebugOutput {
                    value,
                    total,
                    own: total,
                    clipping: total,
                    rounding: total,
                    deviation: Deviation::new(&Parts::whole(&g.shape(value))),
                    rewritten: total,
                    values,
                    overflows: false,
                });
            }
            let (layer, mut step) = (layer_of(g, value, &users), value);
            while step != layer {
                step = g.operands(step)[0];
                inner.insert(step);
            }
        }
        taps.reverse();
        Self { program, taps }
    }

    /// The model's names of the tensors that are compared.
    pub fn names(&self) -> Vec<String> {
        self.taps.iter().map(|tap| self.program.graph().labels(tap.value)[0].name.clone()).collect()
    }

    /// The plan, whose outputs are the model's and then one for each of the first `count` names.
    pub fn plan(&self, count: usize) -> Plan {
        let taps: Vec<_> = self.taps[..count].iter().map(|tap| tap.value).collect();
        self.program.lower_with_debug_outputs(&taps)
    }

    /// Adds a sample: for each name, the plan's output as floats, and the model's tensor on the CPU.
    pub fn add(&mut self, inputs: &[Tensor], actual: &[Tensor], expected: &[Tensor]) -> Result<()> {
        let (g, scheme) = (self.program.graph(), self.program.scheme());
        let places: HashMap<Value, usize> =
            self.taps.iter().enumerate().map(|(index, tap)| (tap.value, index)).collect();
        // Where the model's own values are not finite, nothing is known of what its readers need.
        let seen = Observations::run(g, inputs, &Detail::default()).map(|run| run.observations).unwrap_or_default();
        let needed = ranges::needed(g, &ranges::reachable(g, &[], &seen).ranges, &seen);
        let compare = |noise: &mut Noise, need: Range, actual: &Tensor, expected: &Tensor| {
            let encoding = |x: &f32| if x.is_nan() { *x } else { need.clamp(*x) };
            noise.add_pairs(actual.floats().iter().map(encoding).zip(expected.floats().iter().map(encoding)));
        };
        let need = |value: Value| needed.get(&value).copied().filter(|it| it.low < it.high).unwrap_or(Range::ALL);
        let observed = |value: Value| Some(actual[*places.get(&value)?].reshape(&g.shape(value)).cast(g.dtype(value)));

        g.run_with(inputs, |value, operands| {
            let result = g.compute(value, &operands)?;
            if let Some(&index) = places.get(&value) {
                let (tap, label) = (&mut self.taps[index], &g.labels(value)[0]);
                compare(
                    &mut tap.total,
                    need(value),
                    &label.view_of(&observed(value).expect("it is tapped")),
                    &expected[index],
                );
                compare(&mut tap.rewritten, need(value), &label.view_of(&result), &expected[index]);
            }
            Ok(result)
        })?;
        let (mut overflowed, mut in_floats) = (HashSet::new(), HashMap::new());
        g.run_with(inputs, |value, operands| {
            let exact = if let Some(Op::FakeQuant(_)) = g.op(value) {
                operands[0].clone()
            } else {
                g.compute(value, &operands)?
            };
            let is_fp16 = g.dtype(value).is_float() && !scheme.encodings.contains_key(&value);
            let inherits = g.operands(value).iter().any(|it| overflowed.contains(it) && !places.contains_key(it));
            if inherits || (is_fp16 && f64::from(Range::of_tensor(&exact).within(need(value)).magnitude()) > FP16_MAX) {
                overflowed.insert(value);
            }
            let Some((&index, actual)) = places.get(&value).zip(observed(value)) else { return Ok(exact) };
            let tap = &mut self.taps[index];
            (tap.values, tap.overflows) = (
                tap.values.union(Range::of_tensor(&exact).within(need(value))),
                tap.overflows || overflowed.contains(&value),
            );
            compare(&mut tap.own, need(value), &actual, &exact);
            if let Some(encoding) = scheme.encodings.get(&value) {
                let clipped = exact.map(|x| encoding.range().clamp(x as f32).into());
                compare(&mut tap.clipping, need(value), &clipped, &exact);
                compare(&mut tap.rounding, need(value), &encoding.fake_quant(&clipped), &clipped);
            }
            in_floats.insert(value, exact);
            Ok(actual)
        })?;
        let mut simulated = HashMap::new();
        for seed in [None, Some(0), Some(1), Some(2)] {
            let mut run = Simulation::new(g, scheme, seed);
            g.run_with(inputs, |value, operands| {
                let result = run.step(value, operands)?;
                let Some((&index, actual)) = places.get(&value).zip(observed(value)) else { return Ok(result) };
                let deviation = &mut self.taps[index].deviation;
                if seed.is_some() {
                    deviation.add_simulation(&run.with_last_bit(value, result), &simulated[&value]);
                } else {
                    deviation.add_result(&actual, &result, &in_floats[&value]);
                    simulated.insert(value, result);
                }
                Ok(actual)
            })?;
        }
        Ok(())
    }

    /// Each tensor over all samples, in the order in which they are computed.
    pub fn layers(&self) -> Vec<LayerError> {
        /// Float32 in another order of operations agrees far better than this.
        const REWRITES_AGREE_DB: f64 = 30.0;
        let (g, scheme) = (self.program.graph(), self.program.scheme());
        let users = g.live().into_iter().collect();
        // After a rounding, the CPU's tensor may be another model's, or differ by whole steps.
        let is_comparable = g.live().iter().all(|(it, _)| !matches!(g.op(*it), Some(Op::FakeQuant(_))));
        let miscompiled = self.taps.iter().position(|tap| is_comparable && tap.rewritten.db() < REWRITES_AGREE_DB);
        let report = |(index, (tap, tensor)): (usize, (&DebugOutput, String))| {
            let (layer, encoding) = (layer_of(g, tap.value, &users), scheme.encodings.get(&tap.value));
            let explains = |part: Noise| part.noise >= 0.4 * tap.own.noise;
            let is_miscompiled = !tap.overflows && !tap.deviation.is_explained();
            let cause = match () {
                () if miscompiled == Some(index) || is_miscompiled => Drift::Lowering,
                () if tap.overflows => Drift::Fp16Overflow,
                () if encoding.is_some() && explains(tap.clipping) => Drift::Clipping,
                () if encoding.is_some() && explains(tap.rounding) => Drift::CoarseScale,
                () if explains(tap.deviation.noise()) => Drift::Lowering,
                () => Drift::CoarseWeights,
            };
            LayerError {
                tensor,
                origin: Origin::clone(g.origin(layer)),
                precision: scheme.precision(g, layer).min(scheme.precision(g, tap.value)),
                total: tap.total,
                own: if miscompiled == Some(index) { tap.rewritten } else { tap.own },
                cause,
                is_miscompiled,
                values: [tap.values.low, tap.values.high],
                range: encoding.map(|it| [it.range().low, it.range().high]),
            }
        };
        self.taps.iter().zip(self.names()).enumerate().map(report).collect()
    }
}
