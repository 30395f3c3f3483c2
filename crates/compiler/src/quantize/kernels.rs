//! The HTP's rules for the operands and results of fixed-point operators.
//!
//! An operator computes in the most bits that one of its tensors has, and the others are converted.

use std::{collections::HashMap, sync::Arc};

use hexlift_tensor::Tensor;

use super::{
    Chip, Kernel, Operand, Stored,
    ties::{keeps_encoding, required_encoding},
};
use crate::{
    encoding::{Fixed, Range},
    graph::{Graph, Value},
    ops::{Binary, Op, Unary},
};

/// The bits in which an operator computes, unless it does so in fp16 or on integers.
pub(super) fn width(g: &Graph, held: &HashMap<Value, Fixed>, value: Value) -> Option<u8> {
    let is_live_float = |it: &Value| g.dtype(*it).is_float() && g.tensor(*it).is_none();
    let mut widths = Vec::new();
    for (index, tensor) in [&value].into_iter().chain(g.operands(value)).enumerate().filter(|(_, it)| is_live_float(it))
    {
        let bits = held.get(tensor)?.bits;
        // A product takes its second factor in any width.
        widths.extend((index != 2 || !matches!(g.op(value), Some(Op::MatMul(_)))).then_some(bits));
    }
    // In 8 bits a running sum is wrong along any axis but the last.
    widths.into_iter().max().map(|bits| if matches!(g.op(value), Some(Op::CumSum(_))) { 16 } else { bits })
}

/// The weights and the bias of a layer are left for the caller.
pub(super) fn kernel(g: &Graph, held: &HashMap<Value, Fixed>, value: Value, bits: u8, chip: Chip) -> Kernel {
    let (op, operands) = (g.op(value).expect("it has a width"), g.operands(value));
    let at_width = |it: &Value| held.get(it).map(|fixed| fixed.with_bits(bits));
    let range_of = |it: Value| g.tensor(it).map_or_else(|| held[&it].range(), Range::of_tensor);
    let result = at_width(&value).map(|fixed| match op {
        // In 16 bits it gives zeros unless the result can hold the logarithm of every step.
        Op::Unary(Unary::Log) if bits > 8 => {
            let x = held[&operands[0]].with_bits(bits);
            Fixed::covering(Range::new(x.scale().ln(), x.range().high.max(1.0).ln()), bits)
        }
        _ => required_encoding(op, bits).unwrap_or(fixed),
    });
    let operand = |(index, &source): (usize, &Value)| {
        if !g.dtype(source).is_float() || (op.has_weights() && index > 0) {
            return Operand::Plain;
        }
        let own = |bits: u8| {
            let given = held.get(&source).copied().or_else(|| g.grid(source)?.as_fixed());
            given.map_or_else(|| Fixed::covering(range_of(source), bits), |fixed| fixed.with_bits(bits))
        };
        let fixed = match (op, result) {
            (Op::MatMul(_), _) if index == 1 => {
                second_factor(own(own_bits(held, source).min(bits).min(chip.most_weight_bits)))
            }
            (Op::Normalize(_) | Op::GroupNorm(_), _) if index == 1 => {
                second_factor(own(bits.min(chip.most_weight_bits)))
            }
            (Op::Normalize(_) | Op::GroupNorm(_), _) if index == 2 => return norm_bias(g, source),
            (Op::Binary(Binary::Max | Binary::Min) | Op::Select(_), Some(result)) => result,
            (Op::Concat(concat), Some(result))
                if is_batch_or_channels(concat.axis, g.rank(value)) && g.uniform(source).is_some() =>
            {
                unlike(range_of(source).within(result.range()), result)
            }
            (Op::Concat(_), Some(result)) if g.tensor(source).is_some() => result,
            (_, Some(result)) if keeps_encoding(g, value) => result,
            (Op::Binary(Binary::Add), Some(result)) => {
                shortened_mask(range_of(source), range_of(operands[1 - index]), result).unwrap_or_else(|| own(bits))
            }
            // On the same steps, equal numbers compare as equal.
            (Op::Binary(_), None) => at_width(&operands[1 - index])
                .filter(|other| g.tensor(source).is_some() && other.range().contains(range_of(source)))
                .unwrap_or_else(|| own(bits)),
            _ => own(bits),
        };
        rounded(g, source)
            .map_or(Operand::Live(fixed), |constant| Operand::Constant(Arc::new(Stored::whole(&constant, fixed))))
    };
    Kernel { operands: operands.iter().enumerate().map(operand).collect(), result }
}

fn own_bits(held: &HashMap<Value, Fixed>, value: Value) -> u8 {
    held.get(&value).map_or(8, |fixed| fixed.bits)
}

/// A constant, on the steps that were given for it, if any.
pub(super) fn rounded(g: &Graph, value: Value) -> Option<Tensor> {
    g.tensor(value).map(|constant| g.grid(value).map_or_else(|| constant.clone(), |grid| grid.round(constant)))
}

fn is_batch_or_channels(axis: usize, rank: usize) -> bool {
    axis + 1 == rank || axis + 4 <= rank
}

/// A fill in the encoding of the result is taken for padding. That of the channels is wrong beside any other, and that
/// of the batch before a slice.
fn unlike(fill: Range, result: Fixed) -> Fixed {
    let own = Fixed::covering(fill, result.bits);
    // Three divides the number of steps, so the fill stays exact.
    if own == result { Fixed::covering(own.range().times(3.0), result.bits) } else { own }
}

/// In 16 bits it has to be symmetric.
fn second_factor(fixed: Fixed) -> Fixed {
    if fixed.bits > 8 && !fixed.is_symmetric() { Fixed::symmetric(fixed.range(), fixed.bits) } else { fixed }
}

fn norm_bias(g: &Graph, bias: Value) -> Operand {
    let bias = rounded(g, bias).expect("it is a constant");
    let scale = Fixed::symmetric(Range::of_tensor(&bias), 16).scale();
    let mut stored = Stored::bias(&bias.floats(), vec![scale]).expect("its own scale fits it");
    stored.steps = stored.steps.reshape(bias.shape());
    Operand::Constant(Arc::new(stored))
}

/// A sum is only as exact as the steps of its widest term. So a mask is cut off where the sum saturates in any case,
/// at a power of two, which lets the layers share it.
fn shortened_mask(mask: Range, other: Range, sum: Fixed) -> Option<Fixed> {
    let floor = -(other.high - sum.range().low).max(1.0).log2().ceil().exp2();
    (mask.low < 4.0 * floor && mask.high < -floor).then(|| Fixed::covering(Range::new(floor, mask.high), sum.bits))
}
