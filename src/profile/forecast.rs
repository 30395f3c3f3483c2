//! Turns a simulated time into the latency to expect on a chip.

use hexlift_compiler::Precision;
use hexlift_diag::{Code, Finding};
use hexlift_target::{LatencyFit, Soc};
use serde::{Deserialize, Serialize};

const MEASURE: &str = "Measure it with --device.";

/// How far a forecast can be trusted.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ForecastRange {
    /// The low end of the range, in microseconds. It held about four in five of the models that were left out of the fit.
    pub low_us: u64,
    /// The high end.
    pub high_us: u64,
    /// The median error on those models, as a share of their measured times.
    pub median_error: f64,
    /// The device whose published measurements were fitted.
    pub device: String,
    /// Their precision.
    pub precision: String,
    /// How many models were measured.
    pub models: usize,
}

pub(super) struct Forecast {
    pub microseconds: u64,
    pub range: ForecastRange,
}

/// The coarsest of the `precisions` decides, and the range also spans the forecasts of the others.
pub(super) fn forecast(
    soc: &Soc,
    precisions: &[Precision],
    simulated_us: u64,
    calls: usize,
    findings: &mut Vec<Finding>,
) -> Option<Forecast> {
    let fits = LatencyFit::of(soc);
    let fit_of = |precision: &Precision| fits.iter().find(|fit| fit.precision == precision.to_string());
    let coarsest = precisions.first()?;
    let Some(fit) = fit_of(coarsest) else {
        let message = format!("there is no forecast: too few models in {coarsest} have a published latency on {soc}");
        findings.push(Finding::note(Code::NoForecast, message, MEASURE));
        return None;
    };
    let [_, slowest] = fit.simulated_us;
    if simulated_us > 2 * slowest {
        let message = format!(
            "the forecast is extrapolated: the slowest model behind it is simulated at {slowest} µs, and this one at {simulated_us} µs"
        );
        findings.push(Finding::note(Code::ProfileUncertain, message, MEASURE));
    }

    let microseconds = fit.forecast_us(simulated_us, calls);
    let mut low = microseconds;
    let mut high = microseconds;
    for fit in precisions.iter().filter_map(fit_of) {
        low = low.min(fit.low * fit.forecast_us(simulated_us, calls));
        high = high.max(fit.high * fit.forecast_us(simulated_us, calls));
    }
    Some(Forecast {
        microseconds: rounded(microseconds),
        range: ForecastRange {
            low_us: rounded(low),
            high_us: rounded(high),
            median_error: fit.median_error,
            device: fit.device.clone(),
            precision: fit.precision.clone(),
            models: fit.models,
        },
    })
}

/// Rounds to three digits, since a forecast has no more to give.
fn rounded(microseconds: f64) -> u64 {
    let step = 10_u64.pow((microseconds as u64).max(1).ilog10().saturating_sub(2));
    (microseconds / step as f64).round() as u64 * step
}
