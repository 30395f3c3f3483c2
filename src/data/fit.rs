//! Matches arrays to inputs by name, and converts element types where nothing is lost by it.

use hexlift_runtime::TensorSpec;
use hexlift_tensor::Tensor;

use super::{Notify, Problem};

pub(super) fn describe(ports: &[TensorSpec]) -> String {
    ports.iter().map(|port| format!("`{}` ({})", port.name, port.ty)).collect::<Vec<_>>().join(", ")
}

/// The position among `names` of each port's name. Other names do no harm, so one file can hold outputs as well.
pub(super) fn positions(names: &[String], ports: &[TensorSpec], notify: Notify) -> Result<Vec<usize>, Problem> {
    // `numpy.savez(file, a, b)` gives its arrays these names.
    let unnamed = |index| names.iter().position(|name| *name == format!("arr_{index}"));
    if let Some(positions) = (0..ports.len()).map(unnamed).collect::<Option<_>>().filter(|_| names.len() == ports.len())
    {
        return Ok(positions);
    }
    if let ([name], [port]) = (names, ports)
        && port.position_in(names).is_none()
    {
        notify(format!("The only array, `{name}`, is taken for the only input, `{}`", port.name));
        return Ok(vec![0]);
    }
    let position = |port: &TensorSpec| {
        port.position_in(names).ok_or_else(|| {
            let message = format!("it has no `{}`, only [{}]", port.name, names.join(", "));
            Problem::mismatch(message, format!("Save the data under the model's input names: {}.", describe(ports)))
        })
    };
    ports.iter().map(position).collect()
}

/// The input that a file with one tensor and no name is for.
pub(super) fn only_port(ports: &[TensorSpec]) -> Result<&TensorSpec, Problem> {
    let [port] = ports else {
        let message = format!("it holds one tensor, and the model takes {}", describe(ports));
        return Err(Problem::mismatch(message, "Save them in one file with numpy.savez, under those names."));
    };
    Ok(port)
}

/// Floats may be rounded to a narrower float. Any other change of value is an error.
pub(super) fn tensor(given: &Tensor, port: &TensorSpec) -> Result<Tensor, Problem> {
    if port.takes_as_quantized(given.dtype()) {
        return Ok(given.clone());
    }
    let converted = given.cast(port.ty.dtype);
    if given.dtype() != port.ty.dtype {
        let may_round = given.dtype().is_float() && port.ty.dtype.is_float();
        // The lowest float of one type, as a mask, is minus infinity in a narrower one.
        let is_kept = |&(old, new): &(f64, f64)| old == new || (may_round && (new != f64::INFINITY));
        if let Some((old, _)) = given.to_f64().into_iter().zip(converted.to_f64()).find(|pair| !is_kept(pair)) {
            let message = format!(
                "`{}` holds the {} {old}, which the model's {} cannot",
                port.name,
                given.dtype(),
                port.ty.dtype
            );
            return Err(Problem::mismatch(message, format!("Save it as {}.", port.ty.dtype)));
        }
    }
    Ok(converted)
}
