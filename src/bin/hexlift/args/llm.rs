//! The flags of `llm build`.

use std::{num::ParseIntError, path::PathBuf};

use clap::{Args, Subcommand, value_parser};
use hexlift::{BlockSize, LlmOptions, Precision, Result, Session, Soc};

use super::{
    chat::Chat,
    decoding::DecodingFlags,
    values::{parse_bytes, parse_decibels},
};

#[derive(Subcommand)]
pub enum LlmCommand {
    /// Quantize and compile a language model into a bundle for Genie
    Build(Build),
    /// Talk to a bundle through Genie, on the emulator or a device
    Chat(Chat),
}

#[derive(Args)]
pub struct Build {
    /// A Hugging Face folder or hub id, a GGUF file, or an AIMET export with config.json and the tokenizer
    #[arg(value_name = "SOURCE")]
    model: PathBuf,
    /// A LoRA adapter to merge into the weights: the folder that PEFT saved, or its hub id
    #[arg(long, visible_alias = "lora", value_name = "FOLDER")]
    adapter: Option<PathBuf>,
    /// The chip, by part number or name: SM8750, "8 Elite"
    #[arg(long, required_unless_present = "device")]
    soc: Option<String>,
    /// Take the chip from adb, adb:SERIAL or ssh:HOST, and compare its memory with what the bundle needs
    #[arg(long)]
    device: Option<String>,
    /// The folder to write. An interrupted build goes on from BUNDLE.partial
    #[arg(short, long, value_name = "BUNDLE")]
    output: PathBuf,
    /// w8a16 or w4a16 [default: w8a16 up to two billion weights, and else w4a16]
    #[arg(long)]
    precision: Option<Precision>,
    /// How many 4-bit weights share a scale: 16, 32, 64, 128 or 256
    #[arg(long, value_name = "N", default_value = "16")]
    block_size: BlockSize,
    /// Give 4-bit weights one scale for each channel, in place of blocks. They are faster, and lose twice as much
    #[arg(long, conflicts_with = "block_size")]
    per_channel: bool,
    /// The most tokens of a conversation. With several, as in 512,4096, short conversations are faster [default: 4096, or the model's limit]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = parse_length)]
    context: Vec<usize>,
    /// Cut the parts so that the build takes no more than this, as in 6GB [default: half of the computer's memory, if that is enough]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    max_memory: Option<u64>,
    /// The text to calibrate on [default: hexlift's own]
    #[arg(long, value_name = "TEXT_FILE")]
    calibration: Option<PathBuf>,
    /// The most tokens to calibrate on [default: 4096]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(64..=1 << 20))]
    calibration_tokens: Option<u32>,
    /// Store the weights once for each graph. That doubles the size, and lets the emulator run the bundle
    #[arg(long)]
    no_share: bool,
    /// Do not compare the result with the float model
    #[arg(long, conflicts_with_all = ["verify_by_part", "evaluate", "min_snr"])]
    no_verify: bool,
    /// Run each part alone on the emulator, as for a large model, in place of the whole in Genie
    #[arg(long)]
    verify_by_part: bool,
    /// The text on which logits and perplexity are compared, up to 32,768 tokens [default: a paragraph of hexlift's own]
    #[arg(long, value_name = "TEXT_FILE")]
    evaluate: Option<PathBuf>,
    /// The least signal-to-noise ratio of the logits, in decibels [default: 18 for w8a16, 6 for w4a16]
    #[arg(long, value_name = "DB", value_parser = parse_decibels)]
    min_snr: Option<f64>,
    #[command(flatten)]
    decoding: DecodingFlags,
}

fn parse_length(text: &str) -> Result<usize, ParseIntError> {
    text.trim().parse()
}

impl Build {
    pub fn options(&self, session: &Session) -> Result<LlmOptions> {
        let soc = match &self.soc {
            Some(name) => Soc::find(name)?,
            None => session.soc_of_device(self.device.as_deref().unwrap_or_default())?,
        };
        let mut options = LlmOptions::new(&self.model, soc, &self.output);
        options.device.clone_from(&self.device);
        (options.precision, options.max_memory) = (self.precision, self.max_memory);
        options.shorter_contexts.clone_from(&self.context);
        options.shorter_contexts.sort_unstable();
        options.context = options.shorter_contexts.pop();
        (options.calibration, options.evaluate) = (self.calibration.clone(), self.evaluate.clone());
        options.block_size = (!self.per_channel).then_some(self.block_size);
        options.calibration_tokens = self.calibration_tokens.map(|tokens| tokens as usize);
        (options.share_weights, options.verify) = (!self.no_share, !self.no_verify);
        (options.verify_by_part, options.min_snr_db) = (self.verify_by_part, self.min_snr);
        (options.adapter, options.decoding) = (self.adapter.clone(), self.decoding.decoding());
        Ok(options)
    }
}
