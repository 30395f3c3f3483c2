//! How close results must be, for each precision.

use hexlift_compiler::Precision;
use serde::Serialize;

use super::Metric;

/// How close an output must be to the CPU's. What is not set follows from the artifact's precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Tolerance {
    /// For floats: the limit on [`Metric::RelativeError`], as a fraction. It is the default measure in fp16.
    pub error: Option<f64>,
    /// For floats: the least signal-to-noise ratio, in decibels. It is the default measure in fixed point.
    pub snr_db: Option<f64>,
    /// For integers and booleans: the limit on [`Metric::Mismatches`], as a fraction.
    pub mismatches: Option<f64>,
    /// The least ratio of a layer's signal to the noise that it adds itself, in decibels.
    pub layer_snr_db: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub metric: Metric,
    pub threshold: f64,
}

const FP16_ERROR: f64 = 0.02;

struct Defaults {
    snr_db: Option<f64>,
    mismatches: f64,
    layer_snr_db: f64,
}

fn defaults(precision: Precision) -> Defaults {
    let (snr_db, mismatches, layer_snr_db) = match precision {
        Precision::Fp16 => (None, 0.0, 35.0),
        Precision::W16A16 => (Some(30.0), 0.01, 30.0),
        Precision::W8A16 => (Some(18.0), 0.05, 25.0),
        Precision::W8A8 => (Some(12.0), 0.10, 18.0),
        _ => (Some(12.0), 0.10, 10.0),
    };
    Defaults {
        snr_db,
        mismatches,
        layer_snr_db,
    }
}

impl Tolerance {
    /// What an output has to meet: one limit, or two if both are set.
    pub(super) fn limits(self, precision: Precision, is_float: bool) -> Vec<Limit> {
        let defaults = defaults(precision);
        if !is_float {
            return vec![Limit {
                metric: Metric::Mismatches,
                threshold: self.mismatches.unwrap_or(defaults.mismatches),
            }];
        }
        let (error, snr_db) = match (self.error, self.snr_db, defaults.snr_db) {
            (None, None, None) => (Some(FP16_ERROR), None),
            (None, None, default) => (None, default),
            (error, snr_db, _) => (error, snr_db),
        };
        let noise = snr_db.map(|db| Limit {
            metric: Metric::Noise,
            threshold: 10_f64.powf(-db / 20.0),
        });
        error
            .map(|threshold| Limit {
                metric: Metric::RelativeError,
                threshold,
            })
            .into_iter()
            .chain(noise)
            .collect()
    }

    /// Whether the user set a limit for such an output. It then holds beside any metric.
    pub(super) fn is_set(self, is_float: bool) -> bool {
        if is_float {
            self.error.is_some() || self.snr_db.is_some()
        } else {
            self.mismatches.is_some()
        }
    }

    pub(super) fn layer_limit(self, precision: Precision) -> f64 {
        self.layer_snr_db.unwrap_or(defaults(precision).layer_snr_db)
    }
}
