//! LiteRT's releases, and the QAIRT that Qualcomm's dispatch library was built with in each.

use std::{fmt, str::FromStr};

use crate::SdkVersion;

/// A release of LiteRT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LiteRt([u32; 3]);

/// From the build files at each release's tag. That of 2.3.0 is the one that its compiler plugin asks for.
const RELEASES: [(LiteRt, SdkVersion); 9] = [
    (LiteRt([2, 1, 0]), SdkVersion::new(2, 41, 0)),
    (LiteRt([2, 1, 1]), SdkVersion::new(2, 41, 0)),
    (LiteRt([2, 1, 2]), SdkVersion::new(2, 42, 0)),
    (LiteRt([2, 1, 3]), SdkVersion::new(2, 42, 0)),
    (LiteRt([2, 1, 4]), SdkVersion::new(2, 44, 0)),
    (LiteRt([2, 1, 5]), SdkVersion::new(2, 44, 0)),
    (LiteRt([2, 1, 6]), SdkVersion::new(2, 47, 0)),
    (LiteRt([2, 2, 0]), SdkVersion::new(2, 47, 0)),
    (LiteRt::NEWEST, SdkVersion::new(2, 50, 0)),
];

impl LiteRt {
    /// The newest that hexlift knows.
    pub const NEWEST: Self = Self([2, 3, 0]);

    /// The library through which it hands a context binary to QNN.
    pub const DISPATCH_LIBRARY: &str = "libLiteRtDispatch_Qualcomm.so";

    /// The oldest QAIRT that its dispatch library accepts, if the release is known.
    pub fn oldest_sdk(self) -> Option<SdkVersion> {
        RELEASES
            .iter()
            .find(|(release, _)| *release == self)
            .map(|&(_, sdk)| sdk)
    }

    /// The newest release that accepts these libraries.
    pub fn newest_for(libraries: SdkVersion) -> Option<Self> {
        RELEASES
            .iter()
            .rfind(|(_, sdk)| *sdk <= libraries)
            .map(|&(release, _)| release)
    }

    /// How Gradle names its package.
    pub fn android_package(self) -> String {
        format!("com.google.ai.edge.litert:litert:{self}")
    }
}

impl FromStr for LiteRt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.trim().trim_start_matches(['v', 'V']).split('.').map(str::parse);
        match numbers.collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[major, minor]) => Ok(Self([major, minor, 0])),
            Ok(&[major, minor, patch]) => Ok(Self([major, minor, patch])),
            _ => Err(format!("`{text}` is not a release of LiteRT, such as {}", Self::NEWEST)),
        }
    }
}

impl fmt::Display for LiteRt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_as_users_type_it_and_knows_its_sdk() {
        for text in ["2.2", "2.2.0", " v2.2.0\r\n"] {
            assert_eq!(
                text.parse::<LiteRt>().unwrap().oldest_sdk(),
                Some(SdkVersion::new(2, 47, 0))
            );
        }
        assert!("2".parse::<LiteRt>().is_err());
        let newest = |minor| LiteRt::newest_for(SdkVersion::new(2, minor, 40)).map(|it| it.to_string());
        assert_eq!(
            [40, 49, 50].map(newest),
            [None, Some("2.2.0".into()), Some("2.3.0".into())]
        );
    }
}
