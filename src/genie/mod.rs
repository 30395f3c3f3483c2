//! Finds the mistakes in a Genie bundle, most of which Genie accepts, to give wrong tokens.

mod buffers;
mod embedding;
mod graphs;
mod order;
mod settings;
mod unfinished;

use std::path::Path;

use hexlift_artifact::{BundleManifest, Content, FileDigest, Item, SourceRecord};
use hexlift_diag::{Code, Finding, Result};
use hexlift_llm::EMBEDDING_TABLE;

use self::graphs::Graphs;
use crate::artifact::ContextReport;

pub(crate) use self::unfinished::{LOCK, check_is_finished, failed_path_for, root_for};

/// The code of the error for a bundle whose manifest says that it failed.
pub(crate) const FAILED_VERIFICATION: Code = Code::ArtifactFailedVerification;

/// The folder of a bundle that is known by its folder or by its configuration.
pub(crate) fn folder_of(item: &Item) -> &Path {
    if item.blob.is_some() {
        item.path.parent().unwrap_or(&item.path)
    } else {
        &item.path
    }
}

/// A bundle inside an archive has no folder to look in.
fn can_be_listed(folder: &Path) -> bool {
    folder.is_dir() || folder.as_os_str().is_empty()
}

/// The mistakes in an item that is a bundle, found from the reports on its binaries and from its manifest.
/// No weights are read.
pub(crate) fn problems(
    item: &Item,
    contexts: &[ContextReport],
    manifest: Result<Option<&BundleManifest>>,
) -> Vec<Finding> {
    let Content::GenieBundle(config) = &item.content else {
        return Vec::new();
    };
    let mut findings = Vec::new();
    if config.verified == Some(false) {
        let fix = "Build it again with --precision w8a16, or with other calibration text. --min-snr changes the limit.";
        findings.push(Finding::error(
            FAILED_VERIFICATION,
            "the bundle failed verification when it was built",
            fix,
        ));
    }
    let graphs = Graphs(contexts.iter().flat_map(|context| &context.graphs).collect());
    let is_read = contexts.len() == item.contexts.len() && contexts.iter().all(|context| !context.graphs.is_empty());
    if !is_read || !graphs.is_language_model() {
        return findings;
    }
    if config.models > 1 {
        let message = format!(
            "`{}` names several models, so their settings were not checked",
            config.config
        );
        findings.push(Finding::warning(
            Code::NotChecked,
            message,
            "Check each with a configuration of its own.",
        ));
        return findings;
    }
    findings.extend(graphs.problems());
    // Genie is never older than the SDK that made a binary which it loads.
    let oldest_genie = contexts.iter().filter_map(|context| context.sdk_version).max();
    findings.extend(order::problem(&graphs.0, oldest_genie));
    findings.extend(buffers::problems(config, &graphs));
    let known = manifest.as_ref().ok().copied().flatten();
    findings.extend(embedding::problem(folder_of(item), config, &graphs, known));
    findings.extend(settings::problems(folder_of(item), config, &graphs, manifest));
    findings
}

/// An error for each binary, or embedding table, that is not the one in the manifest.
pub(crate) fn damage(folder: &Path, manifest: &BundleManifest) -> Vec<Finding> {
    let finding = |part: &SourceRecord| {
        let path = folder.join(part.file.replace('/', "_"));
        FileDigest::of_file(&path)
            .is_ok_and(|found| found != part.digest)
            .then(|| {
                let message = format!(
                    "`{}` is not the file that the bundle's manifest describes",
                    path.display()
                );
                Finding::error(Code::ArtifactDamaged, message, "Copy or build the bundle again.")
            })
    };
    let table = manifest.files.iter().filter(|record| record.file == EMBEDDING_TABLE);
    manifest.parts.iter().chain(table).filter_map(finding).collect()
}
