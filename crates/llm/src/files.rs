//! Reads the text files of a model's folder.

use std::path::Path;

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::map_file;
use serde_json::{Map, Value};

pub(crate) const DOWNLOAD_AGAIN: &str = "Download that file of the model again.";
/// The largest tokenizers take a tenth of this.
const MAX_BYTES: usize = 512 << 20;

pub(crate) fn unreadable(path: &Path, why: &str, fix: impl Into<String>) -> Error {
    Error::bad_input(Code::ModelUnreadable, format!("`{}` {why}", path.display()), fix)
}

/// Recognizes what a failed download leaves, such as a Git LFS pointer. Returns its description and the fix.
pub(crate) fn download_placeholder(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    let is_text = bytes.iter().take(16).all(|&byte| byte >= b'\t');
    let is_safetensors = bytes.get(8) == Some(&b'{');
    if is_text && !is_safetensors {
        hexlift_onnx::other_format(bytes)
    } else {
        None
    }
}

/// Reads a UTF-8 file, dropping a byte order mark and turning CRLF into LF.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = map_file(path)?;
    let bad = |why: &str, fix| Error::bad_input(Code::FileAccess, format!("`{}` is {why}", path.display()), fix);
    if bytes.len() > MAX_BYTES {
        return Err(bad("over the limit of 512 MiB for a text", "Pass a shorter one."));
    }
    let text = str::from_utf8(&bytes).map_err(|_| bad("not text in UTF-8", "Save it as UTF-8."))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub(crate) fn read_json(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path)?;
    serde_json::from_str(&text).map_err(|error| not_json(path, &text, &error.to_string()))
}

/// Returns an empty object if there is no such file.
pub(crate) fn read_optional_json(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}

pub(crate) fn not_json(path: &Path, text: &str, error: &str) -> Error {
    match download_placeholder(text.as_bytes()) {
        Some((what, fix)) => unreadable(path, &format!("is {what}"), fix),
        None => unreadable(path, &format!("is damaged: {error}"), DOWNLOAD_AGAIN),
    }
}
