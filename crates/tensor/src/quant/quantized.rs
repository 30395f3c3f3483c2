//! A constant as the integers that the NPU holds.

use std::sync::OnceLock;

use super::{BlockScales, Encoding, QuantParams, Range};
use crate::{DType, Tensor, TensorType};

/// Quantized values, with per-tensor parameters or with a scale for each position of the last axis, and perhaps with
/// scales for blocks too.
#[derive(Clone)]
pub struct QuantizedTensor {
    values: Tensor,
    params: QuantParams,
    /// Never [`BlockScales::Float`], which only a plan's tensors have.
    blocks: Option<BlockScales>,
    /// A simulation reads it for every sample.
    dequantized: OnceLock<Tensor>,
}

impl QuantizedTensor {
    /// Takes values that are quantized already.
    pub fn new(values: Tensor, params: QuantParams) -> Self {
        Self {
            values,
            params,
            blocks: None,
            dequantized: OnceLock::new(),
        }
    }

    /// The same integers, which are a matrix of signed bytes, with the scale of each block multiplied.
    #[must_use]
    pub fn in_blocks(self, multiples: Tensor) -> Self {
        Self {
            blocks: Some(BlockScales::Multiples(multiples)),
            ..Self::new(self.values, self.params)
        }
    }

    /// Other integers with the same scales.
    #[must_use]
    pub fn with_values(&self, values: Tensor) -> Self {
        Self {
            blocks: self.blocks.clone(),
            ..Self::new(values, self.params.clone())
        }
    }

    /// Rounds to nearest, with one encoding.
    pub fn per_tensor(constant: &Tensor, encoding: Encoding) -> Self {
        let values = round(&constant.without_repeats(), &[encoding.scale], encoding);
        Self::new(values.broadcast(constant.shape()), encoding.into())
    }

    /// Rounds to the nearest signed values, with one scale or with one for each position of the last axis.
    pub fn symmetric(constant: &Tensor, bits: u8, mut scales: Vec<f32>) -> Self {
        if bits < 8 {
            // Four bits exist only with a scale for each channel, which the bias must then have too.
            let channels = constant.shape().last().copied().unwrap_or(1);
            scales = scales.repeat(channels / scales.len());
        }
        let unit = Encoding {
            signed: true,
            ..Encoding::new(bits, 1.0, 0)
        };
        Self::new(round(constant, &scales, unit), QuantParams::symmetric(bits, scales))
    }

    /// Rounds a bias to 32 bits, unless it does not fit.
    pub fn bias(bias: &Tensor, scales: Vec<f32>) -> Option<Self> {
        let mut values = Vec::new();
        for (&real, &scale) in bias.floats().iter().zip(scales.iter().cycle()) {
            let value = (f64::from(real) / f64::from(scale)).round() as i64;
            values.push(i64::from(i32::try_from(value).ok()?));
        }
        Some(Self::new(
            Tensor::from_integers(DType::Int32, bias.shape(), values),
            QuantParams::symmetric(32, scales),
        ))
    }

    /// The integers.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// What the integers mean.
    pub fn params(&self) -> &QuantParams {
        &self.params
    }

    /// The width of a value.
    pub fn bits(&self) -> u8 {
        self.params.bits
    }

    /// One scale, or one for each position of the last axis.
    pub fn scales(&self) -> Vec<f32> {
        self.params.scales.to_f32()
    }

    /// What scales its blocks, if it has any.
    pub fn blocks(&self) -> Option<&BlockScales> {
        self.blocks.as_ref()
    }

    /// The whole scale of each block, as `[blocks, outputs]`. Without blocks it has one row, of [`Self::scales`].
    pub fn block_scales(&self) -> Tensor {
        let scales = self.scales();
        let Some(BlockScales::Multiples(factors)) = &self.blocks else {
            return Tensor::from_vec(&[1, scales.len()], scales);
        };
        let factors = factors.permute(&[1, 0]);
        let products = factors.to_f32().into_iter().zip(scales.iter().cycle());
        Tensor::from_f32(factors.shape(), products.map(|(factor, scale)| factor * scale))
    }

    /// The float32 numbers that the integers stand for.
    pub fn dequantized(&self) -> &Tensor {
        self.dequantized.get_or_init(|| {
            let zero_point = self.params.zero_point().expect("it has one zero point") as f32;
            let mut reals = self.values.to_f32();
            combine_by_block(&mut reals, &self.block_scales(), |value, scale| {
                (value - zero_point) * scale
            });
            Tensor::from_vec(self.values.shape(), reals)
        })
    }

    /// LPBQ as the same numbers in 8 bits, with no blocks. `None` for anything else.
    pub fn multiplied_out(&self) -> Option<Self> {
        let Some(BlockScales::Multiples(multiples)) = &self.blocks else {
            return None;
        };
        let &[outputs, blocks] = multiples.shape() else {
            return None;
        };
        let multiples = multiples.permute(&[1, 0]).to_bytes();
        let mut values = self.values.to_bytes().to_vec();
        let block_length = values.len() / blocks;
        for (block, multiples) in values.chunks_mut(block_length).zip(multiples.chunks(outputs)) {
            for row in block.chunks_mut(outputs) {
                row.iter_mut()
                    .zip(multiples)
                    .for_each(|(value, multiple)| *value = value.wrapping_mul(*multiple));
            }
        }
        let values = Tensor::from_bytes(self.values.ty().clone(), values)?;
        Some(Self::new(values, QuantParams::symmetric(8, self.scales())))
    }
}

/// Combines each element of a matrix with its block's number, out of `[blocks, columns]`.
fn combine_by_block(matrix: &mut [f32], numbers: &Tensor, combine: impl Fn(f32, f32) -> f32) {
    let &[blocks, columns] = numbers.shape() else {
        unreachable!("the numbers are a matrix");
    };
    let block_length = (matrix.len() / blocks).max(1);
    for (block, numbers) in matrix.chunks_mut(block_length).zip(numbers.floats().chunks(columns)) {
        for row in block.chunks_mut(columns) {
            row.iter_mut()
                .zip(numbers)
                .for_each(|(value, number)| *value = combine(*value, *number));
        }
    }
}

/// `format` gives the width, the sign and the zero point. Every weight passes through here, so each loop is over one
/// row, and vectorizes.
fn round(constant: &Tensor, scales: &[f32], format: Encoding) -> Tensor {
    fn map<const SIZE: usize>(reals: &[f32], scales: &[f32], quantize: impl Fn(f32, f32) -> [u8; SIZE]) -> Vec<u8> {
        const ROW: usize = 1024;
        let scales = if let [scale] = scales {
            &[*scale; ROW][..]
        } else {
            scales
        };
        let mut values = Vec::with_capacity(reals.len());
        for row in reals.chunks(scales.len()) {
            values.extend(row.iter().zip(scales).map(|(&x, &scale)| quantize(x, scale)));
        }
        values.into_flattened()
    }
    // The integer is in the low bits of a float that has no room for a fraction.
    const NO_FRACTION: f32 = 12_582_912.0;
    let limits: Range = format.centred_limits();
    let quantize = |x: f32, scale: f32| {
        (limits.clamp(x / scale) + NO_FRACTION)
            .to_bits()
            .wrapping_add_signed(format.zero_point)
    };
    let bytes = match format.bits {
        ..=8 => map(&constant.floats(), scales, |x, scale| [quantize(x, scale) as u8]),
        _ => map(&constant.floats(), scales, |x, scale| {
            (quantize(x, scale) as u16).to_le_bytes()
        }),
    };
    Tensor::from_bytes(TensorType::new(format.dtype(), constant.shape()), bytes).expect("each element has a value")
}
