//! Running sums from which a mean and its confidence interval follow.

use std::ops::AddAssign;

/// The normal distribution's quantile for a two-sided interval of 95%.
const Z: f64 = 1.96;

/// What one sample adds: `sum` out of `weight`, as in 9 tokens of 10.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Share {
    pub sum: f64,
    pub weight: f64,
}

impl Share {
    pub fn one(value: f64) -> Self {
        Self {
            sum: value,
            weight: 1.0,
        }
    }

    pub fn add(&mut self, value: f64, weight: f64) {
        self.sum += value * weight;
        self.weight += weight;
    }

    /// The same mean with a weight of one, so that each sample counts alike.
    pub fn normalized(self) -> Self {
        if self.weight > 0.0 {
            Self::one(self.sum / self.weight)
        } else {
            self
        }
    }
}

impl AddAssign for Share {
    fn add_assign(&mut self, other: Self) {
        self.sum += other.sum;
        self.weight += other.weight;
    }
}

/// The ratio of the samples' sums to their weights. Samples are independent, and what is within one is not.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    /// The samples that had any weight.
    count: usize,
    total: Share,
    squared_sums: f64,
    squared_weights: f64,
    products: f64,
}

impl Tally {
    pub fn add(&mut self, Share { sum, weight }: Share) {
        self.count += usize::from(weight > 0.0);
        self.total.sum += sum;
        self.total.weight += weight;
        self.squared_sums += sum * sum;
        self.squared_weights += weight * weight;
        self.products += sum * weight;
    }

    pub fn weight(&self) -> f64 {
        self.total.weight
    }

    /// It is zero if nothing was added.
    pub fn mean(&self) -> f64 {
        if self.total.weight > 0.0 {
            self.total.sum / self.total.weight
        } else {
            0.0
        }
    }

    /// The variance of the mean, which takes two samples to tell.
    fn variance(&self) -> Option<f64> {
        let mean = self.mean();
        let count = self.count as f64;
        let residuals = self.squared_sums - 2.0 * mean * self.products + mean * mean * self.squared_weights;
        (self.count > 1).then(|| residuals.max(0.0) * count / (count - 1.0) / self.total.weight.powi(2))
    }

    /// Student's interval of 95% about the mean.
    pub fn interval(&self) -> Option<[f64; 2]> {
        let margin = self.variance()?.sqrt() * student_quantile(self.count - 1);
        Some([self.mean() - margin, self.mean() + margin])
    }

    /// Wilson's interval of 95%, for a share of trials. Misses that cluster in some samples make it wider.
    pub fn interval_of_share(&self) -> Option<[f64; 2]> {
        if self.count == 0 {
            return None;
        }
        let share = self.mean();
        let spread = share * (1.0 - share);
        let trials = match self.variance() {
            Some(variance) if variance > 0.0 && spread > 0.0 => {
                (spread / variance).max(self.count as f64).min(self.total.weight)
            }
            _ => self.total.weight,
        };
        let pull = Z * Z / trials;
        let margin = Z * (spread / trials + pull / (4.0 * trials)).sqrt();
        Some([-margin, margin].map(|margin| ((share + pull / 2.0 + margin) / (1.0 + pull)).clamp(0.0, 1.0)))
    }
}

/// The counterpart of [`Z`] for a variance that is itself estimated. Beyond the table, a series is within 0.5%.
fn student_quantile(degrees: usize) -> f64 {
    const FIRST: [f64; 4] = [12.706, 4.303, 3.182, 2.776];
    let inverse = 1.0 / degrees as f64;
    let series = Z + 2.372 * inverse + 2.823 * inverse.powi(2) + 2.556 * inverse.powi(3);
    FIRST.get(degrees - 1).copied().unwrap_or(series)
}
