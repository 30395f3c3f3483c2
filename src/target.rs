//! Where an artifact is to run: a connected device, or only a chip.

use std::path::PathBuf;

use hexlift_artifact::Platform;
use hexlift_device::{Device, DeviceInfo};
use hexlift_diag::{Code, Error, Result};
use hexlift_target::{ExecuTorch, LiteRt, Os, Soc};
use serde::Serialize;

use crate::{event::Event, toolchain::Toolchain};

/// Where an artifact is to run, and with what. Give a device, a chip, or both.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Target {
    /// `adb`, `adb:SERIAL` or `ssh:HOST`.
    pub device: Option<String>,
    /// The chip. A device's own is read from it.
    pub soc: Option<&'static Soc>,
    /// The operating system. A device's own is read from it.
    pub os: Option<Os>,
    /// Qualcomm's libraries: a folder, SDK, AAR or APK, or `device:` and a folder there. By default, the SDK's.
    pub libs: Option<PathBuf>,
    /// The program that runs graphs: hexlift's runner, `qnn-net-run` or `qnn_executor_runner`.
    pub runner: Option<PathBuf>,
    /// The folder on the device. The default is `/data/local/tmp/hexlift`, or on Linux `hexlift` in the home folder.
    pub folder: Option<String>,
    /// The release that is to load a `.pte`.
    pub executorch: Option<ExecuTorch>,
    /// The release that is to load a `.tflite`.
    pub litert: Option<LiteRt>,
}

impl Target {
    /// `adb`, `adb:SERIAL` or `ssh:HOST`.
    pub fn device(name: impl Into<String>) -> Self {
        Self {
            device: Some(name.into()),
            ..Self::default()
        }
    }

    /// Any device with this chip.
    pub fn soc(soc: &'static Soc) -> Self {
        Self {
            soc: Some(soc),
            ..Self::default()
        }
    }
}

/// What a [`Target`] turned out to be.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TargetReport {
    /// The device, as in `adb:SERIAL`.
    pub device: Option<String>,
    /// The chip's part number, if it is known.
    pub soc: Option<String>,
    /// Its HTP architecture.
    pub htp_arch: Option<u32>,
    /// The operating system, if it is known.
    pub os: Option<Os>,
    /// Whether the device is an x86-64 computer, on which Qualcomm's emulator stands in for the NPU.
    pub emulated: bool,
}

/// A [`Target`] with what its device, if it has one, says of itself.
pub(crate) struct ResolvedTarget<'a> {
    pub requested: &'a Target,
    pub connection: Option<Connection>,
    pub soc: Option<&'static Soc>,
    pub os: Option<Os>,
}

pub(crate) struct Connection {
    pub device: Device,
    pub info: DeviceInfo,
}

/// Which of Qualcomm's builds a target needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Abi {
    Emulator,
    Device(Os),
}

impl Abi {
    pub fn platform_and_machine(self) -> (Platform, &'static str) {
        match self {
            Self::Emulator => (Platform::Linux, "x86_64"),
            Self::Device(Os::Android) => (Platform::Android, "aarch64"),
            Self::Device(_) => (Platform::Linux, "aarch64"),
        }
    }
}

pub(crate) fn soc_of_device(toolchain: &Toolchain, device: &str) -> Result<&'static Soc> {
    let requested = Target::device(device);
    let target = resolve(toolchain, &requested)?;
    let fix = "Name it with --soc, in place of --device. `hexlift socs` lists the chips.";
    target
        .soc
        .ok_or_else(|| Error::refused(Code::UnknownSoc, target.unknown_chip(), fix))
}

/// Connects to the device, if one is named, and reads its chip and system.
pub(crate) fn resolve<'a>(toolchain: &Toolchain, requested: &'a Target) -> Result<ResolvedTarget<'a>> {
    let usage = |message: String, fix| Err(Error::bad_input(Code::Usage, message, fix));
    let Some(name) = &requested.device else {
        return match requested.soc {
            Some(_) => Ok(ResolvedTarget {
                requested,
                connection: None,
                soc: requested.soc,
                os: requested.os,
            }),
            None => usage("no device and no chip is named".to_owned(), "Pass --device or --soc."),
        };
    };
    let device = Device::connect(name)?;
    let info = device.probe(requested.folder.as_deref())?;
    if info.root.contains([':', ';', '\n']) {
        return usage(
            format!("`{}` cannot be on a search path", info.root),
            "Choose a --device-dir without : or ;.",
        );
    }
    if let Some((found, named)) = info.soc.zip(requested.soc).filter(|(found, named)| found != named) {
        return usage(
            format!("the device has {found}, and --soc says {named}"),
            "Leave --soc out.",
        );
    }
    let os = info.os;
    if let Some(named) = requested.os.filter(|&named| named != os) {
        return usage(
            format!("the device runs {os}, and --os says {named}"),
            "Leave --os out.",
        );
    }
    let soc = info.soc.or(requested.soc);
    let chip = soc.map_or_else(|| "an unknown chip".to_owned(), Soc::to_string);
    toolchain.report(Event::Notice(&format!(
        "The device has {chip} and runs {os} on {}",
        info.machine
    )));
    Ok(ResolvedTarget {
        requested,
        connection: Some(Connection { device, info }),
        soc,
        os: Some(os),
    })
}

impl ResolvedTarget<'_> {
    pub fn abi(&self) -> Option<Abi> {
        let is_emulator = self
            .connection
            .as_ref()
            .is_some_and(|connection| connection.info.is_emulator());
        if is_emulator {
            Some(Abi::Emulator)
        } else {
            self.os.map(Abi::Device)
        }
    }

    /// Whether it is known to need Android's libraries: by its system, or by a chip that Linux's refuse.
    pub fn is_android(&self) -> bool {
        match self.abi() {
            Some(abi) => abi == Abi::Device(Os::Android),
            None => self.soc.is_some_and(|soc| soc.linux == Some(false)),
        }
    }

    pub fn unknown_chip(&self) -> String {
        let info = self.connection.as_ref().map(|connection| &connection.info);
        let id = info
            .and_then(|info| info.soc_id)
            .map_or_else(|| "no soc_id".to_owned(), |id| format!("soc_id {id}"));
        let name = info
            .and_then(|info| info.soc_name.as_ref())
            .map(|name| format!(" and is called {name}"));
        format!(
            "hexlift does not know the device's chip, which has {id}{}",
            name.unwrap_or_default()
        )
    }

    pub fn report(&self) -> TargetReport {
        TargetReport {
            device: self.connection.as_ref().map(|connection| connection.device.name()),
            soc: self.soc.map(|soc| soc.part.clone()),
            htp_arch: self.soc.map(|soc| soc.htp_arch),
            os: self.os,
            emulated: self.abi() == Some(Abi::Emulator),
        }
    }
}
