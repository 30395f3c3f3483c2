//! A signature, with a name of its own for each port and each tensor. A file's names may be empty, or repeat.

use std::collections::HashSet;

use hexlift_tflite::{Model, Subgraph, TensorInfo};

use crate::{DeclaredInput, Dim, Signature, StoredPort};

/// The symbol of a dynamic first axis. The format has no symbols of its own.
pub const BATCH: &str = "batch";

/// A tensor's sizes, as the file declares them.
pub fn dims(info: &TensorInfo) -> Vec<Dim> {
    let dim = |(axis, &size): (usize, &usize)| {
        if info.open_axes.contains(&axis) {
            Dim::Open((axis == 0 && info.shape.len() > 1).then(|| BATCH.to_owned()))
        } else {
            Dim::Fixed(size)
        }
    };
    info.shape.iter().enumerate().map(dim).collect()
}

#[derive(Clone)]
pub(super) struct Entry {
    key: String,
    pub position: usize,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// One for each tensor of the subgraph. That of an input or an output is its first port's.
    pub names: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Port {
    pub name: String,
    pub tensor: usize,
    stored: StoredPort,
}

impl Port {
    fn new(subgraph: &Subgraph, tensor: usize, name: String, in_signature: String) -> Self {
        let info = &subgraph.tensors[tensor];
        let stored = StoredPort {
            name: in_signature,
            tensor: info.name.clone(),
            encoding: info.encoding(),
        };
        Self { name, tensor, stored }
    }
}

impl Entry {
    pub fn new(model: &Model, signature: hexlift_tflite::Signature) -> Self {
        let subgraph = &model.subgraphs[signature.subgraph];
        let mut taken = HashSet::new();
        let mut unique = |wanted: &str| {
            let mut name = if wanted.is_empty() { "tensor" } else { wanted }.to_owned();
            while !taken.insert(name.clone()) {
                name = format!("{name}_{}", taken.len());
            }
            name
        };
        let mut names = vec![None; subgraph.tensors.len()];
        let [inputs, outputs] = [signature.inputs, signature.outputs].map(|ports| {
            let port = |(in_signature, tensor): (String, usize)| {
                let name = unique(&in_signature);
                names[tensor].get_or_insert_with(|| name.clone());
                Port::new(subgraph, tensor, name, in_signature)
            };
            ports.into_iter().map(port).collect()
        });
        let names = names.into_iter().zip(&subgraph.tensors);
        Self {
            key: signature.key,
            position: signature.subgraph,
            inputs,
            outputs,
            names: names
                .map(|(name, info)| name.unwrap_or_else(|| unique(&info.name)))
                .collect(),
        }
    }

    pub fn subgraph<'a>(&self, model: &'a Model) -> &'a Subgraph {
        &model.subgraphs[self.position]
    }

    /// Makes these tensors the outputs.
    pub fn end_at(&mut self, model: &Model, tensors: &[usize]) {
        let port = |&tensor: &usize| {
            let name = &self.names[tensor];
            Port::new(self.subgraph(model), tensor, name.clone(), name.clone())
        };
        self.outputs = tensors.iter().map(port).collect();
    }

    pub fn declared_inputs(&self, model: &Model) -> Vec<DeclaredInput> {
        let declared = |port: &Port| {
            let info = &self.subgraph(model).tensors[port.tensor];
            DeclaredInput::new(&port.name, Some(dims(info)))
        };
        self.inputs.iter().map(declared).collect()
    }

    pub fn signature(&self) -> Signature {
        let ports = self.inputs.iter().chain(&self.outputs);
        Signature {
            key: Some(self.key.clone()).filter(|key| !key.is_empty()),
            ports: ports.map(|port| (port.name.clone(), port.stored.clone())).collect(),
        }
    }
}
