//! A model that is lowered, under the names that its format needs.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use hexlift_artifact::{FileDigest, GraphRecord, Port, SourceRecord, pte};
use hexlift_compiler::{Encodings, Plan, Precision, Program, Quantized, plan::Role};
use hexlift_tensor::ImageForms;

use super::output::{Format, file_name};
use crate::{event::Event, toolchain::Toolchain};

#[derive(Clone)]
pub(super) struct Graph {
    pub name: String,
    pub plan: Plan,
    pub arithmetic: Arithmetic,
    /// Of the inputs that are quantized.
    pub ranges: Vec<Option<[f32; 2]>>,
}

/// How a graph computes.
#[derive(Clone)]
pub(super) struct Arithmetic {
    /// The coarsest comes first.
    pub precisions: Vec<Precision>,
    pub encodings: Option<Arc<Encodings>>,
    pub raised: Vec<String>,
    /// The inputs that it converts for the model.
    pub images: ImageForms,
}

/// What a manifest says of a graph, but for its source. Unlike the graph, it does not hold on to the weights.
pub(super) struct GraphInterface {
    name: String,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl Graph {
    pub fn of_plan(name: String, plan: Plan) -> Self {
        let arithmetic = Arithmetic {
            precisions: vec![Precision::Fp16],
            encodings: None,
            raised: Vec::new(),
            images: ImageForms::new(),
        };
        Self { name, ranges: vec![None; plan.inputs.len()], plan, arithmetic }
    }

    pub fn lower(toolchain: &Toolchain, program: &Program, name: String, format: Format) -> Self {
        let mut plan = program.lower();
        match format {
            Format::Binary => {}
            Format::Pte(_) => rename_for_executorch(&mut plan),
            Format::EpContext => drop_repeated_outputs(&mut plan),
        }
        toolchain.report(Event::Log(&format!("Rewrites: {:?}\n{plan}", program.optimized().rewrites())));
        Self { ranges: program.input_ranges(), ..Self::of_plan(name, plan) }
    }

    pub fn lower_quantized(toolchain: &Toolchain, quantized: Quantized, name: String, format: Format) -> Self {
        let Quantized { program, encodings, precisions, promoted: raised, .. } = quantized;
        let arithmetic =
            Arithmetic { precisions, encodings: Some(Arc::new(encodings)), raised, images: ImageForms::new() };
        Self { arithmetic, ..Self::lower(toolchain, &program, name, format) }
    }

    /// The size of the constants on the NPU.
    pub fn weight_bytes(&self) -> u64 {
        let constants = self.plan.tensors.iter().filter(|tensor| tensor.data.is_some());
        constants.map(|tensor| (tensor.ty.elements() * tensor.ty.dtype.size()) as u64).sum()
    }

    pub fn interface(&self) -> GraphInterface {
        let port = |(port, tensor): &(hexlift_ir::Port, usize)| Port {
            name: port.name.clone(),
            tensor: self.plan.tensors[*tensor].name.clone(),
            dtype: port.ty.dtype,
            shape: port.ty.shape.clone(),
            range: None,
        };
        let inputs =
            self.plan.inputs.iter().zip(&self.ranges).map(|(input, &range)| Port { range, ..port(input) }).collect();
        let outputs = self.plan.outputs.iter().map(port).collect();
        GraphInterface { name: self.name.clone(), inputs, outputs }
    }
}

impl GraphInterface {
    pub fn record(self, model: &Path, digest: FileDigest) -> GraphRecord {
        let Self { name, inputs, outputs } = self;
        GraphRecord { name, source: SourceRecord { file: file_name(model), digest }, inputs, outputs }
    }
}

fn rename_for_executorch(plan: &mut Plan) {
    for (position, &(_, index)) in plan.inputs.iter().enumerate() {
        plan.tensors[index].name = pte::input_name(position, &plan.tensors[index].name);
    }
    for &(_, index) in &plan.outputs {
        plan.tensors[index].name = pte::output_name(&plan.tensors[index].name);
    }
    // The runtime reads only how a name begins, so a clash is settled at its end.
    let mut taken = HashSet::new();
    for tensor in &mut plan.tensors {
        while !taken.insert(tensor.name.clone()) {
            tensor.name.push('_');
        }
    }
}

/// ONNX Runtime itself serves an output that is an input or an earlier output, and wants no such tensor in the binary.
fn drop_repeated_outputs(plan: &mut Plan) {
    let mut first: HashMap<_, _> = plan.inputs.iter().map(|(port, tensor)| (port.name.clone(), *tensor)).collect();
    for (port, tensor) in &mut plan.outputs {
        let original = *first.entry(port.name.clone()).or_insert(*tensor);
        if original != *tensor {
            plan.nodes.retain(|node| node.outputs != [*tensor]);
            plan.tensors[*tensor].role = Role::Internal;
            *tensor = original;
        }
    }
}
