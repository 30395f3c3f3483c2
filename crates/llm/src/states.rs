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
    pub(crate) calibration: Vec<Tensor>,
    /// The evaluation text in the model as it was published.
    pub(crate) floats: Vec<Tensor>,
    /// The evaluation text in the quantized model.
    pub(crate) simulated: Vec<Tensor>,
    /// The encoding in which the part before gives its result.
    pub(crate) encoding: Option<Encoding>,
    /// The score on the evaluation text, after the last part.
    pub score: Option<Score>,
}

impl HiddenStates {
    /// Before the first part.
    pub fn of(corpus: &Corpus) -> Self {
        let [calibration, floats] =
            [&corpus.calibration, &corpus.evaluation].map(|all| Vec::from_iter(all.iter().map(|it| token_tensor(it))));
        Self { calibration, simulated: floats.clone(), floats, ..Self::default() }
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
    /// The keys and values of the whole window.
    pub cache: Tensors,
}

/// A call of a part's last graph, and what simulation says that it returns.
#[non_exhaustive]
pub struct TestCall {
    /// In the graph's order.
    pub inputs: Vec<(String, Tensor)>,
    /// The outputs.
    pub expected: Tensors,
}

impl Trace {
    /// The last call of the window, which has the most in its cache.
    pub fn test_call(&self, config: &Config, shape: Shape, program: &Program) -> Result<TestCall> {
        let cached = self.input.shape()[1] - shape.tokens;
        let rows = |name: &str, tensor: &Tensor, start, count| {
            (name.to_owned(), tensor.slice(if is_cache(name) { token_axis(name) } else { 1 }, start, 1, count))
        };
        let past = self.cache.iter().map(|(name, tensor)| rows(name, tensor, 0, cached)).collect();
        let state = self.input.slice(1, cached, 1, shape.tokens);
        let inputs = feed(program.graph(), &state, &shape.positions(config, cached), &past)?;
        let expected =
            |port: Port| rows(&port.name, self.cache.get(&port.name).unwrap_or(&self.output), cached, shape.tokens);
        Ok(TestCall {
            inputs: program.inputs().into_iter().map(|port| port.name).zip(inputs).collect(),
            expected: program.outputs().into_iter().map(expected).collect(),
        })
    }
}
