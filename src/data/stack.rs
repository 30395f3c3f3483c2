//! Arrays that hold several samples along their first axis.

use hexlift_runtime::TensorSpec;
use hexlift_tensor::Tensor;

use super::Problem;

/// A header can claim any number.
const MAX_SAMPLES: usize = 1_000_000;

/// How many samples of an input an array of this shape holds.
fn count_in(shape: &[usize], spec: &TensorSpec) -> Result<usize, Problem> {
    let wanted = &spec.ty.shape[..];
    let fix = match (shape, wanted) {
        _ if shape == wanted => return Ok(1),
        (_, [1, unbatched @ ..]) if shape == unbatched => return Ok(1),
        ([count, rest @ ..], _) if rest == wanted => return Ok(*count),
        ([rows, rest @ ..], [batch @ (1..), others @ ..]) if rest == others && (*batch == 1 || !others.is_empty()) => {
            if rows % batch == 0 {
                return Ok(rows / batch);
            }
            "Give a whole number of batches, or compile the model for this shape."
        }
        ([.., h, w, c], [_, rest @ ..]) if [*c, *h, *w] == rest => {
            "The data is channels-last. Use numpy.moveaxis(data, -1, -3)."
        }
        ([.., c, h, w], [_, rest @ ..]) if [*h, *w, *c] == rest => {
            "The data is channels-first. Use numpy.moveaxis(data, -3, -1)."
        }
        _ => "Give the data that shape, or compile the model for this one.",
    };
    Err(Problem::mismatch(
        format!(
            "`{}` has the shape {shape:?}, and the model takes {wanted:?}",
            spec.name
        ),
        fix,
    ))
}

/// How many samples there are in arrays of these shapes, one for each input.
pub(super) fn count(shapes: &[Vec<usize>], specs: &[TensorSpec]) -> Result<usize, Problem> {
    let counts = shapes
        .iter()
        .zip(specs)
        .map(|(shape, spec)| count_in(shape, spec))
        .collect::<Result<Vec<_>, _>>()?;
    let count = counts.first().copied().unwrap_or(1);
    if let Some(other) = counts.iter().position(|&other| other != count) {
        let message = format!(
            "it holds {count} sample(s) of `{}`, and {} of `{}`",
            specs[0].name, counts[other], specs[other].name
        );
        return Err(Problem::mismatch(
            message,
            "Stack the same number of samples for every input.",
        ));
    }
    if !(1..=MAX_SAMPLES).contains(&count) {
        let fix = format!("Save from 1 to {MAX_SAMPLES} samples in a file.");
        return Err(Problem::unreadable(format!("it holds {count} samples"), fix));
    }
    Ok(count)
}

/// One of the `count` samples of an array, in the input's shape.
pub(super) fn sample_of(array: &Tensor, position: usize, count: usize, spec: &TensorSpec) -> Tensor {
    if count == 1 {
        return array.reshape(&spec.ty.shape);
    }
    let rows = array.shape()[0] / count;
    array.slice(0, position * rows, 1, rows).reshape(&spec.ty.shape)
}
