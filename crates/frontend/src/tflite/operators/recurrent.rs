//! The LSTM that Keras converts to. Its other recurrent layers become loops.

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    nn::{self, Activation, Cell, SequenceLayout},
    ops::{Real, Unary},
};

use super::{Family, Import::One};
use crate::tflite::{
    node::{Node, Operand},
    tensors::is_quantized,
};

pub(super) const OPERATORS: Family = &[("UNIDIRECTIONAL_SEQUENCE_LSTM", One(lstm))];

/// The first of four inputs, for the input gate, the forget gate, the candidate and the output gate.
const INPUT_WEIGHTS: usize = 1;
const RECURRENT_WEIGHTS: usize = 5;
const BIASES: usize = 12;
/// The hidden state and the cell state.
const STATES: [usize; 2] = [18, 19];

/// Peepholes, a projection and layer norms are further inputs, which are left unread and so refused.
fn lstm(g: &mut Graph, node: &Node) -> Result<Value> {
    // The first applies only to a projection, and the second to LiteRT's integer kernels.
    node.ignore("proj_clip");
    node.ignore("asymmetric_quantize_inputs");
    node.choice("diagonal_recurrent_tensors", &[()])?;
    if is_quantized(node.input_info(0)?) {
        let reason = "its activations are integers, and hexlift does not read the scales of its gates";
        return Err(NodeError::unsupported(
            reason,
            "Compile the float model, and let hexlift quantize it.",
        ));
    }
    let is_state = |&index: &usize| matches!(node.operand(index), Some(Operand::State));
    ensure!(STATES.iter().all(is_state), "its states are not variables");
    let functions = [
        None,
        Some(Unary::RELU),
        None,
        Some(Unary::clip(0.0, 6.0)),
        Some(Unary::Tanh),
    ];
    let function = node.choice("fused_activation_function", &functions)?;
    let function = function.ok_or_else(|| NodeError::invalid("its activation is not tanh or a ReLU"))?;

    // The builder's order is input, output, forget and candidate.
    let mut gates = |first: usize| {
        let parts = [0, 3, 1, 2].into_iter().map(|gate| node.input(first + gate));
        let joined = g.concat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
        g.unsqueeze(joined, 0)
    };
    let (input_weights, recurrent_weights, biases) = (gates(INPUT_WEIGHTS)?, gates(RECURRENT_WEIGHTS)?, gates(BIASES)?);
    let no_biases = g.filled(g.dtype(biases), &g.shape(biases), 0.0)?;
    let inputs = nn::RecurrentInputs {
        sequence: node.input(0)?,
        input_weights,
        recurrent_weights,
        biases: Some(g.concat(&[biases, no_biases], 1)?),
        lengths: None,
        initial_hidden: None,
        initial_cell: None,
    };

    let is_time_major = node.flag("time_major");
    let time_axis = usize::from(!is_time_major);
    let steps = g.dims::<3>(inputs.sequence)?[time_axis];
    // With tanh the cell grows by less than 1 in each step.
    let can_be_reached = |limit: &f32| *limit > 0.0 && (function != Unary::Tanh || *limit < steps as f32);
    let params = nn::RecurrentParams {
        cell: Cell::Lstm {
            couples_gates: false,
            peepholes: None,
            cell_limit: Some(node.float("cell_clip")?).filter(can_be_reached).map(Real),
        },
        direction: nn::Direction::Forward,
        layout: if is_time_major {
            SequenceLayout::TimeMajor
        } else {
            SequenceLayout::BatchMajor
        },
        activations: Some([Unary::Sigmoid, function, function].map(Activation::Core).to_vec()),
        clip: None,
    };
    let outputs = nn::recurrent(g, &inputs, &params)?;
    g.squeeze(outputs.sequence, &[time_axis + 1])
}
