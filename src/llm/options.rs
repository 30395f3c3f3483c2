//! What `llm build` is asked for, and what it reports.

use std::path::PathBuf;

use hexlift_artifact::BundleManifest;
use hexlift_compiler::{BlockSize, Precision};
use hexlift_diag::Finding;
use hexlift_llm::Decoding;
use hexlift_target::Soc;
use serde::Serialize;

use super::{Forecast, GraphTime, LlmVerification};
use crate::toolchain::sdk::Sdk;

/// Which language model to build, and for which chip.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LlmOptions {
    /// A Hugging Face folder or hub id, a GGUF file, or an AIMET export.
    pub model: PathBuf,
    /// A LoRA adapter to merge into the weights: the folder that PEFT saved, or its hub id.
    pub adapter: Option<PathBuf>,
    /// Changes to the sampler that the model's makers advise.
    pub decoding: Decoding,
    /// The chip.
    pub soc: &'static Soc,
    /// A device with that chip, as `adb` or `ssh:HOST`, whose memory is compared with what the bundle needs.
    pub device: Option<String>,
    /// The folder to write.
    pub output: PathBuf,
    /// w8a16 or w4a16. The default is w8a16 up to two billion weights.
    pub precision: Option<Precision>,
    /// How many 4-bit weights share a scale. The default is 16. `None` is all of an output channel, which is faster.
    pub block_size: Option<BlockSize>,
    /// The context length in tokens. The default is 4096, or the model's limit.
    pub context: Option<usize>,
    /// Shorter context lengths that get graphs too. Genie decodes faster with those for as long as a conversation fits.
    pub shorter_contexts: Vec<usize>,
    /// The bytes that all processes together may take. The default is half of the computer's memory, if that is enough.
    pub max_memory: Option<u64>,
    /// A text to calibrate on, in place of hexlift's own.
    pub calibration: Option<PathBuf>,
    /// How many tokens of that text to use, at most. The default is 4096.
    pub calibration_tokens: Option<usize>,
    /// Whether the prefill and decode graphs of a part store their weights once. Then only a device can load the bundle.
    pub share_weights: bool,
    /// Whether to compare the result with the float model.
    pub verify: bool,
    /// Whether to run each part alone even if the model is small enough for Genie on the emulator.
    pub verify_by_part: bool,
    /// The evaluation set, a text to compare on in place of hexlift's own.
    pub evaluate: Option<PathBuf>,
    /// The minimum signal-to-noise ratio of the logits, in decibels. The default follows from the precision.
    pub min_snr_db: Option<f64>,
}

impl LlmOptions {
    /// The defaults: shared weights, verified.
    pub fn new(model: impl Into<PathBuf>, soc: &'static Soc, output: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            adapter: None,
            decoding: Decoding::default(),
            soc,
            output: output.into(),
            precision: None,
            block_size: Some(BlockSize::SMALLEST),
            device: None,
            context: None,
            shorter_contexts: Vec::new(),
            max_memory: None,
            calibration: None,
            calibration_tokens: None,
            share_weights: true,
            verify: true,
            verify_by_part: false,
            evaluate: None,
            min_snr_db: None,
        }
    }
}

/// What `llm build` made. Failing verification is not an error, so check [`Self::passed`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BuiltBundle {
    /// The folder: the one that was asked for or, if a check failed, that name with `.failed` added.
    pub path: PathBuf,
    /// What is in the bundle.
    pub manifest: BundleManifest,
    /// The longest context, in tokens.
    pub context: usize,
    /// Every context length that has graphs, in ascending order.
    pub contexts: Vec<usize>,
    /// Whether its graphs share weights.
    pub shares_weights: bool,
    /// How many parts an earlier run had finished.
    pub resumed_parts: usize,
    /// What the build was expected to take.
    pub forecast: Forecast,
    /// The simulated time of each prompt and token graph. It is empty unless the chip is one that Qualcomm simulates.
    pub simulated: Vec<GraphTime>,
    /// The comparison with the float model, unless it was turned off.
    pub verification: Option<LlmVerification>,
    /// The SDK that compiled it.
    pub sdk: Sdk,
    /// An error for each check that failed, then warnings.
    pub findings: Vec<Finding>,
}

impl BuiltBundle {
    /// False if a check failed.
    pub fn passed(&self) -> bool {
        !self.findings.iter().any(Finding::is_error)
    }
}
