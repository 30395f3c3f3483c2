//! `libhexlift`, with which a program loads a bare context binary.

use hexlift_artifact::{Blob, Content};
use hexlift_diag::{Code, Finding, Result};

use crate::{
    bundle::{Bundle, Deployment, File},
    runner::{self, RunnerSystem},
    target::Abi,
    toolchain::Toolchain,
};

/// Adds the library and its header, if no framework loads the artifact. Returns a note if they are not built yet.
pub(super) fn add_to(bundle: &mut Bundle, toolchain: &Toolchain, deployment: &Deployment) -> Result<Option<Finding>> {
    let contents = || deployment.item.flattened().map(|item| &item.content);
    let has_framework = |content: &Content| {
        matches!(
            content,
            Content::Pte { .. } | Content::EpContext | Content::LiteRt | Content::GenieBundle(_)
        )
    };
    let is_bare = contents().any(|content| matches!(content, Content::ContextBinary)) && !contents().any(has_framework);
    if !is_bare {
        return Ok(None);
    }
    let system = match deployment.target.abi() {
        Some(Abi::Emulator) => RunnerSystem::Emulator,
        _ => bundle.os.into(),
    };
    let Some(path) = runner::files(toolchain, system).library else {
        return Ok(Some(Finding::note(
            Code::RunnerMissing,
            "libhexlift.so, with which an app loads a context binary, is not built yet",
            format!("Run `hexlift runner build {system}`, and deploy again."),
        )));
    };
    bundle.files.extend([
        File::new("lib/libhexlift.so".to_owned(), Blob::open(&path)?.bytes()),
        File::new("include/hexlift.h".to_owned(), runner::HEADER.into()),
    ]);
    Ok(None)
}
