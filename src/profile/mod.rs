//! How long a model's plans take: in Qualcomm's simulation, layer by layer, and as a forecast for a chip.

mod device;
mod floor;
mod forecast;
mod layers;
mod operators;
mod slice;
mod slow;

use std::time::Instant;

use hexlift_compiler::Precision;
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_target::Soc;
use serde::{Deserialize, Serialize};

use self::operators::Simulator;
use crate::{
    event::Event,
    stages::{BuildError, Builder, NamedPlan, Recipe},
    toolchain::Toolchain,
};

pub(crate) use self::{device::measure, floor::Floor, slow::slow_graph};
pub use self::{floor::Bound, forecast::ForecastRange, layers::LayerTime};

/// A chip for which Qualcomm's compiler simulates the time.
pub(crate) const TIMED_CHIP: &str = "QCS9100";

/// How long one model takes on one chip. Times are in microseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timing {
    /// The model's name.
    pub model: String,
    /// The chip's part number.
    pub soc: String,
    /// The arithmetic, such as `w8a8`. Several are joined by `+`, the coarsest first.
    pub precision: String,
    /// The latency to expect on the chip, if there are published measurements to go by.
    pub forecast_us: Option<u64>,
    /// The range of that forecast, and what it rests on.
    pub forecast: Option<ForecastRange>,
    /// The NPU time that Qualcomm's compiler simulates for the same plan on `simulated_soc`.
    pub estimated_us: u64,
    /// The chip that was simulated.
    pub simulated_soc: String,
    /// How many internal operators the simulation has no cost for.
    pub uncosted_ops: u64,
    /// The time that the simulated chip needs for the arithmetic alone, or for the weights, inputs and outputs alone.
    pub floor_us: f64,
    /// What the operators added up to when each was simulated in a slice, before they were scaled to `estimated_us`.
    pub slices_us: Option<f64>,
    /// The median latency on a device, if one ran it.
    pub measured_us: Option<u64>,
    /// The model's nodes, in the order in which they run. They add up to `measured_us`, or else to `estimated_us`.
    pub layers: Vec<LayerTime>,
}

/// A timing, and what the user should know about it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Timed {
    pub timing: Timing,
    pub findings: Vec<Finding>,
}

/// One model, as it was lowered for one chip.
pub(crate) struct Subject<'a> {
    pub name: &'a str,
    pub soc: &'static Soc,
    pub recipe: &'a Recipe,
    /// The coarsest first.
    pub precisions: Vec<Precision>,
    /// The whole model, or its partitions.
    pub plans: Vec<NamedPlan>,
}

pub(crate) fn time(toolchain: &Toolchain, subject: &Subject, by_layer: bool) -> Result<Timed> {
    let Subject { soc, recipe, plans, .. } = subject;
    let timed_soc = Soc::find(TIMED_CHIP)?;
    toolchain.report(Event::Stage(&format!("Simulating the time on {TIMED_CHIP}")));
    let began = Instant::now();
    let figures = Builder::start(toolchain, timed_soc, recipe, None)?
        .compile(plans.clone())
        .map_err(|error| BuildError::unlocated(error.on_chip(timed_soc)))?;
    let whole_compile_time = began.elapsed();
    let estimates: Option<Vec<_>> = figures.iter().map(|figures| figures.estimate).collect();
    let estimates = estimates.ok_or_else(|| {
        let message = "this SDK's compiler simulates no time";
        Error::refused(Code::NoForecast, message, "Profile with the default SDK.")
    })?;

    let estimated_us = estimates.iter().map(|estimate| estimate.microseconds).sum();
    let mut findings = Vec::new();
    let forecast = forecast::forecast(soc, &subject.precisions, estimated_us, plans.len(), &mut findings);
    let precisions: Vec<_> = subject.precisions.iter().map(ToString::to_string).collect();
    let mut timing = Timing {
        model: subject.name.to_owned(),
        soc: soc.part.clone(),
        precision: precisions.join("+"),
        forecast_us: forecast.as_ref().map(|forecast| forecast.microseconds),
        forecast: forecast.map(|forecast| forecast.range),
        estimated_us,
        simulated_soc: timed_soc.part.clone(),
        uncosted_ops: estimates.iter().map(|estimate| estimate.uncosted_ops).sum(),
        floor_us: plans.iter().map(|named| Floor::of_plan(&named.plan).us()).sum(),
        slices_us: None,
        measured_us: None,
        layers: Vec::new(),
    };

    if by_layer {
        let simulator = Simulator {
            toolchain,
            soc: timed_soc,
            recipe,
            whole_compile_time,
        };
        let mut slices_us = 0.0;
        let mut untimed = 0;
        for (named, whole) in plans.iter().zip(estimates) {
            let times = simulator.time_operators(named, whole)?;
            slices_us += times.iter().map(|time| time.sliced_us).sum::<f64>();
            untimed += times.iter().filter(|time| !time.was_simulated).count();
            timing.layers.extend(layers::of_operators(named, &times));
        }
        timing.slices_us = Some(slices_us);
        findings.extend(slow::findings(&timing));
        findings.extend(slow::doubts(&timing, untimed));
    }
    findings.sort_by_key(|finding| finding.severity);
    Ok(Timed { timing, findings })
}
