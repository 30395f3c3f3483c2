//! A model's folder, whatever form its weights have.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use hexlift_compiler::{BlockSize, Program};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_target::Soc;
use hexlift_tensor::Encoding;

use crate::{
    Config, Corpus, Cut, HiddenStates, Shape, TestCall, Tokenizer, checkpoint::Checkpoint, config::already_quantized,
    decoder::Decoder, export::Export, states::Trace,
};

/// A Hugging Face folder, or an AIMET export with the same `config.json` and tokenizer.
#[non_exhaustive]
pub struct Model {
    /// The architecture.
    pub config: Config,
    /// The tokenizer.
    pub tokenizer: Tokenizer,
    /// The EOS tokens, which end an answer.
    pub end_tokens: Vec<u32>,
    weights: Weights,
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
    /// Opens and checks a folder. Of the weights, only the names and shapes are read.
    pub fn open(folder: &Path) -> Result<Self> {
        let is_gguf = |path: &Path| {
            path.extension()
                .is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
        };
        let fix = "Pass the model's folder, with config.json, tokenizer.json and the safetensors files.";
        let entries = fs_err::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let files: Vec<PathBuf> = entries.chain([folder.to_owned()]).collect();
        let has_checkpoint = files
            .iter()
            .any(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
        if let Some(file) = files.iter().find(|file| is_gguf(file))
            && !has_checkpoint
        {
            return Err(already_quantized(&format!("`{}` is a GGUF file", file.display())));
        }
        if !folder.join("config.json").exists() {
            let what = if folder.is_dir() {
                "has no config.json"
            } else {
                "is not a folder"
            };
            return Err(Error::bad_input(
                Code::ModelUnreadable,
                format!("`{}` {what}", folder.display()),
                fix,
            ));
        }
        let config = Config::load(folder)?;
        let tokenizer = Tokenizer::load(folder)?;
        let weights = match Export::find(folder, &config)? {
            Some(export) => Weights::Export(export),
            None => Weights::Checkpoint(Decoder::new(config.clone(), Checkpoint::open(folder)?)?.into()),
        };
        Ok(Self {
            end_tokens: tokenizer.end_tokens(&config)?,
            config,
            tokenizer,
            weights,
        })
    }

    /// The files that hold the weights.
    pub fn files(&self) -> Vec<PathBuf> {
        match &self.weights {
            Weights::Checkpoint(decoder) => decoder.checkpoint.files.clone(),
            Weights::Export(export) => export.files(),
        }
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
