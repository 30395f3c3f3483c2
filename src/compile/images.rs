//! Settles which of a model's inputs `--image-input` is about.

use std::collections::BTreeMap;

use hexlift_compiler::Encodings;
use hexlift_diag::{Code, Error, Result};
use hexlift_ir::{Imported, Port};
use hexlift_tensor::{ImageForm, ImageForms};

/// The forms that are asked for, or else those of the build that is being repeated.
pub(super) fn forms_for(
    program: &Imported,
    encodings: &Encodings,
    asked: &BTreeMap<Option<String>, ImageForm>,
) -> Result<ImageForms> {
    let inputs = program.inputs();
    let named = |port: &Port| asked.get(&Some(port.name.clone()));
    let unnamed: Vec<_> = inputs.iter().filter(|port| named(port).is_none() && ImageForm::suits(&port.ty)).collect();
    if asked.contains_key(&None) && unnamed.len() > 1 {
        let all: Vec<_> = unnamed.iter().map(|port| format!("`{}` ({})", port.name, port.ty)).collect();
        let message = format!("--image-input could mean any of {}", all.join(", "));
        let fix = format!("Name each one that is an image, as in --image-input {}=nhwc.", unnamed[0].name);
        return Err(Error::bad_input(Code::Usage, message, fix));
    }
    let fitted = |port: &Port| {
        let form = named(port).or(asked.get(&None).filter(|_| unnamed.contains(&port)))?;
        Some((port.name.clone(), form.fitted_to(&port.ty)))
    };
    let forms: ImageForms = inputs.iter().filter_map(fitted).collect();
    match encodings.saved_images() {
        Some(saved) if forms.is_empty() => Ok(saved.clone()),
        Some(saved) if *saved != forms => Err(Error::bad_input(
            Code::Usage,
            "the encodings were made for another form of the images than --image-input, --mean and --std ask for",
            "Leave those out to repeat that build, or calibrate anew without --encodings.",
        )),
        _ => Ok(forms),
    }
}
