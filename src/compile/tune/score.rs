//! Says whether a trial is a gain.

#[derive(Clone, Copy, Debug)]
pub(super) struct Score {
    pub microseconds: u64,
    pub uncosted_ops: u64,
    pub traffic_bytes: u64,
    /// False if a device ran it and got wrong results.
    pub is_right: bool,
}

impl Score {
    /// Why this is no gain over `best`. A simulated time leaves out some operators, and may be blind to a chip's memory.
    pub fn why_rejected(self, best: Self, baseline: Self, is_measured: bool) -> Option<&'static str> {
        const MORE_TRAFFIC: f64 = 1.05;
        let least_gain = if is_measured { 0.03 } else { 0.005 };
        if baseline.is_right && !self.is_right {
            Some("its results are wrong on the device")
        } else if self.microseconds as f64 >= best.microseconds as f64 * (1.0 - least_gain) {
            Some("it is no faster")
        } else if !is_measured && self.uncosted_ops > baseline.uncosted_ops {
            Some("it moves work into operators that the simulator has no cost for")
        } else if !is_measured && self.traffic_bytes as f64 > baseline.traffic_bytes as f64 * MORE_TRAFFIC {
            Some("it moves more memory")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_simulated_gain_must_not_hide_work() {
        let score = |microseconds, uncosted_ops, traffic_bytes| Score {
            microseconds,
            uncosted_ops,
            traffic_bytes,
            is_right: true,
        };
        let base = score(1000, 2, 1000);
        let is_kept =
            |score: Score| [false, true].map(|is_measured| score.why_rejected(base, base, is_measured).is_none());
        assert_eq!(is_kept(score(900, 2, 1040)), [true, true]);
        assert_eq!(is_kept(score(990, 0, 1000)), [true, false]);
        assert_eq!(is_kept(score(500, 3, 1000)), [false, true]);
        assert_eq!(is_kept(score(500, 2, 1100)), [false, true]);
        assert!(
            Score {
                is_right: false,
                ..score(500, 2, 1000)
            }
            .why_rejected(base, base, true)
            .is_some()
        );
    }
}
