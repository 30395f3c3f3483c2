//! A few operators of a plan, cut out as a plan of their own.

use std::collections::{BTreeSet, HashMap, HashSet};

use hexlift_compiler::{
    Plan,
    plan::{Param, PlanTensor, Role},
};
use hexlift_tensor::{DType, Tensor};

use super::floor::bytes;

#[derive(Clone)]
pub(super) struct Slice {
    pub plan: Plan,
    /// The outputs that the whole plan keeps on the chip.
    inner_outputs: Vec<usize>,
}

impl Slice {
    /// What the nodes read from others becomes an input, and what none of them reads an output.
    pub fn cut(whole: &Plan, nodes: &BTreeSet<usize>) -> Self {
        let nodes: Vec<_> = nodes.iter().map(|&index| &whole.nodes[index]).collect();
        let read: HashSet<usize> = nodes.iter().flat_map(|node| node.inputs.clone()).collect();
        let written: HashSet<usize> = nodes.iter().flat_map(|node| node.outputs.clone()).collect();

        let mut plan = Plan::default();
        let mut inner_outputs = Vec::new();
        let mut positions = HashMap::new();
        for node in nodes {
            let mut node = node.clone();
            for index in node.inputs.iter_mut().chain(&mut node.outputs) {
                *index = *positions.entry(*index).or_insert_with(|| {
                    let mut tensor = whole.tensors[*index].clone();
                    if tensor.role == Role::Internal && !written.contains(index) {
                        tensor.role = Role::Input;
                    } else if tensor.role == Role::Internal && !read.contains(index) {
                        tensor.role = Role::Output;
                        inner_outputs.push(plan.tensors.len());
                    }
                    plan.tensors.push(tensor);
                    plan.tensors.len() - 1
                });
            }
            plan.nodes.push(node);
        }
        Self { plan, inner_outputs }
    }

    /// The bytes that it writes, and the whole plan does not.
    pub fn extra_bytes(&self) -> f64 {
        self.inner_outputs
            .iter()
            .map(|&index| bytes(&self.plan.tensors[index]))
            .sum()
    }

    /// The same slice with each image that it would write summed over its pixels, if there is one. To write an image,
    /// the NPU takes it out of its tiles, which can take ten times as long as the layer that made it.
    pub fn with_images_summed(&self) -> Option<Self> {
        let mut summed = self.clone();
        let Plan { tensors, nodes, .. } = &mut summed.plan;
        for output in &mut summed.inner_outputs {
            let mut sum = tensors[*output].clone();
            let is_real = sum.ty.dtype.is_float() || sum.quantization.is_some();
            if !is_real || sum.ty.rank() != 4 {
                continue;
            }
            sum.name += ".sum";
            sum.ty.shape[..3].fill(1);
            let mut node = nodes[0].clone();
            node.name = format!("sum{output}");
            "ReduceSum".clone_into(&mut node.op_type);
            let axes = Tensor::from_integers(DType::Uint32, &[3], [0, 1, 2]);
            node.params = vec![
                ("axes".to_owned(), Param::Tensor(axes)),
                ("keep_dims".to_owned(), Param::Bool(true)),
            ];
            node.inputs = vec![*output];
            node.outputs = vec![tensors.len()];
            tensors[*output].role = Role::Internal;
            *output = tensors.len();
            tensors.push(sum);
            nodes.push(node);
        }
        (summed.inner_outputs != self.inner_outputs).then_some(summed)
    }

    /// Slices with equal forms take the same time. They differ only in names, constants' values and scales.
    pub fn form(&self) -> Vec<String> {
        let tensors = &self.plan.tensors;
        let encoding = |tensor: &PlanTensor| tensor.quantization.as_ref().map(|params| params.encoding());
        let mut form = Vec::new();
        for tensor in tensors {
            // An operator does less if its operands share an encoding.
            let first_alike = tensors.iter().position(|other| encoding(other) == encoding(tensor));
            let bits = tensor.quantization.as_ref().map(|params| params.bits);
            form.push(format!("{:?} {} {bits:?} {first_alike:?}", tensor.role, tensor.ty));
        }
        for node in &self.plan.nodes {
            form.push(format!("{} {:?} {:?}", node.op_type, node.inputs, node.outputs));
            form.extend(node.params.iter().map(|(name, value)| format!("{name}={value}")));
        }
        form
    }
}
