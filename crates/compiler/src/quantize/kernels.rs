//! The HTP's rules for the operands and results of fixed-point operators.
//!
//! An operator computes in the most bits that one of its tensors has, and the others are converted.

use std::{collections::HashMap, sync::Arc};

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Conv, Op, Unary},
};
use hexlift_tensor::{Encoding, QuantizedTensor, Range, Tensor};

use super::{
    groups::{is_activation, keeps_encoding, required_encoding},
    quantizer::Chip,
};
use crate::scheme::{Kernel, Operand};

/// The bits in which an operator computes, unless it does so in fp16 or on integers.
pub(super) fn width(g: &Graph, encodings: &HashMap<Value, Encoding>, value: Value, chip: Chip) -> Option<u8> {
    let op = g.op(value)?;
    let mut widest = None;
    if is_activation(g, value) {
        widest = Some(encodings.get(&value)?.bits);
    }
    for (index, operand) in g.operands(value).iter().enumerate() {
        if !is_activation(g, *operand) {
            continue;
        }
        let bits = encodings.get(operand)?.bits;
        // A product takes its second factor in any width.
        if !(index == 1 && matches!(op, Op::MatMul(_))) {
            widest = widest.max(Some(bits));
        }
    }
    widest.map(|bits| {
        if is_slow_in_8_bits(op) || (matches!(op, Op::CumSum(_)) && chip.has_narrow_running_sum) {
            16
        } else {
            bits
        }
    })
}

/// In 8 bits the NPU has no fast form of a long kernel, which takes up to forty times as long as in 16.
fn is_slow_in_8_bits(op: &Op) -> bool {
    const LONGEST_FAST_KERNEL: usize = 8;
    let Op::Conv(Conv { window, groups: 1 }) = op else {
        return false;
    };
    window.0.iter().all(|axis| axis.stride == 1) && window.0.iter().any(|axis| axis.kernel > LONGEST_FAST_KERNEL)
}

/// The weights and the bias of a layer are left for the caller.
pub(super) fn kernel(g: &Graph, encodings: &HashMap<Value, Encoding>, value: Value, bits: u8, chip: Chip) -> Kernel {
    let op = g.op(value).expect("it has a width");
    let operands = g.operands(value);
    let at_width = |tensor: &Value| encodings.get(tensor).map(|encoding| encoding.with_bits(bits));
    let range_of = |tensor: Value| {
        g.tensor(tensor)
            .map_or_else(|| encodings[&tensor].range(), Range::of_tensor)
    };
    let result = at_width(&value).map(|encoding| match op {
        Op::Unary(Unary::Log) if bits > 8 && chip.has_log_range => {
            let x = encodings[&operands[0]].with_bits(bits);
            Encoding::covering(Range::new(x.scale.ln(), x.range().high.max(1.0).ln()), bits)
        }
        _ => required_encoding(op, bits).unwrap_or(encoding),
    });
    let operand = |(index, &source): (usize, &Value)| {
        if !g.dtype(source).is_float() || (op.has_weights() && index > 0) {
            return Operand::Plain;
        }
        let own = |bits: u8| {
            let known = encodings
                .get(&source)
                .copied()
                .or_else(|| g.quant_params(source)?.encoding());
            known.map_or_else(
                || Encoding::covering(range_of(source), bits),
                |encoding| encoding.with_bits(bits),
            )
        };
        let encoding = match (op, result) {
            (Op::MatMul(_), _) if index == 1 => {
                second_factor(own(own_bits(encodings, source).min(bits).min(chip.most_weight_bits)))
            }
            (Op::Normalize(_) | Op::GroupNorm(_), _) if index == 1 => {
                second_factor(own(bits.min(chip.most_weight_bits)))
            }
            (Op::Normalize(_) | Op::GroupNorm(_), _) if index == 2 => return norm_bias(g, source),
            (Op::Binary(Binary::Max | Binary::Min) | Op::Select(_), Some(result)) => result,
            (Op::Concat(concat), Some(result))
                if chip.has_fill_as_padding
                    && is_batch_or_channels(concat.axis, g.rank(value))
                    && g.uniform(source).is_some() =>
            {
                fill_encoding(range_of(source).within(result.range()), result)
            }
            (Op::Concat(_), Some(result)) if g.tensor(source).is_some() => result,
            (_, Some(result)) if keeps_encoding(g, value) => result,
            (Op::Binary(Binary::Add), Some(result)) => {
                shortened_mask(range_of(source), range_of(operands[1 - index]), result).unwrap_or_else(|| own(bits))
            }
            // In the same encoding, equal numbers compare as equal.
            (Op::Binary(_), None) => at_width(&operands[1 - index])
                .filter(|other| g.tensor(source).is_some() && other.range().contains(range_of(source)))
                .unwrap_or_else(|| own(bits)),
            _ => own(bits),
        };
        imported_constant(g, source).map_or(Operand::Activation(encoding), |constant| {
            Operand::Constant(Arc::new(QuantizedTensor::per_tensor(&constant, encoding)))
        })
    };
    Kernel {
        operands: operands.iter().enumerate().map(operand).collect(),
        result,
    }
}

fn own_bits(encodings: &HashMap<Value, Encoding>, value: Value) -> u8 {
    encodings.get(&value).map_or(8, |encoding| encoding.bits)
}

/// A constant, fake-quantized with the parameters that came with the model, if any.
pub(super) fn imported_constant(g: &Graph, value: Value) -> Option<Tensor> {
    g.tensor(value).map(|constant| {
        g.quant_params(value)
            .map_or_else(|| constant.clone(), |params| params.fake_quant(constant))
    })
}

fn is_batch_or_channels(axis: usize, rank: usize) -> bool {
    axis + 1 == rank || axis + 4 <= rank
}

/// An encoding for a fill that is not that of the result, so that the fill is not taken for padding.
fn fill_encoding(fill: Range, result: Encoding) -> Encoding {
    let own = Encoding::covering(fill, result.bits);
    // Three divides 2ⁿ - 1, so the fill stays exact.
    if own == result {
        Encoding::covering(own.range().times(3.0), result.bits)
    } else {
        own
    }
}

/// In 16 bits the second factor of a product has to be symmetric.
fn second_factor(encoding: Encoding) -> Encoding {
    if encoding.bits > 8 && !encoding.is_symmetric() {
        Encoding::symmetric(encoding.range(), encoding.bits)
    } else {
        encoding
    }
}

fn norm_bias(g: &Graph, bias: Value) -> Operand {
    let bias = imported_constant(g, bias).expect("it is a constant");
    let scale = Encoding::symmetric(Range::of_tensor(&bias), 16).scale;
    Operand::Constant(Arc::new(
        QuantizedTensor::bias(&bias, vec![scale]).expect("its own scale fits it"),
    ))
}

/// A sum is only as exact as the scale of its widest term. So a mask is cut off where the sum saturates in any case,
/// at a power of two, which lets the layers share it.
fn shortened_mask(mask: Range, other: Range, sum: Encoding) -> Option<Encoding> {
    let floor = -(other.high - sum.range().low).max(1.0).log2().ceil().exp2();
    (mask.low < 4.0 * floor && mask.high < -floor).then(|| Encoding::covering(Range::new(floor, mask.high), sum.bits))
}
