//! What hexlift keeps in its home folder.
//!
//! An entry is a folder with a record. It is filled under another name and then renamed, so it is whole or absent.
//! Only changes take the lock, which the system releases when its holder dies.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use hexlift_artifact::FileDigest;
use hexlift_diag::{Code, Error, Result};
use hexlift_target::{Os, SdkVersion};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Sdk, folder};
use crate::event::{Event, Events};

const FORMAT_VERSION: u32 = 1;
const RECORD: &str = "installed.json";
const SDKS: &str = "sdks";
pub(super) const REFERENCES: &str = "onnxruntime";
pub(super) const LITERT: &str = "litert";
const STAGING: &str = "staging";

/// Describes an entry.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Record {
    format_version: u32,
    /// The build of an SDK. Other entries have none.
    pub build_id: Option<String>,
    /// For an SDK that the user added: where it lies.
    pub folder: Option<PathBuf>,
    /// What was unpacked, by path within the entry.
    pub files: BTreeMap<String, FileDigest>,
}

impl Record {
    /// The record of an entry whose files are all there. A damaged entry counts as absent, and is installed again.
    pub fn read(entry: &Path) -> Result<Option<Self>> {
        let is_there = |(name, digest): (&String, &FileDigest)| {
            entry
                .join(name)
                .metadata()
                .is_ok_and(|metadata| metadata.len() == digest.bytes)
        };
        Ok(Self::parse(entry)?.filter(|record| record.files.iter().all(is_there)))
    }

    /// What is wrong with an entry, by the hash of every file.
    fn audit(entry: &Path) -> Result<Vec<String>> {
        let Some(record) = Self::parse(entry)? else {
            return Ok(vec![format!("{RECORD} is missing or unreadable")]);
        };
        let fault = |(name, digest): (&String, &FileDigest)| match FileDigest::of_file(&entry.join(name)) {
            Ok(found) => (found != *digest).then(|| format!("{name} has changed")),
            Err(error) => Some(format!("{name}: {}", error.kind())),
        };
        let mut faults: Vec<_> = record.files.iter().filter_map(fault).collect();
        if let Some(folder) = record.folder.clone()
            && record.into_sdk(entry).is_none()
        {
            faults.push(format!("`{}` no longer holds the SDK that was added", folder.display()));
        }
        Ok(faults)
    }

    fn parse(entry: &Path) -> Result<Option<Self>> {
        let json: serde_json::Value = match fs_err::read(entry.join(RECORD)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
            contents => serde_json::from_slice(&contents?).unwrap_or_default(),
        };
        if json["format_version"].as_u64() > Some(FORMAT_VERSION.into()) {
            let message = format!("`{}` was installed by a newer hexlift", entry.display());
            return Err(Error::bad_input(
                Code::SdkUnknown,
                message,
                "Upgrade hexlift, or set HEXLIFT_HOME to another folder.",
            ));
        }
        Ok(serde_json::from_value(json).ok())
    }

    pub fn into_sdk(self, entry: &Path) -> Option<Sdk> {
        let build_id = self.build_id?;
        match self.folder {
            // The user may have updated or deleted it since.
            Some(folder) => folder::open(&folder).ok().filter(|sdk| sdk.build_id == build_id),
            None => Some(Sdk {
                version: build_id.parse().ok()?,
                build_id,
                path: entry.join(folder::IN_WHEEL),
                reason: None,
            }),
        }
    }

    /// Whether the entry can be used as it is.
    pub fn is_usable(entry: &Path) -> Result<bool> {
        Ok(Self::read(entry)?.is_some_and(|record| record.build_id.is_none() || record.into_sdk(entry).is_some()))
    }
}

/// The entry for an SDK, relative to the home folder.
pub(super) fn sdk_entry(version: SdkVersion) -> PathBuf {
    Path::new(SDKS).join(version.to_string())
}

/// The entry for a device's libraries.
pub(super) fn device_entry(os: Os, version: SdkVersion) -> PathBuf {
    Path::new(device_subfolder(os)).join(version.to_string())
}

fn device_subfolder(os: Os) -> &'static str {
    if os == Os::Android { "android" } else { "linux" }
}

pub(super) struct Store<'a> {
    pub home: &'a Path,
    pub events: &'a Events,
}

impl Store<'_> {
    pub fn versions_for(&self, os: Os) -> Result<Vec<SdkVersion>> {
        self.versions(device_subfolder(os))
    }

    /// The entries in some of the home's folders, whole or not.
    fn entries(&self, subfolders: &[&str]) -> Result<Vec<(SdkVersion, PathBuf)>> {
        let mut entries = Vec::new();
        for subfolder in subfolders {
            let path = |version: SdkVersion| self.home.join(subfolder).join(version.to_string());
            entries.extend(
                self.versions(subfolder)?
                    .into_iter()
                    .map(|version| (version, path(version))),
            );
        }
        Ok(entries)
    }

    /// Every entry, with what is wrong with it.
    pub fn audit(&self) -> Result<Vec<(PathBuf, Vec<String>)>> {
        let entries = self.entries(&[
            SDKS,
            REFERENCES,
            LITERT,
            device_subfolder(Os::Android),
            device_subfolder(Os::Linux),
        ])?;
        entries
            .into_iter()
            .map(|(_, entry)| Record::audit(&entry).map(|faults| (entry, faults)))
            .collect()
    }

    fn versions(&self, subfolder: &str) -> Result<Vec<SdkVersion>> {
        let entries = match fs_err::read_dir(self.home.join(subfolder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut versions: Vec<SdkVersion> = entries
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .collect();
        versions.sort_unstable();
        Ok(versions)
    }

    pub fn sdks(&self) -> Result<Vec<Sdk>> {
        let entries = self.entries(&[SDKS])?.into_iter().map(|(_, entry)| entry);
        entries
            .filter_map(|entry| Record::read(&entry).map(|record| record?.into_sdk(&entry)).transpose())
            .collect()
    }

    pub fn add_folder(&self, sdk: Sdk) -> Result<Sdk> {
        let change = self.begin_change()?;
        if let Some(other) = self.sdks()?.into_iter().find(|other| other.version == sdk.version) {
            let message = format!(
                "QAIRT {} is already known, at `{}`",
                other.version,
                other.path.display()
            );
            let fix = format!(
                "Run `hexlift sdk remove {}` first, or pass the folder to --sdk.",
                other.version
            );
            return if other == sdk {
                Ok(sdk)
            } else {
                Err(Error::bad_input(Code::SdkExists, message, fix))
            };
        }
        let record = Record {
            build_id: Some(sdk.build_id.clone()),
            folder: Some(sdk.path.clone()),
            ..Record::default()
        };
        change.commit(record, &self.home.join(sdk_entry(sdk.version)))?;
        Ok(sdk)
    }

    pub fn remove_sdk(&self, text: &str) -> Result<SdkVersion> {
        let mut entries = self.entries(&[SDKS, device_subfolder(Os::Android), device_subfolder(Os::Linux)])?;
        entries.retain(|(version, _)| version.matches(text));
        let matching = Vec::from_iter(BTreeSet::from_iter(entries.iter().map(|&(version, _)| version)));
        let [version] = matching[..] else {
            let message = format!("{} installed SDKs match `{text}`", matching.len());
            return Err(Error::bad_input(
                Code::SdkUnknown,
                message,
                "Name one of the versions that `hexlift sdk list` shows.",
            ));
        };
        entries
            .iter()
            .try_for_each(|(_, entry)| self.begin_change()?.discard(entry))?;
        Ok(version)
    }

    /// Waits until no other process is changing the store.
    pub fn begin_change(&self) -> Result<Change> {
        let staging = self.home.join(STAGING);
        fs_err::create_dir_all(&staging)?;
        let lock = fs_err::File::create(self.home.join("lock"))?.into_file();
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            self.events
                .report(Event::Stage("Waiting for another hexlift to finish installing"));
        }
        lock.lock()?;
        // Whatever is here was left by a process that was killed. Its download may still be writing, so this can fail.
        for leftover in fs_err::read_dir(&staging)? {
            let _ = fs_err::remove_dir_all(leftover?.path());
        }
        let change = Change {
            scratch: tempfile::tempdir_in(&staging)?,
            _lock: lock,
        };
        fs_err::create_dir(change.new_entry())?;
        Ok(change)
    }
}

/// The right to change the store, with a scratch folder that goes away afterwards.
pub(super) struct Change {
    pub scratch: TempDir,
    _lock: File,
}

impl Change {
    /// The folder to fill.
    pub fn new_entry(&self) -> PathBuf {
        self.scratch.path().join("new")
    }

    pub fn commit(self, record: Record, entry: &Path) -> Result<()> {
        let json = serde_json::to_vec_pretty(&Record {
            format_version: FORMAT_VERSION,
            ..record
        })
        .map_err(std::io::Error::from)?;
        fs_err::write(self.new_entry().join(RECORD), json)?;
        fs_err::create_dir_all(entry.parent().expect("entries lie in folders"))?;
        self.discard(entry)?;
        Ok(fs_err::rename(self.new_entry(), entry)?)
    }

    fn discard(&self, entry: &Path) -> Result<()> {
        match fs_err::rename(entry, self.scratch.path().join("old")) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep these files. This text must go on parsing, whatever the format becomes.
    const FORMAT_1: &str = r#"{"format_version": 1, "build_id": "v2.51.0.260929181845", "folder": null,
        "files": {"lib": {"bytes": 3, "sha256": "ab"}}}"#;

    #[test]
    fn format_1_opens_while_its_files_are_whole() {
        let entry = tempfile::tempdir().unwrap();
        let entry = entry.path();
        fs_err::write(entry.join(RECORD), FORMAT_1).unwrap();
        fs_err::write(entry.join("lib"), "abc").unwrap();
        let sdk = Record::read(entry).unwrap().unwrap().into_sdk(entry).unwrap();
        assert_eq!(
            (sdk.version.to_string(), sdk.path),
            ("2.51.0".to_owned(), entry.join("onnxruntime_qnn"))
        );

        fs_err::write(entry.join("lib"), "ab").unwrap();
        assert!(Record::read(entry).unwrap().is_none());
    }
}
