//! The range of every value, and the integers that can leave int32, where the NPU saturates.

use hexlift_ir::{
    Graph, InputRole, Source, Value,
    ops::{Binary, Op, PadMode, Reduction},
};
use hexlift_tensor::{DType, FP16_MAX};

use super::{Context, Hazard, interval::Interval};

/// What an integer input may be if nothing limits it. It holds Unix times, and leaves room for an offset or a difference.
const PLAUSIBLE_INTEGERS: Interval = Interval::new(-1e8, 2e9);
/// Larger float constants are weights, whose ranges are of no use here.
const LARGEST_READ: usize = 1 << 16;

pub(super) struct Ranges(Vec<Interval>);

impl Ranges {
    /// Adds the overflows to `found`.
    pub fn of(context: &Context, found: &mut Vec<Hazard>) -> Self {
        let g = context.g;
        let mut ranges = Self(vec![Interval::ALL; g.size()]);
        for &value in &context.values {
            let dtype = g.dtype(value);
            let mut range = match g.source(value) {
                _ if dtype == DType::Bool => Interval::UNIT,
                Source::Input => input_range(context, value),
                Source::Constant(tensor) if dtype.is_float() && tensor.ty().elements() > LARGEST_READ => Interval::ALL,
                Source::Constant(tensor) => Interval::of_tensor(tensor),
                Source::Op(op, _) => ranges.result_range(g, value, op),
            };
            if let Some(&InputRole::Index { count }) = context.roles.get(&value) {
                range = range.within(Interval::around_zero(count as f64));
            }
            if dtype.is_integer() && g.op(value).is_some() {
                range = range.truncated();
                let is_shifted = dtype == DType::Int32 && g.op(value) == Some(&Binary::ShiftLeft.into());
                if (dtype.size() < 4 || is_shifted) && !Interval::of_type(dtype).contains(range) {
                    // Rewrites make these wrap around as they do on the CPU.
                    range = Interval::of_type(dtype);
                } else if let Some(peak) = ranges.overflow(g, value, range) {
                    let reason = format!("its integers can reach {peak:.1e}, and the NPU's 32 bits end at 2.1e9");
                    found.push(Hazard { node: value, reason });
                    // The nodes that only inherit the overflow are not named too.
                    range = Interval::UNIT;
                }
            }
            ranges.0[value.index()] = range;
        }
        ranges
    }

    pub fn get(&self, value: Value) -> Interval {
        self.0[value.index()]
    }

    /// The magnitude that an integer operator can reach, if that is beyond int32.
    fn overflow(&self, g: &Graph, value: Value, range: Interval) -> Option<f64> {
        let operands = g.operands(value);
        // A constant beyond int32 has a refusal of its own.
        if operands
            .iter()
            .any(|&operand| g.dtype(operand).is_integer() && !Interval::INT32.contains(self.get(operand)))
        {
            return None;
        }
        let widest = match g.op(value)? {
            Op::Reduce(reduce) if reduce.kind == Reduction::Mean => range.times(g.reduced_count(value)),
            _ => range,
        };
        (!Interval::INT32.contains(widest)).then_some(widest.magnitude())
    }

    fn result_range(&self, g: &Graph, value: Value, op: &Op) -> Interval {
        let operands = g.operands(value);
        let is_integer = g.dtype(value).is_integer();
        let first = self.get(operands[0]);
        let union = |values: &[Value]| {
            values
                .iter()
                .fold(self.get(values[0]), |all, &value| all.union(self.get(value)))
        };
        match op {
            Op::ArgMinMax(extreme) => Interval::new(0.0, (g.ty(operands[0]).shape[extreme.axis] - 1) as f64),
            Op::Binary(Binary::Mul) if operands[0] == operands[1] => Interval::new(0.0, first.magnitude().powi(2)),
            Op::Binary(binary) => first.binary(*binary, self.get(operands[1]), is_integer),
            Op::Cast(_) if is_integer && g.dtype(operands[0]).is_float() => {
                first.within(Interval::around_zero(FP16_MAX))
            }
            Op::Cast(_) | Op::NarrowingCast(_) => first,
            Op::Concat(_) => union(operands),
            Op::CumSum(sum) => first.union(first.times(g.ty(value).shape[sum.axis] as f64)),
            Op::MatMul(_) if is_integer => {
                let depth = g.ty(operands[0]).shape[g.rank(value) - 1];
                first
                    .binary(Binary::Mul, self.get(operands[1]), true)
                    .times(depth as f64)
            }
            Op::Pad(pad) => match pad.mode {
                PadMode::Constant(fill) => first.union(Interval::of([fill.0.into()])),
                _ => first,
            },
            Op::Reduce(reduce) => match reduce.kind {
                Reduction::Prod => Interval::around_zero(first.magnitude().powf(g.reduced_count(value))),
                Reduction::Sum => first.times(g.reduced_count(value)),
                _ => first,
            },
            Op::Select(_) => union(&operands[1..]),
            Op::Softmax(softmax) if !softmax.log => Interval::UNIT,
            Op::Unary(function) => first.unary(*function),
            _ if op.only_selects() => first,
            _ if is_integer => Interval::of_type(g.dtype(value)).within(Interval::INT32),
            _ => Interval::ALL,
        }
    }
}

fn input_range(context: &Context, input: Value) -> Interval {
    let dtype = context.g.dtype(input);
    if dtype.is_float() {
        Interval::ALL
    } else if context.is_data_input(input) {
        Interval::of_type(dtype).within(PLAUSIBLE_INTEGERS)
    } else if context.is_model_input(input) {
        Interval::UNIT
    } else {
        // A node on the CPU computes it, and gives indices or sizes.
        Interval::of_type(dtype).within(Interval::around_zero(FP16_MAX))
    }
}
