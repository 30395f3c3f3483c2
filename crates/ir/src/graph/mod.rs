//! The typed graph.
//!
//! Every node has one output and reads only earlier nodes, and a graph only ever grows. [`Graph::apply`] is the one way
//! to add an operator: it checks types, folds constants and shares equal nodes, so no graph is ever half valid.

mod build;
mod canonical;
mod evaluate;
mod formulas;
mod label;
mod origin;
mod ports;
mod text;

use std::{collections::HashMap, sync::Arc};

use hexlift_diag::Code;
use hexlift_tensor::{DType, QuantParams, Tensor, TensorType, ViewKey};

use crate::{
    error::{NodeError, Result},
    ops::Op,
    workload::{Operand, Workload},
};

pub use self::label::Label;
pub use self::{origin::Origin, ports::Port};

/// Far above what fits in one NPU graph, and low enough that no size arithmetic overflows.
const MAX_ELEMENTS: usize = 1 << 30;
/// Folding computes in 64 bits, so this is a few gigabytes.
const MAX_FOLDED_ELEMENTS: usize = 1 << 28;
const MAX_RANK: usize = 16;
/// Constants up to this size are shared by content, larger ones by address.
const SMALL_CONSTANT: usize = 64;

/// A node, and the tensor that it produces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);

impl Value {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone)]
pub enum Source {
    Input,
    Constant(Tensor),
    Op(Op, Vec<Value>),
}

#[derive(Clone)]
struct Node {
    source: Source,
    ty: TensorType,
    origin: Arc<Origin>,
    /// How many readers the value had in the graph that this one is being rebuilt from.
    users: u32,
    /// The model's tensors that can be read off this value.
    labels: Vec<Arc<Label>>,
    /// The steps on which the model, or an encodings file, has put a constant.
    params: Option<Arc<QuantParams>>,
}

impl Node {
    fn constant(&self) -> Option<&Tensor> {
        if let Source::Constant(tensor) = &self.source { Some(tensor) } else { None }
    }

    fn as_operand(&self, value: Value) -> Operand<'_> {
        Operand { value, ty: &self.ty, constant: self.constant() }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Op(Op, Vec<Value>),
    Small(TensorType, Vec<u8>),
    Large(ViewKey),
}

#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    known: HashMap<Key, Value>,
    inputs: Vec<(String, Value)>,
    outputs: Vec<(String, Value)>,
    /// New nodes are attributed to this ONNX node.
    pub current_origin: Arc<Origin>,
    /// Whether the nodes that are being added run even when the model would skip them.
    pub is_speculative: bool,
    pub workload: Workload,
}

impl Graph {
    pub fn add_input(&mut self, name: &str, ty: TensorType) -> Result<Value> {
        check_size(&ty)?;
        let value = self.push(Source::Input, ty);
        self.inputs.push((name.to_owned(), value));
        Ok(value)
    }

    pub fn add_output(&mut self, name: &str, value: Value) {
        self.outputs.push((name.to_owned(), value));
    }

    pub fn constant(&mut self, tensor: Tensor) -> Value {
        let key = match tensor.ty().elements() {
            ..=SMALL_CONSTANT => Key::Small(tensor.ty().clone(), tensor.to_bytes().into()),
            _ => Key::Large(tensor.view_key()),
        };
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let ty = tensor.ty().clone();
        let value = self.push(Source::Constant(tensor), ty);
        self.known.insert(key, value);
        value
    }

    /// A float constant whose elements are kept elsewhere, and which is equal to no other.
    pub fn placeholder(&mut self, shape: &[usize]) -> Value {
        let zeros = Tensor::scalar(DType::Float32, 0.0).broadcast(shape);
        let ty = zeros.ty().clone();
        self.push(Source::Constant(zeros), ty)
    }

    /// A constant that is to be rounded to a grid of its shape.
    pub fn constant_with_params(&mut self, tensor: Tensor, params: Option<impl Into<Arc<QuantParams>>>) -> Value {
        let value = self.constant(tensor);
        if let Some(params) = params {
            self.nodes[value.index()].params = Some(params.into());
        }
        value
    }

    /// The result of `op` on `inputs`: a new node, an existing one, or a constant.
    pub fn apply(&mut self, op: impl Into<Op>, inputs: &[Value]) -> Result<Value> {
        let op = op.into();
        let ty = op.infer(&inputs.iter().map(|&input| self.ty(input)).collect::<Vec<_>>())?;
        check_size(&ty)?;
        if ty.elements() == 0 {
            return Ok(self.constant(Tensor::from_integers(ty.dtype, &ty.shape, [])));
        }
        if inputs.iter().all(|&input| self.tensor(input).is_some()) {
            return self.fold(&op, inputs, &ty);
        }
        if let Some(value) = self.canonicalize(&op, inputs, &ty) {
            return value;
        }
        let key = Key::Op(op.clone(), inputs.to_vec());
        if let Some(&value) = self.known.get(&key) {
            return Ok(value);
        }
        let operands = Vec::from_iter(inputs.iter().map(|&value| self.nodes[value.index()].as_operand(value)));
        self.workload.add_operator(&op, &operands, &ty)?;
        let value = self.push(Source::Op(op, inputs.to_vec()), ty);
        self.known.insert(key, value);
        Ok(value)
    }

    /// Computes an operator whose operands are all constants.
    fn fold(&mut self, op: &Op, inputs: &[Value], ty: &TensorType) -> Result<Value> {
        let constants = Vec::from_iter(inputs.iter().filter_map(|input| self.nodes[input.index()].constant()));
        self.workload.add_folding(op, &constants, ty)?;
        if !op.only_moves_data() {
            check_computed_size(ty)?;
        }
        let folded = op.evaluate(&constants, ty)?;
        let moved = |part: &Tensor| {
            op.evaluate(&[&[part], &constants[1..]].concat(), &TensorType::new(part.dtype(), ty.shape.clone()))
        };
        let params = self.quant_params(inputs[0]).filter(|_| op.only_moves_data()).map(|params| params.try_map(moved));
        Ok(self.constant_with_params(folded, params.transpose()?))
    }

    /// Whether applying `op` would give a node that is already there.
    pub fn contains(&self, op: impl Into<Op>, inputs: &[Value]) -> bool {
        self.known.contains_key(&Key::Op(op.into(), inputs.to_vec()))
    }

    fn push(&mut self, source: Source, ty: TensorType) -> Value {
        let origin = self.current_origin.clone();
        self.nodes.push(Node { source, ty, origin, users: 0, labels: Vec::new(), params: None });
        Value(self.nodes.len() as u32 - 1)
    }

    /// Builds nodes that count as part of whatever made `owner`.
    pub fn on_behalf_of<T>(&mut self, owner: Value, build: impl FnOnce(&mut Self) -> T) -> T {
        let origin = self.origin(owner).clone();
        let own = std::mem::replace(&mut self.current_origin, origin);
        let built = build(self);
        self.current_origin = own;
        built
    }

    pub fn inputs(&self) -> &[(String, Value)] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[(String, Value)] {
        &self.outputs
    }

    pub fn source(&self, value: Value) -> &Source {
        &self.nodes[value.index()].source
    }

    /// The operator that computes `value`, unless it is an input or a constant.
    pub fn op(&self, value: Value) -> Option<&Op> {
        if let Source::Op(op, _) = self.source(value) { Some(op) } else { None }
    }

    pub fn operands(&self, value: Value) -> &[Value] {
        if let Source::Op(_, operands) = self.source(value) { operands } else { &[] }
    }

    /// The contents of `value`, if it is a constant.
    pub fn tensor(&self, value: Value) -> Option<&Tensor> {
        self.nodes[value.index()].constant()
    }

    pub fn quant_params(&self, value: Value) -> Option<&Arc<QuantParams>> {
        self.nodes[value.index()].params.as_ref()
    }

    /// One more than the highest [`Value::index`].
    pub fn size(&self) -> usize {
        self.nodes.len()
    }

    /// Lays a constant out anew in memory. `tensor` must have the same elements.
    pub fn replace_constant(&mut self, value: Value, tensor: Tensor) {
        // Its key was an address, which may now be freed and used again.
        if let Some(old) = self.tensor(value) {
            self.known.remove(&Key::Large(old.view_key()));
            self.nodes[value.index()].source = Source::Constant(tensor);
        }
    }

    /// The one number that fills `value`, if it is such a constant.
    pub fn uniform(&self, value: Value) -> Option<f64> {
        let unique = self.tensor(value)?.without_repeats();
        // Nearly every weight differs within its first row, which spares reading the rest.
        let first_row = (1..unique.ty().rank()).fold(unique.clone(), |row, axis| row.slice(axis - 1, 0, 1, 1));
        let first = *(unique.ty().elements() > 0).then(|| first_row.to_f64())?.first()?;
        [first_row, unique].iter().all(|part| part.to_f64().iter().all(|&x| x == first)).then_some(first)
    }

    pub fn ty(&self, value: Value) -> &TensorType {
        &self.nodes[value.index()].ty
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    pub fn shape(&self, value: Value) -> Vec<usize> {
        self.ty(value).shape.clone()
    }

    pub fn rank(&self, value: Value) -> usize {
        self.ty(value).rank()
    }

    pub fn origin(&self, value: Value) -> &Arc<Origin> {
        &self.nodes[value.index()].origin
    }

    /// Whether folding `value` into one reader makes it dead. It guides rewrites; none depends on it to be right.
    pub fn has_one_user(&self, value: Value) -> bool {
        self.users(value) == 1
    }

    /// How many nodes read `value`, with the same caveat.
    pub fn users(&self, value: Value) -> usize {
        self.nodes[value.index()].users.max(1) as usize
    }

    /// The inputs and all values that an output depends on, in order, each with its number of readers.
    pub fn live(&self) -> Vec<(Value, u32)> {
        let mut users = vec![0; self.nodes.len()];
        self.outputs.iter().for_each(|(_, value)| users[value.index()] += 1);
        let mut live = Vec::new();
        for value in (0..self.nodes.len() as u32).rev().map(Value) {
            if users[value.index()] > 0 || matches!(self.source(value), Source::Input) {
                self.operands(value).iter().for_each(|operand| users[operand.index()] += 1);
                live.push((value, users[value.index()]));
            }
        }
        live.reverse();
        live
    }

    /// Copies the live part of the graph. `replace` sees each copied value, and returns it or an equal one.
    pub fn rebuild(&self, replace: impl FnMut(&mut Self, Value) -> Value) -> Self {
        self.rebuild_from(|new, name, ty| new.add_input(name, ty.clone()).expect("it was added before"), replace)
    }

    /// The same, where `feed` adds each input, and returns a value of the type that the input had.
    pub fn rebuild_from(
        &self,
        mut feed: impl FnMut(&mut Self, &str, &TensorType) -> Value,
        mut replace: impl FnMut(&mut Self, Value) -> Value,
    ) -> Self {
        let mut new = Self::default();
        let mut copies = vec![Value(0); self.nodes.len()];
        for (name, input) in &self.inputs {
            new.current_origin = self.origin(*input).clone();
            copies[input.index()] = feed(&mut new, name, self.ty(*input));
        }
        for (value, users) in self.live() {
            new.current_origin = self.origin(value).clone();
            let copy = match self.source(value) {
                Source::Input => copies[value.index()],
                Source::Constant(tensor) => new.constant_with_params(tensor.clone(), self.quant_params(value).cloned()),
                Source::Op(op, operands) => {
                    let operands: Vec<_> = operands.iter().map(|operand| copies[operand.index()]).collect();
                    new.apply(op.clone(), &operands).expect("the operands kept their types")
                }
            };
            let copy = replace(&mut new, copy);
            assert_eq!(new.ty(copy), self.ty(value), "a rewrite changed the type of {}", self.origin(value));
            new.nodes[copy.index()].users += users;
            self.labels(value).iter().for_each(|label| new.attach(copy, label.clone()));
            copies[value.index()] = copy;
        }
        self.outputs.iter().for_each(|(name, value)| new.add_output(name, copies[value.index()]));
        new
    }
}

pub fn check_size(ty: &TensorType) -> Result<()> {
    if ty.rank() > MAX_RANK {
        let reason = format!("a tensor has {} axes, and the limit is {MAX_RANK}", ty.rank());
        return Err(NodeError::new(Code::TensorTooLarge, reason, "Merge some axes in the model."));
    }
    let bound = ty.shape.iter().fold(1_usize, |product, &size| product.saturating_mul(size.max(1)));
    if bound > MAX_ELEMENTS { Err(too_large(ty, "a tensor", MAX_ELEMENTS)) } else { Ok(()) }
}

fn check_computed_size(ty: &TensorType) -> Result<()> {
    check_size(ty)?;
    if ty.elements() > MAX_FOLDED_ELEMENTS {
        Err(too_large(ty, "a computed constant", MAX_FOLDED_ELEMENTS))
    } else {
        Ok(())
    }
}

fn too_large(ty: &TensorType, what: &str, limit: usize) -> NodeError {
    let reason = format!("{what} of type {ty} is over the limit of {limit} elements");
    NodeError::new(Code::TensorTooLarge, reason, "Use smaller inputs, or split the model.")
}
