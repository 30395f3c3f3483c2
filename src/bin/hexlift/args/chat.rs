//! The flags of `llm chat`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, value_parser};
use hexlift::{ChatOptions, OnDevice, Result};

use super::{decoding::DecodingFlags, device::Where};

#[derive(Args)]
#[command(group = clap::ArgGroup::new("on_device")
    .args(["soc", "libs", "runner", "timeout", "no_check"]).multiple(true).requires("device"))]
pub struct Chat {
    /// The bundle's folder, made by any tool
    bundle: PathBuf,
    /// What to say [default: each line of standard input in turn]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A system message to put first
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// The most tokens of an answer [default: what the context has room for]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub max_tokens: Option<u32>,
    /// Have a model that reasons first, such as Qwen 3 or SmolLM3, answer at once
    #[arg(long, alias = "no-think")]
    no_thinking: bool,
    #[command(flatten)]
    place: Where,
    /// How long an answer may take on a device [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Run even if `check` finds an error
    #[arg(long)]
    no_check: bool,
    #[command(flatten)]
    decoding: DecodingFlags,
}

impl Chat {
    pub fn options(&self) -> Result<ChatOptions> {
        let mut options = ChatOptions::new(&self.bundle);
        let mut device = OnDevice::new(self.place.target()?);
        device.check = !self.no_check;
        device.timeout = self
            .timeout
            .map_or(device.timeout, |seconds| Duration::from_secs(seconds.into()));
        options.device = device.target.device.is_some().then_some(device);
        (options.decoding, options.thinking) = (self.decoding.decoding(), self.no_thinking.then_some(false));
        Ok(options)
    }
}
