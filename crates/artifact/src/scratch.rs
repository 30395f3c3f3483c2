//! A temporary file that can be opened by a path for as long as it lives.

pub(crate) use self::system::{ScratchFile, create, path_of};

/// The file has no name, so not even a killed process leaves it behind.
#[cfg(target_os = "linux")]
mod system {
    use std::{fs::File, io, os::fd::AsRawFd, path::PathBuf};

    pub type ScratchFile = File;

    pub fn create() -> io::Result<ScratchFile> {
        tempfile::tempfile()
    }

    pub fn path_of(file: &ScratchFile) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::{io, path::PathBuf};

    pub type ScratchFile = tempfile::NamedTempFile;

    pub fn create() -> io::Result<ScratchFile> {
        ScratchFile::new()
    }

    pub fn path_of(file: &ScratchFile) -> PathBuf {
        file.path().to_owned()
    }
}
