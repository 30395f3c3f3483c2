//! The metrics of outputs whose values matter themselves: embeddings, images and audio.

use super::{outputs::Output, tally::Share};
use crate::accuracy::Noise;

/// An error that is infinite or NaN counts as one this large.
const LARGEST_ERROR: f64 = 1e30;

/// The length of an output's embeddings: its last axis, or all of an image.
pub(super) fn embedding_length(output: &Output) -> Option<usize> {
    let length = match output.shape[..] {
        [] => 1,
        [batch, _, _, _] => output.elements() / batch.max(1),
        [.., last] => last,
    };
    (output.is_float && length > 1).then_some(length)
}

/// The mean cosine of a sample's embeddings.
pub(super) fn cosine(actual: &[f32], expected: &[f32], length: usize, counted: Option<&[bool]>) -> Share {
    let mut share = Share::default();
    for first in (0..expected.len()).step_by(length) {
        let mut is_padded = true;
        let [mut product, mut actual_squares, mut expected_squares] = [0.0; 3];
        for at in (first..expected.len().min(first + length)).filter(|&at| counted.is_none_or(|counted| counted[at])) {
            let [actual, expected] = [actual[at], expected[at]].map(f64::from);
            product += actual * expected;
            actual_squares += actual * actual;
            expected_squares += expected * expected;
            is_padded = false;
        }
        if is_padded {
            continue;
        }
        let cosine = product / (actual_squares * expected_squares).sqrt();
        if cosine.is_finite() {
            share.add(cosine.clamp(-1.0, 1.0), 1.0);
        } else {
            share.add(f64::from(actual_squares == 0.0 && expected_squares == 0.0), 1.0);
        }
    }
    share.normalized()
}

/// The extremes of the float model's values, and zero. Their span is the peak signal.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Peak {
    low: f32,
    high: f32,
}

impl Peak {
    /// Widens the extremes to a sample's, and returns its squared errors.
    pub fn add(&mut self, actual: &[f32], expected: &[f32], counted: Option<&[bool]>) -> Share {
        let mut errors = Share::default();
        for at in (0..expected.len()).filter(|&at| counted.is_none_or(|counted| counted[at])) {
            if expected[at].is_finite() {
                self.low = self.low.min(expected[at]);
                self.high = self.high.max(expected[at]);
            }
            let is_same = actual[at] == expected[at] || (actual[at].is_nan() && expected[at].is_nan());
            let error = (f64::from(actual[at]) - f64::from(expected[at]))
                .abs()
                .min(LARGEST_ERROR);
            errors.add(if is_same { 0.0 } else { error * error }, 1.0);
        }
        errors
    }

    pub fn decibels(self, mean_squared_error: f64) -> f64 {
        let peak = f64::from(self.high) - f64::from(self.low);
        Noise::new(peak * peak, mean_squared_error.max(0.0)).db()
    }
}
