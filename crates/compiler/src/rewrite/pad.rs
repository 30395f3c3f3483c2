//! Pads by joining parts. The NPU's own padding is wrong for some shapes in every mode, zeros too, and so is the sum of
//! two padded tensors.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Margin, Op, Pad, PadMode, Slice, Span},
};

use super::Choice;
use crate::rewrite::Context;

/// A slice that runs backwards, or that cuts across an earlier join, can cost several times the convolution after it.
pub(super) fn pad_by_lines(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    const MOST_LINES: usize = 8;
    let (Op::Pad(Pad { mut margins, mode }), &[x]) = (g.op(value)?.clone(), g.operands(value)) else { return None };
    let is_narrow = margins.iter().all(|margin| margin.before.max(margin.after) <= MOST_LINES);
    if !is_narrow || !(mode == PadMode::Reflect || (mode == PadMode::Edge && margins.len() > 1)) {
        return None;
    }
    cx.choose(g, Choice::PadByLines, true)?;
    margins.sort_by_key(|margin| std::cmp::Reverse(margin.axis));
    Some(margins.into_iter().try_fold(x, |x, margin| pad_axis(g, x, margin, mode, true)))
}

pub(super) fn spell_out_pad(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Pad(Pad { margins, mode }), &[x]) = (g.op(value)?.clone(), g.operands(value)) else { return None };
    let is_framed_integer = matches!(mode, PadMode::Constant(_)) && margins.len() > 1 && !g.dtype(x).is_float();
    let pad = |x, margin| {
        if is_framed_integer { pad_as_matrix(g, x, margin, mode) } else { pad_axis(g, x, margin, mode, false) }
    };
    Some(margins.into_iter().try_fold(x, pad))
}

/// The compiler makes one padding again of joins along several axes, and for integers leaves some of it unwritten.
fn pad_as_matrix(g: &mut Graph, x: Value, Margin { axis, before, after }: Margin, mode: PadMode) -> Result<Value> {
    let mut shape = g.shape(x);
    let (rows, run) = (shape[..axis].iter().product(), shape[axis + 1..].iter().product::<usize>());
    let matrix = g.reshape(x, &[rows, shape[axis] * run])?;
    let padded = pad_axis(g, matrix, Margin { axis: 1, before: before * run, after: after * run }, mode, false)?;
    shape[axis] += before + after;
    g.reshape(padded, &shape)
}

fn pad_axis(g: &mut Graph, x: Value, margin: Margin, mode: PadMode, by_lines: bool) -> Result<Value> {
    let Margin { axis, before, after } = margin;
    let (mut sides, last) = (Vec::new(), g.ty(x).shape[axis] - 1);
    for (len, edge, start) in [(before, 0, before), (after, last, last.saturating_sub(1))] {
        let mut shape = g.shape(x);
        shape[axis] = len;
        sides.push(match mode {
            PadMode::Constant(fill) => vec![g.filled(g.dtype(x), &shape, fill.0.into())?],
            PadMode::Reflect if by_lines => {
                (0..len).map(|back| g.narrow(x, axis, start - back, 1)).collect::<Result<_>>()?
            }
            PadMode::Reflect => vec![g.apply(Slice { spans: vec![Span { axis, start, step: -1, len }] }, &[x])?],
            PadMode::Edge => vec![g.narrow(x, axis, edge, 1).and_then(|edge| g.broadcast(edge, &shape))?],
        });
    }
    g.concat(&sides.join(&x), axis)
}
