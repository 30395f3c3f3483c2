//! A folder or an archive, as a set of files that may refer to each other.

use std::path::{Component, Path, PathBuf};

use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::{Unreachable, find_beside};

use crate::{Blob, archive::Archive, signature::HEAD_BYTES};

pub(crate) enum Tree {
    Folder(PathBuf),
    Archive(Archive),
}

/// One file of a tree.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub tree: &'a Tree,
    pub name: &'a Path,
}

impl Entry<'_> {
    pub fn path(self) -> PathBuf {
        match self.tree {
            Tree::Folder(folder) => folder.join(self.name),
            Tree::Archive(archive) => archive.path(self.name),
        }
    }

    pub fn open(self) -> Result<Blob> {
        match self.tree {
            Tree::Folder(_) => Ok(Blob::open(&self.path())?),
            Tree::Archive(archive) => archive.member(&self.name.to_string_lossy()),
        }
    }

    pub fn head(self) -> Result<Vec<u8>> {
        match self.tree {
            Tree::Folder(_) => self.open().map(|blob| blob[..blob.len().min(HEAD_BYTES)].to_vec()),
            Tree::Archive(archive) => archive.head(&self.name.to_string_lossy()),
        }
    }

    /// Opens a file that this one names, if that is in the same folder or below it.
    pub fn open_beside(self, location: &str) -> Result<Blob> {
        let parts = Path::new(location)
            .components()
            .filter(|part| *part != Component::CurDir);
        let name: PathBuf = self
            .name
            .parent()
            .into_iter()
            .flat_map(Path::components)
            .chain(parts.clone())
            .collect();
        let found = match self.tree {
            Tree::Folder(_) => find_beside(&self.path(), location).map(drop),
            _ if !parts.clone().all(|part| matches!(part, Component::Normal(_))) => Err(Unreachable::Outside),
            Tree::Archive(archive) if archive.has(&name.to_string_lossy()) => Ok(()),
            Tree::Archive(_) => Err(Unreachable::Missing),
        };
        let (code, why, fix) = match found {
            Ok(()) => {
                return Entry {
                    tree: self.tree,
                    name: &name,
                }
                .open();
            }
            Err(Unreachable::Missing) => (Code::ArtifactIncomplete, "not beside it", "Copy that file there too."),
            Err(Unreachable::Outside) => (
                Code::PathOutsideFolder,
                "outside its folder",
                "Put that file beside it, and name it without a folder.",
            ),
        };
        Err(Error::bad_input(
            code,
            format!("`{}` needs `{location}`, which is {why}", self.path().display()),
            fix,
        ))
    }
}
