//! The pinned wheels from which hexlift takes Qualcomm's libraries and ONNX Runtime.

use std::sync::LazyLock;

use serde::Deserialize;

use crate::SdkVersion;

/// One wheel, pinned by its hash.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Wheel {
    /// The package's name.
    pub package: String,
    /// The package's version.
    pub version: String,
    /// The Python version in the wheel's name. The libraries inside do not use Python.
    pub python: String,
    /// The platform tag in the wheel's name.
    pub platform: String,
    /// The SHA-256 of the file, in hexadecimal.
    pub sha256: String,
    /// The size of the file.
    pub bytes: u64,
}

impl Wheel {
    /// The wheel that holds the CPU reference.
    pub fn onnx_runtime() -> &'static Self {
        &PINS.onnx_runtime
    }

    /// The name under which the wheel is published.
    pub fn file_name(&self) -> String {
        let tag = format!("cp{}", self.python.replace('.', ""));
        format!(
            "{}-{}-{tag}-{tag}-{}.whl",
            self.package.replace('-', "_"),
            self.version,
            self.platform
        )
    }
}

/// A QAIRT release that hexlift can install.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Release {
    /// The QAIRT version.
    pub version: SdkVersion,
    /// The wheel that ships it.
    pub wheel: Wheel,
    /// The wheel with its libraries for aarch64 Linux and for the DSP.
    pub board_wheel: Wheel,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pins {
    default: SdkVersion,
    release: Vec<Release>,
    onnx_runtime: Wheel,
}

static PINS: LazyLock<Pins> =
    LazyLock::new(|| toml::from_str(include_str!("../data/releases.toml")).expect("releases.toml is valid"));

impl Release {
    /// Every release, oldest first.
    pub fn all() -> &'static [Self] {
        &PINS.release
    }

    /// The release used when the user names none.
    pub fn pinned() -> &'static Self {
        Self::all()
            .iter()
            .find(|release| release.version == PINS.default)
            .expect("the default is listed")
    }

    /// The release that `text` names, such as `2.48`.
    pub fn find(text: &str) -> Option<&'static Self> {
        Self::all().iter().find(|release| release.version.matches(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pins_are_ordered_and_hashed() {
        assert!(Release::all().is_sorted_by_key(|release| release.version));
        for wheel in Release::all()
            .iter()
            .flat_map(|release| [&release.wheel, &release.board_wheel])
            .chain([Wheel::onnx_runtime()])
        {
            assert_eq!(wheel.sha256.len(), 64, "{}", wheel.file_name());
        }
        let name = Release::pinned().wheel.file_name();
        assert_eq!(name, "onnxruntime_qnn-2.7.0-cp312-cp312-manylinux_2_35_x86_64.whl");
    }
}
