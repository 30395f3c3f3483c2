//! Low-power block quantization (LPBQ): weights of 4 bits, whose blocks each have a whole multiple of their channel's scale.
//!
//! A block is a run of inputs of one output channel. The NPU multiplies it out to 8 bits as it reads it.

use hexlift_ir::{
    Graph, Value,
    encodings::EncodingRecord,
    ops::{Conv, Op},
};
use hexlift_tensor::{DType, QuantParams, QuantizedTensor, Tensor, TensorType, round_to_even};
use rayon::prelude::*;

use super::{
    settings::BlockSize,
    weights::{signed_limits, widest_scales},
};

pub(super) const BITS: u8 = 4;
const LARGEST_MULTIPLE: u8 = 16;
/// Qualcomm's compiler pads a layer's inputs and outputs to a multiple of this with whatever its memory held. The results
/// are right, but no two builds have the same bytes.
pub(super) const TILE: usize = 64;

/// The size that was asked for, if the NPU has such blocks for a layer beside 16-bit activations.
pub(super) fn block_size(g: &Graph, layer: Value, asked: Option<BlockSize>) -> Option<usize> {
    let size = asked?.get();
    let is_matrix = matches!(g.op(layer)?, Op::Linear(_)) || *g.op(layer)? == Conv::pointwise(2).into();
    let &[inputs, outputs] = g.ty(g.operands(layer)[1]).shape.last_chunk()?;
    (is_matrix && inputs.is_multiple_of(size.max(TILE)) && outputs.is_multiple_of(TILE)).then_some(size)
}

/// The scales with which the largest multiple covers each channel.
pub(super) fn base_scales(weights: &Tensor) -> Vec<f32> {
    let widest = widest_scales(weights, BITS);
    widest.iter().map(|scale| scale / f32::from(LARGEST_MULTIPLE)).collect()
}

/// For each channel, the multiple of its scale that rounds one block with the least squared error. `block` has a row for
/// each input, whose error counts by its `importance`.
pub(super) fn best_multiples(block: &[f32], importance: &[f32], scales: &[f32]) -> Vec<u8> {
    let limits = signed_limits(BITS);
    let mut best = vec![1; scales.len()];
    let mut least_errors = vec![f32::INFINITY; scales.len()];
    for multiple in 1..=LARGEST_MULTIPLE {
        let steps: Vec<f32> = scales.iter().map(|scale| scale * f32::from(multiple)).collect();
        let mut errors = vec![0.0; scales.len()];
        for (row, importance) in block.chunks(scales.len()).zip(importance) {
            for (error, (x, step)) in errors.iter_mut().zip(row.iter().zip(&steps)) {
                let difference = round_to_even(limits.clamp(x / step)) * step - x;
                *error += importance * difference * difference;
            }
        }
        for (error, (least, best)) in errors.into_iter().zip(least_errors.iter_mut().zip(&mut best)) {
            if error < *least {
                (*least, *best) = (error, multiple);
            }
        }
    }
    best
}

/// Rounds to nearest, with the best multiple for each block.
pub(super) fn nearest(weights: &Tensor, block_size: usize, scales: Vec<f32>) -> QuantizedTensor {
    let importance = vec![1.0; block_size];
    let multiples = weights
        .floats()
        .par_chunks(block_size * scales.len())
        .flat_map_iter(|block| best_multiples(block, &importance, &scales))
        .collect();
    let multiples = bytes(DType::Uint8, multiples, scales.len()).permute(&[1, 0]);
    nearest_with(weights, scales, multiples)
}

/// Rounds to nearest, with the given `[outputs, blocks]` multiples.
fn nearest_with(weights: &Tensor, scales: Vec<f32>, multiples: Tensor) -> QuantizedTensor {
    let limits = signed_limits(BITS);
    let reals = weights.floats();
    let by_block = multiples.permute(&[1, 0]).floats();
    let blocks = reals.chunks(reals.len() / multiples.shape()[1]);
    let mut values = Vec::with_capacity(reals.len());
    for (block, multiples) in blocks.zip(by_block.chunks(scales.len())) {
        let steps: Vec<f32> = scales
            .iter()
            .zip(multiples)
            .map(|(scale, times)| scale * times)
            .collect();
        for row in block.chunks(steps.len()) {
            let quantize = |(x, step): (&f32, &f32)| round_to_even(limits.clamp(x / step)) as i8 as u8;
            values.extend(row.iter().zip(&steps).map(quantize));
        }
    }
    let values = bytes(DType::Int8, values, scales.len()).reshape(weights.shape());
    QuantizedTensor::new(values, QuantParams::symmetric(BITS, scales)).in_blocks(multiples)
}

/// A matrix with a byte for each element.
pub(super) fn bytes(dtype: DType, values: Vec<u8>, columns: usize) -> Tensor {
    Tensor::from_bytes(TensorType::new(dtype, [values.len() / columns, columns]), values).expect("the rows are whole")
}

/// The record of a layer's scales, in blocks or not.
pub(super) fn record(weights: &QuantizedTensor) -> EncodingRecord {
    let mut record = EncodingRecord {
        bits: weights.bits(),
        scales: weights.scales(),
        zero_points: vec![1 << (weights.bits() - 1)],
        ..EncodingRecord::default()
    };
    if weights.blocks().is_some() {
        let by_block = weights.block_scales();
        record.block_size = Some(weights.values().ty().elements() / by_block.ty().elements());
        record.base_scales = std::mem::replace(&mut record.scales, by_block.permute(&[1, 0]).to_f32());
    }
    record
}

/// The multiples of a record with blocks, unless it is not LPBQ for weights of this shape.
pub(super) fn recorded_multiples(record: &EncodingRecord, shape: &[usize]) -> Option<Tensor> {
    let (&outputs, inputs) = shape.split_last()?;
    let inputs: usize = inputs.iter().product();
    let blocks = inputs.checked_div(record.block_size?)?;
    let fits = record.bits == BITS
        && record.base_scales.len() == outputs
        && blocks * record.block_size? == inputs
        && record.scales.len() == outputs * blocks;
    if !fits {
        return None;
    }
    let multiple = |(at, &scale): (usize, &f32)| {
        let base = record.base_scales[at / blocks];
        (1..=LARGEST_MULTIPLE).find(|&multiple| (base * f32::from(multiple) / scale - 1.0).abs() < 1e-4)
    };
    let multiples = record.scales.iter().enumerate().map(multiple).collect::<Option<_>>()?;
    Some(bytes(DType::Uint8, multiples, blocks))
}

/// Rounds to nearest, with the scales of a record that has been checked.
pub(super) fn nearest_as_recorded(weights: &Tensor, record: &EncodingRecord) -> QuantizedTensor {
    match recorded_multiples(record, weights.shape()) {
        Some(multiples) => nearest_with(weights, record.base_scales.clone(), multiples),
        None => QuantizedTensor::symmetric(weights, record.bits, record.scales.clone()),
    }
}
