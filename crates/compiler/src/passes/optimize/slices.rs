//! Moves slices towards the inputs, so that what they drop is never computed, and what they split is never joined.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Conv, Op, Slice, Span},
};

use crate::{
    htp::limits::CHANNEL_BLOCK,
    rewrite::{Choice, Context, Miss::NoMatch, Outcome, matched, patterns::unreshaped, require},
};

/// The operand and the span, if `value` shortens one axis.
fn as_slice(g: &Graph, value: Value) -> Option<(Value, Span)> {
    let (Op::Slice(Slice { spans }), &[x]) = (g.op(value)?, g.operands(value)) else {
        return None;
    };
    let cutting: Vec<_> = spans
        .iter()
        .filter(|span| span.len < g.ty(x).shape[span.axis] || span.step < 0)
        .collect();
    if let [&span] = cutting[..] {
        Some((x, span))
    } else {
        None
    }
}

/// A packed projection, such as that of queries, keys and values, becomes one for each part.
pub(crate) fn split_projection(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (x, span) = as_slice(g, value).ok_or(NoMatch)?;
    let layer = unreshaped(g, x).unwrap_or(x);
    // Otherwise some user wants more than its part, and that would be computed twice.
    let is_partitioned = g.users(x) * span.len <= g.ty(x).shape[span.axis] && (layer == x || g.has_one_user(layer));
    require(is_partitioned)?;
    let part = with_outputs(g, layer, &g.shape(x), span)?;
    let pays = *g.shape(part).last().ok_or(NoMatch)? >= CHANNEL_BLOCK;
    // In fixed point, a slice of the channels costs little unless a reshape has split them.
    let is_slice_slow = cx.in_fp16() || (cx.can_add_activations() && layer != x && span.axis + 1 < g.rank(x));
    require(cx.choose(g, Choice::SplitProjection, pays && is_slice_slow))?;
    Ok(g.reshape(part, &g.shape(value))?)
}

/// The layer with only the outputs that a span keeps, when its result is seen in this shape.
fn with_outputs(g: &mut Graph, layer: Value, shape: &[usize], span: Span) -> Outcome {
    let (Some(op @ (Op::Linear(_) | Op::Conv(Conv { groups: 1, .. }))), &[x, weights, bias]) =
        (g.op(layer).cloned(), g.operands(layer))
    else {
        return Err(NoMatch);
    };
    require(g.tensor(weights).is_some() && g.tensor(bias).is_some() && g.quant_params(weights).is_none())?;
    let outputs = g.ty(bias).elements();
    let first = (0..=span.axis)
        .find(|&axis| shape[axis..].iter().product::<usize>() == outputs)
        .ok_or(NoMatch)?;
    let mut kept = |constant: Value| {
        let leading = g.shape(constant)[..g.rank(constant) - 1].to_vec();
        let split = g.reshape(constant, &[&leading, &shape[first..]].concat())?;
        let part = sliced(
            g,
            split,
            Span {
                axis: leading.len() + span.axis - first,
                ..span
            },
        )?;
        g.reshape(part, &[leading, vec![outputs / shape[span.axis] * span.len]].concat())
    };
    let operands = [x, kept(weights)?, kept(bias)?];
    Ok(g.on_behalf_of(layer, |g| g.apply(op, &operands))?)
}

/// A classifier reads one token of the last layer, so most of that layer is computed for that token alone.
pub(crate) fn hoist_slice(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (x, span) = as_slice(g, value)
        .filter(|(x, span)| 2 * span.len <= g.ty(*x).shape[span.axis])
        .ok_or(NoMatch)?;
    let mut hoist = Hoist::default();
    let part = hoist.part_of(g, x, span)?;
    require(hoist.row_products > 0)?;
    // A slice that is hoisted past a FakeQuant can part a tensor from its imported encoding.
    require(cx.choose(g, Choice::HoistSlice, cx.can_add_activations()))?;
    Ok(part)
}

fn sliced(g: &mut Graph, x: Value, span: Span) -> Result<Value> {
    g.apply(Slice { spans: vec![span] }, &[x])
}

/// Takes a slice through every operator that has no other user.
#[derive(Default)]
pub(super) struct Hoist {
    visits: usize,
    /// The matrix products that now have fewer rows.
    row_products: usize,
    /// The tensors that have to be sliced at run time.
    pub runtime_slices: usize,
}

impl Hoist {
    /// Bounds the recursion. The next round goes on from there.
    const MAX_VISITS: usize = 64;

    pub fn part_of(&mut self, g: &mut Graph, x: Value, span: Span) -> Outcome {
        self.visits += 1;
        if g.has_one_user(x)
            && self.visits <= Self::MAX_VISITS
            && let Some(part) = matched(g.on_behalf_of(x, |g| self.through(g, x, span)))?
        {
            return Ok(part);
        }
        self.runtime_slices += usize::from(g.tensor(x).is_none() && !matches!(g.op(x), Some(Op::Broadcast(_))));
        Ok(sliced(g, x, span)?)
    }

    fn through(&mut self, g: &mut Graph, x: Value, span: Span) -> Outcome {
        let op = g.op(x).ok_or(NoMatch)?.clone();
        let mut operands = g.operands(x).to_vec();
        let mut shape = g.shape(x);
        let from_end = shape.len() - span.axis;
        let (affected, inner) = match &op {
            Op::Reshape(_) => {
                let inner = before_reshape(&g.shape(operands[0]), &shape, span).ok_or(NoMatch)?;
                let part = self.part_of(g, operands[0], inner)?;
                shape[span.axis] = span.len;
                return Ok(g.reshape(part, &shape)?);
            }
            Op::Linear(_) if from_end == 1 => return with_outputs(g, x, &shape, span),
            Op::Linear(_) | Op::MatMul(_) if from_end == 2 => {
                self.row_products += 1;
                (1, span)
            }
            Op::Linear(_) => (1, span),
            Op::MatMul(_) if from_end > 2 => (2, span),
            Op::Transpose(transpose) => (
                1,
                Span {
                    axis: transpose.0[span.axis],
                    ..span
                },
            ),
            _ if !op.axes().ok_or(NoMatch)?.contains(&span.axis) => (operands.len(), span),
            _ => return Err(NoMatch),
        };
        for operand in &mut operands[..affected] {
            if g.ty(*operand).shape[inner.axis] > 1 {
                *operand = self.part_of(g, *operand, inner)?;
            }
        }
        Ok(g.apply(op, &operands)?)
    }
}

/// The span of `from` that holds a span of `to`, if its axis is one of `from`, or the outermost part of one.
fn before_reshape(from: &[usize], to: &[usize], span: Span) -> Option<Span> {
    let outer = to[..span.axis].iter().product::<usize>();
    let size = to[span.axis];
    let axis = (0..from.len()).rfind(|&axis| from[..axis].iter().product::<usize>() == outer)?;
    let inner = from[axis] / size;
    (from[axis].is_multiple_of(size) && (inner == 1 || span.step == 1)).then_some(Span {
        axis,
        start: span.start * inner,
        len: span.len * inner,
        ..span
    })
}
