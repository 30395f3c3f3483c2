//! Converts between an app's floats and a graph's buffer, in place.

use half::f16;
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::DType;

use crate::spec::TensorSpec;

/// Fills an input's buffer as [`TensorSpec::encode`] would. What is outside a quantized range saturates.
pub(crate) fn write(spec: &TensorSpec, values: &[f32], buffer: &mut [u8]) -> Result<()> {
    check_length(spec, values.len())?;
    let size = spec.stored.size();
    let elements = values.iter().zip(buffer.chunks_exact_mut(size));
    match (spec.encoding.zip(spec.stored.integer_range()), spec.stored) {
        (Some((encoding, limits)), _) => {
            if values.iter().any(|value| value.is_nan()) {
                let message = format!("input `{}` holds NaN, which cannot be quantized", spec.name);
                return Err(Error::refused(Code::InputMismatch, message, "Clean the data."));
            }
            for (value, element) in elements {
                let centred = (value / encoding.scale).round_ties_even() as i64;
                let quantized = centred
                    .saturating_add(encoding.zero_point.into())
                    .clamp(*limits.start(), *limits.end());
                element.copy_from_slice(&quantized.to_le_bytes()[..size]);
            }
        }
        (None, DType::Float32) => elements.for_each(|(value, element)| element.copy_from_slice(&value.to_le_bytes())),
        (None, DType::Float16) => {
            elements.for_each(|(&value, element)| element.copy_from_slice(&f16::from_f32(value).to_le_bytes()));
        }
        (None, _) => return Err(not_float(spec)),
    }
    Ok(())
}

/// Reads an output's buffer as [`TensorSpec::decode`] would.
pub(crate) fn read(spec: &TensorSpec, buffer: &[u8], values: &mut [f32]) -> Result<()> {
    check_length(spec, values.len())?;
    match (spec.encoding.zip(spec.stored.integer_range()), spec.stored) {
        (Some((encoding, limits)), _) => {
            let size = spec.stored.size();
            for (value, element) in values.iter_mut().zip(buffer.chunks_exact(size)) {
                let is_negative = *limits.start() < 0 && element[size - 1] >= 0x80;
                let mut extended = [if is_negative { 0xff } else { 0 }; 8];
                extended[..size].copy_from_slice(element);
                *value = encoding.real(i64::from_le_bytes(extended));
            }
        }
        (None, DType::Float32) => {
            for (value, &element) in values.iter_mut().zip(buffer.as_chunks().0) {
                *value = f32::from_le_bytes(element);
            }
        }
        (None, DType::Float16) => {
            for (value, &element) in values.iter_mut().zip(buffer.as_chunks().0) {
                *value = f16::from_le_bytes(element).to_f32();
            }
        }
        (None, _) => return Err(not_float(spec)),
    }
    Ok(())
}

fn check_length(spec: &TensorSpec, length: usize) -> Result<()> {
    if length == spec.ty.elements() {
        return Ok(());
    }
    let message = format!("`{}` is {}, and {length} values were passed for it", spec.name, spec.ty);
    Err(Error::bad_input(
        Code::InputMismatch,
        message,
        format!("Pass {} values.", spec.ty.elements()),
    ))
}

fn not_float(spec: &TensorSpec) -> Error {
    let message = format!(
        "`{}` is {}, which is not converted to or from float32",
        spec.name, spec.stored
    );
    Error::bad_input(Code::InputMismatch, message, "Use the bytes of its buffer.")
}

#[cfg(test)]
mod tests {
    use hexlift_tensor::{Encoding, Tensor, TensorType};

    use super::*;

    const VALUES: [f32; 8] = [0.25, 0.75, -0.75, -9.0, 0.0, 31.3, -1e4, 6e4];

    fn spec(stored: DType, zero_point: Option<i32>) -> TensorSpec {
        let encoding = zero_point.map(|zero_point| Encoding::of_type(stored, 0.5, zero_point));
        TensorSpec {
            stored,
            encoding,
            ..TensorSpec::new("x".to_owned(), TensorType::new(DType::Float32, [8]))
        }
    }

    #[test]
    fn converting_in_place_agrees_with_converting_a_tensor() {
        for spec in [
            spec(DType::Uint8, Some(10)),
            spec(DType::Int8, Some(-3)),
            spec(DType::Uint16, Some(40_000)),
            spec(DType::Int16, Some(0)),
            spec(DType::Int32, Some(7)),
            spec(DType::Float16, None),
            spec(DType::Float32, None),
        ] {
            let mut buffer = vec![0; spec.stored_bytes()];
            write(&spec, &VALUES, &mut buffer).unwrap();
            assert_eq!(buffer, spec.encode(&Tensor::from_f32(&[8], VALUES)), "{}", spec.stored);
            let mut values = [0.0; 8];
            read(&spec, &buffer, &mut values).unwrap();
            assert_eq!(
                values[..],
                spec.decode(buffer.into()).unwrap().to_f32(),
                "{}",
                spec.stored
            );
        }
    }

    #[test]
    fn what_cannot_be_converted_is_refused_and_nothing_is_written() {
        let quantized = spec(DType::Uint8, Some(10));
        let mut with_nan = VALUES;
        with_nan[7] = f32::NAN;
        for (spec, values) in [
            (&quantized, &with_nan[..]),
            (&quantized, &VALUES[1..]),
            (&spec(DType::Int8, None), &VALUES),
        ] {
            let mut buffer = [0; 8];
            assert_eq!(
                write(spec, values, &mut buffer).unwrap_err().code(),
                Code::InputMismatch
            );
            assert_eq!(buffer, [0; 8]);
        }
    }
}
