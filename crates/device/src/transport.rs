//! What adb and ssh have in common.

use std::{io, process::Command};

use hexlift_diag::{Code, Error};

/// A way to start shell scripts on one device.
pub trait Transport: Send + Sync {
    /// The device, as in `adb:SERIAL`.
    fn name(&self) -> String;

    /// A command that runs `script` in the device's shell, with its input and outputs passed on unchanged.
    fn shell(&self, script: &str) -> Command;
}

pub(crate) fn cannot_start(command: &Command, error: &io::Error) -> Error {
    let program = command.get_program().to_string_lossy();
    let fix = format!("Install {program} (on Debian and Ubuntu: adb, openssh-client), and put it on the PATH.");
    Error::bad_input(Code::ToolMissing, format!("cannot start `{program}`: {error}"), fix)
}
