//! A model that AIMET exported: ONNX files that follow Genie's contract, and their encodings.
//!
//! There is a chain of files for each number of rows. A file is a part, or is cut further if it is too large.

mod chain;
mod segments;

use std::path::{Path, PathBuf};

use hexlift_compiler::{InputShapes, Program, QuantizeSettings, Quantizer};
use hexlift_diag::{Error, ErrorKind, Result};
use hexlift_tensor::{DType, Tensor};

use self::{chain::Chain, segments::Segment};
use crate::{
    Config, Cut, Part, Recipe, Score, Shape, Streams, Tensors,
    contract::{LOGITS, broken, feed, joined, sort_outputs, token_axis},
    streams::Passage,
};

pub(crate) struct Export {
    /// The one with the most rows first.
    chains: Vec<Chain>,
    segments: Vec<Segment>,
}

impl Export {
    /// `None` unless the folder, or one inside it, has a file of encodings.
    pub fn find(folder: &Path, config: &Config) -> Result<Option<Self>> {
        let Some(chains) = Chain::all_in(folder, config)? else { return Ok(None) };
        Ok(Some(Self { segments: segments::of(&chains), chains }))
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let mut all = Vec::from_iter(self.chains.iter().flat_map(|chain| &chain.links).flat_map(|link| link.files()));
        all.sort();
        all.dedup();
        all
    }

    pub fn shapes(&self) -> Vec<Shape> {
        self.chains.iter().map(|chain| chain.shape).collect()
    }

    pub fn cuts(&self) -> Vec<Cut> {
        self.segments.iter().map(|segment| segment.cut.clone()).collect()
    }

    pub fn make_part(&self, config: &Config, cut: &Cut, recipe: &Recipe, before: Streams) -> Result<Part> {
        let (first, last) = (&self.segments[cut.blocks.start], &self.segments[cut.blocks.end - 1]);
        let mut settings = QuantizeSettings::default();
        settings.quantized_io = true;
        let (mut graphs, mut reference, mut findings) = (Vec::new(), None, Vec::new());
        for chain in &self.chains {
            let (model, encodings) = chain.part(config, first, last);
            let program = Program::import_encoded(&model, &InputShapes::default(), encodings)?;
            if !program.refusals().is_empty() {
                return Err(Error::new(ErrorKind::Refused, program.refusals().to_vec()));
            }
            let quantized = Quantizer::new(program, &settings, false)?.quantize(recipe.soc)?;
            if reference.is_none() {
                reference = Some(Program::import(&model, &InputShapes::default())?);
                findings = quantized.findings;
            }
            graphs.push(quantized.program);
        }

        let (reference, shape) = (reference.expect("there is a chain"), self.chains[0].shape);
        let (mut streams, mut first_passage) = (Streams::default(), None);
        for ((float, simulated), tokens) in before.floats.iter().zip(&before.simulated).zip(&recipe.corpus.trial) {
            let (float, passage) =
                (run(config, shape, &reference, float)?.output, run(config, shape, &graphs[0], simulated)?);
            if last.output == LOGITS {
                let score = Score::of(tokens, [&float, &passage.output]);
                streams.score = streams.score.into_iter().chain([score]).reduce(Score::plus);
            } else {
                streams.floats.push(float);
                streams.simulated.push(passage.output.clone());
            }
            first_passage.get_or_insert(passage);
        }
        Ok(Part { findings, ..Part::new(config, recipe, graphs, streams, first_passage)? })
    }
}

/// Passes a window through a graph as Genie does, a call at a time. The window is padded or cut to whole calls.
fn run(config: &Config, shape: Shape, program: &Program, window: &Tensor) -> Result<Passage> {
    let (given, rows) = (window.shape()[1], shape.rows);
    let length = given.next_multiple_of(rows).min(shape.context / rows * rows);
    let input = joined(&window.slice(1, 0, 1, given.min(length)), None, 1, length).cast(window.dtype());
    let (mut output, mut cache) = (None::<Tensor>, Tensors::new());
    for cached in (0..length).step_by(rows) {
        let inputs = feed(program, &input.slice(1, cached, 1, rows), &shape.positions(config, cached), &cache)?;
        let (stream, new) = sort_outputs(program, program.simulate(&inputs)?);
        if !matches!(*stream.shape(), [1, found, _] if found == rows) {
            return Err(broken(format!("a part ends in a tensor of shape {:?}, not [1, {rows}, N]", stream.shape())));
        }
        let append = |old: Option<&Tensor>, new: &Tensor, axis| {
            old.map_or_else(|| new.cast(DType::Float32), |old| joined(old, Some(new), axis, cached + rows))
        };
        output = Some(append(output.as_ref(), &stream, 1));
        cache = new.iter().map(|(name, new)| (name.clone(), append(cache.get(name), new, token_axis(name)))).collect();
    }
    Ok(Passage { input, output: output.expect("there was a call"), cache })
}
