//! OpenSSH, with one connection for all commands.

use std::{
    process::{Command, Stdio},
    time::Duration,
};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use tempfile::TempDir;

use crate::{Transport, process, quote};

pub(crate) struct Ssh {
    host: String,
    /// Holds the socket of the shared connection.
    control: TempDir,
}

impl Ssh {
    /// `host` is anything that ssh takes: a name from its configuration, `user@host`, or `ssh://user@host:port`.
    pub fn connect(host: &str) -> Result<Self> {
        /// Long enough to type a password.
        const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
        // A socket's path has at most 107 bytes, which a user's TMPDIR may not leave.
        let ssh = Self {
            host: host.to_owned(),
            control: tempfile::Builder::new().prefix("hexlift-").tempdir_in("/tmp")?,
        };
        let login = process::run(&mut ssh.shell("true"), &[], IDLE_TIMEOUT, &|_| {})?;
        let (code, what, fix) = match &login.stderr {
            _ if login.succeeded => return Ok(ssh),
            log if log.contains("Permission denied") => (
                Code::DeviceUnauthorized,
                "refused the login",
                "Check the user's name, and add your key with ssh-copy-id.",
            ),
            log if log.contains("Host key verification failed") => (
                Code::DeviceUnauthorized,
                "has a key that is not trusted",
                "Log in once with ssh, and follow what it says.",
            ),
            _ => (
                Code::DeviceUnreachable,
                "cannot be reached",
                "Check that plain ssh reaches it. A port is written ssh://HOST:PORT.",
            ),
        };
        let finding = Finding::error(code, format!("{} {what}", ssh.name()), fix).with_evidence(login.last_lines());
        Err(Error::new(ErrorKind::BadInput, [finding]))
    }

    fn command(&self, flags: &[&str]) -> Command {
        const SETTINGS: [&str; 5] = [
            "ControlMaster=auto",
            "ControlPersist=30",
            "ConnectTimeout=15",
            "ServerAliveInterval=10",
            "RemoteCommand=none",
        ];
        let mut command = Command::new("ssh");
        command.args(SETTINGS.into_iter().flat_map(|setting| ["-o", setting]));
        command
            .arg("-S")
            .arg(self.control.path().join("socket"))
            .args(flags)
            .args(["--", &self.host]);
        command
    }
}

impl Transport for Ssh {
    fn name(&self) -> String {
        format!("ssh:{}", self.host.trim_start_matches("ssh:"))
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = self.command(&["-T"]);
        // The user's login shell need not be a POSIX one.
        command.arg(format!("sh -c {}", quote(script)));
        command
    }
}

impl Drop for Ssh {
    fn drop(&mut self) {
        // If this fails, the connection closes by itself once it has been idle.
        let _ = self.command(&["-O", "exit"]).stdin(Stdio::null()).output();
    }
}
