//! Spells out what the NPU lacks, or computes differently from ONNX, in operators that it gets right.
//!
//! Each comment says what Qualcomm's emulator was seen to do, with QAIRT 2.51.

use std::f64::consts::FRAC_2_SQRT_PI;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Cast, Op, Reduce, Reduction, Softmax, Unary, inverse},
};
use hexlift_tensor::{DType, Encoding};

use super::{Choice, Required, guard::may_be_fp16, pad};
use crate::rewrite::Context;

pub(super) const RULES: &[Required] = &[
    ("spell-out-log-softmax", spell_out_log_softmax),
    ("work-on-last-axis", work_on_last_axis),
    ("spell-out-function", spell_out_function),
    (Choice::PadByLines.name(), pad::pad_by_lines),
    ("spell-out-pad", pad::spell_out_pad),
    ("spell-out-product", spell_out_product),
    ("spell-out-running-sum", spell_out_running_sum),
    ("spell-out-steps", spell_out_steps),
    ("compare-with-zero", compare_with_zero),
    ("widen-bool", widen_bool),
];

/// Its own is off by 83 in any row whose values lie more than 88 apart.
fn spell_out_log_softmax(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Softmax(Softmax { axis, log: true }), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    let mut spelled = || {
        let (shifted, _) = g.less_largest(x, &[axis])?;
        let log_sum = g.log_sum_exp(shifted, &[axis])?;
        g.binary(Binary::Sub, shifted, log_sum)
    };
    Some(spelled())
}

/// Softmax and the norms exist only for the last axis.
fn work_on_last_axis(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let op = g.op(value).filter(|op| matches!(op, Op::Normalize(_) | Op::Softmax(_)))?;
    let axis = op.axes()?[0];
    let perm: Vec<usize> = (0..g.rank(value)).filter(|&other| other != axis).chain([axis]).collect();
    let (op, operands) = (op.with_axes_moved(&inverse(&perm))?, g.operands(value).to_vec());
    let moved = operands.iter().map(|&operand| g.transpose(operand, &perm)).collect::<Result<Vec<_>>>();
    Some(moved.and_then(|moved| g.apply(op, &moved)).and_then(|result| g.transpose(result, &inverse(&perm))))
}

fn spell_out_function(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Unary(function), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    formula(g, function, x).transpose()
}

fn formula(g: &mut Graph, function: Unary, x: Value) -> Result<Option<Value>> {
    Ok(Some(match function {
        // It has none. `tanh(x (a + b x²))` is within 0.0004, less than one step of fp16 near 1.
        Unary::Erf => {
            let x = g.unary(Unary::clip(-4.0, 4.0), x)?;
            let square = g.mul(x, x)?;
            let scaled = g.scale(square, 11.0 / 123.0 * FRAC_2_SQRT_PI)?;
            let slope = g.with_scalar(Binary::Add, scaled, FRAC_2_SQRT_PI)?;
            let argument = g.mul(x, slope)?;
            g.unary(Unary::Tanh, argument)?
        }
        // Its own is off by 0.01. This is `max(x, 0) + log(1 + exp(-|x|))`.
        Unary::Softplus => {
            let magnitude = g.unary(Unary::Abs, x)?;
            let negative = g.unary(Unary::Neg, magnitude)?;
            let small = g.unary(Unary::Exp, negative)?;
            let sum = g.with_scalar(Binary::Add, small, 1.0)?;
            let (rest, positive) = (g.unary(Unary::Log, sum)?, g.unary(Unary::RELU, x)?);
            g.add(positive, rest)?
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
fn spell_out_steps(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Quantize(steps), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    let (Encoding { bits, zero_point, .. }, dtype) = (steps.0, steps.1);
    let mut spelled = || {
        let centred = g.scale(x, f64::from(steps.0.scale).recip())?;
        let centred = g.fake_quant(centred, Encoding::new(bits, 1.0, zero_point))?;
        let counts = g.with_scalar(Binary::Add, centred, steps.encoding().zero_point as f64)?;
        let counts = g.fake_quant(counts, Encoding::new(bits, 1.0, zero_point - steps.encoding().zero_point as i32))?;
        g.cast(counts, dtype)
    };
    Some(spelled())
}

/// It casts negative numbers to false.
fn compare_with_zero(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Cast(Cast(DType::Bool)), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    Some(g.with_scalar(Binary::NotEqual, x, 0.0))
}

/// It has no product.
fn spell_out_product(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (Op::Reduce(Reduce { kind: Reduction::Prod, axes }), &[x]) = (g.op(value)?.clone(), g.operands(value)) else {
        return None;
    };
    Some(g.halve(Binary::Mul, x, &axes))
}

/// Its running sum is itself held in fp16, so a long one drifts, and stops growing at 2048 times its terms.
fn spell_out_running_sum(g: &mut Graph, cx: &Context, value: Value) -> Option<Result<Value>> {
    const LONGEST: usize = 16;
    let (&Op::CumSum(sum), &[x]) = (g.op(value)?, g.operands(value)) else { return None };
    (may_be_fp16(g, cx, value) && g.ty(x).shape[sum.axis] > LONGEST).then(|| g.scan(Binary::Add, x, sum.axis))
}

/// Few of its operators take bools. The others get them as numbers.
fn widen_bool(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (op, mut operands) = (g.op(value)?.clone(), g.operands(value).to_vec());
    let widened = match &op {
        Op::ArgMinMax(_) | Op::Gather(_) | Op::Reduce(_) | Op::Slice(_) => 0..1,
        Op::Binary(binary) if binary.compares() => 0..2,
        Op::Select(_) => 1..3,
        _ => return None,
    };
    if g.dtype(operands[widened.start]) != DType::Bool {
        return None;
    }
    let has_bool_data = !matches!(op, Op::ArgMinMax(_) | Op::Binary(_));
    let on_numbers = || {
        for operand in &mut operands[widened] {
            *operand = g.cast(*operand, DType::Float16)?;
        }
        let result = g.apply(op, &operands)?;
        if has_bool_data { g.with_scalar(Binary::NotEqual, result, 0.0) } else { Ok(result) }
    };
    Some(on_numbers())
}
