//! How the latency on a device follows from the time that Qualcomm's compiler simulates.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::Soc;

/// A line through published measurements on one chip in one precision, against the simulated times of the same models.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct LatencyFit {
    /// The chip's part number.
    pub soc: String,
    /// The precision, such as `w8a8`.
    pub precision: String,
    /// The device that was measured.
    pub device: String,
    /// The runtime that was measured, by its name in Qualcomm's AI Hub.
    pub runtime: String,
    /// How many models it rests on.
    pub models: usize,
    /// The least and the greatest simulated time among them.
    pub simulated_us: [u64; 2],
    /// The measured time that a simulated microsecond adds.
    pub slope: f64,
    /// What any call costs.
    pub fixed_us: u64,
    /// The median error on a model that was left out of the fit, as a share of its measured time.
    pub median_error: f64,
    /// The low end of a forecast's range, as a multiple of the forecast.
    pub low: f64,
    /// The high end.
    pub high: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    fit: Vec<LatencyFit>,
}

static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("../data/latency.toml")).expect("latency.toml is valid"));

impl LatencyFit {
    /// One for each precision in which enough models were measured on a chip.
    pub fn of(soc: &Soc) -> Vec<&'static Self> {
        TABLE.fit.iter().filter(|fit| fit.soc == soc.part).collect()
    }

    /// The latency in microseconds of so many calls, which are simulated to take this long together.
    pub fn forecast_us(&self, simulated_us: u64, calls: usize) -> f64 {
        self.slope * simulated_us as f64 + (self.fixed_us * calls as u64) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fit_is_of_a_known_chip_and_has_a_range() {
        for fit in &TABLE.fit {
            let soc = Soc::find(&fit.soc).unwrap();
            assert_eq!(soc.part, fit.soc);
            assert!(soc.fp16 || fit.precision != "fp16", "{fit:?}");
            assert!(fit.slope > 0.0 && fit.low < 1.0 && fit.high > 1.0, "{fit:?}");
        }
    }
}
