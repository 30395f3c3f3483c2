//! The tensors that Genie passes to a graph, and their values.

use std::collections::BTreeMap;

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::{Graph, Port};
use hexlift_tensor::{DType, Tensor};
use serde::Serialize;

use crate::Config;

/// The input of a first part that looks the embedding up itself.
pub const TOKENS: &str = "input_ids";
/// The input of a first part for which Genie looks it up.
pub const EMBEDDINGS: &str = "inputs_embeds";
/// The additive attention mask.
pub const MASK: &str = "attention_mask";
/// RoPE's cosines for the positions of a call.
pub const COS: &str = "position_ids_cos";
/// The name of the input with RoPE's sines.
pub const SIN: &str = "position_ids_sin";
/// What comes before those two names for the second RoPE, which layers with a sliding window may have.
pub(crate) const LOCAL: &str = "swa_";
/// The output of the last part.
pub const LOGITS: &str = "logits";
/// The mask's value for a hidden position. Each layer narrows it to what its own attention scores need.
pub(crate) const MASKED: f32 = -65_535.0;

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// The size of one of a part's graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Shape {
    /// The sequence length: the tokens of one call.
    pub tokens: usize,
    /// The context length: those tokens, and the ones in the cache.
    pub context: usize,
}

impl Shape {
    /// The shapes of a prefill (prompt) graph and of a decode (token) graph for each context length, in ascending order.
    /// The prefill graph's sequence length is lost to the KV cache, so it is at most an eighth of the longest context,
    /// and a quarter of the shortest.
    pub fn prefill_and_decode(contexts: &[usize]) -> Vec<Self> {
        let most = (contexts[contexts.len() - 1] / 8).min(contexts[0] / 4);
        // With 64, Qualcomm's compiler has no kernel to slice narrow heads.
        let prefill = [128, 32, 16, 8].into_iter().find(|&tokens| tokens <= most).unwrap_or(4);
        let both = |&context| [prefill, 1].map(|tokens| Self { tokens, context });
        contexts.iter().flat_map(both).collect()
    }

    /// Genie orders parts by these names, and up to 2.49 as text, so the number is padded. `part` counts from zero.
    pub fn graph_name(self, part: usize, parts: usize) -> String {
        let kind = if self.tokens == 1 { "token" } else { "prompt" };
        let digits = parts.to_string().len();
        format!(
            "{kind}_ar{}_cl{}_{:0digits$}_of_{parts}",
            self.tokens,
            self.context,
            part + 1
        )
    }

    /// The length of the KV cache that the graph takes.
    pub(crate) fn past(self) -> usize {
        self.context - self.tokens
    }

    /// The causal mask and RoPE's cosines and sines, for a call after `cached` tokens.
    pub(crate) fn positions(self, config: &Config, cached: usize) -> Tensors {
        let Self { tokens, context } = self;
        let is_visible = |query: usize, key: usize| key < cached || (self.past()..=self.past() + query).contains(&key);
        let mask = (0..tokens * context).map(|at| {
            if is_visible(at / context, at % context) {
                0.0
            } else {
                MASKED
            }
        });

        let mut tensors = Tensors::from([(MASK.to_owned(), Tensor::from_f32(&[1, 1, tokens, context], mask))]);
        let local = config.local_rope.iter().map(|rope| (LOCAL, rope));
        for (prefix, rope) in local.chain([("", &config.rope)]) {
            let pairs = rope.pairs;
            let angles = (0..tokens * pairs).map(|at| (cached + at / pairs) as f64 * rope.frequency(at % pairs));
            let table = |function: fn(f64) -> f64| {
                Tensor::from_reals(DType::Float32, &[1, 1, tokens, pairs], angles.clone().map(function))
            };
            tensors.insert(format!("{prefix}{COS}"), table(f64::cos));
            tensors.insert(format!("{prefix}{SIN}"), table(f64::sin));
        }
        tensors
    }
}

/// Whether a tensor is part of the KV cache.
pub fn is_cache(name: &str) -> bool {
    name.starts_with("past_key_") || name.starts_with("past_value_")
}

/// Whether a tensor is the one that flows through the parts: the tokens, a hidden state or the logits.
pub fn is_hidden_state(name: &str) -> bool {
    !is_cache(name) && ![MASK, COS, SIN].contains(&name.trim_start_matches(LOCAL))
}

/// The sequence axis of a KV cache tensor.
pub(crate) fn token_axis(name: &str) -> usize {
    if name.starts_with("past_key_") { 3 } else { 2 }
}

pub(crate) fn token_tensor(tokens: &[u32]) -> Tensor {
    Tensor::from_integers(
        DType::Int32,
        &[1, tokens.len()],
        tokens.iter().map(|&token| token.into()),
    )
}

/// `first` followed by `second` along an axis, and then zeros up to `length`.
pub(crate) fn concat_padded(first: &Tensor, second: Option<&Tensor>, axis: usize, length: usize) -> Tensor {
    let mut shape = first.shape().to_vec();
    shape[axis] = length;
    let rows: usize = shape[..axis].iter().product();
    let row_length: usize = shape[axis..].iter().product();
    let mut values = vec![0.0; rows * row_length];
    let mut offset = 0;
    for part in [first]
        .into_iter()
        .chain(second)
        .map(Tensor::floats)
        .filter(|part| !part.is_empty())
    {
        let width = part.len() / rows;
        for (row, source) in values.chunks_mut(row_length).zip(part.chunks(width)) {
            row[offset..][..width].copy_from_slice(source);
        }
        offset += width;
    }
    Tensor::from_vec(&shape, values)
}

/// A graph's inputs, in order. `cache` has the KV cache so far under the names of the outputs.
pub(crate) fn feed(graph: &Graph, state: &Tensor, positions: &Tensors, cache: &Tensors) -> Result<Vec<Tensor>> {
    let tensor = |port: Port| {
        let name = &port.name;
        let shape = &port.ty.shape;
        let tensor = match cache.get(&name.replace("_in", "_out")) {
            Some(past) if is_cache(name) => concat_padded(past, None, token_axis(name), shape[token_axis(name)]),
            _ if is_cache(name) => Tensor::scalar(DType::Float32, 0.0).broadcast(shape),
            _ => positions.get(name).unwrap_or(state).clone(),
        };
        if tensor.shape() == shape {
            return Ok(tensor.cast(port.ty.dtype));
        }
        Err(contract_violation(format!(
            "`{name}` has the shape {shape:?}, where Genie passes {:?}",
            tensor.shape()
        )))
    };
    graph.input_ports().into_iter().map(tensor).collect()
}

/// Splits a graph's outputs into the hidden state and the new entries of the KV cache.
pub(crate) fn sort_outputs(graph: &Graph, outputs: Vec<Tensor>) -> (Tensor, Tensors) {
    let named = graph.output_ports().into_iter().map(|port| port.name).zip(outputs);
    let (cache, mut states): (Tensors, Tensors) = named.partition(|(name, _)| is_cache(name));
    (states.pop_first().expect("every part has one").1, cache)
}

pub(crate) fn contract_violation(why: String) -> Error {
    let fix = "Export the model with the names and shapes that docs/llm.md lists.";
    Error::refused(
        Code::LlmUnsupported,
        format!("the export does not follow Genie's contract: {why}"),
        fix,
    )
}
