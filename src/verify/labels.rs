//! The true classes of the samples.

use std::path::{Path, PathBuf};

use hexlift_compiler::Scorer;
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{DType, Tensor};

use crate::data::read_array;

const FORMATS: &str =
    "Pass a text file with the number of a class on each line, or an .npy of integers, in the order of the samples.";

/// A row of classes for each sample. Those of an `.npy` stay in the file's map.
#[derive(Clone)]
pub(super) struct Labels(Tensor);

struct LabelsFile(PathBuf);

impl LabelsFile {
    fn mismatch(&self, message: &str, fix: &str) -> Error {
        Error::bad_input(Code::LabelsMismatch, format!("`{}`: {message}", self.0.display()), fix)
    }

    fn read(&self) -> Result<Tensor> {
        if let Some(array) = read_array(&self.0)? {
            return Ok(array);
        }
        let bytes = fs_err::read(&self.0)?;
        let text = String::from_utf8_lossy(&bytes);
        let is_separator = |c: char| c.is_whitespace() || matches!(c, ',' | '[' | ']' | '\u{feff}');
        let mut classes = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            for word in line.split(is_separator).filter(|word| !word.is_empty()) {
                let Ok(class) = word.parse() else {
                    let word: String = word.chars().take(40).collect();
                    return Err(self.mismatch(
                        &format!("line {number} has `{word}`, which is no class number"),
                        FORMATS,
                    ));
                };
                classes.push(class);
            }
        }
        Ok(Tensor::from_integers(DType::Int64, &[classes.len()], classes))
    }
}

impl Labels {
    /// Reads the labels of so many samples, for the classes that the scorer compares.
    pub fn read(path: &Path, samples: usize, scorer: &Scorer) -> Result<Self> {
        let file = LabelsFile(path.to_owned());
        let Some(per_sample) = scorer.labels_per_sample() else {
            let fix = "Add --metric top1 or --metric masks, or leave out --labels.";
            return Err(file.mismatch("labels are classes, and no metric compares any", fix));
        };
        let all = file.read()?;
        let count = all.ty().elements();
        if count != samples * per_sample {
            let each = if per_sample == 1 {
                String::new()
            } else {
                format!(" of {per_sample} each")
            };
            return Err(file.mismatch(
                &format!("it has {count} label(s), for {samples} sample(s){each}"),
                FORMATS,
            ));
        }

        let labels = Self(all.reshape(&[samples, per_sample]));
        let class_count = scorer.class_count().map_or(f64::INFINITY, |count| count as f64);
        let mut has_any = false;
        for sample in 0..samples {
            for label in labels.0.slice(0, sample, 1, 1).to_f64() {
                if label.fract() != 0.0 {
                    return Err(file.mismatch(&format!("sample {sample} has the label {label}"), FORMATS));
                }
                if label >= class_count {
                    let message =
                        format!("sample {sample} has the label {label}, and the model has {class_count} classes");
                    return Err(file.mismatch(&message, "Number the classes from 0. A negative label is left out."));
                }
                has_any |= label >= 0.0;
            }
        }
        if !has_any {
            return Err(file.mismatch(
                "all its labels are negative, so none counts",
                "Number the classes from 0.",
            ));
        }
        Ok(labels)
    }

    pub fn of(&self, sample: usize) -> Vec<i64> {
        self.0.slice(0, sample, 1, 1).to_i64()
    }
}
