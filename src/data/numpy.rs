//! NumPy's `.npy` and `.npz` files.

use std::{
    io::{self, BufWriter, Cursor, Read, Write},
    path::Path,
};

use hexlift_artifact::PendingFile;
use npyz::{Endianness, NpyHeader, Order, WriterBuilder};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use super::{NamedTensors, Problem, fit};
use crate::{DType, Error, Result, Tensor, TensorType, port::Port};

/// NumPy's code for each type, without the byte order.
const CODES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("i1", DType::Int8),
    ("i2", DType::Int16),
    ("i4", DType::Int32),
    ("i8", DType::Int64),
    ("u1", DType::Uint8),
    ("u2", DType::Uint16),
    ("u4", DType::Uint32),
    ("u8", DType::Uint64),
    ("f2", DType::Float16),
    ("f4", DType::Float32),
    ("f8", DType::Float64),
];

fn damaged(error: impl std::fmt::Display) -> Problem {
    Problem::unreadable(
        format!("it is not a whole NumPy file ({error})"),
        "Save it again with numpy.save or numpy.savez.",
    )
}

pub(super) fn read_npz(bytes: &[u8], ports: &[Port]) -> Result<NamedTensors, Problem> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
    let names = archive.file_names().map(|name| name.map(|name| name.strip_suffix(".npy").unwrap_or(&name).to_owned()));
    let names = names.collect::<Result<Vec<_>, _>>().map_err(damaged)?;
    let positions = fit::positions(&names, ports)?;
    let read = |(position, port): (usize, &Port)| {
        Ok((port.name.clone(), read_npy(archive.by_index(position).map_err(damaged)?, port)?))
    };
    positions.into_iter().zip(ports).map(read).collect()
}

/// The shape is checked before the data is read, so no file can ask for more memory than the model's input takes.
pub(super) fn read_npy(mut file: impl Read, port: &Port) -> Result<Tensor, Problem> {
    let header = NpyHeader::from_reader(&mut file).map_err(damaged)?;
    let known = |plain: &npyz::TypeStr| {
        CODES.iter().find(|(code, _)| plain.to_string()[1..] == **code).map(|it| (it.1, plain.endianness()))
    };
    let Some((dtype, byte_order)) = (if let npyz::DType::Plain(plain) = header.dtype() { known(&plain) } else { None })
    else {
        let message = format!("`{}` has the type {}, which is not a number", port.name, header.dtype().descr());
        return Err(Problem::mismatch(message, format!("Save it as a plain array of {}.", port.ty.dtype)));
    };
    let mut shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    fit::check_shape(&shape, port)?;

    let mut bytes = Vec::new();
    // One byte more than is needed reaches the end of an archive's member, where its checksum is tested.
    file.take((port.ty.elements() * dtype.size()) as u64 + 1).read_to_end(&mut bytes).map_err(damaged)?;
    if byte_order == Endianness::Big {
        bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let mut axes: Vec<usize> = (0..shape.len()).collect();
    if header.order() == Order::Fortran {
        shape.reverse();
        axes.reverse();
    }
    let tensor = Tensor::from_bytes(TensorType::new(dtype, shape), bytes)
        .ok_or_else(|| damaged("its size does not fit its shape"))?;
    fit::tensor(&tensor.permute(&axes), port)
}

/// Writes samples that have the same names and types to an `.npz` file. Several are stacked along a new first axis.
pub fn write_npz(path: &Path, samples: &[NamedTensors]) -> Result<()> {
    let mut archive = ZipWriter::new(PendingFile::create(path)?);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    let first = samples.first().map_or(&[][..], Vec::as_slice);
    // A model may list an output twice, and an archive may not.
    for (index, (name, _)) in
        first.iter().enumerate().filter(|&(index, (name, _))| first[..index].iter().all(|it| it.0 != *name))
    {
        if samples.iter().any(|sample| sample[index].1.ty() != first[index].1.ty()) {
            let message = format!("`{name}` has different shapes in these samples, so they cannot be stacked");
            return Err(Error::bad_input("usage", message, "Run one sample at a time."));
        }
        archive.start_file(format!("{name}.npy"), options).map_err(io::Error::from)?;
        write_npy(BufWriter::new(&mut archive), &samples.iter().map(|sample| &sample[index].1).collect::<Vec<_>>())?;
    }
    Ok(archive.finish().map_err(io::Error::from)?.commit()?)
}

fn write_npy(file: impl Write, tensors: &[&Tensor]) -> io::Result<()> {
    let count = Some(tensors.len()).filter(|&count| count > 1);
    let shape: Vec<u64> = count.iter().chain(tensors[0].shape()).map(|&size| size as u64).collect();
    macro_rules! write_as {
        ($type:ty, $read:expr) => {{
            let mut writer =
                npyz::WriteOptions::<$type>::new().default_dtype().shape(&shape).writer(file).begin_nd()?;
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
