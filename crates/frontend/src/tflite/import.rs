//! From a subgraph's operators to core operators.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Hint};
use hexlift_ir::{
    Graph, Imported, MOVE_OUT, NodeError, Origin, Result, Value,
    encodings::{ChannelAxes, Entry as Encoded, NamedEncodings},
    ensure,
    nn::IndexMode,
    workload::Workload,
};
use hexlift_tensor::{Tensor, TensorType};
use hexlift_tflite::{ElementType, Model, Operator, Subgraph, TensorInfo};

use super::{
    TfliteFile,
    entry::Entry,
    malformed,
    node::{Node, Operand},
    operators::{self, Import},
    tensors,
};

/// Imports operators, of the main subgraph and of those that they call.
pub(super) struct Importer<'a> {
    pub model: &'a Model,
    pub graph: Graph,
    /// How many subgraphs the current operator lies in.
    pub depth: usize,
    pub index_mode: IndexMode,
    /// The constants that were read, by their subgraph and their position in it.
    constants: HashMap<(usize, usize), Value>,
    weights: Vec<Tensor>,
}

/// The values of one run of a subgraph.
pub(super) struct Scope<'a> {
    position: usize,
    subgraph: &'a Subgraph,
    values: HashMap<usize, Operand>,
}

impl<'a> Scope<'a> {
    pub fn new(model: &'a Model, position: usize) -> Self {
        Self {
            position,
            subgraph: &model.subgraphs[position],
            values: HashMap::new(),
        }
    }

    pub fn bind(&mut self, tensor: usize, operand: Operand) {
        self.values.insert(tensor, operand);
    }
}

/// The operators that some tensors depend on, in their order. The error says why they cannot run in it.
pub(super) fn needed_operators<'a>(
    subgraph: &'a Subgraph,
    outputs: &[usize],
) -> std::result::Result<Vec<&'a Operator>, String> {
    let is_given = |info: &TensorInfo| !info.data.is_empty() || info.is_variable || info.unread.is_some();
    let mut is_written = Vec::from_iter(subgraph.tensors.iter().map(is_given));
    let name = |tensor: usize| &subgraph.tensors[tensor].name;
    let check_is_written = |is_written: &[bool], tensor: usize| {
        // An empty constant has no bytes to tell it by.
        if is_written[tensor] || subgraph.tensors[tensor].shape.contains(&0) {
            return Ok(());
        }
        Err(format!(
            "`{}` is read before it is computed, as in a cycle",
            name(tensor)
        ))
    };
    let write = |is_written: &mut [bool], &tensor: &usize| match std::mem::replace(&mut is_written[tensor], true) {
        true => Err(format!("`{}` has two sources", name(tensor))),
        false => Ok(()),
    };
    subgraph
        .inputs
        .iter()
        .try_for_each(|input| write(&mut is_written, input))?;
    for operator in &subgraph.operators {
        operator
            .inputs
            .iter()
            .flatten()
            .try_for_each(|&input| check_is_written(&is_written, input))?;
        operator
            .outputs
            .iter()
            .try_for_each(|output| write(&mut is_written, output))?;
    }
    let mut is_needed = vec![false; subgraph.tensors.len()];
    for &output in outputs {
        check_is_written(&is_written, output)?;
        is_needed[output] = true;
    }
    let mut needed = Vec::new();
    for operator in subgraph.operators.iter().rev() {
        if operator.outputs.iter().any(|&output| is_needed[output]) {
            operator
                .inputs
                .iter()
                .flatten()
                .for_each(|&input| is_needed[input] = true);
            needed.push(operator);
        }
    }
    needed.reverse();
    Ok(needed)
}

impl<'a> Importer<'a> {
    /// The value of a tensor that has been written, or that is a constant.
    pub fn read(&mut self, scope: &Scope, tensor: usize) -> Result<Operand> {
        let info = &scope.subgraph.tensors[tensor];
        let g = &mut self.graph;
        if let Some(&operand) = scope.values.get(&tensor) {
            return Ok(operand);
        }
        if info.is_variable {
            return Ok(Operand::State);
        }
        if let Some(&value) = self.constants.get(&(scope.position, tensor)) {
            return Ok(Operand::Value(value));
        }
        let contents = tensors::contents(g, info)?;
        let value = tensors::constant(g, scope.subgraph, info, contents.clone())?;
        self.weights.push(contents);
        self.constants.insert((scope.position, tensor), value);
        Ok(Operand::Value(value))
    }

    /// Imports one operator, and binds its results.
    pub fn operator(&mut self, scope: &mut Scope, operator: &Operator) -> Result<()> {
        let import = operators::find(operator)?;
        let inputs = operator
            .inputs
            .iter()
            .map(|input| input.map(|at| self.read(scope, at)).transpose());
        let mut node = Node::new(
            scope.subgraph,
            operator,
            inputs.collect::<Result<_>>()?,
            self.index_mode,
        );
        let g = &mut self.graph;
        let results = match (import, node.inputs.first().copied().flatten()) {
            (Import::Moves(import), Some(Operand::Complex(mut parts))) => {
                for part in &mut parts {
                    node.inputs[0] = Some(Operand::Value(*part));
                    *part = import(g, &node)?;
                }
                vec![Operand::Complex(parts)]
            }
            (Import::Moves(import), _) => {
                check_keeps_encoding(&node)?;
                vec![Operand::Value(import(g, &node)?)]
            }
            (Import::One(import), _) => vec![Operand::Value(import(g, &node)?)],
            (Import::Many(import), _) => import(g, &node)?.into_iter().map(Operand::Value).collect(),
            (Import::Complex(import), _) => vec![Operand::Complex(import(g, &node)?)],
            (Import::Control(import), _) => import(self, &node)?.into_iter().map(Operand::Value).collect(),
        };
        node.check_all_read()?;
        ensure!(
            results.len() == operator.outputs.len(),
            "it has {} outputs, not {}",
            operator.outputs.len(),
            results.len()
        );
        for (&tensor, mut result) in operator.outputs.iter().zip(results) {
            let info = &scope.subgraph.tensors[tensor];
            match &mut result {
                Operand::Value(value) => *value = tensors::written(&mut self.graph, info, *value)?,
                _ => ensure!(info.element == ElementType::COMPLEX64, "`{}` is not complex", info.name),
            }
            scope.bind(tensor, result);
        }
        Ok(())
    }
}

/// LiteRT copies the integers, whatever they stand for afterwards.
fn check_keeps_encoding(node: &Node) -> Result<()> {
    let keeps = match (node.input_info(0)?.encoding(), node.output_info(0)?.encoding()) {
        (Some(from), Some(to)) => from.zero_point == to.zero_point && (from.scale / to.scale - 1.0).abs() < 1e-4,
        _ => true,
    };
    ensure!(
        keeps,
        "it only moves integers, and its input and its output differ in what they stand for"
    );
    Ok(())
}

/// The import of the subgraph that the app calls, where tensors have names and a refusal ends nothing.
struct Main<'a> {
    importer: Importer<'a>,
    scope: Scope<'a>,
    entry: &'a Entry,
    encodings: &'a NamedEncodings,
    /// The entries of that file that no tensor has matched yet.
    unmatched: BTreeMap<&'a str, &'a Encoded>,
    refusals: Vec<Finding>,
}

pub(super) fn import(
    file: &TfliteFile,
    entry: &Entry,
    shapes: Vec<Vec<usize>>,
    encodings: &NamedEncodings,
) -> hexlift_diag::Result<Imported> {
    let subgraph = entry.subgraph(&file.model);
    let outputs = Vec::from_iter(entry.outputs.iter().map(|port| port.tensor));
    if outputs.is_empty() {
        return Err(malformed("it has no outputs"));
    }
    let operators = needed_operators(subgraph, &outputs).map_err(malformed)?;
    Workload::check_nodes(operators.len())?;
    let mut main = Main {
        importer: Importer {
            model: &file.model,
            graph: Graph::default(),
            depth: 0,
            index_mode: IndexMode::Trusted,
            constants: HashMap::new(),
            weights: Vec::new(),
        },
        scope: Scope::new(&file.model, entry.position),
        entry,
        encodings,
        unmatched: encodings.entries.iter().map(|entry| (&*entry.name, entry)).collect(),
        refusals: Vec::new(),
    };
    main.importer.graph.workload = Workload::limited(file.bytes.len() as u64);
    for (port, shape) in entry.inputs.iter().zip(shapes) {
        let origin = main.begin(&port.name, "input");
        main.input(port.tensor, shape)
            .map_err(|refusal| Error::new(ErrorKind::Refused, [refusal.about(&origin)]))?;
        main.name(port.tensor, None)?;
    }
    for operator in &operators {
        main.operator(operator)?;
    }
    for port in &entry.outputs {
        let origin = main.begin(&port.name, "output");
        if !main.is_lost(port.tensor) {
            let refusal = main.output(&port.name, port.tensor).err();
            main.refusals.extend(refusal.map(|refusal| refusal.about(&origin)));
        }
    }

    let unmatched = Vec::from_iter(main.unmatched.into_keys());
    let mut warnings = Vec::from_iter(encodings.report_unmatched(&unmatched, encodings.entries.len())?);
    warnings.extend(has_state(&file.model).then(|| {
        let message = "LiteRT keeps the state of the model's LSTM from call to call, and on the NPU each call begins \
            with zeros, as after resetting the interpreter's variables. The CPU reference is hexlift's own, and does so too";
        let fix = "If the app relies on that state, convert the model with it as inputs and outputs.";
        Finding::warning(Code::StateInvalid, message, fix)
    }));
    main.importer.graph.workload = Workload::default();
    Ok(Imported {
        graph: main.importer.graph,
        refusals: main.refusals,
        warnings,
        weights: main.importer.weights,
    })
}

pub(super) fn has_state(model: &Model) -> bool {
    let mut tensors = model.subgraphs.iter().flat_map(|subgraph| &subgraph.tensors);
    tensors.any(|info| info.is_variable)
}

impl Main<'_> {
    fn begin(&mut self, name: &str, op_type: &str) -> Arc<Origin> {
        let origin = Arc::new(Origin::new(name, op_type));
        self.importer.graph.current_origin = origin.clone();
        origin
    }

    /// Binds a tensor to a new input of the graph.
    fn input(&mut self, tensor: usize, shape: Vec<usize>) -> Result<()> {
        let (g, info) = (&mut self.importer.graph, &self.scope.subgraph.tensors[tensor]);
        let ty = TensorType::new(tensors::value_type(info)?, shape);
        let input = g.add_input(&self.entry.names[tensor], ty.clone())?;
        g.workload.add_port(&ty)?;
        self.scope
            .bind(tensor, Operand::Value(tensors::written(g, info, input)?));
        Ok(())
    }

    fn output(&mut self, name: &str, tensor: usize) -> Result<()> {
        let Operand::Value(value) = self.importer.read(&self.scope, tensor)? else {
            return Err(NodeError::unsupported("it is complex, or a variable", MOVE_OUT));
        };
        let g = &mut self.importer.graph;
        g.workload.add_port(&g.ty(value).clone())?;
        g.add_output(name, value);
        Ok(())
    }

    /// Gives a tensor's value its name, and the encoding that a file has for that.
    fn name(&mut self, tensor: usize, layer: Option<ChannelAxes>) -> hexlift_diag::Result<()> {
        let Ok(Operand::Value(mut value)) = self.importer.read(&self.scope, tensor) else {
            return Ok(());
        };
        let (g, name) = (&mut self.importer.graph, self.entry.names[tensor].as_str());
        if g.dtype(value).is_float()
            && let Some(record) = self.unmatched.remove(name).and_then(|entry| entry.encoding.as_ref())
        {
            value = self.encodings.apply(g, name, record, value, layer)?;
            self.scope.bind(tensor, Operand::Value(value));
        }
        g.label(value, name);
        Ok(())
    }

    /// Whether it is the result of a refused operator, and nothing stands in for it.
    fn is_lost(&self, tensor: usize) -> bool {
        let info = &self.scope.subgraph.tensors[tensor];
        !self.refusals.is_empty()
            && info.data.is_empty()
            && !info.is_variable
            && !self.scope.values.contains_key(&tensor)
    }

    fn operator(&mut self, operator: &Operator) -> hexlift_diag::Result<()> {
        let origin = self.begin(&self.entry.names[operator.outputs[0]], &operator.name);
        if operator.inputs.iter().flatten().any(|&input| self.is_lost(input)) {
            // Only its name can be judged.
            self.refusals
                .extend(operators::find(operator).err().map(|refusal| refusal.about(&origin)));
            return Ok(());
        }
        for (index, input) in operator.inputs.iter().enumerate() {
            if let Some(input) = input.filter(|&input| self.unmatched.contains_key(&*self.entry.names[input])) {
                self.name(input, operators::channel_axes(operator).filter(|_| index == 1))?;
            }
        }
        let Err(refusal) = self.importer.operator(&mut self.scope, operator) else {
            return operator.outputs.iter().try_for_each(|&output| self.name(output, None));
        };
        let mut finding = refusal.about(&origin);
        // The builders' advice is to leave it to the CPU, and only ONNX can be partitioned.
        if finding.fix == String::from(MOVE_OUT) {
            finding.fix = Hint::StopBefore.into();
        }
        // To look for further refusals would take the very time that the limits save.
        if finding.code == Code::WorkTooLarge {
            return Err(Error::new(
                ErrorKind::Refused,
                [finding].into_iter().chain(self.refusals.drain(..)),
            ));
        }
        self.refusals.push(finding);
        self.cut_out(operator);
        Ok(())
    }

    /// Makes a refused operator's operands outputs and its results inputs, so that the rest is still checked.
    fn cut_out(&mut self, operator: &Operator) {
        let g = &mut self.importer.graph;
        let mut reads_data = false;
        for &input in operator.inputs.iter().flatten() {
            if let Some(&Operand::Value(value)) = self.scope.values.get(&input) {
                reads_data |= g.tensor(value).is_none();
                if g.op(value).is_some() {
                    g.add_output(&self.entry.names[input], value);
                }
            }
        }
        for &output in &operator.outputs {
            let info = &self.scope.subgraph.tensors[output];
            self.scope.values.remove(&output);
            // An input cannot stand for a constant, nor for a shape that is not known. A result that has none is lost.
            if reads_data && info.open_axes.is_empty() && !info.shape.is_empty() {
                let _ = self.input(output, info.shape.clone());
            }
        }
    }
}
