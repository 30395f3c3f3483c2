//! The inputs and outputs that a model's file holds as integers, though its graph was imported with floats.

use hexlift_compiler::{Plan, plan::Role};
use hexlift_frontend::Signature;
use hexlift_tensor::Encoding;

/// Gives those ports their own type, scale and zero point again. One that the user's options changed stays as it is.
pub(crate) fn keep_quantized(plan: &mut Plan, signature: &Signature) {
    let mut changed = Vec::new();
    for (port, tensor) in plan.inputs.iter_mut().chain(&mut plan.outputs) {
        let encoding = signature.ports.get(&port.name).and_then(|stored| stored.encoding);
        if let Some(encoding) = encoding.filter(|_| port.ty.dtype.is_float()) {
            port.ty.dtype = encoding.dtype();
            changed.push((*tensor, encoding));
        }
    }
    for (port, encoding) in changed {
        quantize(plan, port, encoding);
    }
}

/// A port of floats meets only the node that converts it, which becomes the conversion of the integers.
fn quantize(plan: &mut Plan, port: usize, encoding: Encoding) {
    plan.tensors[port].ty.dtype = encoding.dtype();
    plan.tensors[port].quantization = Some(encoding.into());
    let is_input = plan.tensors[port].role == Role::Input;
    for node in &mut plan.nodes {
        let (outer, inner) = if is_input {
            (&node.inputs, &node.outputs)
        } else {
            (&node.outputs, &node.inputs)
        };
        if *outer != [port] {
            continue;
        }
        let op_type = match plan.tensors[inner[0]]
            .quantization
            .as_ref()
            .map(|params| params.encoding())
        {
            Some(same) if same == Some(encoding) => "Reshape",
            Some(_) => "Convert",
            None if is_input => "Dequantize",
            None => "Quantize",
        };
        op_type.clone_into(&mut node.op_type);
    }
}
