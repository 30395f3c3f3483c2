//! Control flow. The NPU has none, so branches are chosen or merged, and loops unrolled.

use std::collections::{HashMap, HashSet};

use hexlift_diag::Code;
use hexlift_ir::{NodeError, Value, nn::IndexMode};
use hexlift_onnx::proto;
use hexlift_tensor::DType;

use super::{
    Binding, Halt, Importer,
    node::{Node, resolve_axis},
    operators::{Family, Import::Control},
};

/// The reader gets the node's inputs as they are bound, for they need not be tensors.
pub(super) type Import = for<'a> fn(&mut Importer<'a>, &Node<'a>, Vec<Binding>) -> Result<Vec<Binding>, Halt>;

pub(super) const OPERATORS: Family = &[
    ("Identity", Control(|_, _, inputs| Ok(inputs))),
    ("If", Control(branch)),
    ("Loop", Control(unroll_loop)),
    ("Scan", Control(scan)),
];

fn invalid<T>(reason: &str) -> Result<T, Halt> {
    Err(NodeError::invalid(reason).into())
}

fn tensors(bindings: &[Binding]) -> Result<Vec<Value>, Halt> {
    bindings.iter().map(Binding::value).collect()
}

impl<'a> Importer<'a> {
    /// Imports one run of a subgraph. Its names end with it, and a refusal inside is that of the node that holds it.
    fn call(&mut self, body: &'a proto::Graph, arguments: Vec<Binding>) -> Result<Vec<Binding>, Halt> {
        self.graph.workload.add_subgraph(body.nodes.len())?;
        if arguments.len() != body.inputs.len() {
            return invalid("its body does not take as many inputs as it is given");
        }
        let hidden = Vec::from_iter(body.defined_names().map(|name| (name, self.bindings.remove(name))));
        let origin = self.graph.current_origin.clone();
        self.bindings
            .extend(body.inputs.iter().map(|input| input.name.as_str()).zip(arguments));
        self.depth += 1;
        let outputs = self.subgraph(body).map(|()| {
            body.outputs
                .iter()
                .map(|output| self.bindings[&*output.name].clone())
                .collect()
        });
        self.depth -= 1;
        self.graph.current_origin = origin;
        for (name, outer) in hidden.into_iter().rev() {
            match outer {
                Some(outer) => self.bindings.insert(name, outer),
                None => self.bindings.remove(name),
            };
        }
        outputs
    }

    /// Calls the body of a loop that, with the loops around it, takes `steps` steps.
    fn call_body(&mut self, body: &'a proto::Graph, arguments: Vec<Binding>, steps: u64) -> Result<Vec<Binding>, Halt> {
        let outer_steps = self.graph.workload.enclosing_steps.replace(steps);
        let outputs = self.call(body, arguments);
        self.graph.workload.enclosing_steps = outer_steps;
        outputs
    }
}

fn branch<'a>(importer: &mut Importer<'a>, node: &Node<'a>, _: Vec<Binding>) -> Result<Vec<Binding>, Halt> {
    let then = node.subgraph("then_branch")?;
    let otherwise = node.subgraph("else_branch")?;
    let condition = importer.graph.reshape(node.input(0)?, &[])?;
    if let Some(flag) = importer.graph.uniform(condition) {
        return importer.call(if flag == 0.0 { otherwise } else { then }, Vec::new());
    }
    // Both branches run, though the condition may be what keeps the indices of one in range.
    let outer_mode = std::mem::replace(&mut importer.index_mode, IndexMode::Clamped);
    let branches = importer
        .call(then, Vec::new())
        .and_then(|then| Ok((then, importer.call(otherwise, Vec::new())?)));
    importer.index_mode = outer_mode;
    let (then, otherwise) = branches?;
    let g = &mut importer.graph;
    let merge = |(then, otherwise): (Value, Value)| {
        if g.ty(then) != g.ty(otherwise) {
            let reason = format!(
                "its condition depends on the data, and it gives {} or {}",
                g.ty(then),
                g.ty(otherwise)
            );
            return Err(NodeError::new(Code::DynamicShape, reason, "Give both branches the same shapes.").into());
        }
        Ok(Binding::Value(g.select(condition, then, otherwise)?))
    };
    tensors(&then)?
        .into_iter()
        .zip(tensors(&otherwise)?)
        .map(merge)
        .collect()
}

/// Takes the next states from the front of a body's outputs, and adds the rest to `collected`.
fn advance(mut outputs: Vec<Binding>, states: usize, collected: &mut Vec<Vec<Value>>) -> Result<Vec<Binding>, Halt> {
    if outputs.len() < states {
        return invalid("its body has too few outputs");
    }
    let steps = tensors(&outputs.split_off(states))?;
    collected.resize(steps.len(), Vec::new());
    for (output, value) in steps.into_iter().enumerate() {
        collected[output].push(value);
    }
    Ok(outputs)
}

/// Whether the condition that a Loop's body gives depends neither on the step's number nor on a state.
fn has_fixed_condition(body: &proto::Graph) -> bool {
    let mut producers = HashMap::new();
    for node in &body.nodes {
        producers.extend(node.outputs.iter().map(|name| (name.as_str(), node)));
    }
    let mut sources = HashSet::new();
    let mut pending = Vec::from_iter(body.outputs.first().map(|condition| condition.name.as_str()));
    while let Some(name) = pending.pop() {
        if sources.insert(name)
            && let Some(node) = producers.get(name)
        {
            pending.extend(node.reads());
        }
    }
    let is_condition = |index: usize| index == 1;
    body.inputs
        .iter()
        .enumerate()
        .all(|(index, input)| is_condition(index) || !sources.contains(input.name.as_str()))
}

fn unroll_loop<'a>(importer: &mut Importer<'a>, node: &Node<'a>, inputs: Vec<Binding>) -> Result<Vec<Binding>, Halt> {
    let body = node.subgraph("body")?;
    let most = node.optional_number(&importer.graph, 0)?;
    let first_condition = node
        .optional(1)
        .map_or_else(|| importer.graph.filled(DType::Bool, &[], 1.0), Ok)?;
    let mut states = [&[Binding::Value(first_condition)], inputs.get(2..).unwrap_or_default()].concat();
    let step_shape = body
        .inputs
        .first()
        .and_then(|input| input.fixed_type())
        .map(|ty| vec![1; ty.rank()])
        .unwrap_or_default();
    let mut collected = Vec::new();
    let is_counted = has_fixed_condition(body);
    for step in (0..).take_while(|&step| most.is_none_or(|most| (step as f64) < most)) {
        let reason = "the number of its steps depends on the data";
        let unknown = || {
            NodeError::new(
                Code::DynamicShape,
                reason,
                "Export one step of it, and loop in the app.",
            )
        };
        if importer.graph.uniform(states[0].value()?).ok_or_else(unknown)? == 0.0 {
            break;
        }
        // A fixed condition that has held after one step holds after all.
        let sure_steps = match most {
            Some(most) if is_counted && step > 0 => most.ceil() as usize,
            _ => step + 1,
        };
        let all_steps = importer.graph.workload.check_steps(sure_steps)?;
        let before = importer.graph.workload.totals;
        let count = states.len();
        let number = Binding::Value(importer.graph.indices(&step_shape, [step]));
        states = advance(
            importer.call_body(body, [vec![number], states].concat(), all_steps)?,
            count,
            &mut collected,
        )?;
        importer.graph.workload.end_step(before, step, sure_steps - step - 1)?;
    }
    let stacked = collected
        .iter()
        .map(|steps| Ok(Binding::Value(importer.graph.stack(steps, 0)?)));
    states.into_iter().skip(1).map(Ok).chain(stacked).collect()
}

/// How a Scan runs over one of its inputs or outputs.
struct ScanAxis {
    axis: usize,
    is_reversed: bool,
}

impl ScanAxis {
    /// `side` is `input` or `output`, and `rank` is that of the whole sequence.
    fn read(node: &Node, side: &str, index: usize, rank: usize) -> Result<Self, NodeError> {
        let entry = |list: &str| {
            let entries = node.ints(&format!("scan_{side}_{list}"))?.unwrap_or_default();
            Ok::<_, NodeError>(entries.get(index).copied().unwrap_or(0))
        };
        Ok(Self {
            axis: resolve_axis(entry("axes")?, rank)?,
            is_reversed: entry("directions")? != 0,
        })
    }
}

fn scan<'a>(importer: &mut Importer<'a>, node: &Node<'a>, mut states: Vec<Binding>) -> Result<Vec<Binding>, Halt> {
    // A Scan without outputs of each step has nothing to apply these to.
    node.ignore("scan_output_axes");
    node.ignore("scan_output_directions");
    let body = node.subgraph("body")?;
    let sequence_count = node.count("num_scan_inputs")?;
    if node.opset < 9 || sequence_count > states.len() {
        return invalid("hexlift knows it from opset 9 on, with as many inputs as it scans");
    }
    let state_count = states.len() - sequence_count;
    let g = &importer.graph;
    let mut scanned = Vec::new();
    for (index, x) in tensors(&states.split_off(state_count))?.into_iter().enumerate() {
        scanned.push((x, ScanAxis::read(node, "input", index, g.rank(x))?));
    }
    let length = |(x, along): &(Value, ScanAxis)| g.ty(*x).shape[along.axis];
    let steps = length(&scanned[0]);
    if scanned.iter().any(|sequence| length(sequence) != steps) {
        return invalid("the inputs that it scans differ in length");
    }
    let all_steps = g.workload.check_steps(steps)?;
    let mut collected = Vec::new();
    for step in 0..steps {
        let before = importer.graph.workload.totals;
        for (x, along) in &scanned {
            let position = if along.is_reversed { steps - 1 - step } else { step };
            states.push(Binding::Value(importer.graph.at(*x, along.axis, position)?));
        }
        states = advance(
            importer.call_body(body, states, all_steps)?,
            state_count,
            &mut collected,
        )?;
        importer.graph.workload.end_step(before, step, steps - step - 1)?;
    }
    for (index, mut steps) in collected.into_iter().enumerate() {
        let along = ScanAxis::read(node, "output", index, importer.graph.rank(steps[0]) + 1)?;
        if along.is_reversed {
            steps.reverse();
        }
        states.push(Binding::Value(importer.graph.stack(&steps, along.axis)?));
    }
    Ok(states)
}
