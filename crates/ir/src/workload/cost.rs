//! What one operator costs, from its shapes alone.

use hexlift_tensor::{Tensor, TensorType};

use crate::ops::{Op, Pooling, Unary, Window};

/// Some of the NPU's kernels count positions in 16 bits, so a longer axis is cut into pieces.
pub const LONGEST_AXIS: usize = 1 << 15;
/// The most results in one piece of a window over a longer axis.
pub const PIECE: usize = 4096;

/// The multiply-accumulates of a layer or a matrix product.
pub fn multiplications(op: &Op, operands: &[&TensorType], result: &TensorType) -> Option<u64> {
    let pixels = |image: &TensorType| Some(image.elements().checked_div(*image.shape.last()?)? as u64);
    match op {
        Op::MatMul(_) => Some(*operands[0].shape.last()? as u64 * result.elements() as u64),
        // Each weight is used once for each pixel of the input, and not for each of the larger result.
        Op::ConvTranspose(_) => Some(pixels(operands[0])? * operands[1].elements() as u64),
        Op::Conv(_) | Op::Linear(_) => Some(pixels(result)? * operands[1].elements() as u64),
        _ => None,
    }
}

/// The elements of the largest tensor that computing an operator on constants writes out.
pub(super) fn folded_elements(op: &Op, operands: &[&Tensor], result: &TensorType) -> usize {
    match op {
        // These give views of their operand.
        Op::Broadcast(_) | Op::Slice(_) | Op::Transpose(_) => 0,
        Op::Reshape(_) if operands[0].reshape_in_place(&result.shape).is_some() => 0,
        Op::Unary(Unary::Abs | Unary::Neg) if result.dtype.is_integer() => result.elements(),
        // These compute a repeated element once.
        Op::Binary(_) | Op::Cast(_) | Op::Unary(_) => {
            let distinct = Vec::from_iter(operands.iter().map(|operand| operand.without_repeats()));
            let size = |axis: usize| distinct.iter().map(|operand| operand.shape()[axis]).max().unwrap_or(1);
            (0..result.rank()).map(size).product()
        }
        // The others copy a broadcast operand, which took no memory until then.
        _ => {
            let copied = operands.iter().filter(|operand| is_broadcast(operand));
            copied
                .map(|operand| operand.ty().elements())
                .fold(result.elements(), usize::max)
        }
    }
}

pub(super) fn is_broadcast(tensor: &Tensor) -> bool {
    tensor.without_repeats().ty().elements() < tensor.ty().elements()
}

/// The cost of sliding a window over a channels-last image.
pub(super) struct WindowCost {
    /// The taps of all windows in all of the image's channels, with those that lie in the padding.
    pub taps: u64,
    /// The elements of the image with its padding.
    pub padded_elements: u64,
}

impl WindowCost {
    /// `places` has a pixel for each position of the window.
    pub fn of(window: &Window, image: &TensorType, places: &TensorType) -> Self {
        let planes = (image.shape[0] * image.shape[image.rank() - 1]) as u64;
        let mut cost = Self {
            taps: planes,
            padded_elements: planes,
        };
        for (index, axis) in window.0.iter().enumerate() {
            let size = image.shape[index + 1];
            let count = places.shape[index + 1];
            cost.taps = cost.taps.saturating_mul((axis.kernel * count) as u64);
            cost.padded_elements = cost
                .padded_elements
                .saturating_mul((axis.before + size + axis.after) as u64);
        }
        cost
    }
}

/// About what the rewrites will make of an operator. Only what grows with its shapes or attributes is counted.
pub(super) struct Expansion {
    pub operators: u64,
    /// How often a tensor of the result's size is written.
    pub passes: u64,
    /// The elements of the tables of indices that it needs.
    pub index_elements: usize,
}

impl Expansion {
    pub fn of(op: &Op, first_operand: &TensorType, result: &TensorType) -> Self {
        let plain = Self {
            operators: 1,
            passes: 1,
            index_elements: 0,
        };
        match op {
            // Nearly all of these cancel, or cost nothing.
            Op::Reshape(_) | Op::Transpose(_) => Self { passes: 0, ..plain },
            // A running sum becomes a parallel prefix scan, with a pass for each doubling.
            Op::CumSum(sum) => Self {
                passes: u64::from(result.shape[sum.axis].ilog2() + 1),
                ..plain
            },
            // Such a maximum becomes a gather and a comparison for each tap of each axis.
            Op::Pool(pool) if pool.kind == Pooling::Max && (is_dilated(&pool.window) || !result.dtype.is_float()) => {
                let mut expansion = plain;
                for (axis, places) in pool.window.0.iter().zip(&result.shape[1..]) {
                    expansion.operators += 2 * axis.kernel as u64;
                    expansion.passes += 2 * axis.kernel as u64;
                    expansion.index_elements += axis.kernel * places;
                }
                expansion
            }
            Op::Pool(pool) => Self {
                operators: pieces(&pool.window, first_operand, result),
                ..plain
            },
            Op::Conv(conv) => {
                // A convolution can become a slice, a product and a sum for each tap, or for each plane of a volume.
                let terms = if is_dilated(&conv.window) {
                    conv.window.kernel().iter().product()
                } else if conv.window.0.len() > 2 {
                    conv.window.0[0].kernel
                } else {
                    1
                };
                Self {
                    operators: 3 * (terms as u64 - 1) + pieces(&conv.window, first_operand, result),
                    ..plain
                }
            }
            _ => plain,
        }
    }
}

fn is_dilated(window: &Window) -> bool {
    window.0.iter().any(|axis| axis.dilation > 1)
}

/// The operators for a window over a long axis, which is cut into pieces that each take a slice and a window.
fn pieces(window: &Window, image: &TensorType, result: &TensorType) -> u64 {
    let mut operators = 1;
    for axis in 1..=window.0.len() {
        if image.shape[axis] > LONGEST_AXIS {
            operators *= 2 * result.shape[axis].div_ceil(PIECE) as u64;
        }
    }
    operators
}
