//! Keeps some of the calibration data back, so that verification meets samples that set no range.

use hexlift_diag::Result;

use crate::{
    data::{Dataset, NamedTensors},
    verify::Samples,
};

/// With fewer samples than this, calibration needs them all.
const FEWEST_SAMPLES: usize = 10;

pub(super) struct Holdout<'a> {
    pub calibration: Dataset<'a>,
    verification: Dataset<'a>,
    overlaps: bool,
}

/// The calibration samples to verify on.
pub(super) struct HeldOut {
    inputs: Vec<NamedTensors>,
    /// Whether they calibrate too, because there are too few.
    have_calibrated: bool,
}

impl<'a> Holdout<'a> {
    /// With `keeps_back`, keeps back a fifth of the samples, evenly spaced, but at most `most`. That does not depend on
    /// `--no-verify`, which therefore gives the same bytes.
    pub fn of(dataset: &Dataset<'a>, most: usize, keeps_back: bool) -> Self {
        let total = dataset.count();
        let overlaps = total < FEWEST_SAMPLES || !keeps_back;
        let count = most.min(if overlaps { total } else { total / 5 });
        let verified: Vec<usize> = (0..count).map(|at| (2 * at + 1) * total / (2 * count)).collect();
        let calibration = dataset.subset((0..total).filter(|index| overlaps || !verified.contains(index)));
        Self {
            calibration,
            verification: dataset.subset(verified),
            overlaps,
        }
    }

    pub fn read(&self) -> Result<HeldOut> {
        Ok(HeldOut {
            inputs: self.verification.all()?,
            have_calibrated: self.overlaps,
        })
    }
}

impl HeldOut {
    pub fn put_in(&self, samples: &mut Samples) {
        samples.inputs.clone_from(&self.inputs);
        samples.have_calibrated = self.have_calibrated;
    }
}
