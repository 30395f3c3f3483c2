//! Runs a plan on the CPU with the NPU's number formats, and optionally with errors the size of the NPU's own.
//!
//! The NPU's kernels are not bit-exact: they round in another order, and take functions from tables. How far that can
//! move an output depends on the whole graph. So it is measured, by adding such errors to each operator's result.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Unary},
};
use hexlift_tensor::{DType, Encoding, FP16_MAX, Range, Tensor};

use crate::{program::Program, scheme::Scheme};

/// One run of a graph.
pub(crate) struct Simulation<'a> {
    graph: &'a Graph,
    scheme: &'a Scheme,
    /// The state of the generator of errors, if any are added.
    errors: Option<u64>,
    /// Whether a value left the range of fp16 or int32, beyond which the NPU's results follow no rule.
    pub has_overflowed: bool,
}

impl Program {
    /// The outputs that the plan should give. With a seed, every operator's result is moved by as much as the NPU's
    /// kernels may be off. `None` if a value overflows, or if the errors make an index invalid.
    pub fn simulate_plan(&self, inputs: &[Tensor], seed: Option<u64>) -> Option<Vec<Tensor>> {
        let graph = self.graph();
        let scheme = self.scheme();
        self.check_inputs(inputs).ok()?;
        let mut run = Simulation::new(graph, scheme, seed);
        let outputs = graph
            .run_with(inputs, |value, operands| run.step(value, operands))
            .ok()?;
        let values = graph.outputs().iter().map(|(_, value)| *value);
        let outputs = values
            .zip(outputs)
            .map(|(value, output)| run.with_last_bit(value, output))
            .collect();
        (!run.has_overflowed).then_some(outputs)
    }
}

/// How far a kernel's results may be off.
#[derive(Clone, Copy)]
struct Tolerance {
    absolute: f32,
    relative: f32,
}

impl<'a> Simulation<'a> {
    pub fn new(graph: &'a Graph, scheme: &'a Scheme, seed: Option<u64>) -> Self {
        Self {
            graph,
            scheme,
            errors: seed,
            has_overflowed: false,
        }
    }

    /// One step of [`Graph::run_with`].
    pub fn step(&mut self, value: Value, mut operands: Vec<Tensor>) -> hexlift_diag::Result<Tensor> {
        let g = self.graph;
        let op = g.op(value);
        if !self.scheme.kernels.contains_key(&value) && !op.is_some_and(|op| op.has_weights() || op.only_selects()) {
            for (source, operand) in g.operands(value).iter().zip(&mut operands) {
                if g.tensor(*source).is_some() && operand.dtype().is_float() {
                    *operand = in_fp16(&operand.without_repeats()).broadcast(operand.shape());
                }
            }
        }
        let result = self.scheme.simulate(g, value, operands)?;
        if op.is_some_and(Op::only_selects) && g.tensor(g.operands(value)[0]).is_none() {
            return Ok(result);
        }
        let encoding = self.scheme.encodings.get(&value).copied();
        if encoding.is_none() && op.is_some() {
            let limit = if result.dtype().is_float() {
                FP16_MAX as f32
            } else {
                i32::MAX as f32
            };
            // Without an early exit, the loop vectorizes.
            let overflows = |x: &f32| (x.abs() > limit) & x.is_finite();
            self.has_overflowed |= result.floats().iter().fold(false, |found, x| found | overflows(x));
        }
        if !result.dtype().is_float() {
            return Ok(result);
        }
        // Flags and counts stay exact, or a mask that is made of them would let every score through.
        let moved = self.with_errors(value, result, |x| x.fract() != 0.0);
        Ok(if encoding.is_some() { moved } else { in_fp16(&moved) })
    }

    /// Adds errors to all elements of a float tensor, so that no result has to be bit-exact.
    pub fn with_last_bit(&mut self, value: Value, tensor: Tensor) -> Tensor {
        if tensor.dtype().is_float() {
            self.with_errors(value, tensor, |_| true)
        } else {
            tensor
        }
    }

    /// Part of each error is shared by a channel, as that of a scale or a bias is, and does not average out.
    fn with_errors(&mut self, value: Value, tensor: Tensor, is_inexact: impl Fn(f32) -> bool) -> Tensor {
        let Some(state) = &mut self.errors else { return tensor };
        let op = self.graph.op(value);
        let encoding = self.scheme.encodings.get(&value);
        let values = tensor.floats();
        let Tolerance { absolute, relative } = match encoding {
            Some(&encoding) => fixed_point_tolerance(op, encoding),
            None => fp16_tolerance(op, &values),
        };
        let shared = uniform(state);
        let channels = tensor.shape().last().copied().unwrap_or(1);
        let of_channels: Vec<f32> = (0..channels).map(|_| shared.midpoint(uniform(state))).collect();
        let moved = values.iter().zip(of_channels.iter().cycle()).map(|(&x, of_channel)| {
            let error = (of_channel + uniform(state)) * (absolute + relative * x.abs());
            // No kernel makes a square or a probability negative.
            let keeps_sign = x * (x + error) >= 0.0;
            if !x.is_finite() || !is_inexact(x) {
                return x;
            }
            let moved = if keeps_sign { x + error } else { x - error };
            // An error that rounded to infinity would explain any deviation.
            if x.abs() <= FP16_MAX as f32 {
                moved.clamp(-FP16_MAX as f32, FP16_MAX as f32)
            } else {
                moved
            }
        });
        Tensor::from_vec(tensor.shape(), moved.collect()).cast(tensor.dtype())
    }
}

fn in_fp16(tensor: &Tensor) -> Tensor {
    tensor.cast(DType::Float16).cast(tensor.dtype())
}

/// Whether the NPU takes the function from a table or a polynomial.
fn is_approximated(op: &Op) -> bool {
    match op {
        Op::Unary(unary) => !matches!(unary, Unary::Abs | Unary::Clip(..) | Unary::Neg),
        Op::Binary(binary) => matches!(binary, Binary::Div | Binary::Pow),
        _ => matches!(op, Op::GroupNorm(_) | Op::Normalize(_) | Op::Resize(_) | Op::Softmax(_)),
    }
}

fn fixed_point_tolerance(op: Option<&Op>, encoding: Encoding) -> Tolerance {
    let lsbs = match (encoding.bits, op.is_some_and(is_approximated)) {
        (..=8, _) => 0.75,
        (_, false) => 4.0,
        (_, true) => 16.0,
    };
    Tolerance {
        absolute: lsbs * encoding.scale,
        relative: 0.5_f32.powi(11),
    }
}

/// The error of a sum is relative to its terms, for which the size of the whole tensor stands in.
fn fp16_tolerance(op: Option<&Op>, values: &[f32]) -> Tolerance {
    const SUBNORMAL_STEP: f32 = 6e-8;
    let is_approximated = op.is_some_and(is_approximated);
    let relative = 0.5_f32.powi(if is_approximated { 8 } else { 10 });
    let sums = op.is_some_and(|op| op.has_weights() || matches!(op, Op::MatMul(_) | Op::Pool(_) | Op::Reduce(_)));
    let typical = match op {
        Some(Op::Unary(Unary::Sigmoid)) => 1.0,
        _ if sums || is_approximated => {
            let bounded = Range::new(0.0, FP16_MAX as f32);
            values.iter().map(|x| bounded.clamp(x.abs())).sum::<f32>() / values.len() as f32
        }
        _ => 0.0,
    };
    Tolerance {
        absolute: relative * typical + SUBNORMAL_STEP,
        relative,
    }
}

/// The next number between -1 and 1, by SplitMix64. A verdict must be the same on every machine.
fn uniform(state: &mut u64) -> f32 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (mixed >> 32) as i32 as f32 / i32::MAX as f32
}
