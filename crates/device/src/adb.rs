//! Android's debug bridge.

use std::{env, process::Command, time::Duration};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};

use crate::{Transport, process};

pub(crate) struct Adb {
    serial: String,
}

impl Adb {
    /// The device with this serial number, or that of `ANDROID_SERIAL`, or else the only one.
    pub fn find(serial: Option<&str>) -> Result<Self> {
        let listed = process::run(
            Command::new("adb").arg("devices"),
            &[],
            Duration::from_secs(30),
            &|_| {},
        )?;
        if !listed.succeeded {
            let finding = Finding::error(
                Code::DeviceUnreachable,
                "`adb devices` failed",
                "Run `adb kill-server`, and try again.",
            );
            return Err(Error::new(
                ErrorKind::BadInput,
                [finding.with_evidence(listed.last_lines())],
            ));
        }
        let default = env::var("ANDROID_SERIAL").ok().filter(|serial| !serial.is_empty());
        choose(&String::from_utf8_lossy(&listed.stdout), serial.or(default.as_deref())).map(|serial| Self { serial })
    }
}

fn choose(listing: &str, wanted: Option<&str>) -> Result<String> {
    let all: Vec<_> = listing
        .lines()
        .filter_map(|line| line.trim_end().split_once('\t'))
        .collect();
    let matching: Vec<_> = all
        .iter()
        .filter(|(serial, _)| wanted.is_none_or(|wanted| wanted == *serial))
        .collect();
    let (code, message, fix) = match matching[..] {
        [(serial, "device")] => return Ok((*serial).to_owned()),
        [(_, "unauthorized" | "authorizing")] => (
            Code::DeviceUnauthorized,
            "the device has not accepted this computer",
            "Unlock it, and allow USB debugging in the dialog. If there is none, revoke the authorizations in its developer options.",
        ),
        [(_, state)] if state.starts_with("no permissions") => (
            Code::DeviceUnauthorized,
            "this user may not open the device's USB port",
            "Install udev rules for it (android-sdk-platform-tools-common), and join the group plugdev.",
        ),
        [_] => (
            Code::DeviceUnreachable,
            "the device is not ready",
            "Let it finish booting, or run `adb reconnect`.",
        ),
        [] => (
            Code::DeviceNotFound,
            if all.is_empty() {
                "adb sees no device"
            } else {
                "adb sees no device with that serial number"
            },
            "Plug it in with USB debugging on, or run `adb connect HOST:PORT`.",
        ),
        _ => (
            Code::DeviceAmbiguous,
            "adb sees several devices",
            "Name one, as in --device adb:SERIAL.",
        ),
    };
    let evidence: Vec<_> = all.iter().map(|(serial, state)| format!("{serial}: {state}")).collect();
    Err(Error::new(
        ErrorKind::BadInput,
        [Finding::error(code, message, fix).with_evidence(evidence)],
    ))
}

impl Transport for Adb {
    fn name(&self) -> String {
        format!("adb:{}", self.serial)
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("adb");
        command.args(["-s", &self.serial, "shell", "-T", script]);
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_state_has_its_own_error() {
        let chosen = |rows: &str, wanted| {
            choose(
                &format!("* daemon started successfully\r\nList of devices attached\r\n{rows}\r\n"),
                wanted,
            )
            .map_err(|error| error.code())
        };
        assert_eq!(chosen("R5CX\tdevice", None).unwrap(), "R5CX");
        assert_eq!(chosen("R5CX\tunauthorized\r\nA1\tdevice", Some("A1")).unwrap(), "A1");
        assert_eq!(
            chosen("R5CX\tunauthorized\r\nA1\tdevice", None),
            Err(Code::DeviceAmbiguous)
        );
        assert_eq!(chosen("R5CX\tunauthorized", None), Err(Code::DeviceUnauthorized));
        assert_eq!(
            chosen("R5CX\tno permissions (missing udev rules?)", None),
            Err(Code::DeviceUnauthorized)
        );
        assert_eq!(chosen("R5CX\toffline", None), Err(Code::DeviceUnreachable));
        assert_eq!(chosen("R5CX\tdevice", Some("A1")), Err(Code::DeviceNotFound));
        assert_eq!(chosen("", None), Err(Code::DeviceNotFound));
    }
}
