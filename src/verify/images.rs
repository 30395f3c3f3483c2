//! Gives the CPU the model's own inputs, where the artifact takes images in another form.

use std::collections::HashMap;

use hexlift_ir::Imported;
use hexlift_tensor::{DType, ImageForms};

use crate::data::NamedTensors;

#[derive(Clone, Default)]
pub(crate) struct Images {
    pub forms: ImageForms,
    dtypes: HashMap<String, DType>,
}

impl Images {
    /// `program` still has the model's inputs.
    pub fn new(program: &Imported, forms: ImageForms) -> Self {
        Self { forms, dtypes: program.inputs().into_iter().map(|port| (port.name, port.ty.dtype)).collect() }
    }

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
