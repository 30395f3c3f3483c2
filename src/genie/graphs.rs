//! Checks a bundle's graphs against each other, and against what Genie passes to them.

use std::collections::{BTreeMap, BTreeSet};

use hexlift_diag::{Code, Finding};
use hexlift_llm::{LOGITS, MASK, TOKENS, is_cache, is_hidden_state};

use super::order::PartName;
use crate::artifact::{GraphReport, TensorReport};

pub(super) struct Graphs<'a>(pub Vec<&'a GraphReport>);

impl Graphs<'_> {
    fn tensors(&self) -> impl Iterator<Item = &TensorReport> {
        self.0.iter().flat_map(|graph| graph.inputs.iter().chain(&graph.outputs))
    }

    pub fn is_language_model(&self) -> bool {
        self.tensors().any(|it| is_cache(&it.name)) || self.0.iter().any(|graph| PartName::of(graph).is_some())
    }

    /// The longest last axis of the tensors whose names begin so.
    pub fn width_of(&self, name: &str) -> Option<u64> {
        self.tensors().filter(|it| it.name.starts_with(name)).filter_map(|it| Some(*it.shape.last()? as u64)).max()
    }

    pub fn misfits(&self) -> Vec<Finding> {
        let gap = self.missing_part().map(|what| {
            let message = format!("a part is missing from `ctx-bins`: {what}");
            Finding::error(Code::ArtifactIncomplete, message, "List every binary of the model in `ctx-bins`.")
        });
        let inconsistent = |(message, fix)| Finding::error(Code::ArtifactInconsistent, message, fix);
        let others = [self.leaking_mask(), self.cut_logits(), self.differing_encodings()];
        gap.into_iter().chain(others.into_iter().flatten().map(inconsistent)).collect()
    }

    fn missing_part(&self) -> Option<String> {
        let names = self.0.iter().filter_map(|graph| PartName::of(graph));
        let parts: BTreeSet<_> = names.map(|name| (name.number, name.count)).collect();
        let count = parts.iter().map(|&(_, count)| count).max().unwrap_or(0);
        if let Some(part) = (1..=count).find(|&part| !parts.contains(&(part, count))) {
            return Some(format!("no graph is number {part} of {count}"));
        }
        let layer = |it: &TensorReport| it.name.strip_prefix("past_key_")?.split('_').next()?.parse().ok();
        let layers: BTreeSet<usize> = self.tensors().filter_map(layer).collect();
        if let Some(layer) = (0..layers.len()).find(|layer| !layers.contains(layer)) {
            return Some(format!("no graph has layer {layer}"));
        }
        let written: BTreeSet<_> = self.0.iter().flat_map(|graph| &graph.outputs).map(|it| &*it.name).collect();
        let is_entry = |it: &TensorReport| it.name == TOKENS || it.name.contains("embeds");
        match () {
            () if !self.tensors().any(is_entry) => Some(format!("no graph reads `{TOKENS}`")),
            () if !written.contains(LOGITS) => Some(format!("no graph gives `{LOGITS}`")),
            () => None,
        }
    }

    fn leaking_mask(&self) -> Option<(String, &'static str)> {
        let highest = |it: &TensorReport| Some(it.encoding?.real(*it.dtype.integer_range()?.end()));
        let top = self.tensors().filter(|it| it.name == MASK).filter_map(highest).find(|&top| top != 0.0)?;
        let message =
            format!("the encoding of `{MASK}` ends at {top}, which Genie adds to every score that is not masked");
        Some((message, "Give the mask an encoding that ends at exactly 0, and build again."))
    }

    fn cut_logits(&self) -> Option<(String, &'static str)> {
        let rows = |tensor: &TensorReport| {
            tensor.shape.iter().rev().skip(usize::from(tensor.name != TOKENS)).product::<usize>()
        };
        self.0.iter().find_map(|graph| {
            let given = rows(graph.outputs.iter().find(|it| it.name == LOGITS)?);
            let input = |is_wanted: fn(&str) -> bool| graph.inputs.iter().find(|it| is_wanted(&it.name));
            let taken = rows(input(|name| name == MASK).or_else(|| input(is_hidden_state))?);
            let message = format!(
                "`{}` takes {taken} tokens and gives logits for {given}, so Genie reads the wrong row",
                graph.name
            );
            (given < taken).then_some((message, "Export the prompt graph with the logits of every row."))
        })
    }

    fn differing_encodings(&self) -> Option<(String, &'static str)> {
        let mut seen = BTreeMap::new();
        let differs = |it: &&TensorReport| {
            let name = if is_cache(&it.name) { it.name.replace("_out", "_in") } else { it.name.clone() };
            *seen.entry(name).or_insert(it.encoding) != it.encoding
        };
        let tensor = self.tensors().filter(|it| it.name != LOGITS).find(differs)?;
        let message = format!("`{}` has two different encodings, and Genie needs one", tensor.name);
        Some((message, "Take all parts from one build, in which a cache's input and output have the same encoding."))
    }
}
