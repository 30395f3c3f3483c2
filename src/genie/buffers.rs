//! Checks the caches and the spill-fill buffer that a configuration asks for against the graphs.

use hexlift_artifact::GenieConfig;
use hexlift_diag::{Code, Finding};
use hexlift_llm::MASK;
use serde_json::Value;

use super::{graphs::Graphs, settings::wrong};
use crate::artifact::GraphReport;

pub(super) fn problems(config: &GenieConfig, graphs: &Graphs) -> impl Iterator<Item = Finding> {
    ring_without_scatter(config, graphs)
        .into_iter()
        .chain(small_spill_fill(config, graphs))
}

/// Once one cache is a ring, Genie lays out the masks of all as if the new tokens were scattered into the cache.
fn ring_without_scatter(config: &GenieConfig, graphs: &Graphs) -> Option<Finding> {
    let groups = &config.cache_groups;
    groups
        .iter()
        .find(|group| group["longcontext"]["type"] == "sliding-window")?;
    let appends = |graph: &GraphReport, group: &Value| {
        let prefix = group["prefix"].as_str()?;
        let mask = group["attention-mask-tensor-name"].as_str().unwrap_or(MASK);
        let mask = graph.inputs.iter().find(|input| input.name == mask)?;
        let mut caches = graph.inputs.iter().filter(|input| input.name.starts_with(prefix));
        let keys = caches.find(|input| input.name.contains("key"))?;
        let (cached, masked) = (keys.shape.last()?, mask.shape.last()?);
        (cached < masked).then(|| {
            format!(
                "`{}` makes a cache a ring, but `{}` puts the new tokens after the cache: `{}` has {cached} positions and `{}` {masked}, so the mask hides the wrong ones",
                config.config, graph.name, keys.name, mask.name
            )
        })
    };
    let message = graphs
        .0
        .iter()
        .find_map(|graph| groups.iter().find_map(|group| appends(graph, group)))?;
    let fix = "Export every cache as wide as its mask, with an index for the new rows, or take `longcontext` out of `cache-groups`.";
    Some(Finding::error(Code::GenieConfigInvalid, message, fix))
}

fn small_spill_fill(config: &GenieConfig, graphs: &Graphs) -> Option<Finding> {
    let needed = graphs.0.iter().filter_map(|graph| graph.spill_fill_bytes).max()?;
    let given = config.spill_fill_bytes.filter(|&given| given < needed)?;
    Some(wrong(config, "spill-fill-bufsize", given, needed, "the graphs"))
}
