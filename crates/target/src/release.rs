//! The pinned packages from which hexlift takes Qualcomm's libraries and the CPU references.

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

    /// The wheel that holds the CPU reference of a `.tflite`.
    pub fn litert() -> &'static Self {
        &PINS.litert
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

/// Qualcomm's package of libraries for Android, on Maven, pinned by its hash.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct QnnRuntime {
    /// The QAIRT version, which is the package's too.
    pub version: SdkVersion,
    /// The SHA-256 of the AAR, in hexadecimal.
    pub sha256: String,
    /// The size of the AAR.
    pub bytes: u64,
    /// The HTP architectures that it has a Stub and a Skel for.
    pub htp_archs: Vec<u32>,
}

impl QnnRuntime {
    /// Its group and name.
    pub const NAME: &str = "com.qualcomm.qti:qnn-runtime";

    /// The version that hexlift downloads.
    pub fn pinned() -> &'static Self {
        &PINS.qnn_runtime
    }

    /// The oldest version that is sure to load what a release made. Maven has 2.49.0 and 2.50.0, but no 2.49.40.
    pub fn version_for(release: SdkVersion) -> SdkVersion {
        release.rounded_up()
    }

    /// How Gradle names a version.
    pub fn coordinates(version: SdkVersion) -> String {
        format!("{}:{version}", Self::NAME)
    }

    /// The name under which the AAR is published.
    pub fn file_name(&self) -> String {
        format!("qnn-runtime-{}.aar", self.version)
    }

    /// Where a Maven repository has the AAR.
    pub fn path(&self) -> String {
        let folder = Self::NAME.replace(['.', ':'], "/");
        format!("{folder}/{}/{}", self.version, self.file_name())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pins {
    default: SdkVersion,
    release: Vec<Release>,
    onnx_runtime: Wheel,
    litert: Wheel,
    qnn_runtime: QnnRuntime,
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
    fn mavens_pin_loads_every_release() {
        let on_maven = |release: &Release| QnnRuntime::version_for(release.version);
        let versions = Vec::from_iter(Release::all().iter().map(|release| on_maven(release).to_string()));
        assert_eq!(versions, ["2.47.0", "2.49.0", "2.50.0", "2.51.0", "2.51.0"]);
        let pinned = QnnRuntime::pinned();
        assert!(Release::all().iter().all(|release| on_maven(release) <= pinned.version));
        assert_eq!(pinned.sha256.len(), 64);
    }

    #[test]
    fn the_pins_are_ordered_and_hashed() {
        assert!(Release::all().is_sorted_by_key(|release| release.version));
        for wheel in Release::all()
            .iter()
            .flat_map(|release| [&release.wheel, &release.board_wheel])
            .chain([Wheel::onnx_runtime(), Wheel::litert()])
        {
            assert_eq!(wheel.sha256.len(), 64, "{}", wheel.file_name());
        }
        let name = Release::pinned().wheel.file_name();
        assert_eq!(name, "onnxruntime_qnn-2.7.0-cp312-cp312-manylinux_2_35_x86_64.whl");
    }
}
