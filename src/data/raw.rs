//! Raw files, which hold an input's elements and do not say of what type.

use bytes::Bytes;
use hexlift_runtime::TensorSpec;
use hexlift_tensor::{DType, Tensor, TensorType};

use super::{Notify, Problem};

/// A file holds the input's own type or, as Qualcomm's tools expect by default, float32. Its size tells which, unless
/// both take four bytes.
pub(super) fn read(bytes: &Bytes, file: &str, spec: &TensorSpec, notify: Notify) -> Result<Tensor, Problem> {
    let read_as = |dtype| Tensor::from_bytes(TensorType::new(dtype, spec.ty.shape.clone()), bytes.clone());
    let dtype = spec.ty.dtype;
    let integer_type = if dtype == DType::Uint32 { dtype } else { DType::Int32 };
    if let (Some(floats), Some(integers)) = (read_as(DType::Float32), read_as(integer_type)) {
        if dtype.is_integer() && dtype.size() >= 4 {
            return for_integer_input(floats, integers, file, spec, notify);
        }
        if dtype.is_float() && is_all_subnormal(&floats) {
            let message = format!("`{file}` seems to hold int32, and `{}` takes {dtype}", spec.name);
            return Err(Problem::mismatch(
                message,
                format!("Write it with data.astype('{dtype}').tofile(path)."),
            ));
        }
    }
    [dtype, spec.stored, DType::Float32]
        .into_iter()
        .find_map(read_as)
        .ok_or_else(|| {
            let wanted = spec.ty.elements() * dtype.size();
            let message = format!(
                "`{file}` has {} bytes, and `{}` ({}) takes {wanted}",
                bytes.len(),
                spec.name,
                spec.ty
            );
            Problem::mismatch(message, format!("Write it with data.astype('{dtype}').tofile(path)."))
        })
}

/// The bits of an integer below 2²³ are a subnormal float.
fn is_all_subnormal(floats: &Tensor) -> bool {
    let values = floats.floats();
    values.iter().any(|value| value.is_subnormal()) && values.iter().all(|&value| value == 0.0 || value.is_subnormal())
}

/// Typical integers are tiny or NaN when read as floats, and typical floats are near 10⁹ when read as integers.
fn for_integer_input(
    floats: Tensor,
    integers: Tensor,
    file: &str,
    spec: &TensorSpec,
    notify: Notify,
) -> Result<Tensor, Problem> {
    /// From here on every float32 is whole, so that being whole is no evidence.
    const ALWAYS_WHOLE: f32 = (1 << 23) as f32;
    let values = floats.to_f32();
    let whole_numbers = integers.to_i64();
    let is_typical = |value: &f32| *value == 0.0 || value.is_infinite() || (1e-6..=1e12).contains(&value.abs());
    if !values.iter().all(is_typical) || whole_numbers.iter().all(|&number| number == 0) {
        return Ok(integers);
    }
    let doubtful = values
        .iter()
        .position(|value| value.fract() != 0.0 || value.abs() >= ALWAYS_WHOLE);
    if doubtful.is_none() && values.iter().any(|&value| value != 0.0) {
        notify(format!(
            "Raw data for `{}` holds whole numbers as float32, and is converted",
            spec.name
        ));
        return Ok(floats);
    }
    // What remains without a doubtful value is -0.0, whose bits are the lowest int32.
    let at = doubtful
        .or(whole_numbers.iter().position(|&number| number != 0))
        .unwrap_or_default();
    let message = format!(
        "`{file}` is ambiguous for `{}` ({}): element {at} is {} as float32, and {} as {}",
        spec.name,
        spec.ty,
        values[at],
        whole_numbers[at],
        integers.dtype()
    );
    Err(Problem::mismatch(
        message,
        "Save it with numpy.save or numpy.savez, which record the type.",
    ))
}
