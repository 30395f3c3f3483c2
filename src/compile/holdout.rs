//! Keeps some of the calibration data back, so that verification meets samples that set no range.

use hexlift_diag::Result;

use crate::{
    data::{Dataset, NamedTensors},
    verify::Samples,
};

/// With fewer samples than this, calibration needs them all.
const FEWEST_SAMPLES: usize = 10;
/// A metric gets this many, or half of them, if a fifth is less.
const FEWEST_SCORED: usize = 10;

pub(super) struct Holdout<'a> {
    pub calibration: Dataset<'a>,
    verification: Dataset<'a>,
    /// The positions of all samples that are kept back, and of those that the emulator runs.
    scored: Vec<usize>,
    verified: Vec<usize>,
    overlaps: bool,
}

/// The calibration samples to verify on.
pub(super) struct HeldOut {
    inputs: Vec<NamedTensors>,
    scored: Vec<usize>,
    verified: Vec<usize>,
    /// Whether they calibrate too, because there are too few.
    have_calibrated: bool,
}

/// `count` of the positions below `total`, evenly spaced.
pub(super) fn spaced(count: usize, total: usize) -> impl Iterator<Item = usize> {
    (0..count).map(move |at| (2 * at + 1) * total / (2 * count))
}

impl<'a> Holdout<'a> {
    /// With `keeps_back`, keeps back a fifth of the samples, evenly spaced. The emulator runs at most `most` of them,
    /// and no others are kept back unless a metric `is_scored` on them. None of this depends on `--no-verify`, which
    /// therefore gives the same bytes.
    pub fn of(dataset: &Dataset<'a>, most: usize, keeps_back: bool, is_scored: bool) -> Self {
        let total = dataset.count();
        let overlaps = total < FEWEST_SAMPLES || !keeps_back;
        let count = match (overlaps, is_scored) {
            (true, true) => total,
            (true, false) => most.min(total),
            (false, true) => (total / 5).max(FEWEST_SCORED.min(total / 2)),
            (false, false) => most.min(total / 5),
        };
        let scored: Vec<usize> = spaced(count, total).collect();
        let verified: Vec<usize> = spaced(most.min(count), count).map(|at| scored[at]).collect();
        Self {
            calibration: dataset.subset((0..total).filter(|index| overlaps || scored.binary_search(index).is_err())),
            verification: dataset.subset(verified.clone()),
            scored,
            verified,
            overlaps,
        }
    }

    pub fn read(&self) -> Result<HeldOut> {
        Ok(HeldOut {
            inputs: self.verification.all()?,
            scored: self.scored.clone(),
            verified: self.verified.clone(),
            have_calibrated: self.overlaps,
        })
    }
}

impl HeldOut {
    pub fn put_in(&self, samples: &mut Samples) {
        samples.inputs.clone_from(&self.inputs);
        samples.have_calibrated = self.have_calibrated;
        if let Some(set) = &mut samples.test_set {
            set.scored.clone_from(&self.scored);
            set.confirmed.clone_from(&self.verified);
        }
    }
}
