//! Functions of floats that the NPU has, but gets wrong for some values.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Cast, Op, Softmax, Unary},
};
use hexlift_tensor::{DType, FP16_MAX};

use crate::{
    htp::{
        errata::{Erratum, QAIRT_2_51, Workaround},
        legalize::formulas,
    },
    rewrite::{Affected, Context, Miss::NoMatch, Outcome, require},
};

/// Below this, `exp` is zero in fp16.
const LOWEST_EXPONENT: f32 = -20.0;

/// The smallest fp16 number above zero.
const TINIEST: f32 = 5.960_464_5e-8;

pub(super) const ERRATA: &[Erratum] = &[
    FUNCTION_DOMAIN,
    LARGE_ANGLE,
    FUSED_TANH,
    LARGE_DIVISOR,
    POWER_UNDERFLOW,
    ROUNDING_CAST,
    NEGATIVE_TO_BOOL,
    WIDE_LOG_SOFTMAX,
    COARSE_SOFTPLUS,
    LONG_RUNNING_SUM,
];

pub(crate) const FUNCTION_DOMAIN: Erratum = Erratum {
    name: "function-domain",
    fault: "In fp16, Exp breaks below -88, Log at 0, and Atan beyond ±32768",
    remedy: "a Clip of the argument",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(clip_argument),
};

/// Beyond these bounds the result no longer changes in fp16.
fn clip_argument(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(&Op::Unary(function)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let domain = match function {
        _ if !cx.may_be_fp16(g, value) => return Err(NoMatch),
        // The NPU gives -131008 below -88.
        Unary::Exp => Unary::clip(LOWEST_EXPONENT, 12.0),
        // The NPU gives -7.6 for zero, which is also what a tiny number becomes in fp16.
        Unary::Log => Unary::clip(TINIEST, f32::INFINITY),
        // The NPU gives -131008 beyond ±32768.
        Unary::Atan => Unary::clip(-30_000.0, 30_000.0),
        _ => return Err(NoMatch),
    };
    let clipped = g.unary(domain, x)?;
    Ok(g.unary(function, clipped)?)
}

pub(crate) const LARGE_ANGLE: Erratum = Erratum {
    name: "large-angle",
    fault: "In fp16, Sin and Cos are 3% off at 30, and 20% at 100",
    remedy: "whole turns taken off first",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(reduce_angle),
};

fn reduce_angle(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let (Some(&Op::Unary(function @ (Unary::Cos | Unary::Sin))), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    if !cx.may_be_fp16(g, value) {
        return Err(NoMatch);
    }
    let rest = formulas::without_whole_turns(g, x)?;
    Ok(g.unary(function, rest)?)
}

pub(crate) const FUSED_TANH: Erratum = Erratum {
    name: "fused-tanh",
    fault: "In fp16, a Tanh after a layer or a sum comes from a coarse table, and is up to 3.5% low",
    remedy: "a Clip that changes nothing between them",
    affects: Affected::seen(QAIRT_2_51, &[73, 75, 79, 81]),
    workaround: Workaround::Graph(clip_before_tanh),
};

/// The fault also follows a sum or a scaling that the compiler can make a layer of.
fn clip_before_tanh(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const SATURATED: f32 = 10.0;
    let x = g.as_unary(value, Unary::Tanh).ok_or(NoMatch)?;
    require(cx.may_be_fp16(g, value))?;
    let source = g.selected_from(x);
    let multiplies_activations = g
        .as_binary(source, Binary::Mul)
        .is_some_and(|[_, factor]| g.tensor(factor).is_none());
    require(!multiplies_activations && !matches!(g.op(source), None | Some(Op::Unary(Unary::Clip(..)))))?;
    let clipped = g.unary(Unary::clip(-SATURATED, SATURATED), x)?;
    Ok(g.unary(Unary::Tanh, clipped)?)
}

pub(crate) const LARGE_DIVISOR: Erratum = Erratum {
    name: "large-divisor",
    fault: "In fp16, Divide gives 0 for a divisor above 16384",
    remedy: "both operands scaled down first",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(scale_down_divisor),
};

/// The reciprocal of such a divisor is subnormal.
fn scale_down_divisor(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const LARGE: f64 = 16_000.0;
    let [x, divisor] = g.as_binary(value, Binary::Div).ok_or(NoMatch)?;
    require(cx.may_be_fp16(g, value))?;
    let is_small = matches!(
        g.op(divisor),
        Some(Op::Unary(Unary::Sqrt | Unary::Sigmoid | Unary::Tanh))
    );
    // A constant beyond fp16 is left as it is, to be refused.
    let needs_nothing = g
        .tensor(divisor)
        .is_some_and(|tensor| !(LARGE..=FP16_MAX).contains(&tensor.largest_magnitude().into()));
    if is_small || needs_nothing {
        return Err(NoMatch);
    }
    let magnitude = g.unary(Unary::Abs, divisor)?;
    let is_large = g.with_scalar(Binary::Greater, magnitude, LARGE)?;
    let eighth = g.scalar(x, 0.125);
    let one = g.scalar(x, 1.0);
    let factor = g.select(is_large, eighth, one)?;
    let x = g.mul(x, factor)?;
    let divisor = g.mul(divisor, factor)?;
    Ok(g.binary(Binary::Div, x, divisor)?)
}

pub(crate) const POWER_UNDERFLOW: Erratum = Erratum {
    name: "power-underflow",
    fault: "In fp16, Power gives 0 for 0⁰, and 131008 for a result below 2⁻¹²⁶",
    remedy: "a Select of the right value",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(select_special_powers),
};

/// A small constant exponent meets neither fault.
fn select_special_powers(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let [base, exponent] = g.as_binary(value, Binary::Pow).ok_or(NoMatch)?;
    require(cx.may_be_fp16(g, value))?;
    if g.uniform(exponent)
        .is_some_and(|number| number != 0.0 && number.abs() <= 5.0)
    {
        return Err(NoMatch);
    }
    let magnitude = g.unary(Unary::Abs, base)?;
    let clipped = g.unary(Unary::clip(TINIEST, f32::INFINITY), magnitude)?;
    let logarithm = g
        .unary(Unary::Log, clipped)
        .and_then(|logarithm| g.mul(logarithm, exponent))?;
    let vanishes = g.with_scalar(Binary::Less, logarithm, LOWEST_EXPONENT.into())?;
    let is_one = g.with_scalar(Binary::Equal, exponent, 0.0)?;
    let zero = g.scalar(value, 0.0);
    let one = g.scalar(value, 1.0);
    let power = g.select(vanishes, zero, value)?;
    Ok(g.select(is_one, one, power)?)
}

pub(crate) const ROUNDING_CAST: Erratum = Erratum {
    name: "rounding-cast",
    fault: "A Cast of a float to an integer may round, where ONNX truncates",
    remedy: "the floor of the magnitude first",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(truncate_before_cast),
};

fn truncate_before_cast(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Cast(Cast(to))), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    if !g.dtype(x).is_float() || !to.is_integer() || is_whole(g, x, 8) {
        return Err(NoMatch);
    }
    Ok(formulas::truncate(g, x, to)?)
}

/// Whether a float is known, within this many operators back, to hold whole numbers. In fixed point they are only nearly
/// whole, and must be rounded to the nearest.
fn is_whole(g: &Graph, x: Value, depth: usize) -> bool {
    let all = |operands: &[Value]| depth > 0 && operands.iter().all(|&operand| is_whole(g, operand, depth - 1));
    match (g.op(x), g.operands(x)) {
        (None, _) => g.uniform(x).is_some_and(|number| number.fract() == 0.0),
        (Some(Op::FakeQuant(fake_quant)), _) => fake_quant.0.scale == 1.0,
        (Some(Op::Unary(Unary::Ceil | Unary::Floor | Unary::Round)), _) => true,
        (Some(Op::Unary(Unary::Clip(low, high))), x) => {
            [low, high].iter().all(|bound| bound.0.floor() == bound.0) && all(x)
        }
        (Some(Op::Binary(Binary::Add | Binary::Mul | Binary::Sub) | Op::Unary(Unary::Abs)), operands) => all(operands),
        (Some(op), operands) => op.only_selects() && all(&operands[..1]),
    }
}

pub(crate) const NEGATIVE_TO_BOOL: Erratum = Erratum {
    name: "negative-to-bool",
    fault: "A Cast to bool is refused for floats, and makes negative integers false",
    remedy: "a comparison with zero",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(compare_with_zero),
};

fn compare_with_zero(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::Cast(Cast(DType::Bool))), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    Ok(g.with_scalar(Binary::NotEqual, x, 0.0)?)
}

pub(crate) const WIDE_LOG_SOFTMAX: Erratum = Erratum {
    name: "wide-log-softmax",
    fault: "LogSoftmax is off by 83 in a row whose values lie more than 88 apart",
    remedy: "the formula",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(decompose_log_softmax),
};

fn decompose_log_softmax(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Softmax(Softmax { axis, log: true })), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    Ok(formulas::log_softmax(g, x, axis)?)
}

pub(crate) const COARSE_SOFTPLUS: Erratum = Erratum {
    name: "coarse-softplus",
    fault: "Softplus is off by 0.01",
    remedy: "the formula",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(decompose_softplus),
};

fn decompose_softplus(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let x = g.as_unary(value, Unary::Softplus).ok_or(NoMatch)?;
    Ok(formulas::softplus(g, x)?)
}

pub(crate) const LONG_RUNNING_SUM: Erratum = Erratum {
    name: "long-running-sum",
    fault: "In fp16, a cumulative sum accumulates in fp16, so a long one drifts, and stops growing at 2048 times its terms",
    remedy: "sums over doubling distances",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(sum_by_doubling),
};

fn sum_by_doubling(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    const LONGEST: usize = 16;
    let (Some(&Op::CumSum(sum)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    require(cx.may_be_fp16(g, value) && g.ty(x).shape[sum.axis] > LONGEST)?;
    Ok(g.scan(Binary::Add, x, sum.axis)?)
}
