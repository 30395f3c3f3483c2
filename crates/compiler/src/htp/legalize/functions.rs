//! Decomposes the functions that the NPU lacks, or has only for some axes or types.

use std::f64::consts::FRAC_2_SQRT_PI;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Op, Reduce, Reduction, Unary, inverse},
};
use hexlift_tensor::{DType, Encoding};

use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

/// Softmax and the norms exist only for the last axis.
pub(crate) fn work_on_last_axis(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g
        .op(value)
        .filter(|op| matches!(op, Op::Normalize(_) | Op::Softmax(_)))
        .ok_or(NoMatch)?;
    let axis = op.axes().ok_or(NoMatch)?[0];
    let perm: Vec<usize> = (0..g.rank(value))
        .filter(|&other| other != axis)
        .chain([axis])
        .collect();
    let op = op.with_axes_moved(&inverse(&perm)).ok_or(NoMatch)?;
    let operands = g.operands(value).to_vec();
    let moved = operands
        .iter()
        .map(|&operand| g.transpose(operand, &perm))
        .collect::<Result<Vec<_>>>();
    let moved = moved?;
    let result = g.apply(op, &moved)?;
    Ok(g.transpose(result, &inverse(&perm))?)
}

pub(crate) fn decompose_function(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Unary(function)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    formula(g, function, x)?.ok_or(NoMatch)
}

fn formula(g: &mut Graph, function: Unary, x: Value) -> Result<Option<Value>> {
    Ok(Some(match function {
        // The NPU has no Erf. `tanh(x (a + b x²))` is within 0.0004, less than one ULP of fp16 near 1.
        Unary::Erf => {
            let x = g.unary(Unary::clip(-4.0, 4.0), x)?;
            let square = g.mul(x, x)?;
            let scaled = g.scale(square, 11.0 / 123.0 * FRAC_2_SQRT_PI)?;
            let slope = g.with_scalar(Binary::Add, scaled, FRAC_2_SQRT_PI)?;
            let argument = g.mul(x, slope)?;
            g.unary(Unary::Tanh, argument)?
        }
        Unary::Neg if g.dtype(x).is_integer() => g.scale(x, -1.0)?,
        Unary::Sign if g.dtype(x).is_integer() => {
            let at_most_one = g.with_scalar(Binary::Min, x, 1.0)?;
            let lowest = g.dtype(x).integer_range().map_or(-1, |range| (*range.start()).max(-1));
            g.with_scalar(Binary::Max, at_most_one, lowest as f64)?
        }
        _ => return Ok(None),
    }))
}

/// Quantized integers that the model goes on to use as integers.
pub(crate) fn decompose_quantize(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Quantize(quantize)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let Encoding { bits, zero_point, .. } = quantize.0;
    let dtype = quantize.1;
    let centred = g.scale(x, f64::from(quantize.0.scale).recip())?;
    let centred = g.fake_quant(centred, Encoding::new(bits, 1.0, zero_point))?;
    let counts = g.with_scalar(Binary::Add, centred, quantize.encoding().zero_point as f64)?;
    let counts = g.fake_quant(
        counts,
        Encoding::new(bits, 1.0, zero_point - quantize.encoding().zero_point),
    )?;
    Ok(g.cast(counts, dtype)?)
}

/// The NPU has no reduction by product.
pub(crate) fn decompose_product(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (
        Some(Op::Reduce(Reduce {
            kind: Reduction::Prod,
            axes,
        })),
        &[x],
    ) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    Ok(g.tree_reduce(Binary::Mul, x, &axes)?)
}

/// Few of the NPU's operators take bools. The others get them as numbers.
pub(crate) fn widen_bool(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let mut operands = g.operands(value).to_vec();
    let widened = match &op {
        Op::ArgMinMax(_) | Op::Gather(_) | Op::Reduce(_) | Op::Slice(_) => 0..1,
        Op::Binary(binary) if binary.compares() => 0..2,
        Op::Select(_) => 1..3,
        _ => return Err(NoMatch),
    };
    if g.dtype(operands[widened.start]) != DType::Bool {
        return Err(NoMatch);
    }
    let has_bool_data = !matches!(op, Op::ArgMinMax(_) | Op::Binary(_));
    for operand in &mut operands[widened] {
        *operand = g.cast(*operand, DType::Float16)?;
    }
    let result = g.apply(op, &operands)?;
    if has_bool_data {
        Ok(g.with_scalar(Binary::NotEqual, result, 0.0)?)
    } else {
        Ok(result)
    }
}

/// In fixed point the NPU's PRelu has slopes only along the last axis.
pub(crate) fn decompose_prelu(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let [x, slopes] = g.as_binary(value, Binary::PRelu).ok_or(NoMatch)?;
    require(g.dtype(value).is_float())?;
    if cx.may_be_fp16(g, value)
        || g.ty(slopes)
            .shape
            .last()
            .is_none_or(|&last| last == g.ty(slopes).elements())
    {
        return Err(NoMatch);
    }
    let positive = g.unary(Unary::RELU, x)?;
    let negative = g.unary(Unary::clip(f32::NEG_INFINITY, 0.0), x)?;
    let sloped = g.mul(negative, slopes)?;
    Ok(g.add(positive, sloped)?)
}
