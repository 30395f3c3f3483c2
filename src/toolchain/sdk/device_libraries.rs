//! Qualcomm's libraries for devices, which are kept apart from the SDKs for this host.

use std::path::{Path, PathBuf};

use hexlift_artifact::{Content, FileDigest, Item, Platform, Role};
use hexlift_diag::{Code, Error, ErrorKind, Result};
use hexlift_target::{Os, Release, SdkVersion};
use serde::Serialize;

use super::{
    store::{Record, device_entry},
    wheel,
};
use crate::{event::Event, toolchain::Toolchain};

/// One release's libraries for aarch64 devices and their DSPs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceLibraries {
    /// The QAIRT release.
    pub version: SdkVersion,
    /// The system that they run on.
    pub os: Os,
    /// The folder that holds them.
    pub path: PathBuf,
}

impl Toolchain {
    /// The libraries for devices that are installed or were added, oldest first for each system.
    pub fn installed_device_libraries(&self) -> Result<Vec<DeviceLibraries>> {
        let mut all = Vec::new();
        for os in [Os::Android, Os::Linux] {
            for version in self.store().versions_for(os)? {
                let path = self.settings.home.join(device_entry(os, version));
                if Record::is_usable(&path)? {
                    all.push(DeviceLibraries { version, os, path });
                }
            }
        }
        Ok(all)
    }

    /// The libraries that go with the SDK in use. For Android, the newest that were added will do; Linux's are installed.
    pub fn device_libraries(&self, os: Os) -> Result<Option<DeviceLibraries>> {
        let version = self.sdk_version()?;
        if let Some(release) = Release::all()
            .iter()
            .find(|release| os == Os::Linux && release.version == version)
        {
            return self.install_board_libraries(release, None).map(Some);
        }
        let added = self
            .installed_device_libraries()?
            .into_iter()
            .filter(|libraries| libraries.os == os);
        let chosen = added.max_by_key(|libraries| (libraries.version.is_same_series(version), libraries.version));
        if let Some(libraries) = &chosen {
            self.report(Event::Notice(&format!(
                "Using the {os} libraries of QAIRT {}",
                libraries.version
            )));
        }
        Ok(chosen)
    }

    pub(super) fn install_board_libraries(
        &self,
        release: &'static Release,
        file: Option<&Path>,
    ) -> Result<DeviceLibraries> {
        let path = wheel::install(self, &wheel::board(release), file)?;
        Ok(DeviceLibraries {
            version: release.version,
            os: Os::Linux,
            path,
        })
    }

    /// Keeps the Android libraries of an AAR or any other archive. `None` if it has none.
    pub(super) fn add_android_libraries(&self, archive: &Path) -> Result<Option<DeviceLibraries>> {
        let item = match Item::open(archive) {
            Err(error) if error.code() == Code::ArtifactUnknown => return Ok(None),
            item => item?,
        };
        if !item.findings.is_empty() {
            return Err(Error::new(ErrorKind::BadInput, item.findings));
        }
        let libraries = item
            .members
            .iter()
            .filter_map(|member| match (&member.content, &member.blob) {
                (Content::Library(library), Some(blob)) => Some((library, blob, member.path.file_name()?.to_str()?)),
                _ => None,
            });
        let libraries = libraries.filter(|(library, ..)| {
            (library.platform, library.machine) == (Platform::Android, "aarch64") || library.role == Role::Skel
        });
        let backend = libraries.clone().find(|(library, ..)| library.role == Role::Backend);
        let Some(version) = backend.and_then(|(library, ..)| library.sdk_version) else {
            return Ok(None);
        };

        let change = self.store().begin_change()?;
        let mut record = Record::default();
        for (_, blob, name) in libraries {
            fs_err::write(change.new_entry().join(name), &**blob)?;
            record.files.insert(name.to_owned(), FileDigest::of_bytes(blob));
        }
        let path = self.settings.home.join(device_entry(Os::Android, version));
        change.commit(record, &path)?;
        Ok(Some(DeviceLibraries {
            version,
            os: Os::Android,
            path,
        }))
    }
}
