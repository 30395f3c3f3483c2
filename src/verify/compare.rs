//! Measures how far an output is from its reference.

use hexlift_compiler::{Closeness, PartSummary, Parts};
use hexlift_diag::{Code, Finding};
use hexlift_tensor::{FP16_MAX, Tensor};
use serde::{Deserialize, Serialize};

use super::{pairing::same_extent, tolerance::Limit};

/// What the error of an output measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Metric {
    /// The largest difference, as a fraction of the largest value on the CPU, or of the values' span if that is less.
    RelativeError,
    /// The fraction of the elements that differ.
    Mismatches,
    /// The root of the mean square of the differences, as a fraction of the deviation of the CPU's values. 0.1 is 20 dB.
    Noise,
}

/// How one output compared.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OutputCheck {
    /// The output's name in the model.
    pub name: String,
    /// The graph or method that has it.
    pub graph: String,
    /// The part number of the chip that the graph was compiled for, if that is known.
    pub soc: Option<String>,
    /// What `error` and `threshold` measure.
    pub metric: Metric,
    /// The error. It is infinite, and null in JSON, if only one side has an infinity or a NaN somewhere.
    pub error: f64,
    /// The largest error that passes.
    pub threshold: f64,
    /// The signal-to-noise ratio of a float output over all samples, in decibels.
    pub snr_db: Option<f64>,
    /// Whether the output passed: by this measure, or else by the metrics that decide in its place.
    pub passed: bool,
    /// False if a metric that the user named decides in its place.
    pub decides: bool,
    #[serde(skip)]
    cause: Cause,
    /// The part that has this error, unless the whole output does.
    #[serde(skip)]
    part: Option<PartSummary>,
}

/// What can be told of a difference from the two outputs alone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Cause {
    ReferenceNotFinite,
    Overflow,
    OtherShape,
    #[default]
    Unknown,
}

/// The fraction that differs of the elements that count.
fn mismatches((actual, expected): &(Tensor, Tensor), counted: Option<&Vec<bool>>) -> f64 {
    let actual = actual.to_i64();
    let expected = expected.to_i64();
    let places = (0..expected.len()).filter(|&at| counted.is_none_or(|counted| counted.get(at) != Some(&false)));
    let differing = places.clone().filter(|&at| actual[at] != expected[at]);
    differing.count() as f64 / places.count().max(1) as f64
}

fn cause_of_difference(metric: Metric, pairs: &[(Tensor, Tensor)]) -> Cause {
    let overflows = |tensor: &Tensor| {
        tensor
            .floats()
            .iter()
            .any(|&x| x.is_nan() || f64::from(x.abs()) >= FP16_MAX)
    };
    if pairs
        .iter()
        .any(|(_, expected)| expected.floats().iter().any(|x| !x.is_finite()))
    {
        Cause::ReferenceNotFinite
    } else if metric == Metric::RelativeError && pairs.iter().any(|(a, b)| overflows(a) || overflows(b)) {
        Cause::Overflow
    } else {
        Cause::Unknown
    }
}

impl OutputCheck {
    /// Each pair is a sample's actual and expected tensor. The noise is that of all; the others are of the worst.
    /// `counted` has the elements that are not padding, for each sample that has any padding.
    pub(super) fn new(
        name: &str,
        parts: &Parts,
        pairs: &[(Tensor, Tensor)],
        counted: &[Option<Vec<bool>>],
        limit: Limit,
    ) -> Self {
        let Limit { metric, threshold } = limit;
        let mut check = Self {
            name: name.to_owned(),
            graph: String::new(),
            soc: None,
            metric,
            error: f64::INFINITY,
            threshold,
            snr_db: None,
            passed: false,
            decides: true,
            cause: Cause::Unknown,
            part: None,
        };
        if pairs
            .iter()
            .any(|(actual, expected)| !same_extent(actual.shape(), expected.shape()))
        {
            check.cause = Cause::OtherShape;
        } else if metric == Metric::Mismatches {
            let of_sample = |(index, pair)| mismatches(pair, counted.get(index).and_then(Option::as_ref));
            check.error = pairs.iter().enumerate().map(of_sample).fold(0.0, f64::max);
        } else {
            let closeness = Closeness::of_counted(parts, pairs, counted);
            (check.error, check.part) = match metric {
                Metric::Noise => (closeness.noise.fraction(), closeness.noisiest_part),
                _ => (closeness.relative_error, closeness.furthest_part),
            };
            check.snr_db = Some(closeness.noise.db());
            check.cause = cause_of_difference(metric, pairs);
        }
        check.passed = check.error <= threshold;
        check
    }

    /// `follows_plan` is whether the NPU is known to have computed what was planned.
    pub(super) fn finding(&self, inputs_were_generated: bool, follows_plan: bool) -> Option<Finding> {
        if self.passed || !self.decides {
            return None;
        }
        let name = &self.name;
        let [error, threshold] = [self.error, self.threshold].map(|fraction| 100.0 * fraction);
        let subject = match self.part {
            Some(PartSummary {
                share,
                values: [low, high],
                ..
            }) => format!(
                "a part of output `{name}` ({:.0}% of it, with values from {low:.4} to {high:.4})",
                100.0 * share
            ),
            None => format!("output `{name}`"),
        };
        let (code, message, fix) = match (self.metric, self.cause) {
            (_, Cause::OtherShape) => (
                Code::VerificationFailed,
                format!("output `{name}` has another shape than on the CPU"),
                "Its size depends on the data, and rounding moved a value across a threshold. Try data with clearer margins.",
            ),
            (Metric::Mismatches, _) => (
                Code::VerificationFailed,
                format!(
                    "{error:.2}% of the elements of output `{name}` differ from the CPU's, and the limit is {threshold}%"
                ),
                "Near ties can fall either way on the NPU. If a few may differ, allow that with --allow-mismatches.",
            ),
            (_, Cause::ReferenceNotFinite) => (
                Code::VerificationFailed,
                format!("output `{name}` differs from the CPU's, which holds infinities or NaNs on these inputs"),
                "The NPU does not keep those. Make the model's result finite.",
            ),
            (_, Cause::Overflow) => (
                Code::WrongOutputFp16Overflow,
                format!("output `{name}` differs from the CPU's, and has values beyond fp16's ±65504"),
                "Rescale the model so that its values stay in range.",
            ),
            (Metric::Noise, Cause::Unknown) => (
                Code::VerificationFailed,
                format!(
                    "{subject} has a signal-to-noise ratio of {:.1} dB, and the limit is {:.1} dB",
                    self.snr_db.unwrap_or_default(),
                    -20.0 * self.threshold.log10()
                ),
                if self.part.is_some() {
                    "Make that part an output of its own, so that it gets its own scale, or use more bits with --precision or --target-snr."
                } else {
                    "Use more bits, with --precision or --target-snr, or more typical calibration data. If the model does its task well enough as it is, lower --min-snr."
                },
            ),
            (_, Cause::Unknown) => (
                Code::VerificationFailed,
                format!("{subject} differs from the CPU's by {error:.2}% of its range, and the limit is {threshold}%"),
                if follows_plan {
                    "The NPU computed what was planned, so the precision is too low for this model. Rescale it, try --precision w8a16, or raise --tolerance."
                } else {
                    "If the model gives this error at the same precision elsewhere too, rescale it or raise --tolerance. If not, please report it."
                },
            ),
        };
        let advice = if inputs_were_generated {
            "The inputs were generated, so first try real ones with --input. "
        } else {
            ""
        };
        Some(Finding::error(code, message, format!("{advice}{fix}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use hexlift_tensor::DType;

    fn check(actual: [f32; 2], expected: [f32; 2]) -> OutputCheck {
        let pair = (Tensor::from_f32(&[2], actual), Tensor::from_f32(&[2], expected));
        OutputCheck::new(
            "y",
            &Parts::whole(&[2]),
            &[pair],
            &[],
            Limit {
                metric: Metric::RelativeError,
                threshold: 0.02,
            },
        )
    }

    #[test]
    fn noise_is_taken_over_all_samples() {
        let pair = |actual, expected| (Tensor::from_f32(&[1], [actual]), Tensor::from_f32(&[1], [expected]));
        let result = OutputCheck::new(
            "y",
            &Parts::whole(&[1]),
            &[pair(10.0, 10.0), pair(1.0, 0.0)],
            &[],
            Limit {
                metric: Metric::Noise,
                threshold: 0.2,
            },
        );
        assert_eq!((result.error, result.snr_db, result.passed), (0.1, Some(20.0), true));
    }

    #[test]
    fn the_error_is_relative_to_the_largest_reference_value() {
        let result = check([-8.0, 0.125], [-8.0, 0.0]);
        assert_eq!((result.error, result.passed), (0.015625, true));
        assert!(!check([-8.0, 0.25], [-8.0, 0.0]).passed);
        assert!(check([0.0, 0.0], [0.0, 0.0]).passed);
        assert!(!check([0.0, 0.001], [0.0, 0.0]).passed);
    }

    #[test]
    fn nan_and_infinity_pass_only_where_the_reference_has_them() {
        assert!(!check([1.0, f32::NAN], [1.0, 1.0]).passed);
        assert!(!check([1.0, 1.0], [1.0, f32::NAN]).passed);
        assert!(!check([1.0, f32::INFINITY], [1.0, f32::NEG_INFINITY]).passed);
        assert!(!check([5.0, f32::INFINITY], [1.0, f32::INFINITY]).passed);
        assert!(check([f32::NAN, f32::INFINITY], [f32::NAN, f32::INFINITY]).passed);
    }

    #[test]
    fn integers_must_be_equal() {
        let ids = |last| Tensor::from_integers(DType::Int64, &[2], [1000, last]);
        let result = OutputCheck::new(
            "y",
            &Parts::whole(&[2]),
            &[(ids(1001), ids(1000))],
            &[],
            Limit {
                metric: Metric::Mismatches,
                threshold: 0.0,
            },
        );
        assert_eq!(
            (result.metric, result.error, result.passed),
            (Metric::Mismatches, 0.5, false)
        );
    }
}
