//! The Fourier transform of audio models, and the operators that read its complex result.

use hexlift_ir::{Graph, NodeError, Result, Value, ensure, nn};

use super::{
    Family,
    Import::{Complex, One},
};
use crate::tflite::node::{Node, Operand};

pub(super) const OPERATORS: Family = &[
    ("COMPLEX_ABS", One(magnitude)),
    ("IMAG", One(|_, n| Ok(parts(n)?[1]))),
    ("REAL", One(|_, n| Ok(parts(n)?[0]))),
    ("RFFT2D", Complex(transform)),
];

fn parts(node: &Node) -> Result<[Value; 2]> {
    match node.operand(0) {
        Some(Operand::Complex(parts)) => Ok(parts),
        _ => Err(NodeError::invalid("its input is not complex")),
    }
}

fn magnitude(g: &mut Graph, node: &Node) -> Result<Value> {
    let parts = parts(node)?;
    let axis = g.rank(parts[0]);
    let pairs = g.stack(&parts, axis)?;
    let length = nn::reduce(g, pairs, nn::ReduceKind::L2, &[axis])?;
    g.squeeze(length, &[axis])
}

/// Along the last two axes. A transform of one axis comes with a unit axis before it.
fn transform(g: &mut Graph, node: &Node) -> Result<[Value; 2]> {
    let (x, lengths) = (node.input(0)?, node.sizes(g, 1)?);
    let rank = g.rank(x);
    ensure!(
        rank >= 2 && lengths.len() == 2 && !lengths.contains(&0),
        "the lengths {lengths:?} do not fit {}",
        g.ty(x)
    );
    let along = |axis: usize, length: usize| nn::DftParams {
        axis,
        length: Some(length),
        is_inverse: false,
        is_onesided: axis == rank - 1,
    };
    let signal = g.unsqueeze(x, rank)?;
    let mut spectrum = nn::dft(g, signal, &along(rank - 1, lengths[1]))?;
    if lengths[0].max(g.shape(x)[rank - 2]) > 1 {
        spectrum = nn::dft(g, spectrum, &along(rank - 2, lengths[0]))?;
    }
    Ok([g.at(spectrum, rank, 0)?, g.at(spectrum, rank, 1)?])
}
