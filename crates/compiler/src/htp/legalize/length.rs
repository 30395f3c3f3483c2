//! Keeps the root of a sum of squares within fp16.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Reduction, Unary},
};

use crate::rewrite::{Context, Miss::NoMatch, Outcome, patterns::unreshaped, require};

/// A square overflows from 256 on and vanishes below 0.0002, where the root of their sum is still far within range. So
/// the terms are measured against the largest.
pub(crate) fn rescale_length(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// The reciprocals of both are normal fp16 numbers.
    const UNITS: [f32; 2] = [1e-4, 16_000.0];
    let radicand = g.as_unary(value, Unary::Sqrt).ok_or(NoMatch)?;
    require(cx.may_be_fp16(g, value))?;
    let with_epsilon = g
        .as_with_scalar(radicand, Binary::Add)
        .filter(|(_, epsilon)| (0.0..=1.0).contains(epsilon));
    let (sum, epsilon) = with_epsilon.unwrap_or((radicand, 0.0));
    let total = g.selected_from(sum);
    let (Some(Op::Reduce(reduce)), &[squares]) = (g.op(total).cloned(), g.operands(total)) else {
        return Err(NoMatch);
    };
    let [x, _] = g
        .as_binary(unreshaped(g, squares).unwrap_or(squares), Binary::Mul)
        .filter(|[a, b]| a == b)
        .ok_or(NoMatch)?;
    let is_same_order =
        sum == total || (matches!(g.op(sum).ok_or(NoMatch)?, Op::Reshape(_)) && g.operands(sum) == [total]);
    if !is_same_order || g.ty(sum) != g.ty(value) || !matches!(reduce.kind, Reduction::Mean | Reduction::Sum) {
        return Err(NoMatch);
    }
    let x = g.reshape(x, &g.shape(squares))?;
    let largest = g
        .unary(Unary::Abs, x)
        .and_then(|sizes| g.reduce(Reduction::Max, sizes, &reduce.axes))?;
    let count = if reduce.kind == Reduction::Sum {
        g.ty(x).elements() / g.ty(total).elements()
    } else {
        1
    };
    let floor = (epsilon / count as f64).sqrt();
    let unit = g.unary(Unary::clip(UNITS[0].max(floor as f32), UNITS[1]), largest)?;
    let ratios = g.div(x, unit)?;
    // Unlike their sum, their mean cannot overflow.
    let mut mean = g
        .mul(ratios, ratios)
        .and_then(|squares| g.reduce(Reduction::Mean, squares, &reduce.axes))?;
    if epsilon > 0.0 {
        let floor = g.scalar(unit, floor);
        let ratio = g.div(floor, unit)?;
        mean = g.mul(ratio, ratio).and_then(|square| g.add(mean, square))?;
    }
    let root = g
        .unary(Unary::Sqrt, mean)
        .and_then(|root| g.scale(root, (count as f64).sqrt()))?;
    let length = g.mul(root, unit)?;
    Ok(g.reshape(length, &g.shape(value))?)
}
