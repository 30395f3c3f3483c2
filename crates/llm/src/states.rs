//! The hidden states of the corpus at a cut, and a call with which to test a compiled part.

use hexlift_compiler::Program;
use hexlift_diag::Result;
use hexlift_ir::Port;
use hexlift_tensor::{Encoding, Tensor};
use serde::{Deserialize, Serialize};

use crate::{
    Config, Corpus, Score, Shape, Tensors,
    contract::{feed, is_cache, token_axis, token_tensor},
};

/// All that a part needs from the parts before it. Each list has a tensor for each window.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HiddenStates {
    /// The hidden states of the calibration set.
    pub(crate) calibration: Vec<Tensor>,
    /// The hidden states of the evaluation set in the float model.
    pub(crate) floats: Vec<Tensor>,
    /// The hidden states of the evaluation set in the simulated quantized model.
    pub(crate) simulated: Vec<Tensor>,
    /// The encoding of the previous part's output.
    pub(crate) encoding: Option<Encoding>,
    /// The score on the evaluation set, after the last part.
    pub score: Option<Score>,
}

impl HiddenStates {
    /// The input of the first part, which is the tokens.
    pub fn of(corpus: &Corpus) -> Self {
        let calibration = corpus.calibration.iter().map(|window| token_tensor(window)).collect();
        let floats: Vec<_> = corpus.evaluation.iter().map(|window| token_tensor(window)).collect();
        Self {
            calibration,
            simulated: floats.clone(),
            floats,
            ..Self::default()
        }
    }

    pub(crate) fn add_score(&mut self, score: Score) {
        self.score = Some(match self.score.take() {
            Some(earlier) => earlier.plus(score),
            None => score,
        });
    }
}

/// One window on its way through a part.
pub(crate) struct Trace {
    pub input: Tensor,
    pub output: Tensor,
    /// The KV cache of the whole window.
    pub cache: Tensors,
}

/// A call of a part's last graph, and what simulation says that it returns.
#[non_exhaustive]
pub struct TestCall {
    /// The inputs, in the graph's order.
    pub inputs: Vec<(String, Tensor)>,
    /// The simulated outputs.
    pub expected: Tensors,
}

impl Trace {
    /// The last call of the window, which has the fullest KV cache.
    pub fn test_call(&self, config: &Config, shape: Shape, program: &Program) -> Result<TestCall> {
        let cached = self.input.shape()[1] - shape.tokens;
        let slice_tokens = |name: &str, tensor: &Tensor, start, count| {
            let axis = if is_cache(name) { token_axis(name) } else { 1 };
            (name.to_owned(), tensor.slice(axis, start, 1, count))
        };
        let past = self
            .cache
            .iter()
            .map(|(name, tensor)| slice_tokens(name, tensor, 0, cached))
            .collect();
        let state = self.input.slice(1, cached, 1, shape.tokens);
        let inputs = feed(program.graph(), &state, &shape.positions(config, cached), &past)?;
        let expected = |port: Port| {
            slice_tokens(
                &port.name,
                self.cache.get(&port.name).unwrap_or(&self.output),
                cached,
                shape.tokens,
            )
        };
        Ok(TestCall {
            inputs: program.inputs().into_iter().map(|port| port.name).zip(inputs).collect(),
            expected: program.outputs().into_iter().map(expected).collect(),
        })
    }
}
