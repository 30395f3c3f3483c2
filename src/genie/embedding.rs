//! Checks the table in which Genie looks up the embedding.

use std::path::Path;

use hexlift_artifact::{BundleManifest, GenieConfig, name_in_bundle};
use hexlift_diag::Finding;
use hexlift_llm::EMBEDDINGS;

use super::{
    can_be_listed,
    graphs::Graphs,
    settings::{is_same, not_beside, wrong},
};

pub(super) fn problem(
    folder: &Path,
    config: &GenieConfig,
    graphs: &Graphs,
    manifest: Option<&BundleManifest>,
) -> Option<Finding> {
    let given = &config.embedding;
    if let Some(right) = manifest.and_then(|manifest| manifest.model.embedding.as_ref()) {
        if !given.is_object() {
            return Some(wrong(config, "embedding", given, right, "the manifest"));
        }
        let mut keys = ["datatype", "quant-param"].into_iter();
        if let Some(key) = keys.find(|&key| !is_same(&given[key], &right[key])) {
            return Some(wrong(config, key, &given[key], &right[key], "the manifest"));
        }
    }
    let name = name_in_bundle(given["lut-path"].as_str()?);
    if can_be_listed(folder) && !folder.join(name).exists() {
        return Some(not_beside(config, name));
    }
    let (size, width) = (given["size"].as_u64()?, graphs.width_of(EMBEDDINGS)?);
    (size != width).then(|| wrong(config, "embedding.size", size, width, "the graphs"))
}
