//! Reads and writes an encodings file.

use std::{collections::HashMap, path::Path};

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::encodings::{EncodingRecord, Entry, NamedEncodings};
use hexlift_tensor::{ImageForms, map_file};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Adjustments, Fingerprint, aimet, migrate};
use crate::{
    precision::Precision,
    rewrite::{ForcedChoices, RecordedChoices},
};

/// A large language model with a scale for each block takes about half of this.
const MAX_FILE_BYTES: usize = 2 << 30;

/// The encodings of a model's tensors.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Encodings {
    /// The precision that was asked for, on which some passes depend.
    pub(crate) precision: Option<Precision>,
    /// The choices that were forced or forbidden.
    #[serde(default)]
    pub(crate) choices: ForcedChoices,
    /// The inputs that the graph converts.
    #[serde(default)]
    pub(crate) images: ImageForms,
    /// Whether cross-layer equalization ran before the ranges were measured.
    pub(crate) equalized: bool,
    /// The norms that were smoothed after that.
    #[serde(default)]
    pub(crate) smoothed: Vec<Smoothing>,
    /// Whether the inputs and outputs are quantized too.
    pub(crate) quantized_io: bool,
    /// Imported encodings, which the front end applies before any pass.
    pub(crate) given: Vec<Entry>,
    /// Calibrated encodings of tensors that the model names.
    pub(crate) tensors: Vec<Saved>,
    /// What fits only the graph as it was optimized.
    pub(crate) lock: Lock,
    /// What messages call the file.
    #[serde(skip)]
    pub(crate) file: String,
}

/// The factors by which a norm's channels are divided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Smoothing {
    /// The model's node.
    pub node: String,
    /// Which of that node's norms it is, since a node in a loop has several.
    pub position: usize,
    pub factors: Vec<f32>,
}

/// The part of a file that depends on the optimizer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Lock {
    /// Identifies the model's weights and input shapes. For another model the entries' fingerprints mean nothing.
    pub model: Option<Fingerprint>,
    pub choices: RecordedChoices,
    /// Activations that the passes introduced or rescaled.
    pub tensors: Vec<Saved>,
    /// The weights of layers, each under the name of the layer's result.
    pub weights: Vec<Saved>,
}

/// The encoding that a build chose for a group of activations, or for a layer's weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Saved {
    /// The model's name for the tensor, or else `NODE#N`, which serves people and identifies nothing.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<Fingerprint>,
    /// `None` is fp16.
    pub encoding: Option<EncodingRecord>,
    /// Whether the encoding is only for chips without fp16.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prefers_fp16: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adjustments: Option<Adjustments>,
}

impl Encodings {
    /// The format that this version of hexlift writes. It reads that one and every earlier one.
    pub const FORMAT_VERSION: u32 = 3;
    const VERSION_KEY: &str = "hexlift_encodings_version";

    /// Reads a file of AIMET's or of hexlift's.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&map_file(path)?, &path.display().to_string())
    }

    /// Reads the contents of a file. Errors call it `name`.
    pub fn parse(contents: &[u8], name: &str) -> Result<Self> {
        let fix = "Pass the .encodings file as AIMET or hexlift wrote it, or correct the entry.";
        let unreadable = |why: String| Error::bad_input(Code::EncodingsUnreadable, format!("`{name}` {why}"), fix);
        let damaged = |error: serde_json::Error| unreadable(format!("is damaged: {error}"));
        if contents.len() > MAX_FILE_BYTES {
            return Err(unreadable("is over the limit of 2 GiB".to_owned()));
        }
        let text = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(contents);
        let mut json: Value =
            serde_json::from_slice(text).map_err(|error| unreadable(format!("is not JSON in UTF-8: {error}")))?;
        let version = json
            .as_object_mut()
            .and_then(|fields| fields.remove(Self::VERSION_KEY)?.as_u64());
        let mut encodings = match version {
            None => {
                let given = aimet::read(&json).map_err(unreadable)?;
                if given.is_empty() {
                    return Err(unreadable("holds no encodings".to_owned()));
                }
                Self {
                    given,
                    ..Self::default()
                }
            }
            Some(newer) if newer > Self::FORMAT_VERSION.into() => {
                let message = format!("`{name}` has format {newer}, from a newer hexlift");
                return Err(Error::bad_input(Code::EncodingsUnreadable, message, "Upgrade hexlift."));
            }
            Some(..=2) => migrate::from_version_1(json).map_err(damaged)?,
            Some(_) => serde_json::from_value(json).map_err(damaged)?,
        };
        name.clone_into(&mut encodings.file);
        encodings.check().map_err(unreadable)?;
        Ok(encodings)
    }

    fn check(&self) -> std::result::Result<(), String> {
        for Smoothing { node, factors, .. } in &self.smoothed {
            if !factors.iter().all(|&factor| factor.is_normal() && factor > 0.0) {
                return Err(format!("smooths `{node}` by a factor that is no positive number"));
            }
        }
        check_entries(self.given.iter().map(|entry| (&entry.name, &entry.encoding)))?;
        check_entries(self.activations().map(|entry| (&entry.name, &entry.encoding)))?;
        check_entries(self.lock.weights.iter().map(|entry| (&entry.name, &entry.encoding)))
    }

    /// The calibrated activations, in both parts of the file.
    pub(crate) fn activations(&self) -> impl Iterator<Item = &Saved> {
        self.tensors.iter().chain(&self.lock.tensors)
    }

    /// Whether hexlift saved the file, with what a build chose.
    pub fn repeats_a_build(&self) -> bool {
        self.activations().chain(&self.lock.weights).next().is_some()
    }

    /// The entries that a front end is to apply.
    pub fn imported(&self) -> NamedEncodings {
        NamedEncodings {
            file: self.file.clone(),
            entries: self.given.clone(),
        }
    }

    /// The forms of the image inputs in the build that it repeats, if it repeats one.
    pub fn saved_images(&self) -> Option<&ImageForms> {
        self.repeats_a_build().then_some(&self.images)
    }

    /// Records the forms of the image inputs, for the file that this build will save.
    #[must_use]
    pub fn with_images(self, images: &ImageForms) -> Self {
        Self {
            images: images.clone(),
            ..self
        }
    }

    /// The bits that one of the model's tensors is given.
    pub fn bits_of(&self, name: &str) -> Option<u8> {
        Some(
            self.given
                .iter()
                .find(|entry| entry.name == name)?
                .encoding
                .as_ref()?
                .bits,
        )
    }

    /// The imported encodings of some of the model's tensors.
    #[must_use]
    pub fn restricted_to(&self, keeps: impl Fn(&str) -> bool) -> Self {
        let given = self.given.iter().filter(|entry| keeps(&entry.name)).cloned().collect();
        Self {
            given,
            file: self.file.clone(),
            ..Self::default()
        }
    }

    /// The text of a file in hexlift's format, with a line for each tensor.
    pub fn to_json(&self) -> String {
        let lock = [
            ("model", json!(self.lock.model).to_string()),
            ("choices", json!(self.lock.choices).to_string()),
            ("tensors", list(&self.lock.tensors, 2)),
            ("weights", list(&self.lock.weights, 2)),
        ];
        let mut fields = vec![
            (Self::VERSION_KEY, Self::FORMAT_VERSION.to_string()),
            ("precision", json!(self.precision).to_string()),
            ("choices", json!(self.choices).to_string()),
            ("images", json!(self.images).to_string()),
            ("equalized", self.equalized.to_string()),
            ("quantized_io", self.quantized_io.to_string()),
            ("given", list(&self.given, 1)),
            ("tensors", list(&self.tensors, 1)),
            ("lock", object(&lock, 1)),
        ];
        if !self.smoothed.is_empty() {
            fields.push(("smoothed", list(&self.smoothed, 1)));
        }
        object(&fields, 0) + "\n"
    }
}

fn check_entries<'a>(
    entries: impl Iterator<Item = (&'a String, &'a Option<EncodingRecord>)>,
) -> std::result::Result<(), String> {
    let mut seen = HashMap::new();
    for (name, encoding) in entries {
        if let Some(record) = encoding {
            record.check().map_err(|why| format!("says that `{name}` {why}"))?;
        }
        if seen.insert(name, encoding).is_some_and(|earlier| earlier != encoding) {
            return Err(format!("gives `{name}` two different encodings"));
        }
    }
    Ok(())
}

fn list(entries: &[impl Serialize], depth: usize) -> String {
    let lines = entries
        .iter()
        .map(|entry| serde_json::to_string(entry).expect("it has only plain fields"));
    format!("[{}]", indented(lines, depth))
}

fn object(fields: &[(&str, String)], depth: usize) -> String {
    format!(
        "{{{}}}",
        indented(fields.iter().map(|(key, value)| format!("\"{key}\": {value}")), depth)
    )
}

fn indented(lines: impl Iterator<Item = String>, depth: usize) -> String {
    let indent = "  ".repeat(depth);
    let lines: Vec<_> = lines.map(|line| format!("\n{indent}  {line}")).collect();
    if lines.is_empty() {
        String::new()
    } else {
        format!("{}\n{indent}", lines.join(","))
    }
}
