//! Writes an excerpt as an ONNX model that keeps only its operators, shapes and attributes.
//!
//! Names are numbers. A constant or an input is drawn anew, between powers of two near its extremes.

use std::collections::HashMap;

use hexlift_compiler::Excerpt;
use hexlift_ir::{
    Graph, Source, Value,
    ops::{
        Binary, Cast, NarrowingCast, Norm, Normalize, Op, Pad, PadMode, Pooling, Reduction, Resize, Sampling, Slice,
        Unary, Window, WindowAxis, inverse,
    },
};
use hexlift_onnx::{Attribute, GraphBuilder, dtype_to_code};
use hexlift_tensor::{DType, FP16_MAX, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::data::NamedTensors;

const OPSET: i64 = 24;

pub(super) struct SeededModel {
    pub onnx: Vec<u8>,
    pub sample: NamedTensors,
}

impl SeededModel {
    /// `None` if the excerpt has an operator that cannot be written.
    pub fn like(excerpt: &Excerpt, seed: u64) -> Option<Self> {
        let g = excerpt.program().graph();
        let mut writer = Writer {
            g,
            model: GraphBuilder::new(OPSET),
            names: HashMap::new(),
            rng: ChaCha8Rng::seed_from_u64(seed),
        };
        let mut sample = Vec::new();
        for (position, &(_, input)) in g.inputs().iter().enumerate() {
            let name = format!("x{position}");
            let shape = g.shape(input);
            writer.model.typed_input(&name, g.dtype(input), &shape);
            let drawn = writer.draw(input, &excerpt.samples().first()?[position], &shape);
            writer.names.insert(input, name.clone());
            sample.push((name, drawn));
        }
        for (value, _) in g.live() {
            if let Source::Op(op, operands) = g.source(value) {
                let name = writer.operator(op, operands, value)?;
                writer.names.insert(value, name);
            }
        }
        for (position, &(_, output)) in g.outputs().iter().enumerate() {
            let name = format!("y{position}");
            let result = writer.operand(output);
            writer.model.node("Identity", [result]).finish_as(&[&name]);
            let described = GraphBuilder::value_info(&name, g.dtype(output), &g.shape(output));
            writer.model.graph.outputs.push(described);
        }
        Some(Self {
            onnx: writer.model.to_bytes(),
            sample,
        })
    }
}

/// The nearest power of two, with its sign.
fn coarse(number: f64) -> f64 {
    if number == 0.0 {
        return 0.0;
    }
    number.abs().log2().round().exp2().copysign(number)
}

fn signed(sizes: impl IntoIterator<Item = usize>) -> Vec<i64> {
    sizes.into_iter().map(|size| size as i64).collect()
}

type Attributes = Vec<(&'static str, Attribute)>;

fn sliding(window: &Window) -> Attributes {
    let of_axes = |property: fn(&WindowAxis) -> usize| signed(window.0.iter().map(property));
    let pads = [of_axes(|axis| axis.before), of_axes(|axis| axis.after)].concat();
    vec![
        ("kernel_shape", of_axes(|axis| axis.kernel).into()),
        ("strides", of_axes(|axis| axis.stride).into()),
        ("dilations", of_axes(|axis| axis.dilation).into()),
        ("pads", pads.into()),
    ]
}

fn integer(name: &'static str, number: usize) -> (&'static str, Attribute) {
    (name, (number as i64).into())
}

struct Writer<'a> {
    g: &'a Graph,
    model: GraphBuilder,
    names: HashMap<Value, String>,
    rng: ChaCha8Rng,
}

impl Writer<'_> {
    /// Numbers of this shape that are about as large as those of `original`, which `value` held.
    fn draw(&mut self, value: Value, original: &Tensor, shape: &[usize]) -> Tensor {
        let dtype = original.dtype();
        let numbers = original.without_repeats().to_f64();
        let lowest = numbers.iter().copied().fold(f64::INFINITY, f64::min);
        let highest = numbers.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let limits = match dtype.integer_range() {
            Some(range) => *range.start() as f64..=*range.end() as f64,
            None => -FP16_MAX..=FP16_MAX,
        };
        let [mut low, mut high] = [lowest, highest].map(|end| coarse(end).max(*limits.start()).min(*limits.end()));
        if let Some(rows) = self.rows_indexed_by(value) {
            (low, high) = (0.0, (rows - 1) as f64);
        } else if low == high && lowest < highest && dtype.is_float() {
            (low, high) = (low - low.abs() / 8.0, high + high.abs() / 8.0);
        }
        let mut draw = || {
            let share: f64 = self.rng.random();
            if dtype.is_float() {
                low + share * (high - low)
            } else {
                (low + share * (high - low + 1.0)).floor()
            }
        };
        Tensor::from_reals(dtype, shape, (0..shape.iter().product()).map(|_: usize| draw()))
    }

    /// The length of the shortest table that a Gather indexes by this value.
    fn rows_indexed_by(&self, indices: Value) -> Option<usize> {
        let g = self.g;
        let rows = |(value, _)| match (g.op(value)?, g.operands(value)) {
            (Op::Gather(gather), &[table, read]) if g.selected_from(read) == indices => {
                Some(g.ty(table).shape[gather.axis])
            }
            _ => None,
        };
        g.live().into_iter().filter_map(rows).min()
    }

    fn operand(&mut self, value: Value) -> String {
        if !self.names.contains_key(&value) {
            let name = self.constant(value, &self.g.shape(value)).expect("all else has a name");
            self.names.insert(value, name);
        }
        self.names[&value].clone()
    }

    /// A constant drawn in another shape, which stands for any rearrangement of it. `None` if the value is computed.
    fn constant(&mut self, value: Value, shape: &[usize]) -> Option<String> {
        let drawn = self.draw(value, self.g.tensor(value)?, shape);
        Some(self.model.constant(drawn))
    }

    fn vector(&mut self, value: Value) -> Option<String> {
        self.constant(value, &[self.g.ty(value).elements()])
    }

    fn sizes(&mut self, sizes: impl IntoIterator<Item = usize>) -> String {
        self.model.ints(&signed(sizes))
    }

    fn scalar(&mut self, dtype: DType, number: f32) -> String {
        self.model.constant(Tensor::scalar(dtype, number.into()))
    }

    /// Adds a node that reads `operands` and then `others`.
    fn node(&mut self, op_type: &str, operands: &[Value], others: &[String], attributes: Attributes) -> String {
        let mut inputs = Vec::from_iter(operands.iter().map(|&operand| self.operand(operand)));
        inputs.extend_from_slice(others);
        let mut node = self.model.node(op_type, inputs);
        for (name, attribute) in attributes {
            node = node.attr(name, attribute);
        }
        node.finish()
    }

    /// Adds a node that wants its image with the channels first.
    fn on_image(&mut self, op_type: &str, image: Value, others: &[String], attributes: Attributes) -> String {
        let last = self.g.rank(image) - 1;
        let perm = Vec::from_iter([0, last].into_iter().chain(1..last));
        let permuting = |perm: Vec<usize>| vec![("perm", signed(perm).into())];
        let planes = self.node("Transpose", &[image], &[], permuting(perm.clone()));
        let result = self.node(op_type, &[], &[&[planes], others].concat(), attributes);
        self.node("Transpose", &[], &[result], permuting(inverse(&perm)))
    }

    fn operator(&mut self, op: &Op, operands: &[Value], value: Value) -> Option<String> {
        let x = operands[0];
        let shape = self.g.shape(value);
        let (op_type, others, attributes) = match op {
            Op::Conv(_)
            | Op::ConvTranspose(_)
            | Op::DepthToSpace(_)
            | Op::GroupNorm(_)
            | Op::Pool(_)
            | Op::Resize(_)
            | Op::SpaceToDepth(_) => return self.image_operator(op, operands, &shape),
            Op::Binary(binary) => return self.binary(*binary, operands),
            Op::Linear(_) => {
                let product = self.node("MatMul", &operands[..2], &[], Vec::new());
                let bias = self.operand(operands[2]);
                return Some(self.model.op("Add", [product, bias]));
            }
            Op::Normalize(normalize) => return self.norm(normalize, operands),
            Op::Pad(pad) => return Some(self.pad(pad, x)),
            Op::Quantize(_) => return None,
            Op::Slice(slice) => return Some(self.slice(slice, x)),
            Op::TopK(top) => {
                let inputs = [self.operand(x), self.sizes([top.count])];
                let values = format!("top{}", self.names.len());
                self.model
                    .node("TopK", inputs)
                    .finish_as(&[&values, &format!("{values}_positions")]);
                return Some(values);
            }
            Op::Unary(unary) => return Some(self.unary(*unary, x)),

            Op::ArgMinMax(arg) => (
                if arg.largest { "ArgMax" } else { "ArgMin" },
                None,
                vec![integer("axis", arg.axis)],
            ),
            Op::Broadcast(_) => ("Expand", Some(self.sizes(shape)), Vec::new()),
            Op::Cast(Cast(to)) | Op::NarrowingCast(NarrowingCast(to)) => {
                ("Cast", None, vec![("to", i64::from(dtype_to_code(*to)).into())])
            }
            Op::Concat(concat) => ("Concat", None, vec![integer("axis", concat.axis)]),
            Op::CumSum(sum) => ("CumSum", Some(self.scalar(DType::Int64, sum.axis as f32)), Vec::new()),
            // The reproducer is calibrated anew.
            Op::FakeQuant(_) => ("Identity", None, Vec::new()),
            Op::Gather(gather) => ("Gather", None, vec![integer("axis", gather.axis)]),
            Op::MatMul(_) => ("MatMul", None, Vec::new()),
            Op::Reduce(reduce) => {
                let op_type = match reduce.kind {
                    Reduction::Max => "ReduceMax",
                    Reduction::Mean => "ReduceMean",
                    Reduction::Min => "ReduceMin",
                    Reduction::Prod => "ReduceProd",
                    Reduction::Sum => "ReduceSum",
                };
                (op_type, Some(self.sizes(reduce.axes.clone())), Vec::new())
            }
            Op::Reshape(_) => ("Reshape", Some(self.sizes(shape)), Vec::new()),
            Op::Select(_) => ("Where", None, Vec::new()),
            Op::Softmax(softmax) => (
                if softmax.log { "LogSoftmax" } else { "Softmax" },
                None,
                vec![integer("axis", softmax.axis)],
            ),
            Op::Transpose(perm) => ("Transpose", None, vec![("perm", signed(perm.0.clone()).into())]),
        };
        Some(self.node(op_type, operands, others.as_slice(), attributes))
    }

    fn image_operator(&mut self, op: &Op, operands: &[Value], shape: &[usize]) -> Option<String> {
        let image = operands[0];
        let inputs = *self.g.shape(image).last()?;
        let outputs = *shape.last()?;
        let mut layer = |window: &Window, groups: usize, channels: [usize; 2]| {
            let weights = self.constant(operands[1], &[&channels[..], &window.kernel()].concat())?;
            let attributes = [sliding(window), vec![integer("group", groups)]].concat();
            Some((vec![weights, self.vector(operands[2])?], attributes))
        };
        let (op_type, others, attributes) = match op {
            Op::Conv(conv) => {
                let (constants, attributes) = layer(&conv.window, conv.groups, [outputs, inputs / conv.groups])?;
                ("Conv", constants, attributes)
            }
            Op::ConvTranspose(conv) => {
                let (constants, mut attributes) = layer(&conv.window, conv.groups, [inputs, outputs / conv.groups])?;
                attributes.push(("output_padding", signed(conv.extra.clone()).into()));
                ("ConvTranspose", constants, attributes)
            }
            Op::DepthToSpace(blocks) => {
                let mode = if blocks.by_channel { "CRD" } else { "DCR" };
                let attributes = vec![integer("blocksize", blocks.size), ("mode", mode.into())];
                ("DepthToSpace", Vec::new(), attributes)
            }
            Op::GroupNorm(norm) => {
                let constants = vec![self.vector(operands[1])?, self.vector(operands[2])?];
                let attributes = vec![integer("num_groups", norm.groups), ("epsilon", norm.epsilon.0.into())];
                ("GroupNormalization", constants, attributes)
            }
            Op::Pool(pool) if pool.kind == Pooling::Max => ("MaxPool", Vec::new(), sliding(&pool.window)),
            Op::Pool(pool) => {
                let attributes = [sliding(&pool.window), vec![integer("count_include_pad", 1)]].concat();
                ("AveragePool", Vec::new(), attributes)
            }
            Op::Resize(resize) => {
                let sizes = self.sizes([shape[0], outputs, resize.height, resize.width]);
                ("Resize", vec![String::new(), String::new(), sizes], sampling(resize))
            }
            Op::SpaceToDepth(blocks) => ("SpaceToDepth", Vec::new(), vec![integer("blocksize", blocks.0)]),
            _ => return None,
        };
        Some(self.on_image(op_type, image, &others, attributes))
    }

    fn binary(&mut self, binary: Binary, operands: &[Value]) -> Option<String> {
        let op_type = match binary {
            Binary::NotEqual => {
                let equal = self.node("Equal", operands, &[], Vec::new());
                return Some(self.model.op("Not", [equal]));
            }
            // The passes leave none of these.
            Binary::BitAnd
            | Binary::BitOr
            | Binary::BitXor
            | Binary::Mod
            | Binary::Rem
            | Binary::ShiftLeft
            | Binary::ShiftRight => return None,
            // The others have ONNX's names.
            _ => format!("{binary:?}"),
        };
        Some(self.node(&op_type, operands, &[], Vec::new()))
    }

    fn unary(&mut self, unary: Unary, x: Value) -> String {
        match unary {
            _ if unary == Unary::RELU => self.node("Relu", &[x], &[], Vec::new()),
            Unary::Clip(low, high) => {
                let bounds = [low, high].map(|bound| self.scalar(self.g.dtype(x), bound.0));
                self.node("Clip", &[x], &bounds, Vec::new())
            }
            Unary::Elu(alpha) => self.node("Elu", &[x], &[], vec![("alpha", alpha.0.into())]),
            Unary::GeluTanh => self.node("Gelu", &[x], &[], vec![("approximate", "tanh".into())]),
            Unary::IsNan => self.node("IsNaN", &[x], &[], Vec::new()),
            // The others have ONNX's names.
            _ => self.node(&format!("{unary:?}"), &[x], &[], Vec::new()),
        }
    }

    /// The passes leave norms only along the last axis, which is ONNX's default.
    fn norm(&mut self, normalize: &Normalize, operands: &[Value]) -> Option<String> {
        let constants = [self.vector(operands[1])?, self.vector(operands[2])?];
        let attributes = vec![("epsilon", normalize.epsilon.0.into())];
        if normalize.norm == Norm::Layer {
            return Some(self.node("LayerNormalization", &operands[..1], &constants, attributes));
        }
        let [scale, bias] = constants;
        let scaled = self.node("RMSNormalization", &operands[..1], &[scale], attributes);
        Some(self.model.op("Add", [scaled, bias]))
    }

    fn pad(&mut self, Pad { margins, mode }: &Pad, x: Value) -> String {
        let before = margins.iter().map(|margin| margin.before);
        let after = margins.iter().map(|margin| margin.after);
        let (mode, fill) = match mode {
            PadMode::Constant(fill) => ("constant", fill.0),
            PadMode::Edge => ("edge", 0.0),
            PadMode::Reflect => ("reflect", 0.0),
        };
        let others = [
            self.sizes(before.chain(after)),
            self.scalar(self.g.dtype(x), fill),
            self.sizes(margins.iter().map(|margin| margin.axis)),
        ];
        self.node("Pad", &[x], &others, vec![("mode", mode.into())])
    }

    fn slice(&mut self, Slice { spans }: &Slice, x: Value) -> String {
        let mut lists = [const { Vec::new() }; 4];
        let [starts, ends, axes, steps] = &mut lists;
        for span in spans {
            let end = (span.last() + span.step.signum()) as i64;
            starts.push(span.start as i64);
            // To ONNX, -1 is the last position.
            ends.push(if end < 0 { i64::MIN } else { end });
            axes.push(span.axis as i64);
            steps.push(span.step as i64);
        }
        let others = lists.map(|list| self.model.ints(&list));
        self.node("Slice", &[x], &others, Vec::new())
    }
}

fn sampling(resize: &Resize) -> Attributes {
    let (mode, coordinates) = match resize.sampling {
        Sampling::Nearest => ("nearest", "half_pixel"),
        Sampling::LinearHalfPixel => ("linear", "half_pixel"),
        Sampling::LinearAlignCorners => ("linear", "align_corners"),
        Sampling::LinearAsymmetric => ("linear", "asymmetric"),
    };
    vec![
        ("mode", mode.into()),
        ("coordinate_transformation_mode", coordinates.into()),
        ("nearest_mode", "round_prefer_ceil".into()),
    ]
}

#[cfg(test)]
mod tests {
    use hexlift_compiler::{PassOptions, Program, optimize};
    use hexlift_frontend::onnx;
    use hexlift_onnx::Model;

    use super::*;

    fn program_of(model: &Model) -> Program {
        let imported = onnx::import(model, &Default::default(), &Default::default()).unwrap();
        optimize(&imported, &PassOptions::default()).in_fp16()
    }

    /// Each QNN operator with its parameters and its result's type.
    fn calls(program: &Program) -> Vec<String> {
        let plan = program.lower();
        assert_eq!(plan.refusals, []);
        let mut calls = Vec::new();
        for node in &plan.nodes {
            let params = Vec::from_iter(node.params.iter().map(|(name, value)| format!("{name}={value}")));
            calls.push(format!(
                "{} {params:?} {}",
                node.op_type, plan.tensors[node.outputs[0]].ty
            ));
        }
        calls.sort();
        calls
    }

    #[test]
    fn a_seeded_model_lowers_to_the_same_calls() {
        let mut g = GraphBuilder::new(OPSET);
        let image = g.input("image", &[1, 8, 12, 12]);
        let rows = g.input("rows", &[5, 40]);
        let ids = g.typed_input("ids", DType::Int32, &[3]);
        let [kernel, spread, matrix] = [&[6, 4, 3, 2][..], &[8, 2, 2, 2], &[40, 7]].map(|shape| g.random(shape));
        let [of_channels, of_features] = [8, 40].map(|size| g.random(&[size]));
        let [sizes, two, one, last] = [&[1, 8, 24, 24][..], &[2], &[1], &[-1]].map(|list| g.ints(list));
        let mut results = vec![
            g.node("Conv", [&image, &kernel])
                .attr("group", 2)
                .attr("pads", [1, 0, 2, 1])
                .finish(),
            g.node("ConvTranspose", [&image, &spread])
                .attr("strides", [2, 2])
                .finish(),
            g.node("DepthToSpace", [&image]).attr("blocksize", 2).finish(),
            g.node("GroupNormalization", [&image, &of_channels, &of_channels])
                .attr("num_groups", 2)
                .finish(),
            g.node("Resize", [image.as_str(), "", "", &sizes])
                .attr("mode", "linear")
                .finish(),
            g.node("Concat", [&rows, &rows]).attr("axis", 0).finish(),
            g.op("Gather", [&rows, &ids]),
            g.op("LayerNormalization", [&rows, &of_features]),
            g.op("MatMul", [&rows, &matrix]),
            g.op("ReduceMax", [&rows, &one]),
            g.op("Slice", [&rows, &two, &last, &one, &two]),
        ];
        for pool in ["AveragePool", "MaxPool"] {
            results.push(g.node(pool, [&image]).attr("kernel_shape", [3, 2]).finish());
        }
        for function in ["ArgMax", "Elu", "Gelu", "Relu", "Softmax"] {
            results.push(g.op(function, [&rows]));
        }
        for (position, result) in results.iter().enumerate() {
            g.output(&format!("result{position}"), result);
        }

        let program = program_of(&g.model());
        let ones = |port: hexlift_ir::Port| Tensor::scalar(port.ty.dtype, 1.0).broadcast(&port.ty.shape);
        let sample = program.inputs().into_iter().map(ones).collect();
        let seeded = SeededModel::like(&Excerpt::whole(program.clone(), vec![sample]), 0).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        fs_err::write(file.path(), seeded.onnx).unwrap();
        let again = calls(&program_of(&Model::load(file.path()).unwrap()));
        // A workaround is applied again to what it made, so there may be more.
        for call in calls(&program) {
            assert!(again.contains(&call), "{call} is not among {again:#?}");
        }
    }
}
