//! Writing a file whole or not at all.

use std::{
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use tempfile::NamedTempFile;

/// A file that replaces its destination on [`commit`](Self::commit), and leaves nothing behind if it is dropped.
pub struct PendingFile {
    file: NamedTempFile,
    destination: PathBuf,
}

impl PendingFile {
    /// How the name of a file begins until it is committed.
    pub const PREFIX: &str = ".hexlift-";

    /// Begins a file beside its destination.
    pub fn create(destination: &Path) -> io::Result<Self> {
        let create = || {
            // Renaming over a device such as /dev/null would replace it.
            if destination.metadata().is_ok_and(|existing| !existing.is_file()) {
                return Err(io::Error::other("it exists and is not a regular file"));
            }
            let absolute = std::path::absolute(destination)?;
            let folder = absolute.parent().unwrap_or(&absolute);
            let mut builder = tempfile::Builder::new();
            // The user's umask narrows the mode, as for any new file.
            #[cfg(unix)]
            builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
            let file = builder.prefix(Self::PREFIX).tempfile_in(folder);
            file.map_err(|error| error.kind().into())
        };
        let file = create().map_err(|error| naming(destination, &error))?;
        Ok(Self {
            file,
            destination: destination.to_owned(),
        })
    }

    /// Begins a file that holds `contents`.
    pub fn with_contents(destination: &Path, contents: &[u8]) -> io::Result<Self> {
        let mut file = Self::create(destination)?;
        file.write_all(contents)?;
        Ok(file)
    }

    /// Where it can be read until it is committed or dropped.
    pub fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    /// Where it is to go.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Puts the file in its place.
    pub fn commit(self) -> io::Result<()> {
        self.file
            .persist(&self.destination)
            .map(drop)
            .map_err(|failed| naming(&self.destination, &failed.error))
    }
}

fn naming(destination: &Path, error: &io::Error) -> io::Error {
    io::Error::new(
        error.kind(),
        format!("cannot write `{}`: {error}", destination.display()),
    )
}

impl Write for PendingFile {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.file
            .as_file_mut()
            .write(buffer)
            .map_err(|error| naming(&self.destination, &error))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for PendingFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_commit_changes_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let contents = || {
            (
                fs_err::read_dir(folder.path()).unwrap().count(),
                fs_err::read_to_string(&path).unwrap(),
            )
        };
        fs_err::write(&path, "old").unwrap();
        drop(PendingFile::with_contents(&path, b"new").unwrap());
        assert_eq!(contents(), (1, "old".to_owned()));
        PendingFile::with_contents(&path, b"new").unwrap().commit().unwrap();
        assert_eq!(contents(), (1, "new".to_owned()));
        assert!(PendingFile::create(folder.path()).is_err());
    }
}
