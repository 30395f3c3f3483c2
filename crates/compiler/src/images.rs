//! Converts an image in the graph, from the form in which the app passes it.

use hexlift_diag::{Code, Error};
use hexlift_ir::{Graph, Imported, Result, Value, ops::inverse};
use hexlift_tensor::{DType, ImageForm, ImageForms, PixelNormalization, TensorType};

use crate::htp::limits::CHANNEL_BLOCK;

fn feed(form: &ImageForm, g: &mut Graph, name: &str, ty: &TensorType) -> Result<Value> {
    let shape: Vec<_> = inverse(&form.order_in_model())
        .into_iter()
        .map(|axis| ty.shape[axis])
        .collect();
    let dtype = if form.levels.is_some() { DType::Uint8 } else { ty.dtype };
    let mut x = g.add_input(name, TensorType::new(dtype, shape))?;
    if let Some(normalization) = &form.levels {
        let order = if form.channels_last { [0, 1, 2, 3] } else { [0, 2, 3, 1] };
        let image = g.transpose(x, &order)?;
        let normalized = normalize(g, image, normalization, ty.dtype)?;
        x = g.transpose(normalized, &inverse(&order))?;
    }
    g.transpose(x, &form.order_in_model())
}

/// Makes floats of the uint8 pixel values of a channels-last image.
fn normalize(g: &mut Graph, image: Value, normalization: &PixelNormalization, dtype: DType) -> Result<Value> {
    let [batch, height, width, channels] = g.dims(image)?;
    let pixels = pixels_taken_together(width);
    let packed = g.reshape(image, &[batch, height, width / pixels, pixels * channels])?;
    let [scale, offset] = [&normalization.scale, &normalization.offset].map(|list| {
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
    [CHANNEL_BLOCK, 16, 8, 4]
        .into_iter()
        .find(|&pixels| width.is_multiple_of(pixels))
        .unwrap_or(width)
}

fn misfit(form: &ImageForm, ty: &TensorType) -> Option<&'static str> {
    if !ty.dtype.is_float() || ty.rank() != 4 {
        return Some("is not an image of floats with the axes batch, channels, height and width");
    }
    let channels = ty.shape[if form.model_channels_last { 3 } else { 1 }];
    let PixelNormalization { scale, offset, .. } = form.levels.as_ref()?;
    let fits = [scale, offset].iter().all(|list| [1, channels].contains(&list.len()));
    if fits {
        None
    } else {
        Some("has another number of channels than the mean and the deviation")
    }
}

/// Changes a model's inputs to these forms, and converts them in the graph.
pub fn with_image_inputs(model: Imported, forms: &ImageForms) -> hexlift_diag::Result<Imported> {
    if forms.is_empty() {
        return Ok(model);
    }
    let inputs = model.inputs();
    for (name, form) in forms {
        let why = match inputs.iter().find(|port| port.name == *name) {
            Some(port) => misfit(form, &port.ty),
            None => Some("is not an input of the model"),
        };
        if let Some(why) = why {
            let all: Vec<_> = inputs
                .iter()
                .map(|port| format!("`{}` ({})", port.name, port.ty))
                .collect();
            let fix = format!("The inputs are {}.", all.join(", "));
            return Err(Error::bad_input(Code::Usage, format!("`{name}` {why}"), fix));
        }
    }
    let add_input = |g: &mut Graph, name: &str, ty: &TensorType| {
        let value = match forms.get(name) {
            Some(form) => feed(form, g, name, ty),
            None => g.add_input(name, ty.clone()),
        };
        value.expect("it has the size that it had")
    };
    Ok(Imported {
        graph: model.graph.rebuild_from(add_input, |_, value| value),
        ..model
    })
}
