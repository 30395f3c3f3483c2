//! Encodings files: AIMET's, and hexlift's own, which repeats a build.

use std::{collections::HashMap, path::Path};

use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_tensor::{ImageForms, map_file};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Entry, aimet};
use crate::{ForcedChoices, Precision};

/// A large language model with a scale for each block takes about half of this.
const MAX_FILE_BYTES: usize = 2 << 30;

/// The encodings of a model's tensors, by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Encodings {
    hexlift_encodings_version: u32,
    /// What was asked for, on which some rewrites depend.
    pub(crate) precision: Option<Precision>,
    /// The rewrites that were forced or forbidden.
    #[serde(default)]
    pub(crate) choices: ForcedChoices,
    /// The inputs that the graph converts.
    #[serde(default)]
    pub(crate) images: ImageForms,
    /// The tensors that join parts of very different sizes, and are held in fp16 on a chip that has it.
    #[serde(default)]
    pub(crate) float_joins: Vec<String>,
    /// Whether weights were moved between layers before the ranges were taken.
    pub(crate) equalized: bool,
    /// Whether the inputs and outputs are quantized too.
    pub(crate) quantized_io: bool,
    /// Of the model's tensors as it has them. They are applied before any rewrite.
    pub(crate) given: Vec<Entry>,
    /// Of the tensors and weights of the rewritten graph.
    pub(crate) chosen: Vec<Entry>,
    #[serde(skip)]
    pub(crate) source: String,
}

impl Encodings {
    /// The format that this version of hexlift writes. It reads that one and every earlier one.
    pub const FORMAT_VERSION: u32 = 2;

    /// Reads a file of AIMET's or of hexlift's.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&map_file(path)?, &path.display().to_string())
    }

    /// Reads the contents of a file. Errors call it `name`.
    pub fn parse(contents: &[u8], name: &str) -> Result<Self> {
        let fix = "Pass the .encodings file as AIMET or hexlift wrote it, or correct the entry.";
        let unreadable = |why: String| Error::bad_input(Code::EncodingsUnreadable, format!("`{name}` {why}"), fix);
        if contents.len() > MAX_FILE_BYTES {
            return Err(unreadable("is over the limit of 2 GiB".to_owned()));
        }
        let json = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(contents);
        let file: Value =
            serde_json::from_slice(json).map_err(|error| unreadable(format!("is not JSON in UTF-8: {error}")))?;
        let mut encodings = match file["hexlift_encodings_version"].as_u64() {
            None => Self { given: aimet::read(&file).map_err(unreadable)?, ..Self::default() },
            Some(newer) if newer > Self::FORMAT_VERSION.into() => {
                let message = format!("`{name}` has format {newer}, from a newer hexlift");
                return Err(Error::bad_input(Code::EncodingsUnreadable, message, "Upgrade hexlift."));
            }
            Some(_) => serde_json::from_value(file).map_err(|error| unreadable(format!("is damaged: {error}")))?,
        };
        name.clone_into(&mut encodings.source);
        encodings.check().map_err(unreadable)?;
        Ok(encodings)
    }

    fn check(&self) -> std::result::Result<(), String> {
        if self.hexlift_encodings_version == 0 && self.given.is_empty() {
            return Err("holds no encodings".to_owned());
        }
        for entries in [&self.given, &self.chosen] {
            let mut seen = HashMap::new();
            for Entry { name, encoding } in entries {
                encoding.iter().try_for_each(|it| it.check()).map_err(|why| format!("says that `{name}` {why}"))?;
                if seen.insert(name, encoding).is_some_and(|earlier| earlier != encoding) {
                    return Err(format!("gives `{name}` two different encodings"));
                }
            }
        }
        Ok(())
    }

    /// The bits that one of the model's tensors is given.
    pub fn bits_of(&self, name: &str) -> Option<u8> {
        Some(self.given.iter().find(|entry| entry.name == name)?.encoding.as_ref()?.bits)
    }

    /// Those of some of the model's tensors.
    #[must_use]
    pub fn restricted_to(&self, keeps: impl Fn(&str) -> bool) -> Self {
        let given = self.given.iter().filter(|entry| keeps(&entry.name)).cloned().collect();
        Self { given, source: self.source.clone(), ..Self::default() }
    }

    /// The text of a file in hexlift's format, with a line for each tensor.
    pub fn to_json(&self) -> String {
        let list = |entries: &[Entry]| {
            let line = |entry| format!("\n    {}", serde_json::to_string(entry).expect("it has only plain fields"));
            entries.iter().map(line).collect::<Vec<_>>().join(",")
        };
        let mut fields = vec![
            ("hexlift_encodings_version", Self::FORMAT_VERSION.to_string()),
            ("precision", serde_json::json!(self.precision).to_string()),
            ("equalized", self.equalized.to_string()),
            ("quantized_io", self.quantized_io.to_string()),
            ("given", format!("[{}\n  ]", list(&self.given))),
            ("chosen", format!("[{}\n  ]", list(&self.chosen))),
        ];
        let optional = [
            ("choices", serde_json::json!(self.choices).to_string()),
            ("images", serde_json::json!(self.images).to_string()),
            ("float_joins", serde_json::json!(self.float_joins).to_string()),
        ];
        fields.splice(2..2, optional.into_iter().filter(|(_, text)| text != "{}" && text != "[]"));
        let lines: Vec<_> = fields.iter().map(|(key, value)| format!("  \"{key}\": {value}")).collect();
        format!("{{\n{}\n}}\n", lines.join(",\n"))
    }

    /// A warning for names that match no tensor, or an error if that is half of them.
    pub(crate) fn report_unmatched(&self, unmatched: &[&str], total: usize) -> Result<Option<Finding>> {
        let count = unmatched.len();
        let message = format!("{count} of the {total} names in `{}` match no float tensor of the model", self.source);
        let evidence = unmatched.iter().map(|&name| name.to_owned());
        if count == 0 {
            Ok(None)
        } else if 2 * count >= total {
            let shown: Vec<_> = evidence.take(5).map(|name| format!("`{name}`")).collect();
            Err(mismatch(format!("{message}, such as {}", shown.join(", "))))
        } else {
            Ok(Some(
                Finding::warning(Code::EncodingsMismatch, message, MISMATCH_FIX)
                    .with_evidence(Vec::from_iter(evidence)),
            ))
        }
    }
}

const MISMATCH_FIX: &str =
    "Pass the model that was exported with these encodings, before any tool renamed its tensors.";

pub(crate) fn mismatch(message: String) -> Error {
    Error::bad_input(Code::EncodingsMismatch, message, MISMATCH_FIX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep these files. This text must go on parsing, whatever the format becomes.
    const FORMAT_1: &str = r#"{
  "hexlift_encodings_version": 1,
  "precision": "w8a8",
  "equalized": true,
  "quantized_io": false,
  "given": [
    {"name":"w","encoding":{"bits":4,"scales":[0.5,1.5],"zero_points":[8],"axis":1,"block_size":8,"base_scales":[0.5]}}
  ],
  "chosen": [
    {"name":"y","encoding":null},
    {"name":"y#weights","encoding":{"bits":8,"scales":[0.1],"zero_points":[128],"bias_correction":[-0.001]}}
  ]
}
"#;

    #[test]
    fn format_1_opens_whole_however_it_was_saved() {
        for text in [FORMAT_1.to_owned(), format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n\r\n"))] {
            let written = Encodings::parse(text.as_bytes(), "e").unwrap().to_json();
            assert_eq!(written, FORMAT_1.replace("version\": 1", "version\": 2"));
        }
    }
}
