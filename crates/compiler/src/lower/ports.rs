//! The graph's inputs and outputs.

use std::sync::Arc;

use hexlift_tensor::TensorType;

use super::{
    Call, Lowering,
    precision::{check_port, npu_dtype},
};
use crate::{Origin, Port, graph::Value, plan::Role};

impl Lowering<'_> {
    pub(super) fn input(&mut self, name: &str, value: Value, is_read: bool) {
        self.origin = self.graph.origin(value).clone();
        let (ty, fixed) = (self.graph.ty(value), self.held(value));
        let mut held = self.port(name, value, Role::Input);
        let is_ready = if fixed.is_some() { self.scheme.quantized_io } else { npu_dtype(ty.dtype) == ty.dtype };
        if is_read && !is_ready {
            let port = held;
            held = self.internal(ty.dtype, &ty.shape, fixed);
            self.node(Call::new(if fixed.is_some() { "Quantize" } else { "Cast" }), vec![port], held);
        }
        self.tensors.insert(value, held);
    }

    /// Each output gets a node of its own, because it may also be an input, a constant or another output.
    pub(super) fn output(&mut self, name: &str, value: Value) {
        self.origin = Arc::new(Origin::new(name, "output"));
        let (dtype, port) = (self.graph.dtype(value), self.port(name, value, Role::Output));
        if self.held(value).is_some() {
            let call = Call::new(if self.scheme.quantized_io { "Reshape" } else { "Dequantize" });
            return self.node(call, vec![self.tensors[&value]], port);
        }
        let call = Call::new(if npu_dtype(dtype) == dtype { "Reshape" } else { "Cast" });
        match self.operand(value, 0, &call) {
            Ok(held) => self.node(call, vec![held], port),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub(super) fn tap(&mut self, value: Value) {
        self.origin = self.graph.origin(value).clone();
        let (ty, held) = (self.graph.ty(value), self.tensors[&value]);
        let port = self.internal(ty.dtype, &ty.shape, self.encodings.get(&held).copied());
        let tensor = &mut self.plan.tensors[port];
        tensor.role = Role::Output;
        self.plan.outputs.push((Port { name: tensor.name.clone(), ty: tensor.ty.clone() }, port));
        self.node(Call::new("Reshape"), vec![held], port);
    }

    fn port(&mut self, name: &str, value: Value, role: Role) -> usize {
        let (ty, fixed) = (self.graph.ty(value), self.held(value).filter(|_| self.scheme.quantized_io));
        let dtype = check_port(ty).map_or_else(
            |refusal| {
                self.refuse(refusal);
                npu_dtype(ty.dtype)
            },
            |()| ty.dtype,
        );
        let index = self.tensor(Some(name), TensorType::new(dtype, ty.shape.clone()), role);
        self.encode(index, fixed);
        let ty = TensorType::new(fixed.map_or(ty.dtype, |it| it.dtype()), ty.shape.clone());
        let ports = if role == Role::Input { &mut self.plan.inputs } else { &mut self.plan.outputs };
        ports.push((Port { name: name.to_owned(), ty }, index));
        index
    }
}
