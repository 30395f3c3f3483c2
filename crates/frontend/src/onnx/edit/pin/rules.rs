//! What each operator needs so that padding in its operands does not reach the true part of its result.

use hexlift_onnx::proto;

use super::probe::{Probes, Sizes, varies};
use crate::onnx::edit::{attribute, is_standard};

/// These compute each element from the operands' elements at the same place, or move whole axes.
const ELEMENTWISE: &str = "Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization Bernoulli BitShift BitwiseAnd \
    BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Cos Cosh DequantizeLinear Dropout Elu Equal Erf Exp \
    Expand Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Max \
    Mean Min Mish Mul Neg Not Or Pow PRelu QuantizeLinear RandomNormalLike RandomUniformLike Relu Round \
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Transpose Unsqueeze \
    Where Xor";
/// These treat each item along their first axis by itself.
const BATCHED: &str = "AveragePool Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool GroupNormalization \
    InstanceNormalization LRN MaxPool SpaceToDepth";

pub(super) enum Treatment {
    /// The node runs at the maximum, once the padding of these operands is filled.
    Padded(Vec<Mask>),
    /// A mean over these axes, which has to leave the padding out of its count.
    Mean(Vec<usize>),
    InstanceNormalization,
}

pub(super) struct Mask {
    pub operand: usize,
    pub axes: Vec<usize>,
    pub fill: f64,
}

const AS_IT_IS: Treatment = Treatment::Padded(Vec::new());

fn zeros(operand: usize, axes: Vec<usize>) -> Mask {
    Mask {
        operand,
        axes,
        fill: 0.0,
    }
}

/// Whether this operand only says which shape the result has, so that it has to stay at the maximum.
pub(super) fn is_size(node: &proto::Node, operand: usize) -> bool {
    match node.op_type.as_str() {
        "Expand" | "Reshape" | "Split" | "Pad" => operand == 1,
        "Resize" | "Slice" => operand > 0,
        _ => false,
    }
}

/// `None` if the node has to run at the true length.
pub(super) fn treatment(node: &proto::Node, probes: &Probes) -> Option<Treatment> {
    let mut tensors = node.reads().into_iter().chain(node.outputs.iter().map(String::as_str));
    if !is_standard(node) || tensors.any(|name| !name.is_empty() && probes.sizes(name).is_none()) {
        return None;
    }
    let site = Site { node, probes };
    let is_among = |list: &str| list.split_whitespace().any(|op_type| op_type == node.op_type);
    let is_only_first_padded = (1..node.inputs.len()).all(|operand| site.padded(operand).is_empty());
    let padded = site.padded(0);
    // Zeros in the padding would become infinities, which the NPU cannot be handed.
    let pole = match node.op_type.as_str() {
        "Div" | "Mod" => Some(1),
        "Log" | "Reciprocal" => Some(0),
        _ => None,
    };
    if let Some(operand) = pole {
        let axes = site.padded(operand);
        return Some(Treatment::Padded(vec![Mask {
            operand,
            axes,
            fill: 1.0,
        }]));
    }
    if is_among(ELEMENTWISE) || (is_among(BATCHED) && is_only_first_padded && padded == [0] && node.outputs.len() == 1)
    {
        return Some(AS_IT_IS);
    }
    match node.op_type.as_str() {
        "Concat" => {
            let axis = site.axis(0)?;
            (0..node.inputs.len() - 1)
                .all(|operand| !site.padded(operand).contains(&axis))
                .then_some(AS_IT_IS)
        }
        "Gather" => site.gather(),
        "GatherElements" | "GatherND" if padded.is_empty() => Some(Treatment::Padded(vec![zeros(1, site.padded(1))])),
        "MatMul" => Some(site.product()),
        "RoiAlign" if padded.is_empty() => Some(Treatment::Padded(vec![
            zeros(1, site.padded(1)),
            zeros(2, site.padded(2)),
        ])),
        _ if !is_only_first_padded => None,
        "AveragePool" | "MaxPool" => (site.window_masks()?.is_empty() && node.outputs.len() == 1).then_some(AS_IT_IS),
        "Conv" => Some(Treatment::Padded(vec![zeros(0, site.window_masks()?)])),
        "ConvTranspose" if !padded.contains(&1) && attribute(node, "output_shape").is_none() => {
            Some(Treatment::Padded(vec![zeros(0, padded)]))
        }
        "CumSum" => (site.int("reverse", 0) == 0).then_some(AS_IT_IS),
        "Flatten" | "Reshape" => site.keeps_padding_last().then_some(AS_IT_IS),
        "Gemm" => (padded == [0] && site.int("transA", 0) == 0).then_some(AS_IT_IS),
        "InstanceNormalization" if !padded.contains(&1) => Some(Treatment::InstanceNormalization),
        "LayerNormalization" | "RMSNormalization" => {
            let first = site.axis(-1)?;
            padded.iter().all(|&axis| axis < first).then_some(AS_IT_IS)
        }
        "LogSoftmax" | "Softmax" => site.softmax(),
        "ArgMax" | "ArgMin" | "Split" => (!padded.contains(&site.axis(0)?)).then_some(AS_IT_IS),
        "LpNormalization" | "TopK" => (!padded.contains(&site.axis(-1)?)).then_some(AS_IT_IS),
        "Pad" => site.pad(),
        "Resize" => site.resize(),
        "Slice" => site.slice(),
        name if name.starts_with("Reduce") => site.reduction(),
        _ => None,
    }
}

/// How a window moves along one axis: the result has `(size + added) / stride` places.
pub(super) struct Stride {
    pub added: i64,
    pub stride: i64,
}

/// For a convolution or a pool that [`treatment`] accepts.
pub(super) fn stride_along(node: &proto::Node, probes: &Probes, axis: usize) -> Option<Stride> {
    let site = Site { node, probes };
    let spatial = axis.checked_sub(2)?;
    let kernel = match node.op_type.as_str() {
        "Conv" => site.sizes(1).get(axis)?[0] as i64,
        "AveragePool" | "MaxPool" => site.nth("kernel_shape", spatial)?,
        _ => return None,
    };
    let span = (kernel - 1) * site.nth("dilations", spatial).unwrap_or(1) + 1;
    let pads = [spatial, spatial + site.rank() - 2].map(|at| site.nth("pads", at).unwrap_or(0));
    let stride = site.nth("strides", spatial).unwrap_or(1);
    (!site.text("auto_pad").starts_with(b"SAME")).then_some(Stride {
        added: pads[0] + pads[1] - span + stride,
        stride,
    })
}

struct Site<'a> {
    node: &'a proto::Node,
    probes: &'a Probes,
}

impl Site<'_> {
    fn operand(&self, operand: usize) -> &str {
        self.node.inputs.get(operand).map_or("", String::as_str)
    }

    fn sizes(&self, operand: usize) -> Vec<Sizes> {
        self.probes.sizes(self.operand(operand)).unwrap_or_default()
    }

    fn result_sizes(&self) -> Vec<Sizes> {
        self.probes.sizes(&self.node.outputs[0]).unwrap_or_default()
    }

    fn padded(&self, operand: usize) -> Vec<usize> {
        self.probes.padded_axes(self.operand(operand))
    }

    fn rank(&self) -> usize {
        self.sizes(0).len()
    }

    fn int(&self, name: &str, default: i64) -> i64 {
        attribute(self.node, name)
            .and_then(|attribute| attribute.int)
            .unwrap_or(default)
    }

    fn nth(&self, name: &str, index: usize) -> Option<i64> {
        attribute(self.node, name)?.ints.get(index).copied()
    }

    fn text(&self, name: &str) -> &[u8] {
        attribute(self.node, name)
            .and_then(|attribute| attribute.string.as_deref())
            .unwrap_or_default()
    }

    /// An operand that is the same at every length. One that is left out is empty.
    fn list(&self, operand: usize) -> Option<Vec<i64>> {
        match self.operand(operand) {
            "" => Some(Vec::new()),
            name => Some(self.probes.fixed_constant(name)?.to_i64()),
        }
    }

    fn resolved(&self, axis: i64) -> Option<usize> {
        Some(axis.checked_rem_euclid(self.rank() as i64)? as usize)
    }

    fn axis(&self, default: i64) -> Option<usize> {
        self.resolved(self.int("axis", default))
    }

    fn gather(&self) -> Option<Treatment> {
        // A negative index counts from the end, which has moved.
        let counts_from_start = || {
            self.list(1)
                .is_some_and(|indices| indices.iter().all(|&index| index >= 0))
        };
        (!self.padded(0).contains(&self.axis(0)?) || counts_from_start())
            .then(|| Treatment::Padded(vec![zeros(1, self.padded(1))]))
    }

    fn product(&self) -> Treatment {
        let summed = [self.rank().saturating_sub(1), self.sizes(1).len().saturating_sub(2)];
        let mask = |operand: usize| {
            let mut axes = self.padded(operand);
            axes.retain(|&axis| axis == summed[operand]);
            zeros(operand, axes)
        };
        Treatment::Padded(vec![mask(0), mask(1)])
    }

    /// The padded axes along which a window reaches past the end.
    fn window_masks(&self) -> Option<Vec<usize>> {
        let mut axes = self.padded(0);
        let is_same = self.text("auto_pad").starts_with(b"SAME");
        let is_strided = |&axis: &usize| axis > 1 && self.nth("strides", axis - 2).is_some_and(|stride| stride > 1);
        if axes.contains(&1) || self.int("ceil_mode", 0) != 0 || (is_same && axes.iter().any(is_strided)) {
            return None;
        }
        axes.retain(|&axis| {
            axis > 1 && (is_same || self.nth("pads", axis + self.rank() - 4).is_some_and(|after| after > 0))
        });
        Some(axes)
    }

    /// Whether each padded axis is the outermost of those that it is merged with or split into.
    fn keeps_padding_last(&self) -> bool {
        let starts = |sizes: Vec<Sizes>| {
            let before =
                |axis: usize| [0, 1, 2].map(|probe| sizes[..axis].iter().map(|size| size[probe]).product::<usize>());
            Vec::from_iter((0..sizes.len()).filter(|&axis| varies(sizes[axis])).map(before))
        };
        starts(self.sizes(0)) == starts(self.result_sizes())
    }

    fn softmax(&self) -> Option<Treatment> {
        // Before opset 13 it covers all axes from its own on.
        let is_old = self.probes.opset < 13;
        let first = self.axis(if is_old { 1 } else { -1 })?;
        let mut axes = self.padded(0);
        axes.retain(|&axis| axis == first || (is_old && axis > first));
        let is_safe = axes.is_empty() || self.node.op_type == "Softmax";
        is_safe.then(|| {
            Treatment::Padded(vec![Mask {
                operand: 0,
                axes,
                fill: f32::MIN.into(),
            }])
        })
    }

    fn pad(&self) -> Option<Treatment> {
        let pads = self
            .list(1)
            .filter(|pads| pads.len() == 2 * self.rank() && self.operand(3).is_empty())?;
        let mut axes = self.padded(0);
        let wraps = self.text("mode") == b"wrap" && axes.iter().any(|&axis| pads[axis] > 0);
        axes.retain(|&axis| pads[self.rank() + axis] > 0);
        let fill = match self.operand(2) {
            "" => 0.0,
            name => self
                .probes
                .fixed_constant(name)?
                .to_f64()
                .first()
                .copied()
                .unwrap_or_default(),
        };
        let is_constant = matches!(self.text("mode"), b"" | b"constant");
        (!wraps && (is_constant || axes.is_empty())).then(|| Treatment::Padded(vec![Mask { operand: 0, axes, fill }]))
    }

    fn resize(&self) -> Option<Treatment> {
        let repeats = matches!(self.text("mode"), b"" | b"nearest")
            && matches!(
                (self.text("coordinate_transformation_mode"), self.text("nearest_mode")),
                (b"asymmetric", b"floor") | (b"" | b"half_pixel", b"" | b"round_prefer_floor")
            );
        let keeps_start = |(from, to): (Sizes, Sizes)| {
            let factor = to[0] / from[0].max(1);
            from == to || !(varies(from) || varies(to)) || (repeats && from.map(|size| factor * size) == to)
        };
        self.sizes(0)
            .into_iter()
            .zip(self.result_sizes())
            .all(keeps_start)
            .then_some(AS_IT_IS)
    }

    fn slice(&self) -> Option<Treatment> {
        let (starts, axes, steps) = (self.list(1)?, self.list(3)?, self.list(4)?);
        let (from, to) = (self.sizes(0), self.result_sizes());
        for (at, &start) in starts.iter().enumerate() {
            let axis = self.resolved(axes.get(at).copied().unwrap_or(at as i64))?;
            let is_forwards = start >= 0 && steps.get(at).is_none_or(|&step| step > 0);
            if (varies(from[axis]) || varies(to[axis])) && !(is_forwards && varies(to[axis])) {
                return None;
            }
        }
        Some(AS_IT_IS)
    }

    fn reduction(&self) -> Option<Treatment> {
        let listed = attribute(self.node, "axes").map_or_else(|| self.list(1), |axes| Some(axes.ints.clone()))?;
        let reduced: Vec<_> = listed.iter().map(|&axis| self.resolved(axis)).collect::<Option<_>>()?;
        let mut axes = self.padded(0);
        axes.retain(|axis| reduced.contains(axis) || (reduced.is_empty() && self.int("noop_with_empty_axes", 0) == 0));
        let is_float = self.probes.ty(self.operand(0))?.dtype.is_float();
        match self.node.op_type.as_str() {
            _ if axes.is_empty() => Some(AS_IT_IS),
            "ReduceL1" | "ReduceL2" | "ReduceSum" | "ReduceSumSquare" => Some(Treatment::Padded(vec![zeros(0, axes)])),
            "ReduceMean" if is_float => Some(Treatment::Mean(axes)),
            _ => None,
        }
    }
}
