//! Lays a sequence out for a convolution.
//!
//! The NPU works on tiles of eight rows, so an image that is one row high wastes most of its time and its memory.

use std::ops::RangeInclusive;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Conv, Margin, Op, PadMode, Window, WindowAxis},
    workload::LONGEST_AXIS,
};

use crate::rewrite::{
    Choice, Context,
    Miss::NoMatch,
    Outcome,
    patterns::{dims, unreshaped},
    require,
};

/// A longer column takes long to compile.
const LONGEST_COLUMN: usize = 512;

/// A taller kernel has no fast form.
const TALLEST_KERNEL: usize = 9;

struct SequenceConv {
    sliding: WindowAxis,
    groups: usize,
    operands: [Value; 3],
    length: usize,
    places: usize,
}

impl SequenceConv {
    fn of(g: &Graph, value: Value) -> Option<Self> {
        let (Op::Conv(Conv { window, groups }), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else {
            return None;
        };
        let [sliding] = window.0[..].try_into().ok()?;
        let length = g.ty(x).shape[1];
        let places = g.ty(value).shape[1];
        Some(Self {
            sliding,
            groups: *groups,
            operands: [x, weights, bias],
            length,
            places,
        })
    }

    fn suits_a_column(&self) -> bool {
        (2..=TALLEST_KERNEL).contains(&self.sliding.kernel) && self.sliding.dilation == 1
    }

    /// The result of sliding this window over `image`, in the shape of `value`.
    fn over(&self, g: &mut Graph, image: Value, window: [WindowAxis; 2], value: Value) -> Result<Value> {
        let [_, weights, bias] = self.operands;
        let window = Window(window.to_vec());
        let kernel = g.reshape(weights, &[&window.kernel(), &g.shape(weights)[1..]].concat())?;
        let sums = g.apply(
            Conv {
                window,
                groups: self.groups,
            },
            &[image, kernel, bias],
        )?;
        g.reshape(sums, &g.shape(value))
    }
}

/// The number of rows that fills the fewest tiles. So that a chain of layers keeps it, it depends on the window only
/// where that reaches further than a row is wide.
fn best_rows(places: usize, reach: usize) -> Option<usize> {
    const TILE: [usize; 2] = [8, 4];
    const USUAL_OVERLAP: usize = 4;
    const FEW_ROWS: usize = 32;
    /// The compiler cuts a convolution into strips of whole rows, and wider ones take up to four times as long.
    const WIDTHS: RangeInclusive<usize> = 128..=512;
    let tiles = |rows: &usize| rows.div_ceil(TILE[0]) * (places / rows + USUAL_OVERLAP).div_ceil(TILE[1]);
    let few = (2..=FEW_ROWS)
        .filter(|&rows| places.is_multiple_of(rows))
        .min_by_key(tiles);
    if few.is_some_and(|rows| places / rows <= *WIDTHS.end()) {
        return few;
    }
    WIDTHS
        .filter(|&width| width >= reach && places.is_multiple_of(width))
        .map(|width| places / width)
        .filter(|&rows| rows >= TILE[0])
        .min_by_key(tiles)
        .or(few)
}

/// Cuts the sequence into rows. Each borrows from its neighbours what the window sees beyond its ends.
pub(crate) fn fold_sequence(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const SHORTEST: usize = 64;
    const SHORTEST_BESIDE_A_COLUMN: usize = 256;
    let conv = SequenceConv::of(g, value)
        .filter(|conv| conv.length == conv.places * conv.sliding.stride)
        .ok_or(NoMatch)?;
    let sliding = conv.sliding;
    let rows = best_rows(conv.places, sliding.receptive_field() - 1).ok_or(NoMatch)?;
    let [batch, _, channels] = dims(g, conv.operands[0])?;
    let width = conv.length / rows;
    let before = sliding.before;
    let after = sliding.receptive_field().saturating_sub(sliding.stride + before);
    // In 16-bit fixed point the compiler misreads the slices of a reshaped slice that takes strides.
    let follows_strides =
        matches!(g.op(conv.operands[0]), Some(Op::Slice(slice)) if slice.spans.iter().any(|span| span.step != 1));
    if before.max(after) > width || follows_strides {
        return Err(NoMatch);
    }
    let shortest = if conv.suits_a_column() {
        SHORTEST_BESIDE_A_COLUMN
    } else {
        SHORTEST
    };
    let pays = conv.places >= shortest && before + after <= width && cx.can_add_activations();
    require(cx.choose(g, Choice::FoldSequence, pays))?;
    let image = g.reshape(conv.operands[0], &[batch, rows, width, channels])?;
    let mut borrowed = |first_column: usize, columns: usize, first_row: usize| {
        let ends = g.narrow(image, 2, first_column, columns)?;
        let ends = g.narrow(ends, 1, first_row, rows - 1)?;
        let zeros = Margin {
            axis: 1,
            before: 1 - first_row,
            after: first_row,
        };
        g.pad(ends, [zeros], PadMode::ZEROS)
    };
    let parts = [borrowed(width - before, before, 0)?, image, borrowed(0, after, 1)?];
    let widened = g.concat(&parts, 2)?;
    // Where the windows leave gaps, the last columns are not seen.
    let seen = g.narrow(widened, 2, 0, width - sliding.stride + sliding.receptive_field())?;
    Ok(conv.over(
        g,
        seen,
        [
            WindowAxis::POINT,
            WindowAxis {
                before: 0,
                after: 0,
                ..sliding
            },
        ],
        value,
    )?)
}

/// Folds a sequence that `long-window` would otherwise cut into pieces of one row.
pub(crate) fn fold_long_sequence(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    require(SequenceConv::of(g, value).is_some_and(|conv| conv.length > LONGEST_AXIS))?;
    fold_sequence(g, cx, value)
}

/// Computes an elementwise operator on the rows of a folded sequence, so that what lies between two convolutions, such
/// as a mask or a residual sum, never becomes one row.
pub(crate) fn stay_folded(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// Shorter ones go on as the tokens of a transformer.
    const SHORTEST: usize = 2048;
    let op = g.op(value).filter(|op| op.is_elementwise()).ok_or(NoMatch)?.clone();
    let [batch, length, channels] = dims(g, value)?;
    let operands = g.operands(value).to_vec();
    let was_folded = |&operand: &Value| {
        let image = unreshaped(g, operand).and_then(|image| dims(g, image).ok());
        image.is_some_and(|[_, rows, width, _]| best_rows(rows * width, 0) == Some(rows))
    };
    require(operands.iter().any(was_folded))?;
    let rows = best_rows(length, 0).ok_or(NoMatch)?;
    require(cx.choose(g, Choice::StayFolded, length >= SHORTEST))?;
    let fold = |operand: Value| match g.shape(operand)[..] {
        [batch, places, channels] if places == length => g.reshape(operand, &[batch, rows, length / rows, channels]),
        _ => g.unsqueeze(operand, 1),
    };
    let folded = operands.into_iter().map(fold).collect::<Result<Vec<_>>>()?;
    let result = g.apply(op, &folded)?;
    Ok(g.reshape(result, &[batch, length, channels])?)
}

/// A column fills a quarter of each tile, and costs no copy.
pub(crate) fn stand_sequence(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let conv = SequenceConv::of(g, value)
        .filter(|conv| conv.suits_a_column() && conv.places <= 8 * LONGEST_COLUMN)
        .ok_or(NoMatch)?;
    require(cx.choose(g, Choice::StandSequence, conv.places <= LONGEST_COLUMN))?;
    let column = g.unsqueeze(conv.operands[0], 2)?;
    Ok(conv.over(g, column, [conv.sliding, WindowAxis::POINT], value)?)
}

/// The NPU has a fast kernel only for a stride of two on both axes, which on one row changes nothing.
pub(crate) fn stride_both_axes(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let conv = SequenceConv::of(g, value).ok_or(NoMatch)?;
    if conv.sliding.stride != 2 || conv.groups > 1 || !conv.suits_a_column() || conv.places <= LONGEST_COLUMN {
        return Err(NoMatch);
    }
    require(cx.choose(g, Choice::StrideBothAxes, true))?;
    let window = [
        WindowAxis {
            stride: 2,
            ..WindowAxis::POINT
        },
        conv.sliding,
    ];
    let row = g.unsqueeze(conv.operands[0], 1)?;
    Ok(conv.over(g, row, window, value)?)
}

#[cfg(test)]
mod tests {
    use super::best_rows;

    #[test]
    fn a_long_sequence_gets_narrow_rows_unless_its_window_needs_wide_ones() {
        assert_eq!(best_rows(3000, 2), Some(8));
        assert_eq!(best_rows(98_304, 72), Some(192));
        assert_eq!(best_rows(98_304, 1024), Some(8));
        assert_eq!(best_rows(8 * 1009, 2), Some(8));
    }
}
