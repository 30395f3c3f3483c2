//! The weights and the bias of one layer.

use std::sync::Arc;

use hexlift_diag::{Code, Error, ErrorKind, Finding, Hint, Result};
use hexlift_ir::{Value, ops::Op};
use hexlift_tensor::{Encoding, QuantParams, QuantizedTensor, Tensor};

use super::{
    gptq::Grid,
    kernels::imported_constant,
    lpbq,
    quantizer::{Chip, Quantizer},
    weights::{block_size, channel_scales, exactly_as_imported, mean_error},
};

pub(super) struct Layer {
    pub weights: Arc<QuantizedTensor>,
    pub bias: Arc<QuantizedTensor>,
    pub source: WeightSource,
    /// What was added to each channel's bias, if anything.
    pub bias_correction: Vec<f32>,
}

/// Where a layer's quantized weights come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WeightSource {
    /// The weights came with the model.
    Imported,
    /// The weights came with the model, with parameters that the NPU cannot use, and were rounded again.
    Requantized,
    /// The weights were rounded to nearest.
    Nearest,
    /// GPTQ rounded the weights, now or in the build that a file repeats.
    Adjusted,
}

/// The encodings in which a layer reads and writes.
#[derive(Clone, Copy)]
pub(super) struct LayerIo {
    pub input: Encoding,
    pub output: Encoding,
}

struct Weights {
    values: Arc<QuantizedTensor>,
    source: WeightSource,
    bias_correction: Vec<f32>,
}

impl Weights {
    fn new(values: impl Into<Arc<QuantizedTensor>>, source: WeightSource) -> Self {
        Self {
            values: values.into(),
            source,
            bias_correction: Vec::new(),
        }
    }
}

/// What the NPU accepts of one layer's weights.
#[derive(Clone, Copy)]
struct Constraints {
    io: LayerIo,
    chip: Chip,
    most_bits: u8,
    /// A grouped transposed convolution has no scale for each channel, and no kernel for 4 bits.
    is_per_tensor: bool,
}

impl Quantizer {
    /// `None` if its weights are not constant, which lowering refuses. `bits` overrides the width of the weights.
    pub(super) fn layer(&self, layer: Value, io: LayerIo, bits: Option<u8>, chip: Chip) -> Result<Option<Layer>> {
        let g = self.graph();
        let &[_, weights, bias] = g.operands(layer) else {
            return Ok(None);
        };
        let (Some(floats), Some(bias)) = (g.tensor(weights), imported_constant(g, bias)) else {
            return Ok(None);
        };
        let mut bias = bias.to_f32();
        let constraints = Constraints {
            io,
            chip,
            most_bits: chip.most_weight_bits.min(io.input.bits),
            is_per_tensor: matches!(g.op(layer), Some(Op::ConvTranspose(conv)) if conv.groups > 1),
        };

        let weights = if let Some(preset) = self.presets.constants.get(&weights) {
            Weights::new(preset.clone(), WeightSource::Imported)
        } else if let Some(params) = g.quant_params(weights) {
            // Where the model brings the encodings of the activations too, the result is its author's.
            let is_given = matches!(g.op(g.selected_from(g.operands(layer)[0])), Some(Op::FakeQuant(_)));
            // Beside 16-bit activations, weights with an offset come out 48 dB from what they say.
            let is_true = |exact: &QuantizedTensor| exact.params().zero_point() == Some(0) || io.input.bits <= 8;
            let exact = exactly_as_imported(floats, params, constraints.most_bits);
            match exact.filter(|exact| is_given || is_true(exact)) {
                Some(exact) if constraints.accept(&exact.scales(), exact.bits()) => {
                    let weights = if is_given {
                        exact
                    } else {
                        constraints.with_exact_factors(exact)
                    };
                    Weights::new(weights, WeightSource::Imported)
                }
                _ => match self.saved_weights(layer, floats, bits, constraints)? {
                    Some(saved) => saved,
                    None => self.round_again(layer, floats, params, &bias, bits, constraints),
                },
            }
        } else if let Some(saved) = self.saved_weights(layer, floats, bits, constraints)? {
            saved
        } else {
            self.round_weights(layer, &floats.packed(), &bias, bits, constraints)
        };

        bias.iter_mut()
            .zip(&weights.bias_correction)
            .for_each(|(bias, correction)| *bias += correction);
        let bias_scales = weights
            .values
            .scales()
            .iter()
            .map(|scale| scale * io.input.scale)
            .collect();
        let Some(bias) = QuantizedTensor::bias(&Tensor::from_vec(&[bias.len()], bias), bias_scales) else {
            let message = "its bias does not fit 32 bits with the scales that were given for its input and its weights";
            let finding = Finding::error(
                Code::EncodingsMismatch,
                message,
                "Give the weights a larger scale, or no encoding.",
            );
            return Err(Error::new(ErrorKind::Refused, [g.origin(layer).blame(finding)]));
        };
        let Weights {
            values,
            source,
            bias_correction,
        } = weights;
        Ok(Some(Layer {
            weights: values,
            bias: Arc::new(bias),
            source,
            bias_correction,
        }))
    }

    /// Imported weights get 8 bits, which loses next to nothing. Blocks get 4 if that is asked for: as LPBQ where the
    /// NPU has it, and else with a scale for each channel.
    fn round_again(
        &self,
        layer: Value,
        floats: &Tensor,
        params: &QuantParams,
        bias: &[f32],
        bits: Option<u8>,
        constraints: Constraints,
    ) -> Weights {
        let floats = params.fake_quant(floats).packed();
        let asked = bits.or(self.setup.default_bits.map(|bits| bits.weights));
        let scales = constraints.scales(&floats, bias, 8);
        let own_size = block_size(params).filter(|_| constraints.io.input.bits == 16 && params.bits == 4);
        let rounded = if asked != Some(4) || constraints.is_per_tensor || params.channel_scales().is_some() {
            QuantizedTensor::symmetric(&floats, 8, scales)
        } else if let Some(size) = self.asked_block_size(layer, constraints).or(own_size) {
            let least = constraints.scales(&floats.map(|x| x * 127.0 / 112.0), bias, 8);
            lpbq::nearest(&floats, size, least)
        } else {
            QuantizedTensor::symmetric(&floats, 4, constraints.scales(&floats, bias, 4))
        };
        Weights::new(rounded, WeightSource::Requantized)
    }

    /// The size of a layer's blocks if its weights get 4 bits.
    fn asked_block_size(&self, layer: Value, constraints: Constraints) -> Option<usize> {
        lpbq::block_size(self.graph(), layer, self.setup.settings.block_size)
            .filter(|_| constraints.io.input.bits == 16)
    }

    /// The weights as a file has them, if it does and they suit the chip.
    fn saved_weights(
        &self,
        layer: Value,
        floats: &Tensor,
        bits: Option<u8>,
        constraints: Constraints,
    ) -> Result<Option<Weights>> {
        let Some(entry) = self.presets.weights.get(&layer) else {
            return Ok(None);
        };
        let record = entry.encoding.as_ref().expect("it was checked");
        let has_width = bits.is_none_or(|bits| bits == record.bits) && record.bits <= constraints.most_bits;
        let channel_scales = record.block_size.map_or(&record.scales, |_| &record.base_scales);
        if !has_width || !constraints.accept(channel_scales, record.bits) {
            return Ok(None);
        }
        let nearest = lpbq::nearest_as_recorded(floats, record);
        let weights = match &entry.adjustments {
            None => Weights::new(nearest, WeightSource::Nearest),
            Some(adjustments) => {
                let Some(adjusted) = adjustments.apply(&nearest) else {
                    let message = format!("`{}` holds GPTQ's rounding of other weights", self.setup.file.file);
                    let finding = Finding::error(Code::EncodingsMismatch, message, Hint::CalibrateAgain);
                    return Err(Error::new(
                        ErrorKind::BadInput,
                        [self.graph().origin(layer).blame(finding)],
                    ));
                };
                Weights::new(adjusted, WeightSource::Adjusted)
            }
        };
        Ok(Some(Weights {
            bias_correction: record.bias_correction.clone(),
            ..weights
        }))
    }

    fn round_weights(
        &self,
        layer: Value,
        floats: &Tensor,
        bias: &[f32],
        bits: Option<u8>,
        constraints: Constraints,
    ) -> Weights {
        let default_bits = self.setup.default_bits.map_or(8, |bits| bits.weights);
        let least_bits = if constraints.is_per_tensor { 8 } else { 4 };
        let bits = bits.unwrap_or(default_bits).clamp(least_bits, constraints.most_bits);
        let block_size = self.asked_block_size(layer, constraints).filter(|_| bits == lpbq::BITS);
        let scales = match block_size {
            Some(_) => constraints.raised(lpbq::base_scales(floats), bias, bits),
            None => constraints.scales(floats, bias, bits),
        };
        let grid = Grid {
            bits,
            scales: &scales,
            block_size,
        };
        // GPTQ's Hessian is not centred, so it corrects the mean error too.
        if let Some(adjusted) = self.hessians.round(layer, floats, grid) {
            return Weights::new(adjusted, WeightSource::Adjusted);
        }

        let nearest = match block_size {
            Some(size) => lpbq::nearest(floats, size, scales),
            None => QuantizedTensor::symmetric(floats, bits, scales),
        };
        let mut weights = Weights::new(nearest, WeightSource::Nearest);
        let is_transposed = matches!(self.graph().op(layer), Some(Op::ConvTranspose(_)));
        if self.setup.settings.correct_bias
            && !is_transposed
            && let Some(means) = self.observations.input_means(layer)
        {
            weights.bias_correction = mean_error(floats, &weights.values, &means);
        }
        weights
    }
}

impl Constraints {
    fn accept(self, scales: &[f32], bits: u8) -> bool {
        let fits_kernel = !self.is_per_tensor || (scales.len() == 1 && bits >= 8);
        fits_kernel && scales.iter().all(|&scale| scale >= self.least_rescalable(bits) / 2.0)
    }

    /// The scales of the weights, with which the NPU can hold the bias and requantize the sums.
    fn scales(self, weights: &Tensor, bias: &[f32], bits: u8) -> Vec<f32> {
        self.raised(channel_scales(weights, bits), bias, bits)
    }

    /// The least scales from these on with which the NPU can do so.
    fn raised(self, mut scales: Vec<f32>, bias: &[f32], bits: u8) -> Vec<f32> {
        for (scale, &bias) in scales.iter_mut().zip(bias) {
            *scale = scale.max(self.least_for_bias(bias).max(self.least_rescalable(bits)));
        }
        if self.is_per_tensor {
            scales = vec![scales.into_iter().fold(0.0, f32::max)];
        }
        if self.chip.has_coarse_requantization && self.io.input.bits > 8 {
            scales
                .iter_mut()
                .for_each(|scale| *scale = self.exactly_rescalable(*scale));
        }
        scales
    }

    /// The same integers, with scales that are up to 0.1% larger if the chip needs that.
    fn with_exact_factors(self, weights: QuantizedTensor) -> QuantizedTensor {
        if !self.chip.has_coarse_requantization || self.io.input.bits <= 8 {
            return weights;
        }
        let mut params = weights.params().clone();
        params.scales = params.scales.map(|scale| self.exactly_rescalable(scale as f32).into());
        QuantizedTensor::new(weights.values().clone(), params)
    }

    /// The scale of the weights at which a bias takes up a quarter of its 32 bits, which leaves room for the sum.
    fn least_for_bias(self, bias: f32) -> f32 {
        bias.abs() / self.io.input.scale / (1 << 29) as f32
    }

    /// In 16 bits a channel comes out as noise if its sums have to be scaled by less than 2⁻²⁴, as a dead one's are.
    /// This scale of the weights is twice what that takes, and far too fine to matter to the result.
    fn least_rescalable(self, weight_bits: u8) -> f32 {
        let LayerIo { input, output } = self.io;
        let exponent = if weight_bits > 8 { -31.0_f32 } else { -23.0 };
        if input.bits > 8 && self.chip.has_dead_channel {
            exponent.exp2() * output.scale / input.scale
        } else {
            0.0
        }
    }

    /// The next scale of the weights at which the requantization factor has 11 significant bits. The NPU rounds that
    /// factor so, and applies it to the result's zero point too, which would shift a channel by up to 16 LSB.
    fn exactly_rescalable(self, scale: f32) -> f32 {
        const SPARE_BITS: u32 = f32::MANTISSA_DIGITS - 11;
        let ratio = self.io.input.scale / self.io.output.scale;
        f32::from_bits((scale * ratio).to_bits().next_multiple_of(1 << SPARE_BITS)) / ratio
    }
}
