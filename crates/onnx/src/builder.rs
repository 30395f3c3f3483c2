//! Builds small models in code.

use std::collections::BTreeSet;

use bytes::Bytes;
use hexlift_tensor::{DType, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    Model, dtype_to_code,
    proto::{self, attribute_kind},
};

/// Builds an ONNX graph. Values are referred to by name, and each method returns the name that it defined.
///
/// ```
/// let mut g = hexlift_onnx::GraphBuilder::new(20);
/// let x = g.input("x", &[1, 8]);
/// let weights = g.random(&[8, 4]);
/// let scores = g.op("MatMul", [&x, &weights]);
/// let y = g.node("Softmax", [&scores]).attr("axis", -1).finish();
/// g.output("y", &y);
/// assert_eq!(g.model().graph.nodes.len(), 3);
/// ```
pub struct GraphBuilder {
    /// The graph so far, for whatever the methods cannot express.
    pub graph: proto::Graph,
    opset: i64,
    rng: ChaCha8Rng,
}

impl GraphBuilder {
    /// An empty graph for this version of the standard operators.
    pub fn new(opset: i64) -> Self {
        let graph = proto::Graph {
            name: "main".to_owned(),
            ..Default::default()
        };
        Self {
            graph,
            opset,
            rng: ChaCha8Rng::seed_from_u64(0),
        }
    }

    /// Declares a float32 input.
    pub fn input(&mut self, name: &str, shape: &[usize]) -> String {
        self.typed_input(name, DType::Float32, shape)
    }

    /// Declares an input of any type. A dimension that does not display as a number is a symbol.
    pub fn typed_input(&mut self, name: &str, dtype: DType, shape: &[impl ToString]) -> String {
        self.graph.inputs.push(Self::value_info(name, dtype, shape));
        name.to_owned()
    }

    /// Describes a value as [`Self::typed_input`] does.
    pub fn value_info(name: &str, dtype: DType, shape: &[impl ToString]) -> proto::ValueInfo {
        let dim = |text: String| match text.parse() {
            Ok(size) => proto::Dim {
                size: Some(size),
                symbol: None,
            },
            Err(_) => proto::Dim {
                size: None,
                symbol: Some(text),
            },
        };
        let shape = proto::Shape {
            dims: shape.iter().map(|size| dim(size.to_string())).collect(),
        };
        let tensor = proto::TensorType {
            data_type: dtype_to_code(dtype),
            shape: Some(shape),
        };
        proto::ValueInfo {
            name: name.to_owned(),
            ty: Some(proto::Type {
                tensor: Some(tensor),
                ..Default::default()
            }),
        }
    }

    /// Makes `value` an output under `name`, leaving its type to be inferred.
    pub fn output(&mut self, name: &str, value: &str) {
        self.node("Identity", [value]).finish_as(&[name]);
        self.graph.outputs.push(proto::ValueInfo::untyped(name));
    }

    /// Adds an initializer.
    pub fn constant(&mut self, tensor: Tensor) -> String {
        let name = format!("c{}", self.graph.initializers.len());
        self.graph
            .initializers
            .push(proto::Tensor::from_elements(&name, &tensor));
        name
    }

    /// Adds a float32 scalar.
    pub fn scalar(&mut self, value: f32) -> String {
        self.constant(Tensor::from_f32(&[], [value]))
    }

    /// Adds a vector of int64, as shapes and axes are given.
    pub fn ints(&mut self, values: &[i64]) -> String {
        self.constant(Tensor::from_integers(
            DType::Int64,
            &[values.len()],
            values.iter().copied(),
        ))
    }

    /// Adds seeded float32 weights between -0.5 and 0.5.
    pub fn random(&mut self, shape: &[usize]) -> String {
        self.random_between(shape, -0.5, 0.5)
    }

    /// Adds seeded float32 weights between two bounds.
    pub fn random_between(&mut self, shape: &[usize], low: f32, high: f32) -> String {
        let values = (0..shape.iter().product()).map(|_| self.rng.random_range(low..high));
        let tensor = Tensor::from_f32(shape, values);
        self.constant(tensor)
    }

    /// Adds a node that has no attributes and one output.
    pub fn op(&mut self, op_type: &str, inputs: impl IntoIterator<Item = impl AsRef<str>>) -> String {
        self.node(op_type, inputs).finish()
    }

    /// Begins a node. It is named after its type and position, as in `Conv_3`.
    pub fn node(&mut self, op_type: &str, inputs: impl IntoIterator<Item = impl AsRef<str>>) -> NodeBuilder<'_> {
        let node = proto::Node {
            name: format!("{op_type}_{}", self.graph.nodes.len()),
            op_type: op_type.to_owned(),
            inputs: inputs.into_iter().map(|name| name.as_ref().to_owned()).collect(),
            ..Default::default()
        };
        NodeBuilder {
            graph: &mut self.graph,
            node,
        }
    }

    /// The model, as if it had been loaded from a file.
    pub fn model(&self) -> Model {
        let domains: BTreeSet<&str> = self
            .graph
            .nodes
            .iter()
            .map(|node| node.domain.as_str())
            .chain([""])
            .collect();
        let version = |domain: &str| if domain.is_empty() { self.opset } else { 1 };
        let opsets = domains
            .into_iter()
            .map(|domain| proto::Opset {
                domain: domain.to_owned(),
                version: version(domain),
            })
            .collect();
        Model::new(self.graph.clone(), opsets, 10)
    }

    /// The contents of a `.onnx` file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.model().to_bytes()
    }
}

/// A node that is being given its attributes.
#[must_use = "the node is added by `finish`"]
pub struct NodeBuilder<'a> {
    graph: &'a mut proto::Graph,
    node: proto::Node,
}

impl NodeBuilder<'_> {
    /// Gives the node another name.
    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.node.name);
        self
    }

    /// Takes the operator from version 1 of another set than the standard one.
    pub fn in_domain(mut self, domain: &str) -> Self {
        domain.clone_into(&mut self.node.domain);
        self
    }

    /// Sets an attribute.
    pub fn attr(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.node.attributes.push(proto::Attribute {
            name: name.to_owned(),
            ..value.into().0
        });
        self
    }

    /// Adds the node with one output, and returns that output's name.
    pub fn finish(self) -> String {
        let output = format!("{}_out", self.node.name);
        self.finish_as(&[&output]);
        output
    }

    /// Adds the node with these outputs.
    pub fn finish_as(mut self, outputs: &[&str]) {
        self.node.outputs = outputs.iter().map(|&name| name.to_owned()).collect();
        self.graph.nodes.push(self.node);
    }
}

/// The value of an attribute, made with `From`.
#[derive(Clone, Debug)]
pub struct Attribute(proto::Attribute);

macro_rules! attribute_from {
    ($($value:ident: $type:ty => $kind:ident, $field:ident: $stored:expr;)*) => {$(
        impl From<$type> for Attribute {
            fn from($value: $type) -> Self {
                Self(proto::Attribute { kind: attribute_kind::$kind, $field: $stored, ..Default::default() })
            }
        }
    )*};
}

attribute_from! {
    value: i64 => INT, int: Some(value);
    value: f32 => FLOAT, float: Some(value);
    value: &str => STRING, string: Some(Bytes::copy_from_slice(value.as_bytes()));
    value: Bytes => STRING, string: Some(value);
    value: Vec<i64> => INTS, ints: value;
    value: Vec<f32> => FLOATS, floats: value;
    value: Vec<&str> => STRINGS, strings: value.iter().map(|text| Bytes::copy_from_slice(text.as_bytes())).collect();
    value: Tensor => TENSOR, tensor: Some(Box::new(proto::Tensor::from_elements("", &value)));
    value: proto::Graph => GRAPH, graph: Some(Box::new(value));
}

impl<const N: usize> From<[i64; N]> for Attribute {
    fn from(values: [i64; N]) -> Self {
        values.to_vec().into()
    }
}
