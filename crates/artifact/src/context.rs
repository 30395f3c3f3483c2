//! A context binary, as far as it can be known without Qualcomm's reader.

use hexlift_diag::Result;
use hexlift_target::BuildId;

use crate::{Blob, archive::Archive, dlc, signature::Signature};

/// A QNN context binary, in a file of its own or inside another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Context {
    /// The binary.
    pub blob: Blob,
    /// QNN's number for the chip, if the file around the binary states one. Old binaries do not hold it themselves.
    pub stated_soc: Option<u32>,
    /// Whether it computes in fp16, if the file around it says.
    pub stated_fp16: Option<bool>,
}

impl Context {
    pub(crate) fn new(blob: Blob) -> Self {
        Self {
            blob,
            stated_soc: None,
            stated_fp16: None,
        }
    }

    /// The contexts of a payload that is a context binary or a DLC, and `None` for any other.
    pub(crate) fn all_in(payload: Blob) -> Result<Option<Vec<Self>>> {
        match Signature::of(&payload) {
            Some(Signature::Context) => Ok(Some(vec![Self::new(payload)])),
            Some(Signature::Zip) => dlc::contexts(&Archive::open(payload)?).map(Some),
            _ => Ok(None),
        }
    }

    /// The build of the SDK that made it. Every version of the format has this as text, near the start.
    pub fn build_id(&self) -> Option<BuildId> {
        const METADATA_BYTES: usize = 16 << 20;
        BuildId::find(&self.blob[..self.blob.len().min(METADATA_BYTES)])
    }

    /// Whether its header has one of the versions that QAIRT 2.22 to 2.51 write.
    pub fn has_known_format(&self) -> bool {
        matches!(*self.blob, [0, 0, 0, 2, 0, 0, 0, 2 | 3, ..])
    }

    /// Whether more than its first bytes, which weights can have too, shows it to be a context binary.
    pub(crate) fn is_plausible(&self) -> bool {
        self.has_known_format() || self.build_id().is_some()
    }

    /// The size that the header implies, in the one version that is known to.
    pub fn stated_size(&self) -> Option<u64> {
        let number = |offset: usize| Some(u64::from_le_bytes(*self.blob.get(offset..)?.first_chunk()?));
        if !self.blob.starts_with(&[0, 0, 0, 2, 0, 0, 0, 3]) {
            return None;
        }
        number(24)?.checked_add(number(32)?)
    }
}
