//! Sines and cosines of a count times constant frequencies, as in timestep and rotary embeddings.
//!
//! At an angle of 1000, fp16 resolves only half a radian. So the phase is worked out in int32, digit by digit and modulo
//! a turn, and the result is looked up in a table. That is as exact in fixed point, whatever calibration saw.

use std::f64::consts::TAU;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Gather, Op, Unary},
};
use hexlift_tensor::DType;

use super::angle::{Angle, Term};
use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

// No divisor here is a power of two, since the NPU's division by those needs a workaround.

/// The base of a count's digits. Four of them hold any int32.
const BASE: f64 = 255.0;

const DIGITS: i32 = 4;

/// The table's entries for one turn. The nearest is within 0.00021 of any angle.
const ENTRIES: usize = 15_000;

/// The ticks of a phase from one entry to the next.
const TICKS_PER_ENTRY: f64 = 300.0;

/// The ticks of a whole turn. Four digits times half of it add up to less than 2³¹.
const TURN: f64 = ENTRIES as f64 * TICKS_PER_ENTRY;

/// Looks up the sine or cosine of an angle that is made of integers.
pub(crate) fn look_up_angle(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let angle = Angle::behind(g, value)?;
    require(angle.float_inputs.is_empty())?;
    look_up(g, value, &angle)
}

/// Looks up that of a timestep that arrives as a float. The result is exact for what fp16 holds of it, such as whole
/// numbers to 2048.
pub(crate) fn look_up_timestep(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// The ticks in which the fraction is counted.
    const FRACTION_TICKS: f64 = 4096.0;
    /// A faster frequency would magnify those ticks.
    const FASTEST: f64 = 8.0;
    require(cx.in_fp16())?;
    let mut angle = Angle::behind(g, value)?;
    require(angle.timestep(g).is_some())?;
    if *angle.frequencies(g).last().ok_or(NoMatch)? > FASTEST {
        return Err(NoMatch);
    }
    let mut split = |Term { count, frequency }: Term| {
        if g.dtype(count).is_integer() {
            return Ok(vec![Term { count, frequency }]);
        }
        let whole = g.unary(Unary::Round, count)?;
        let ticks = g
            .sub(count, whole)
            .and_then(|fraction| g.scale(fraction, FRACTION_TICKS))?;
        let ticks = g.unary(Unary::Round, ticks)?;
        Ok(vec![
            Term {
                count: g.cast(whole, DType::Int64)?,
                frequency,
            },
            Term {
                count: g.cast(ticks, DType::Int64)?,
                frequency: g.scale(frequency, FRACTION_TICKS.recip())?,
            },
        ])
    };
    angle.terms = angle
        .terms
        .iter()
        .map(|&term| split(term))
        .collect::<Result<Vec<_>>>()?
        .concat();
    look_up(g, value, &angle)
}

/// Looks up only a timestep that arrives in float16, so that nothing of it is lost.
pub(crate) fn look_up_float16_timestep(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    let angle = Angle::behind(g, value)?;
    let is_lossless = |term: &Term| g.dtype(term.count).is_integer() || g.dtype(term.count) == DType::Float16;
    require(angle.terms.iter().all(is_lossless))?;
    look_up_timestep(g, cx, value)
}

fn look_up(g: &mut Graph, value: Value, angle: &Angle) -> Outcome {
    let Some(&Op::Unary(function)) = g.op(value) else {
        return Err(NoMatch);
    };
    let is_finite = |constant: Value| {
        g.tensor(constant)
            .is_some_and(|tensor| tensor.largest_magnitude().is_finite())
    };
    if !is_finite(angle.offset) || !angle.terms.iter().all(|term| is_finite(term.frequency)) {
        return Err(NoMatch);
    }
    // A remainder has either sign, so the table spans two turns, and the phase is raised by one.
    let phase = phase_of(g, angle)?;
    let raised = g.plus(phase, TURN + TICKS_PER_ENTRY / 2.0)?;
    let entries = g.with_scalar(Binary::Div, raised, TICKS_PER_ENTRY)?;
    let entry = |at: usize| function.compute(TAU * (at % ENTRIES) as f64 / ENTRIES as f64);
    let table = g.table(g.dtype(value), &[2 * ENTRIES + 2], entry)?;
    let found = g.apply(Gather { axis: 0 }, &[table, entries])?;
    Ok(g.broadcast(found, &g.shape(value))?)
}

/// The angle in ticks, less whole turns.
fn phase_of(g: &mut Graph, angle: &Angle) -> Result<Value> {
    let mut phases = Vec::new();
    for &term in &angle.terms {
        phases.push(phase_of_term(g, term)?);
    }
    if g.uniform(angle.offset) != Some(0.0) || phases.is_empty() {
        phases.push(in_ticks(g, angle.offset, 1.0));
    }
    if let [only] = phases[..] {
        return Ok(only);
    }
    let sum = g.combine(Binary::Add, &phases)?;
    g.with_scalar(Binary::Rem, sum, TURN)
}

fn phase_of_term(g: &mut Graph, term: Term) -> Result<Value> {
    let mut rest = term.count;
    let mut products = Vec::new();
    for place in 0..DIGITS {
        let digit = if place + 1 < DIGITS {
            g.with_scalar(Binary::Rem, rest, BASE)?
        } else {
            rest
        };
        let worth = in_ticks(g, term.frequency, BASE.powi(place));
        products.push(g.mul(digit, worth)?);
        rest = g.with_scalar(Binary::Div, rest, BASE)?;
    }
    let sum = g.combine(Binary::Add, &products)?;
    g.with_scalar(Binary::Rem, sum, TURN)
}

/// A multiple of a constant angle in ticks, within half a turn of zero.
fn in_ticks(g: &mut Graph, radians: Value, multiple: f64) -> Value {
    let ticks = g.tensor(radians).expect("it is a constant").map(|angle| {
        let turns = angle * multiple / TAU;
        ((turns - turns.round()) * TURN).round()
    });
    g.constant(ticks.cast(DType::Int64))
}
