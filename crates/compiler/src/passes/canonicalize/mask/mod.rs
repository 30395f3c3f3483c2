//! Makes masks of minus infinity or the lowest float safe for fp16, and with that removes the NaN check after Softmax.
//!
//! In float32 such a mask swallows the score that it is added to. So a row that is wholly masked with the lowest float
//! comes out of Softmax uniform, and one masked with minus infinity comes out as NaN, which PyTorch's check then turns
//! into zeros. A moderate mask would do neither. Each masked tensor is therefore followed as two: its ordinary values,
//! and marks for the masked places. They are joined, exactly, where an operator makes the mask's size irrelevant.
//!
//! A mask that reaches anything else is left alone, and its constant is then refused as out of range.

mod split;

use std::collections::{HashMap, HashSet};

use hexlift_ir::{
    Graph, Result, Source, Value,
    ops::{Binary, Op, Pooling, Reduction, Unary},
    pattern::either_order,
};

use self::split::{INFINITE, MASKED, Split, Splitter};
use crate::{
    passes::optimize::fold::fold_pad,
    rewrite::{Context, Miss::NoMatch, Need, Outcome, Rewriter, matched, require},
};

const DROP_NAN_CHECK: &str = "drop-softmax-nan-check";
const MAKE_SAFE: &str = "make-mask-safe";
pub(crate) const RULES: &[&str] = &[DROP_NAN_CHECK, MAKE_SAFE];

/// The two rules share what the pass has learnt of the earlier values, so it drives them itself.
pub(crate) fn run(rewriter: &mut Rewriter) {
    let mut masks = Masks::default();
    rewriter.rebuild(|g, cx, journal, value| {
        // A mask that cannot be followed stays as it is, and lowering refuses its constant.
        if let Err(error) = masks.splitter.visit(g, value) {
            journal.skip(MAKE_SAFE, error.about(g.origin(value)));
        }
        masks.note_if_unbounded(g, value);
        for name in [DROP_NAN_CHECK, MAKE_SAFE] {
            if cx.options.disabled.contains(name) {
                continue;
            }
            let outcome = if name == MAKE_SAFE {
                masks.absorb(g, cx, value)
            } else {
                masks.drop_nan_check(g, cx, value)
            };
            if let Some(result) = journal.record(name, Need::Required, g, value, outcome) {
                return result;
            }
        }
        value
    });
}

/// A mask that the app passes in is kept at or above this.
const INPUT_FLOOR: f64 = -60_000.0;

/// The NPU cannot compare an infinity, and on V81 not even bound one. But a product takes it for -131008, so it is
/// scaled into range, bounded there, and scaled back.
fn floor_input(g: &mut Graph, cx: &Context, x: Value) -> Result<Value> {
    const SCALE: f64 = 0.25;
    if cx.fixed_point_bits().is_some() {
        return Ok(x);
    }
    let small = g.scale(x, SCALE)?;
    let bounded = g.unary(Unary::clip((SCALE * INPUT_FLOOR) as f32, f32::INFINITY), small)?;
    g.scale(bounded, SCALE.recip())
}

#[derive(Default)]
struct Masks {
    splitter: Splitter,
    /// Values that hold minus infinity if the app passes it in.
    unbounded: HashSet<Value>,
    /// The operand that each rewritten Softmax had before.
    scores: HashMap<Value, Value>,
}

impl Masks {
    fn note_if_unbounded(&mut self, g: &Graph, value: Value) {
        let is_unbounded = match g.source(value) {
            Source::Input => g.dtype(value).is_float(),
            Source::Constant(_) => false,
            Source::Op(op, operands) => {
                let passes_on = matches!(
                    op,
                    Op::Binary(_) | Op::Cast(_) | Op::Concat(_) | Op::Pad(_) | Op::Select(_)
                );
                (passes_on || op.only_moves_data())
                    && g.dtype(value).is_float()
                    && operands.iter().any(|operand| self.unbounded.contains(operand))
            }
        };
        if is_unbounded {
            self.unbounded.insert(value);
        }
    }

    /// Such padding goes into the pool's window later, where it takes none of the quantized range.
    fn is_masked_only_by_padding(&self, g: &mut Graph, cx: &Context, pool: Value) -> Result<bool> {
        if !matches!(g.op(pool), Some(Op::Pool(_))) {
            return Ok(false);
        }
        let folded = matched(fold_pad(g, cx, pool))?;
        Ok(folded.is_some_and(|folded| self.splitter.get(g.selected_from(g.operands(folded)[0])).is_none()))
    }

    /// Rebuilds an operator for which any very negative number is as good as another, on operands that fit fp16.
    fn absorb(&mut self, g: &mut Graph, cx: &Context, value: Value) -> Outcome {
        let op = g.op(value).ok_or(NoMatch)?.clone();
        let operands = g.operands(value).to_vec();
        if self.is_masked_only_by_padding(g, cx, value)? {
            return Err(NoMatch);
        }
        let absorbs = match &op {
            Op::Softmax(softmax) => !softmax.log,
            Op::Unary(Unary::Clip(low, _)) => f64::from(low.0) >= MASKED,
            Op::Unary(unary) => matches!(unary, Unary::Exp | Unary::Sigmoid),
            Op::Binary(binary) => binary.compares(),
            Op::Reduce(reduce) => reduce.kind == Reduction::Max,
            Op::Pool(pool) => pool.kind == Pooling::Max,
            Op::ArgMinMax(extreme) => extreme.largest,
            _ => false,
        };
        if !absorbs {
            return Err(NoMatch);
        }
        let join = |&operand: &Value| match (self.splitter.get(operand), &op) {
            (None, Op::Softmax(softmax)) => self.centred(g, cx, operand, softmax.axis),
            (None, _) => Ok(operand),
            (Some(split), Op::Softmax(softmax)) => split.join_for_softmax(g, operand, softmax.axis),
            (Some(split), _) => split.join(g, operand),
        };
        let mut joined = operands.iter().map(join).collect::<Result<Vec<_>>>()?;
        if matches!(op, Op::Softmax(_)) && self.unbounded.contains(&operands[0]) {
            joined[0] = floor_input(g, cx, joined[0])?;
        }
        let rebuilt = g.apply(op, &joined)?;
        require(rebuilt != value)?;
        self.scores.insert(rebuilt, operands[0]);
        Ok(rebuilt)
    }

    /// A mask like -10000 on a whole row changes no probability, but in fp16 it would swallow the scores. So each row's
    /// largest is taken out of the mask, which is small and shared by all layers.
    fn centred(&self, g: &mut Graph, cx: &Context, scores: Value, axis: usize) -> Result<Value> {
        if cx.fixed_point_bits().is_some() {
            return Ok(scores);
        }
        let masked = g
            .as_binary(scores, Binary::Add)
            .into_iter()
            .flat_map(either_order)
            .find(|[_, term]| self.splitter.is_moderate(*term));
        let Some([values, mask]) = masked else {
            return Ok(scores);
        };
        g.subtract_max(mask, &[axis])
            .and_then(|(centred, _)| g.add(values, centred))
    }

    /// `where(isnan(p), fill, p)` after a Softmax. It can only matter for a row that is minus infinity throughout,
    /// and that is known from the mask, which is small and shared by all layers.
    fn drop_nan_check(&self, g: &mut Graph, cx: &Context, value: Value) -> Outcome {
        let (Some(Op::Select(_)), &[is_nan, fill, probabilities]) = (g.op(value), g.operands(value)) else {
            return Err(NoMatch);
        };
        let &Op::Softmax(softmax) = g
            .op(g
                .as_unary(is_nan, Unary::IsNan)
                .filter(|&tested| tested == probabilities)
                .ok_or(NoMatch)?)
            .ok_or(NoMatch)?
        else {
            return Err(NoMatch);
        };
        if softmax.log || g.ty(value) != g.ty(probabilities) {
            return Err(NoMatch);
        }
        let Some(&scores) = self.scores.get(&probabilities) else {
            return Ok(probabilities);
        };
        let (witness, limit) = match (self.splitter.get(scores), self.unbounded.contains(&scores)) {
            (None, true) => (floor_input(g, cx, self.unbounded_term(g, scores))?, INPUT_FLOOR),
            (Some(_), true) => (g.operands(probabilities)[0], f64::midpoint(MASKED, INFINITE)),
            (
                Some(Split {
                    marks,
                    may_be_infinite: true,
                    ..
                }),
                false,
            ) => (marks, INFINITE),
            _ => return Ok(probabilities),
        };
        let largest = g.reduce(Reduction::Max, witness, &[softmax.axis])?;
        let is_alive = g.with_scalar(Binary::Greater, largest, limit)?;
        if g.uniform(fill) != Some(0.0) {
            return Ok(g.select(is_alive, probabilities, fill)?);
        }
        let factor = g.cast(is_alive, g.dtype(value))?;
        Ok(g.mul(probabilities, factor)?)
    }

    /// The one term of a sum that can be infinite, or else the whole sum.
    fn unbounded_term(&self, g: &Graph, sum: Value) -> Value {
        let terms = g
            .as_binary(sum, Binary::Add)
            .into_iter()
            .flatten()
            .filter(|term| self.unbounded.contains(term));
        if let [only] = terms.collect::<Vec<_>>()[..] {
            only
        } else {
            sum
        }
    }
}
