//! The graph's inputs and outputs.

use std::sync::Arc;

use hexlift_diag::Hint;
use hexlift_ir::{NodeError, Origin, Port, Value};
use hexlift_tensor::{DType, Encoding, TensorType, typed_port_shape};

use super::{
    Call, Lowering,
    precision::{check_port, npu_dtype},
};
use crate::htp::plan::Role;

impl Lowering<'_> {
    pub(super) fn input(&mut self, name: &str, value: Value, is_read: bool) {
        self.origin = self.graph.origin(value).clone();
        let ty = self.graph.ty(value);
        let encoding = self.encoding_of(value);
        let mut tensor = self.port(name, value, Role::Input);
        self.with_unit_scale(tensor, Role::Input);
        let is_ready = if encoding.is_some() {
            self.scheme.quantized_io
        } else {
            npu_dtype(ty.dtype) == ty.dtype
        };
        let is_folded = self.plan.tensors[tensor].ty.shape.last() != ty.shape.last() && ty.rank() > 0;
        if is_read && (!is_ready || is_folded) {
            let port = tensor;
            tensor = self.internal(ty.dtype, &ty.shape, encoding);
            let op_type = if is_ready {
                "Reshape"
            } else if encoding.is_some() {
                "Quantize"
            } else {
                "Cast"
            };
            self.convert_port(Call::new(op_type), port, tensor);
        }
        self.tensors.insert(value, tensor);
    }

    /// Each output gets a node of its own, because it may also be an input, a constant or another output.
    pub(super) fn output(&mut self, name: &str, value: Value) {
        self.origin = Arc::new(Origin::new(name, "output"));
        let dtype = self.graph.dtype(value);
        let port = self.port(name, value, Role::Output);
        if self.encoding_of(value).is_some() {
            let call = Call::new(if self.scheme.quantized_io {
                "Reshape"
            } else {
                "Dequantize"
            });
            return self.convert_port(call, self.tensors[&value], port);
        }
        if dtype == DType::Int8 && !self.scheme.encodings.is_empty() {
            let reason =
                "its int8 values could differ from the CPU's by one, and it has no scale that says how much that is";
            self.refuse(NodeError::unsupported(reason, Hint::DequantizeOutput));
        }
        let unit_scale = self.with_unit_scale(port, Role::Output);
        let call = Call::new(match unit_scale {
            Some(unit_scale) if unit_scale.zero_point > 0 => "Convert",
            None if npu_dtype(dtype) != dtype => "Cast",
            _ => "Reshape",
        });
        let tensor = self.operand(value, 0, &call);
        match tensor
            .and_then(|tensor| unit_scale.map_or(Ok(tensor), |unit_scale| self.cast_to_fixed(tensor, unit_scale)))
        {
            Ok(tensor) => self.convert_port(call, tensor, port),
            Err(refusal) => self.refuse(refusal),
        }
    }

    pub(super) fn debug_output(&mut self, value: Value) {
        self.origin = self.graph.origin(value).clone();
        let ty = self.graph.ty(value);
        let tensor = self.tensors[&value];
        let port = self.internal(ty.dtype, &ty.shape, self.encodings.get(&tensor).copied());
        let output = &mut self.plan.tensors[port];
        output.role = Role::Output;
        self.plan.outputs.push((
            Port {
                name: output.name.clone(),
                ty: output.ty.clone(),
            },
            port,
        ));
        self.node(Call::new("Reshape"), vec![tensor], port);
    }

    /// Converts from a port or to one, with a reshape on the inner side if the port is folded.
    fn convert_port(&mut self, call: Call, from: usize, to: usize) {
        let is_input = self.plan.tensors[from].role == Role::Input;
        let [port, inner] =
            if is_input { [from, to] } else { [to, from] }.map(|index| self.plan.tensors[index].clone());
        if port.ty.shape == inner.ty.shape {
            return self.node(call, vec![from], to);
        }
        let middle = self.tensor(None, TensorType::new(inner.ty.dtype, port.ty.shape), Role::Internal);
        self.plan.tensors[middle].quantization = inner.quantization;
        let [first, second] = if is_input {
            [call, Call::new("Reshape")]
        } else {
            [Call::new("Reshape"), call]
        };
        self.node(first, vec![from], middle);
        self.node(second, vec![middle], to);
    }

    /// The NPU casts these integers only as fixed point with a scale of one. Makes a port that, and gives its range.
    fn with_unit_scale(&mut self, port: usize, role: Role) -> Option<Encoding> {
        let tensor = &mut self.plan.tensors[port];
        let (bits, zero_point) = match (tensor.ty.dtype, role) {
            _ if tensor.quantization.is_some() => return None,
            (DType::Int8, _) => (8, 1 << 7),
            (DType::Int16, Role::Output) => (16, 1 << 15),
            (DType::Uint16, Role::Output) => (16, 0),
            _ => return None,
        };
        tensor.quantization = Some(Encoding::new(bits, 1.0, 0).into());

        Some(Encoding::new(bits, 1.0, zero_point))
    }

    fn port(&mut self, name: &str, value: Value, role: Role) -> usize {
        let ty = self.graph.ty(value);
        let encoding = if self.scheme.quantized_io {
            self.encoding_of(value)
        } else {
            None
        };
        let dtype = check_port(
            &TensorType::new(encoding.map_or(ty.dtype, |_| DType::Float32), ty.shape.clone()),
            role,
        )
        .map_or_else(
            |refusal| {
                self.refuse(refusal);
                npu_dtype(ty.dtype)
            },
            |()| ty.dtype,
        );
        let index = self.tensor(Some(name), TensorType::new(dtype, typed_port_shape(ty)), role);
        self.encode(index, encoding);
        let ty = TensorType::new(encoding.map_or(ty.dtype, |encoding| encoding.dtype()), ty.shape.clone());
        let ports = if role == Role::Input {
            &mut self.plan.inputs
        } else {
            &mut self.plan.outputs
        };
        ports.push((
            Port {
                name: name.to_owned(),
                ty,
            },
            index,
        ));
        index
    }
}
