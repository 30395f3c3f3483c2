//! What in a model keeps its optimized program from being faster.

use std::collections::HashSet;

use hexlift_diag::Hint;
use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Conv, Op, Unary},
};
use hexlift_tensor::ImageForm;
use serde::Serialize;

use crate::{htp::limits::CHANNEL_BLOCK, program::Optimized, rewrite::Numerics};

/// Something in a model that a rewrite nearly removed, or that suits the NPU badly.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// What was found.
    pub found: &'static str,
    /// What to do about it.
    pub fix: String,
    /// The nodes that have it.
    pub nodes: Vec<String>,
}

struct Lint {
    found: &'static str,
    fix: fn() -> String,
    only_in_fp16: bool,
    applies: fn(&Graph, Value) -> Option<bool>,
}

/// A smaller tensor costs a few microseconds whatever is done to it.
const LARGE: usize = 1 << 16;

const LINTS: &[Lint] = &[
    Lint {
        found: "An image is transposed to channels-last as it comes in.",
        fix: || Hint::PassChannelsLast.into(),
        only_in_fp16: false,
        applies: |g, value| Some(is_transpose(g, value) && is_image_input(g, g.operands(value)[0])),
    },
    Lint {
        found: "A scale or a bias was nearly folded into the layer before it, but something else reads that layer too.",
        fix: || "Let the other consumer take the scaled result, if the model allows it.".into(),
        only_in_fp16: false,
        applies: |g, value| {
            let (Op::Binary(Binary::Add | Binary::Mul), &[layer, constant]) = (g.op(value)?, g.operands(value)) else {
                return None;
            };
            let is_per_channel = Some(&g.tensor(constant)?.ty().elements()) == g.ty(layer).shape.last();
            Some(is_per_channel && g.op(layer)?.has_weights() && !g.has_one_user(layer))
        },
    },
    Lint {
        found: "A bounded activation, such as ReLU6, follows a convolution, and takes a pass of its own in fp16.",
        fix: || "Quantize the model, where the bound is free, or train it with ReLU.".into(),
        only_in_fp16: true,
        applies: |g, value| {
            let Op::Unary(Unary::Clip(low, high)) = g.op(value)? else {
                return None;
            };
            let follows_conv = matches!(g.op(g.operands(value)[0])?, Op::Conv(_));
            Some(follows_conv && low.0 == 0.0 && high.0.is_finite())
        },
    },
    Lint {
        found: "A layer's outputs leave a quarter or more of the NPU's blocks of 32 channels empty.",
        fix: || "Widths that are multiples of 32 give more channels in the same time.".into(),
        only_in_fp16: false,
        applies: |g, value| {
            let outputs = *g
                .op(value)
                .filter(|op| op.has_weights())
                .and(g.ty(value).shape.last())?;
            Some(4 * outputs <= 3 * outputs.next_multiple_of(CHANNEL_BLOCK) && g.ty(value).elements() >= LARGE)
        },
    },
    Lint {
        found: "A convolution has groups that are narrower than 32 channels, and is not depthwise.",
        fix: || Hint::TuneGroups.into(),
        only_in_fp16: false,
        applies: |g, value| {
            let Op::Conv(Conv { groups: 2.., .. }) = g.op(value)? else {
                return None;
            };
            Some((2..CHANNEL_BLOCK).contains(g.shape(g.operands(value)[1]).iter().nth_back(1)?))
        },
    },
    Lint {
        found: "A large tensor is still transposed with five axes, which is among the slowest things that the NPU does.",
        fix: || "Rearrange at most four axes at a time, and leave the last in its place.".into(),
        only_in_fp16: false,
        applies: |g, value| Some(is_transpose(g, value) && g.rank(value) > 4 && g.ty(value).elements() >= LARGE),
    },
    Lint {
        found: "An Erf is not part of a Gelu that hexlift recognizes, and is decomposed into several operators.",
        fix: || "If it is a Gelu, export with opset 20 or later, which has the operator.".into(),
        only_in_fp16: false,
        applies: |g, value| Some(g.origin(value).op_type == "Erf" && g.op(value).is_some()),
    },
];

fn is_transpose(g: &Graph, value: Value) -> bool {
    matches!(g.op(value), Some(Op::Transpose(_)))
}

fn is_image_input(g: &Graph, value: Value) -> bool {
    let ty = g.ty(value);
    let is_channels_first = ImageForm::suits(ty) && !ImageForm::default().fitted_to(ty).model_channels_last;
    g.inputs().iter().any(|(_, input)| *input == value) && is_channels_first
}

impl Optimized {
    /// What the model could do to be faster.
    pub fn advice(&self) -> Vec<Advice> {
        let g = self.graph();
        let live = g.live();
        let mut all = Vec::new();
        for lint in LINTS {
            if lint.only_in_fp16 && self.options().numerics != Numerics::Fp16 {
                continue;
            }
            let mut seen = HashSet::new();
            let mut nodes = Vec::new();
            for &(value, _) in &live {
                let node = &g.origin(value).name;
                if (lint.applies)(g, value) == Some(true) && seen.insert(node) {
                    nodes.push(node.clone());
                }
            }
            if !nodes.is_empty() {
                all.push(Advice {
                    found: lint.found,
                    fix: (lint.fix)(),
                    nodes,
                });
            }
        }
        all
    }
}
