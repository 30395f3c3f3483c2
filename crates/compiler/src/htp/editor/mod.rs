//! Copies a plan node by node, so that a workaround or a remedy can put other nodes in the place of one.

mod layers;

use std::collections::{HashMap, HashSet};

use hexlift_ir::{
    MOVE_OUT, NodeError, Result,
    ops::{Concat, Operation, Span, Window, WindowAxis},
};
use hexlift_tensor::{BlockScales, Encoding, FP16_MAX, QuantParams, Range, Tensor, TensorType};

use crate::{
    htp::{
        call::Call,
        plan::{Param, Plan, PlanNode, PlanTensor, Role},
    },
    rewrite::{Miss, Outcome},
};

/// A tensor, by its position in the plan.
pub(super) type TensorId = usize;

/// The part of the plan that is already copied, and the node that comes next.
pub(super) struct Editor<'a> {
    tensors: &'a mut Vec<PlanTensor>,
    nodes: &'a mut Vec<PlanNode>,
    /// For each tensor, the position among `nodes` of the one that writes it.
    producers: &'a mut Vec<Option<usize>>,
    port_names: &'a HashSet<String>,
    /// New nodes take the name and the origin of this one.
    current: &'a PlanNode,
}

/// Looks at a node whose operands are already edited, and returns the tensor that replaces its result.
pub(super) type Edit = fn(&mut Editor, &PlanNode) -> Outcome<TensorId>;

/// Makes an edit wherever it matches, and returns whether it did anywhere. One that cannot be built is a refusal.
pub(super) fn apply(plan: &mut Plan, mut edit: impl FnMut(&mut Editor, &PlanNode) -> Outcome<TensorId>) -> bool {
    let ports = plan.inputs.iter().chain(&plan.outputs);
    let port_names = ports.map(|(_, tensor)| plan.tensors[*tensor].name.clone()).collect();
    let mut nodes = Vec::with_capacity(plan.nodes.len());
    let mut producers = vec![None; plan.tensors.len()];
    let mut replaced: HashMap<TensorId, TensorId> = HashMap::new();
    for mut node in std::mem::take(&mut plan.nodes) {
        for input in &mut node.inputs {
            *input = replaced.get(input).copied().unwrap_or(*input);
        }
        let mut editor = Editor {
            tensors: &mut plan.tensors,
            nodes: &mut nodes,
            producers: &mut producers,
            port_names: &port_names,
            current: &node,
        };
        match edit(&mut editor, &node) {
            Ok(result) => {
                assert_eq!(
                    editor.tensors[result].ty, editor.tensors[node.outputs[0]].ty,
                    "a workaround changed a type"
                );
                replaced.insert(node.outputs[0], result);
                editor.hand_over_port(node.outputs[0], result);
                continue;
            }
            Err(Miss::Failed(error)) => plan.refusals.push(error.about(&node.origin)),
            Err(Miss::NoMatch) => {}
        }
        push(&mut nodes, &mut producers, node);
    }
    plan.nodes = nodes;
    !replaced.is_empty()
}

/// Ends a series of edits.
pub(super) fn tidy(plan: &mut Plan) {
    drop_unread_nodes(plan);
    // A node's name begins with its position, by which a log's line is traced to it.
    for (position, node) in plan.nodes.iter_mut().enumerate() {
        node.name = format!("n{position}_{}", node.name.split_once('_').map_or("", |(_, tail)| tail));
    }
}

fn drop_unread_nodes(plan: &mut Plan) {
    let mut read = HashSet::new();
    for node in plan.nodes.iter().rev() {
        if node
            .outputs
            .iter()
            .any(|output| read.contains(output) || plan.tensors[*output].role == Role::Output)
        {
            read.extend(node.inputs.iter().chain(&node.outputs).copied());
        }
    }
    plan.nodes.retain(|node| read.contains(&node.outputs[0]));
}

fn push(nodes: &mut Vec<PlanNode>, producers: &mut [Option<usize>], node: PlanNode) {
    for &output in &node.outputs {
        producers[output] = Some(nodes.len());
    }
    nodes.push(node);
}

impl Editor<'_> {
    pub fn tensor(&self, tensor: TensorId) -> &PlanTensor {
        &self.tensors[tensor]
    }

    pub fn shape(&self, tensor: TensorId) -> Vec<usize> {
        self.tensors[tensor].ty.shape.clone()
    }

    /// The bits of a tensor that is in fixed point.
    pub fn bits(&self, tensor: TensorId) -> Option<u8> {
        self.tensors[tensor].quantization.as_ref().map(|params| params.bits)
    }

    pub fn producer(&self, tensor: TensorId) -> Option<&PlanNode> {
        self.producers[tensor].map(|at| &self.nodes[at])
    }

    /// The tensor that these operators, in any number, have made into this one.
    pub fn source_behind(&self, mut tensor: TensorId, op_types: &[&str]) -> TensorId {
        while let Some(node) = self.producer(tensor).filter(|node| node.is(op_types)) {
            tensor = node.inputs[0];
        }
        tensor
    }

    /// A new inner tensor with the element type and the encoding of another.
    pub fn like(&mut self, model: TensorId, shape: &[usize]) -> TensorId {
        let tensor = self.add_tensor(TensorType::new(self.tensors[model].ty.dtype, shape));
        self.tensors[tensor].quantization = self.tensors[model].quantization.clone();
        tensor
    }

    /// A new inner tensor that is not in fixed point.
    pub fn add_tensor(&mut self, ty: TensorType) -> TensorId {
        let mut name = format!("t{}", self.tensors.len());
        while self.port_names.contains(&name) {
            name.push('_');
        }
        self.tensors.push(PlanTensor {
            name,
            ty,
            role: Role::Internal,
            quantization: None,
            blocks: None,
            imported: None,
            lpbq: None,
            data: None,
        });
        self.producers.push(None);
        self.tensors.len() - 1
    }

    /// A new constant with the element type and the encoding of another tensor.
    pub fn constant_like(&mut self, model: TensorId, data: Tensor) -> TensorId {
        let constant = self.like(model, data.shape());
        (self.tensors[constant].role, self.tensors[constant].data) = (Role::Constant, Some(data));
        constant
    }

    /// A new constant of quantized values.
    pub fn stored(
        &mut self,
        values: Tensor,
        quantization: Option<QuantParams>,
        blocks: Option<BlockScales>,
    ) -> TensorId {
        let constant = self.add_tensor(values.ty().clone());
        let tensor = &mut self.tensors[constant];
        (tensor.role, tensor.data) = (Role::Constant, Some(values));
        (tensor.quantization, tensor.blocks) = (quantization, blocks);
        constant
    }

    /// The elements of a constant.
    pub fn data(&self, tensor: TensorId) -> Result<Tensor> {
        let reason =
            "its weights are computed, and a fault of Qualcomm's compiler can be avoided only with constant ones";
        self.tensors[tensor]
            .data
            .clone()
            .ok_or_else(|| NodeError::unsupported(reason, MOVE_OUT))
    }

    /// Adds a node, whose result has this shape and is otherwise like `model`.
    pub fn call(&mut self, call: Call, inputs: &[TensorId], model: TensorId, shape: &[usize]) -> TensorId {
        let current = self.current.clone();
        let node = PlanNode {
            op_type: call.op_type.to_owned(),
            params: call.params,
            outputs: vec![model],
            ..current
        };
        self.again(&node, inputs, shape)
    }

    /// Adds a copy of a node, with other operands and a result of this shape.
    pub fn again(&mut self, node: &PlanNode, inputs: &[TensorId], shape: &[usize]) -> TensorId {
        let outputs: Vec<_> = node.outputs.iter().map(|&output| self.like(output, shape)).collect();
        let result = outputs[0];
        push(
            self.nodes,
            self.producers,
            PlanNode {
                inputs: inputs.to_vec(),
                outputs,
                ..node.clone()
            },
        );
        result
    }

    /// Adds a copy of a node with another first operand of the same shape.
    pub fn again_on(&mut self, node: &PlanNode, first: TensorId) -> TensorId {
        self.again(
            node,
            &[&[first], &node.inputs[1..]].concat(),
            &self.shape(node.outputs[0]),
        )
    }

    /// Adds a copy of a node with a [barrier](Self::barrier) before its first operand.
    pub fn again_after_barrier(&mut self, node: &PlanNode) -> TensorId {
        let copy = self.barrier(node.inputs[0]);
        self.again_on(node, copy)
    }

    /// Adds a copy of a node in which each operand that is at risk is replaced, if any is.
    pub fn again_with(
        &mut self,
        node: &PlanNode,
        is_at_risk: impl Fn(&Self, TensorId) -> bool,
        replace: impl Fn(&mut Self, TensorId) -> TensorId,
    ) -> Option<TensorId> {
        let mut inputs = node.inputs.clone();
        for input in &mut inputs {
            if is_at_risk(self, *input) {
                *input = replace(self, *input);
            }
        }
        (inputs != node.inputs).then(|| self.again(node, &inputs, &self.shape(node.outputs[0])))
    }

    pub fn reshape(&mut self, x: TensorId, shape: &[usize]) -> TensorId {
        match self.tensors[x].data.clone() {
            _ if self.shape(x) == shape => x,
            Some(data) => self.constant_like(x, data.reshape(shape)),
            None => self.call(Call::new("Reshape"), &[x], x, shape),
        }
    }

    pub fn transpose(&mut self, x: TensorId, perm: &[usize]) -> TensorId {
        let shape = Vec::from_iter(perm.iter().map(|&axis| self.tensors[x].ty.shape[axis]));
        self.call(
            Call::new("Transpose").uints("perm", perm.iter().copied()),
            &[x],
            x,
            &shape,
        )
    }

    /// `len` consecutive positions of one axis.
    pub fn narrow(&mut self, x: TensorId, axis: usize, start: usize, len: usize) -> TensorId {
        self.slice(
            x,
            Span {
                axis,
                start,
                step: 1,
                len,
            },
        )
    }

    /// The positions of a span that runs forwards.
    pub fn slice(&mut self, x: TensorId, span: Span) -> TensorId {
        if let Some(data) = self.tensors[x].data.clone() {
            return self.constant_like(x, data.slice(span.axis, span.start, span.step, span.len));
        }
        let mut shape = self.shape(x);
        let mut ranges: Vec<_> = shape.iter().map(|&size| [0, size as isize, 1]).collect();
        (ranges[span.axis], shape[span.axis]) = ([span.start as isize, span.last() + 1, span.step], span.len);
        self.call(Call::new("StridedSlice").int_rows("ranges", &ranges), &[x], x, &shape)
    }

    /// Joins parts that have one encoding.
    pub fn concat(&mut self, parts: &[TensorId], axis: usize) -> Result<TensorId> {
        let types: Vec<_> = parts.iter().map(|&part| &self.tensors[part].ty).collect();
        let ty = Concat { axis }.infer(&types)?;
        if let Some(constants) = parts
            .iter()
            .map(|&part| self.tensors[part].data.as_ref())
            .collect::<Option<Vec<_>>>()
        {
            // A constant may still have the model's type.
            let stored = Vec::from_iter(constants.iter().map(|constant| constant.cast(ty.dtype)));
            let joined = Concat { axis }.evaluate(&Vec::from_iter(&stored), &ty)?;
            return Ok(self.constant_like(parts[0], joined));
        }
        Ok(self.call(Call::new("Concat").uint("axis", axis), parts, parts[0], &ty.shape))
    }

    /// A constant of this shape that is filled with the lowest number that another tensor can hold.
    pub fn lowest_like(&mut self, model: TensorId, shape: &[usize]) -> TensorId {
        let dtype = self.tensors[model].ty.dtype;
        let lowest = dtype.integer_range().map_or(-FP16_MAX, |range| *range.start() as f64);
        self.constant_like(model, Tensor::scalar(dtype, lowest).broadcast(shape))
    }

    /// A copy of a tensor, across which Qualcomm's compiler joins nothing: the maximum of it and the lowest number.
    pub fn barrier(&mut self, x: TensorId) -> TensorId {
        let shape = self.shape(x);
        let lowest = self.lowest_like(x, &vec![1; shape.len()]);
        self.call(Call::new("ElementWiseMaximum"), &[x, lowest], x, &shape)
    }

    /// A tensor in 16 bits, multiplied by 1.
    pub fn times_one(&mut self, x: TensorId) -> TensorId {
        const ONE: f32 = 32_768.0;
        let shape = self.shape(x);
        let encoding = Encoding::new(16, ONE.recip(), 0);
        let unit_shape = vec![1; shape.len()];
        let model = self.encoded(&unit_shape, encoding);
        let one = self.constant_like(model, Tensor::scalar(encoding.dtype(), ONE.into()).reshape(&unit_shape));
        self.call(Call::new("ElementWiseMultiply"), &[x, one], x, &shape)
    }

    /// Clips a tensor in fixed point. It adds nothing for a bound that the encoding already keeps.
    pub fn clamp(&mut self, mut x: TensorId, bounds: Range) -> TensorId {
        let encoding = self.encoding(x).expect("it is in fixed point");
        let shape = self.shape(x);
        let limits = encoding.centred_limits();
        let [low, high] = [bounds.low, bounds.high].map(|bound| limits.clamp((bound / encoding.scale).round()));
        for (op_type, bound, limit) in [
            ("ElementWiseMaximum", low, limits.low),
            ("ElementWiseMinimum", high, limits.high),
        ] {
            if bound != limit {
                let stored = Tensor::scalar(encoding.dtype(), f64::from(bound) + f64::from(encoding.zero_point));
                let bound = self.constant_like(x, stored.reshape(&vec![1; shape.len()]));
                x = self.call(Call::new(op_type), &[x, bound], x, &shape);
            }
        }
        x
    }

    /// The same numbers in another encoding.
    pub fn convert(&mut self, x: TensorId, to: Encoding) -> TensorId {
        let model = self.encoded(&self.shape(x), to);
        self.call(Call::new("Convert"), &[x], model, &self.shape(x))
    }

    /// A new inner tensor in fixed point.
    pub fn encoded(&mut self, shape: &[usize], encoding: Encoding) -> TensorId {
        let tensor = self.add_tensor(TensorType::new(encoding.dtype(), shape));
        self.tensors[tensor].quantization = Some(encoding.into());
        tensor
    }

    /// The encoding of a tensor that has one scale.
    pub fn encoding(&self, tensor: TensorId) -> Option<Encoding> {
        self.tensors[tensor].quantization.as_ref()?.encoding()
    }

    /// If the replaced tensor was one of the graph's outputs, the last node writes to that in place of its own result.
    fn hand_over_port(&mut self, replaced: TensorId, result: TensorId) {
        if self.tensors[replaced].role == Role::Output {
            let last = self.nodes.last_mut().filter(|node| node.outputs == [result]);
            last.expect("a workaround at an output ends in a node of its own")
                .outputs = vec![replaced];
        }
    }
}

impl PlanNode {
    pub(super) fn is(&self, op_types: &[&str]) -> bool {
        op_types.contains(&self.op_type.as_str())
    }

    fn param(&self, name: &str) -> Option<&Param> {
        self.params.iter().find(|(own, _)| own == name).map(|(_, value)| value)
    }

    /// The integers of a parameter, which may be one.
    pub(super) fn integers(&self, name: &str) -> Option<Vec<i64>> {
        match self.param(name)? {
            Param::Int32(value) => Some(vec![(*value).into()]),
            Param::Uint32(value) => Some(vec![(*value).into()]),
            Param::Tensor(values) => Some(values.to_i64()),
            Param::Bool(_) | Param::Float32(_) => None,
        }
    }

    pub(super) fn axis(&self) -> Option<usize> {
        Some(self.integers("axis")?[0] as usize)
    }

    pub(super) fn float(&self, name: &str) -> Option<f32> {
        if let Param::Float32(value) = self.param(name)? {
            Some(*value)
        } else {
            None
        }
    }

    /// The window of a convolution or a pool.
    pub(super) fn window(&self, editor: &Editor) -> Option<Window> {
        let sizes = |name: &str| {
            Some(Vec::from_iter(
                self.integers(name)?.into_iter().map(|size| size as usize),
            ))
        };
        let strides = sizes("stride")?;
        let pads = sizes("pad_amount")?;
        let dilations = sizes("dilation");
        let kernel = sizes("filter_size").unwrap_or_else(|| editor.shape(self.inputs[1]));
        let axis = |at: usize| WindowAxis {
            kernel: kernel[at],
            stride: strides[at],
            dilation: dilations.as_ref().map_or(1, |dilations| dilations[at]),
            before: pads[2 * at],
            after: pads[2 * at + 1],
        };
        Some(Window((0..strides.len()).map(axis).collect()))
    }

    /// The same node with another window. Its weights have to fit that.
    pub(super) fn with_window(&self, window: &Window) -> Self {
        let described = Call::new("")
            .sliding(window)
            .uints("dilation", window.0.iter().map(|axis| axis.dilation))
            .uints("filter_size", window.kernel());
        self.with_params(described)
    }

    /// The same node, with each parameter that it has in common with `call` taken from there.
    pub(super) fn with_params(&self, call: Call) -> Self {
        let mut node = self.clone();
        for (name, value) in call.params {
            node.params
                .iter_mut()
                .filter(|(own, _)| *own == name)
                .for_each(|(_, own)| *own = value.clone());
        }
        node
    }
}
