//! The inputs that an artifact takes in another form than its model does.

use std::collections::HashMap;

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::Port;
use hexlift_tensor::{DType, ImageForm, ImageForms};

use super::ImageInput;
use crate::data::NamedTensors;

#[derive(Clone)]
pub(super) struct Images {
    pub forms: ImageForms,
    /// The types of the model's own inputs.
    dtypes: HashMap<String, DType>,
}

impl Images {
    /// Takes the forms that are asked for, or else those of the build whose encodings were `saved`.
    pub fn resolve(inputs: &[Port], asked: &[ImageInput], saved: Option<ImageForms>) -> Result<Self> {
        let mut forms = fit(inputs, asked)?;
        match saved {
            Some(saved) if forms.is_empty() => forms = saved,
            Some(saved) if saved != forms => {
                let message = "the encodings were made for another form of the images than --image-input, --mean and --std ask for";
                let fix = "Leave those out to repeat that build, or calibrate anew without --encodings.";
                return Err(Error::bad_input(Code::Usage, message, fix));
            }
            _ => {}
        }
        Ok(Self {
            forms,
            dtypes: inputs.iter().map(|port| (port.name.clone(), port.ty.dtype)).collect(),
        })
    }

    /// Converts a sample from the artifact's form to the model's.
    pub fn for_model(&self, sample: &NamedTensors) -> NamedTensors {
        let mut sample = sample.clone();
        for (name, tensor) in &mut sample {
            if let Some(form) = self.forms.get(name) {
                *tensor = form.for_model(tensor, self.dtypes[name]);
            }
        }
        sample
    }
}

fn fit(inputs: &[Port], asked: &[ImageInput]) -> Result<ImageForms> {
    let mut forms = ImageForms::new();
    let mut unnamed = Vec::new();
    for port in inputs {
        if let Some(image) = asked.iter().find(|image| image.input.as_ref() == Some(&port.name)) {
            forms.insert(port.name.clone(), image.form.fitted_to(&port.ty));
        } else if ImageForm::suits(&port.ty) {
            unnamed.push(port);
        }
    }
    let Some(default) = asked.iter().find(|image| image.input.is_none()) else {
        return Ok(forms);
    };
    if unnamed.len() > 1 {
        let all: Vec<_> = unnamed
            .iter()
            .map(|port| format!("`{}` ({})", port.name, port.ty))
            .collect();
        let message = format!("--image-input could mean any of {}", all.join(", "));
        let fix = format!(
            "Name each one that is an image, as in --image-input {}=nhwc.",
            unnamed[0].name
        );
        return Err(Error::bad_input(Code::Usage, message, fix));
    }
    if let Some(port) = unnamed.first() {
        forms.insert(port.name.clone(), default.form.fitted_to(&port.ty));
    }
    Ok(forms)
}
