//! A file may hold several models, as the signatures of a `.tflite` are. Each becomes a graph with its name.

use std::path::Path;

use hexlift_artifact::{litert::graph_name, parse_sized_name};
use hexlift_diag::{Code, Error, Result};
use hexlift_frontend::Frontend;

/// The name of a model's signature, as a graph can have it.
pub(crate) fn key_of(model: &dyn Frontend) -> Option<String> {
    Some(graph_name(&model.signature()?.key?))
}

/// The model of a file that a graph was compiled from.
pub(crate) fn open_for_graph(path: &Path, graph: &str) -> Result<Box<dyn Frontend>> {
    let mut models = hexlift_frontend::open(path)?;
    if models.len() == 1 {
        return Ok(models.remove(0));
    }
    let keys = Vec::from_iter(models.iter().map(|model| key_of(&**model).unwrap_or_default()));
    // Among several files' graphs, the file's name comes first.
    let name = format!("_{}", graph_name(parse_sized_name(graph).0));
    let fitting = (0..keys.len()).filter(|&index| name.ends_with(&format!("_{}", keys[index])));
    let Some(index) = fitting.max_by_key(|&index| keys[index].len()) else {
        let message = format!(
            "`{}` has no signature `{graph}`, only [{}]",
            path.display(),
            keys.join(", ")
        );
        let fix = "Pass the model that the artifact was compiled from.";
        return Err(Error::refused(Code::ModelMismatch, message, fix));
    };
    Ok(models.swap_remove(index))
}
