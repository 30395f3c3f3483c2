//! The manifest of a Genie bundle that hexlift built.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use hexlift_diag::Result;
use hexlift_tensor::map_file;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{PendingFile, SdkRecord, SourceRecord, TargetRecord, manifest::parse_versioned};

/// Describes a bundle. It holds no time and no path, so the same build gives the same manifest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BundleManifest {
    /// The version of this format.
    pub format_version: u32,
    /// The version of hexlift that wrote it.
    pub hexlift_version: String,
    /// The SDK that compiled the parts.
    pub sdk: SdkRecord,
    /// What they were compiled for.
    pub target: TargetRecord,
    /// What they were made from.
    pub model: ModelRecord,
    /// The context binaries, in order.
    pub parts: Vec<SourceRecord>,
    /// The other files, as they were written.
    pub files: Vec<SourceRecord>,
    /// Whether it passed verification, unless that was turned off.
    pub verified: Option<bool>,
}

/// The model in a bundle, with the settings that Genie has to be given for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelRecord {
    /// Its `model_type`.
    pub family: String,
    /// The files of its weights.
    pub sources: Vec<SourceRecord>,
    /// The size of its calibration set; 0 for an export that came with encodings.
    pub calibration_tokens: usize,
    /// Genie's `bos-token`.
    pub start_token: Option<u32>,
    /// Genie's `positional-encoding`: one RoPE or, from format 2 on, a list of them.
    pub positions: Value,
    /// Genie's `embedding`, if it looks that up in a table among the files. Format 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding: Option<Value>,
}

impl BundleManifest {
    /// The format that this version of hexlift writes. It reads that one and every earlier one.
    pub const FORMAT_VERSION: u32 = 2;
    /// Its name in the bundle's folder.
    pub const FILE_NAME: &str = "hexlift_manifest.json";

    /// A manifest in the current format.
    pub fn new(
        sdk: SdkRecord,
        target: TargetRecord,
        model: ModelRecord,
        parts: Vec<SourceRecord>,
        files: Vec<SourceRecord>,
    ) -> Self {
        let hexlift_version = env!("CARGO_PKG_VERSION").to_owned();
        Self {
            format_version: Self::FORMAT_VERSION,
            hexlift_version,
            sdk,
            target,
            model,
            parts,
            files,
            verified: None,
        }
    }

    /// Writes it into a bundle's folder.
    pub fn write_in(&self, folder: &Path) -> io::Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        PendingFile::with_contents(&folder.join(Self::FILE_NAME), text.as_bytes())?.commit()
    }

    /// Reads the manifest in a bundle's folder, if there is one.
    pub fn read_in(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE_NAME);
        match map_file(&path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            contents => Self::parse(&contents?, &path).map(Some),
        }
    }

    pub(crate) fn parse(contents: &[u8], path: &Path) -> Result<Self> {
        parse_versioned(contents, path, Self::FORMAT_VERSION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep these files. This text must go on parsing, whatever the format becomes.
    const FORMAT_1: &str = r#"{
        "format_version": 1, "hexlift_version": "0.1.0",
        "sdk": {"version": "2.51.0", "build_id": "v2.51.0.260929181845"},
        "target": {"soc": "SM8650", "htp_arch": 75, "precision": "w4a16"},
        "model": {
            "family": "llama", "sources": [{"file": "model.safetensors", "bytes": 9, "sha256": "ab"}],
            "calibration_tokens": 4096, "start_token": 1,
            "positions": {"type": "rope", "rope-dim": 32, "rope-theta": 100000.0}
        },
        "parts": [{"file": "part_1_of_1.bin", "bytes": 7, "sha256": "cd"}],
        "files": [{"file": "tokenizer.json", "bytes": 5, "sha256": "ef"}],
        "verified": true
    }"#;

    #[test]
    fn format_1_opens_whole() {
        let manifest = BundleManifest::parse(FORMAT_1.as_bytes(), Path::new("m")).unwrap();
        assert_eq!(
            serde_json::to_value(manifest).unwrap(),
            serde_json::from_str::<Value>(FORMAT_1).unwrap()
        );
    }
}
