//! Chooses how a border is reflected or repeated.

use hexlift_ir::{
    Graph, Value,
    ops::{Op, Pad, PadMode},
};

use crate::{
    htp::legalize::pad::pad_axis,
    rewrite::{Choice, Context, Miss::NoMatch, Outcome, require},
};

/// A slice that runs backwards, or that cuts across an earlier join, can cost several times the convolution after it.
pub(crate) fn pad_by_lines(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const MOST_LINES: usize = 8;
    let (Some(Op::Pad(Pad { mut margins, mode })), &[x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    let is_narrow = margins
        .iter()
        .all(|margin| margin.before.max(margin.after) <= MOST_LINES);
    if !is_narrow || !(mode == PadMode::Reflect || (mode == PadMode::Edge && margins.len() > 1)) {
        return Err(NoMatch);
    }
    require(cx.choose(g, Choice::PadByLines, true))?;
    margins.sort_by_key(|margin| std::cmp::Reverse(margin.axis));
    Ok(margins
        .into_iter()
        .try_fold(x, |x, margin| pad_axis(g, x, margin, mode, true))?)
}
