//! A lowered graph, and what a manifest says of it.

use std::collections::BTreeMap;

use hexlift_artifact::{GraphRecord, Port, SourceRecord};
use hexlift_compiler::Plan;
use hexlift_tensor::Encoding;

#[derive(Clone)]
pub(crate) struct NamedPlan {
    /// The graph's name in the context binary.
    pub name: String,
    /// The position of its model among those of the build.
    pub model: usize,
    pub plan: Plan,
}

/// A graph's name, inputs and outputs. Unlike its plan, it does not hold on to the weights.
#[derive(Clone)]
pub(crate) struct Signature {
    pub name: String,
    pub inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Those of the inputs and outputs that are fixed point, by their names in the binary.
    pub encodings: BTreeMap<String, Encoding>,
}

impl NamedPlan {
    /// The size of the constants on the NPU.
    pub fn weight_bytes(&self) -> u64 {
        let constants = self.plan.tensors.iter().filter(|tensor| tensor.data.is_some());
        constants
            .map(|tensor| (tensor.ty.elements() * tensor.ty.dtype.size()) as u64)
            .sum()
    }

    /// A hash of all that some plans compute, which two builds share only if they are the same.
    pub fn fingerprint(plans: &[Self]) -> u64 {
        let mut hasher = blake3::Hasher::new();
        for Self { name, plan, .. } in plans {
            ciborium::into_writer(&(name, &plan.tensors, &plan.nodes), &mut hasher).expect("a hasher takes any bytes");
            for constant in plan.tensors.iter().filter_map(|tensor| tensor.data.as_ref()) {
                hasher.update_rayon(&constant.to_bytes());
            }
        }
        let mut first = [0; 8];
        hasher.finalize_xof().fill(&mut first);
        u64::from_le_bytes(first)
    }

    /// `input_ranges` has the range of each input that is quantized.
    pub fn signature(&self, input_ranges: &[Option<[f32; 2]>]) -> Signature {
        let port = |(port, tensor): &(hexlift_ir::Port, usize)| Port {
            name: port.name.clone(),
            tensor: self.plan.tensors[*tensor].name.clone(),
            dtype: port.ty.dtype,
            shape: port.ty.shape.clone(),
            range: None,
        };
        let mut inputs: Vec<_> = self.plan.inputs.iter().map(port).collect();
        for (input, &range) in inputs.iter_mut().zip(input_ranges) {
            input.range = range;
        }
        let encoding = |&(_, tensor): &(hexlift_ir::Port, usize)| {
            let tensor = &self.plan.tensors[tensor];
            Some((tensor.name.clone(), tensor.quantization.as_ref()?.encoding()?))
        };
        Signature {
            encodings: self
                .plan
                .inputs
                .iter()
                .chain(&self.plan.outputs)
                .filter_map(encoding)
                .collect(),
            name: self.name.clone(),
            inputs,
            outputs: self.plan.outputs.iter().map(port).collect(),
        }
    }
}

impl Signature {
    pub fn record(&self, source: SourceRecord) -> GraphRecord {
        let Self {
            name, inputs, outputs, ..
        } = self.clone();
        GraphRecord {
            name,
            source,
            inputs,
            outputs,
        }
    }
}
