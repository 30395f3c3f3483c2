//! The QNN operator for each core operator. What needs several is decomposed by a pass first.

use hexlift_ir::{
    MOVE_OUT, NodeError, Result,
    ops::{
        Binary, Conv, ConvTranspose, Norm, Op, Pad, PadMode, Pool, Pooling, Real, Reduce, Reduction, Sampling, Slice,
        Unary,
    },
};
use hexlift_tensor::{FP16_MAX, Tensor, TensorType};

use crate::{
    htp::{
        call::Call,
        errata::graph::{
            functions::{COARSE_SOFTPLUS, WIDE_LOG_SOFTMAX},
            shapes::{NATIVE_PAD, SWAPPING_RESHAPE, swaps_unit_axis},
            windows::OUTPUT_PADDING,
        },
    },
    rewrite::PassOptions,
};

/// The call that takes the same operands as `op`.
pub(super) fn call_for(op: &Op, inputs: &[&TensorType], output: &TensorType, options: &PassOptions) -> Result<Call> {
    if let Some(call) = without_workaround(op, inputs[0], options) {
        return Ok(call);
    }
    Ok(match op {
        Op::ArgMinMax(arg) => Call::new(if arg.largest { "Argmax" } else { "Argmin" })
            .uint("axis", arg.axis)
            .flag("keep_dims", true),
        Op::Binary(function) => binary(*function)?,
        Op::Broadcast(_) => {
            let multiples = output.shape.iter().zip(&inputs[0].shape).map(|(new, old)| new / old);
            Call::new("Tile").uints("multiples", multiples)
        }
        Op::Cast(_) => Call::new("Cast"),
        Op::Concat(concat) => Call::new("Concat").uint("axis", concat.axis),
        Op::Conv(layer) => conv(layer, inputs[0], output)?,
        Op::ConvTranspose(layer) if layer.is_native() => conv_transpose(layer),
        Op::CumSum(sum) => Call::new("CumulativeSum")
            .uint("axis", sum.axis)
            .flag("exclusive", false)
            .flag("reverse", false),
        Op::DepthToSpace(blocks) => Call::new("DepthToSpace")
            .uints("block_size", [blocks.size; 2])
            .uint("mode", blocks.by_channel.into()),
        Op::Gather(gather) => Call::new("Gather").int("axis", gather.axis as i32),
        Op::GroupNorm(norm) if inputs[1].elements() == norm.groups => {
            Call::new("InstanceNorm").float("epsilon", norm.epsilon.0)
        }
        Op::GroupNorm(norm) => Call::new("GroupNorm")
            .uint("group", norm.groups)
            .float("epsilon", norm.epsilon.0),
        Op::Linear(_) => linear(output),
        Op::MatMul(_) => Call::new("MatMul"),
        Op::Normalize(normalize) => Call::new(if normalize.norm == Norm::Layer {
            "LayerNorm"
        } else {
            "RmsNorm"
        })
        .float("epsilon", normalize.epsilon.0)
        .uints("axes", [normalize.axis])
        .arranging_weights(|_, vector| vector.reshape(&[vector.ty().elements()])),
        Op::Pool(pooling) => pool(pooling)?,
        Op::Reduce(reduction) => reduce(reduction)?,
        Op::Reshape(_) if swaps_unit_axis(&inputs[0].shape, &output.shape) && SWAPPING_RESHAPE.applies(options) => {
            Call::new("Reshape").giving_shape(vec![output.elements()])
        }
        Op::Reshape(_) => Call::new("Reshape"),
        Op::Resize(image) => resize(image.sampling),
        Op::Select(_) => Call::new("ElementWiseSelect"),
        Op::Slice(spans) => slice(spans, inputs[0]),
        Op::Softmax(softmax) if !softmax.log => Call::new("Softmax").uint("axis", softmax.axis),
        Op::SpaceToDepth(blocks) => Call::new("SpaceToDepth").uints("block_size", [blocks.0; 2]),
        Op::TopK(top) => Call::new("TopK").uint("k", top.count).also_giving_positions(),
        Op::Transpose(perm) => Call::new("Transpose").uints("perm", perm.0.iter().copied()),
        Op::Unary(function) => unary(*function)?,
        Op::ConvTranspose(_)
        | Op::FakeQuant(_)
        | Op::NarrowingCast(_)
        | Op::Pad(_)
        | Op::Quantize(_)
        | Op::Softmax(_) => {
            return Err(not_legalized(op));
        }
    })
}

/// The error for what a pass should have decomposed, which fails only at the limits on size.
fn not_legalized(op: &dyn std::fmt::Debug) -> NodeError {
    NodeError::unsupported(format!("the NPU has no {op:?}"), MOVE_OUT)
}

fn binary(function: Binary) -> Result<Call> {
    Ok(Call::new(match function {
        Binary::Add => "ElementWiseAdd",
        Binary::And => "ElementWiseAnd",
        Binary::Div => "ElementWiseDivide",
        Binary::Equal => "ElementWiseEqual",
        Binary::Greater => "ElementWiseGreater",
        Binary::GreaterOrEqual => "ElementWiseGreaterEqual",
        Binary::Less => "ElementWiseLess",
        Binary::LessOrEqual => "ElementWiseLessEqual",
        Binary::Max => "ElementWiseMaximum",
        Binary::Min => "ElementWiseMinimum",
        Binary::Mul => "ElementWiseMultiply",
        Binary::NotEqual => "ElementWiseNotEqual",
        Binary::Or => "ElementWiseOr",
        Binary::Pow => "ElementWisePower",
        Binary::PRelu => "Prelu",
        Binary::Sub => "ElementWiseSubtract",
        Binary::ShiftLeft | Binary::ShiftRight => {
            return Err(NodeError::unsupported(
                "it shifts by computed amounts, or into the top bit of 32",
                MOVE_OUT,
            ));
        }
        Binary::BitAnd | Binary::BitOr | Binary::BitXor | Binary::Mod | Binary::Rem => {
            return Err(not_legalized(&function));
        }
    }))
}

fn unary(function: Unary) -> Result<Call> {
    let finite = |bound: Real| bound.0.clamp(-FP16_MAX as f32, FP16_MAX as f32);
    Ok(match function {
        relu if relu == Unary::RELU => Call::new("Relu"),
        Unary::Clip(low, high) => Call::new("ReluMinMax")
            .float("min_value", finite(low))
            .float("max_value", finite(high)),
        Unary::Abs => Call::new("ElementWiseAbs"),
        Unary::Atan => Call::new("ElementWiseAtan"),
        Unary::Ceil => Call::new("ElementWiseCeil"),
        Unary::Cos => Call::new("ElementWiseCos"),
        Unary::Elu(alpha) => Call::new("Elu").float("alpha", alpha.0),
        Unary::Exp => Call::new("ElementWiseExp"),
        Unary::Floor => Call::new("ElementWiseFloor"),
        // The two forms differ by under 0.0005, which is less than the NPU's own error on either.
        Unary::Gelu | Unary::GeluTanh => Call::new("Gelu"),
        Unary::HardSwish => Call::new("HardSwish"),
        Unary::Log => Call::new("ElementWiseLog"),
        Unary::Neg => Call::new("ElementWiseNeg"),
        Unary::Not => Call::new("ElementWiseNot"),
        Unary::Round => Call::new("ElementWiseRound"),
        Unary::Sigmoid => Call::new("Sigmoid"),
        Unary::Sign => Call::new("ElementWiseSign"),
        Unary::Sin => Call::new("ElementWiseSin"),
        Unary::Sqrt => Call::new("ElementWiseSquareRoot"),
        Unary::Tanh => Call::new("Tanh"),
        Unary::Erf | Unary::Softplus => return Err(not_legalized(&function)),
        Unary::IsNan => {
            return Err(NodeError::unsupported(
                "the NPU's arithmetic does not produce NaN reliably",
                MOVE_OUT,
            ));
        }
    })
}

fn conv(Conv { window, groups }: &Conv, input: &TensorType, output: &TensorType) -> Result<Call> {
    let is_depthwise = *groups > 1 && input.shape.last() == Some(groups) && output.shape.last() == Some(groups);
    let call = match window.0.len() {
        2 if is_depthwise => Call::new("DepthWiseConv2d"),
        2 => Call::new("Conv2d").uint("group", *groups),
        3 => Call::new("Conv3d").uint("group", *groups),
        count => {
            return Err(NodeError::unsupported(
                format!("the NPU has no convolution in {count} dimensions"),
                MOVE_OUT,
            ));
        }
    };
    Ok(call
        .sliding(window)
        .uints("dilation", window.0.iter().map(|axis| axis.dilation)))
}

fn conv_transpose(layer: &ConvTranspose) -> Call {
    let groups = layer.groups;
    // Here QNN wants `[kernel.., inputs, outputs per group]`.
    let regroup = move |_, tensor: &Tensor| {
        let [kernel @ .., inputs, outputs] = tensor.shape() else {
            return tensor.clone();
        };
        let grouped = tensor.reshape(&[kernel.iter().product(), *inputs, groups, outputs / groups]);
        grouped
            .permute(&[0, 2, 1, 3])
            .reshape(&[kernel, &[groups * inputs, outputs / groups]].concat())
    };
    Call::new("TransposeConv2d")
        .sliding(&layer.window)
        .uint("group", groups)
        .arranging_weights(regroup)
}

fn linear(output: &TensorType) -> Call {
    let features = output.shape[output.rank() - 1];
    Call::new("FullyConnected")
        .with_channels_first()
        .giving_shape(vec![output.elements() / features, features])
        .arranging_weights(|operand, tensor| {
            if operand == 1 {
                tensor.permute(&[1, 0])
            } else {
                tensor.clone()
            }
        })
}

fn pool(Pool { kind, window }: &Pool) -> Result<Call> {
    if window.0.iter().any(|axis| axis.dilation > 1) {
        return Err(NodeError::unsupported("the NPU has no dilated pooling", MOVE_OUT));
    }
    let call = match (kind, window.0.len()) {
        (Pooling::Max, 2) => Call::new("PoolMax2d"),
        (Pooling::Mean, 2) => Call::new("PoolAvg2d"),
        (_, count) => {
            return Err(NodeError::unsupported(
                format!("the NPU has no pooling in {count} dimensions"),
                MOVE_OUT,
            ));
        }
    };
    Ok(call.sliding(window).uints("filter_size", window.kernel()))
}

fn reduce(reduction: &Reduce) -> Result<Call> {
    let op_type = match reduction.kind {
        Reduction::Max => "ReduceMax",
        Reduction::Mean => "ReduceMean",
        Reduction::Min => "ReduceMin",
        Reduction::Sum => "ReduceSum",
        Reduction::Prod => return Err(not_legalized(reduction)),
    };
    let mut axes = reduction.axes.clone();
    axes.sort_unstable();
    Ok(Call::new(op_type).uints("axes", axes).flag("keep_dims", true))
}

/// The NPU's own operator, where a workaround would have replaced it had its erratum applied.
fn without_workaround(op: &Op, input: &TensorType, options: &PassOptions) -> Option<Call> {
    const NEURON_SOFTPLUS: usize = 7;
    let (erratum, call) = match op {
        Op::Softmax(softmax) if softmax.log => (WIDE_LOG_SOFTMAX, Call::new("LogSoftmax").uint("axis", softmax.axis)),
        Op::Unary(Unary::Softplus) => (
            COARSE_SOFTPLUS,
            Call::new("ElementWiseNeuron").uint("operation", NEURON_SOFTPLUS),
        ),
        Op::Pad(padding) if input.dtype.is_float() => (NATIVE_PAD, pad(padding, input)?),
        Op::ConvTranspose(layer)
            if !layer.is_native()
                && layer.window.0.len() == 2
                && layer.window.0.iter().all(|axis| axis.dilation == 1) =>
        {
            (
                OUTPUT_PADDING,
                conv_transpose(layer).uints("output_padding", layer.extra.iter().copied()),
            )
        }
        _ => return None,
    };
    if erratum.applies(options) { None } else { Some(call) }
}

/// `None` if fp16 cannot hold the fill.
fn pad(padding: &Pad, input: &TensorType) -> Option<Call> {
    let mut amounts = vec![[0, 0]; input.rank()];
    for margin in &padding.margins {
        amounts[margin.axis] = [margin.before, margin.after];
    }
    let call = Call::new("Pad").uint_rows("pad_amount", &amounts);
    Some(match padding.mode {
        PadMode::Constant(Real(fill)) if f64::from(fill.abs()) > FP16_MAX => return None,
        PadMode::Constant(Real(fill)) => call.uint("scheme", 0).float("pad_constant_value", fill),
        PadMode::Reflect => call.uint("scheme", 2),
        PadMode::Edge => call.uint("scheme", 3),
    })
}

fn resize(sampling: Sampling) -> Call {
    Call::new(if sampling == Sampling::Nearest {
        "ResizeNearestNeighbor"
    } else {
        "ResizeBilinear"
    })
    .flag("align_corners", sampling == Sampling::LinearAlignCorners)
    .flag(
        "half_pixel_centers",
        matches!(sampling, Sampling::Nearest | Sampling::LinearHalfPixel),
    )
}

fn slice(slice: &Slice, input: &TensorType) -> Call {
    let mut ranges: Vec<_> = input.shape.iter().map(|&size| [0, size as isize, 1]).collect();
    for span in &slice.spans {
        ranges[span.axis] = [span.start as isize, span.last() + span.step.signum(), span.step];
    }
    Call::new("StridedSlice").int_rows("ranges", &ranges)
}
