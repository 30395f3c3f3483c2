//! Tiny language models.

use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    stock::python,
    support::{Folder, Outcome, wait_for},
};

/// With so little text a build takes a second.
pub const BUILD: &str = "llm build model --soc SM8650 --context 64 --calibration-tokens 256 --json -o";
/// The memory with which `llama2` and `llama3` are cut in two.
pub const TWO_PARTS: &str = "--max-memory 501.2MB";

/// Writes one of the models of `seeded_llm.py` to `model/`.
pub fn write_model(folder: &Folder, family: &str) {
    folder
        .execute(python(folder, "../../benchmarks/seeded_llm.py").args([family, "model"]))
        .ok();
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

/// Waits until a build's first part is done, and then stops the second one's worker.
pub fn stop_second_part(folder: &Folder, build: &Child, bundle: &str) -> Pid {
    wait_for(|| folder.path(&format!("{bundle}.partial/state")).exists().then_some(()));
    let worker = wait_for(|| {
        let children = fs_err::read_to_string(format!("/proc/{0}/task/{0}/children", build.id())).ok()?;
        Pid::from_raw(children.trim().parse().ok()?)
    });
    kill_process(worker, Signal::STOP).unwrap();
    worker
}
