//! Opens the model that `llm build` is given, wherever it comes from.

use std::path::Path;

use hexlift_diag::Result;
use hexlift_llm::{Adapter, Model};

use super::LlmOptions;
use crate::{
    event::Event,
    hub::{HubId, Repository},
    toolchain::Toolchain,
};

pub(super) fn open_model(toolchain: &Toolchain, options: &LlmOptions) -> Result<Model> {
    options.decoding.check()?;
    let on_hub = |path: &Path| HubId::of(path).map(|id| Repository { toolchain, id });
    let mut adapter = None;
    if let Some(path) = &options.adapter {
        let folder = on_hub(path).map_or_else(|| Ok(path.clone()), |repository| repository.fetch_adapter())?;
        let opened = adapter.insert(Adapter::open(&folder)?);
        // Nothing in the files tells a model from a sibling of the same shape.
        let base = opened.base_model().unwrap_or("a model that it does not name");
        toolchain.report(Event::Notice(&format!("The adapter was trained on {base}")));
    }
    let path = match on_hub(&options.model) {
        Some(repository) => repository.fetch_model(adapter.as_ref())?,
        None => options.model.clone(),
    };
    Model::open_with(&path, adapter)
}
