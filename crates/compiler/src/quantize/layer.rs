//! The weights and the bias of one layer.

use std::sync::Arc;

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_tensor::Tensor;

use super::{
    Chip, Quantizer, Stored,
    kernels::rounded,
    weights::{channel_scales, mean_error},
};
use crate::{
    encoding::{Fixed, Numbers},
    graph::Value,
    ops::Op,
};

pub(super) struct Layer {
    pub weights: Arc<Stored>,
    pub bias: Arc<Stored>,
    /// What was chosen here, for an encodings file.
    pub numbers: Option<Numbers>,
    /// Whether steps were given that the NPU cannot hold.
    pub was_regridded: bool,
}

impl Quantizer {
    /// `None` if its weights are not constant, which lowering refuses.
    pub(super) fn layer(
        &self,
        layer: Value,
        (input, output): (Fixed, Fixed),
        bits: Option<u8>,
        chip: Chip,
    ) -> Result<Option<Layer>> {
        let g = &self.program.graph;
        let (op, &[_, weights, bias]) = (g.op(layer), g.operands(layer)) else { return Ok(None) };
        let (Some(floats), Some(bias), grid) = (g.tensor(weights), rounded(g, bias), g.grid(weights)) else {
            return Ok(None);
        };
        let (mut bias, most_bits) = (bias.to_f32(), chip.most_weight_bits.min(input.bits));
        // These have no scale for each channel, and no kernel for 4 bits.
        let is_plain = matches!(op, Some(Op::ConvTranspose(conv)) if conv.groups > 1);
        let is_scalable =
            |scales: &[f32], bits| scales.iter().all(|&it| it >= least_rescalable(bits, input, output) / 2.0);
        let usable =
            |it: &Stored| is_scalable(&it.scales, it.bits) && (!is_plain || (it.scales.len() == 1 && it.bits >= 8));

        let given = || grid.and_then(|grid| Stored::on_grid(floats, grid, most_bits)).filter(usable);
        let exact = self.rounded.get(&weights).cloned().or_else(given);
        let saved = self
            .chosen_weights
            .get(&layer)
            .filter(|saved| bits.is_none_or(|bits| bits == saved.bits) && saved.bits <= most_bits)
            .filter(|saved| is_scalable(&saved.scales, saved.bits));
        let (stored, numbers, was_regridded) = match (exact, saved) {
            (Some(stored), _) => (stored, None, false),
            (None, Some(saved)) if grid.is_none() => {
                (Stored::symmetric(floats, saved.bits, saved.scales.clone()), Some(saved.clone()), false)
            }
            (None, _) => {
                let floats = rounded(g, weights).expect("it is a constant").packed();
                let bits = if grid.is_some() { 8 } else { bits.unwrap_or(self.default_bits.map_or(8, |it| it.0)) };
                let bits = bits.clamp(if is_plain { 8 } else { 4 }, most_bits);
                let mut scales = scales_for(&floats, &bias, bits, (input, output));
                if is_plain {
                    scales = vec![scales.into_iter().fold(0.0, f32::max)];
                }
                if chip.rescales_coarsely && input.bits > 8 {
                    scales.iter_mut().for_each(|scale| *scale = exactly_rescalable(*scale, input, output));
                }
                let stored = Stored::symmetric(&floats, bits, scales);
                let is_corrected = self.settings.correct_bias && !matches!(op, Some(Op::ConvTranspose(_)));
                let means = self.observations.input_means(layer).filter(|_| is_corrected && grid.is_none());
                let bias_correction = means.map(|means| mean_error(&floats, &stored, &means)).unwrap_or_default();
                let numbers = grid.is_none().then(|| Numbers { bias_correction, ..stored.numbers() });
                (stored, numbers, grid.is_some())
            }
        };
        bias.iter_mut().zip(numbers.iter().flat_map(|it| &it.bias_correction)).for_each(|(bias, more)| *bias += more);
        let Some(bias) = Stored::bias(&bias, stored.scales.iter().map(|scale| scale * input.scale()).collect()) else {
            let message = "its bias does not fit 32 bits with the scales that were given for its input and its weights";
            let finding =
                Finding::error(Code::EncodingsMismatch, message, "Give the weights a larger scale, or no encoding.");
            return Err(Error::new(ErrorKind::Refused, [g.origin(layer).blame(finding)]));
        };
        Ok(Some(Layer { weights: Arc::new(stored), bias: Arc::new(bias), numbers, was_regridded }))
    }
}

/// A scale for each channel, with which the NPU can hold the bias and rescale the sums.
pub(super) fn scales_for(weights: &Tensor, bias: &[f32], bits: u8, (input, output): (Fixed, Fixed)) -> Vec<f32> {
    let least = |bias: f32| least_scale(bias, input).max(least_rescalable(bits, input, output));
    channel_scales(weights, bits).into_iter().zip(bias).map(|(scale, &bias)| scale.max(least(bias))).collect()
}

/// The scale of the weights at which a bias takes up a quarter of its 32 bits, which leaves room for the sum.
fn least_scale(bias: f32, input: Fixed) -> f32 {
    bias.abs() / input.scale() / (1 << 29) as f32
}

/// In 16 bits a channel comes out as noise if its sums have to be scaled by less than 2⁻²⁴, as a dead one's are. This
/// scale of the weights is twice what that takes, and far too fine to matter to the result.
fn least_rescalable(weight_bits: u8, input: Fixed, output: Fixed) -> f32 {
    let exponent = if weight_bits > 8 { -31.0_f32 } else { -23.0 };
    if input.bits > 8 { exponent.exp2() * output.scale() / input.scale() } else { 0.0 }
}

/// The next scale of the weights at which sums become steps by a factor of 11 significant bits. The NPU rounds that
/// factor so, and applies it to the result's zero point too, which would shift a channel by up to 16 steps.
fn exactly_rescalable(scale: f32, input: Fixed, output: Fixed) -> f32 {
    const SPARE_BITS: u32 = f32::MANTISSA_DIGITS - 11;
    let ratio = input.scale() / output.scale();
    f32::from_bits((scale * ratio).to_bits().next_multiple_of(1 << SPARE_BITS)) / ratio
}
