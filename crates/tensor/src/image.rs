//! The forms in which an app can pass an image, in place of the channels-first floats that a model takes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{DType, Tensor, TensorType};

/// How an app passes an image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageForm {
    /// Whether the axes are batch, height, width and channels.
    pub channels_last: bool,
    /// If it is passed as `uint8`, what the levels stand for.
    pub levels: Option<Levels>,
}

/// The model gets `level * scale + offset`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Levels {
    /// One for all channels, or one for each.
    pub scale: Vec<f32>,
    /// One for all channels, or one for each.
    pub offset: Vec<f32>,
}

/// The form of each input that has one, by name.
pub type ImageForms = BTreeMap<String, ImageForm>;

const TO_CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

impl ImageForm {
    /// Whether a model's input looks like a channels-first image.
    pub fn suits(ty: &TensorType) -> bool {
        ty.dtype.is_float() && matches!(ty.shape[..], [_, 1..=4, _, _])
    }

    /// The shape in the model, for one that an app passes.
    pub fn shape_in_model(&self, passed: &[usize]) -> Vec<usize> {
        let is_moved = self.channels_last && passed.len() == TO_CHANNELS_FIRST.len();
        if is_moved { TO_CHANNELS_FIRST.map(|axis| passed[axis]).into() } else { passed.to_vec() }
    }

    /// What the model gets, in its element type, for an image in this form.
    pub fn for_model(&self, passed: &Tensor, dtype: DType) -> Tensor {
        let image = if self.channels_last { passed.permute(&TO_CHANNELS_FIRST) } else { passed.clone() };
        let Some(Levels { scale, offset }) = &self.levels else { return image };
        let (channels, pixels) = (image.shape()[1], image.shape()[2..].iter().product::<usize>());
        let of = |list: &[f32], at: usize| list[at / pixels % channels % list.len()];
        let values = image.to_f32().into_iter().enumerate().map(|(at, level)| level * of(scale, at) + of(offset, at));
        Tensor::from_f32(image.shape(), values).cast(dtype)
    }
}
