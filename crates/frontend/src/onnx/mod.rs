//! From ONNX nodes to core operators.

mod control;
pub(crate) mod edit;
mod encodings;
mod misplaced;
mod node;
mod operators;
mod order;
mod place;
mod random;
mod signature;
mod split;
mod survey;
mod work;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hexlift_diag::{Code, Error, ErrorKind, Finding};
use hexlift_ir::{
    Graph, Imported, MOVE_OUT, NodeError, Origin, Value, check_size, encodings::NamedEncodings, nn::IndexMode,
    workload::Workload,
};
use hexlift_onnx::{Model, dtype_from_code, four_bit_holder, proto};
use hexlift_tensor::Tensor;

use self::{encodings::ImportedEncodings, node::Node, operators::Import};

pub use self::{
    edit::{Distribution, Edits, NoiseInput, check_pin, count_name, guarded_length, nearest},
    operators::{Operator, supported_operators},
    random::{RandomNode, random_nodes},
    split::{CpuNode, PartitionLoad, Split},
};
pub use crate::shapes::InputShapes;

const OLDEST_OPSET: i64 = 7;
// The reader stops inlining functions where the graph would be refused.
const _: () = assert!(hexlift_onnx::MAX_NODES == hexlift_ir::workload::MAX_OPERATORS);

/// Types a model, folds its constants and applies `encodings` to it. It fails only if the model as a whole is unusable;
/// for single nodes, see [`Imported::refusals`].
pub fn import(model: &Model, shapes: &InputShapes, encodings: &NamedEncodings) -> hexlift_diag::Result<Imported> {
    Importer::with_inputs(model, shapes, encodings)?.finish(model, encodings)
}

/// Like [`import`], for a model that runs partly on the CPU. A node that is over the limits on work is then one of
/// the refusals, and no error.
pub fn import_hybrid(model: &Model, shapes: &InputShapes) -> hexlift_diag::Result<Imported> {
    let encodings = NamedEncodings::default();
    let importer = Importer {
        is_hybrid: true,
        ..Importer::with_inputs(model, shapes, &encodings)?
    };
    importer.finish(model, &encodings)
}

/// The nodes of the main graph whose operators hexlift lacks. Unlike an import, it needs no shapes and no weights.
pub fn unsupported_nodes(model: &Model) -> Vec<Finding> {
    let refusal = |node: &proto::Node| {
        Some(
            operators::find(node)
                .err()?
                .about(&Origin::new(node.label(), &node.op_type)),
        )
    };
    model.graph.nodes.iter().filter_map(refusal).collect()
}

fn malformed(reason: impl std::fmt::Display) -> Error {
    let fix = "Export the model again, and check it with onnx.checker.check_model.";
    Error::bad_input(
        Code::ModelInvalid,
        format!("the model is not valid ONNX: {reason}"),
        fix,
    )
}

fn note_on_folding(model: &Model) -> Option<Finding> {
    let message = format!(
        "{} dynamically quantized layer(s) keep their weights and no longer round their inputs, in the CPU reference too",
        model.folded_layers
    );
    let fix = "For the least loss, compile the float model.";
    (model.folded_layers > 0).then(|| Finding::note(Code::EncodingsChanged, message, fix))
}

/// A refusal that ends the import.
fn fatal(refusal: NodeError, origin: &Origin) -> Error {
    Error::new(ErrorKind::Refused, [refusal.about(origin)])
}

/// What a name of the model stands for.
#[derive(Clone)]
enum Binding {
    Value(Value),
    /// Integers of 4 bits, held in 8. Only the operators that quantize and dequantize may read them.
    FourBit(Value),
    Sequence(Vec<Value>),
    /// Something that hexlift does not have. Only a node that reads it is refused.
    Unsupported(String),
    /// The result of a node that was refused, or of one that depends on such a node.
    Lost,
}

impl Binding {
    fn value(&self) -> Result<Value, Halt> {
        let reason = match self {
            Self::Value(value) => return Ok(*value),
            Self::Lost => return Err(Halt::Unchecked),
            Self::FourBit(_) => "it reads a tensor of 4 bits, which can only be dequantized",
            Self::Sequence(_) => "it is or reads a sequence, and the NPU has only tensors",
            Self::Unsupported(reason) => reason,
        };
        Err(NodeError::unsupported(reason, MOVE_OUT).into())
    }
}

/// Why a node has no results.
enum Halt {
    Refused(NodeError),
    /// An operand was lost.
    Unchecked,
    /// The whole model is unusable.
    Fatal(Error),
}

impl From<NodeError> for Halt {
    fn from(refusal: NodeError) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

#[derive(Default)]
struct Importer<'a> {
    graph: Graph,
    opset: i64,
    encodings: ImportedEncodings<'a>,
    bindings: HashMap<&'a str, Binding>,
    declared: HashMap<&'a str, &'a proto::ValueInfo>,
    /// The names that the CPU reference does not know.
    inlined: HashSet<&'a str>,
    refusals: Vec<Finding>,
    /// The main graph's initializers.
    weights: Vec<Tensor>,
    unchecked: usize,
    /// How many subgraphs the current node lies in.
    depth: usize,
    /// Whether to go on after a node that is over the limits, because the CPU runs it.
    is_hybrid: bool,
    /// Indices are clamped within a branch that runs even when the model would skip it.
    index_mode: IndexMode,
}

impl<'a> Importer<'a> {
    fn with_inputs(
        model: &'a Model,
        shapes: &InputShapes,
        encodings: &'a NamedEncodings,
    ) -> hexlift_diag::Result<Self> {
        let opset = model.opset.unwrap_or(OLDEST_OPSET);
        if opset < OLDEST_OPSET {
            let message = format!("the model uses opset {opset}, and hexlift reads {OLDEST_OPSET} and later");
            let fix =
                "Export it with a newer opset, or convert it with onnx.version_converter.convert_version(model, 17).";
            return Err(Error::refused(Code::OpsetUnsupported, message, fix));
        }
        if model.graph.outputs.is_empty() {
            return Err(malformed("it has no outputs"));
        }
        if let Some(first_too_many) = model.graph.nodes.get(hexlift_onnx::MAX_NODES) {
            let origin = Origin::new(first_too_many.label(), &first_too_many.op_type);
            Workload::check_nodes(model.graph.nodes.len()).map_err(|refusal| fatal(refusal, &origin))?;
        }
        let mut importer = Self {
            opset,
            encodings: ImportedEncodings::new(encodings, &model.graph),
            declared: model
                .graph
                .value_infos
                .iter()
                .chain(&model.graph.outputs)
                .map(|info| (info.name.as_str(), info))
                .collect(),
            inlined: model.inlined_values.iter().map(String::as_str).collect(),
            ..Self::default()
        };
        importer.graph.workload = Workload::limited(model.graph.weight_bytes());
        // Encodings of another model are better told by their names than by the first shape that does not fit.
        encodings.report_unmatched(&importer.encodings.unmatched(), encodings.entries.len())?;
        for (name, ty) in signature::fix_input_types(&model.graph, shapes)? {
            let g = &mut importer.graph;
            let origin = Arc::new(Origin::new(name, "input"));
            g.current_origin = origin.clone();
            let input = g
                .add_input(name, ty.clone())
                .map_err(|refusal| fatal(refusal, &origin))?;
            g.workload.add_port(&ty).map_err(|refusal| fatal(refusal, &origin))?;
            importer.bind(name, Binding::Value(input))?;
        }
        Ok(importer)
    }

    /// Imports the nodes and the outputs of the model whose inputs it has.
    fn finish(mut self, model: &'a Model, encodings: &NamedEncodings) -> hexlift_diag::Result<Imported> {
        // In the main graph a refusal is recorded, and halts nothing.
        if let Err(Halt::Fatal(error)) = self.subgraph(&model.graph) {
            return Err(error);
        }
        for output in &model.graph.outputs {
            self.output(&output.name)?;
        }
        if self.unchecked > 0 {
            let message = format!(
                "{} more node(s) depend on these, and could not be checked",
                self.unchecked
            );
            let fix = "Run onnx.shape_inference.infer_shapes on the model first to have them checked as well.";
            self.refusals.push(Finding::note(Code::NodesUnchecked, message, fix));
        }
        let unmatched = encodings.report_unmatched(&self.encodings.unmatched(), encodings.entries.len())?;
        let warnings = unmatched.into_iter().chain(note_on_folding(model)).collect();
        self.graph.workload = Workload::default();
        Ok(Imported {
            graph: self.graph,
            refusals: self.refusals,
            warnings,
            weights: self.weights,
        })
    }

    /// Binds the names of a graph's weights and of the results that its outputs need.
    fn subgraph(&mut self, graph: &'a proto::Graph) -> Result<(), Halt> {
        self.weights(graph)?;
        let nodes = order::needed_nodes(graph, |name| self.bindings.contains_key(name)).map_err(malformed)?;
        nodes.into_iter().try_for_each(|node| self.node(node))
    }

    fn weights(&mut self, graph: &'a proto::Graph) -> hexlift_diag::Result<()> {
        if !graph.sparse_initializers.is_empty() {
            let message = "the model has sparse weights, which hexlift does not read";
            return Err(Error::refused(
                Code::OpUnsupported,
                message,
                "Save the model with dense weights.",
            ));
        }
        for weight in &graph.initializers {
            let holder = four_bit_holder(weight.data_type);
            let bound = if holder.is_some() {
                Binding::FourBit
            } else {
                Binding::Value
            };
            let binding = match holder.map_or_else(|| dtype_from_code(weight.data_type), Ok) {
                Ok(_) => {
                    let tensor = weight
                        .decode_elements()
                        .map_err(|why| malformed(format!("`{}` {why}", weight.name)))?;
                    if self.depth == 0 {
                        self.weights.push(tensor.clone());
                    }
                    match check_size(tensor.ty()) {
                        Ok(()) => bound(self.graph.constant(tensor)),
                        Err(_) => Binding::Unsupported(format!("`{}` is too large: {}", weight.name, tensor.ty())),
                    }
                }
                Err(dtype) => Binding::Unsupported(format!("`{}` has the unsupported type {dtype}", weight.name)),
            };
            self.bind(&weight.name, binding)?;
        }
        Ok(())
    }

    fn bind(&mut self, name: &'a str, mut binding: Binding) -> hexlift_diag::Result<()> {
        // A node leaves out an optional output by giving it no name.
        if name.is_empty() {
            return Ok(());
        }
        if let Binding::Value(value) = &mut binding {
            *value = self.encodings.apply(&mut self.graph, name, *value)?;
            // The tensors of subgraphs and functions cannot be asked of the CPU reference.
            if self.depth == 0 && !self.inlined.contains(name) {
                self.graph.label(*value, name);
            }
        }
        self.bindings.insert(name, binding);
        Ok(())
    }

    fn node(&mut self, proto: &'a proto::Node) -> Result<(), Halt> {
        let origin = Arc::new(Origin::new(proto.label(), &proto.op_type));
        self.graph.current_origin = origin.clone();
        let results = match self.results(proto) {
            Ok(results) => results,
            Err(Halt::Refused(refusal)) if self.depth > 0 => return Err(refusal.inside(&origin).into()),
            Err(Halt::Refused(refusal)) => {
                let finding = refusal.about(&origin);
                // To look for further refusals would take the very time that the limits save.
                if finding.code == Code::WorkTooLarge && !self.is_hybrid {
                    let findings = [finding].into_iter().chain(self.refusals.drain(..));
                    return Err(Error::new(ErrorKind::Refused, findings).into());
                }
                self.refusals.push(finding);
                self.cut_out(proto)
            }
            Err(Halt::Unchecked) if self.depth == 0 => {
                self.unchecked += 1;
                self.cut_out(proto)
            }
            Err(halt) => return Err(halt),
        };
        let mut results = results.into_iter();
        for (index, name) in proto.outputs.iter().enumerate() {
            let missing = || format!("`{name}` is output {index} of {origin}, which hexlift does not compute");
            self.bind(name, results.next().unwrap_or_else(|| Binding::Unsupported(missing())))?;
        }
        Ok(())
    }

    /// A node that is refused is not charged for, since the CPU may run it.
    fn results(&mut self, proto: &'a proto::Node) -> Result<Vec<Binding>, Halt> {
        let before = self.graph.workload.totals;
        let results = self.decompose(proto);
        if results.is_err() {
            self.graph.workload.totals = before;
        }
        results
    }

    fn decompose(&mut self, proto: &'a proto::Node) -> Result<Vec<Binding>, Halt> {
        let import = operators::find(proto)?;
        let bound = |name: &String| {
            if name.is_empty() {
                None
            } else {
                self.bindings.get(name.as_str())
            }
        };
        let mut inputs = Vec::new();
        let mut has_four_bits = false;
        let mut list = Vec::new();
        for (index, binding) in proto.inputs.iter().map(bound).enumerate() {
            inputs.push(match (binding, import) {
                (None, _) | (Some(Binding::Sequence(_) | Binding::FourBit(_)), Import::Control(_)) => None,
                (Some(Binding::FourBit(value)), Import::Quantized(_)) => {
                    has_four_bits = true;
                    Some(*value)
                }
                (Some(Binding::Sequence(values)), Import::OnSequence(_)) if index == 0 => {
                    list.clone_from(values);
                    None
                }
                (Some(binding), _) => Some(binding.value()?),
            });
        }
        if proto.outputs.is_empty() {
            return Err(NodeError::invalid("it has no output").into());
        }
        let node = Node::new(proto, inputs, self.opset, self.index_mode);
        let g = &mut self.graph;
        let results = match import {
            Import::One(import) => vec![Binding::Value(import(g, &node)?)],
            Import::Many(import) => import(g, &node)?.into_iter().map(Binding::Value).collect(),
            Import::Quantized(import) => vec![import(g, &node, has_four_bits)?],
            Import::OnSequence(import) => vec![import(g, &node, list)?],
            Import::Control(import) => {
                let absent = || Binding::Unsupported("one of its inputs is missing".to_owned());
                let inputs = proto
                    .inputs
                    .iter()
                    .map(|name| bound(name).cloned().unwrap_or_else(absent))
                    .collect();
                // The reader gets all inputs as bindings, so they count as read.
                for index in 0..proto.inputs.len() {
                    node.optional(index);
                }
                import(self, &node, inputs)?
            }
        };
        node.check_all_read()?;
        Ok(results)
    }

    /// Makes the node's operands outputs and, where their types are declared, its results inputs. The rest of the
    /// model is then still checked, and the user hears of all refusals at once.
    fn cut_out(&mut self, proto: &proto::Node) -> Vec<Binding> {
        let mut reads_data = false;
        for name in proto.reads() {
            match self.bindings[name] {
                Binding::Value(value) if self.graph.tensor(value).is_some() => continue,
                Binding::Value(value) if self.graph.op(value).is_some() => self.graph.add_output(name, value),
                _ => {}
            }
            reads_data = true;
        }
        // The results of a node with constant operands would be constants, for which an input cannot stand.
        if !reads_data {
            return vec![Binding::Lost; proto.outputs.len()];
        }
        let placeholder = |name: &String| {
            let ty = self.declared.get(name.as_str())?.fixed_type()?;
            self.graph.add_input(name, ty).ok()
        };
        proto
            .outputs
            .iter()
            .map(placeholder)
            .map(|value| value.map_or(Binding::Lost, Binding::Value))
            .collect()
    }

    fn output(&mut self, name: &str) -> hexlift_diag::Result<()> {
        let g = &mut self.graph;
        let origin = Origin::new(name, "output");
        match self.bindings[name].value() {
            Ok(value) => {
                let ty = g.ty(value).clone();
                g.workload.add_port(&ty).map_err(|refusal| fatal(refusal, &origin))?;
                g.add_output(name, value);
            }
            Err(Halt::Refused(refusal)) => self.refusals.push(refusal.about(&origin)),
            Err(_) => {}
        }
        Ok(())
    }
}
