//! Choosing, installing and listing SDKs.

mod device_libraries;
mod download;
mod folder;
mod host;
mod maven;
mod store;
mod wheel;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use hexlift_artifact::FileDigest;
use hexlift_diag::{Code, Error, Result};
use hexlift_target::{Release, SdkVersion, Wheel};
use serde::Serialize;

use self::store::{Record, Store};
use super::{Toolchain, path_from_env};
use crate::event::Event;

pub use self::device_libraries::DeviceLibraries;
pub(crate) use self::{folder::library_folders, host::is_refusal as is_host_refusal};

pub(crate) const BACKEND: &str = "libQnnHtp.so";
pub(crate) const SYSTEM: &str = "libQnnSystem.so";

/// A copy of Qualcomm's libraries for this host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Sdk {
    /// The QAIRT release.
    pub version: SdkVersion,
    /// The exact build, as in `v2.51.0.260929181845`.
    pub build_id: String,
    /// The folder that holds `libQnnHtp.so`.
    pub path: PathBuf,
    /// Why this SDK is in use, if it is.
    pub reason: Option<SdkReason>,
}

/// What [`Session::add_sdk`](crate::Session::add_sdk) was given.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Added {
    /// An SDK for this host.
    Sdk(Sdk),
    /// Libraries for devices.
    DeviceLibraries(DeviceLibraries),
    /// A CPU reference: ONNX Runtime or LiteRT.
    Reference,
}

/// How an SDK came to be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SdkReason {
    /// It was asked for, as with `--sdk`.
    Requested,
    /// `QNN_SDK_ROOT` points to it.
    Environment,
    /// Nothing else was asked for.
    Default,
}

impl fmt::Display for SdkReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requested => "chosen with --sdk",
            Self::Environment => "named by QNN_SDK_ROOT",
            Self::Default => "hexlift's default",
        })
    }
}

impl Sdk {
    pub(crate) fn backend_library(&self) -> PathBuf {
        self.path.join(BACKEND)
    }

    pub(crate) fn system_library(&self) -> PathBuf {
        self.path.join(SYSTEM)
    }

    /// The whole SDK, if this is part of one.
    pub(crate) fn qairt_root(&self) -> Option<&Path> {
        if self.path.ends_with(folder::IN_QAIRT) {
            self.path.ancestors().nth(2)
        } else {
            None
        }
    }
}

impl Toolchain {
    /// The SDK that this toolchain's jobs use. It is installed if it is missing.
    pub fn sdk(&self) -> Result<&Sdk> {
        host::check_system()?;
        self.sdk_files()
    }

    /// The toolchain's SDK, to be read and not run. `None` if it is missing and could not run here anyway.
    pub fn sdk_to_read(&self) -> Result<Option<&Sdk>> {
        match self.sdk_files() {
            Err(error) if is_host_refusal(&error) => Ok(None),
            sdk => sdk.map(Some),
        }
    }

    /// The version of the toolchain's SDK, even on a computer that cannot run it.
    pub fn sdk_version(&self) -> Result<SdkVersion> {
        match (self.sdk_to_read()?, self.sdk_choice().0) {
            (Some(sdk), _) => Ok(sdk.version),
            (None, Choice::Version(version)) => Ok(installable(&version)?.version),
            (None, Choice::Folder(root)) => Ok(folder::open(&root)?.version),
        }
    }

    fn sdk_files(&self) -> Result<&Sdk> {
        if let Some(sdk) = self.chosen_sdk.get() {
            return Ok(sdk);
        }
        let (choice, reason) = self.sdk_choice();
        let sdk = self.find_sdk(&choice).map_err(|mut error| {
            if reason == SdkReason::Environment {
                error.findings[0].fix += " QNN_SDK_ROOT chose it; unset that to use hexlift's own SDK.";
            }
            error
        })?;
        self.report(Event::Notice(&format!(
            "Using QAIRT {} ({reason}) from {}",
            sdk.version,
            sdk.path.display()
        )));
        Ok(self.chosen_sdk.get_or_init(|| Sdk {
            reason: Some(reason),
            ..sdk
        }))
    }

    fn sdk_choice(&self) -> (Choice, SdkReason) {
        match (&self.settings.requested_sdk, path_from_env("QNN_SDK_ROOT")) {
            (Some(requested), _) => match requested.to_str().filter(|text| SdkVersion::is_version(text)) {
                Some(version) => (Choice::Version(version.to_owned()), SdkReason::Requested),
                None => (Choice::Folder(requested.into()), SdkReason::Requested),
            },
            (None, Some(root)) => (Choice::Folder(root), SdkReason::Environment),
            (None, None) => (
                Choice::Version(Release::pinned().version.to_string()),
                SdkReason::Default,
            ),
        }
    }

    fn find_sdk(&self, choice: &Choice) -> Result<Sdk> {
        let version = match choice {
            Choice::Folder(root) => return folder::open(root),
            Choice::Version(version) => version,
        };
        if let Some(sdk) = self
            .store()
            .sdks()?
            .into_iter()
            .rfind(|sdk| sdk.version.matches(version))
        {
            return Ok(sdk);
        }
        self.install_release(installable(version)?, None)
    }

    /// Installs a release, or the toolchain's SDK if none is named, and the CPU reference. What is there is kept.
    pub fn install_sdk(&self, version: Option<&str>) -> Result<Sdk> {
        let sdk = version.map_or_else(
            || self.sdk().cloned(),
            |version| self.find_sdk(&Choice::Version(version.to_owned())),
        )?;
        self.reference_library()?;
        Ok(sdk)
    }

    /// Makes a QAIRT folder known under its version, or installs a pinned wheel or Android's AAR from a file.
    pub fn add_sdk(&self, path: &Path) -> Result<Added> {
        if !fs_err::metadata(path)?.is_file() {
            return self.store().add_folder(folder::open(path)?).map(Added::Sdk);
        }
        let digest = FileDigest::of_file(path)?;
        for release in Release::all() {
            if release.wheel.sha256 == digest.sha256 {
                return self.install_release(release, Some(path)).map(Added::Sdk);
            }
            if release.board_wheel.sha256 == digest.sha256 {
                return self
                    .install_board_libraries(release, Some(path))
                    .map(Added::DeviceLibraries);
            }
        }
        for reference in [wheel::onnx_runtime(), wheel::litert()] {
            if reference.wheel.sha256 == digest.sha256 {
                return wheel::install(self, &reference, Some(path)).map(|_| Added::Reference);
            }
        }
        if let Some(libraries) = self.add_android_libraries(path)? {
            return Ok(Added::DeviceLibraries(libraries));
        }
        let message = format!(
            "`{}` is not one of the pinned wheels: its SHA-256 is {}",
            path.display(),
            digest.sha256
        );
        let fix = format!(
            "Pass an unpacked QAIRT folder, the qnn-runtime AAR, or a wheel such as {}.",
            Release::pinned().wheel.file_name()
        );
        Err(Error::bad_input(Code::SdkUnknown, message, fix))
    }

    /// The SDKs that are installed or were added, oldest first, and the toolchain's own folder if it has one.
    pub fn installed_sdks(&self) -> Result<Vec<Sdk>> {
        let mut sdks = self.store().sdks()?;
        let (choice, reason) = self.sdk_choice();
        let chosen = match choice {
            Choice::Version(version) => sdks.iter().rposition(|sdk| sdk.version.matches(&version)),
            Choice::Folder(_) => {
                let sdk = self.sdk_files()?;
                sdks.retain(|other| other.path != sdk.path);
                sdks.push(sdk.clone());
                Some(sdks.len() - 1)
            }
        };
        if let Some(index) = chosen {
            sdks[index].reason = Some(reason);
        }
        Ok(sdks)
    }

    /// Deletes an installed SDK and its libraries for devices, or forgets an added folder without touching it.
    pub fn remove_sdk(&self, version: &str) -> Result<SdkVersion> {
        self.store().remove_sdk(version)
    }

    pub fn stored_sdks(&self) -> Result<Vec<Sdk>> {
        self.store().sdks()
    }

    /// Everything in the home folder, with what is wrong with it.
    pub fn audit_store(&self) -> Result<Vec<(PathBuf, Vec<String>)>> {
        self.store().audit()
    }

    /// ONNX Runtime's library. It is installed if it is missing.
    pub fn reference_library(&self) -> Result<PathBuf> {
        let entry = wheel::install(self, &wheel::onnx_runtime(), None)?;
        Ok(entry.join(format!(
            "onnxruntime/capi/libonnxruntime.so.{}",
            Wheel::onnx_runtime().version
        )))
    }

    /// LiteRT's library. It is installed if it is missing.
    pub fn litert_library(&self) -> Result<PathBuf> {
        Ok(wheel::install(self, &wheel::litert(), None)?.join(wheel::LITERT_LIBRARY))
    }

    fn install_release(&self, release: &'static Release, file: Option<&Path>) -> Result<Sdk> {
        let entry = wheel::install(self, &wheel::qairt(release), file)?;
        Record::read(&entry)?
            .and_then(|record| record.into_sdk(&entry))
            .ok_or_else(|| Error::internal("the SDK vanished as it was installed"))
    }

    fn store(&self) -> Store<'_> {
        Store {
            home: &self.settings.home,
            events: &self.events,
        }
    }
}

fn installable(version: &str) -> Result<&'static Release> {
    Release::find(version).ok_or_else(|| {
        let known: Vec<_> = Release::all()
            .iter()
            .map(|release| release.version.to_string())
            .collect();
        let fix = format!(
            "Choose one of {}, or give the path of your own QAIRT folder.",
            known.join(", ")
        );
        Error::bad_input(
            Code::SdkUnknown,
            format!("hexlift cannot install QAIRT `{version}`"),
            fix,
        )
    })
}

enum Choice {
    Version(String),
    Folder(PathBuf),
}
