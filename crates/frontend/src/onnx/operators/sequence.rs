//! Lists of tensors. Their lengths and the positions in them are known at compile time, so they leave no trace.

use hexlift_ir::{Graph, Result, Value, ensure, nn};

use super::{Family, Import::OnSequence};
use crate::onnx::{
    Binding,
    node::{Node, required, resolve_axis, size, sizes},
};

pub(super) const OPERATORS: Family = &[
    ("ConcatFromSequence", OnSequence(concat)),
    (
        "SequenceAt",
        OnSequence(|g, n, list| Ok(Binding::Value(list[position(g, n, 1, &list, 0)?]))),
    ),
    (
        "SequenceConstruct",
        OnSequence(|_, n, _| n.all_inputs().map(Binding::Sequence)),
    ),
    (
        "SequenceEmpty",
        OnSequence(|_, n, _| n.dtype("dtype").map(|_| Binding::Sequence(Vec::new()))),
    ),
    ("SequenceErase", OnSequence(erase)),
    ("SequenceInsert", OnSequence(insert)),
    (
        "SequenceLength",
        OnSequence(|g, _, list| Ok(Binding::Value(g.indices(&[], [list.len()])))),
    ),
    ("SplitToSequence", OnSequence(split)),
];

/// A position that may count from the end. By default it is the last, of the list and `extra` places after it.
fn position(g: &Graph, node: &Node, index: usize, list: &[Value], extra: usize) -> Result<usize> {
    let length = list.len() as i64;
    let places = (list.len() + extra) as i64;
    let position = node
        .optional_number(g, index)?
        .map_or(places - 1, |position| position as i64);
    ensure!(
        (-length..places).contains(&position),
        "a sequence of {length} has no position {position}"
    );
    Ok((if position < 0 { position + length } else { position }) as usize)
}

fn insert(g: &mut Graph, node: &Node, mut list: Vec<Value>) -> Result<Binding> {
    list.insert(position(g, node, 2, &list, 1)?, node.input(1)?);
    Ok(Binding::Sequence(list))
}

fn erase(g: &mut Graph, node: &Node, mut list: Vec<Value>) -> Result<Binding> {
    list.remove(position(g, node, 1, &list, 0)?);
    Ok(Binding::Sequence(list))
}

fn concat(g: &mut Graph, node: &Node, list: Vec<Value>) -> Result<Binding> {
    ensure!(!list.is_empty(), "its sequence is empty");
    let is_new = node.flag("new_axis", false)?;
    let axis = resolve_axis(
        required("axis", node.int("axis")?)?,
        g.rank(list[0]) + usize::from(is_new),
    )?;
    ensure!(
        list.iter().all(|&part| g.rank(part) == g.rank(list[0])),
        "its parts differ in rank"
    );
    Ok(Binding::Value(if is_new {
        g.stack(&list, axis)?
    } else {
        g.concat(&list, axis)?
    }))
}

fn split(g: &mut Graph, node: &Node, _: Vec<Value>) -> Result<Binding> {
    const MAX_PARTS: usize = 1 << 16;
    let x = node.input(0)?;
    let given = node.optional_list(g, 1)?;
    let axis = node.axis(0, g.rank(x))?;
    let keeps_axis = node.flag("keepdims", true)? || given.is_some();
    let total = g.ty(x).shape[axis];
    let lengths = match given {
        Some(lengths) if g.rank(node.input(1)?) > 0 => sizes("length", &lengths, 0)?,
        given => {
            let most = size("length", given.map_or(1, |length| length[0]), 1)?;
            (0..total)
                .step_by(most)
                .map(|start| most.min(total - start))
                .take(MAX_PARTS)
                .collect()
        }
    };
    ensure!(
        lengths.iter().sum::<usize>() == total,
        "its lengths do not split {total} in at most {MAX_PARTS} parts"
    );
    let parts = if keeps_axis {
        nn::split(g, x, axis, &lengths)?
    } else {
        (0..total)
            .map(|position| g.at(x, axis, position))
            .collect::<Result<_>>()?
    };
    Ok(Binding::Sequence(parts))
}
