//! Saves samples as an `.npz` file.

use std::{
    io::{self, BufWriter, Write},
    path::Path,
};

use hexlift_artifact::{FileKind, PendingFile};
use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::{DType, Tensor};
use npyz::WriterBuilder;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::NamedTensors;

/// Writes samples that have the same names and types to an `.npz` file. Several are stacked along a new first axis.
///
/// It replaces no file but another `.npz`.
pub fn write_npz(path: &Path, samples: &[NamedTensors]) -> Result<()> {
    FileKind::Npz.check_replaceable(path)?;
    let mut archive = ZipWriter::new(PendingFile::create(path)?);
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .large_file(true);
    let first = samples.first().map_or(&[][..], Vec::as_slice);
    for (index, (name, tensor)) in first.iter().enumerate() {
        // A model may list an output twice, and an archive may not.
        if first[..index].iter().any(|(earlier, _)| earlier == name) {
            continue;
        }
        let stack = Vec::from_iter(samples.iter().map(|sample| &sample[index].1));
        if stack.iter().any(|other| other.ty() != tensor.ty()) {
            let message = format!("`{name}` has different shapes in these samples, so they cannot be stacked");
            return Err(Error::bad_input(Code::Usage, message, "Run one sample at a time."));
        }
        archive
            .start_file(format!("{name}.npy"), options)
            .map_err(io::Error::from)?;
        write_npy(BufWriter::new(&mut archive), &stack)?;
    }
    Ok(archive.finish().map_err(io::Error::from)?.commit()?)
}

fn write_npy(file: impl Write, tensors: &[&Tensor]) -> io::Result<()> {
    let mut shape: Vec<u64> = tensors[0].shape().iter().map(|&size| size as u64).collect();
    if tensors.len() > 1 {
        shape.insert(0, tensors.len() as u64);
    }
    macro_rules! write_as {
        ($type:ty, $read:expr) => {{
            let mut writer = npyz::WriteOptions::<$type>::new()
                .default_dtype()
                .shape(&shape)
                .writer(file)
                .begin_nd()?;
            for bytes in tensors.iter().map(|tensor| tensor.to_bytes()) {
                writer.extend(bytes.as_chunks().0.iter().copied().map($read))?;
            }
            writer.finish()
        }};
    }
    match tensors[0].dtype() {
        DType::Bool => write_as!(bool, |[byte]: [u8; 1]| byte != 0),
        DType::Int8 => write_as!(i8, i8::from_le_bytes),
        DType::Int16 => write_as!(i16, i16::from_le_bytes),
        DType::Int32 => write_as!(i32, i32::from_le_bytes),
        DType::Int64 => write_as!(i64, i64::from_le_bytes),
        DType::Uint8 => write_as!(u8, u8::from_le_bytes),
        DType::Uint16 => write_as!(u16, u16::from_le_bytes),
        DType::Uint32 => write_as!(u32, u32::from_le_bytes),
        DType::Uint64 => write_as!(u64, u64::from_le_bytes),
        DType::Float16 => write_as!(half::f16, half::f16::from_le_bytes),
        DType::Float32 => write_as!(f32, f32::from_le_bytes),
        DType::Float64 => write_as!(f64, f64::from_le_bytes),
        other => Err(io::Error::other(format!("NumPy has no {other}"))),
    }
}
