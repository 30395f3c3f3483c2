//! Where `llm build` keeps a bundle that is not finished, or that failed.

use std::path::{Path, PathBuf};

use hexlift_artifact::BundleManifest;
use hexlift_diag::{Code, Error, Result};

/// The file that marks the folder of an unfinished build.
pub(crate) const LOCK: &str = "hexlift.lock";

pub(crate) fn root_for(output: &Path) -> PathBuf {
    output.components().as_path().with_added_extension("partial")
}

pub(crate) fn failed_path_for(output: &Path) -> PathBuf {
    output.components().as_path().with_added_extension("failed")
}

/// A later step must not blame the path for a build that never got to write it.
pub(crate) fn check_is_finished(bundle: &Path) -> Result<()> {
    if bundle.exists() {
        return Ok(());
    }
    let missing = |why: &str, fix: String| {
        Error::bad_input(
            Code::FileNotFound,
            format!("`{}` does not exist, because its build {why}", bundle.display()),
            fix,
        )
    };
    if root_for(bundle).join(LOCK).exists() {
        let fix =
            "Run the same `hexlift llm build` again, unless it is still running. It keeps the parts that are done.";
        return Err(missing("has not finished", fix.to_owned()));
    }
    let failed = failed_path_for(bundle);
    if failed.join(BundleManifest::FILE_NAME).exists() {
        let fix = format!(
            "Mend what that build reported, and build again. Its result is in `{}`.",
            failed.display()
        );
        return Err(missing("failed verification", fix));
    }
    Ok(())
}
