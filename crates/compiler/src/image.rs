//! Converts an image in the graph, from the form in which the app passes it.

use std::sync::Arc;

use hexlift_diag::{Code, Error};
use hexlift_tensor::{DType, ImageForm, ImageForms, Levels, TensorType};

use crate::{
    Program,
    graph::{Graph, Value},
    lower::CHANNEL_BLOCK,
    ops::inverse,
    refusal::Result,
};

fn feed(form: &ImageForm, g: &mut Graph, name: &str, ty: &TensorType) -> Result<Value> {
    let shape: Vec<_> = inverse(&form.order_in_model()).into_iter().map(|axis| ty.shape[axis]).collect();
    let dtype = if form.levels.is_some() { DType::Uint8 } else { ty.dtype };
    let mut x = g.add_input(name, TensorType::new(dtype, shape))?;
    if let Some(levels) = &form.levels {
        let order = if form.channels_last { [0, 1, 2, 3] } else { [0, 2, 3, 1] };
        let image = g.transpose(x, &order)?;
        let normalized = normalize(g, image, levels, ty.dtype)?;
        x = g.transpose(normalized, &inverse(&order))?;
    }
    g.transpose(x, &form.order_in_model())
}

/// Makes floats of the levels of a channels-last image.
fn normalize(g: &mut Graph, image: Value, levels: &Levels, dtype: DType) -> Result<Value> {
    let [batch, height, width, channels] = g.dims(image)?;
    let pixels = pixels_taken_together(width);
    let packed = g.reshape(image, &[batch, height, width / pixels, pixels * channels])?;
    let [scale, offset] = [&levels.scale, &levels.offset].map(|list| {
        let length = if list.len() == 1 { 1 } else { pixels * channels };
        g.table(dtype, &[1, 1, 1, length], |at| list[at % list.len()].into())
    });
    let floats = g.cast(packed, dtype)?;
    let scaled = g.mul(floats, scale?)?;
    let shifted = g.add(scaled, offset?)?;
    g.reshape(shifted, &[batch, height, width, channels])
}

/// One pixel's channels leave the NPU's blocks nearly empty, which in 16-bit fixed point costs ten times as much.
fn pixels_taken_together(width: usize) -> usize {
    [CHANNEL_BLOCK, 16, 8, 4].into_iter().find(|&pixels| width.is_multiple_of(pixels)).unwrap_or(width)
}

fn misfit(form: &ImageForm, ty: &TensorType) -> Option<&'static str> {
    let lists = form.levels.iter().flat_map(|it| [&it.scale, &it.offset]);
    if !ty.dtype.is_float() || ty.rank() != 4 {
        Some("is not an image of floats with the axes batch, channels, height and width")
    } else if lists
        .into_iter()
        .any(|list| ![1, ty.shape[if form.model_channels_last { 3 } else { 1 }]].contains(&list.len()))
    {
        Some("has another number of channels than the mean and the deviation")
    } else {
        None
    }
}

impl Program {
    /// The forms that its file of encodings was made for, if that repeats a build.
    pub fn saved_images(&self) -> Option<&ImageForms> {
        self.repeats_a_build().then_some(&self.encodings.images)
    }

    /// Changes inputs to these forms, and converts them in the graph. Call it before optimizing.
    pub fn with_images(mut self, forms: &ImageForms) -> hexlift_diag::Result<Self> {
        if forms.is_empty() {
            return Ok(self);
        }
        let inputs = self.inputs();
        for (name, form) in forms {
            let ty = inputs.iter().find(|port| port.name == *name).map(|port| &port.ty);
            if let Some(why) = ty.map_or(Some("is not an input of the model"), |ty| misfit(form, ty)) {
                let all: Vec<_> = inputs.iter().map(|port| format!("`{}` ({})", port.name, port.ty)).collect();
                return Err(Error::bad_input(
                    Code::Usage,
                    format!("`{name}` {why}"),
                    format!("The inputs are {}.", all.join(", ")),
                ));
            }
        }
        let fed = |g: &mut Graph, name: &str, ty: &TensorType| {
            let value = match forms.get(name) {
                Some(form) => feed(form, g, name, ty),
                None => g.add_input(name, ty.clone()),
            };
            value.expect("it has the size that it had")
        };
        self.graph = self.graph.rebuild_from(fed, |_, value| value);
        Arc::make_mut(&mut self.encodings).images.clone_from(forms);
        Ok(self)
    }
}
