//! Integer arithmetic. The NPU adds, multiplies, divides and compares in 32 bits, and saturates; the rest is made of that.
//!
//! Each comment says what Qualcomm's emulator was seen to do, with QAIRT 2.51.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Gather, NarrowingCast, Op, Reduce, Reduction, Unary},
};
use hexlift_tensor::{DType, Tensor};

use super::Required;
use crate::{htp::limits::can_wrap, rewrite::Context};

pub(super) const RULES: &[Required] = &[
    ("wrap-around", wrap_around),
    ("spell-out-bits", spell_out_bits),
    ("spell-out-remainder", spell_out_remainder),
    ("spell-out-integer-power", spell_out_integer_power),
    ("spell-out-integer-sums", spell_out_integer_sums),
];

pub(super) const GUARDS: &[Required] = &[("guard-shift", guard_shift), ("guard-lookup", guard_lookup)];

fn widened(g: &mut Graph, value: Value) -> Option<Vec<Value>> {
    let operands = g.operands(value).to_vec();
    // A constant that does not fit is left as it is, to be refused.
    let fits = |tensor: &Tensor| tensor.without_repeats().to_i64().iter().all(|&it| i32::try_from(it).is_ok());
    let widen = |operand: Value| g.tensor(operand).is_none_or(fits).then(|| g.cast(operand, DType::Int32).ok())?;
    operands.into_iter().map(widen).collect()
}

/// The number of `dtype` that has the low bits of `x`.
fn wrapped(g: &mut Graph, x: Value, dtype: DType) -> Result<Value> {
    let range = dtype.integer_range().expect("it is an integer type");
    let modulus = (range.end() - range.start() + 1) as f64;
    let mut low = g.with_scalar(Binary::Mod, x, modulus)?;
    if *range.start() < 0 {
        let (is_over, lowered) = (g.with_scalar(Binary::Greater, low, *range.end() as f64)?, g.plus(low, -modulus)?);
        low = g.select(is_over, lowered, low)?;
    }
    g.apply(NarrowingCast(dtype), &[low])
}

/// Types of 8 and 16 bits, where the exact result is sure to fit 32.
fn wrap_around(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (op, dtype) = (g.op(value)?.clone(), g.dtype(value));
    let is_exact = match op {
        Op::Binary(Binary::Mul | Binary::PRelu) => dtype != DType::Uint16,
        Op::Binary(Binary::Add | Binary::Sub) | Op::Cast(_) | Op::Unary(_) => true,
        _ => false,
    };
    if !is_exact || dtype.size() > 2 || !can_wrap(&op, g.dtype(g.operands(value)[0]), dtype) {
        return None;
    }
    let operands = widened(g, value)?;
    let exact = if matches!(op, Op::Cast(_)) { Ok(operands[0]) } else { g.apply(op, &operands) };
    Some(exact.and_then(|exact| wrapped(g, exact, dtype)))
}

/// Rounds down, where a quotient truncates. The divisor is positive.
fn floor_divide(g: &mut Graph, x: Value, divisor: Value) -> Result<Value> {
    g.binary(Binary::Mod, x, divisor).and_then(|rest| g.sub(x, rest)).and_then(|multiple| g.div(multiple, divisor))
}

fn spell_out_bits(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Binary(op), dtype) = (g.op(value)?, g.dtype(value)) else { return None };
    let is_signed = *dtype.integer_range().filter(|_| op.works_on_bits())?.start() < 0;
    let [a, b] = widened(g, value)?.try_into().ok()?;
    // The unsigned types of 32 bits and more are held as int32, so their top bit is clear.
    let (bits, is_held_signed) = ((8 * dtype.size()).min(32), is_signed || dtype.size() >= 4);
    let result = match op {
        Binary::ShiftLeft if !is_signed && is_held_signed => return None,
        Binary::ShiftLeft | Binary::ShiftRight => {
            let amounts = g.tensor(g.operands(value)[1])?.cast(DType::Float64);
            // An int64 keeps what an int32 would lose.
            let width = if dtype == DType::Int64 { 64.0 } else { bits as f64 };
            let amounts = amounts.map(|amount| if (0.0..width).contains(&amount) { amount } else { width });
            let mut powers = |exponent: &dyn Fn(f64) -> f64| {
                g.constant(amounts.map(|it| exponent(it).exp2().floor()).cast(DType::Int32))
            };
            // In two steps, because 2³¹ does not fit.
            let steps = [powers(&|it| it.min(16.0)), powers(&|it| (it - 16.0).clamp(0.0, 16.0))];
            match op {
                Binary::ShiftRight => steps.into_iter().try_fold(a, |x, step| floor_divide(g, x, step)),
                _ if dtype == DType::Int64 => g.combine(Binary::Mul, &[a, steps[0], steps[1]]),
                _ => {
                    let amounts = g.constant(amounts);
                    let mut shifted = || {
                        let lanes = g.counting(DType::Float64, bits, g.rank(a), g.rank(a) + 1)?;
                        let places = g.unsqueeze(amounts, g.rank(a)).and_then(|it| g.add(it, lanes))?;
                        lanes_of(g, a, bits).and_then(|flags| from_lanes(g, flags, places, bits, is_held_signed))
                    };
                    shifted()
                }
            }
        }
        _ => {
            let mut joined = || {
                let places = g.counting(DType::Float64, bits, 0, 1)?;
                let (a, b) = (lanes_of(g, a, bits)?, lanes_of(g, b, bits)?);
                let flags = match op {
                    Binary::BitAnd => g.binary(Binary::Min, a, b)?,
                    Binary::BitOr => g.binary(Binary::Max, a, b)?,
                    _ => g.sub(a, b).and_then(|gap| g.unary(Unary::Abs, gap))?,
                };
                from_lanes(g, flags, places, bits, is_held_signed)
            };
            joined()
        }
    };
    Some(result.and_then(|result| g.apply(NarrowingCast(dtype), &[result])))
}

/// The bits of each number along a new last axis, the lowest first.
fn lanes_of(g: &mut Graph, x: Value, bits: usize) -> Result<Value> {
    let (x, below_sign) = (g.unsqueeze(x, g.rank(x))?, bits.min(31));
    let powers = g.table(DType::Int32, &[below_sign], |lane| (lane as f64).exp2())?;
    let low = floor_divide(g, x, powers).and_then(|shifted| g.with_scalar(Binary::Mod, shifted, 2.0))?;
    let sign = g.with_scalar(Binary::Less, x, 0.0).and_then(|flag| g.cast(flag, DType::Int32))?;
    if bits > below_sign { g.concat(&[low, sign], g.rank(x) - 1) } else { Ok(low) }
}

/// The number whose bit at each of the constant `places` is the flag of that lane.
fn from_lanes(g: &mut Graph, flags: Value, places: Value, bits: usize, is_signed: bool) -> Result<Value> {
    let worth = |place: f64| match bits as f64 - place {
        ..=0.0 => 0.0,
        1.0 if is_signed => -place.exp2(),
        _ => place.exp2(),
    };
    let worths = g.constant(g.tensor(places).expect("it is a constant").map(worth).cast(DType::Int32));
    let last = g.rank(flags) - 1;
    let sum = g.mul(flags, worths).and_then(|terms| g.reduce(Reduction::Sum, terms, &[last]))?;
    g.squeeze(sum, &[last])
}

/// It has none. A float's quotient can be off by one, so its rest is corrected.
fn spell_out_remainder(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Binary(op @ (Binary::Mod | Binary::Rem)), dtype) = (g.op(value)?, g.dtype(value)) else { return None };
    let operands = if dtype.is_float() { g.operands(value).to_vec() } else { widened(g, value)? };
    let (x, divisor) = (operands[0], operands[1]);
    let mut spelled = || {
        let (size, step) = (g.unary(Unary::Abs, x)?, g.unary(Unary::Abs, divisor)?);
        let mut rest = if dtype.is_float() {
            let quotient = g.div(size, step).and_then(|it| g.unary(Unary::Round, it))?;
            let rest = g.mul(quotient, step).and_then(|multiple| g.sub(size, multiple))?;
            let (is_under, raised) = (g.with_scalar(Binary::Less, rest, 0.0)?, g.add(rest, step)?);
            let (rest, sign) = (g.select(is_under, raised, rest)?, g.unary(Unary::Sign, x)?);
            g.mul(rest, sign)?
        } else {
            g.div(x, step).and_then(|quotient| g.mul(quotient, step)).and_then(|multiple| g.sub(x, multiple))?
        };
        if op == Binary::Mod {
            let signed = g.unary(Unary::Sign, divisor).and_then(|sign| g.mul(rest, sign))?;
            let (is_opposed, turned) = (g.with_scalar(Binary::Less, signed, 0.0)?, g.add(rest, divisor)?);
            rest = g.select(is_opposed, turned, rest)?;
        }
        g.apply(NarrowingCast(dtype), &[rest])
    };
    Some(spelled())
}

/// It has none. For a constant exponent, the squares that its bits name are multiplied.
fn spell_out_integer_power(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let [mut square, exponent] = g.as_binary(value, Binary::Pow).filter(|_| g.dtype(value).is_integer())?;
    let exponents = g.tensor(exponent)?.to_i64();
    let bits = exponents
        .iter()
        .try_fold(0, |bits, &it| Some(bits.max(u64::BITS - u64::try_from(it).ok()?.leading_zeros())))?;
    let mut multiplied = || {
        let mut power = g.scalar(value, 1.0);
        for bit in 0..bits {
            let is_set = g.table(DType::Bool, &g.shape(exponent), |at| (exponents[at] >> bit & 1) as f64)?;
            power = g.keep_where(is_set, square, 1.0).and_then(|factor| g.mul(power, factor))?;
            square = g.mul(square, square)?;
        }
        g.broadcast(power, &g.shape(value))
    };
    Some(multiplied())
}

/// Its sums of integers go through float32, and it has no mean or matrix product of them. Sums of flags stay small.
fn spell_out_integer_sums(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    const EXACT_IN_FLOAT32: usize = 1 << 24;
    let (op, &x) = (g.op(value).filter(|_| g.dtype(value).is_integer())?.clone(), g.operands(value).first()?);
    let counts_flags = |x: Value| matches!(g.op(x), Some(Op::Cast(_))) && g.dtype(g.operands(x)[0]) == DType::Bool;
    let (is_small, rank) = (counts_flags(g.selected_from(x)) && g.ty(x).elements() <= EXACT_IN_FLOAT32, g.rank(value));
    match op {
        Op::CumSum(sum) if !is_small => Some(g.scan(Binary::Add, x, sum.axis)),
        Op::Reduce(Reduce { kind: Reduction::Sum, axes }) if !is_small => Some(g.halve(Binary::Add, x, &axes)),
        Op::Reduce(Reduce { kind: Reduction::Mean, axes }) => {
            let count = g.ty(x).elements() / g.ty(value).elements();
            Some(g.halve(Binary::Add, x, &axes).and_then(|sum| g.with_scalar(Binary::Div, sum, count as f64)))
        }
        Op::MatMul(_) => {
            let mut summed = || {
                let (rows, columns) = (g.unsqueeze(x, rank)?, g.unsqueeze(g.operands(value)[1], rank - 2)?);
                let sums = g.mul(rows, columns).and_then(|terms| g.halve(Binary::Add, terms, &[rank - 1]))?;
                g.squeeze(sums, &[rank - 1])
            };
            Some(summed())
        }
        _ => None,
    }
}

/// It divides by a constant power of two with a shift, which rounds negative numbers down and not towards zero.
fn guard_shift(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let [x, divisor] =
        g.as_binary(value, Binary::Div).filter(|_| g.dtype(value).integer_range().is_some_and(|it| *it.start() < 0))?;
    let divisors = g.tensor(divisor)?.without_repeats().to_i64();
    if !divisors.iter().all(|it| it.unsigned_abs().is_power_of_two()) {
        return None;
    }
    // Only numbers that are not negative are divided. The lowest has no opposite, so one divisor is added first.
    let mut guarded = || {
        let (size, is_negative) = (g.unary(Unary::Abs, divisor)?, g.with_scalar(Binary::Less, x, 0.0)?);
        let (raised, sign) = (g.add(x, size)?, g.unary(Unary::Sign, divisor)?);
        let (upwards, mirrored) = (g.div(x, size)?, g.scale(raised, -1.0)?);
        let is_below_one = g.with_scalar(Binary::Less, mirrored, 0.0)?;
        let (downwards, zero) = (g.div(mirrored, size).and_then(|it| g.line(it, -1.0, -1.0))?, g.scalar(x, 0.0));
        let downwards = g.select(is_below_one, zero, downwards)?;
        g.select(is_negative, downwards, upwards).and_then(|quotient| g.mul(quotient, sign))
    };
    Some(guarded())
}

/// Of a table of integers it can give zeros for the last row. It gets single elements right, so it looks up those.
fn guard_lookup(g: &mut Graph, _: &Context, value: Value) -> Option<Result<Value>> {
    let (&Op::Gather(Gather { axis }), &[table, indices]) = (g.op(value)?, g.operands(value)) else { return None };
    let shape = g.shape(table);
    let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product::<usize>());
    if !g.dtype(table).is_integer() || (inner == 1 && outer == 1) {
        return None;
    }
    let mut guarded = || {
        let column = g.reshape(indices, &[1, g.ty(indices).elements(), 1]).and_then(|it| g.cast(it, DType::Int32))?;
        let first_row = |at: usize| (at / inner * shape[axis] * inner + at % inner) as f64;
        let offsets = g.table(DType::Int32, &[outer, 1, inner], first_row)?;
        let places = g.scale(column, inner as f64).and_then(|starts| g.add(starts, offsets))?;
        let (elements, list) =
            (g.reshape(table, &[g.ty(table).elements()])?, g.reshape(places, &[g.ty(value).elements()])?);
        g.apply(Gather { axis: 0 }, &[elements, list]).and_then(|it| g.reshape(it, &g.shape(value)))
    };
    Some(guarded())
}
