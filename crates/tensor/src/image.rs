//! The forms in which an app can pass an image, in place of the floats that a model takes.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{DType, Tensor, TensorType};

/// How an app passes an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageForm {
    /// Whether the axes are batch, height, width and channels.
    pub channels_last: bool,
    /// If it is passed as `uint8`, how the graph normalizes the pixel values.
    pub levels: Option<PixelNormalization>,
    /// Whether the model itself takes the channels last. A compile finds that out.
    #[serde(default)]
    pub model_channels_last: bool,
}

/// The normalization of uint8 pixel values: the model gets `pixel * scale + offset`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PixelNormalization {
    /// One factor for all channels, or one for each.
    pub scale: Vec<f32>,
    /// One offset for all channels, or one for each.
    pub offset: Vec<f32>,
}

/// The form of each input that has one, by name.
pub type ImageForms = BTreeMap<String, ImageForm>;

impl ImageForm {
    /// Whether a model's input looks like an image.
    pub fn suits(ty: &TensorType) -> bool {
        ty.dtype.is_float() && matches!(ty.shape[..], [_, 1..=4, _, _] | [_, _, _, 1..=4])
    }

    /// This form for one input of a model, which has its channels first unless only its last axis is that short.
    #[must_use]
    pub fn fitted_to(&self, ty: &TensorType) -> Self {
        Self {
            model_channels_last: matches!(ty.shape[..], [_, height, _, 1..=4] if height > 4),
            ..self.clone()
        }
    }

    /// The permutation that turns the app's axes into the model's.
    pub fn order_in_model(&self) -> [usize; 4] {
        match (self.channels_last, self.model_channels_last) {
            (true, false) => [0, 3, 1, 2],
            (false, true) => [0, 2, 3, 1],
            _ => [0, 1, 2, 3],
        }
    }

    /// The axis of the channels, as the app passes them.
    fn channel_axis(&self) -> usize {
        if self.channels_last { 3 } else { 1 }
    }

    /// The shape in the model, for one that an app passes.
    pub fn shape_in_model(&self, passed: &[usize]) -> Vec<usize> {
        if passed.len() == 4 {
            self.order_in_model().map(|axis| passed[axis]).into()
        } else {
            passed.to_vec()
        }
    }

    /// What the model gets, in its element type, for an image in this form.
    pub fn for_model(&self, passed: &Tensor, dtype: DType) -> Tensor {
        let Some(PixelNormalization { scale, offset }) = &self.levels else {
            return passed.permute(&self.order_in_model());
        };
        let shape = passed.shape();
        let axis = self.channel_axis();
        let stride = shape[axis + 1..].iter().product::<usize>();
        let for_channel = |list: &[f32], at: usize| list[at / stride % shape[axis] % list.len()];
        let values = passed
            .to_f32()
            .into_iter()
            .enumerate()
            .map(|(at, pixel)| pixel * for_channel(scale, at) + for_channel(offset, at));
        Tensor::from_f32(shape, values)
            .cast(dtype)
            .permute(&self.order_in_model())
    }
}

/// As in `channels last, as uint8 pixel values that the graph multiplies by [0.5] and shifts by [-1.0]`.
impl fmt::Display for ImageForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "channels {}", if self.channels_last { "last" } else { "first" })?;
        match &self.levels {
            Some(PixelNormalization { scale, offset }) => {
                write!(
                    f,
                    ", as uint8 pixel values that the graph multiplies by {scale:.4?} and shifts by {offset:.3?}"
                )
            }
            None => write!(f, ", as floats"),
        }
    }
}
