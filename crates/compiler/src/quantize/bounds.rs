//! The range of an operator's result, from those of its operands.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Reduction, Unary},
};
use hexlift_tensor::{DType, Range, Tensor};

/// A range that holds whatever the operands are. Those of matrix products would be too wide to be of use.
pub(super) fn bounds(g: &Graph, value: Value, range_of: impl Fn(Value) -> Option<Range>) -> Option<Range> {
    let op = g.op(value)?;
    let operands = g.operands(value);
    let operand = |index: usize| {
        g.tensor(operands[index])
            .map(Range::of_tensor)
            .or_else(|| range_of(operands[index]))
    };
    let union =
        |from: usize| (from..operands.len()).try_fold(Range::EMPTY, |all, index| Some(all.union(operand(index)?)));
    let shrinkage = (g.ty(operands[0]).elements() / g.ty(value).elements()) as f32;
    let range = match op {
        Op::Cast(_) if g.dtype(operands[0]) == DType::Bool => Range::new(0.0, 1.0),
        Op::Cast(_) if g.dtype(operands[0]).size() <= 2 && g.dtype(operands[0]).is_integer() => g
            .dtype(operands[0])
            .integer_range()
            .map(|range| Range::new(*range.start() as f32, *range.end() as f32))?,
        Op::FakeQuant(fake_quant) => operand(0).unwrap_or(Range::ALL).within(fake_quant.0.range()),
        Op::Unary(unary) => of_function(*unary, operand(0))?,
        Op::Binary(Binary::Mul) if operands[0] == operands[1] => Range::new(0.0, operand(0)?.magnitude().powi(2)),
        Op::Binary(binary) => of_pair(*binary, operand(0)?, operand(1)?)?,
        Op::Select(_) => union(1)?,
        Op::Concat(_) => union(0)?,
        Op::Softmax(softmax) if softmax.log => {
            let scores = operand(0)?;
            let count = g.ty(value).shape[softmax.axis] as f32;
            Range::new(scores.low - scores.high - count.ln(), 0.0)
        }
        Op::Softmax(_) => Range::new(0.0, 1.0),
        Op::Reduce(reduce) if reduce.kind == Reduction::Sum => operand(0)?.times(shrinkage),
        Op::CumSum(sum) => operand(0)?.times(g.ty(value).shape[sum.axis] as f32),
        Op::Normalize(normalize) => {
            let magnitude = (g.ty(value).shape[normalize.axis] as f32).sqrt() * operand(1)?.magnitude();
            of_pair(Binary::Add, Range::new(-magnitude, magnitude), operand(2)?)?
        }
        Op::Conv(conv) if g.ty(operands[0]).shape.last() == Some(&conv.groups) => {
            of_depthwise(g.tensor(operands[1])?, g.tensor(operands[2])?, operand(0)?)
        }
        Op::Cast(_) | Op::TopK(_) | Op::Pool(_) | Op::Reduce(_) | Op::Resize(_) => operand(0)?,
        _ if op.only_moves_data() => operand(0)?,
        _ => return None,
    };
    (range.low.is_finite() && range.high.is_finite()).then_some(range)
}

/// Each channel sums only a few products, as where an average pool became a convolution. Its padding is zeros.
fn of_depthwise(weights: &Tensor, bias: &Tensor, x: Range) -> Range {
    let x = x.union(Range::new(0.0, 0.0));
    let mut sums = Vec::from_iter(bias.to_f32().into_iter().map(|bias| Range::new(bias, bias)));
    for tap in weights.to_f32().chunks(sums.len()) {
        for (sum, weight) in sums.iter_mut().zip(tap) {
            let products = Range::of(&[weight * x.low, weight * x.high]);
            *sum = Range::new(sum.low + products.low, sum.high + products.high);
        }
    }
    sums.into_iter().fold(Range::EMPTY, Range::union)
}

/// The values that a function can take at all.
pub(super) fn limits(function: Unary) -> Range {
    match function {
        Unary::Clip(low, high) => Range::new(low.0, high.0),
        Unary::Cos | Unary::Erf | Unary::Sign | Unary::Sin | Unary::Tanh => Range::new(-1.0, 1.0),
        Unary::Sigmoid => Range::new(0.0, 1.0),
        Unary::Gelu | Unary::GeluTanh => Range::new(-0.171, f32::INFINITY),
        Unary::HardSwish => Range::new(-0.375, f32::INFINITY),
        _ => Range::ALL,
    }
}

fn of_function(function: Unary, x: Option<Range>) -> Option<Range> {
    let Some(x) = x else { return Some(limits(function)) };
    if matches!(function, Unary::Cos | Unary::Sin) {
        return Some(limits(function));
    }
    // The others are monotonic between these points: zero, and the troughs of Gelu and HardSwish.
    let points = [x.low, x.high, 0.0, -0.7518, -1.5].map(|point| x.clamp(point));
    Some(Range::of(&points.map(|point| function.compute(point.into()) as f32)))
}

pub(super) fn of_pair(op: Binary, a: Range, b: Range) -> Option<Range> {
    let has_pole = match op {
        Binary::Div => b.clamp(0.0) == 0.0,
        Binary::Pow => a.low < 0.0,
        _ => false,
    };
    let corners =
        [a.low, a.high, a.clamp(0.0)].map(|a| [b.low, b.high].map(|b| op.on_floats(a.into(), b.into()) as f32));
    (!has_pole).then(|| Range::of(corners.as_flattened()))
}
