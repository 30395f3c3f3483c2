//! The chip and the SDK that a graph is compiled for, and which of them an erratum affects.

use hexlift_target::{SdkVersion, Soc};

/// What a graph is compiled for. Where one of these is unknown, every erratum is assumed to apply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Target {
    /// The chip.
    pub soc: Option<&'static Soc>,
    /// The release of Qualcomm's compiler.
    pub sdk: Option<SdkVersion>,
}

/// Where an erratum was seen, and where it is known to be absent. Every other target is assumed to have it.
///
/// A reproducer that passes does not show a fault to be absent, since most faults depend on how the graph is tiled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Affected {
    /// The release with which its reproducer went wrong.
    pub seen_with: SdkVersion,
    /// The HTP architectures on which it did, such as 75 for V75.
    pub seen_on: &'static [u32],
    /// The first release that is known not to have it.
    pub fixed_in: Option<SdkVersion>,
    /// The architectures that are known not to have it.
    pub absent_on: &'static [u32],
}

impl Affected {
    pub(crate) const fn seen(seen_with: SdkVersion, seen_on: &'static [u32]) -> Self {
        Self {
            seen_with,
            seen_on,
            fixed_in: None,
            absent_on: &[],
        }
    }

    /// Whether a target needs the workaround.
    pub fn includes(&self, target: &Target) -> bool {
        let is_fixed = self
            .fixed_in
            .zip(target.sdk)
            .is_some_and(|(fixed_in, sdk)| sdk >= fixed_in);
        let is_absent = target.soc.is_some_and(|soc| self.absent_on.contains(&soc.htp_arch));
        !is_fixed && !is_absent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_target_that_is_known_to_be_free_goes_without_the_workaround() {
        let [older, seen, fixed, newer] = [47, 51, 52, 53].map(|minor| SdkVersion::new(2, minor, 0));
        let affected = Affected {
            fixed_in: Some(fixed),
            absent_on: &[75],
            ..Affected::seen(seen, &[68])
        };
        let includes = |part: Option<&str>, sdk| {
            affected.includes(&Target {
                soc: part.map(|part| Soc::find(part).unwrap()),
                sdk,
            })
        };
        assert!(includes(None, None) && includes(Some("QCS6490"), Some(seen)) && includes(Some("SM8750"), Some(older)));
        assert!(!includes(Some("SM8650"), None) && !includes(None, Some(fixed)) && !includes(None, Some(newer)));
    }
}
