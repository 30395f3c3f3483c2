//! The tensors that Genie passes to a graph, and their values.

use std::collections::BTreeMap;

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::{Graph, Port};
use hexlift_tensor::{DType, Tensor};

use crate::Config;

/// The input of the first part.
pub const TOKENS: &str = "input_ids";
/// What is added to the scores.
pub const MASK: &str = "attention_mask";
/// The cosines of the positions.
pub const COS: &str = "position_ids_cos";
pub(crate) const SIN: &str = "position_ids_sin";
/// The output of the last part.
pub const LOGITS: &str = "logits";
/// Below any score. Each layer narrows it to what its own scores need.
pub(crate) const MASKED: f32 = -65_535.0;

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// The size of one of a part's graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The sequence length: the tokens of one call.
    pub tokens: usize,
    /// The context length: those tokens, and the ones in the cache.
    pub context: usize,
}

impl Shape {
    /// The graph for prompts and the one for single tokens. The tokens of a prompt graph are lost to the cache, so they
    /// are at most an eighth of it.
    pub fn usual(context: usize) -> Vec<Self> {
        // With 64, Qualcomm's compiler has no kernel to slice narrow heads.
        let tokens = [128, 32, 16, 8].into_iter().find(|tokens| 8 * tokens <= context).unwrap_or(4);
        vec![Self { tokens, context }, Self { tokens: 1, context }]
    }

    /// Genie orders parts by these names, and up to 2.49 as text, so the number is padded. `part` counts from zero.
    pub fn graph_name(self, part: usize, parts: usize) -> String {
        let kind = if self.tokens == 1 { "token" } else { "prompt" };
        let digits = parts.to_string().len();
        format!("{kind}_ar{}_cl{}_{:0digits$}_of_{parts}", self.tokens, self.context, part + 1)
    }

    pub(crate) fn past(self) -> usize {
        self.context - self.tokens
    }

    /// The mask and the rotations for a call after `cached` tokens.
    pub(crate) fn positions(self, config: &Config, cached: usize) -> Tensors {
        let (Self { tokens, context }, pairs) = (self, config.head_size / 2);
        let is_seen =
            |row: usize, column: usize| column < cached || (self.past()..=self.past() + row).contains(&column);
        let mask = (0..tokens * context).map(|at| if is_seen(at / context, at % context) { 0.0 } else { MASKED });
        let wave = |function: fn(f64) -> f64| {
            let angle = |at: usize| (cached + at / pairs) as f64 * config.rope.frequency(at % pairs, pairs);
            Tensor::from_reals(DType::Float32, &[1, 1, tokens, pairs], (0..tokens * pairs).map(angle).map(function))
        };
        let all =
            [(MASK, Tensor::from_f32(&[1, 1, tokens, context], mask)), (COS, wave(f64::cos)), (SIN, wave(f64::sin))];
        all.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).collect()
    }
}

/// Whether it holds keys or values.
pub fn is_cache(name: &str) -> bool {
    name.starts_with("past_key_") || name.starts_with("past_value_")
}

/// Whether it is the tensor that flows through the parts: the tokens, a hidden state or the logits.
pub fn is_hidden_state(name: &str) -> bool {
    !is_cache(name) && ![MASK, COS, SIN].contains(&name)
}

/// The axis of a cache along which its tokens lie.
pub(crate) fn token_axis(name: &str) -> usize {
    if name.starts_with("past_key_") { 3 } else { 2 }
}

pub(crate) fn token_tensor(tokens: &[u32]) -> Tensor {
    Tensor::from_integers(DType::Int32, &[1, tokens.len()], tokens.iter().map(|&token| token.into()))
}

/// `first` followed by `second` along an axis, and then zeros up to `length`.
pub(crate) fn joined(first: &Tensor, second: Option<&Tensor>, axis: usize, length: usize) -> Tensor {
    let mut shape = first.shape().to_vec();
    shape[axis] = length;
    let (outer, line) = (shape[..axis].iter().product::<usize>(), shape[axis..].iter().product::<usize>());
    let (mut values, mut offset) = (vec![0.0; outer * line], 0);
    for part in [first].into_iter().chain(second).map(Tensor::floats).filter(|it| !it.is_empty()) {
        let width = part.len() / outer;
        values
            .chunks_mut(line)
            .zip(part.chunks(width))
            .for_each(|(to, from)| to[offset..][..width].copy_from_slice(from));
        offset += width;
    }
    Tensor::from_vec(&shape, values)
}

/// A graph's inputs, in order. `cache` has the keys and values so far under the names of the outputs.
pub(crate) fn feed(graph: &Graph, state: &Tensor, positions: &Tensors, cache: &Tensors) -> Result<Vec<Tensor>> {
    let tensor = |port: Port| {
        let (name, shape) = (&port.name, &port.ty.shape);
        let tensor = match cache.get(&name.replace("_in", "_out")) {
            Some(past) if is_cache(name) => joined(past, None, token_axis(name), shape[token_axis(name)]),
            _ if is_cache(name) => Tensor::scalar(DType::Float32, 0.0).broadcast(shape),
            _ => positions.get(name).unwrap_or(state).clone(),
        };
        if tensor.shape() == shape {
            return Ok(tensor.cast(port.ty.dtype));
        }
        Err(broken(format!("`{name}` has the shape {shape:?}, where Genie passes {:?}", tensor.shape())))
    };
    graph.input_ports().into_iter().map(tensor).collect()
}

/// The hidden state that a graph puts out, and its new keys and values.
pub(crate) fn sort_outputs(graph: &Graph, outputs: Vec<Tensor>) -> (Tensor, Tensors) {
    let named = graph.output_ports().into_iter().map(|port| port.name).zip(outputs);
    let (cache, mut states): (Tensors, Tensors) = named.partition(|(name, _)| is_cache(name));
    (states.pop_first().expect("every part has one").1, cache)
}

pub(crate) fn broken(why: String) -> Error {
    let fix = "Export the model with the names and shapes that docs/llm.md lists.";
    Error::refused(Code::LlmUnsupported, format!("the export does not follow Genie's contract: {why}"), fix)
}
