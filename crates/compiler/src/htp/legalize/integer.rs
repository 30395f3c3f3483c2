//! Integer arithmetic. The NPU adds, multiplies, divides and compares in 32 bits, and saturates; the rest is made of that.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, NarrowingCast, Op, Reduce, Reduction, Unary},
};
use hexlift_tensor::{DType, Tensor};

use crate::{
    htp::limits::can_wrap,
    rewrite::{Context, Miss::NoMatch, Outcome, require},
};

fn widened(g: &mut Graph, value: Value) -> Outcome<Vec<Value>> {
    let mut operands = g.operands(value).to_vec();
    // A constant that does not fit is left as it is, to be refused.
    let fits = |tensor: &Tensor| {
        tensor
            .without_repeats()
            .to_i64()
            .iter()
            .all(|&number| i32::try_from(number).is_ok())
    };
    for operand in &mut operands {
        require(g.tensor(*operand).is_none_or(fits))?;
        *operand = g.cast(*operand, DType::Int32)?;
    }
    Ok(operands)
}

/// The number of `dtype` that has the low bits of `x`.
fn wrapped(g: &mut Graph, x: Value, dtype: DType) -> Result<Value> {
    let range = dtype.integer_range().expect("it is an integer type");
    let modulus = (range.end() - range.start() + 1) as f64;
    let mut low = g.with_scalar(Binary::Mod, x, modulus)?;
    if *range.start() < 0 {
        let is_over = g.with_scalar(Binary::Greater, low, *range.end() as f64)?;
        let lowered = g.plus(low, -modulus)?;
        low = g.select(is_over, lowered, low)?;
    }
    g.apply(NarrowingCast(dtype), &[low])
}

/// Wraps types of 8 and 16 bits, where the exact result is sure to fit 32.
pub(crate) fn wrap_around(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let dtype = g.dtype(value);
    let is_exact = match op {
        Op::Binary(Binary::Mul | Binary::PRelu) => dtype != DType::Uint16,
        Op::Binary(Binary::Add | Binary::Sub) | Op::Cast(_) | Op::Unary(_) => true,
        _ => false,
    };
    if !is_exact || dtype.size() > 2 || !can_wrap(&op, g.dtype(g.operands(value)[0]), dtype) {
        return Err(NoMatch);
    }
    let operands = widened(g, value)?;
    let exact = if matches!(op, Op::Cast(_)) {
        Ok(operands[0])
    } else {
        g.apply(op, &operands)
    };
    let exact = exact?;
    Ok(wrapped(g, exact, dtype)?)
}

/// Rounds down, where a quotient truncates. The divisor is positive.
fn floor_divide(g: &mut Graph, x: Value, divisor: Value) -> Result<Value> {
    g.binary(Binary::Mod, x, divisor)
        .and_then(|rest| g.sub(x, rest))
        .and_then(|multiple| g.div(multiple, divisor))
}

pub(crate) fn decompose_bitwise(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let Some(&Op::Binary(op)) = g.op(value) else {
        return Err(NoMatch);
    };
    require(op.works_on_bits())?;
    let dtype = g.dtype(value);
    let is_signed = *dtype.integer_range().ok_or(NoMatch)?.start() < 0;
    let [a, b] = widened(g, value)?[..] else {
        return Err(NoMatch);
    };
    let bits = (8 * dtype.size()).min(32);
    // The unsigned types of 32 bits and more are stored as int32, so their top bit is clear.
    let is_stored_signed = is_signed || dtype.size() >= 4;
    let result = match op {
        Binary::ShiftLeft if !is_signed && is_stored_signed => return Err(NoMatch),
        Binary::ShiftLeft | Binary::ShiftRight => {
            let amounts = g.tensor(g.operands(value)[1]).ok_or(NoMatch)?.cast(DType::Float64);
            // An int64 keeps what an int32 would lose.
            let width = if dtype == DType::Int64 { 64.0 } else { bits as f64 };
            let amounts = amounts.map(|amount| if (0.0..width).contains(&amount) { amount } else { width });
            let mut powers = |exponent: &dyn Fn(f64) -> f64| {
                g.constant(amounts.map(|amount| exponent(amount).exp2().floor()).cast(DType::Int32))
            };
            // There are two factors, because 2³¹ does not fit.
            let factors = [
                powers(&|amount| amount.min(16.0)),
                powers(&|amount| (amount - 16.0).clamp(0.0, 16.0)),
            ];
            match op {
                Binary::ShiftRight => factors
                    .into_iter()
                    .try_fold(a, |x, factor| floor_divide(g, x, factor))?,
                _ if dtype == DType::Int64 => g.combine(Binary::Mul, &[a, factors[0], factors[1]])?,
                _ => {
                    let amounts = g.constant(amounts);
                    let positions = g.counting(DType::Float64, bits, g.rank(a), g.rank(a) + 1)?;
                    let amounts = g.unsqueeze(amounts, g.rank(a))?;
                    let places = g.add(amounts, positions)?;
                    let flags = bits_of(g, a, bits)?;
                    from_bits(g, flags, places, bits, is_stored_signed)?
                }
            }
        }
        _ => {
            let places = g.counting(DType::Float64, bits, 0, 1)?;
            let a = bits_of(g, a, bits)?;
            let b = bits_of(g, b, bits)?;
            let flags = match op {
                Binary::BitAnd => g.binary(Binary::Min, a, b)?,
                Binary::BitOr => g.binary(Binary::Max, a, b)?,
                _ => g.sub(a, b).and_then(|gap| g.unary(Unary::Abs, gap))?,
            };
            from_bits(g, flags, places, bits, is_stored_signed)?
        }
    };
    Ok(g.apply(NarrowingCast(dtype), &[result])?)
}

/// The bits of each number along a new last axis, the lowest first.
fn bits_of(g: &mut Graph, x: Value, bits: usize) -> Result<Value> {
    let x = g.unsqueeze(x, g.rank(x))?;
    let below_sign = bits.min(31);
    let powers = g.table(DType::Int32, &[below_sign], |position| (position as f64).exp2())?;
    let low = floor_divide(g, x, powers).and_then(|shifted| g.with_scalar(Binary::Mod, shifted, 2.0))?;
    let sign = g
        .with_scalar(Binary::Less, x, 0.0)
        .and_then(|flag| g.cast(flag, DType::Int32))?;
    if bits > below_sign {
        g.concat(&[low, sign], g.rank(x) - 1)
    } else {
        Ok(low)
    }
}

/// The number whose bit at each of the constant `places` is the flag at that position.
fn from_bits(g: &mut Graph, flags: Value, places: Value, bits: usize, is_signed: bool) -> Result<Value> {
    let worth = |place: f64| match bits as f64 - place {
        ..=0.0 => 0.0,
        1.0 if is_signed => -place.exp2(),
        _ => place.exp2(),
    };
    let worths = g.constant(
        g.tensor(places)
            .expect("it is a constant")
            .map(worth)
            .cast(DType::Int32),
    );
    let last = g.rank(flags) - 1;
    let sum = g
        .mul(flags, worths)
        .and_then(|terms| g.reduce(Reduction::Sum, terms, &[last]))?;
    g.squeeze(sum, &[last])
}

/// The NPU has no remainder. A float's quotient can be off by one, so its rest is corrected.
pub(crate) fn decompose_remainder(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Binary(op @ (Binary::Mod | Binary::Rem))), dtype) = (g.op(value), g.dtype(value)) else {
        return Err(NoMatch);
    };
    let operands = if dtype.is_float() {
        g.operands(value).to_vec()
    } else {
        widened(g, value)?
    };
    let x = operands[0];
    let divisor = operands[1];
    let size = g.unary(Unary::Abs, x)?;
    let step = g.unary(Unary::Abs, divisor)?;
    let mut rest = if dtype.is_float() {
        let quotient = g.div(size, step).and_then(|quotient| g.unary(Unary::Round, quotient))?;
        let rest = g.mul(quotient, step).and_then(|multiple| g.sub(size, multiple))?;
        let is_under = g.with_scalar(Binary::Less, rest, 0.0)?;
        let raised = g.add(rest, step)?;
        let rest = g.select(is_under, raised, rest)?;
        let sign = g.unary(Unary::Sign, x)?;
        g.mul(rest, sign)?
    } else {
        g.div(x, step)
            .and_then(|quotient| g.mul(quotient, step))
            .and_then(|multiple| g.sub(x, multiple))?
    };
    if op == Binary::Mod {
        let signed = g.unary(Unary::Sign, divisor).and_then(|sign| g.mul(rest, sign))?;
        let is_opposed = g.with_scalar(Binary::Less, signed, 0.0)?;
        let turned = g.add(rest, divisor)?;
        rest = g.select(is_opposed, turned, rest)?;
    }
    Ok(g.apply(NarrowingCast(dtype), &[rest])?)
}

/// The NPU has no power of integers. For a constant exponent, the squares that its bits name are multiplied.
pub(crate) fn decompose_integer_power(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let [mut square, exponent] = g.as_binary(value, Binary::Pow).ok_or(NoMatch)?;
    require(g.dtype(value).is_integer())?;
    let exponents = g.tensor(exponent).ok_or(NoMatch)?.to_i64();
    require(exponents.iter().all(|&exponent| exponent >= 0))?;
    let bits = exponents
        .iter()
        .map(|exponent| i64::BITS - exponent.leading_zeros())
        .max()
        .unwrap_or(0);
    let mut power = g.scalar(value, 1.0);
    for bit in 0..bits {
        let is_set = g.table(DType::Bool, &g.shape(exponent), |at| (exponents[at] >> bit & 1) as f64)?;
        power = g
            .keep_where(is_set, square, 1.0)
            .and_then(|factor| g.mul(power, factor))?;
        square = g.mul(square, square)?;
    }
    Ok(g.broadcast(power, &g.shape(value))?)
}

/// The NPU has no mean of integers.
pub(crate) fn decompose_integer_mean(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    require(g.dtype(value).is_integer())?;
    let (
        Some(Op::Reduce(Reduce {
            kind: Reduction::Mean,
            axes,
        })),
        &[x],
    ) = (g.op(value).cloned(), g.operands(value))
    else {
        return Err(NoMatch);
    };
    let count = g.reduced_count(value);
    let sum = g.tree_reduce(Binary::Add, x, &axes)?;
    Ok(g.with_scalar(Binary::Div, sum, count)?)
}

/// The NPU has no matrix product of integers.
pub(crate) fn decompose_integer_matmul(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(Op::MatMul(_)), &[a, b]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    require(g.dtype(value).is_integer())?;
    let rank = g.rank(value);
    let rows = g.unsqueeze(a, rank)?;
    let columns = g.unsqueeze(b, rank - 2)?;
    let terms = g.mul(rows, columns)?;
    let sums = g.tree_reduce(Binary::Add, terms, &[rank - 1])?;
    Ok(g.squeeze(sums, &[rank - 1])?)
}
