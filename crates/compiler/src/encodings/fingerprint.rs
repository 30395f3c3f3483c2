//! Identifies a tensor by how it is computed from tensors that the model names.
//!
//! Fingerprints are stored, so nothing here may depend on the names of Rust items. A test pins them.

use std::collections::HashMap;

use hexlift_ir::{
    Graph, Imported, Source, Value,
    ops::{Norm, Op, PadMode, Pooling, Reduction, Sampling, Unary, Window},
};
use hexlift_tensor::{Tensor, TensorType};
use serde::{Deserialize, Serialize};

/// The first 64 bits of a hash, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Fingerprint(String);

impl Fingerprint {
    /// Tells a model from one with other weights or other input shapes.
    pub fn of_model(model: &Imported) -> Self {
        let mut hasher = Hasher::default();
        for port in model.inputs() {
            // The form of an image input is recorded apart.
            hasher.numbers([port.ty.elements()]);
        }
        model.weights.iter().for_each(|weights| hasher.constant(weights));
        hasher.finish()
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.0.update(bytes);
        hasher.finish()
    }
}

/// The fingerprint of each live value of a graph.
pub(crate) struct Fingerprints(HashMap<Value, Fingerprint>);

impl Fingerprints {
    pub fn of(g: &Graph) -> Self {
        let mut all = HashMap::<Value, Fingerprint>::new();
        for (value, _) in g.live() {
            let mut hasher = Hasher::default();
            hasher.ty(g.ty(value));
            match g.source(value) {
                Source::Input => hasher.text(&g.origin(value).name),
                Source::Constant(tensor) => hasher.constant(tensor),
                Source::Op(op, operands) => {
                    hasher.op(op);
                    for &operand in operands {
                        // A tensor of the model is the same however it is computed.
                        hasher.text(g.model_name(operand).unwrap_or(&all[&operand].0));
                    }
                }
            }
            all.insert(value, hasher.finish());
        }
        Self(all)
    }

    pub fn get(&self, value: Value) -> &Fingerprint {
        &self.0[&value]
    }
}

#[derive(Default)]
struct Hasher(blake3::Hasher);

impl Hasher {
    fn finish(self) -> Fingerprint {
        Fingerprint(self.0.finalize().to_hex()[..16].to_owned())
    }

    fn text(&mut self, text: &str) {
        self.0.update(text.as_bytes()).update(&[0]);
    }

    fn numbers(&mut self, numbers: impl IntoIterator<Item = usize>) {
        for number in numbers {
            self.0.update(&(number as u64).to_le_bytes());
        }
        self.0.update(&[0]);
    }

    /// Only the leading bits count, since folded constants can differ in the last ones between machines.
    fn reals(&mut self, reals: impl IntoIterator<Item = f32>) {
        self.numbers(reals.into_iter().map(|real| (real.to_bits() >> 16) as usize));
    }

    fn ty(&mut self, ty: &TensorType) {
        self.text(&ty.to_string());
    }

    /// Reads a lattice of at most a few thousand elements, so that large weights cost no time.
    fn constant(&mut self, tensor: &Tensor) {
        let per_axis = match tensor.shape().iter().filter(|&&size| size > 1).count() {
            ..=1 => 4096,
            2 => 32,
            3 | 4 => 8,
            _ => 2,
        };
        let mut lattice = tensor.clone();
        for (axis, &size) in tensor.shape().iter().enumerate() {
            if size > per_axis {
                lattice = lattice.slice(axis, 0, (size / per_axis) as isize, per_axis);
            }
        }
        self.ty(tensor.ty());
        self.reals(lattice.to_f32());
    }

    fn window(&mut self, window: &Window) {
        for axis in &window.0 {
            self.numbers([axis.kernel, axis.stride, axis.dilation, axis.before, axis.after]);
        }
    }

    /// Hashes an operator's kind, and the attributes that the type of its result does not give away.
    fn op(&mut self, op: &Op) {
        self.text(kind(op));
        self.numbers(op.axes().unwrap_or_default());
        match op {
            Op::ArgMinMax(arg) => self.numbers([arg.largest.into()]),
            // A function is known by its values.
            Op::Binary(function) => {
                let pairs = [(-3.0, 2.0), (2.0, -3.0), (2.0, 2.0)];
                self.reals(pairs.map(|(a, b)| function.on_floats(a, b) as f32));
            }
            Op::Unary(Unary::Clip(low, high)) => self.reals([low.0, high.0]),
            Op::Unary(function) => {
                let finite = |x: f64| {
                    Some(function.compute(x) as f32)
                        .filter(|y| y.is_finite())
                        .unwrap_or(0.0)
                };
                self.reals([-2.7, 0.3, 1.6].map(finite));
            }
            Op::Conv(conv) => self.window(&conv.window),
            Op::ConvTranspose(conv) => self.window(&conv.window),
            Op::DepthToSpace(blocks) => self.numbers([blocks.by_channel.into()]),
            Op::FakeQuant(fake_quant) => self.reals([fake_quant.0.scale, fake_quant.0.zero_point as f32]),
            Op::Gather(gather) => self.numbers([gather.axis]),
            Op::GroupNorm(norm) => self.reals([norm.groups as f32, norm.epsilon.0]),
            Op::Normalize(normalize) => self.reals([(normalize.norm == Norm::Rms).into(), normalize.epsilon.0]),
            Op::Pad(pad) => {
                self.numbers(pad.margins.iter().map(|margin| margin.before));
                match pad.mode {
                    PadMode::Constant(fill) => self.reals([fill.0]),
                    PadMode::Edge => self.text("edge"),
                    PadMode::Reflect => self.text("reflect"),
                }
            }
            Op::Pool(pool) => self.window(&pool.window),
            Op::Slice(slice) => self.numbers(slice.spans.iter().flat_map(|span| [span.start, span.last() as usize])),
            Op::Transpose(perm) => self.numbers(perm.0.iter().copied()),
            _ => {}
        }
    }
}

fn kind(op: &Op) -> &'static str {
    match op {
        Op::ArgMinMax(_) => "argminmax",
        Op::Binary(_) => "binary",
        Op::Broadcast(_) => "broadcast",
        Op::Cast(_) | Op::NarrowingCast(_) => "cast",
        Op::Concat(_) => "concat",
        Op::Conv(_) => "conv",
        Op::ConvTranspose(_) => "conv-transpose",
        Op::CumSum(_) => "cumsum",
        Op::DepthToSpace(_) => "depth-to-space",
        Op::FakeQuant(_) => "fake-quant",
        Op::Gather(_) => "gather",
        Op::GroupNorm(_) => "group-norm",
        Op::Linear(_) => "linear",
        Op::MatMul(_) => "matmul",
        Op::Normalize(_) => "normalize",
        Op::Pad(_) => "pad",
        Op::Pool(pool) if pool.kind == Pooling::Max => "max-pool",
        Op::Pool(_) => "mean-pool",
        Op::Quantize(_) => "quantize",
        Op::Reduce(reduce) => match reduce.kind {
            Reduction::Max => "max",
            Reduction::Mean => "mean",
            Reduction::Min => "min",
            Reduction::Prod => "product",
            Reduction::Sum => "sum",
        },
        Op::Reshape(_) => "reshape",
        Op::Resize(resize) if resize.sampling == Sampling::Nearest => "nearest",
        Op::Resize(_) => "bilinear",
        Op::Select(_) => "select",
        Op::Slice(_) => "slice",
        Op::Softmax(softmax) if softmax.log => "log-softmax",
        Op::Softmax(_) => "softmax",
        Op::SpaceToDepth(_) => "space-to-depth",
        Op::TopK(_) => "top-k",
        Op::Transpose(_) => "transpose",
        Op::Unary(_) => "unary",
    }
}

#[cfg(test)]
mod tests {
    use hexlift_tensor::DType;

    use super::*;

    /// `tanh(h · weights + 0.5)`, where the model names `h`, which is `x` times `factor`.
    fn fingerprint(factor: f64, first_weight: f64) -> String {
        let mut g = Graph::default();
        let x = g.add_model_input("x", TensorType::new(DType::Float32, [2, 3])).unwrap();
        let h = g.scale(x, factor).unwrap();
        g.label(h, "h");
        let weights = g.table(DType::Float32, &[3, 4], |at| first_weight + at as f64).unwrap();
        let product = g.matmul(h, weights).unwrap();
        let sum = g.plus(product, 0.5).unwrap();
        let y = g.unary(Unary::Tanh, sum).unwrap();
        g.add_output("y", y);
        Fingerprints::of(&g).get(y).0.clone()
    }

    #[test]
    fn a_fingerprint_reaches_back_to_the_models_tensors_and_no_further() {
        assert_eq!(fingerprint(2.0, 1.0), fingerprint(3.0, 1.0));
        assert_ne!(fingerprint(2.0, 1.0), fingerprint(2.0, 7.0));
    }

    #[test]
    fn fingerprints_are_those_that_files_hold() {
        assert_eq!(fingerprint(2.0, 1.0), "ec14d4dae50bab3b");
    }
}
