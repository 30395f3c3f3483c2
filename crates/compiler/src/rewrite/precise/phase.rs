//! Sines and cosines of a count times constant frequencies, as in timestep and rotary embeddings.
//!
//! At an angle of 1000, fp16 has steps of half a radian. So the phase is worked out in int32, digit by digit and modulo
//! a turn, and the result is looked up in a table. That is as exact in fixed point, whatever calibration saw.

use std::f64::consts::TAU;

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Gather, Op, Unary},
};
use hexlift_tensor::DType;

use super::angle::{Angle, Term};
use crate::rewrite::Context;

// No divisor here is a power of two, since the NPU's division by those needs a guard.

/// The base of a count's digits. Four of them hold any int32.
const BASE: f64 = 255.0;
const DIGITS: i32 = 4;
/// The table's entries for one turn. The nearest is within 0.00021 of any angle.
const ENTRIES: usize = 15_000;
/// The steps of a phase from one entry to the next.
const STEPS_PER_ENTRY: f64 = 300.0;
/// The steps of a whole turn. Four digits times half of it add up to less than 2³¹.
const TURN: f64 = ENTRIES as f64 * STEPS_PER_ENTRY;

/// For angles that are made of integers.
pub(super) fn look_up_angle(g: &mut Graph, _: &Context, value: Value) -> Option<Value> {
    let angle = Angle::behind(g, value).filter(|angle| angle.float_inputs.is_empty())?;
    look_up(g, value, &angle)
}

/// For a timestep that arrives as a float. The result is exact for what fp16 holds of it, such as whole numbers to 2048.
pub(super) fn look_up_timestep(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    /// The steps in which the fraction is counted.
    const FRACTION_STEPS: f64 = 4096.0;
    /// A faster frequency would magnify those steps.
    const FASTEST: f64 = 8.0;
    cx.in_fp16()?;
    let mut angle = Angle::behind(g, value)?;
    angle.timestep(g)?;
    if *angle.frequencies(g).last()? > FASTEST {
        return None;
    }
    let mut split = |Term { count, frequency }: Term| {
        if g.dtype(count).is_integer() {
            return Ok(vec![Term { count, frequency }]);
        }
        let whole = g.unary(Unary::Round, count)?;
        let steps = g.sub(count, whole).and_then(|fraction| g.scale(fraction, FRACTION_STEPS))?;
        let steps = g.unary(Unary::Round, steps)?;
        Ok(vec![
            Term { count: g.cast(whole, DType::Int64)?, frequency },
            Term { count: g.cast(steps, DType::Int64)?, frequency: g.scale(frequency, FRACTION_STEPS.recip())? },
        ])
    };
    angle.terms = angle.terms.iter().map(|&term| split(term)).collect::<Result<Vec<_>>>().ok()?.concat();
    look_up(g, value, &angle)
}

/// The same where the timestep arrives in float16, so that nothing of it is lost.
pub(super) fn look_up_float16_timestep(g: &mut Graph, cx: &Context, value: Value) -> Option<Value> {
    let angle = Angle::behind(g, value)?;
    let is_held = |term: &Term| g.dtype(term.count).is_integer() || g.dtype(term.count) == DType::Float16;
    if angle.terms.iter().all(is_held) { look_up_timestep(g, cx, value) } else { None }
}

fn look_up(g: &mut Graph, value: Value, angle: &Angle) -> Option<Value> {
    let &Op::Unary(function) = g.op(value)? else { return None };
    let is_finite = |constant: Value| g.tensor(constant).is_some_and(|it| it.largest_magnitude().is_finite());
    if !is_finite(angle.offset) || !angle.terms.iter().all(|term| is_finite(term.frequency)) {
        return None;
    }
    let mut build = || {
        // A remainder has either sign, so the table spans two turns, and the phase is raised by one.
        let phase = phase_of(g, angle)?;
        let raised = g.plus(phase, TURN + STEPS_PER_ENTRY / 2.0)?;
        let entries = g.with_scalar(Binary::Div, raised, STEPS_PER_ENTRY)?;
        let entry = |at: usize| function.compute(TAU * (at % ENTRIES) as f64 / ENTRIES as f64);
        let table = g.table(g.dtype(value), &[2 * ENTRIES + 2], entry)?;
        g.apply(Gather { axis: 0 }, &[table, entries]).and_then(|found| g.broadcast(found, &g.shape(value)))
    };
    build().ok()
}

/// The angle in steps, less whole turns.
fn phase_of(g: &mut Graph, angle: &Angle) -> Result<Value> {
    let mut phases = Vec::new();
    for &term in &angle.terms {
        phases.push(phase_of_term(g, term)?);
    }
    if g.uniform(angle.offset) != Some(0.0) || phases.is_empty() {
        phases.push(in_steps(g, angle.offset, 1.0));
    }
    if let [only] = phases[..] {
        return Ok(only);
    }
    let sum = g.combine(Binary::Add, &phases)?;
    g.with_scalar(Binary::Rem, sum, TURN)
}

fn phase_of_term(g: &mut Graph, term: Term) -> Result<Value> {
    let (mut rest, mut products) = (term.count, Vec::new());
    for place in 0..DIGITS {
        let digit = if place + 1 < DIGITS { g.with_scalar(Binary::Rem, rest, BASE)? } else { rest };
        let worth = in_steps(g, term.frequency, BASE.powi(place));
        products.push(g.mul(digit, worth)?);
        rest = g.with_scalar(Binary::Div, rest, BASE)?;
    }
    let sum = g.combine(Binary::Add, &products)?;
    g.with_scalar(Binary::Rem, sum, TURN)
}

/// A multiple of a constant angle in steps, within half a turn of zero.
fn in_steps(g: &mut Graph, radians: Value, multiple: f64) -> Value {
    let steps = g.tensor(radians).expect("it is a constant").map(|angle| {
        let turns = angle * multiple / TAU;
        ((turns - turns.round()) * TURN).round()
    });
    g.constant(steps.cast(DType::Int64))
}
