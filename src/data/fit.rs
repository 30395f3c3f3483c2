//! Matches arrays to inputs by name, and converts element types where nothing is lost by it.

use hexlift_runtime::TensorSpec;
use hexlift_tensor::Tensor;

use super::{Notify, Problem};

pub(super) fn describe(specs: &[TensorSpec]) -> String {
    specs
        .iter()
        .map(|spec| format!("`{}` ({})", spec.name, spec.ty))
        .collect::<Vec<_>>()
        .join(", ")
}

/// The position among `names` of each input's name. Other names do no harm, so one file can hold outputs as well.
pub(super) fn positions(names: &[String], specs: &[TensorSpec], notify: Notify) -> Result<Vec<usize>, Problem> {
    // `numpy.savez(file, a, b)` gives its arrays these names.
    let unnamed = |index| names.iter().position(|name| *name == format!("arr_{index}"));
    if names.len() == specs.len()
        && let Some(positions) = (0..specs.len()).map(unnamed).collect()
    {
        return Ok(positions);
    }
    if let ([name], [spec]) = (names, specs)
        && spec.position_in(names).is_none()
    {
        notify(format!(
            "The only array, `{name}`, is taken for the only input, `{}`",
            spec.name
        ));
        return Ok(vec![0]);
    }
    let position = |spec: &TensorSpec| {
        spec.position_in(names).ok_or_else(|| {
            let message = format!("it has no `{}`, only [{}]", spec.name, names.join(", "));
            Problem::mismatch(
                message,
                format!("Save the data under the model's input names: {}.", describe(specs)),
            )
        })
    };
    specs.iter().map(position).collect()
}

/// The input that a file with one tensor and no name is for.
pub(super) fn only_input(specs: &[TensorSpec]) -> Result<&TensorSpec, Problem> {
    let [spec] = specs else {
        let message = format!("it holds one tensor, and the model takes {}", describe(specs));
        return Err(Problem::mismatch(
            message,
            "Save them in one file with numpy.savez, under those names.",
        ));
    };
    Ok(spec)
}

/// Floats may be rounded to a narrower float. Any other change of value is an error.
pub(super) fn tensor(given: &Tensor, spec: &TensorSpec) -> Result<Tensor, Problem> {
    if spec.takes_as_quantized(given.dtype()) {
        return Ok(given.clone());
    }
    let converted = given.cast(spec.ty.dtype);
    if given.dtype() != spec.ty.dtype {
        let may_round = given.dtype().is_float() && spec.ty.dtype.is_float();
        // The lowest float of one type, as a mask, is minus infinity in a narrower one.
        let is_kept = |&(old, new): &(f64, f64)| old == new || (may_round && (new != f64::INFINITY));
        if let Some((old, _)) = given
            .to_f64()
            .into_iter()
            .zip(converted.to_f64())
            .find(|pair| !is_kept(pair))
        {
            let message = format!(
                "`{}` holds the {} {old}, which the model's {} cannot",
                spec.name,
                given.dtype(),
                spec.ty.dtype
            );
            return Err(Problem::mismatch(message, format!("Save it as {}.", spec.ty.dtype)));
        }
    }
    Ok(converted)
}
