//! What a front end makes of a model.

use hexlift_diag::{Error, ErrorKind, Finding, Result};
use hexlift_tensor::{Encoding, Tensor};

use crate::{
    graph::{Graph, Port},
    ops::Op,
    roles::{self, InputRole},
    value::Value,
};

/// A model as a graph that no pass has changed.
///
/// Nodes that were refused are cut out of the graph, so that later stages can add their refusals to the same list.
#[derive(Clone, Default)]
pub struct Imported {
    /// The graph.
    pub graph: Graph,
    /// The nodes that could not be imported, each with the reason.
    pub refusals: Vec<Finding>,
    /// What may need attention.
    pub warnings: Vec<Finding>,
    /// The weights as the model stores them, which tell it from another training of the same architecture.
    pub weights: Vec<Tensor>,
}

impl From<Graph> for Imported {
    fn from(graph: Graph) -> Self {
        Self {
            graph,
            ..Self::default()
        }
    }
}

impl Imported {
    /// The model's inputs, in order.
    pub fn inputs(&self) -> Vec<Port> {
        self.graph.input_ports()
    }

    /// The model's outputs, in order, if no node was refused.
    pub fn outputs(&self) -> Vec<Port> {
        self.graph.output_ports()
    }

    /// How the model uses each input, which says what values are valid for it.
    pub fn input_roles(&self) -> Vec<InputRole> {
        roles::input_roles(&self.graph)
    }

    /// The encodings that the model, or a file that came with it, prescribes for activations.
    pub fn activation_encodings(&self) -> Vec<Encoding> {
        let encoding = |(value, _)| match self.graph.op(value)? {
            Op::FakeQuant(fake_quant) => Some(fake_quant.0),
            _ => None,
        };
        self.graph.live().into_iter().filter_map(encoding).collect()
    }

    /// For each output that the model itself quantizes, what its integers stand for.
    pub fn output_encodings(&self) -> Vec<Option<Encoding>> {
        let encoding = |(_, output): &(String, Value)| match self.graph.op(self.graph.selected_from(*output))? {
            Op::Quantize(quantize) => Some(quantize.encoding()),
            _ => None,
        };
        self.graph.outputs().iter().map(encoding).collect()
    }

    /// Fails with the refusals, if there are any.
    pub fn check_whole(&self) -> Result<()> {
        if self.refusals.is_empty() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Refused, self.refusals.clone()))
        }
    }

    /// See [`Graph::evaluate`].
    pub fn evaluate(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_whole()?;
        self.graph.evaluate(inputs)
    }

    /// See [`Graph::run`].
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_whole()?;
        self.graph.run(inputs)
    }
}
