//! The file of choices, which repeats a build that was tuned or repaired, or got exact forms.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use hexlift_compiler::{Choice, ExactForm, Repairs};
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::map_file;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The lowerings that differ from the defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Choices {
    /// The rewrites that are forced (`true`) or forbidden (`false`) wherever they are possible.
    #[serde(default)]
    pub rewrites: hexlift_compiler::ForcedChoices,
    /// The optimization level of Qualcomm's compiler, from 1 to 3. The default is 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub optimization_level: Option<u8>,
    /// The names of the model's nodes that get each exact form.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub exact_layers: BTreeMap<ExactForm, BTreeSet<String>>,
    /// The names of the model's nodes that get each remedy for a fault of Qualcomm's compiler.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub repairs: Repairs,
}

const VERSION_KEY: &str = "hexlift_choices_version";

impl Choices {
    /// The newest format that this version of hexlift reads and writes. It reads every earlier one too.
    ///
    /// Format 2 adds `repairs` to format 1. A file without any is written in format 1.
    pub const FORMAT_VERSION: u64 = 2;

    /// Reads a file that `compile` saved, or one written by hand.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&map_file(path)?).map_err(|why| {
            let names: Vec<_> = Choice::ALL.iter().map(|choice| choice.name()).collect();
            let fix = format!(
                "Write it as in {{\"{VERSION_KEY}\": 1, \"rewrites\": {{\"split-heads\": true}}}}. The rewrites are {}.",
                names.join(", ")
            );
            Error::bad_input(Code::ChoicesUnreadable, format!("`{}` {why}", path.display()), fix)
        })
    }

    fn parse(contents: &[u8]) -> Result<Self, String> {
        let json = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(contents);
        let mut file: serde_json::Map<String, Value> =
            serde_json::from_slice(json).map_err(|error| format!("is not a JSON object in UTF-8: {error}"))?;
        match file.remove(VERSION_KEY).and_then(|version| version.as_u64()) {
            None => Err(format!("has no `{VERSION_KEY}` that is a whole number")),
            Some(newer) if newer > Self::FORMAT_VERSION => Err(format!("has format {newer}, from a newer hexlift")),
            Some(_) => serde_json::from_value(file.into()).map_err(|error| format!("is damaged: {error}")),
        }
    }

    /// The text of a file.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct File<'a> {
            hexlift_choices_version: u64,
            #[serde(flatten)]
            choices: &'a Choices,
        }
        let file = File {
            hexlift_choices_version: if self.repairs.is_empty() {
                1
            } else {
                Self::FORMAT_VERSION
            },
            choices: self,
        };
        serde_json::to_string_pretty(&file).expect("it has only plain fields") + "\n"
    }

    /// Whether it has what a search found for single nodes.
    pub(crate) fn names_nodes(&self) -> bool {
        !self.exact_layers.is_empty() || !self.repairs.is_empty()
    }

    pub(crate) fn path_for(artifact: &Path) -> PathBuf {
        artifact.with_added_extension("choices.json")
    }
}

/// As in `split-heads on, optimization level 2, exact gelu in 3 layers`.
impl std::fmt::Display for Choices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rewrites = self
            .rewrites
            .iter()
            .map(|(choice, &on)| format!("{choice} {}", if on { "on" } else { "off" }));
        let mut all: Vec<_> = rewrites.collect();
        if let Some(level) = self.optimization_level {
            all.push(format!("optimization level {level}"));
        }
        for (form, layers) in &self.exact_layers {
            let noun = if layers.len() == 1 { "layer" } else { "layers" };
            all.push(format!("exact {form} in {} {noun}", layers.len()));
        }
        for (remedy, nodes) in &self.repairs {
            let noun = if nodes.len() == 1 { "node" } else { "nodes" };
            all.push(format!("the repair {remedy} at {} {noun}", nodes.len()));
        }
        f.write_str(&if all.is_empty() {
            "the defaults".to_owned()
        } else {
            all.join(", ")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep these files. This text must go on parsing, whatever the format becomes.
    const FORMAT_1: &str = r#"{
  "hexlift_choices_version": 1,
  "rewrites": {
    "split-heads": true,
    "fold-sequence": false,
    "stand-sequence": true,
    "space-to-depth": true,
    "split-dilated-conv": true,
    "fold-stride": true,
    "fold-column-stride": true,
    "split-projection": true,
    "hoist-slice": true,
    "pool-mean": true,
    "ungroup-conv": true,
    "resize-by-products": true,
    "shuffle-by-conv": true,
    "pad-by-lines": true,
    "fold-upsampling": true
  },
  "optimization_level": 2
}
"#;

    #[test]
    fn format_1_opens_whole_however_it_was_saved() {
        for text in [
            FORMAT_1.to_owned(),
            format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n\r\n")),
        ] {
            assert_eq!(Choices::parse(text.as_bytes()).unwrap().to_json(), FORMAT_1);
        }
    }

    #[test]
    fn exact_layers_are_optional_and_read_back() {
        let mut choices = Choices::parse(FORMAT_1.as_bytes()).unwrap();
        assert!(choices.exact_layers.is_empty());
        choices
            .exact_layers
            .insert(ExactForm::Gelu, ["/mlp/Gelu".to_owned()].into());
        let json = choices.to_json();
        assert_eq!(Choices::parse(json.as_bytes()).unwrap(), choices);
        assert!(Choices::parse(json.replace("gelu", "relu").as_bytes()).is_err());
    }

    #[test]
    fn repairs_make_format_1_into_format_2_and_keep_the_rest() {
        let mut choices = Choices::parse(FORMAT_1.as_bytes()).unwrap();
        assert!(choices.repairs.is_empty());
        let remedy = hexlift_compiler::Remedy::UnitStride;
        choices.repairs.insert(remedy, ["/stem/Conv".to_owned()].into());
        let json = choices.to_json();
        let mut expected: Value = serde_json::from_str(FORMAT_1).unwrap();
        expected[VERSION_KEY] = 2.into();
        expected["repairs"] = serde_json::json!({"unit-stride": ["/stem/Conv"]});
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
        assert_eq!(Choices::parse(json.as_bytes()).unwrap(), choices);
        assert!(Choices::parse(json.replace("unit-stride", "prayer").as_bytes()).is_err());
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for (from, to) in [
            ("split-heads", "split-head"),
            ("rewrites", "rewrite"),
            (": 1,", ": 3,"),
            ("hexlift_", ""),
        ] {
            assert!(Choices::parse(FORMAT_1.replace(from, to).as_bytes()).is_err(), "{to}");
        }
    }
}
