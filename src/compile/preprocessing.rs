//! Settles how a compile prepares images, and what its manifest records of that.

use std::path::Path;

use hexlift_artifact::{Manifest, Preprocessing};
use hexlift_diag::Result;

use super::{CompileOptions, prepare::for_model};
use crate::data::Data;

/// The same options with every step of preprocessing named, in themselves and in their data.
pub(super) fn settle(options: &CompileOptions) -> Result<CompileOptions> {
    let mut settled = options.clone();
    let saved = options.encodings.iter().find_map(|encodings| saved_with(encodings));
    if saved.is_none() && options.preprocessing.is_empty() {
        return Ok(settled);
    }
    let preprocessing = options.preprocessing.applied_to(saved.unwrap_or_default());
    preprocessing.check()?;
    for data in settled.calibration.iter_mut().chain(&mut settled.data) {
        // Data with no images is told that the flags do not apply to it, if there are any.
        if let Some(path) = data.path()
            && (!options.preprocessing.is_empty() || data.has_images())
        {
            *data = Data::Images(path.to_owned(), data.preprocessing_over(preprocessing.clone()));
        }
    }
    settled.preprocessing = preprocessing.into();
    Ok(settled)
}

/// Saved encodings hold ranges that fit only the preprocessing of their build, whose manifest may lie beside them.
fn saved_with(encodings: &Path) -> Option<Preprocessing> {
    // The name is the artifact's, and then the graph's if there are several.
    let stem = encodings.with_extension("");
    for artifact in [stem.clone(), stem.with_extension("")] {
        let Ok(Some(mut manifest)) = Manifest::read_beside(&artifact) else { continue };
        let graphs = &manifest.graphs;
        if let Some(graph) = graphs.iter().find(|graph| Manifest::encodings_path(&artifact, graphs, graph) == encodings)
        {
            return manifest.preprocessing.remove(&graph.name);
        }
    }
    None
}

/// How a model's images were prepared for calibration, or else for verification, or else were asked to be.
pub(super) fn recorded(options: &CompileOptions, model: usize) -> Option<Preprocessing> {
    for list in [&options.calibration, &options.data] {
        if let Some(data) = for_model(list, model)
            && data.has_images()
        {
            return Some(data.preprocessing_over(Preprocessing::default()));
        }
    }
    if options.preprocessing.is_empty() {
        return None;
    }
    Some(options.preprocessing.applied_to(Preprocessing::default()))
}
