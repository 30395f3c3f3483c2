//! `BUNDLE.partial`, where a build keeps its finished parts until its verdict, and where the bundle goes after that.

use std::{
    io,
    path::{Path, PathBuf},
};

use hexlift_artifact::{BundleManifest, FileDigest, PendingFile, SourceRecord};
use hexlift_compiler::Precision;
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_llm::{EMBEDDING_TABLE, HiddenStates};
use hexlift_tensor::{Encoding, map_file};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use super::GraphTime;
use crate::genie::{LOCK, failed_path_for, root_for};

const STATE: &str = "state";

/// A part that is finished.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FinishedPart {
    pub file: String,
    pub digest: FileDigest,
    /// The digest of the part's unshared build, if that is kept for Genie on the emulator.
    pub unshared: Option<FileDigest>,
    /// The precision of its coarsest layer.
    pub precision: Option<Precision>,
    /// The signal-to-noise ratio of its worst output on the emulator, if it was run alone.
    pub snr_db: Option<f64>,
    /// The most that one of its graphs spills.
    pub spill_fill_bytes: u64,
    /// The simulated time of each graph, if the compiler gave those.
    pub times: Vec<GraphTime>,
    pub findings: Vec<Finding>,
}

/// The embedding table, once it is written.
#[derive(Serialize, Deserialize)]
pub(super) struct FinishedTable {
    pub digest: FileDigest,
    pub encoding: Encoding,
}

/// How far a build has come.
#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub table: Option<FinishedTable>,
    pub parts: Vec<FinishedPart>,
    pub states: HiddenStates,
}

pub(super) struct Workspace {
    root: PathBuf,
    output: PathBuf,
    /// The system releases the lock however the process ends.
    _lock: fs_err::File,
}

impl FinishedPart {
    pub fn record(&self) -> SourceRecord {
        SourceRecord {
            file: self.file.clone(),
            digest: self.digest.clone(),
        }
    }
}

impl Workspace {
    pub fn open(output: &Path) -> Result<Self> {
        let output = fs_err::canonicalize(output)
            .or_else(|_| std::path::absolute(output))?
            .components()
            .collect::<PathBuf>();
        check_replaceable(&output)?;
        check_replaceable(&failed_path_for(&output))?;
        let root = root_for(&output);
        if root.exists() && !root.join(LOCK).exists() && !names_in(&root).is_ok_and(|names| names.is_empty()) {
            return Err(in_the_way(&root, "is not an unfinished build"));
        }
        fs_err::create_dir_all(&root)?;
        let lock = fs_err::File::create(root.join(LOCK))?;
        match lock.file().try_lock() {
            Ok(()) => Ok(Self {
                root,
                output,
                _lock: lock,
            }),
            Err(std::fs::TryLockError::WouldBlock) => Err(in_the_way(&root, "is in use by another build")),
            Err(std::fs::TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder that becomes the bundle.
    pub fn bundle(&self) -> PathBuf {
        self.root.join("bundle")
    }

    /// The folder of the same parts without shared weights, which the emulator can load.
    pub fn unshared(&self) -> PathBuf {
        self.root.join("unshared")
    }

    /// What an earlier run with this key finished, if its files are intact. All else is removed.
    pub fn resume(&self, key: &FileDigest) -> Result<Option<State>> {
        let is_intact = |part: &FinishedPart| {
            let has =
                |folder: PathBuf, digest| FileDigest::of_file(&folder.join(&part.file)).ok().as_ref() == Some(digest);
            has(self.bundle(), &part.digest)
                && part
                    .unshared
                    .as_ref()
                    .is_none_or(|unshared| has(self.unshared(), unshared))
        };
        let saved = map_file(&self.root.join(STATE)).ok();
        let state =
            saved.and_then(|saved| postcard::from_bytes::<State>(saved.strip_prefix(key.sha256.as_bytes())?).ok());
        let table = self.bundle().join(EMBEDDING_TABLE);
        let is_table_intact =
            |finished: &FinishedTable| FileDigest::of_file(&table).is_ok_and(|now| now == finished.digest);
        let state = state.filter(|state| state.table.iter().all(is_table_intact) && state.parts.iter().all(is_intact));
        for folder in [self.bundle(), self.unshared()] {
            fs_err::create_dir_all(&folder)?;
            let is_kept = |name: &String| {
                state
                    .iter()
                    .flat_map(|state| &state.parts)
                    .any(|part| part.file == *name)
            };
            for name in names_in(&folder)? {
                if !is_kept(&name) && (state.is_none() || folder.join(&name) != table) {
                    fs_err::remove_file(folder.join(name))?;
                }
            }
        }
        Ok(state)
    }

    pub fn save(&self, key: &FileDigest, state: &State) -> Result<()> {
        let bytes = postcard::to_extend(state, key.sha256.as_bytes().to_vec()).map_err(io::Error::other)?;
        Ok(PendingFile::with_contents(&self.root.join(STATE), &bytes)?.commit()?)
    }

    /// Puts the bundle in its place, and removes what an earlier build that failed left.
    pub fn publish(self) -> Result<()> {
        self.move_bundle_to(&self.output)?;
        let failed = failed_path_for(&self.output);
        if failed.exists() && check_replaceable(&failed).is_ok() {
            self.discard(&failed)?;
        }
        Ok(fs_err::remove_dir_all(&self.root)?)
    }

    /// Puts the bundle beside its place, which stays as it was, and returns that folder.
    pub fn keep_as_failed(self) -> Result<PathBuf> {
        let failed = failed_path_for(&self.output);
        self.move_bundle_to(&failed)?;
        fs_err::remove_dir_all(&self.root)?;
        Ok(failed)
    }

    fn move_bundle_to(&self, destination: &Path) -> Result<()> {
        check_replaceable(destination)?;
        if destination.exists() {
            // An exchange leaves no moment without a bundle. Some network file systems lack it.
            if renameat_with(CWD, self.bundle(), CWD, destination, RenameFlags::EXCHANGE).is_ok() {
                return Ok(());
            }
            self.discard(destination)?;
        }
        Ok(fs_err::rename(self.bundle(), destination)?)
    }

    /// Moves a folder into the workspace, so that it is gone at once and never half deleted.
    fn discard(&self, folder: &Path) -> io::Result<()> {
        fs_err::rename(folder, tempfile::tempdir_in(&self.root)?.keep().join("discarded"))
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // There is nothing to resume. Whatever stays is cleared by the next run.
        if !self.root.join(STATE).exists() {
            let _ = fs_err::remove_dir_all(&self.root);
        }
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs_err::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

fn in_the_way(path: &Path, why: &str) -> Error {
    Error::bad_input(
        Code::Usage,
        format!("`{}` {why}", path.display()),
        "Choose another folder with -o, or move that one away.",
    )
}

/// Only a bundle in which nothing is the user's work may be replaced.
fn check_replaceable(output: &Path) -> Result<()> {
    if !output.exists() {
        return Ok(());
    }
    if std::env::current_dir().is_ok_and(|current| current == output) {
        return Err(in_the_way(output, "is the current folder, which cannot be replaced"));
    }
    let names = names_in(output).map_err(|_| in_the_way(output, "exists, and is not a folder that can be read"))?;
    let manifest = BundleManifest::read_in(output)?;
    let (parts, files) = manifest
        .map(|manifest| (manifest.parts, manifest.files))
        .unwrap_or_default();
    for name in names {
        let is_unchanged = |record: &SourceRecord| {
            record.file == name && FileDigest::of_file(&output.join(&name)).is_ok_and(|now| now == record.digest)
        };
        let is_ours = name == BundleManifest::FILE_NAME
            || parts.iter().any(|part| part.file == name)
            || files.iter().any(is_unchanged);
        if !is_ours {
            return Err(in_the_way(
                output,
                &format!("would be replaced, and its `{name}` is not as hexlift wrote it"),
            ));
        }
    }
    Ok(())
}
