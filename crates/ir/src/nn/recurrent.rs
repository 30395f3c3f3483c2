//! LSTM, GRU and RNN, unrolled. The input's part of every step is one large product.

use hexlift_tensor::DType;

use super::{
    activation::{Activation, activate},
    indexing::SequenceLayout,
};
use crate::{
    ensure,
    error::Result,
    graph::Graph,
    ops::{Binary, Real, Unary},
    value::Value,
};

/// What one step computes.
#[derive(Clone, Copy, Debug)]
pub enum Cell {
    /// Elman's cell, with one gate.
    Rnn,
    /// The gates are update, reset and candidate, in that order.
    Gru {
        /// The reset gate multiplies the recurrent product, as in PyTorch, and not the state before it.
        resets_after_product: bool,
    },
    /// The gates are input, output, forget and candidate, in that order.
    Lstm {
        /// The forget gate is one minus the input gate.
        couples_gates: bool,
        /// `[directions, 3 × hidden]`: the weights with which the first three gates see the cell state.
        peepholes: Option<Value>,
        /// The cell state is clipped to this magnitude.
        cell_limit: Option<Real>,
    },
}

impl Cell {
    /// The usual activations of one direction: of the gates, of the candidate, and of an LSTM's output.
    pub fn default_activations(self) -> &'static [Activation] {
        const SIGMOID: Activation = Activation::Core(Unary::Sigmoid);
        const TANH: Activation = Activation::Core(Unary::Tanh);
        match self {
            Self::Rnn => &[TANH],
            Self::Gru { .. } => &[SIGMOID, TANH],
            Self::Lstm { .. } => &[SIGMOID, TANH, TANH],
        }
    }

    fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }
}

/// The order in which a layer reads its sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the first step to the last.
    Forward,
    /// From the last step to the first.
    Reverse,
    /// Forward and in reverse, each with its own weights.
    Bidirectional,
}

impl Direction {
    /// The size of the `directions` axis of the operands and results.
    pub fn count(self) -> usize {
        if self == Self::Bidirectional { 2 } else { 1 }
    }
}

/// The options of [`recurrent`].
#[derive(Clone, Debug)]
pub struct RecurrentParams {
    /// The kind of layer.
    pub cell: Cell,
    /// The order of the steps.
    pub direction: Direction,
    /// The shapes below are time-major. If the layout is batch-major, the batch is the first axis of each.
    pub layout: SequenceLayout,
    /// Replaces [`Cell::default_activations`], for one direction after the other.
    pub activations: Option<Vec<Activation>>,
    /// The input of each gate's activation is clipped to this magnitude.
    pub clip: Option<f32>,
}

/// The operands of [`recurrent`]. An absent bias or initial state is zeros.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentInputs {
    /// `[steps, batch, features]`.
    pub sequence: Value,
    /// `[directions, gates × hidden, features]`.
    pub input_weights: Value,
    /// `[directions, gates × hidden, hidden]`.
    pub recurrent_weights: Value,
    /// `[directions, 2 × gates × hidden]`: the input's bias, then the recurrent one.
    pub biases: Option<Value>,
    /// `[batch]`. Past the end of its sequence a sample gives zeros and keeps its state; an empty one ends in zeros.
    pub lengths: Option<Value>,
    /// `[directions, batch, hidden]`.
    pub initial_hidden: Option<Value>,
    /// An LSTM's initial cell state, in the same shape.
    pub initial_cell: Option<Value>,
}

/// The results of [`recurrent`].
#[derive(Clone, Copy, Debug)]
pub struct RecurrentOutputs {
    /// `[steps, directions, batch, hidden]`: the hidden state after each step.
    pub sequence: Value,
    /// `[directions, batch, hidden]`: the last hidden state.
    pub hidden: Value,
    /// An LSTM's last cell state, in the same shape.
    pub cell: Option<Value>,
}

/// What passes from step to step, as `[batch, hidden]`.
#[derive(Clone, Copy)]
struct State {
    hidden: Value,
    cell: Option<Value>,
}

/// A recurrent layer, unrolled over its steps.
pub fn recurrent(g: &mut Graph, inputs: &RecurrentInputs, params: &RecurrentParams) -> Result<RecurrentOutputs> {
    let batch_axis = params.layout.batch_axis();
    let direction_axis = params.layout.time_axis();
    let directions = params.direction.count();
    let x = g.swap_axes(inputs.sequence, batch_axis, 1)?;
    let [steps, batch, features] = g.dims(x)?;
    let [.., hidden] = g.dims::<3>(inputs.recurrent_weights)?;
    let dtype = g.dtype(x);
    let width = params.cell.gates() * hidden;
    let biases = g.or_zeros(inputs.biases, dtype, &[directions, 2 * width])?;
    let fits = g.shape(inputs.input_weights) == [directions, width, features]
        && g.shape(inputs.recurrent_weights) == [directions, width, hidden]
        && g.shape(biases) == [directions, 2 * width];
    ensure!(fits, "its weights do not fit the input {} and its hidden size", g.ty(x));
    g.workload.check_steps(steps)?;
    let defaults = params.cell.default_activations();
    let activations = params
        .activations
        .clone()
        .unwrap_or_else(|| defaults.repeat(directions));
    ensure!(
        activations.len() >= defaults.len() * directions,
        "it has only {} activations",
        activations.len()
    );
    let is_lstm = matches!(params.cell, Cell::Lstm { .. });
    ensure!(
        is_lstm || inputs.initial_cell.is_none(),
        "only an LSTM has a cell state"
    );
    let rows = g.reshape(x, &[steps * batch, features])?;

    let mut sequences = Vec::new();
    let mut last_states = Vec::new();
    for index in 0..directions {
        let mut matrix = |all: Value| {
            let own = g.at(all, 0, index)?;
            g.swap_axes(own, 0, 1)
        };
        let input_weights = matrix(inputs.input_weights)?;
        let weights = matrix(inputs.recurrent_weights)?;
        let biases = g.at(biases, 0, index)?;
        let input_bias = g.narrow(biases, 0, 0, width)?;
        let bias = g.narrow(biases, 0, width, width)?;
        let projected = g.matmul(rows, input_weights)?;
        let projected = g.add(projected, input_bias)?;
        let layer = Layer {
            params,
            index,
            hidden,
            weights,
            bias,
            activations: &activations[index * defaults.len()..],
        };

        let mut initial = |given: Option<Value>| {
            let own = given.map(|all| g.at(all, direction_axis, index)).transpose()?;
            let state = g.or_zeros(own, dtype, &[batch, hidden])?;
            ensure!(g.shape(state) == [batch, hidden], "an initial state is {}", g.ty(state));
            Ok(state)
        };
        let mut state = State {
            hidden: initial(inputs.initial_hidden)?,
            cell: None,
        };
        if is_lstm {
            state.cell = Some(initial(inputs.initial_cell)?);
        }

        let is_reversed = params.direction == Direction::Reverse || index == 1;
        let mut outputs = Vec::new();
        for done in 0..steps {
            let step = if is_reversed { steps - 1 - done } else { done };
            let before = g.workload.totals;
            let input = g.narrow(projected, 0, step * batch, batch)?;
            let next = layer.step(g, input, state)?;
            if let Some(lengths) = inputs.lengths {
                let is_running = is_running(g, lengths, step)?;
                state = select_state(g, is_running, next, state)?;
                outputs.push(g.keep_where(is_running, next.hidden, 0.0)?);
            } else {
                state = next;
                outputs.push(next.hidden);
            }
            g.workload
                .end_step(before, done, (directions - index) * steps - done - 1)?;
        }
        if is_reversed {
            outputs.reverse();
        }
        if let Some(lengths) = inputs.lengths
            && inputs.initial_hidden.or(inputs.initial_cell).is_some()
        {
            let zeros = g.filled(dtype, &[batch, hidden], 0.0)?;
            let has_steps = is_running(g, lengths, 0)?;
            state = select_state(
                g,
                has_steps,
                state,
                State {
                    hidden: zeros,
                    cell: Some(zeros),
                },
            )?;
        }
        let outputs = g.concat(&outputs, 0)?;
        let outputs = g.reshape(outputs, &[steps, batch, hidden])?;
        sequences.push(g.swap_axes(outputs, batch_axis, 1)?);
        last_states.push(state);
    }
    let hidden_states: Vec<_> = last_states.iter().map(|state| state.hidden).collect();
    let cell_states: Option<Vec<_>> = last_states.iter().map(|state| state.cell).collect();
    Ok(RecurrentOutputs {
        sequence: g.stack(&sequences, direction_axis + 1)?,
        hidden: g.stack(&hidden_states, direction_axis)?,
        cell: cell_states.map(|states| g.stack(&states, direction_axis)).transpose()?,
    })
}

/// `[batch, 1]`: whether each sample's sequence has this step.
fn is_running(g: &mut Graph, lengths: Value, step: usize) -> Result<Value> {
    let lengths = g.cast(lengths, DType::Int64)?;
    let lengths = g.along_axis(lengths, 0, 2)?;
    g.with_scalar(Binary::Greater, lengths, step as f64)
}

fn select_state(g: &mut Graph, condition: Value, then: State, otherwise: State) -> Result<State> {
    let hidden = g.select(condition, then.hidden, otherwise.hidden)?;
    let cell = then
        .cell
        .zip(otherwise.cell)
        .map(|(then, otherwise)| g.select(condition, then, otherwise));
    Ok(State {
        hidden,
        cell: cell.transpose()?,
    })
}

/// What one direction of a layer uses at every step.
struct Layer<'a> {
    params: &'a RecurrentParams,
    /// The position of this direction in the operands.
    index: usize,
    hidden: usize,
    /// The recurrent weights, as `[hidden, gates × hidden]`.
    weights: Value,
    bias: Value,
    activations: &'a [Activation],
}

impl Layer<'_> {
    /// The next state, from the input's part of the gates and the state before.
    fn step(&self, g: &mut Graph, input: Value, state: State) -> Result<State> {
        let hidden = match self.params.cell {
            Cell::Rnn => {
                let feedback = self.feedback(g, state.hidden, 0, 1)?;
                let sum = g.add(input, feedback)?;
                self.activate(g, 0, sum)?
            }
            Cell::Gru { resets_after_product } => self.gru_step(g, input, state.hidden, resets_after_product)?,
            Cell::Lstm {
                couples_gates,
                peepholes,
                cell_limit,
            } => {
                return self.lstm_step(g, input, state, couples_gates, peepholes, cell_limit);
            }
        };
        Ok(State { hidden, cell: None })
    }

    fn gru_step(&self, g: &mut Graph, input: Value, state: Value, resets_after_product: bool) -> Result<Value> {
        let from_input = self.gates(g, input, 0, 2)?;
        let feedback = self.feedback(g, state, 0, 2)?;
        let sums = g.add(from_input, feedback)?;
        let gates = self.activate(g, 0, sums)?;
        let update = self.gates(g, gates, 0, 1)?;
        let reset = self.gates(g, gates, 1, 1)?;
        let feedback = if resets_after_product {
            let feedback = self.feedback(g, state, 2, 1)?;
            g.mul(feedback, reset)?
        } else {
            let kept = g.mul(state, reset)?;
            self.feedback(g, kept, 2, 1)?
        };
        let from_input = self.gates(g, input, 2, 1)?;
        let sum = g.add(from_input, feedback)?;
        let candidate = self.activate(g, 1, sum)?;
        let difference = g.sub(state, candidate)?;
        let kept = g.mul(difference, update)?;
        g.add(candidate, kept)
    }

    fn lstm_step(
        &self,
        g: &mut Graph,
        input: Value,
        state: State,
        couples_gates: bool,
        peepholes: Option<Value>,
        cell_limit: Option<Real>,
    ) -> Result<State> {
        let old_cell = state.cell.expect("an LSTM has a cell state");
        let feedback = self.feedback(g, state.hidden, 0, 4)?;
        let sums = g.add(input, feedback)?;
        let gate = |g: &mut Graph, gate: usize, cell: Value| {
            let Some(peepholes) = peepholes else {
                // All three gates are activated at once; the graph shares the equal nodes.
                let sums = self.gates(g, sums, 0, 3)?;
                let gates = self.activate(g, 0, sums)?;
                return self.gates(g, gates, gate, 1);
            };
            g.dims::<2>(peepholes)?;
            let own_peepholes = g.at(peepholes, 0, self.index)?;
            let peephole = self.gates(g, own_peepholes, gate, 1)?;
            let sum = self.gates(g, sums, gate, 1)?;
            let from_cell = g.mul(cell, peephole)?;
            let sum = g.add(sum, from_cell)?;
            self.activate(g, 0, sum)
        };
        let input_gate = gate(g, 0, old_cell)?;
        let forget_gate = if couples_gates {
            g.affine(input_gate, -1.0, 1.0)?
        } else {
            gate(g, 2, old_cell)?
        };
        let candidate = self.gates(g, sums, 3, 1)?;
        let candidate = self.activate(g, 1, candidate)?;
        let kept = g.mul(forget_gate, old_cell)?;
        let added = g.mul(input_gate, candidate)?;
        let mut cell = g.add(kept, added)?;
        if let Some(Real(limit)) = cell_limit {
            cell = g.unary(Unary::clip(-limit, limit), cell)?;
        }
        let output_gate = gate(g, 1, cell)?;
        let activated = activate(g, cell, self.activations[2])?;
        Ok(State {
            hidden: g.mul(output_gate, activated)?,
            cell: Some(cell),
        })
    }

    /// The columns of `count` gates, from the last axis.
    fn gates(&self, g: &mut Graph, x: Value, first: usize, count: usize) -> Result<Value> {
        g.narrow(x, g.rank(x) - 1, first * self.hidden, count * self.hidden)
    }

    /// The hidden state's part of `count` gates.
    fn feedback(&self, g: &mut Graph, state: Value, first: usize, count: usize) -> Result<Value> {
        let weights = self.gates(g, self.weights, first, count)?;
        let bias = self.gates(g, self.bias, first, count)?;
        let product = g.matmul(state, weights)?;
        g.add(product, bias)
    }

    fn activate(&self, g: &mut Graph, which: usize, mut x: Value) -> Result<Value> {
        if let Some(limit) = self.params.clip {
            x = g.unary(Unary::clip(-limit, limit), x)?;
        }
        activate(g, x, self.activations[which])
    }
}
