//! Signal-to-noise ratios.

use hexlift_tensor::Tensor;

use super::{Closeness, Parts};

/// The sums of the squares of a reference and of the differences from it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Noise {
    signal: f64,
    pub(crate) noise: f64,
}

impl Noise {
    /// What stands for no noise at all, so that a ratio is always a finite number.
    pub const EXACT_DB: f64 = 150.0;

    pub(crate) fn new(signal: f64, noise: f64) -> Self {
        Self { signal, noise }
    }

    /// Of the part of a float output that has the lowest ratio, given each sample's outputs.
    pub fn of_worst_output(parts: &[Parts], actual: &[Vec<Tensor>], expected: &[Vec<Tensor>]) -> Self {
        Self::of_worst_counted(parts, actual, expected, |_| Vec::new())
    }

    /// The same, where `counted` gives for an output what [`Padding`](super::Padding) says of each sample.
    pub(crate) fn of_worst_counted(
        parts: &[Parts],
        actual: &[Vec<Tensor>],
        expected: &[Vec<Tensor>],
        counted: impl Fn(usize) -> Vec<Option<Vec<bool>>>,
    ) -> Self {
        let of_output = |index: usize| {
            let pairs = actual
                .iter()
                .zip(expected)
                .map(|(a, b)| (a[index].clone(), b[index].clone()));
            Closeness::of_counted(&parts[index], &Vec::from_iter(pairs), &counted(index)).noise
        };
        let floats = (0..expected[0].len()).filter(|&index| expected[0][index].dtype().is_float());
        floats
            .map(of_output)
            .min_by(|a, b| a.db().total_cmp(&b.db()))
            .unwrap_or_default()
    }

    /// Adds a pair of tensors. An infinity or a NaN is no difference only where both have it.
    pub fn add(&mut self, actual: &Tensor, expected: &Tensor) {
        self.add_pairs(actual.floats().iter().copied().zip(expected.floats().iter().copied()));
    }

    pub(crate) fn add_pairs(&mut self, pairs: impl Iterator<Item = (f32, f32)>) {
        for (actual, expected) in pairs {
            self.signal += if expected.is_finite() {
                f64::from(expected).powi(2)
            } else {
                0.0
            };
            if actual != expected && !(actual.is_nan() && expected.is_nan()) {
                let square = (f64::from(actual) - f64::from(expected)).powi(2);
                self.noise += if square.is_nan() { f64::INFINITY } else { square };
            }
        }
    }

    /// The ratio of signal to noise in decibels, within ±[`Self::EXACT_DB`].
    pub fn db(self) -> f64 {
        if self.noise == 0.0 {
            Self::EXACT_DB
        } else {
            (10.0 * (self.signal / self.noise).log10()).clamp(-Self::EXACT_DB, Self::EXACT_DB)
        }
    }

    /// The root of the mean square of the noise, as a fraction of that of the signal.
    pub fn fraction(self) -> f64 {
        if self.noise == 0.0 {
            0.0
        } else {
            (self.noise / self.signal).sqrt()
        }
    }
}
