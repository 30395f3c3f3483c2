//! Pads a sequence to whole tiles of rows, once for all the layers that it passes through.
//!
//! In 8 bits a fully connected layer on 50, 77 or 197 rows takes up to three times as long as on the next multiple of
//! eight. Copying around each layer would cost half of that gain, so every operator that treats the rows apart gets
//! them padded too. The others, such as an attention for its keys and values, read a slice.

use std::collections::HashMap;

use hexlift_ir::{Graph, Result, Value, ops::Op};

use crate::rewrite::{Choice, Context, Miss::NoMatch, Need, Outcome, Rewriter, require};

pub(crate) const RULES: &[&str] = &[Choice::PadRows.name()];

const TILE_ROWS: usize = 8;

pub(crate) fn run(rewriter: &mut Rewriter) {
    let name = Choice::PadRows.name();
    let mut rows = Rows::default();
    rewriter.rebuild(|g, cx, journal, value| {
        if cx.options.disabled.contains(name) {
            return value;
        }
        let outcome = rows.visit(g, cx, value);
        journal.record(name, Need::Optional, g, value, outcome).unwrap_or(value)
    });
    // Most slices have no reader left, and would take the model's names with them.
    for slice in rows.slices {
        rewriter.move_labels_to_source(slice);
    }
}

/// A tensor that goes on beyond its last row.
#[derive(Clone, Copy)]
struct Padded {
    value: Value,
    axis: usize,
}

#[derive(Default)]
struct Rows {
    /// The padded form of each value that has one.
    padded: HashMap<Value, Padded>,
    /// The values that drop the padding again.
    slices: Vec<Value>,
}

impl Rows {
    fn visit(&mut self, g: &mut Graph, cx: &Context, value: Value) -> Outcome {
        let op = g.op(value).ok_or(NoMatch)?.clone();
        let mut operands = g.operands(value).to_vec();
        if matches!(op, Op::Reshape(_) | Op::Transpose(_)) {
            // The value itself stays, so that an operator that needs it whole has it sliced before it is moved.
            let padded = moved(g, value, *self.padded.get(&operands[0]).ok_or(NoMatch)?)?;
            self.padded.extend(padded.map(|padded| (value, padded)));
            return Err(NoMatch);
        }

        let rank = g.rank(value);
        let axis_of = |operand: &Value| self.padded.get(operand).map(|padded| padded.axis);
        let axis = match &op {
            Op::Linear(_) => {
                let padded_axis = axis_of(&operands[0]).filter(|&axis| axis + 1 < rank);
                padded_axis.or_else(|| axis_to_pad(g, cx, value)).ok_or(NoMatch)?
            }
            Op::MatMul(_) => axis_of(&operands[0]).filter(|&axis| axis + 2 == rank).ok_or(NoMatch)?,
            _ => {
                let axis = operands.iter().find_map(axis_of).ok_or(NoMatch)?;
                require(op.axes().is_some_and(|axes| !axes.contains(&axis)))?;
                require(
                    operands
                        .iter()
                        .chain([&value])
                        .all(|&tensor| g.dtype(tensor).is_float()),
                )?;
                axis
            }
        };
        let is_product = matches!(op, Op::Linear(_) | Op::MatMul(_));
        let with_rows = if is_product { 1 } else { operands.len() };
        for operand in &mut operands[..with_rows] {
            *operand = match self.padded.get(operand) {
                Some(padded) if padded.axis == axis => padded.value,
                _ if g.ty(*operand).shape[axis] == 1 => *operand,
                _ => with_last_rows_repeated(g, *operand, axis)?,
            };
        }
        let padded = g.apply(op, &operands)?;
        let sliced = g.narrow(padded, axis, 0, g.shape(value)[axis])?;
        self.padded.insert(sliced, Padded { value: padded, axis });
        self.slices.push(sliced);
        Ok(sliced)
    }
}

/// The axis of a layer's rows, if the padding is to begin there.
fn axis_to_pad(g: &Graph, cx: &Context, layer: Value) -> Option<usize> {
    /// With fewer rows or weights there is nothing to gain, and with more rows the NPU takes another kernel.
    const SLOW_ROWS: std::ops::Range<usize> = 33..256;
    const FEWEST_WEIGHTS: usize = 1 << 15;
    let shape = g.shape(layer);
    let axis = shape.len().checked_sub(2)?;
    let rows: usize = shape[..=axis].iter().product();
    if rows.is_multiple_of(TILE_ROWS) || 2 * shape[axis] < TILE_ROWS {
        return None;
    }
    let weights = g.ty(g.operands(layer)[1]).elements();
    // The pixels of an image, as in ConvNeXt, get the fast kernel as they are.
    let is_slow = rows == shape[axis] && SLOW_ROWS.contains(&rows) && weights >= FEWEST_WEIGHTS;
    let pays = is_slow && cx.fixed_point_bits() == Some(8);
    cx.choose(g, Choice::PadRows, pays).then_some(axis)
}

/// Unlike zeros, copies of real rows stay within every range that is calibrated on those.
fn with_last_rows_repeated(g: &mut Graph, x: Value, axis: usize) -> Result<Value> {
    let rows = g.shape(x)[axis];
    let missing = rows.next_multiple_of(TILE_ROWS) - rows;
    let last = g.narrow(x, axis, rows - missing, missing)?;
    g.concat(&[x, last], axis)
}

/// The padded form of a reshape or a transpose, unless that mixes the rows with another axis.
fn moved(g: &mut Graph, value: Value, operand: Padded) -> Result<Option<Padded>> {
    if let Some(Op::Transpose(transpose)) = g.op(value).cloned() {
        let axis = transpose.0.iter().position(|&from| from == operand.axis);
        let value = g.apply(transpose, &[operand.value])?;
        return Ok(axis.map(|axis| Padded { value, axis }));
    }
    let from = g.shape(g.operands(value)[0]);
    let mut to = g.shape(value);
    let outer = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
    let holds_rows = |&axis: &usize| to[axis] == from[operand.axis] && outer(&to, axis) == outer(&from, operand.axis);
    let Some(axis) = (0..to.len()).find(holds_rows) else {
        return Ok(None);
    };
    to[axis] = g.shape(operand.value)[operand.axis];
    let value = g.reshape(operand.value, &to)?;
    Ok(Some(Padded { value, axis }))
}
