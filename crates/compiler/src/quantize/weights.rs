//! Chooses the scales of a layer's weights, whose last axis has the output channels.

use hexlift_tensor::{Encoding, QuantParams, QuantizedTensor, Range, Tensor, round_to_even};

use crate::htp::{limits::CHANNEL_BLOCK, narrow::BLOCK_SIZES};

/// The weights with the parameters that came with the model, if the NPU can hold their values exactly.
pub(super) fn exactly_as_imported(weights: &Tensor, params: &QuantParams, most_bits: u8) -> Option<QuantizedTensor> {
    let scales = params.channel_scales()?;
    let is_symmetric = params.zero_point() == Some(1 << (params.bits - 1));
    if is_symmetric && params.base_scales.is_none() && [4, 8, 16].contains(&params.bits) && params.bits <= most_bits {
        return Some(QuantizedTensor::symmetric(weights, params.bits, scales));
    }
    let rounded = params.fake_quant(weights);
    if let Some(encoding) = params.encoding().filter(|encoding| encoding.bits == 8) {
        return Some(QuantizedTensor::per_tensor(&rounded, encoding));
    }
    // Offsets and blocks become wider symmetric values on the channels' scales.
    let mut used = Range::EMPTY;
    for (range, scale) in channel_ranges(&rounded).iter().zip(scales.iter().cycle()) {
        used = used.union(Range::new(
            round_to_even(range.low / scale),
            round_to_even(range.high / scale),
        ));
    }
    let bits = [8, 16]
        .into_iter()
        .find(|&bits| bits <= most_bits && signed_limits(bits).contains(used))?;
    Some(QuantizedTensor::symmetric(&rounded, bits, scales))
}

/// The length of the blocks along the inputs of a matrix, or of a kernel of one pixel, if the NPU has such blocks.
pub(super) fn block_size(params: &QuantParams) -> Option<usize> {
    let [pixels @ .., inputs, outputs] = params.scales.shape() else {
        return None;
    };
    let scales = params.scales.floats();
    let is_uniform = |block: &[f32]| block.chunks(*outputs).all(|row| row == &block[..*outputs]);
    let fits = |&size: &usize| inputs.is_multiple_of(size) && scales.chunks(size * outputs).all(is_uniform);
    BLOCK_SIZES
        .into_iter()
        .find(fits)
        .filter(|_| inputs.is_multiple_of(CHANNEL_BLOCK) && pixels.iter().all(|&size| size == 1))
}

/// qmin and qmax of signed values.
pub(super) fn signed_limits(bits: u8) -> Range {
    let half = f32::from(bits - 1).exp2();
    Range::new(-half, half - 1.0)
}

fn channel_count(weights: &Tensor) -> usize {
    weights.shape()[weights.shape().len() - 1]
}

/// The range of each channel, with zero.
pub(super) fn channel_ranges(weights: &Tensor) -> Vec<Range> {
    let mut lows = vec![0.0_f32; channel_count(weights)];
    let mut highs = lows.clone();
    for row in weights.floats().chunks(lows.len()) {
        lows.iter_mut()
            .zip(row)
            .for_each(|(low, &x)| *low = if x < *low { x } else { *low });
        highs
            .iter_mut()
            .zip(row)
            .for_each(|(high, &x)| *high = if x > *high { x } else { *high });
    }
    lows.into_iter()
        .zip(highs)
        .map(|(low, high)| Range::new(low, high))
        .collect()
}

/// The symmetric scale for each channel that clips none of its weights.
pub(super) fn widest_scales(weights: &Tensor, bits: u8) -> Vec<f32> {
    let ranges = channel_ranges(weights);
    let whole = ranges.iter().copied().fold(Range::EMPTY, Range::union);
    // A channel of zeros has no scale of its own, and its bias needs one that is not far from the others.
    let scale =
        |range: Range| Encoding::symmetric(if range.magnitude().is_normal() { range } else { whole }, bits).scale;
    ranges.into_iter().map(scale).collect()
}

/// A symmetric scale for each channel.
pub(super) fn channel_scales(weights: &Tensor, bits: u8) -> Vec<f32> {
    let widest = widest_scales(weights, bits);
    if bits < 8 {
        clipped_scales(weights, &widest, bits)
    } else {
        widest
    }
}

/// With few bits it pays to clip the largest weights. Searches each channel for the least squared error.
fn clipped_scales(weights: &Tensor, widest: &[f32], bits: u8) -> Vec<f32> {
    const CANDIDATES: usize = 12;
    let values = weights.floats();
    let limits = signed_limits(bits);
    let mut best_scales = widest.to_vec();
    let mut best_errors = vec![f32::INFINITY; widest.len()];
    for candidate in 0..CANDIDATES {
        let fraction = 1.0 - 0.05 * candidate as f32;
        let scales: Vec<f32> = widest.iter().map(|scale| scale * fraction).collect();
        let mut errors = vec![0.0; scales.len()];
        for row in values.chunks(scales.len()) {
            for (error, (x, scale)) in errors.iter_mut().zip(row.iter().zip(&scales)) {
                *error += (round_to_even(limits.clamp(x / scale)) * scale - x).powi(2);
            }
        }
        for channel in 0..scales.len() {
            if errors[channel] < best_errors[channel] {
                best_errors[channel] = errors[channel];
                best_scales[channel] = scales[channel];
            }
        }
    }
    best_scales
}

/// Bias correction: what rounding `weights[taps.., inputs per group, outputs]` to nearest takes from each output, for
/// inputs of these means.
pub(super) fn mean_error(weights: &Tensor, quantized: &QuantizedTensor, means: &[f32]) -> Vec<f32> {
    let outputs = channel_count(weights);
    let group_inputs = weights.shape()[weights.shape().len() - 2];
    let group_outputs = outputs / (means.len() / group_inputs);
    let limits = signed_limits(quantized.bits());
    let by_block = quantized.block_scales();
    let blocks = by_block.shape()[0];
    let by_block = by_block.broadcast(&[blocks, outputs]).floats();
    let block_size = weights.ty().elements() / outputs / blocks;
    let mut errors = vec![0.0; outputs];
    for (index, row) in weights.floats().chunks(outputs).enumerate() {
        let scales = &by_block[index / block_size * outputs..][..outputs];
        for (group, errors) in errors.chunks_mut(group_outputs).enumerate() {
            let mean = means[group * group_inputs + index % group_inputs];
            let first = group * group_outputs;
            for (error, (x, scale)) in errors.iter_mut().zip(row[first..].iter().zip(&scales[first..])) {
                *error += mean * (x - round_to_even(limits.clamp(x / scale)) * scale);
            }
        }
    }
    errors
}
