//! What the runner says on standard output, where Qualcomm's libraries print too.

use std::{
    fs::File,
    io::{self, Write},
    sync::OnceLock,
};

use crate::{Report, loaded};

static RESERVED: OnceLock<File> = OnceLock::new();

/// Sends what others print to standard error, so that nothing can land among the bytes of an output.
#[cfg(unix)]
pub(crate) fn reserve() -> io::Result<()> {
    use std::os::fd::AsFd;

    let reserved = io::stdout().as_fd().try_clone_to_owned()?;
    RESERVED.get_or_init(|| reserved.into());
    Ok(rustix::stdio::dup2_stdout(io::stderr())?)
}

#[cfg(not(unix))]
pub(crate) fn reserve() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Prints the report on a line of its own, and then the buffers.
pub(crate) fn reply<'a>(report: &mut Report, buffers: impl IntoIterator<Item = &'a [u8]>) -> io::Result<()> {
    report.libraries = loaded::note_libraries();
    let mut bytes = format!("\n{}\n", serde_json::to_string(report)?).into_bytes();
    buffers.into_iter().for_each(|buffer| bytes.extend_from_slice(buffer));
    write(&bytes)
}

pub(crate) fn write(bytes: &[u8]) -> io::Result<()> {
    match RESERVED.get() {
        Some(mut reserved) => reserved.write_all(bytes),
        None => io::stdout().write_all(bytes),
    }
}
