//! Workarounds for faults that were seen with QAIRT 2.51, but have no reproducer, and so are not listed as errata.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Op, Select, Unary},
};

use crate::rewrite::{Context, Miss::NoMatch, Outcome};

/// Two dilated convolutions in a row were wrong together where their padding was no multiple of the dilation.
pub(crate) fn separate_dilated_convs(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let is_offset = |value: Value| match g.op(value) {
        Some(Op::Conv(conv)) => conv
            .window
            .0
            .iter()
            .any(|axis| !axis.before.is_multiple_of(axis.dilation)),
        _ => false,
    };
    let (Some(op), &[x, weights, bias]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    if !is_offset(value) || !is_offset(x) || !cx.may_be_fp16(g, value) {
        return Err(NoMatch);
    }
    let clipped = g.unary(Unary::BARRIER, x)?;
    Ok(g.apply(op, &[clipped, weights, bias])?)
}

/// In 16 bits a Select that broadcast more than single numbers failed when it was run.
pub(crate) fn broadcast_select_operands(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(Op::Select(_)), operands, shape) = (g.op(value), g.operands(value).to_vec(), g.shape(value)) else {
        return Err(NoMatch);
    };
    let follows_rounding = |operand: &Value| matches!(g.op(g.selected_from(*operand)), Some(Op::FakeQuant(_)));
    if !g.dtype(value).is_float() || (cx.fixed_point_bits().is_none() && !operands.iter().any(follows_rounding)) {
        return Err(NoMatch);
    }
    Ok(select_unbroadcast(g, &operands, &shape)?)
}

fn select_unbroadcast(g: &mut Graph, operands: &[Value], shape: &[usize]) -> Result<Value> {
    const SMALL_MATRIX: usize = 4096;
    let whole = |(index, &operand): (usize, &Value)| match g.ty(operand).elements() {
        1 if index > 0 => Ok(operand),
        _ => g.broadcast(operand, shape),
    };
    let mut operands = operands.iter().enumerate().map(whole).collect::<Result<Vec<_>>>()?;
    // The compiler folds one small matrix of flags and one of numbers into different shapes, but leaves a row alone.
    let count: usize = shape.iter().product();
    if count <= SMALL_MATRIX && shape.iter().rev().take(2).product::<usize>() == count {
        operands = operands
            .into_iter()
            .map(|operand| g.reshape(operand, &[g.ty(operand).elements()]))
            .collect::<Result<_>>()?;
    }
    g.apply(Select, &operands).and_then(|chosen| g.reshape(chosen, shape))
}
