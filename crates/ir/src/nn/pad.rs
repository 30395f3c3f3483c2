//! Padding and cropping.

use hexlift_tensor::DType;

use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Gather, Margin, PadMode, Real},
    value::Value,
};

/// What [`pad`] adds at both ends of one axis. A negative amount crops.
#[derive(Clone, Copy, Debug)]
pub struct AxisPadding {
    /// The axis.
    pub axis: usize,
    /// The amount at its start.
    pub before: i64,
    /// The amount at its end.
    pub after: i64,
}

/// What padding holds.
#[derive(Clone, Copy, Debug)]
pub enum Filling {
    /// This tensor of one element, which need not be constant.
    Value(Value),
    /// The axis, mirrored about its first and last elements, which are not repeated.
    Reflect,
    /// The axis, mirrored with its first and last elements.
    Symmetric,
    /// The nearest element.
    Edge,
    /// The other end of the axis.
    Wrap,
}

/// Crops `x`, and then pads it. The padding may be longer than its axis.
pub fn pad(g: &mut Graph, mut x: Value, amounts: &[AxisPadding], filling: Filling) -> Result<Value> {
    let mut margins = Vec::new();
    for &AxisPadding { axis, before, after } in amounts {
        let [cut_before, cut_after] = [before, after].map(|amount| amount.min(0).unsigned_abs() as usize);
        let kept = g.ty(x).shape[axis].saturating_sub(cut_before).saturating_sub(cut_after);
        ensure!(
            kept > 0 || cut_before.max(cut_after) == 0,
            "it crops the whole of axis {axis}"
        );
        x = g.narrow(x, axis, cut_before, kept)?;
        ensure!(
            before.max(after) <= i32::MAX.into(),
            "{} is not a valid pad",
            before.max(after)
        );
        margins.push(Margin {
            axis,
            before: before.max(0) as usize,
            after: after.max(0) as usize,
        });
    }
    let is_narrow = |margin: &Margin| margin.before.max(margin.after) < g.ty(x).shape[margin.axis];
    let mode = match filling {
        Filling::Value(value) => {
            ensure!(
                g.ty(value).elements() == 1,
                "its value is {}, not one number",
                g.ty(value)
            );
            let is_exact = |number: &f64| g.dtype(x).is_float() || f64::from(*number as f32) == *number;
            g.uniform(value)
                .filter(is_exact)
                .map(|number| PadMode::Constant(Real(number as f32)))
        }
        Filling::Reflect => margins.iter().all(is_narrow).then_some(PadMode::Reflect),
        Filling::Edge => Some(PadMode::Edge),
        Filling::Symmetric => margins
            .iter()
            .all(|it| it.before.max(it.after) <= 1)
            .then_some(PadMode::Edge),
        Filling::Wrap => None,
    };
    match mode {
        Some(mode) => g.pad(x, margins, mode),
        None => margins
            .into_iter()
            .try_fold(x, |x, margin| join_margins(g, x, margin, filling)),
    }
}

/// Pads by concatenation, for a value that is computed, and for margins that go around or back and forth.
fn join_margins(g: &mut Graph, x: Value, Margin { axis, before, after }: Margin, filling: Filling) -> Result<Value> {
    let mut shape = g.shape(x);
    let size = g.ty(x).shape[axis] as i64;
    let mut margin = |start: i64, len: usize| {
        shape[axis] = len;
        let period = match filling {
            Filling::Value(value) => {
                let scalar = g.reshape(value, &[])?;
                return g.broadcast(scalar, &shape);
            }
            Filling::Reflect => (2 * size - 2).max(1),
            Filling::Symmetric => (2 * size).max(1),
            _ => size.max(1),
        };
        let turn = period - i64::from(matches!(filling, Filling::Symmetric));
        let source = |phase: i64| if phase < size { phase } else { turn - phase } as f64;
        let sources = g.table(DType::Int64, &[len], |at| {
            source((start + at as i64).rem_euclid(period))
        })?;
        ensure!(size > 0 || len == 0, "it has nothing to fill axis {axis} with");
        g.apply(Gather { axis }, &[x, sources])
    };
    let parts = [margin(-(before as i64), before)?, x, margin(size, after)?];
    g.concat(&parts, axis)
}

/// Crops or pads with zeros, evenly at both ends, so that each of `axes` gets its size in `sizes`.
pub fn center_crop_pad(g: &mut Graph, x: Value, axes: &[usize], sizes: &[usize]) -> Result<Value> {
    ensure!(
        axes.len() == sizes.len(),
        "it has {} sizes for {} axes",
        sizes.len(),
        axes.len()
    );
    let mut amounts = Vec::new();
    for (&axis, &size) in axes.iter().zip(sizes) {
        let growth = size as i64 - g.ty(x).shape[axis] as i64;
        amounts.push(AxisPadding {
            axis,
            before: growth / 2,
            after: growth - growth / 2,
        });
    }
    let zero = g.scalar(x, 0.0);
    pad(g, x, &amounts, Filling::Value(zero))
}
