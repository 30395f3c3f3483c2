//! Identifying a file by its contents.

use std::{
    io::{self, BufReader, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A file's size and hash.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDigest {
    /// The size.
    pub bytes: u64,
    /// The SHA-256, in hexadecimal.
    pub sha256: String,
}

impl FileDigest {
    /// The digest of bytes in memory.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::new(io::sink());
        hasher.write_all(bytes).expect("a sink takes anything");
        hasher.finish()
    }

    /// Reads a file through a small buffer, so that a large one costs no memory.
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut hasher = Hasher::new(io::sink());
        io::copy(
            &mut BufReader::with_capacity(1 << 18, fs_err::File::open(path)?),
            &mut hasher,
        )?;
        Ok(hasher.finish())
    }
}

/// A writer that hashes what passes through it.
pub struct Hasher<W> {
    inner: W,
    state: Sha256,
    bytes: u64,
}

impl<W: Write> Hasher<W> {
    /// Wraps a writer.
    pub fn new(inner: W) -> Self {
        Self {
            inner,
            state: Sha256::new(),
            bytes: 0,
        }
    }

    /// The digest of everything written.
    pub fn finish(self) -> FileDigest {
        FileDigest {
            bytes: self.bytes,
            sha256: self.state.finalize().iter().map(|byte| format!("{byte:02x}")).collect(),
        }
    }
}

impl<W: Write> Write for Hasher<W> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(buffer)?;
        self.state.update(&buffer[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_sha256() {
        let mut hasher = Hasher::new(io::sink());
        hasher.write_all(b"abc").unwrap();
        let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad".to_owned();
        assert_eq!(hasher.finish(), FileDigest { bytes: 3, sha256 });
    }
}
