//! LSTM, GRU and RNN, unrolled. The input's share of every step is one large product.

use hexlift_ir::{
    Graph, NodeError, Result, Value, ensure,
    ops::{Binary, Unary},
};
use hexlift_tensor::DType;

use super::{Family, Import::Many};
use crate::onnx::node::Node;

pub(super) const OPERATORS: Family = &[
    ("GRU", Many(|g, n| unroll(g, n, &GRU))),
    ("LSTM", Many(|g, n| unroll(g, n, &LSTM))),
    ("RNN", Many(|g, n| unroll(g, n, &RNN))),
];

/// Returns how many steps that makes with the loops around the node.
pub(in crate::onnx) fn check_steps(g: &Graph, steps: usize) -> Result<u64> {
    if steps == 0 {
        return Err(NodeError::unsupported("it takes no steps", "Give it a sequence that is not empty."));
    }
    g.workload.check_steps(steps)
}

type Step = fn(&mut Graph, &Direction, Value, &[Value]) -> Result<Vec<Value>>;

struct Cell {
    gates: usize,
    states: usize,
    activations: &'static [&'static str],
    /// The next states, from the input's share of the gates and the states before.
    step: Step,
}

const RNN: Cell = Cell { gates: 1, states: 1, activations: &["Tanh"], step: rnn_step };
const GRU: Cell = Cell { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gru_step };
const LSTM: Cell = Cell { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm_step };

#[derive(Clone, Copy)]
enum Activation {
    Plain(Unary),
    HardSigmoid { slope: f32, offset: f32 },
    LeakyRelu { slope: f32 },
}

impl Activation {
    fn apply(self, g: &mut Graph, x: Value) -> Result<Value> {
        match self {
            Self::Plain(function) => g.unary(function, x),
            Self::HardSigmoid { slope, offset } => {
                g.line(x, slope.into(), offset.into()).and_then(|line| g.unary(Unary::clip(0.0, 1.0), line))
            }
            Self::LeakyRelu { slope } => g.with_scalar(Binary::PRelu, x, slope.into()),
        }
    }
}

/// Each activation that has parameters takes the next of the lists.
fn activations(node: &Node, cell: &Cell, directions: usize) -> Result<Vec<Activation>> {
    let usual = || cell.activations.repeat(directions).into_iter().map(String::from).collect();
    let names = node.strings("activations")?.unwrap_or_else(usual);
    ensure!(names.len() >= cell.activations.len() * directions, "it has only {} activations", names.len());
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().into_iter();
    let activation = |name: &String| match name.to_lowercase().as_str() {
        "relu" => Ok(Activation::Plain(Unary::RELU)),
        "sigmoid" => Ok(Activation::Plain(Unary::Sigmoid)),
        "tanh" => Ok(Activation::Plain(Unary::Tanh)),
        "hardsigmoid" => {
            Ok(Activation::HardSigmoid { slope: alphas.next().unwrap_or(0.2), offset: betas.next().unwrap_or(0.5) })
        }
        "leakyrelu" => Ok(Activation::LeakyRelu { slope: alphas.next().unwrap_or(0.01) }),
        _ => Err(NodeError::unsupported(
            format!("the activation {name} is not supported"),
            "Use Sigmoid, Tanh, Relu, HardSigmoid or LeakyRelu.",
        )),
    };
    names.iter().map(activation).collect()
}

/// What one direction of a layer uses at every step.
struct Direction<'a> {
    node: &'a Node<'a>,
    index: usize,
    hidden: usize,
    /// `[hidden, gates × hidden]`.
    weights: Value,
    bias: Value,
    activations: &'a [Activation],
}

impl Direction<'_> {
    /// The columns of `count` gates, from the last axis.
    fn gates(&self, g: &mut Graph, x: Value, first: usize, count: usize) -> Result<Value> {
        g.narrow(x, g.rank(x) - 1, first * self.hidden, count * self.hidden)
    }

    /// The state's share of some gates.
    fn feedback(&self, g: &mut Graph, state: Value, first: usize, count: usize) -> Result<Value> {
        let (weights, bias) = (self.gates(g, self.weights, first, count)?, self.gates(g, self.bias, first, count)?);
        g.matmul(state, weights).and_then(|product| g.add(product, bias))
    }

    fn activate(&self, g: &mut Graph, which: usize, mut x: Value) -> Result<Value> {
        if let Some(limit) = self.node.optional_float("clip")? {
            x = g.unary(Unary::clip(-limit, limit), x)?;
        }
        self.activations[which].apply(g, x)
    }
}

fn rnn_step(g: &mut Graph, layer: &Direction, input: Value, states: &[Value]) -> Result<Vec<Value>> {
    let sum = layer.feedback(g, states[0], 0, 1).and_then(|feedback| g.add(input, feedback))?;
    Ok(vec![layer.activate(g, 0, sum)?])
}

/// The gates are update, reset and candidate.
fn gru_step(g: &mut Graph, layer: &Direction, input: Value, states: &[Value]) -> Result<Vec<Value>> {
    let (state, switches) = (states[0], layer.gates(g, input, 0, 2)?);
    let switches = layer.feedback(g, state, 0, 2).and_then(|feedback| g.add(switches, feedback))?;
    let switches = layer.activate(g, 0, switches)?;
    let (update, reset) = (layer.gates(g, switches, 0, 1)?, layer.gates(g, switches, 1, 1)?);
    let feedback = match layer.node.flag("linear_before_reset", false)? {
        true => layer.feedback(g, state, 2, 1).and_then(|feedback| g.mul(feedback, reset))?,
        false => g.mul(state, reset).and_then(|kept| layer.feedback(g, kept, 2, 1))?,
    };
    let sum = layer.gates(g, input, 2, 1).and_then(|input| g.add(input, feedback))?;
    let candidate = layer.activate(g, 1, sum)?;
    let kept = g.sub(state, candidate).and_then(|gap| g.mul(gap, update))?;
    Ok(vec![g.add(candidate, kept)?])
}

/// The gates are input, output, forget and candidate.
fn lstm_step(g: &mut Graph, layer: &Direction, input: Value, states: &[Value]) -> Result<Vec<Value>> {
    let sums = layer.feedback(g, states[0], 0, 4).and_then(|feedback| g.add(input, feedback))?;
    let switch = |g: &mut Graph, gate: usize, memory: Value| {
        let Some(peepholes) = layer.node.optional(7) else {
            // All three at once; the graph shares the equal nodes.
            let switches = layer.gates(g, sums, 0, 3).and_then(|sums| layer.activate(g, 0, sums))?;
            return layer.gates(g, switches, gate, 1);
        };
        g.dims::<2>(peepholes)?;
        let peephole = g.at(peepholes, 0, layer.index).and_then(|own| layer.gates(g, own, gate, 1))?;
        let (sum, glimpse) = (layer.gates(g, sums, gate, 1)?, g.mul(memory, peephole)?);
        g.add(sum, glimpse).and_then(|sum| layer.activate(g, 0, sum))
    };
    let (admit, is_coupled) = (switch(g, 0, states[1])?, layer.node.flag("input_forget", false)?);
    let keep = if is_coupled { g.line(admit, -1.0, 1.0)? } else { switch(g, 2, states[1])? };
    let candidate = layer.gates(g, sums, 3, 1).and_then(|sum| layer.activate(g, 1, sum))?;
    let (kept, added) = (g.mul(keep, states[1])?, g.mul(admit, candidate)?);
    let memory = g.add(kept, added)?;
    let (show, shown) = (switch(g, 1, memory)?, layer.activations[2].apply(g, memory)?);
    Ok(vec![g.mul(show, shown)?, memory])
}

fn unroll(g: &mut Graph, node: &Node, cell: &Cell) -> Result<Vec<Value>> {
    let ways: [(&str, &[bool]); 3] = [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (ways, batch_axis) = (node.choice("direction", &ways)?, usize::from(!node.flag("layout", false)?));
    let (x, weights, recurrence) = (g.swap_axes(node.input(0)?, batch_axis, 1)?, node.input(1)?, node.input(2)?);
    let ([steps, batch, features], [.., hidden], dtype) = (g.dims(x)?, g.dims::<3>(recurrence)?, g.dtype(x));
    let width = cell.gates * hidden;
    let biases = node.optional(3).map_or_else(|| g.filled(dtype, &[ways.len(), 2 * width], 0.0), Ok)?;
    let fits = g.shape(weights) == [ways.len(), width, features]
        && g.shape(recurrence) == [ways.len(), width, hidden]
        && g.shape(biases) == [ways.len(), 2 * width]
        && node.int("hidden_size")?.is_none_or(|size| size == hidden as i64);
    ensure!(fits, "its weights do not fit the input {} and its hidden size", g.ty(x));
    check_steps(g, steps)?;
    let (activations, rows) = (activations(node, cell, ways.len())?, g.reshape(x, &[steps * batch, features])?);

    let mut results = vec![Vec::new(); 1 + cell.states];
    for (index, &is_reversed) in ways.iter().enumerate() {
        let mut matrix = |all: Value| g.at(all, 0, index).and_then(|own| g.swap_axes(own, 0, 1));
        let (input_weights, weights, biases) = (matrix(weights)?, matrix(recurrence)?, g.at(biases, 0, index)?);
        let (input_bias, bias) = (g.narrow(biases, 0, 0, width)?, g.narrow(biases, 0, width, width)?);
        let inputs = g.matmul(rows, input_weights).and_then(|product| g.add(product, input_bias))?;
        let activations = &activations[index * cell.activations.len()..];
        let layer = Direction { node, index, hidden, weights, bias, activations };
        let initial = |state: usize| {
            let given = node.optional(5 + state).map(|all| g.at(all, 1 - batch_axis, index));
            let state = given.unwrap_or_else(|| g.filled(dtype, &[batch, hidden], 0.0))?;
            ensure!(g.shape(state) == [batch, hidden], "an initial state is {}", g.ty(state));
            Ok(state)
        };
        let mut states = (0..cell.states).map(initial).collect::<Result<Vec<_>>>()?;
        let mut outputs = vec![x; steps];
        for count in 0..steps {
            let (step, before) = (if is_reversed { steps - 1 - count } else { count }, g.workload.totals);
            let input = g.narrow(inputs, 0, step * batch, batch)?;
            let next = (cell.step)(g, &layer, input, &states)?;
            (outputs[step], states) = within_lengths(g, node.optional(4), step, next, &states)?;
            g.workload.end_step(before, count, (ways.len() - index) * steps - count - 1)?;
        }
        // An empty sequence leaves zeros, as in ONNX Runtime.
        if node.optional(5).or(node.optional(6)).is_some() {
            let zeros = vec![g.filled(dtype, &[batch, hidden], 0.0)?; cell.states];
            (_, states) = within_lengths(g, node.optional(4), 0, states, &zeros)?;
        }
        let outputs = g.concat(&outputs, 0).and_then(|rows| g.reshape(rows, &[steps, batch, hidden]))?;
        let found = [g.swap_axes(outputs, batch_axis, 1)?].into_iter().chain(states);
        results.iter_mut().zip(found).for_each(|(of_ways, value)| of_ways.push(value));
    }
    let way_axis = |output: usize| usize::from(output == 0) + 1 - batch_axis;
    results.iter().enumerate().map(|(output, of_ways)| g.stack(of_ways, way_axis(output))).collect()
}

/// A step's output and states. Past the end of its sequence a sample gives zeros, and keeps its states.
fn within_lengths(
    g: &mut Graph,
    lengths: Option<Value>,
    step: usize,
    next: Vec<Value>,
    before: &[Value],
) -> Result<(Value, Vec<Value>)> {
    let Some(lengths) = lengths else { return Ok((next[0], next)) };
    let lengths = g.cast(lengths, DType::Int64).and_then(|lengths| g.along_axis(lengths, 0, 2))?;
    let is_within = g.with_scalar(Binary::Greater, lengths, step as f64)?;
    let states = next.iter().zip(before).map(|(&next, &before)| g.select(is_within, next, before));
    let states = states.collect::<Result<_>>()?;
    Ok((g.keep_where(is_within, next[0], 0.0)?, states))
}
