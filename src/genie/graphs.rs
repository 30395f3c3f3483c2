//! Checks a bundle's graphs against each other, and against what Genie passes to them.

use std::collections::{BTreeMap, BTreeSet};

use hexlift_diag::{Code, Finding};
use hexlift_llm::{COS, LOGITS, MASK, SIN, TOKENS, is_cache, is_hidden_state};

use super::order::PartName;
use crate::artifact::{GraphReport, TensorReport};

pub(super) struct Graphs<'a>(pub Vec<&'a GraphReport>);

impl Graphs<'_> {
    fn tensors(&self) -> impl Iterator<Item = &TensorReport> {
        self.0
            .iter()
            .flat_map(|graph| graph.inputs.iter().chain(&graph.outputs))
    }

    pub fn is_language_model(&self) -> bool {
        self.tensors().any(|tensor| is_cache(&tensor.name)) || self.0.iter().any(|graph| PartName::of(graph).is_some())
    }

    /// The longest last axis of the tensors whose names begin so.
    pub fn width_of(&self, name: &str) -> Option<u64> {
        self.tensors()
            .filter(|tensor| tensor.name.starts_with(name))
            .filter_map(|tensor| Some(*tensor.shape.last()? as u64))
            .max()
    }

    pub fn problems(&self) -> Vec<Finding> {
        let gap = self.missing_part().map(|what| {
            let message = format!("a part is missing from `ctx-bins`: {what}");
            Finding::error(
                Code::ArtifactIncomplete,
                message,
                "List every binary of the model in `ctx-bins`.",
            )
        });
        let inconsistent = |(message, fix)| Finding::error(Code::ArtifactInconsistent, message, fix);
        let others = [
            self.leaking_mask(),
            self.wrapping_angles(),
            self.cut_logits(),
            self.differing_encodings(),
        ];
        gap.into_iter()
            .chain(others.into_iter().flatten().map(inconsistent))
            .collect()
    }

    fn missing_part(&self) -> Option<String> {
        let names = self.0.iter().filter_map(|graph| PartName::of(graph));
        let parts: BTreeSet<_> = names.map(|name| (name.number, name.count)).collect();
        let count = parts.iter().map(|&(_, count)| count).max().unwrap_or(0);
        if let Some(part) = (1..=count).find(|&part| !parts.contains(&(part, count))) {
            return Some(format!("no graph is number {part} of {count}"));
        }
        let layer = |tensor: &TensorReport| tensor.name.strip_prefix("past_key_")?.split('_').next()?.parse().ok();
        let layers: BTreeSet<usize> = self.tensors().filter_map(layer).collect();
        if let Some(layer) = (0..layers.len()).find(|layer| !layers.contains(layer)) {
            return Some(format!("no graph has layer {layer}"));
        }
        let written: BTreeSet<_> = self
            .0
            .iter()
            .flat_map(|graph| &graph.outputs)
            .map(|tensor| &*tensor.name)
            .collect();
        let is_entry = |tensor: &TensorReport| tensor.name == TOKENS || tensor.name.contains("embeds");
        if !self.tensors().any(is_entry) {
            return Some(format!("no graph reads `{TOKENS}`"));
        }
        if !written.contains(LOGITS) {
            return Some(format!("no graph gives `{LOGITS}`"));
        }
        None
    }

    fn leaking_mask(&self) -> Option<(String, &'static str)> {
        let highest = |tensor: &TensorReport| Some(tensor.encoding?.real(*tensor.dtype.integer_range()?.end()));
        let top = self
            .tensors()
            .filter(|tensor| tensor.name == MASK)
            .filter_map(highest)
            .find(|&top| top != 0.0)?;
        let message =
            format!("the encoding of `{MASK}` ends at {top}, which Genie adds to every score that is not masked");
        Some((
            message,
            "Give the mask an encoding that ends at exactly 0, and build again.",
        ))
    }

    /// Genie quantizes cosines and sines without clamping them, so a value beyond the encoding's range wraps around.
    fn wrapping_angles(&self) -> Option<(String, &'static str)> {
        let is_angle = |tensor: &&TensorReport| [COS, SIN].iter().any(|name| tensor.name.ends_with(name));
        self.tensors().filter(is_angle).find_map(|tensor| {
            let (encoding, integers) = (tensor.encoding?, tensor.dtype.integer_range()?);
            // It cuts fractions off, so a value less than one step beyond an end still fits.
            let fits = encoding.real(integers.start() - 1) < -1.0 && encoding.real(integers.end() + 1) > 1.0;
            let message = format!(
                "the encoding of `{}` goes from {} to {}, and Genie turns a value beyond that into its opposite",
                tensor.name,
                encoding.real(*integers.start()),
                encoding.real(*integers.end())
            );
            (!fits).then_some((message, "Give it an encoding that covers -1 to 1, and build again."))
        })
    }

    fn cut_logits(&self) -> Option<(String, &'static str)> {
        let sequence_length = |tensor: &TensorReport| {
            tensor
                .shape
                .iter()
                .rev()
                .skip(usize::from(tensor.name != TOKENS))
                .product::<usize>()
        };
        self.0.iter().find_map(|graph| {
            let given = sequence_length(graph.outputs.iter().find(|tensor| tensor.name == LOGITS)?);
            let input = |is_wanted: fn(&str) -> bool| graph.inputs.iter().find(|tensor| is_wanted(&tensor.name));
            let taken = sequence_length(input(|name| name == MASK).or_else(|| input(is_hidden_state))?);
            let message = format!(
                "`{}` takes {taken} tokens and gives logits for {given}, so Genie reads the wrong row",
                graph.name
            );
            (given < taken).then_some((message, "Export the prompt graph with the logits of every row."))
        })
    }

    fn differing_encodings(&self) -> Option<(String, &'static str)> {
        let mut seen = BTreeMap::new();
        let differs = |tensor: &&TensorReport| {
            let name = if is_cache(&tensor.name) {
                tensor.name.replace("_out", "_in")
            } else {
                tensor.name.clone()
            };
            *seen.entry(name).or_insert(tensor.encoding) != tensor.encoding
        };
        let tensor = self.tensors().filter(|tensor| tensor.name != LOGITS).find(differs)?;
        let message = format!("`{}` has two different encodings, and Genie needs one", tensor.name);
        Some((
            message,
            "Take all parts from one build, in which a cache's input and output have the same encoding.",
        ))
    }
}
