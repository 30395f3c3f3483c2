//! A model, whatever form its weights have.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use hexlift_compiler::{BlockSize, Program};
use hexlift_diag::{Code, Error, Finding, Hint, Result};
use hexlift_target::Soc;
use hexlift_tensor::Encoding;
use serde_json::{Map, Value};

use crate::{
    Adapter, Config, Corpus, Cut, Decoding, HiddenStates, Shape, TestCall, Tokenizer,
    checkpoint::{ADAPTER_CONFIG, Checkpoint},
    decoder::Decoder,
    export::Export,
    files::{read_json, read_optional_json, unreadable},
    gguf,
    states::Trace,
};

/// A Hugging Face folder, a GGUF file, or an AIMET export with the same `config.json` and tokenizer.
#[non_exhaustive]
pub struct Model {
    /// The architecture.
    pub config: Config,
    /// The tokenizer.
    pub tokenizer: Tokenizer,
    /// The EOS tokens, which end an answer.
    pub end_tokens: Vec<u32>,
    /// The sampler that its makers advise.
    pub decoding: Decoding,
    /// Warnings about its files.
    pub findings: Vec<Finding>,
    weights: Weights,
}

/// All of a model but its weights.
pub struct Description {
    config: Config,
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    decoding: Decoding,
    findings: Vec<Finding>,
}

impl Description {
    /// Reads and checks the small files of a folder. An adapter that has a tokenizer was trained with that one.
    pub fn load(folder: &Path, adapter: Option<&Adapter>) -> Result<Self> {
        const CONFIG: &str = "config.json";
        const GENERATION: &str = "generation_config.json";
        if !folder.join(CONFIG).exists() {
            return Err(no_model_in(folder));
        }
        let config = Config::load(folder)?;
        let tokenizer = Tokenizer::load(adapter.and_then(Adapter::tokenizer_folder).unwrap_or(folder))?;
        let generation = read_optional_json(&folder.join(GENERATION))?;
        let files = [(GENERATION, &generation), (CONFIG, &read_json(&folder.join(CONFIG))?)];
        Self::new(config, tokenizer, &files)
    }

    /// `files` are the names and contents of those that list EOS tokens. The first also has the sampler's settings.
    pub(crate) fn new(config: Config, tokenizer: Tokenizer, files: &[(&str, &Map<String, Value>)]) -> Result<Self> {
        let (decoding, warning) = Decoding::published(files[0].0, files[0].1)?;
        Ok(Self {
            end_tokens: tokenizer.end_tokens(&config, files)?,
            config,
            tokenizer,
            decoding,
            findings: Vec::from_iter(warning),
        })
    }
}

fn no_model_in(path: &Path) -> Error {
    if path.join(ADAPTER_CONFIG).exists() {
        return unreadable(path, "is a LoRA adapter, and no whole model", Hint::PassAsAdapter);
    }
    let what = if path.is_dir() {
        "has no config.json"
    } else {
        "is not a folder, nor a file"
    };
    let fix =
        "Pass a hub id, a GGUF file, or the model's folder with config.json, tokenizer.json and the safetensors files.";
    unreadable(path, what, fix)
}

enum Weights {
    Checkpoint(Box<Decoder>),
    Export(Export),
}

/// How to make the parts.
pub struct PartOptions<'a> {
    /// The chip.
    pub soc: &'static Soc,
    /// The bit width of the layers' weights: 4 or 8. An export has its own.
    pub bits: u8,
    /// How many 4-bit weights share a scale. `None` is all of an output channel.
    pub block_size: Option<BlockSize>,
    /// The graphs of each part, the one with the shortest sequence length last.
    pub shapes: &'a [Shape],
    /// The calibration and evaluation sets.
    pub corpus: &'a Corpus,
}

/// A part that is ready to be compiled.
#[non_exhaustive]
pub struct Part {
    /// A program for each shape.
    pub graphs: Vec<Program>,
    /// The input of the next part.
    pub states: HiddenStates,
    /// A call to test it with, if there is an evaluation set.
    pub test_call: Option<TestCall>,
    /// Warnings and notes.
    pub findings: Vec<Finding>,
}

impl Part {
    pub(crate) fn new(
        config: &Config,
        options: &PartOptions,
        graphs: Vec<Program>,
        states: HiddenStates,
        trace: Option<Trace>,
    ) -> Result<Self> {
        let last = graphs.len() - 1;
        let test_call = trace
            .map(|trace| trace.test_call(config, options.shapes[last], &graphs[last]))
            .transpose()?;
        Ok(Self {
            graphs,
            states,
            test_call,
            findings: Vec::new(),
        })
    }
}

impl Model {
    /// Opens and checks a folder or a GGUF file. Of the weights, only the names and shapes are read.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, None)
    }

    /// The same, with an adapter to merge into the weights.
    pub fn open_with(path: &Path, adapter: Option<Adapter>) -> Result<Self> {
        let decoder = |config: &Config, mut checkpoint: Checkpoint, adapter: Option<Adapter>| {
            if let Some(adapter) = adapter {
                checkpoint.merge(adapter, config.ties_embeddings)?;
            }
            Decoder::new(config.clone(), checkpoint).map(|decoder| Weights::Checkpoint(decoder.into()))
        };
        let (weights, description) = if let Some(file) = gguf::find(path)? {
            let (description, checkpoint) = gguf::open(&file, adapter.as_ref())?;
            (decoder(&description.config, checkpoint, adapter)?, description)
        } else {
            let description = Description::load(path, adapter.as_ref())?;
            let weights = match Export::find(path, &description.config)? {
                Some(_) if adapter.is_some() => {
                    let message =
                        "an adapter cannot be merged into an export, whose encodings are those of its own weights";
                    return Err(Error::bad_input(
                        Code::Usage,
                        message,
                        "Build from the Hugging Face folder.",
                    ));
                }
                Some(export) => Weights::Export(export),
                None => decoder(&description.config, Checkpoint::open(path)?, adapter)?,
            };
            (weights, description)
        };
        Ok(Self {
            config: description.config,
            tokenizer: description.tokenizer,
            end_tokens: description.end_tokens,
            decoding: description.decoding,
            findings: description.findings,
            weights,
        })
    }

    /// The files that hold the weights.
    pub fn files(&self) -> Vec<PathBuf> {
        match &self.weights {
            Weights::Checkpoint(decoder) => decoder.checkpoint.files(),
            Weights::Export(export) => export.files(),
        }
    }

    /// A finding if the file's weights have been rounded once already, and are now rounded to `bits`.
    ///
    /// The NPU has float scales for blocks only beside fp16 activations, so a bundle cannot keep ggml's blocks.
    pub fn second_rounding(&self, bits: u8) -> Option<Finding> {
        let Weights::Checkpoint(decoder) = &self.weights else {
            return None;
        };
        let types = decoder.checkpoint.block_types();
        let is_coarse = types.iter().any(|&name| name != "Q8_0");
        let message = format!(
            "the file's {} weights are rounded again, to {bits} bits, and verification measures only that second loss",
            Vec::from_iter(types.iter().copied()).join(", ")
        );
        let fix = "For the least loss, build from the model's safetensors, or from a GGUF file in F16 or BF16.";
        let finding = if is_coarse && bits < 8 {
            Finding::warning
        } else {
            Finding::note
        };
        (!types.is_empty()).then(|| finding(Code::WeightsRoundedAgain, message, fix))
    }

    /// The graphs of an export, whose shapes and encodings are fixed. Any other model has to be calibrated.
    pub fn exported_shapes(&self) -> Option<Vec<Shape>> {
        if let Weights::Export(export) = &self.weights {
            Some(export.shapes())
        } else {
            None
        }
    }

    /// Makes the second of the [`Self::blocks`] take its input from Genie's table, in place of the first.
    pub fn use_table(&mut self) {
        if let Weights::Checkpoint(decoder) = &mut self.weights {
            decoder.has_table = true;
        }
    }

    /// Writes that table, if it is in use. Returns its encoding, and the input of the first part.
    pub fn write_embedding(&self, corpus: &Corpus, table: &mut dyn Write) -> Result<Option<(Encoding, HiddenStates)>> {
        match &self.weights {
            Weights::Checkpoint(decoder) if decoder.has_table => decoder.write_embedding(corpus, table).map(Some),
            _ => Ok(None),
        }
    }

    /// The pieces between which the model can be cut.
    pub fn blocks(&self, bits: u8) -> Vec<Cut> {
        match &self.weights {
            Weights::Checkpoint(decoder) => decoder.cuts(bits),
            Weights::Export(export) => export.cuts(),
        }
    }

    /// Quantizes some blocks. `on_block` is called with the number that are done.
    pub fn make_part(
        &self,
        cut: &Cut,
        options: &PartOptions,
        states: HiddenStates,
        on_block: &dyn Fn(usize),
    ) -> Result<Part> {
        match &self.weights {
            Weights::Checkpoint(decoder) => decoder.make_part(cut, options, states, on_block),
            Weights::Export(export) => export.make_part(&self.config, cut, options, states),
        }
    }
}
