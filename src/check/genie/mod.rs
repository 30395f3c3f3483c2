//! Finds the mistakes in a Genie bundle, most of which Genie accepts, to give wrong tokens.

mod graphs;
mod settings;

use std::path::Path;

use hexlift_artifact::{Content, FileDigest, Item, SourceRecord};

use self::graphs::Graphs;
use crate::{BundleManifest, ContextReport, Finding, Result};

/// The folder of a bundle that is known by its folder or by its configuration.
pub(crate) fn folder_of(item: &Item) -> &Path {
    if item.blob.is_some() { item.path.parent().unwrap_or(&item.path) } else { &item.path }
}

/// Of an item that is a bundle, given the reports on its binaries and what came of reading its manifest. It reads no weights.
pub(crate) fn misfits(
    item: &Item,
    contexts: &[ContextReport],
    manifest: Result<Option<&BundleManifest>>,
) -> Vec<Finding> {
    let Content::GenieBundle(config) = &item.content else { return Vec::new() };
    let graphs = Graphs(contexts.iter().flat_map(|context| &context.graphs).collect());
    let is_read = contexts.len() == item.contexts.len() && contexts.iter().all(|context| !context.graphs.is_empty());
    if !is_read || !graphs.is_language_model() {
        return Vec::new();
    }
    if config.models > 1 {
        let message = format!("`{}` names several models, so their settings were not checked", config.config);
        return vec![Finding::warning("not-checked", message, "Check each with a configuration of its own.")];
    }
    [graphs.misfits(), settings::misfits(folder_of(item), config, &graphs, manifest)].concat()
}

/// An error for each binary that is not the one in the manifest.
pub(crate) fn damage(folder: &Path, manifest: &BundleManifest) -> Vec<Finding> {
    let finding = |part: &SourceRecord| {
        let path = folder.join(part.file.replace('/', "_"));
        FileDigest::of_file(&path).is_ok_and(|found| found != part.digest).then(|| {
            let message = format!("`{}` is not the file that the bundle's manifest describes", path.display());
            Finding::error("artifact-damaged", message, "Copy or build the bundle again.")
        })
    };
    manifest.parts.iter().filter_map(finding).collect()
}
