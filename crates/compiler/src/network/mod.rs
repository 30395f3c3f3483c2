//! Graphs that are written in code instead of being imported, such as a language model's.
//!
//! A [`Network`] is built in the form that the NPU is to run, and no rewrite changes it. Its weights and encodings lie
//! in [`Parameters`] under names that depend on no shape, so one calibration serves every graph that is made of them.

mod parameters;

use std::{collections::HashMap, sync::Arc};

use hexlift_diag::{Error, ErrorKind, Result};
use hexlift_tensor::{DType, Tensor, TensorType};

use crate::{
    InputRole, Origin, Program,
    graph::{Graph, Value},
    ops::{Binary, Conv, Gather, MatMul, Norm, Normalize, Real, Softmax, Unary, Window, WindowAxis},
    quantize::Stored,
    refusal,
};

pub(crate) use self::parameters::Weights;
pub use self::parameters::{Parameters, Scale};

/// A tensor in a [`Network`].
#[derive(Clone, Copy, Debug)]
pub struct Flow(Value);

/// A graph that is being built. Its activations have 16 bits, unless they are [rounded](Self::round).
pub struct Network<'a> {
    pub(crate) parameters: &'a Parameters,
    pub(crate) graph: Graph,
    pub(crate) roles: Vec<InputRole>,
    /// The layers whose weights are still floats, by name.
    pub(crate) unrounded: Vec<(String, Value)>,
    /// The integers for which a constant only stands in.
    pub(crate) rounded: HashMap<Value, Stored>,
    scope: String,
    operators_in_scope: usize,
}

impl<'a> Network<'a> {
    /// An empty graph.
    pub fn new(parameters: &'a Parameters) -> Self {
        let (graph, roles, unrounded, rounded, scope) = Default::default();
        Self { parameters, graph, roles, unrounded, rounded, scope, operators_in_scope: 0 }
    }

    /// Names the operators that follow, which must be the same ones in every graph that has this scope.
    pub fn scope(&mut self, name: &str) {
        (self.scope, self.operators_in_scope) = (name.to_owned(), 0);
    }

    /// A new input.
    pub fn input(&mut self, name: &str, ty: TensorType, role: InputRole) -> Result<Flow> {
        self.graph.current_origin = Arc::new(Origin::new(name, "input"));
        let value = self.graph.add_input(name, ty);
        self.roles.push(role);
        self.checked(value).inspect(|&input| self.name(input, name))
    }

    /// Gives a tensor a name under which it has the same encoding in every graph.
    pub fn name(&mut self, x: Flow, name: &str) {
        self.graph.label(x.0, name);
    }

    /// Names a tensor, and makes it an output.
    pub fn output(&mut self, name: &str, x: Flow) {
        self.name(x, name);
        self.graph.add_output(name, x.0);
    }

    /// The size of each axis.
    pub fn shape(&self, x: Flow) -> Vec<usize> {
        self.graph.shape(x.0)
    }

    /// One of the parameters' layers, on the last of four axes.
    pub fn layer(&mut self, name: &str, x: Flow) -> Result<Flow> {
        let (weights, bias) = self.constants(name)?;
        let pointwise = Conv { window: Window(vec![WindowAxis::POINT; 2]), groups: 1 };
        let result = self.computed("Conv", |g| g.apply(pointwise, &[x.0, weights, bias]))?;
        if !self.rounded.contains_key(&weights) {
            self.unrounded.push((name.to_owned(), result.0));
        }
        Ok(result)
    }

    /// Rows of one of the parameters' tables.
    pub fn lookup(&mut self, name: &str, rows: Flow) -> Result<Flow> {
        let (table, _) = self.constants(name)?;
        let result = self.computed("Gather", |g| g.apply(Gather { axis: 0 }, &[table, rows.0]))?;
        self.name(result, name);
        Ok(result)
    }

    /// Divides by the root of the mean square along the last axis, and multiplies by a gain for each position.
    pub fn rms_norm(&mut self, x: Flow, gains: &[f32], epsilon: f32) -> Result<Flow> {
        self.computed("RMSNormalization", |g| {
            let (axis, gains) = (g.rank(x.0) - 1, g.constant(Tensor::from_vec(&[gains.len()], gains.to_vec())));
            let gains = g.along_axis(gains, axis, axis + 1)?;
            let zeros = g.filled(DType::Float32, &g.shape(gains), 0.0)?;
            g.apply(Normalize { norm: Norm::Rms, axis, epsilon: Real(epsilon) }, &[x.0, gains, zeros])
        })
    }

    /// The sum.
    pub fn add(&mut self, a: Flow, b: Flow) -> Result<Flow> {
        self.computed("Add", |g| g.add(a.0, b.0))
    }

    /// The difference.
    pub fn sub(&mut self, a: Flow, b: Flow) -> Result<Flow> {
        self.computed("Sub", |g| g.binary(Binary::Sub, a.0, b.0))
    }

    /// The product of each pair of elements.
    pub fn mul(&mut self, a: Flow, b: Flow) -> Result<Flow> {
        self.computed("Mul", |g| g.mul(a.0, b.0))
    }

    /// The matrix product.
    pub fn matmul(&mut self, a: Flow, b: Flow) -> Result<Flow> {
        self.computed("MatMul", |g| g.apply(MatMul, &[a.0, b.0]))
    }

    /// The logistic function.
    pub fn sigmoid(&mut self, x: Flow) -> Result<Flow> {
        self.computed("Sigmoid", |g| g.unary(Unary::Sigmoid, x.0))
    }

    /// Along the last axis.
    pub fn softmax(&mut self, x: Flow) -> Result<Flow> {
        self.computed("Softmax", |g| g.apply(Softmax { axis: g.rank(x.0) - 1, log: false }, &[x.0]))
    }

    /// Joins tensors along an axis.
    pub fn concat(&mut self, parts: &[Flow], axis: usize) -> Result<Flow> {
        self.computed("Concat", |g| g.concat(&Vec::from_iter(parts.iter().map(|part| part.0)), axis))
    }

    /// Holds a tensor on this scale. With `None` nothing changes.
    pub fn round(&mut self, x: Flow, scale: Option<Scale>) -> Result<Flow> {
        scale.map_or(Ok(x), |scale| self.moved("QuantizeLinear", |g| g.quantize(x.0, scale.fixed())))
    }

    /// `len` consecutive positions of one axis.
    pub fn narrow(&mut self, x: Flow, axis: usize, start: usize, len: usize) -> Result<Flow> {
        self.moved("Slice", |g| g.narrow(x.0, axis, start, len))
    }

    /// The same elements in another shape.
    pub fn reshape(&mut self, x: Flow, shape: &[usize]) -> Result<Flow> {
        self.moved("Reshape", |g| g.reshape(x.0, shape))
    }

    /// Axis `i` of the result is axis `perm[i]` of `x`.
    pub fn transpose(&mut self, x: Flow, perm: &[usize]) -> Result<Flow> {
        self.moved("Transpose", |g| g.transpose(x.0, perm))
    }

    /// The graph as it is, to be run on the CPU. Its weights must still be floats.
    pub fn into_floats(self) -> Result<Program> {
        if self.rounded.is_empty() { Ok(Program::of_graph(self.graph)) } else { Err(Error::internal("it is rounded")) }
    }

    /// The weights and the bias.
    fn constants(&mut self, name: &str) -> Result<(Value, Value)> {
        let missing = || Error::internal(format!("there are no weights called `{name}`"));
        let (weights, bias) = self.parameters.layers.get(name).ok_or_else(missing)?;
        let weights = match weights {
            Weights::Floats { values, .. } => self.graph.constant(values.clone()),
            Weights::Rounded(stored) => {
                let stand_in = self.graph.stand_in(stored.steps.shape());
                self.rounded.insert(stand_in, stored.clone());
                stand_in
            }
        };
        Ok((weights, self.graph.constant(bias.clone())))
    }

    /// An operator whose result has an encoding of its own, and so needs a name.
    fn computed(&mut self, kind: &str, build: impl FnOnce(&mut Graph) -> refusal::Result<Value>) -> Result<Flow> {
        let result = self.moved(kind, build)?;
        self.operators_in_scope += 1;
        self.name(result, &format!("{}.{}", self.scope, self.operators_in_scope));
        Ok(result)
    }

    fn moved(&mut self, kind: &str, build: impl FnOnce(&mut Graph) -> refusal::Result<Value>) -> Result<Flow> {
        self.graph.current_origin = Arc::new(Origin::new(&self.scope, kind));
        let value = build(&mut self.graph);
        self.checked(value)
    }

    fn checked(&self, value: refusal::Result<Value>) -> Result<Flow> {
        value.map(Flow).map_err(|refusal| Error::new(ErrorKind::Refused, [refusal.about(&self.graph.current_origin)]))
    }
}
