//! The refusals that several steps of loading share.

use hexlift_diag::{Code, Error};

/// The error for a method that only the framework which it was made for can run.
pub fn needs_runtime(message: String) -> Error {
    let fix = "Run it in the runtime that it was made for, or compile its ONNX model whole with `hexlift compile`.";
    Error::refused(Code::ArtifactNeedsRuntime, message, fix)
}

pub(crate) fn inconsistent(message: String) -> Error {
    Error::bad_input(Code::ArtifactInconsistent, message, "Build the artifact again.")
}
