//! Replaces slices, gathers and joins that pick single channels or single columns, which the NPU moves one by one.
//!
//! Exporters write the same selection in many ways. So a rule does not match operators: it sends each element's
//! position through them, and looks at what comes out.

use std::collections::{BTreeSet, HashMap};

use hexlift_ir::{
    Graph, Value,
    ops::{Gather, Linear, Op, Slice, SpaceToDepth, Span, Unary},
};
use hexlift_tensor::{DType, Tensor, TensorType};

use crate::{
    htp::limits::CHANNEL_BLOCK,
    rewrite::{
        Choice, Context,
        Miss::NoMatch,
        Outcome,
        patterns::{comes_from_layer, dims, unreshaped},
        require,
    },
};

/// Bounds the nodes that are followed from one value.
const MOST_NODES: usize = 24;
/// Bounds the memory for the positions.
const MOST_ELEMENTS: usize = 1 << 23;

/// Nodes that make one value from nothing but the elements of another, some of them negated.
struct Selection {
    source: Value,
    /// From the result backwards.
    nodes: Vec<Value>,
}

impl Selection {
    /// The shortest one that ends in `value` and begins at a source that suits.
    fn find(g: &Graph, value: Value, suits: impl Fn(Value) -> bool) -> Option<Self> {
        let mut waiting = BTreeSet::from([value]);
        let mut nodes = Vec::new();
        while nodes.len() < MOST_NODES && g.dtype(value).is_float() {
            let node = waiting.pop_last()?;
            if waiting.is_empty() && node != value && suits(node) {
                return (g.ty(node).elements() <= MOST_ELEMENTS).then_some(Self { source: node, nodes });
            }
            match (g.op(node)?, g.operands(node)) {
                (Op::Gather(_), &[x, indices]) if g.tensor(indices).is_some() => _ = waiting.insert(x),
                (
                    Op::Concat(_) | Op::Reshape(_) | Op::Slice(_) | Op::Transpose(_) | Op::Unary(Unary::Neg),
                    operands,
                ) => {
                    waiting.extend(operands);
                }
                _ => return None,
            }
            nodes.push(node);
        }
        None
    }

    /// For each element of the result, the position in the source that it has, counted from 1, and with its sign.
    fn positions(&self, g: &Graph) -> Outcome<Vec<i64>> {
        let count = g.ty(self.source).elements() as i64;
        let mut traced = HashMap::from([(
            self.source,
            Tensor::from_integers(DType::Int32, &g.shape(self.source), 1..=count),
        )]);
        for &node in self.nodes.iter().rev() {
            require(g.ty(node).elements() <= MOST_ELEMENTS)?;
            let operands = g
                .operands(node)
                .iter()
                .map(|&operand| traced.get(&operand).or(g.tensor(operand)));
            let operands = operands.collect::<Option<Vec<_>>>().ok_or(NoMatch)?;
            let result = g
                .op(node)
                .ok_or(NoMatch)?
                .evaluate(&operands, &TensorType::new(DType::Int32, g.shape(node)))?;
            traced.insert(node, result);
        }
        Ok(traced[&self.nodes[0]].to_i64())
    }
}

/// Whether exporters end a selection of several steps in this value.
fn is_joined(g: &Graph, value: Value) -> bool {
    matches!(g.op(unreshaped(g, value).unwrap_or(value)), Some(Op::Concat(_)))
}

/// Blocks of pixels that become channels in any order: `PixelUnshuffle`, YOLO's Focus, and Swin's patch merging.
pub(crate) fn fuse_space_to_depth(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let is_shuffled = unreshaped(g, value).is_some_and(|x| matches!(g.op(x), Some(Op::Transpose(_))));
    require(g.rank(value) == 4 && (is_joined(g, value) || is_shuffled))?;
    for to_channels_last in [[0, 1, 2, 3], [0, 2, 3, 1]] {
        let image_of = |x: Value| to_channels_last.map(|axis| g.ty(x).shape[axis]);
        let [batch, rows, columns, depth] = image_of(value);
        let block_size = |x: Value| {
            let [n, height, width, channels] = (g.rank(x) == 4).then(|| image_of(x))?;
            let size = height / rows;
            let fits = [n, height, width, channels * size * size] == [batch, rows * size, columns * size, depth];
            (fits && size > 1).then_some(size)
        };
        let Some(selection) = Selection::find(g, value, |x| block_size(x).is_some()) else {
            continue;
        };
        let x = selection.source;
        let size = block_size(x).ok_or(NoMatch)?;

        // What the NPU's operator would give, to be compared with the selection pixel by pixel.
        let count = g.ty(x).elements() as i64;
        let in_blocks = Tensor::from_integers(DType::Int32, &g.shape(x), 1..=count)
            .permute(&to_channels_last)
            .reshape(&[batch * rows, size, columns, depth / size])
            .permute(&[0, 2, 1, 3])
            .to_i64();
        let selected = Tensor::from_integers(DType::Int32, &g.shape(value), selection.positions(g)?)
            .permute(&to_channels_last)
            .to_i64();
        let channel_of: HashMap<i64, usize> = in_blocks[..depth].iter().copied().zip(0..).collect();
        let order = selected[..depth]
            .iter()
            .map(|position| channel_of.get(position).copied());
        let order = order.collect::<Option<Vec<_>>>().ok_or(NoMatch)?;
        let mut pixels = in_blocks.chunks(depth).zip(selected.chunks(depth));
        require(pixels.all(|(block, pixel)| order.iter().map(|&channel| &block[channel]).eq(pixel)))?;

        require(cx.choose(g, Choice::FuseSpaceToDepth, cx.can_add_activations()))?;
        return Ok(g.with_axis_last(x, to_channels_last[3], |g, image| {
            let blocks = g.apply(SpaceToDepth(size), &[image])?;
            if order.is_sorted() {
                Ok(blocks)
            } else {
                g.take(blocks, 3, &order)
            }
        })?);
    }
    Err(NoMatch)
}

/// A join of parts of the same rows, such as the rotation in RoPE.
pub(crate) fn join_by_product(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    require(is_joined(g, value))?;
    by_product(g, cx, value, Choice::JoinByProduct)
}

/// A gather of channels, or a slice that skips or reverses them.
pub(crate) fn select_by_product(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let is_last = |axis: usize| axis + 1 == g.rank(value);
    require(match g.op(value) {
        Some(&Op::Gather(Gather { axis })) => is_last(axis),
        Some(Op::Slice(slice)) => slice
            .spans
            .iter()
            .any(|span| is_last(span.axis) && span.step != 1 && span.len > 1),
        _ => false,
    })?;
    by_product(g, cx, value, Choice::SelectByProduct)
}

/// The same selection from every row is a product with a matrix of zeros and ones, which moves finite numbers exactly.
fn by_product(g: &mut Graph, cx: &Context, value: Value, choice: Choice) -> Outcome {
    const MOST_WEIGHTS: usize = 1 << 20;
    /// With fewer rows, reading the matrix takes longer than the selection.
    const FEWEST_ROWS: usize = 64;
    let shape = g.shape(value);
    let (&outputs, leading) = shape.split_last().ok_or(NoMatch)?;
    let has_same_rows = |x: Value| g.ty(x).shape.split_last().is_some_and(|(_, own)| own == leading);
    let selection = Selection::find(g, value, has_same_rows).ok_or(NoMatch)?;
    let x = selection.source;
    let inputs = g.shape(x)[leading.len()];
    // Whole runs of channels are copied quickly, but in fixed point one that is negated has to be converted.
    let is_slow = |&node: &Value| match g.op(node) {
        Some(Op::Slice(slice)) => slice.spans.iter().any(|span| span.step != 1),
        Some(Op::Unary(_)) => !cx.in_fp16(),
        op => matches!(op, Some(Op::Gather(_))),
    };
    require(inputs * outputs <= MOST_WEIGHTS && selection.nodes.iter().any(is_slow))?;
    let positions = selection.positions(g)?;
    let first_row = &positions[..outputs];
    let is_like_first = |(row, picked): (usize, &[i64])| {
        let moved = |&position: &i64| position + position.signum() * (row * inputs) as i64;
        first_row.iter().map(moved).eq(picked.iter().copied())
    };
    require(positions.chunks(outputs).enumerate().all(is_like_first))?;

    let rows: usize = leading.iter().product();
    let pays = rows >= FEWEST_ROWS.max(inputs / 2) && comes_from_layer(g, x) && cx.can_add_activations();
    require(cx.choose(g, choice, pays))?;
    let weight = |at: usize| {
        let position = first_row[at % outputs];
        if position.abs() == (at / outputs + 1) as i64 {
            position.signum() as f64
        } else {
            0.0
        }
    };
    let weights = g.table(g.dtype(x), &[inputs, outputs], weight)?;
    let bias = g.filled(g.dtype(x), &[outputs], 0.0)?;
    Ok(g.apply(Linear, &[x, weights, bias])?)
}

/// But for 16-bit fixed point, the NPU gathers an image's columns several times faster than it skips or reverses them.
pub(crate) fn gather_columns(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const COLUMNS: usize = 2;
    const FEWEST_ELEMENTS: usize = 1 << 14;
    let (Some(Op::Slice(Slice { spans })), &[x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    let [.., channels] = dims::<4>(g, x)?;
    let (strided, others): (Vec<Span>, _) = spans
        .into_iter()
        .partition(|span| span.axis == COLUMNS && span.step != 1);
    let &[span] = &strided[..] else { return Err(NoMatch) };
    require(g.dtype(x).is_float() && span.len > 1)?;
    let is_large = channels >= CHANNEL_BLOCK && g.ty(value).elements() >= FEWEST_ELEMENTS;
    require(cx.choose(g, Choice::GatherColumns, is_large && cx.fixed_point_bits() != Some(16)))?;
    let columns = Vec::from_iter((0..span.len).map(|at| span.start.wrapping_add_signed(at as isize * span.step)));
    let rest = g.apply(Slice { spans: others }, &[x])?;
    Ok(g.take(rest, COLUMNS, &columns)?)
}
