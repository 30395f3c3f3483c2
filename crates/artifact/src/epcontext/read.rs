//! Reads an EPContext model made by any tool.

use std::{collections::HashMap, ops::Range};

use hexlift_diag::Result;
use hexlift_onnx::{Model, dtype_from_code, proto};
use hexlift_tensor::{DType, Encoding, TensorType};

use super::{CONTENTS, CONTEXT_TYPE, DOMAIN, EMBED_MODE, MAIN_CONTEXT, OP_TYPE, PROVIDER, RENAMES, SOURCE};
use crate::{Blob, Content, Context, Item, Method, Partition, QNN, Value, method::Arguments, tree::Entry};

const WHAT: &str = "an EPContext model";

fn is_partition(node: &proto::Node) -> bool {
    node.op_type == OP_TYPE && node.domain == DOMAIN
}

pub(crate) fn is_compiled(model: &Model) -> bool {
    model.graph.nodes.iter().any(is_partition)
}

fn attribute<'a>(node: &'a proto::Node, name: &str) -> Option<&'a proto::Attribute> {
    node.attributes.iter().find(|attribute| attribute.name == name)
}

fn bytes_of<'a>(node: &'a proto::Node, name: &str) -> &'a [u8] {
    attribute(node, name)
        .and_then(|attribute| attribute.string.as_deref())
        .unwrap_or_default()
}

/// Both flags are set unless they are given as 0.
fn flag(node: &proto::Node, name: &str) -> bool {
    attribute(node, name).is_none_or(|attribute| attribute.int.unwrap_or(0) != 0)
}

pub(crate) fn read(entry: Entry, blob: &Blob, model: &Model) -> Result<Item> {
    let graph = &model.graph;
    let mut item = Item::new(blob, Content::EpContext);
    let values = Values::of(graph);
    let mut method = Method {
        name: graph.name.clone(),
        ..Method::default()
    };
    let mut files = HashMap::<&[u8], Range<usize>>::new();
    // These partitions have their graph in another node's binary.
    let mut borrowers = Vec::new();
    for node in &graph.nodes {
        if !is_partition(node) {
            *method.cpu_operators.entry(node.op_type.clone()).or_default() += 1;
            continue;
        }
        let source = String::from_utf8_lossy(bytes_of(node, SOURCE));
        let is_qnn = [PROVIDER, QNN].iter().any(|name| name.eq_ignore_ascii_case(&source));
        let contents = bytes_of(node, CONTENTS);
        let start = item.contexts.len();
        let mut add = |binary: Blob| {
            let found = Context::all_in(binary.clone())?.filter(|found| !found.is_empty());
            let why = || format!("what node `{}` has for its context binary is not one", node.name);
            item.contexts.extend(found.ok_or_else(|| blob.damaged(WHAT, why()))?);
            Result::<_>::Ok(start..item.contexts.len())
        };
        // A node can also stand for a DLC, which the device compiles.
        let contexts = if !is_qnn || bytes_of(node, CONTEXT_TYPE).eq_ignore_ascii_case(b"dlc") {
            0..0
        } else if !flag(node, MAIN_CONTEXT) {
            borrowers.push(method.partitions.len());
            0..0
        } else if flag(node, EMBED_MODE) {
            add(blob.narrow(contents))?
        } else if let Some(known) = files.get(contents) {
            known.clone()
        } else {
            let contexts = add(entry.open_beside(&String::from_utf8_lossy(contents))?)?;
            files.insert(contents, contexts.clone());
            contexts
        };
        // As in `x_quantized=x;`: the names that the binary has for the node's values.
        let renames = String::from_utf8_lossy(bytes_of(node, RENAMES));
        let renames: HashMap<_, _> = renames.split(';').filter_map(|pair| pair.split_once('=')).collect();
        let inner = |id: &String| values.inner(id, renames.get(id.as_str()).copied());
        let [inputs, outputs] = [&node.inputs, &node.outputs].map(|ids| ids.iter().map(inner).collect());
        let backend = if is_qnn { QNN.to_owned() } else { source.into_owned() };
        let arguments = Arguments::Named { inputs, outputs };
        method.partitions.push(Partition {
            backend,
            graph: node.name.clone(),
            contexts,
            arguments,
        });
    }
    if !borrowers.is_empty() && item.contexts.is_empty() {
        return Err(blob.damaged(WHAT, "none of its nodes has the context binary"));
    }
    for index in borrowers {
        method.partitions[index].contexts = 0..item.contexts.len();
    }

    method.inputs = graph
        .fed_inputs()
        .into_iter()
        .map(|input| values.outer(&input.name))
        .collect();
    method.outputs = graph.outputs.iter().map(|output| values.outer(&output.name)).collect();
    item.methods.push(method);
    Ok(item)
}

/// The values of a graph. By default ONNX Runtime leaves the quantizing of inputs and outputs to CPU operators.
struct Values<'a> {
    types: HashMap<&'a str, &'a proto::TensorType>,
    constants: HashMap<&'a str, &'a proto::Tensor>,
    /// Those conversions, by the name of the float value.
    conversions: HashMap<&'a str, Conversion<'a>>,
    /// The name of the float value for each quantized one.
    float_names: HashMap<&'a str, &'a str>,
}

/// A QuantizeLinear or DequantizeLinear node with one scale.
struct Conversion<'a> {
    float: &'a str,
    quantized: &'a str,
    encoding: Encoding,
}

impl<'a> Values<'a> {
    fn of(graph: &'a proto::Graph) -> Self {
        let declared = graph.value_infos.iter().chain(&graph.inputs).chain(&graph.outputs);
        let mut values = Self {
            types: declared
                .filter_map(|info| Some((info.name.as_str(), info.tensor_type()?)))
                .collect(),
            constants: graph
                .initializers
                .iter()
                .map(|tensor| (tensor.name.as_str(), tensor))
                .collect(),
            conversions: HashMap::new(),
            float_names: HashMap::new(),
        };
        for node in &graph.nodes {
            if let Some(conversion) = values.conversion(node) {
                values.float_names.insert(conversion.quantized, conversion.float);
                values.conversions.insert(conversion.float, conversion);
            }
        }
        values
    }

    fn conversion(&self, node: &'a proto::Node) -> Option<Conversion<'a>> {
        let (float, quantized) = match node.op_type.as_str() {
            "QuantizeLinear" => (node.inputs.first()?, node.outputs.first()?),
            "DequantizeLinear" => (node.outputs.first()?, node.inputs.first()?),
            _ => return None,
        };
        let scalar = |name: &String| {
            let tensor = self.constants.get(name.as_str())?.decode_elements().ok()?;
            (tensor.ty().elements() == 1).then_some(tensor)
        };
        let scale = scalar(node.inputs.get(1)?)?.to_f32()[0];
        let encoding = match node.inputs.get(2).filter(|name| !name.is_empty()) {
            Some(name) => {
                let zero_point = scalar(name)?;
                Encoding::of_type(zero_point.dtype(), scale, zero_point.to_i64()[0] as i32)
            }
            None => Encoding::of_type(self.ty(quantized).map_or(DType::Uint8, |ty| ty.dtype), scale, 0),
        };
        Some(Conversion {
            float,
            quantized,
            encoding,
        })
    }

    fn ty(&self, name: &str) -> Option<TensorType> {
        let declared = self.types.get(name)?;
        let shape = declared
            .shape
            .as_ref()?
            .dims
            .iter()
            .map(proto::Dim::fixed)
            .collect::<Option<Vec<_>>>()?;
        Some(TensorType::new(dtype_from_code(declared.data_type).ok()?, shape)).filter(|ty| ty.bytes().is_some())
    }

    /// A value as a partition sees it. The binary may know it by the name of the float value that it is converted from or to.
    fn inner(&self, id: &str, renamed: Option<&str>) -> Value {
        Value::named(
            id,
            renamed.or(self.float_names.get(id).copied()).unwrap_or(id),
            self.ty(id),
        )
    }

    /// A value as the app sees it.
    fn outer(&self, name: &str) -> Value {
        match self.conversions.get(name) {
            Some(&Conversion {
                quantized, encoding, ..
            }) => Value {
                conversion: Some(encoding),
                ..Value::named(quantized, name, self.ty(name))
            },
            None => Value::named(name, name, self.ty(name)),
        }
    }
}
