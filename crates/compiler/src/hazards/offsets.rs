//! A large mean that is taken off an input. Real values lie near it, where fp16 has few digits left for their spread.
//!
//! The spread is taken to be about one after the constant factors that follow, as a scaler makes it.

use std::collections::HashMap;

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Operation, Unary},
};
use hexlift_tensor::{DType, FP16_MAX, Tensor};

use super::{Context, Hazard};
use crate::accuracy::HIGHEST_MASK;

/// From here on, fp16 has a spacing of 3% of a spread of one.
const LARGE_MEAN: f64 = 32.0;
/// An image's pixel values spread about as widely as their mean is large.
const HIGHEST_PIXEL: f64 = 255.0;

/// A value that is linear in a float input.
#[derive(Clone)]
struct Linear {
    is_image: bool,
    /// Behind the first layer, the weights make the distribution, and a generated sample meets it.
    has_passed_layer: bool,
    mean: Option<Mean>,
}

#[derive(Clone)]
struct Mean {
    /// The node that takes it off.
    node: Value,
    /// Its magnitudes in the value's units. They are float32, and broadcast to the value.
    sizes: Tensor,
    /// Whether it is an image's mean pixel value, which no factor has magnified.
    is_pixel_mean: bool,
}

pub(super) fn find(context: &Context) -> Vec<Hazard> {
    let g = context.g;
    let mut found = Vec::new();
    let mut linear: HashMap<Value, Linear> = HashMap::new();
    for &value in &context.values {
        if context.is_data_input(value) && g.dtype(value) == DType::Float32 {
            let is_image = is_image(&g.ty(value).shape);
            linear.insert(
                value,
                Linear {
                    is_image,
                    has_passed_layer: false,
                    mean: None,
                },
            );
        }
        let (Some(op), operands) = (g.op(value), g.operands(value)) else {
            continue;
        };
        let Some(source) = operands.iter().find_map(|operand| linear.get(operand)) else {
            continue;
        };
        if let Some(result) = through_constant_step(g, value, op, source) {
            linear.insert(value, result);
            continue;
        }
        found.extend(
            operands
                .iter()
                .filter_map(|&operand| hazard_in(context, operand, linear.get(&operand)?)),
        );
        if let Some(result) = through_other_step(g, value, op, source) {
            linear.insert(value, result);
        }
    }
    found.extend(
        g.outputs()
            .iter()
            .filter_map(|(_, output)| hazard_in(context, *output, linear.get(output)?)),
    );
    found
}

/// Whether a shape has up to four channels, first or last, and sides of 8 or more.
fn is_image(shape: &[usize]) -> bool {
    let [_, first, side, last] = *shape else { return false };
    first.min(last) <= 4 && first.max(last) >= 8 && side >= 8
}

/// The hazard in a value that has had all its factors.
fn hazard_in(context: &Context, value: Value, linear: &Linear) -> Option<Hazard> {
    let mean = linear.mean.as_ref()?;
    let size = f64::from(mean.sizes.largest_magnitude());
    let is_mask = -size <= f64::from(HIGHEST_MASK) && context.is_added_to_scores(value);
    if size < LARGE_MEAN || is_mask || mean.is_pixel_mean {
        return None;
    }
    let reason =
        format!("it takes a mean off an input that comes to {size:.0} once scaled, and fp16 keeps three digits");
    Some(Hazard {
        node: mean.node,
        reason,
    })
}

/// The operators of which a scaler is made: moves, and sums and products with constants.
fn through_constant_step(g: &Graph, value: Value, op: &Op, source: &Linear) -> Option<Linear> {
    let operands = g.operands(value);
    let constant = |index: usize| {
        g.tensor(operands[index])
            .map(|tensor| tensor.without_repeats().cast(DType::Float32).map(f64::abs))
    };
    let mut mean = source.mean.clone();
    match op {
        Op::Binary(Binary::Add | Binary::Sub) => {
            // What lies beyond fp16 is a mask, or else is refused as a constant.
            let mut sizes = constant(1)
                .or_else(|| constant(0))?
                .map(|size| if size > FP16_MAX { 0.0 } else { size });
            let largest = sizes.largest_magnitude();
            let mut node = value;
            if let Some(earlier) = mean {
                node = if earlier.sizes.largest_magnitude() > largest {
                    earlier.node
                } else {
                    value
                };
                sizes = combine(Binary::Add, &earlier.sizes, &sizes)?;
            }
            let is_pixel_mean = source.is_image && f64::from(sizes.largest_magnitude()) <= HIGHEST_PIXEL;
            mean = Some(Mean {
                node,
                sizes,
                is_pixel_mean,
            });
        }
        Op::Binary(op @ (Binary::Div | Binary::Mul)) => {
            let factors = constant(1)?;
            if let Some(mean) = &mut mean {
                let scaled = combine(*op, &mean.sizes, &factors)?;
                mean.is_pixel_mean &= scaled.largest_magnitude() <= mean.sizes.largest_magnitude();
                mean.sizes = scaled;
            }
        }
        Op::Cast(cast) if cast.0.is_float() => {}
        Op::Unary(Unary::Neg) => {}
        _ if op.only_moves_data() => {
            if let Some(mean) = &mut mean {
                mean.sizes = everywhere(g, value, mean.sizes.largest_magnitude());
            }
        }
        _ => return None,
    }
    Some(Linear { mean, ..*source })
}

/// The operators that may come before a scaler, and the first layer, into whose weights and bias one may be folded.
fn through_other_step(g: &Graph, value: Value, op: &Op, source: &Linear) -> Option<Linear> {
    let operands = g.operands(value);
    match op {
        Op::Concat(_) | Op::Pad(_) | Op::Pool(_) | Op::Reduce(_) | Op::Resize(_) | Op::Select(_) => {
            Some(Linear { mean: None, ..*source })
        }
        Op::Unary(Unary::Clip(..)) if !source.has_passed_layer => Some(Linear { mean: None, ..*source }),
        Op::Conv(_) | Op::MatMul(_) if !source.is_image && !source.has_passed_layer => {
            let weights = g.tensor(operands[1])?;
            let bias = operands
                .get(2)
                .and_then(|&bias| g.tensor(bias))
                .map_or(0.0, Tensor::largest_magnitude);
            let mut node = value;
            let mut size = bias;
            if let Some(mean) = &source.mean {
                let magnified = mean.sizes.largest_magnitude() * weights.largest_magnitude();
                if magnified > bias {
                    node = mean.node;
                    size = magnified;
                }
            }
            let mean = Mean {
                node,
                sizes: everywhere(g, value, size),
                is_pixel_mean: false,
            };
            Some(Linear {
                is_image: false,
                has_passed_layer: true,
                mean: Some(mean),
            })
        }
        _ => None,
    }
}

fn everywhere(g: &Graph, value: Value, size: f32) -> Tensor {
    Tensor::from_f32(&vec![1; g.rank(value)], [size])
}

fn combine(op: Binary, a: &Tensor, b: &Tensor) -> Option<Tensor> {
    let ty = op.infer(&[a.ty(), b.ty()]).ok()?;
    // Zero times a mask's infinity is no mean.
    Some(
        op.evaluate(&[a, b], &ty)
            .ok()?
            .map(|size| if size.is_nan() { 0.0 } else { size }),
    )
}
