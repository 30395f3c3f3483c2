//! Encodings that a file gives for a model's tensors by name, as AIMET's do. A front end applies them as it imports.
//!
//! A record is the text of a file: flat lists, with unsigned zero points. It becomes an [`Encoding`] or
//! [`QuantParams`] once the shape of its tensor is known.

use hexlift_diag::{Code, Error, ErrorKind, Finding};
use hexlift_tensor::{Encoding, QuantParams, Tensor, spread};
use serde::{Deserialize, Serialize};

use crate::{graph::Graph, value::Value};

const MISMATCH_FIX: &str =
    "Pass the model that was exported with these encodings, before any tool renamed its tensors.";

/// The entries of one file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamedEncodings {
    /// What messages call the file.
    pub file: String,
    /// The entries, in the file's order.
    pub entries: Vec<Entry>,
}

impl NamedEncodings {
    /// What the floats `value` become with the record of their tensor. `layer` is for the weights of a layer.
    pub fn apply(
        &self,
        g: &mut Graph,
        name: &str,
        record: &EncodingRecord,
        value: Value,
        layer: Option<ChannelAxes>,
    ) -> Result<Value, Error> {
        let misfit = |why: String| self.misfit(name, &why);
        let Some(tensor) = g.tensor(value).cloned() else {
            let encoded = g.fake_quant(value, record.encoding().map_err(misfit)?);
            return encoded.map_err(|refusal| Error::new(ErrorKind::Refused, [refusal.about(&g.current_origin)]));
        };
        let Some(params) = record.quant_params(tensor.shape(), layer) else {
            return Err(misfit(why_scales_misfit(record, tensor.shape())));
        };
        let params = Some(params).filter(|params| params.bits <= EncodingRecord::MAX_BITS);
        Ok(g.constant_with_params(tensor, params))
    }

    /// The error for an entry that does not fit its tensor. `why` completes a sentence that begins with the name.
    pub fn misfit(&self, name: &str, why: &str) -> Error {
        Error::bad_input(
            Code::EncodingsMismatch,
            format!("`{}` says that `{name}` {why}", self.file),
            MISMATCH_FIX,
        )
    }

    /// A warning for names that match no tensor, or an error if they are half of `total`.
    pub fn report_unmatched(&self, unmatched: &[&str], total: usize) -> Result<Option<Finding>, Error> {
        let count = unmatched.len();
        if count == 0 {
            return Ok(None);
        }
        let message = format!(
            "{count} of the {total} names in `{}` match no float tensor of the model",
            self.file
        );
        if 2 * count >= total {
            let shown: Vec<_> = unmatched.iter().take(5).map(|name| format!("`{name}`")).collect();
            let message = format!("{message}, such as {}", shown.join(", "));
            return Err(Error::bad_input(Code::EncodingsMismatch, message, MISMATCH_FIX));
        }
        let evidence: Vec<_> = unmatched.iter().map(|&name| name.to_owned()).collect();
        Ok(Some(
            Finding::warning(Code::EncodingsMismatch, message, MISMATCH_FIX).with_evidence(evidence),
        ))
    }
}

/// What a file says of one tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The tensor's name in the model.
    pub name: String,
    /// `None` keeps the tensor a float.
    pub encoding: Option<EncodingRecord>,
}

/// The numbers of one entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EncodingRecord {
    /// The width of a quantized value.
    pub bits: u8,
    /// One for the tensor, or one for each channel or block.
    pub scales: Vec<f32>,
    /// One for all scales, or one for each.
    pub zero_points: Vec<i64>,
    /// The axis of the channels or of the blocks. Without it they follow the layer, output channels outermost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub axis: Option<i64>,
    /// The length of a block, for block quantization.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<usize>,
    /// For LPBQ: the scale of each output channel, of which its blocks' scales are multiples.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub base_scales: Vec<f32>,
    /// What is added to the bias of each channel, to make up for the rounding of these weights.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bias_correction: Vec<f32>,
}

/// Which axes of a layer's weights have its channels.
#[derive(Clone, Copy, Debug)]
pub struct ChannelAxes {
    /// The axis of the output channels.
    pub outputs: usize,
    /// The axis of the input channels.
    pub inputs: usize,
}

impl From<Encoding> for EncodingRecord {
    fn from(encoding: Encoding) -> Self {
        Self {
            bits: encoding.bits,
            scales: vec![encoding.scale],
            zero_points: vec![encoding.zero_point.into()],
            ..Self::default()
        }
    }
}

impl EncodingRecord {
    /// Only biases have more, and their scales are always derived.
    pub const MAX_BITS: u8 = 16;

    /// The error completes a sentence that begins with the tensor's name.
    pub fn check(&self) -> Result<(), String> {
        if !(2..=Self::MAX_BITS).contains(&self.bits) && self.bits != 32 {
            return Err(format!("has {} bits, and the NPU takes 2 to 16", self.bits));
        }
        let is_invalid = |scale: &&f32| !(scale.is_finite() && **scale > 0.0);
        if let Some(scale) = self.scales.iter().chain(&self.base_scales).find(is_invalid) {
            return Err(format!("has the scale {scale}, which is not a positive number"));
        }
        if self.scales.is_empty() || ![1, self.scales.len()].contains(&self.zero_points.len()) {
            return Err(format!(
                "has {} scales and {} zero points",
                self.scales.len(),
                self.zero_points.len()
            ));
        }
        if self
            .zero_points
            .iter()
            .any(|zero_point| !(0..1 << self.bits).contains(zero_point))
        {
            return Err(format!(
                "has an offset or zero point that {} bits cannot hold",
                self.bits
            ));
        }
        if self.block_size == Some(0) {
            return Err("has blocks of size 0".to_owned());
        }
        Ok(())
    }

    /// The encoding of an activation. The error completes a sentence that begins with the tensor's name.
    pub fn encoding(&self) -> Result<Encoding, String> {
        let is_uniform = self.scales.iter().all(|scale| *scale == self.scales[0])
            && self
                .zero_points
                .iter()
                .all(|zero_point| *zero_point == self.zero_points[0]);
        if !is_uniform || self.bits > Self::MAX_BITS {
            let found = format!("{} scale(s) and {} bits", self.scales.len(), self.bits);
            return Err(format!(
                "has {found}, and what is not a constant can have one scale and at most 16 bits"
            ));
        }
        Ok(Encoding::new(self.bits, self.scales[0], self.zero_points[0] as i32))
    }

    /// The parameters of a constant, if the lists fit its shape. `layer` is known if it is a layer's weights.
    pub fn quant_params(&self, shape: &[usize], layer: Option<ChannelAxes>) -> Option<QuantParams> {
        let resolve = |axis: i64| if axis < 0 { axis + shape.len() as i64 } else { axis };
        let axis = self
            .axis
            .map(|axis| usize::try_from(resolve(axis)).unwrap_or(usize::MAX));
        let lay_out = |numbers: &[f32]| match self.block_size {
            Some(block_size) if numbers.len() > 1 => per_block(numbers, shape, block_size, axis, layer),
            _ => per_channel(numbers, shape, axis, layer),
        };
        let zero_points: Vec<f32> = self.zero_points.iter().map(|&zero_point| zero_point as f32).collect();
        let mut base_scales = None;
        // Blocks that run across the output channels share no scale within one.
        let is_across_channels = layer.is_some_and(|layer| axis == Some(layer.outputs));
        if !self.base_scales.is_empty() && !is_across_channels {
            base_scales = Some(per_channel(&self.base_scales, shape, None, layer)?);
        }
        Some(QuantParams {
            bits: self.bits,
            signed: false,
            scales: lay_out(&self.scales)?,
            zero_points: lay_out(&zero_points)?,
            base_scales,
        })
    }
}

fn per_channel(numbers: &[f32], shape: &[usize], axis: Option<usize>, layer: Option<ChannelAxes>) -> Option<Tensor> {
    let fitting: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] == numbers.len()).collect();
    let only_fit = if let [axis] = fitting[..] { Some(axis) } else { None };
    // One number needs no axis.
    let axis = axis
        .or(layer.map(|layer| layer.outputs))
        .or(only_fit)
        .unwrap_or(usize::MAX);
    spread(&Tensor::from_vec(&[numbers.len()], numbers.to_vec()), shape, axis, None)
}

fn per_block(
    numbers: &[f32],
    shape: &[usize],
    block_size: usize,
    named_axis: Option<usize>,
    layer: Option<ChannelAxes>,
) -> Option<Tensor> {
    let flat = Tensor::from_vec(&[numbers.len()], numbers.to_vec());
    let axis = named_axis.or(layer.map(|layer| layer.inputs))?;
    let mut blocks = shape.to_vec();
    *blocks.get_mut(axis)? = shape.get(axis)?.div_ceil(block_size);
    if named_axis.is_some() && blocks.iter().product::<usize>() == numbers.len() {
        return spread(&flat.reshape(&blocks), shape, axis, Some(block_size));
    }

    // One number for each channel and block, whatever the size of the kernel.
    let channels = layer?.outputs;
    let table_shape = [*blocks.get(channels)?, blocks[axis]];
    if channels == axis || table_shape[0] * table_shape[1] != numbers.len() {
        return None;
    }
    let mut table = flat.reshape(&table_shape);
    if named_axis.is_none() && axis < channels {
        table = table.permute(&[1, 0]);
    }
    let size = |other: usize| {
        if other == channels || other == axis {
            blocks[other]
        } else {
            1
        }
    };
    let kept: Vec<usize> = (0..shape.len()).map(size).collect();
    spread(&table.reshape(&kept), shape, axis, Some(block_size))
}

/// Completes a sentence that begins with the tensor's name.
fn why_scales_misfit(record: &EncodingRecord, shape: &[usize]) -> String {
    let count = record.scales.len();
    match record.block_size {
        None if shape.iter().filter(|&&size| size == count).count() > 1 => {
            format!("has {count} scales, which fit several axes of its shape {shape:?}; version 2.0.0 says which")
        }
        None => {
            format!("has {count} scales, which do not fit its shape {shape:?} (version 0.6.1 cannot describe blocks)")
        }
        Some(_) => format!("has {count} scales, which do not fit its shape {shape:?}"),
    }
}
