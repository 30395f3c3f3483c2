//! Merges the chains of reshapes and transposes with which exporters cut images into windows and patches.

use hexlift_ir::{Graph, Value};

use crate::{
    htp::{limits::MAX_RANK, permutation::Permutation},
    rewrite::{
        Choice, Context,
        Miss::NoMatch,
        Outcome,
        patterns::{as_transpose, unreshaped},
        require,
    },
};

/// The operand of a transpose that only this reshape reads, and its permutation.
fn earlier_transpose(g: &Graph, reshaped: Value) -> Option<(Value, Permutation)> {
    let transposed = unreshaped(g, reshaped)?;
    let (x, perm) = as_transpose(g, transposed)?;
    (g.has_one_user(reshaped) && g.has_one_user(transposed)).then(|| (x, Permutation::new(&g.shape(x), &perm)))
}

/// Such a chain often goes to channels-first and back. Merged, it leaves the channels where they are.
pub(crate) fn merge_transposes(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// Bounds the work at each transpose. Later rounds go on from there.
    const LONGEST_CHAIN: usize = 8;
    let (mut x, perm) = as_transpose(g, value).ok_or(NoMatch)?;
    let mut merged = Permutation::new(&g.shape(x), &perm);
    let mut cost_apart = merged.cost();
    let mut best = None;
    let mut best_gain = 0.0;
    for _ in 1..LONGEST_CHAIN {
        let Some((source, earlier)) = earlier_transpose(g, x) else {
            break;
        };
        let Some(both) = earlier.then(&merged) else { break };
        x = source;
        merged = both;
        cost_apart += earlier.cost();
        // What gains less than half a pass is within the error of the costs.
        let gain = cost_apart - merged.cost();
        if gain > best_gain + 0.5 {
            best = Some((x, merged.clone()));
            best_gain = gain;
        }
    }
    let (x, merged) = best.ok_or(NoMatch)?;
    require(cx.choose(g, Choice::MergeTransposes, true))?;
    let moved = merged.apply(g, x)?;
    Ok(g.reshape(moved, &g.shape(value))?)
}

/// Most transposes of five axes take the NPU fifty to two thousand times as long as two or three of four do.
pub(crate) fn transpose_in_steps(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (x, perm) = as_transpose(g, value).ok_or(NoMatch)?;
    let permutation = Permutation::new(&g.shape(x), &perm);
    require(permutation.rank() == MAX_RANK && cx.choose(g, Choice::TransposeInSteps, true))?;
    let moved = permutation.apply_in_steps(g, x)?;
    Ok(g.reshape(moved, &g.shape(value))?)
}
