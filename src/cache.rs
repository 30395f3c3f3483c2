//! A store of results by key, bounded in size.
//!
//! An entry is one file that is renamed into place whole, and holds its own checksum. So runs side by side need no
//! lock: at worst one removes an entry that another would have used.

use std::{
    fs::Metadata,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use blake3::{Hash, Hasher, OUT_LEN};
use bytes::{Buf, Bytes};
use hexlift_artifact::PendingFile;
use hexlift_diag::Result;
use hexlift_tensor::map_file;
use serde::Serialize;

/// What the cache holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheUsage {
    /// Its folder.
    pub path: PathBuf,
    /// The number of results.
    pub entries: usize,
    /// Their size.
    pub bytes: u64,
}

pub(crate) struct Cache(PathBuf);

pub(crate) fn hash(bytes: &[u8]) -> Hash {
    Hasher::new().update_rayon(bytes).finalize()
}

/// Another run may have removed the file first.
fn unless_gone<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(T::default())
        } else {
            Err(error)
        }
    })
}

impl Cache {
    pub fn in_home(home: &Path) -> Self {
        Self(home.join("cache"))
    }

    pub fn usage(&self) -> Result<CacheUsage> {
        let files = self.files()?;
        let bytes = files.iter().map(|(_, metadata)| metadata.len()).sum();
        Ok(CacheUsage {
            path: self.0.clone(),
            entries: files.len(),
            bytes,
        })
    }

    /// Returns what it held.
    pub fn clear(&self) -> Result<CacheUsage> {
        let usage = self.usage()?;
        self.shrink_to(0)?;
        Ok(usage)
    }

    fn path_of(&self, key: Hash) -> PathBuf {
        self.0.join(key.to_hex().as_str())
    }

    /// The parts of an entry, if it is there and whole.
    pub fn get(&self, key: Hash) -> Option<Vec<Bytes>> {
        let path = self.path_of(key);
        let mut parts = Vec::new();
        let mut rest = map_file(&path).ok()?;
        for _ in 0..rest.try_get_u64_le().ok()? {
            let length = usize::try_from(rest.try_get_u64_le().ok()?).ok()?;
            let checksum = (rest.len().checked_sub(OUT_LEN)? >= length).then(|| rest.split_to(OUT_LEN))?;
            parts.push(Some(rest.split_to(length)).filter(|part| hash(part) == checksum[..])?);
        }
        // The entries that were used longest ago go first. A cache that cannot be written still serves.
        let _ = std::fs::File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        rest.is_empty().then_some(parts)
    }

    pub fn put(&self, key: Hash, parts: &[Bytes], most_bytes: u64) -> io::Result<()> {
        if parts.iter().map(|part| part.len() as u64).sum::<u64>() < most_bytes {
            fs_err::create_dir_all(&self.0)?;
            let mut file = PendingFile::with_contents(&self.path_of(key), &(parts.len() as u64).to_le_bytes())?;
            for part in parts {
                let header = [&(part.len() as u64).to_le_bytes()[..], hash(part).as_bytes()].concat();
                file.write_all(&header).and_then(|()| file.write_all(part))?;
            }
            file.commit()?;
        }
        self.shrink_to(most_bytes)
    }

    fn shrink_to(&self, most_bytes: u64) -> io::Result<()> {
        let mut files = self.files()?;
        let mut kept = 0;
        files.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
        for (path, metadata) in files {
            kept += metadata.len().max(1);
            if kept > most_bytes {
                unless_gone(fs_err::remove_file(path))?;
            }
        }
        Ok(())
    }

    /// The entries, and what a killed run left of one. Nothing else in the folder is touched.
    fn files(&self) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let entries: Vec<_> = unless_gone(fs_err::read_dir(&self.0).and_then(Iterator::collect))?;
        let is_own = |name: &str| Hash::from_hex(name).is_ok() || name.starts_with(PendingFile::PREFIX);
        let own = entries
            .into_iter()
            .filter(|entry| entry.file_name().to_str().is_some_and(is_own));
        Ok(own
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn any_damage_makes_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(folder.path().to_owned());
        let key = hash(b"key");
        let parts = [Bytes::from("abc"), Bytes::new()];
        cache.put(key, &parts, 1000).unwrap();
        assert_eq!(cache.get(key).unwrap(), parts);
        let whole = fs_err::read(cache.path_of(key)).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 2;
            for damaged in [&flipped[..], &whole[..at]] {
                fs_err::write(cache.path_of(key), damaged).unwrap();
                assert_eq!(cache.get(key), None, "{at}");
            }
        }
    }

    #[test]
    fn the_entry_that_was_used_longest_ago_goes_first() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(folder.path().to_owned());
        let keys = [b"a", b"b", b"c", b"d"].map(|name| hash(name));
        let put = |index: usize, length| cache.put(keys[index], &[vec![0; length].into()], 2500).unwrap();
        for (index, &key) in keys[..2].iter().enumerate() {
            put(index, 1000);
            let then = SystemTime::UNIX_EPOCH + Duration::from_secs(index as u64);
            std::fs::File::open(cache.path_of(key))
                .unwrap()
                .set_modified(then)
                .unwrap();
        }
        cache.get(keys[0]).unwrap();
        put(2, 1000);
        put(3, 3000);
        assert_eq!(keys.map(|key| cache.get(key).is_some()), [true, false, true, false]);
    }
}
