//! Tiny language models.

use crate::{
    stock::python,
    support::{Folder, Outcome},
};

/// With so little text a build takes a second.
pub const BUILD: &str = "llm build model --soc SM8650 --context 64 --calibration-tokens 256 --json -o";

/// Writes one of the models of `seeded_llm.py` to `model/`.
pub fn write_model(folder: &Folder, family: &str) {
    folder.execute(python(folder, "../../benchmarks/seeded_llm.py").args([family, "model"])).ok();
}

pub fn with_model(family: &str) -> Folder {
    let folder = Folder::new();
    write_model(&folder, family);
    folder
}

/// Builds `model/` into `bundle/`.
pub fn build(folder: &Folder, flags: &str) -> Outcome {
    folder.hexlift(&format!("{BUILD} bundle {flags}"))
}
