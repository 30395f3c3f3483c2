//! Converts an image in the graph, from the form in which the app passes it.

use hexlift_target::Error;
use hexlift_tensor::{DType, ImageForm, ImageForms, Levels, TensorType};

use crate::{
    Program,
    graph::{Graph, Value},
    ops::inverse,
    refusal::Result,
};

fn feed(form: &ImageForm, g: &mut Graph, name: &str, ty: &TensorType) -> Result<Value> {
    let (axis, order) = if form.channels_last { (3, [0, 2, 3, 1]) } else { (1, [0, 1, 2, 3]) };
    let dtype = if form.levels.is_some() { DType::Uint8 } else { ty.dtype };
    let mut x = g.add_input(name, TensorType::new(dtype, order.map(|axis| ty.shape[axis])))?;
    if let Some(Levels { scale, offset }) = &form.levels {
        let [scale, offset] = [scale, offset].map(|list| {
            let list = g.table(ty.dtype, &[list.len()], |at| list[at].into())?;
            g.along_axis(list, axis, 4)
        });
        let levels = g.cast(x, ty.dtype)?;
        let scaled = g.mul(levels, scale?)?;
        x = g.add(scaled, offset?)?;
    }
    g.transpose(x, &inverse(&order))
}

fn misfit(form: &ImageForm, ty: &TensorType) -> Option<&'static str> {
    let lists = form.levels.iter().flat_map(|it| [&it.scale, &it.offset]);
    if !ty.dtype.is_float() || ty.rank() != 4 {
        Some("is not an image of floats with the axes batch, channels, height and width")
    } else if lists.into_iter().any(|list| ![1, ty.shape[1]].contains(&list.len())) {
        Some("has another number of channels than the mean and the deviation")
    } else {
        None
    }
}

impl Program {
    /// Changes inputs to these forms, and converts them in the graph. Call it before optimizing.
    pub fn with_images(mut self, forms: &ImageForms) -> hexlift_target::Result<Self> {
        if forms.is_empty() {
            return Ok(self);
        }
        let inputs = self.inputs();
        for (name, form) in forms {
            let ty = inputs.iter().find(|port| port.name == *name).map(|port| &port.ty);
            if let Some(why) = ty.map_or(Some("is not an input of the model"), |ty| misfit(form, ty)) {
                let all: Vec<_> = inputs.iter().map(|port| format!("`{}` ({})", port.name, port.ty)).collect();
                return Err(Error::bad_input(
                    "usage",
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
        Ok(self)
    }
}
