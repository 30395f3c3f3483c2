//! The report on what a runtime can call in a `.pte`, a `.tflite` or an EPContext model.

use std::collections::BTreeMap;

use hexlift_artifact::{Method, Partition, Value};
use hexlift_frontend::{Dim, tflite};
use hexlift_tensor::DType;
use hexlift_tflite::{Model, Signature};
use serde::Serialize;

/// A method of a `.pte`, a signature of a `.tflite`, or the graph of an EPContext model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MethodReport {
    /// Its name.
    pub name: String,
    /// What the app passes, in order.
    pub inputs: Vec<ValueReport>,
    /// What the app gets, in order.
    pub outputs: Vec<ValueReport>,
    /// The parts that are handed to a backend, in the order in which they run.
    pub partitions: Vec<PartitionReport>,
    /// The operators that are left on the CPU, and how many there are of each.
    pub cpu_operators: BTreeMap<String, usize>,
}

/// An input or output as the app sees it. Each field is there if the file states it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ValueReport {
    /// Its name.
    pub name: Option<String>,
    /// The type of its elements.
    pub dtype: Option<DType>,
    /// The size of each axis.
    pub shape: Option<Vec<Dimension>>,
}

/// The size of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Dimension {
    /// A number.
    Fixed(usize),
    /// The name of a dynamic dimension, or `?`.
    Open(String),
}

/// A part of a method that one backend runs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PartitionReport {
    /// `QNN`, or the file's name for another backend.
    pub backend: String,
    /// The positions in [`Inspection::contexts`](super::Inspection::contexts) of the contexts that may hold its graph.
    /// There are none if the device must compile it.
    pub contexts: Vec<usize>,
}

impl MethodReport {
    /// Of a model that is not compiled.
    pub(super) fn of_signature(model: &Model, signature: &Signature) -> Self {
        let value = |(name, tensor): &(String, usize)| {
            let info = &model.subgraphs[signature.subgraph].tensors[*tensor];
            let dimension = |dim: Dim| match dim {
                Dim::Fixed(size) => Dimension::Fixed(size),
                Dim::Open(symbol) => Dimension::Open(symbol.unwrap_or_else(|| "?".to_owned())),
            };
            ValueReport {
                name: Some(name.clone()),
                dtype: info.element.dtype(),
                shape: Some(tflite::dims(info).into_iter().map(dimension).collect()),
            }
        };
        Self {
            name: signature.key.clone(),
            inputs: signature.inputs.iter().map(value).collect(),
            outputs: signature.outputs.iter().map(value).collect(),
            partitions: Vec::new(),
            cpu_operators: BTreeMap::new(),
        }
    }

    pub(super) fn new(method: &Method) -> Self {
        let value = |Value { name, ty, .. }: &Value| ValueReport {
            name: name.clone(),
            dtype: ty.as_ref().map(|ty| ty.dtype),
            shape: ty
                .as_ref()
                .map(|ty| ty.shape.iter().copied().map(Dimension::Fixed).collect()),
        };
        let partition = |partition: &Partition| PartitionReport {
            backend: partition.backend.clone(),
            contexts: partition.contexts.clone().collect(),
        };
        Self {
            name: method.name.clone(),
            inputs: method.inputs.iter().map(value).collect(),
            outputs: method.outputs.iter().map(value).collect(),
            partitions: method.partitions.iter().map(partition).collect(),
            cpu_operators: method.cpu_operators.clone(),
        }
    }
}
