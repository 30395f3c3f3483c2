//! Moves slices towards the inputs, so that what they drop is never computed, and what they part is never joined.

use hexlift_ir::{
    Graph, Value,
    ops::{Conv, Op, Slice, Span},
};

use super::{Choice, Rule, guard_shapes::unreshaped};
use crate::{htp::limits::CHANNEL_BLOCK, rewrite::Context};

pub(super) const RULES: &[Rule] =
    &[(Choice::SplitProjection.name(), split_projection), (Choice::HoistSlice.name(), hoist_slice)];

/// The operand and the span, if `value` shortens one axis.
fn as_slice(g: &Graph, value: Value) -> Option<(Value, Span)> {
    let (Op::Slice(Slice { spans }), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    let cutting: Vec<_> = spans.iter().filter(|it| it.len < g.ty(x).shape[it.axis] || it.step < 0).collect();
    if let [&span] = cutting[..] { Some((x, span)) } else { None }
}

/// A packed projection, such as that of queries, keys and values, becomes one for each part.
fn split_projection(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    let (x, span) = as_slice(g, value)?;
    let layer = unreshaped(g, x).unwrap_or(x);
    // Otherwise some reader wants more than its share, and that would be computed twice.
    let is_parted = g.users(x) * span.len <= g.ty(x).shape[span.axis] && (layer == x || g.has_one_user(layer));
    let part = is_parted.then(|| with_outputs(g, layer, &g.shape(x), span))??;
    cx.choose(g, Choice::SplitProjection, *g.shape(part).last()? >= CHANNEL_BLOCK)?;
    g.reshape(part, &g.shape(value)).ok()
}

/// The layer with only the outputs that a span keeps, when its result is seen in this shape.
fn with_outputs(g: &mut Graph, layer: Value, shape: &[usize], span: Span) -> Option<Value> {
    let (op @ (Op::Linear(_) | Op::Conv(Conv { groups: 1, .. })), &[x, weights, bias]) =
        (g.op(layer)?.clone(), g.operands(layer))
    else {
        return None;
    };
    let outputs = g.tensor(weights).and(g.tensor(bias)).filter(|_| g.quant_params(weights).is_none())?.ty().elements();
    let first = (0..=span.axis).find(|&axis| shape[axis..].iter().product::<usize>() == outputs)?;
    let mut kept = |constant: Value| {
        let leading = g.shape(constant).split_last()?.1.to_vec();
        let split = g.reshape(constant, &[&leading, &shape[first..]].concat()).ok()?;
        let part = sliced(g, split, Span { axis: leading.len() + span.axis - first, ..span })?;
        g.reshape(part, &[leading, vec![outputs / shape[span.axis] * span.len]].concat()).ok()
    };
    let operands = [x, kept(weights)?, kept(bias)?];
    g.on_behalf_of(layer, |g| g.apply(op, &operands)).ok()
}

/// A classifier reads one token of the last layer, so most of that layer is computed for that token alone.
fn hoist_slice(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    let (x, span) = as_slice(g, value).filter(|(x, span)| 2 * span.len <= g.ty(*x).shape[span.axis])?;
    let mut hoist = Hoist::default();
    let part = hoist.part_of(g, x, span).filter(|_| hoist.row_products > 0)?;
    cx.choose(g, Choice::HoistSlice, true).map(|()| part)
}

fn sliced(g: &mut Graph, x: Value, span: Span) -> Option<Value> {
    g.apply(Slice { spans: vec![span] }, &[x]).ok()
}

/// Takes a slice through every operator that has no other reader.
#[derive(Default)]
pub(super) struct Hoist {
    steps: usize,
    /// The matrix products that now have fewer rows.
    row_products: usize,
    /// The tensors that have to be sliced at run time.
    pub live_slices: usize,
}

impl Hoist {
    /// Bounds the recursion. The next sweep goes on from there.
    const MAX_STEPS: usize = 64;

    pub fn part_of(&mut self, g: &mut Graph, x: Value, span: Span) -> Option<Value> {
        self.steps += 1;
        if g.has_one_user(x) && self.steps <= Self::MAX_STEPS {
            let part = g.on_behalf_of(x, |g| self.through(g, x, span));
            if part.is_some() {
                return part;
            }
        }
        self.live_slices += usize::from(g.tensor(x).is_none() && !matches!(g.op(x), Some(Op::Broadcast(_))));
        sliced(g, x, span)
    }

    fn through(&mut self, g: &mut Graph, x: Value, span: Span) -> Option<Value> {
        let (op, mut operands, mut shape) = (g.op(x)?.clone(), g.operands(x).to_vec(), g.shape(x));
        let from_end = shape.len() - span.axis;
        let (affected, inner) = match &op {
            Op::Reshape(_) => {
                let inner = before_reshape(&g.shape(operands[0]), &shape, span)?;
                let part = self.part_of(g, operands[0], inner)?;
                shape[span.axis] = span.len;
                return g.reshape(part, &shape).ok();
            }
            Op::Linear(_) if from_end == 1 => return with_outputs(g, x, &shape, span),
            Op::Linear(_) | Op::MatMul(_) if from_end == 2 => {
                self.row_products += 1;
                (1, span)
            }
            Op::Linear(_) => (1, span),
            Op::MatMul(_) if from_end > 2 => (2, span),
            Op::Transpose(transpose) => (1, Span { axis: transpose.0[span.axis], ..span }),
            _ if !op.axes()?.contains(&span.axis) => (operands.len(), span),
            _ => return None,
        };
        for operand in &mut operands[..affected] {
            if g.ty(*operand).shape[inner.axis] > 1 {
                *operand = self.part_of(g, *operand, inner)?;
            }
        }
        g.apply(op, &operands).ok()
    }
}

/// The span of `from` that holds a span of `to`, if its axis is one of `from`, or the outermost part of one.
fn before_reshape(from: &[usize], to: &[usize], span: Span) -> Option<Span> {
    let (outer, size) = (to[..span.axis].iter().product::<usize>(), to[span.axis]);
    let axis = (0..from.len()).rfind(|&axis| from[..axis].iter().product::<usize>() == outer)?;
    let inner = from[axis] / size;
    (from[axis].is_multiple_of(size) && (inner == 1 || span.step == 1)).then_some(Span {
        axis,
        start: span.start * inner,
        len: span.len * inner,
        ..span
    })
}
