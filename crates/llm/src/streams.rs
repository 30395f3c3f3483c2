//! The activations of the corpus at a cut, and a call with which to test a compiled part.

use hexlift_compiler::{Program, Scale};
use hexlift_diag::Result;
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::{
    Config, Corpus, Score, Shape, Tensors,
    contract::{feed, is_cache, token_axis, token_tensor},
};

/// All that a part needs from the parts before it. Each list has a tensor for each window.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Streams {
    pub(crate) calibration: Vec<Tensor>,
    /// The trial text in the model as it was published.
    pub(crate) floats: Vec<Tensor>,
    /// The same with all roundings.
    pub(crate) simulated: Vec<Tensor>,
    /// How the part before holds its result.
    pub(crate) scale: Option<Scale>,
    /// Of the trial text, after the last part.
    pub score: Option<Score>,
}

impl Streams {
    /// Before the first part.
    pub fn of(corpus: &Corpus) -> Self {
        let [calibration, floats] =
            [&corpus.calibration, &corpus.trial].map(|all| Vec::from_iter(all.iter().map(|it| token_tensor(it))));
        Self { calibration, simulated: floats.clone(), floats, ..Self::default() }
    }
}

/// One window on its way through a part.
pub(crate) struct Passage {
    pub input: Tensor,
    pub output: Tensor,
    /// The keys and values of the whole window.
    pub cache: Tensors,
}

/// A call of a part's last graph, and what simulation says that it returns.
#[non_exhaustive]
pub struct Probe {
    /// In the graph's order.
    pub inputs: Vec<(String, Tensor)>,
    /// The outputs.
    pub expected: Tensors,
}

impl Passage {
    /// The last call of the window, which has the most in its cache.
    pub fn probe(&self, config: &Config, shape: Shape, program: &Program) -> Result<Probe> {
        let cached = self.input.shape()[1] - shape.rows;
        let rows = |name: &str, tensor: &Tensor, start, count| {
            (name.to_owned(), tensor.slice(if is_cache(name) { token_axis(name) } else { 1 }, start, 1, count))
        };
        let past = self.cache.iter().map(|(name, tensor)| rows(name, tensor, 0, cached)).collect();
        let stream = self.input.slice(1, cached, 1, shape.rows);
        let inputs = feed(program, &stream, &shape.positions(config, cached), &past)?;
        let expected = |port: hexlift_compiler::Port| {
            rows(&port.name, self.cache.get(&port.name).unwrap_or(&self.output), cached, shape.rows)
        };
        Ok(Probe {
            inputs: program.inputs().into_iter().map(|port| port.name).zip(inputs).collect(),
            expected: program.outputs().into_iter().map(expected).collect(),
        })
    }
}
