//! What an encodings file says of one tensor, before that tensor's shape is known.

use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::{Fixed, Grid, spread};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub name: String,
    /// `None` keeps the tensor a float.
    pub encoding: Option<Numbers>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Numbers {
    pub bits: u8,
    pub scales: Vec<f32>,
    /// One for all scales, or one for each.
    pub zero_points: Vec<i64>,
    #[serde(flatten)]
    pub layout: Layout,
    /// For LPBQ: the scale of each output channel, of which its blocks' are multiples.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub base_scales: Vec<f32>,
    /// What is added to the bias of each channel, to make up for the rounding of these weights.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bias_correction: Vec<f32>,
}

/// How several scales are laid over a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// The axis of the channels or of the blocks. Without it they follow the layer, output channels outermost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub axis: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<usize>,
}

impl From<Fixed> for Numbers {
    fn from(fixed: Fixed) -> Self {
        Self {
            bits: fixed.bits,
            scales: vec![fixed.scale()],
            zero_points: vec![fixed.zero_point.into()],
            ..Self::default()
        }
    }
}

impl Numbers {
    /// Biases have more. Their scales are always derived.
    pub const MOST_BITS: u8 = 16;

    /// The error completes a sentence that begins with the tensor's name.
    pub fn check(&self) -> Result<(), String> {
        if !(2..=Self::MOST_BITS).contains(&self.bits) && self.bits != 32 {
            return Err(format!("has {} bits, and the NPU takes 2 to 16", self.bits));
        }
        if let Some(scale) = self.scales.iter().chain(&self.base_scales).find(|it| !(it.is_finite() && **it > 0.0)) {
            return Err(format!("has the scale {scale}, which is not a positive number"));
        }
        if self.scales.is_empty() || ![1, self.scales.len()].contains(&self.zero_points.len()) {
            return Err(format!("has {} scales and {} zero points", self.scales.len(), self.zero_points.len()));
        }
        match self.zero_points.iter().find(|&it| !(0..1 << self.bits).contains(it)) {
            Some(_) => Err(format!("has an offset or zero point that {} bits cannot hold", self.bits)),
            None if self.layout.block_size == Some(0) => Err("has blocks of size 0".to_owned()),
            None => Ok(()),
        }
    }

    /// The encoding of a live tensor. Fewer bits than 8 or 16 use the first steps of those.
    pub fn as_fixed(&self) -> Result<Fixed, String> {
        let is_uniform = self.scales.iter().all(|it| *it == self.scales[0])
            && self.zero_points.iter().all(|it| *it == self.zero_points[0]);
        if !is_uniform || self.bits > Self::MOST_BITS {
            let found = format!("{} scale(s) and {} bits", self.scales.len(), self.bits);
            return Err(format!("has {found}, and what is not a constant can have one scale and at most 16 bits"));
        }
        Ok(Fixed::new(self.bits, self.scales[0], self.zero_points[0] as i32))
    }

    /// The grid of a constant. `layer_axes` are those of its output and input channels, if it is a layer's weights.
    pub fn as_grid(&self, shape: &[usize], layer_axes: Option<[usize; 2]>) -> Option<Grid> {
        let Layout { axis, block_size } = self.layout;
        let named = axis
            .map(|axis| usize::try_from(if axis < 0 { axis + shape.len() as i64 } else { axis }).unwrap_or(usize::MAX));
        let lay = |numbers: Vec<f32>, block_size: Option<usize>, named: Option<usize>| {
            let flat = Tensor::from_vec(&[numbers.len()], numbers);
            let Some(block_size) = block_size.filter(|_| flat.shape() != [1]) else {
                let mut fitting = (0..shape.len()).filter(|&axis| [shape[axis]] == flat.shape());
                let only_fit = fitting.next().filter(|_| fitting.next().is_none());
                return spread(
                    &flat,
                    shape,
                    named.or(layer_axes.map(|it| it[0])).or(only_fit).unwrap_or(usize::MAX),
                    None,
                );
            };
            let axis = named.or(layer_axes.map(|it| it[1]))?;
            let mut blocks = shape.to_vec();
            blocks[axis.min(shape.len().checked_sub(1)?)] = shape.get(axis)?.div_ceil(block_size);
            if named.is_some() && [blocks.iter().product::<usize>()] == flat.shape() {
                return spread(&flat.reshape(&blocks), shape, axis, Some(block_size));
            }
            // One scale for each channel and block, whatever the size of the kernel.
            let channels = layer_axes?[0];
            let sizes = [*blocks.get(channels)?, blocks[axis]];
            let table = (channels != axis && [sizes[0] * sizes[1]] == flat.shape()).then(|| flat.reshape(&sizes))?;
            let table = if named.is_some() && axis < channels {
                flat
            } else if axis < channels {
                table.permute(&[1, 0])
            } else {
                table
            };
            let kept: Vec<_> =
                (0..shape.len()).map(|it| if it == channels || it == axis { blocks[it] } else { 1 }).collect();
            spread(&table.reshape(&kept), shape, axis, Some(block_size))
        };
        Some(Grid {
            bits: self.bits,
            scales: lay(self.scales.clone(), block_size, named)?,
            zero_points: lay(self.zero_points.iter().map(|&it| it as f32).collect(), block_size, named)?,
            base_scales: if self.base_scales.is_empty() {
                None
            } else {
                Some(lay(self.base_scales.clone(), None, None)?)
            },
        })
    }
}
