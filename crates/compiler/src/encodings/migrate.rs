//! Converts files of version 1, and of version 2, which added `float_joins`.
//!
//! Those had one list, `chosen`, in which `NODE#N` was a tensor of the optimized graph and `TENSOR#weights` a layer's
//! weights. They become entries of the lock that have no fingerprint.

use hexlift_ir::encodings::Entry;
use hexlift_tensor::ImageForms;
use serde::Deserialize;

use super::{Encodings, Lock, Saved};
use crate::{
    precision::Precision,
    rewrite::{Choice, ForcedChoices},
};

/// The only choices that those versions took in fixed point without being asked to.
const DEFAULT_CHOICES: [Choice; 3] = [Choice::SplitDilatedConv, Choice::FoldStride, Choice::FoldColumnStride];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Version1 {
    precision: Option<Precision>,
    #[serde(default)]
    choices: ForcedChoices,
    #[serde(default)]
    images: ImageForms,
    #[serde(default)]
    float_joins: Vec<String>,
    equalized: bool,
    quantized_io: bool,
    given: Vec<Entry>,
    chosen: Vec<Entry>,
}

pub(super) fn from_version_1(json: serde_json::Value) -> serde_json::Result<Encodings> {
    let Version1 {
        precision,
        choices,
        images,
        float_joins,
        equalized,
        quantized_io,
        given,
        chosen,
    } = serde_json::from_value(json)?;
    let mut tensors = Vec::new();
    let mut lock = Lock {
        choices: DEFAULT_CHOICES.map(|choice| (choice, None)).into(),
        ..Lock::default()
    };
    for Entry { name, encoding } in chosen {
        let entry = Saved {
            prefers_fp16: float_joins.contains(&name),
            name,
            encoding,
            ..Saved::default()
        };
        if let Some(layer) = entry.name.strip_suffix("#weights") {
            lock.weights.push(Saved {
                name: layer.to_owned(),
                ..entry
            });
        } else if equalized || entry.name.contains('#') {
            lock.tensors.push(entry);
        } else {
            tensors.push(entry);
        }
    }
    Ok(Encodings {
        smoothed: Vec::new(),
        precision,
        choices,
        images,
        equalized,
        quantized_io,
        given,
        tensors,
        lock,
        file: String::new(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep these files. This text must go on parsing, whatever the format becomes.
    const VERSION_1: &str = r#"{
  "hexlift_encodings_version": 1,
  "precision": "w8a8",
  "equalized": false,
  "quantized_io": false,
  "given": [
    {"name":"w","encoding":{"bits":4,"scales":[0.5,1.5],"zero_points":[8],"axis":1,"block_size":8,"base_scales":[0.5]}}
  ],
  "chosen": [
    {"name":"y","encoding":null},
    {"name":"node#2","encoding":{"bits":8,"scales":[0.25],"zero_points":[3]}},
    {"name":"y#weights","encoding":{"bits":8,"scales":[0.1],"zero_points":[128],"bias_correction":[-0.001]}}
  ]
}
"#;

    const VERSION_3: &str = r#"{
  "hexlift_encodings_version": 3,
  "precision": "w8a8",
  "choices": {},
  "images": {},
  "equalized": false,
  "quantized_io": false,
  "given": [
    {"name":"w","encoding":{"bits":4,"scales":[0.5,1.5],"zero_points":[8],"axis":1,"block_size":8,"base_scales":[0.5]}}
  ],
  "tensors": [
    {"name":"y","encoding":null}
  ],
  "lock": {
    "model": null,
    "choices": {"split-dilated-conv":null,"fold-stride":null,"fold-column-stride":null},
    "tensors": [
      {"name":"node#2","encoding":{"bits":8,"scales":[0.25],"zero_points":[3]}}
    ],
    "weights": [
      {"name":"y","encoding":{"bits":8,"scales":[0.1],"zero_points":[128],"bias_correction":[-0.001]}}
    ]
  }
}
"#;

    #[test]
    fn each_version_opens_whole_however_it_was_saved() {
        for text in [VERSION_1, VERSION_3] {
            for saved in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"))] {
                assert_eq!(Encodings::parse(saved.as_bytes(), "e").unwrap().to_json(), VERSION_3);
            }
        }
    }
}
