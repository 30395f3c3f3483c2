//! The flags that concern devices.

use std::{path::PathBuf, time::Duration};

use clap::{Args, value_parser};
use hexlift::{ExecuTorch, LiteRt, OnDevice, Os, Precision, Result, Soc, Target};

#[derive(Args)]
#[command(next_help_heading = "Target")]
pub struct Where {
    /// adb, adb:SERIAL or ssh:HOST
    #[arg(long)]
    device: Option<String>,
    /// The chip, where there is no device or hexlift does not know the device's
    #[arg(long)]
    soc: Option<String>,
    /// Qualcomm's libraries: a folder, SDK, AAR or APK, or device:FOLDER [default: the artifact's own, or else the SDK's]
    #[arg(long, value_name = "PATH")]
    libs: Option<PathBuf>,
    /// The program that runs graphs: hexlift's runner, qnn-net-run or qnn_executor_runner
    #[arg(long, value_name = "PATH")]
    runner: Option<PathBuf>,
    /// The folder on the device [default: /data/local/tmp/hexlift, or ~/hexlift]
    #[arg(long, value_name = "DIR", requires = "device")]
    device_dir: Option<String>,
}

impl Where {
    pub fn target(&self) -> Result<Target> {
        let mut target = Target::default();
        target.device.clone_from(&self.device);
        target.soc = self.soc.as_deref().map(Soc::find).transpose()?;
        target.libs.clone_from(&self.libs);
        target.runner.clone_from(&self.runner);
        target.folder.clone_from(&self.device_dir);
        Ok(target)
    }
}

#[derive(Args)]
pub struct Check {
    /// Anything that `inspect` reads. For `deploy`: a context binary, .pte, EPContext model, DLC or folder
    pub artifact: PathBuf,
    #[command(flatten)]
    place: Where,
    /// The system, where there is no device: android or linux
    #[arg(long)]
    os: Option<Os>,
    /// The ExecuTorch release that is to load a .pte
    #[arg(long, value_name = "VERSION")]
    executorch: Option<ExecuTorch>,
    /// The LiteRT release that is to load a .tflite
    #[arg(long, value_name = "VERSION")]
    litert: Option<LiteRt>,
}

impl Check {
    pub fn target(&self) -> Result<Target> {
        let mut target = self.place.target()?;
        (target.os, target.executorch) = (self.os, self.executorch);
        target.litert = self.litert;
        Ok(target)
    }
}

#[derive(Args)]
pub struct Deploy {
    /// Write the files to this local folder, in place of the device. For Android, they include an app's layout
    #[arg(long, value_name = "DIR")]
    pub to: Option<PathBuf>,
    /// Deploy even if `check` finds an error
    #[arg(long)]
    pub no_check: bool,
    #[command(flatten)]
    pub subject: Check,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("on_device").args(["soc", "libs", "runner"]).multiple(true).requires("device"))]
pub struct Doctor {
    #[command(flatten)]
    pub place: Where,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("on_device")
    .args(["soc", "libs", "runner", "warmup", "repeats", "timeout", "no_check"]).multiple(true).requires("device"))]
pub struct Remote {
    #[command(flatten)]
    place: Where,
    /// The runs before timing begins [default: 3, or 0 on an x86 device]
    #[arg(long, value_name = "N")]
    warmup: Option<u16>,
    /// The timed runs [default: 10, or 1 on an x86 device]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    repeats: Option<u16>,
    /// How long the runner may take for each graph [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Run even if `check` finds an error
    #[arg(long)]
    no_check: bool,
}

impl Remote {
    pub fn options(&self) -> Result<Option<OnDevice>> {
        let mut options = OnDevice::new(self.place.target()?);
        (options.check, options.warmup, options.repeats) = (!self.no_check, self.warmup, self.repeats);
        options.timeout = self
            .timeout
            .map_or(options.timeout, |seconds| Duration::from_secs(seconds.into()));
        Ok(options.target.device.is_some().then_some(options))
    }
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("on_device").args(["libs", "runner"]).multiple(true).requires("device"))]
#[command(group = clap::ArgGroup::new("chip").args(["soc", "device"]).multiple(true).required(true))]
pub struct Selftest {
    /// Run only the cases that have one of these in their name, such as conv or Resize/cubic
    #[arg(value_name = "FILTER")]
    pub filters: Vec<String>,
    /// The arithmetic [default: fp16, or w8a16 on a chip that has none]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// Write the results to this file too, as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    pub place: Where,
}
