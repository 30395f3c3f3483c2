//! Whether this computer can run Qualcomm's libraries.

use std::{env::consts, process::Command};

use hexlift_diag::{Code, Error, ErrorKind, Result};

const CODE: Code = Code::BackendLibNotLoadable;
const FIX: &str = "Run this on x86-64 Linux with glibc 2.35 or later, such as Ubuntu 22.04 or Debian 12; a container, \
    a virtual machine or WSL 2 will do. `explain`, `inspect`, `check`, `deploy` and `socs` work without that.";
/// The newest symbol version in the pinned libraries, though their wheels are tagged for 2.35.
const NEEDED_GLIBC: (u32, u32) = (2, 34);

/// Refuses a system for which no SDK has a compiler.
pub(super) fn check_system() -> Result<()> {
    let host = match (consts::OS, consts::ARCH) {
        ("linux", "x86_64") if cfg!(target_env = "gnu") => return Ok(()),
        ("linux", "x86_64") => "musl".to_owned(),
        (os, arch) => format!("{os} on {arch}"),
    };
    let message =
        format!("Qualcomm's compiler and emulator need x86-64 Linux with glibc, and this hexlift is for {host}");
    Err(Error::refused(CODE, message, FIX))
}

/// Refuses a C library that is too old for the pinned SDKs. A user's own SDK may need less.
pub(super) fn check_glibc() -> Result<()> {
    let Some((major, minor)) = glibc_version().filter(|&version| version < NEEDED_GLIBC) else {
        return Ok(());
    };
    let message = format!("Qualcomm's compiler and emulator need a newer glibc than this computer's {major}.{minor}");
    Err(Error::refused(CODE, message, FIX))
}

fn glibc_version() -> Option<(u32, u32)> {
    let answer = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = answer.trim().strip_prefix("glibc ")?.split('.').map(str::parse);
    numbers.next()?.ok().zip(numbers.next()?.ok())
}

/// Whether the error is one of those above. A library that is missing or broken has their code, and another kind.
pub(crate) fn is_refusal(error: &Error) -> bool {
    error.kind == ErrorKind::Refused && error.code() == CODE
}
