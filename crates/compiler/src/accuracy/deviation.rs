//! How far the NPU's result lies from the simulation of its plan, measured in what the kernels' errors can explain.

use hexlift_tensor::Tensor;

use super::{Noise, Parts};

/// The distances of a tensor from its simulation, over all samples.
#[derive(Clone)]
pub struct Deviation {
    labels: Vec<usize>,
    /// The distances of the NPU's results, for each part.
    found: Vec<Distances>,
    /// The distances of the simulations with errors, for each part.
    explained: Vec<Distances>,
    noise: Noise,
}

#[derive(Clone, Copy, Default)]
struct Distances {
    count: usize,
    squares: f64,
    largest: f64,
}

impl Distances {
    fn add(&mut self, distance: f64) {
        let distance = if distance.is_nan() { f64::INFINITY } else { distance };
        self.count += 1;
        self.squares += distance * distance;
        self.largest = self.largest.max(distance);
    }

    fn typical(self) -> f64 {
        (self.squares / self.count.max(1) as f64).sqrt()
    }
}

impl Deviation {
    /// The most [`Self::ratio`] that a sound build shows.
    pub const LIMIT: f64 = 2.0;
    /// One simulation with errors may miss a near tie that the NPU met. Up to this many are run before a build fails.
    pub const MOST_SIMULATIONS: u64 = 16;

    /// No distances yet, for a tensor with these parts.
    pub fn new(parts: &Parts) -> Self {
        let none = vec![Distances::default(); parts.count()];
        Self {
            labels: parts.labels(),
            found: none.clone(),
            explained: none,
            noise: Noise::default(),
        }
    }

    /// Adds the NPU's result for a sample. A kernel that skips a rounding and comes closer to the float result is not
    /// at fault, so a distance counts only beyond that.
    pub fn add_result(&mut self, actual: &Tensor, simulated: &Tensor, float: &Tensor) {
        self.noise.add(actual, simulated);
        let actual = actual.to_f64();
        let simulated = simulated.to_f64();
        let float = float.to_f64();
        for (at, &part) in self.labels.iter().enumerate() {
            if simulated[at].is_finite() && !float[at].is_nan() {
                let nearest = actual[at].clamp(simulated[at].min(float[at]), simulated[at].max(float[at]));
                self.found[part].add(if actual[at] == nearest {
                    0.0
                } else {
                    (actual[at] - nearest).abs()
                });
            }
        }
    }

    /// Adds a simulation of a sample with errors.
    pub fn add_simulation(&mut self, with_errors: &Tensor, simulated: &Tensor) {
        for ((moved, simulated), &part) in with_errors
            .to_f64()
            .into_iter()
            .zip(simulated.to_f64())
            .zip(&self.labels)
        {
            if simulated.is_finite() {
                self.explained[part].add((moved - simulated).abs());
            }
        }
    }

    /// The NPU's distance as a multiple of what errors explain: typically or at most, in the part where it is largest.
    pub fn ratio(&self) -> f64 {
        let multiple = |found: f64, explained: f64| {
            if found == 0.0 || explained.is_infinite() {
                0.0
            } else {
                found / explained
            }
        };
        let of_part = |(found, explained): (&Distances, &Distances)| {
            multiple(found.typical(), explained.typical()).max(multiple(found.largest, explained.largest))
        };
        self.found.iter().zip(&self.explained).map(of_part).fold(0.0, f64::max)
    }

    /// Whether the kernels' errors explain the distance.
    pub fn is_explained(&self) -> bool {
        self.ratio() <= Self::LIMIT
    }

    /// The noise of the NPU's results against the simulation.
    pub fn noise(&self) -> Noise {
        self.noise
    }
}
