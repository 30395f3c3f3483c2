//! The keys and values at the start of a GGUF file.

use std::path::{Path, PathBuf};

use gguf_rs_lib::format::MetadataValue;
use hexlift_diag::{Code, Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The keys that have not been read yet.
pub(super) struct Metadata {
    path: PathBuf,
    pub values: Map<String, Value>,
}

impl Metadata {
    pub fn new(path: &Path, read: &gguf_rs_lib::format::Metadata) -> Self {
        let mut values = Map::from_iter(read.iter().map(|(key, value)| (key.clone(), to_json(value))));
        values.sort_keys();
        Self {
            path: path.to_owned(),
            values,
        }
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.values.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| self.invalid(&format!("`{key}` has an {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?
            .ok_or_else(|| self.invalid(&format!("`{key}` is missing")))
    }

    pub fn invalid(&self, why: &str) -> Error {
        Error::bad_input(
            Code::ModelInvalid,
            format!("in `{}`, {why}", self.path.display()),
            "Download the file again, or convert the model again with llama.cpp.",
        )
    }

    pub fn unsupported(&self, what: &str, fix: impl Into<String>) -> Error {
        let message = format!("`{}` has {what}, which hexlift does not implement", self.path.display());
        Error::refused(Code::LlmUnsupported, message, fix)
    }
}

fn to_json(value: &MetadataValue) -> Value {
    // By way of its digits, 1e-5 stays that. NaN and infinity stay text, and are refused where a number belongs.
    let number = |digits: String| serde_json::from_str(&digits).unwrap_or(Value::String(digits));
    match value {
        MetadataValue::U8(x) => (*x).into(),
        MetadataValue::I8(x) => (*x).into(),
        MetadataValue::U16(x) => (*x).into(),
        MetadataValue::I16(x) => (*x).into(),
        MetadataValue::U32(x) => (*x).into(),
        MetadataValue::I32(x) => (*x).into(),
        MetadataValue::U64(x) => (*x).into(),
        MetadataValue::I64(x) => (*x).into(),
        MetadataValue::F32(x) => number(format!("{x:?}")),
        MetadataValue::F64(x) => number(format!("{x:?}")),
        MetadataValue::Bool(x) => (*x).into(),
        MetadataValue::String(text) => text.as_str().into(),
        MetadataValue::Array(items) => items.iter().map(to_json).collect(),
    }
}
