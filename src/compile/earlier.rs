//! What a compile takes over from the build that saved its encodings, whose manifest may lie beside them.

use std::path::Path;

use hexlift_artifact::{Manifest, Preprocessing};
use hexlift_compiler::Repairs;
use hexlift_diag::Result;

use super::CompileOptions;
use crate::{
    data::Data,
    stages::{CpuPlacement, Recipe},
};

/// Returns that manifest, and the name of the graph that the encodings are for.
fn manifest_beside(encodings: &Path) -> Option<(Manifest, String)> {
    // The name is the artifact's, and then the graph's if there are several.
    let stem = encodings.with_extension("");
    for artifact in [stem.clone(), stem.with_extension("")] {
        let Ok(Some(manifest)) = Manifest::read_beside(&artifact) else {
            continue;
        };
        let graphs = &manifest.graphs;
        if let Some(graph) = graphs
            .iter()
            .find(|graph| Manifest::encodings_path(&artifact, graphs, graph) == encodings)
        {
            let name = graph.name.clone();
            return Some((manifest, name));
        }
    }
    None
}

/// The encodings of partitions fit only the partitioning of their build.
pub(super) fn placement(encodings: &Path) -> Option<CpuPlacement> {
    let (manifest, graph) = manifest_beside(encodings)?;
    let recipe = Recipe::of_manifest(&manifest).ok()?;
    recipe
        .partitioned_model_of(&graph)
        .map(|(_, placement)| placement.clone())
}

/// The same encodings give the same plan, and so the same faults.
pub(super) fn repairs(encodings: &Path) -> Option<Repairs> {
    let (manifest, _) = manifest_beside(encodings)?;
    Some(Recipe::of_manifest(&manifest).ok()?.choices.repairs)
}

/// Saved ranges fit only the preprocessing of their build.
fn preprocessing(encodings: &Path) -> Option<Preprocessing> {
    let (mut manifest, graph) = manifest_beside(encodings)?;
    manifest.preprocessing.remove(&graph)
}

/// The same options with every step of preprocessing named, in themselves and in their data.
pub(super) fn with_preprocessing(options: &CompileOptions) -> Result<CompileOptions> {
    let mut resolved = options.clone();
    let saved = options.encodings.iter().find_map(|encodings| preprocessing(encodings));
    if saved.is_none() && options.preprocessing.is_empty() {
        return Ok(resolved);
    }
    let preprocessing = options.preprocessing.applied_to(saved.unwrap_or_default());
    preprocessing.check()?;
    for data in resolved.calibration.iter_mut().chain(&mut resolved.data) {
        // Data with no images is told that the flags do not apply to it, if there are any.
        if let Some(path) = data.path()
            && !matches!(data, Data::Text(..) | Data::Audio(..))
            && (!options.preprocessing.is_empty() || data.has_images())
        {
            *data = Data::Images(path.to_owned(), data.preprocessing_over(preprocessing.clone()));
        }
    }
    resolved.preprocessing = preprocessing.into();
    Ok(resolved)
}
