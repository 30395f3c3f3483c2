//! Keeps some of the calibration data back, so that verification meets samples that set no range.

use super::CompileOptions;
use crate::data::Dataset;

/// With fewer samples than this, calibration needs them all.
const FEWEST_SAMPLES: usize = 10;

pub(super) struct Holdout<'a> {
    pub calibration: Dataset<'a>,
    /// What to verify on if there is no other data.
    pub verification: Dataset<'a>,
    /// Whether those samples calibrate too.
    pub overlaps: bool,
}

impl<'a> Holdout<'a> {
    /// Keeps back a fifth of the samples, evenly spaced, but at most `most`. It does so with `--no-verify` too, which
    /// therefore gives the same bytes.
    pub fn of(dataset: &Dataset<'a>, most: usize, options: &CompileOptions) -> Self {
        let total = dataset.count();
        let overlaps = total < FEWEST_SAMPLES || !options.data.is_empty();
        let count = most.min(if overlaps { total } else { total / 5 });
        let verified: Vec<usize> = (0..count).map(|at| (2 * at + 1) * total / (2 * count)).collect();
        let calibration = dataset.subset((0..total).filter(|index| overlaps || !verified.contains(index)));
        Self { calibration, verification: dataset.subset(verified), overlaps }
    }
}
