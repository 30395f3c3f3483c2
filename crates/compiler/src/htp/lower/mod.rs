//! Turns an optimized graph into a plan, one QNN operator for each node.
//!
//! Inside the plan floats are fp16 or fixed point, and integers int32. Conversions at the edges keep the model's own types.

mod cast;
mod encoding;
mod operators;
mod ports;
mod precision;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hexlift_diag::Finding;
use hexlift_ir::{
    Graph, MOVE_OUT, NodeError, Origin, Result, Source, Value,
    ops::{Op, Unary},
};
use hexlift_tensor::{DType, Encoding, QuantizedTensor, Range, Tensor, TensorType, ViewKey};

use self::precision::{check_constant, check_wrapping, npu_dtype};
use super::{call::Call, limits::MAX_RANK};
use crate::{
    htp::plan::{Plan, PlanNode, PlanTensor, Role},
    rewrite::PassOptions,
    scheme::{Operand, Scheme},
};

/// `debug_outputs` are values that become further outputs, just as they are stored.
pub(crate) fn lower(
    graph: &Graph,
    scheme: &Scheme,
    options: &PassOptions,
    debug_outputs: &[Value],
    refusals: Vec<Finding>,
) -> Plan {
    let port_names = graph
        .inputs()
        .iter()
        .chain(graph.outputs())
        .map(|(name, _)| name.clone());
    let mut lowering = Lowering {
        graph,
        scheme,
        options,
        plan: Plan {
            refusals,
            ..Plan::default()
        },
        tensors: HashMap::new(),
        constants: HashMap::new(),
        encodings: HashMap::new(),
        conversions: HashMap::new(),
        reserved_names: port_names.collect(),
        used_names: HashSet::new(),
        origin: Arc::default(),
    };
    let live = graph.live();
    let read: HashSet<Value> = live
        .iter()
        .filter(|&&(_, users)| users > 0)
        .map(|&(value, _)| value)
        .collect();
    graph
        .inputs()
        .iter()
        .for_each(|(name, value)| lowering.input(name, *value, read.contains(value)));
    live.iter().for_each(|&(value, _)| lowering.operator(value));
    graph
        .outputs()
        .iter()
        .for_each(|(name, value)| lowering.output(name, *value));
    debug_outputs.iter().for_each(|&value| lowering.debug_output(value));
    if lowering.plan.refusals.is_empty() && graph.inputs().iter().all(|(_, value)| !read.contains(value)) {
        let reason = "no output depends on the values of an input, and the NPU cannot run such a graph";
        lowering.refuse(NodeError::unsupported(
            reason,
            "Check that the export traced the inputs through the model.",
        ));
    }
    lowering.plan
}

struct Lowering<'a> {
    graph: &'a Graph,
    scheme: &'a Scheme,
    options: &'a PassOptions,
    plan: Plan,
    /// The tensor that holds each value that is not a constant.
    tensors: HashMap<Value, usize>,
    constants: HashMap<ViewKey, usize>,
    /// The encodings of the activations that are quantized.
    encodings: HashMap<usize, Encoding>,
    /// The copies of tensors in other encodings, or in fp16.
    conversions: HashMap<(usize, Option<Encoding>), usize>,
    /// The model's input and output names, which no other tensor may take.
    reserved_names: HashSet<String>,
    used_names: HashSet<String>,
    /// What is being lowered.
    origin: Arc<Origin>,
}

impl Lowering<'_> {
    fn operator(&mut self, value: Value) {
        let Source::Op(op, operands) = self.graph.source(value) else {
            return;
        };
        self.origin = self.graph.origin(value).clone();
        let ty = self.graph.ty(value);
        let result = self.try_operator(value, op, operands).unwrap_or_else(|refusal| {
            self.refuse(refusal);
            // With a placeholder for the result, the nodes after this one can still be validated.
            let placeholder = self.internal(ty.dtype, &ty.shape, self.encoding_of(value));
            self.plan.tensors[placeholder].role = Role::Input;
            placeholder
        });
        self.tensors.insert(value, result);
    }

    fn try_operator(&mut self, value: Value, op: &Op, operands: &[Value]) -> Result<usize> {
        let ty = self.graph.ty(value);
        let stored_as = self.encoding_of(value);
        let kernel = self.scheme.kernels.get(&value);
        let types: Vec<_> = operands.iter().map(|&operand| self.graph.ty(operand)).collect();
        check_wrapping(op, &types, ty)?;
        if *op == Op::Unary(Unary::BARRIER)
            && let Some(encoding) = stored_as
        {
            // In fixed point the compiler would drop a clip that changes nothing.
            let x = self.converted(self.tensors[&operands[0]], stored_as);
            let result = self.internal(ty.dtype, &ty.shape, Some(encoding));
            let call = Call::new("ElementWiseMaximum");
            let lowest = Tensor::from_f32(&vec![1; ty.rank()], [encoding.range().low]);
            let lowest = self.stored(&QuantizedTensor::per_tensor(&lowest, encoding), 0, &call);
            self.node(call, vec![x, lowest], result);
            return Ok(result);
        }
        let only_converts = match (op, stored_as) {
            (Op::Cast(_), _) => npu_dtype(types[0].dtype) == npu_dtype(ty.dtype),
            (Op::NarrowingCast(_), _) | (Op::FakeQuant(_), Some(_)) => true,
            (Op::Unary(Unary::Clip(low, high)), Some(encoding)) => encoding.saturates_within(Range::new(low.0, high.0)),
            _ => false,
        };
        if only_converts {
            return Ok(self.converted(self.tensors[&operands[0]], stored_as));
        }
        match (op, stored_as, self.encoding_of(operands[0])) {
            (Op::Cast(_), Some(to), _) => return self.cast_to_fixed(self.tensors[&operands[0]], to),
            (Op::Cast(_), None, Some(from)) => return self.cast_from_fixed(self.tensors[&operands[0]], from),
            _ => {}
        }
        let rank = types.iter().map(|operand| operand.rank()).fold(ty.rank(), usize::max);
        if rank > MAX_RANK && !matches!(op, Op::Reshape(_)) {
            let reason = format!("it needs {rank} axes, and the NPU has {MAX_RANK}");
            return Err(NodeError::unsupported(reason, "Merge some axes in the model."));
        }
        let call = operators::call_for(op, &types, ty, self.options)?;
        let operand = |(position, &operand): (usize, &Value)| match kernel.map(|kernel| &kernel.operands[position]) {
            Some(Operand::Activation(encoding)) => Ok(self.converted(self.tensors[&operand], Some(*encoding))),
            Some(Operand::Constant(stored)) => Ok(self.stored(stored, position, &call)),
            _ => self.operand(operand, position, &call),
        };
        let inputs: Vec<_> = operands.iter().enumerate().map(operand).collect::<Result<_>>()?;
        if matches!(op, Op::Conv(_) | Op::Gather(_) | Op::Linear(_)) {
            let position = usize::from(op.has_weights());
            if let Some(params) = self.graph.quant_params(operands[position]) {
                let arranged = params.try_map(|numbers| Result::Ok(call.arranged(position, numbers)))?;
                self.plan.tensors[inputs[position]].imported = Some(arranged);
            }
        }
        let shape = call.result_shape.clone().unwrap_or_else(|| ty.shape.clone());
        let written = kernel.and_then(|kernel| kernel.result);
        let mut result = self.internal(ty.dtype, &shape, written);
        self.node(call, inputs, result);
        if shape != ty.shape {
            let flat = std::mem::replace(&mut result, self.internal(ty.dtype, &ty.shape, written));
            self.node(Call::new("Reshape"), vec![flat], result);
        }
        Ok(self.converted(result, stored_as))
    }

    /// An operand in fp16, int32 or bool.
    fn operand(&mut self, value: Value, position: usize, call: &Call) -> Result<usize> {
        let Some(tensor) = self.graph.tensor(value) else {
            if position > 0 && call.arrange.is_some() {
                return Err(NodeError::unsupported(
                    "its weights are computed, and must be constant",
                    MOVE_OUT,
                ));
            }
            return Ok(self.converted(self.tensors[&value], None));
        };
        let tensor = call.arranged(
            position,
            &self
                .graph
                .quant_params(value)
                .map_or_else(|| tensor.clone(), |params| params.fake_quant(tensor)),
        );
        if let Some(&index) = self.constants.get(&tensor.view_key()) {
            return Ok(index);
        }
        check_constant(&tensor)?;
        let index = self.tensor(
            None,
            TensorType::new(npu_dtype(tensor.dtype()), tensor.shape()),
            Role::Constant,
        );
        self.constants.insert(tensor.view_key(), index);
        self.plan.tensors[index].data = Some(tensor);
        Ok(index)
    }

    /// A tensor for a value of this type, in fixed point if there is an encoding.
    fn internal(&mut self, dtype: DType, shape: &[usize], encoding: Option<Encoding>) -> usize {
        let index = self.tensor(None, TensorType::new(npu_dtype(dtype), shape), Role::Internal);
        self.encode(index, encoding);
        index
    }

    fn tensor(&mut self, port_name: Option<&str>, mut ty: TensorType, role: Role) -> usize {
        let index = self.plan.tensors.len();
        let mut name = port_name.map_or_else(|| format!("t{index}"), |name| name.replace('\0', "_"));
        while self.used_names.contains(&name) || (port_name != Some(&name) && self.reserved_names.contains(&name)) {
            name.push('_');
        }
        self.used_names.insert(name.clone());
        // QNN has ranks 1 to 5. Only a Reshape meets a higher one, and to it any shape will do.
        let extra = ty.rank().saturating_sub(MAX_RANK);
        let leading: usize = ty.shape.drain(..(extra + 1).min(ty.shape.len())).product();
        ty.shape.insert(0, leading);
        self.plan.tensors.push(PlanTensor {
            name,
            ty,
            role,
            quantization: None,
            blocks: None,
            imported: None,
            lpbq: None,
            data: None,
        });
        index
    }

    fn node(&mut self, call: Call, inputs: Vec<usize>, output: usize) {
        // The model's name helps whoever profiles the graph; the number makes it unique and easy to find in a log.
        const NAME_TAIL: usize = 40;
        let plain: Vec<char> = self
            .origin
            .name
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
            .collect();
        let tail: String = plain[plain.len().saturating_sub(NAME_TAIL)..].iter().collect();
        let mut outputs = vec![output];
        if call.gives_positions {
            outputs.push(self.internal(DType::Int32, &self.plan.tensors[output].ty.shape.clone(), None));
        }
        self.plan.nodes.push(PlanNode {
            name: format!("n{}_{tail}", self.plan.nodes.len()),
            op_type: call.op_type.to_owned(),
            params: call.params,
            inputs,
            outputs,
            origin: self.origin.clone(),
        });
    }

    fn refuse(&mut self, refusal: NodeError) {
        let finding = refusal.about(&self.origin);
        if self.plan.refusals.last() != Some(&finding) {
            self.plan.refusals.push(finding);
        }
    }
}
