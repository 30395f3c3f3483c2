//! From ONNX nodes to core operators.

mod given;
mod node;
mod operators;
mod order;
mod signature;

use std::{collections::HashMap, sync::Arc};

use hexlift_onnx::{Model, dtype_from_code, four_bit_holder, proto};
use hexlift_target::{Error, Finding};
use hexlift_tensor::TensorType;

use self::{given::Given, node::Node};
pub use self::{operators::supported_operators, signature::InputShapes};
use crate::{
    Encodings, Origin,
    graph::{Graph, Value, check_size},
    refusal::{MOVE_OUT, Refusal, Result, ensure},
};

const OLDEST_OPSET: i64 = 11;

pub(crate) struct Imported {
    pub graph: Graph,
    /// The nodes that were refused and cut out of the graph.
    pub refusals: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

pub(crate) fn import(model: &Model, shapes: &InputShapes, encodings: &Encodings) -> hexlift_target::Result<Imported> {
    let opset = model.opset.unwrap_or(OLDEST_OPSET);
    if opset < OLDEST_OPSET {
        let message = format!("the model uses opset {opset}, and hexlift reads {OLDEST_OPSET} and later");
        let fix = "Export it with a newer opset, or convert it with onnx.version_converter.convert_version(model, 17).";
        return Err(Error::refused("opset-unsupported", message, fix));
    }
    if model.graph.outputs.is_empty() {
        return Err(malformed("it has no outputs"));
    }
    let mut importer = Importer { opset, given: Given::new(encodings, &model.graph), ..Importer::default() };
    let unmatched = |given: &Given| encodings.report_unmatched(&given.unmatched(), encodings.given.len());
    // Encodings of another model are better told by their names than by the first shape that does not fit.
    unmatched(&importer.given)?;
    for (name, ty) in signature::fix_input_types(&model.graph, shapes)? {
        importer.graph.current_origin = Arc::new(Origin::new(name, "input"));
        let input = importer.graph.add_input(name, ty).map_err(|refusal| importer.fatal(refusal))?;
        importer.bind(name, Binding::Value(input))?;
    }
    for (output, value) in model.graph.outputs.iter().zip(importer.subgraph(&model.graph)?) {
        value.inspect(|&value| importer.graph.add_output(&output.name, value));
    }
    if importer.unchecked > 0 {
        let message = format!("{} more node(s) depend on these, and could not be checked", importer.unchecked);
        let fix = "Run onnx.shape_inference.infer_shapes on the model first to have them checked as well.";
        importer.refusals.push(Finding::note("nodes-unchecked", message, fix));
    }
    let warnings = Vec::from_iter(unmatched(&importer.given)?);
    Ok(Imported { graph: importer.graph, refusals: importer.refusals, warnings })
}

/// The nodes of the main graph whose operators hexlift lacks. Unlike an import, it needs no shapes and no weights.
pub fn unsupported_nodes(model: &Model) -> Vec<Finding> {
    let refusal = |node: &proto::Node| {
        Some(operators::find(node).err()?.about(&Origin::new(order::node_name(node), &node.op_type)))
    };
    model.graph.nodes.iter().filter_map(refusal).collect()
}

fn malformed(reason: impl std::fmt::Display) -> Error {
    let fix = "Export the model again, and check it with onnx.checker.check_model.";
    Error::bad_input("model-invalid", format!("the model is not valid ONNX: {reason}"), fix)
}

/// What a name of the model stands for.
#[derive(Clone)]
enum Binding {
    Value(Value),
    /// Integers of 4 bits, held in 8. Only the operators that quantize and dequantize may read them.
    FourBit(Value),
    /// Something that hexlift does not have. Only a node that reads it is refused.
    Unsupported(String),
    /// The result of a node that was refused, or of one that depends on such a node.
    Lost,
}

#[derive(Default)]
struct Importer<'a> {
    graph: Graph,
    opset: i64,
    given: Given<'a>,
    bindings: HashMap<&'a str, Binding>,
    declared: HashMap<&'a str, &'a proto::ValueInfo>,
    refusals: Vec<Finding>,
    unchecked: usize,
    /// How many branches the current node lies in.
    depth: usize,
}

impl<'a> Importer<'a> {
    /// Imports the main graph or a branch, and returns its outputs.
    fn subgraph(&mut self, graph: &'a proto::Graph) -> hexlift_target::Result<Vec<Option<Value>>> {
        if !graph.sparse_initializers.is_empty() {
            let fix = "Save the model with dense weights.";
            return Err(Error::refused(
                "op-unsupported",
                "the model has sparse weights, which hexlift does not read",
                fix,
            ));
        }
        self.declared.extend(graph.value_infos.iter().chain(&graph.outputs).map(|info| (info.name.as_str(), info)));
        for weight in &graph.initializers {
            let holder = four_bit_holder(weight.data_type);
            let bound = if holder.is_some() { Binding::FourBit } else { Binding::Value };
            let binding = match holder.map_or_else(|| dtype_from_code(weight.data_type), Ok) {
                Ok(_) => {
                    let tensor =
                        weight.decode_elements().map_err(|why| malformed(format!("`{}` {why}", weight.name)))?;
                    check_size(tensor.ty()).map_or_else(
                        |_| Binding::Unsupported(format!("`{}` is too large: {}", weight.name, tensor.ty())),
                        |()| bound(self.graph.constant(tensor.clone())),
                    )
                }
                Err(dtype) => Binding::Unsupported(format!("`{}` has the unsupported type {dtype}", weight.name)),
            };
            self.bind(&weight.name, binding)?;
        }
        for node in order::needed_nodes(graph, |name| self.bindings.contains_key(name)).map_err(malformed)? {
            self.node(node)?;
        }
        let outputs = graph.outputs.iter().map(|output| {
            self.graph.current_origin = Arc::new(Origin::new(&output.name, "output"));
            self.lookup(&output.name).map_err(|refusal| self.refuse(refusal)).ok().flatten()
        });
        Ok(outputs.collect())
    }

    fn bind(&mut self, name: &'a str, mut binding: Binding) -> hexlift_target::Result<()> {
        if let Binding::Value(value) = &mut binding {
            *value = self.given.apply(&mut self.graph, name, *value)?;
            // A branch's tensors cannot be asked of the CPU reference.
            if self.depth == 0 {
                self.graph.label(*value, name);
            }
        }
        self.bindings.insert(name, binding);
        Ok(())
    }

    /// The value with this name, or `None` if it was lost.
    fn lookup(&self, name: &str) -> Result<Option<Value>> {
        match &self.bindings[name] {
            Binding::Value(value) => Ok(Some(*value)),
            Binding::FourBit(_) => {
                Err(Refusal::unsupported(format!("`{name}` has 4 bits, and can only be dequantized"), MOVE_OUT))
            }
            Binding::Unsupported(reason) => Err(Refusal::unsupported(reason, MOVE_OUT)),
            Binding::Lost => Ok(None),
        }
    }

    fn node(&mut self, proto: &'a proto::Node) -> hexlift_target::Result<()> {
        let origin = Arc::new(Origin::new(order::node_name(proto), &proto.op_type));
        self.graph.current_origin = origin.clone();
        let mut bound: fn(Value) -> Binding = Binding::Value;
        let results = match self.results(proto) {
            Ok(Outcome::Values(values)) => values.into_iter().map(Some).collect(),
            Ok(Outcome::FourBit(value)) => {
                bound = Binding::FourBit;
                vec![Some(value)]
            }
            Ok(Outcome::Branch(branch)) => {
                self.depth += 1;
                let results = self.subgraph(branch)?;
                self.depth -= 1;
                results
            }
            Ok(Outcome::Unchecked) => {
                self.unchecked += 1;
                self.cut_out(proto)
            }
            Err(refusal) => {
                self.refuse(refusal);
                self.cut_out(proto)
            }
        };
        for (index, name) in proto.outputs.iter().enumerate() {
            let binding = match results.get(index) {
                Some(result) => result.map_or(Binding::Lost, bound),
                None => Binding::Unsupported(format!(
                    "`{name}` is output {index} of {origin}, which hexlift does not compute"
                )),
            };
            self.bind(name, binding)?;
        }
        Ok(())
    }

    fn results(&mut self, proto: &'a proto::Node) -> Result<Outcome<'a>> {
        let import = operators::find(proto)?;
        let (mut inputs, mut has_four_bits) = (Vec::new(), false);
        for name in &proto.inputs {
            inputs.push(match (name.as_str(), self.bindings.get(name.as_str()), import) {
                ("", ..) => None,
                (_, Some(Binding::FourBit(value)), operators::Import::Steps(_)) => {
                    has_four_bits = true;
                    Some(*value)
                }
                (name, ..) => match self.lookup(name)? {
                    None => return Ok(Outcome::Unchecked),
                    value => value,
                },
            });
        }
        ensure!(!proto.outputs.is_empty(), "it has no output");
        let node = Node::new(proto, inputs, self.opset);
        let outcome = match import {
            operators::Import::One(import) => Outcome::Values(vec![import(&mut self.graph, &node)?]),
            operators::Import::Many(import) => Outcome::Values(import(&mut self.graph, &node)?),
            operators::Import::Steps(import) => match import(&mut self.graph, &node, has_four_bits)? {
                (value, true) => Outcome::FourBit(value),
                (value, false) => Outcome::Values(vec![value]),
            },
            operators::Import::Branch(choose) => Outcome::Branch(choose(&self.graph, &node)?),
        };
        node.check_all_read().map(|()| outcome)
    }

    /// Makes the node's operands outputs and, where their types are declared, its results inputs. The rest of the
    /// model is then still checked, and the user hears of all refusals at once.
    fn cut_out(&mut self, proto: &proto::Node) -> Vec<Option<Value>> {
        let mut is_live = false;
        for name in proto.inputs.iter().filter(|name| !name.is_empty()) {
            match self.lookup(name) {
                Ok(Some(value)) if self.graph.tensor(value).is_some() => continue,
                Ok(Some(value)) if self.graph.op(value).is_some() => self.graph.add_output(name, value),
                _ => {}
            }
            is_live = true;
        }
        let stand_in = |name: &String| {
            let declared = self.declared.get(name.as_str()).filter(|_| is_live)?.tensor_type()?;
            let shape: Option<Vec<_>> = declared.shape.as_ref()?.dims.iter().map(proto::Dim::fixed).collect();
            self.graph.add_input(name, TensorType::new(dtype_from_code(declared.data_type).ok()?, shape?)).ok()
        };
        proto.outputs.iter().map(stand_in).collect()
    }

    fn refuse(&mut self, refusal: Refusal) {
        self.refusals.push(refusal.about(&self.graph.current_origin));
    }

    fn fatal(&self, refusal: Refusal) -> Error {
        Error::new(hexlift_target::ErrorKind::Refused, [refusal.about(&self.graph.current_origin)])
    }
}

enum Outcome<'a> {
    Values(Vec<Value>),
    FourBit(Value),
    /// The results are those of this subgraph.
    Branch(&'a proto::Graph),
    /// An operand was lost.
    Unchecked,
}
