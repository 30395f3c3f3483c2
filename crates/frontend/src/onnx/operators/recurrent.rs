//! LSTM, GRU and RNN.

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    nn::{self, Activation, Cell, Direction, SequenceLayout},
    ops::Unary,
};

use super::{Family, Import::Many};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    ("GRU", Many(gru)),
    ("LSTM", Many(lstm)),
    ("RNN", Many(|g, n| layer(g, n, Cell::Rnn, None))),
];

fn gru(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    layer(
        g,
        node,
        Cell::Gru {
            resets_after_product: node.flag("linear_before_reset", false)?,
        },
        None,
    )
}

fn lstm(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    let cell = Cell::Lstm {
        couples_gates: node.flag("input_forget", false)?,
        peepholes: node.optional(7),
        cell_limit: None,
    };
    layer(g, node, cell, node.optional(6))
}

fn layer(g: &mut Graph, node: &Node, cell: Cell, initial_cell: Option<Value>) -> Result<Vec<Value>> {
    let directions = [
        ("forward", Direction::Forward),
        ("reverse", Direction::Reverse),
        ("bidirectional", Direction::Bidirectional),
    ];
    let params = nn::RecurrentParams {
        cell,
        direction: node.choice("direction", &directions)?,
        layout: if node.flag("layout", false)? {
            SequenceLayout::BatchMajor
        } else {
            SequenceLayout::TimeMajor
        },
        activations: activations(node)?,
        clip: node.optional_float("clip")?,
    };
    let inputs = nn::RecurrentInputs {
        sequence: node.input(0)?,
        input_weights: node.input(1)?,
        recurrent_weights: node.input(2)?,
        biases: node.optional(3),
        lengths: node.optional(4),
        initial_hidden: node.optional(5),
        initial_cell,
    };
    let [.., hidden] = g.dims::<3>(inputs.recurrent_weights)?;
    ensure!(
        node.int("hidden_size")?.is_none_or(|size| size == hidden as i64),
        "its weights do not fit its hidden size"
    );
    let outputs = nn::recurrent(g, &inputs, &params)?;
    Ok([outputs.sequence, outputs.hidden]
        .into_iter()
        .chain(outputs.cell)
        .collect())
}

/// Each activation that has parameters takes the next of the lists.
fn activations(node: &Node) -> Result<Option<Vec<Activation>>> {
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().into_iter();
    let activation = |name: &String| match name.to_lowercase().as_str() {
        "relu" => Ok(Activation::Core(Unary::RELU)),
        "sigmoid" => Ok(Activation::Core(Unary::Sigmoid)),
        "tanh" => Ok(Activation::Core(Unary::Tanh)),
        "hardsigmoid" => Ok(Activation::HardSigmoid {
            slope: alphas.next().unwrap_or(0.2),
            offset: betas.next().unwrap_or(0.5),
        }),
        "leakyrelu" => Ok(Activation::LeakyRelu(alphas.next().unwrap_or(0.01))),
        _ => Err(NodeError::unsupported(
            format!("the activation {name} is not supported"),
            "Use Sigmoid, Tanh, Relu, HardSigmoid or LeakyRelu.",
        )),
    };
    node.strings("activations")?
        .map(|names| names.iter().map(activation).collect())
        .transpose()
}
