//! Merges parallel branches that are linear in one image, as RepVGG, MobileOne and FastViT have them in training.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Conv, Margin, Op, PadMode, Window, WindowAxis},
};
use hexlift_tensor::FP16_MAX;

use crate::rewrite::{Choice, Context, Miss::NoMatch, Outcome, require};

/// A convolution with constant operands, which may be only in the making.
struct Branch {
    conv: Conv,
    x: Value,
    weights: Value,
    bias: Value,
}

impl Branch {
    /// A convolution that nothing else reads.
    fn of_conv(g: &Graph, value: Value) -> Option<Self> {
        let (Op::Conv(conv), &[x, weights, bias]) = (g.op(value)?, g.operands(value)) else {
            return None;
        };
        let is_free = |constant: Value| g.tensor(constant).is_some() && g.quant_params(constant).is_none();
        if !g.has_one_user(value) || !is_free(weights) || !is_free(bias) {
            return None;
        }
        Some(Self {
            conv: conv.clone(),
            x,
            weights,
            bias,
        })
    }

    /// The other branch's input, with a scale and a bias for each channel as a BatchNorm leaves them, or with neither.
    fn of_identity(g: &mut Graph, value: Value, beside: &Self) -> Outcome<Self> {
        let channels = *g.shape(value).last().ok_or(NoMatch)?;
        let mut x = value;
        let mut peel = |function: Binary| {
            let [operand, constant] = g.as_binary(x, function)?;
            let is_per_channel = g.tensor(constant)?.ty().elements() == *g.shape(constant).last()?;
            if x == beside.x || !is_per_channel || !g.has_one_user(x) {
                return None;
            }
            x = operand;
            Some(constant)
        };
        let bias = peel(Binary::Add);
        let scale = peel(Binary::Mul);
        require(x == beside.x && g.ty(x) == g.ty(value))?;

        let axes = beside.conv.window.0.len();
        let each = channels / beside.conv.groups;
        let shape = [vec![1; axes], vec![each, channels]].concat();
        let mut weights = g.table(g.dtype(x), &shape, |at| {
            f64::from(at / channels == at % channels % each)
        })?;
        if let Some(scale) = scale {
            weights = g.mul(weights, scale)?;
        }
        let bias = match bias {
            Some(bias) => g
                .along_axis(bias, 0, 1)
                .and_then(|bias| g.broadcast(bias, &[channels]))?,
            None => g.filled(g.dtype(x), &[channels], 0.0)?,
        };
        let conv = Conv {
            window: Window(vec![WindowAxis::POINT; axes]),
            groups: beside.conv.groups,
        };
        Ok(Self { conv, x, weights, bias })
    }

    /// The zeros around its kernel that make it one for this window, if it lies within that.
    fn margins_within(&self, window: &Window) -> Option<Vec<Margin>> {
        let mut margins = Vec::new();
        for (axis, (inner, outer)) in self.conv.window.0.iter().zip(&window.0).enumerate() {
            if inner.stride != outer.stride || inner.dilation != 1 || outer.dilation != 1 {
                return None;
            }
            let before = outer.before.checked_sub(inner.before)?;
            let after = outer.kernel.checked_sub(before + inner.kernel)?;
            margins.push(Margin { axis, before, after });
        }
        Some(margins)
    }

    fn weights_for(&self, g: &mut Graph, margins: Vec<Margin>) -> Result<Value> {
        g.pad(self.weights, margins, PadMode::ZEROS)
    }
}

/// The sum or the difference of two branches is one convolution, with the larger of their windows.
pub(crate) fn merge_branches(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    /// About a decibel more than the branches have apart.
    const MOST_NOISE: f32 = 1.25;
    let (Some(&Op::Binary(function @ (Binary::Add | Binary::Sub))), &[a, b]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    require(a != b && g.ty(a) == g.ty(b))?;
    let [first, second] = match (Branch::of_conv(g, a), Branch::of_conv(g, b)) {
        (Some(first), Some(second)) => [first, second],
        (Some(first), None) => {
            let second = Branch::of_identity(g, b, &first)?;
            [first, second]
        }
        (None, Some(second)) => [Branch::of_identity(g, a, &second)?, second],
        (None, None) => return Err(NoMatch),
    };
    require(first.x == second.x && first.conv.groups == second.conv.groups)?;
    let taps = |branch: &Branch| branch.conv.window.kernel().iter().product::<usize>();
    let conv = if taps(&first) >= taps(&second) {
        &first.conv
    } else {
        &second.conv
    };
    let first_margins = first.margins_within(&conv.window).ok_or(NoMatch)?;
    let second_margins = second.margins_within(&conv.window).ok_or(NoMatch)?;

    let first_weights = first.weights_for(g, first_margins)?;
    let second_weights = second.weights_for(g, second_margins)?;
    let weights = g.binary(function, first_weights, second_weights)?;
    let bias = g.binary(function, first.bias, second.bias)?;
    let fits_fp16 = |constant: Value| {
        g.tensor(constant)
            .is_some_and(|tensor| f64::from(tensor.largest_magnitude()) <= FP16_MAX)
    };
    require(fits_fp16(weights) && fits_fp16(bias))?;

    // One large tap, such as an identity's, would coarsen the quantization of all the others in its channel.
    let noise_apart = rounding_noise(g, first.weights) + rounding_noise(g, second.weights);
    // Rounding a few weights does less harm than rounding the sums that merging saves.
    let few_weights = if cx.fixed_point_bits() == Some(8) { 7 * 7 } else { 3 * 3 };
    let weights_per_output = g.ty(weights).elements() / g.ty(bias).elements();
    let keeps_precision = weights_per_output <= few_weights || rounding_noise(g, weights) <= MOST_NOISE * noise_apart;
    let pays = cx.in_fp16() || (cx.can_add_activations() && keeps_precision);
    require(cx.choose(g, Choice::MergeBranches, pays))?;
    Ok(g.apply(conv.clone(), &[first.x, weights, bias])?)
}

/// What rounding the weights adds to a layer's result, up to a factor: each weight but a zero or the largest of its
/// channel is off by a fraction of that largest one.
fn rounding_noise(g: &Graph, weights: Value) -> f32 {
    let tensor = g.tensor(weights).expect("they are constant");
    let outputs = tensor.shape()[g.rank(weights) - 1];
    let mut largest = vec![0.0_f32; outputs];
    let mut counts = vec![0_usize; outputs];
    for (at, weight) in tensor.to_f32().into_iter().enumerate() {
        largest[at % outputs] = largest[at % outputs].max(weight.abs());
        counts[at % outputs] += usize::from(weight != 0.0);
    }
    (0..outputs)
        .map(|channel| largest[channel].powi(2) * counts[channel].saturating_sub(1) as f32)
        .sum()
}
