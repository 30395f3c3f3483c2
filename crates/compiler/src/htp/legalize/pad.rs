//! Pads by joining parts.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Margin, PadMode, Slice, Span},
};

/// Pads one axis by joining parts.
pub(crate) fn pad_axis(g: &mut Graph, x: Value, margin: Margin, mode: PadMode, by_lines: bool) -> Result<Value> {
    let Margin { axis, before, after } = margin;
    let mut sides = Vec::new();
    let last = g.ty(x).shape[axis] - 1;
    for (len, edge, start) in [(before, 0, before), (after, last, last.saturating_sub(1))] {
        let mut shape = g.shape(x);
        shape[axis] = len;
        sides.push(match mode {
            PadMode::Constant(fill) => vec![g.filled(g.dtype(x), &shape, fill.0.into())?],
            PadMode::Reflect if by_lines => (0..len)
                .map(|back| g.narrow(x, axis, start - back, 1))
                .collect::<Result<_>>()?,
            PadMode::Reflect => vec![g.apply(
                Slice {
                    spans: vec![Span {
                        axis,
                        start,
                        step: -1,
                        len,
                    }],
                },
                &[x],
            )?],
            PadMode::Edge => vec![g.narrow(x, axis, edge, 1).and_then(|edge| g.broadcast(edge, &shape))?],
        });
    }
    g.concat(&sides.join(&x), axis)
}
