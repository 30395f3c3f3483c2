//! A model that AIMET exported: ONNX files that follow Genie's contract, and their encodings.
//!
//! There is a chain of files for each number of rows. A file is a part, or is cut further if it is too large.

mod chain;
mod segments;

use std::path::{Path, PathBuf};

use hexlift_compiler::{PassOptions, QuantizeSettings, QuantizeSetup, Quantizer, optimize};
use hexlift_diag::Result;
use hexlift_frontend::onnx::{self, InputShapes};
use hexlift_ir::{Graph, encodings::NamedEncodings};
use hexlift_tensor::{DType, Tensor};

use self::{chain::Chain, segments::Segment};
use crate::{
    Config, Cut, HiddenStates, Part, PartOptions, Score, Shape, Tensors,
    contract::{LOGITS, broken, feed, joined, sort_outputs, token_axis},
    states::Trace,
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

    pub fn make_part(&self, config: &Config, cut: &Cut, options: &PartOptions, before: HiddenStates) -> Result<Part> {
        let (first, last) = (&self.segments[cut.blocks.start], &self.segments[cut.blocks.end - 1]);
        let mut settings = QuantizeSettings::default();
        settings.quantized_io = true;
        let (mut graphs, mut reference, mut findings) = (Vec::new(), None, Vec::new());
        for chain in &self.chains {
            let (model, encodings) = chain.part(config, first, last);
            let imported = onnx::import(&model, &InputShapes::default(), &encodings.imported())?;
            let setup = QuantizeSetup::new(&imported, &settings, encodings, false)?;
            let optimized = optimize(&imported, &setup.pass_options(PassOptions::default()));
            let quantized = Quantizer::new(optimized, &setup)?.quantize(options.soc)?;
            if reference.is_none() {
                reference = Some(onnx::import(&model, &InputShapes::default(), &NamedEncodings::default())?);
                findings = quantized.findings;
            }
            graphs.push(quantized.program);
        }

        let (reference, shape) = (reference.expect("there is a chain"), self.chains[0].shape);
        let (mut states, mut first_trace) = (HiddenStates::default(), None);
        for ((float, simulated), tokens) in before.floats.iter().zip(&before.simulated).zip(&options.corpus.evaluation)
        {
            let float = run(config, shape, &reference.graph, float, |inputs| reference.run(inputs))?.output;
            let trace = run(config, shape, graphs[0].graph(), simulated, |inputs| graphs[0].simulate(inputs))?;
            if last.output == LOGITS {
                states.add_score(Score::of(tokens, [&float, &trace.output]));
            } else {
                states.floats.push(float);
                states.simulated.push(trace.output.clone());
            }
            first_trace.get_or_insert(trace);
        }
        Ok(Part { findings, ..Part::new(config, options, graphs, states, first_trace)? })
    }
}

/// Passes a window through a graph as Genie does, a call at a time. The window is padded or cut to whole calls.
fn run(
    config: &Config,
    shape: Shape,
    graph: &Graph,
    window: &Tensor,
    call: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Trace> {
    let (given, rows) = (window.shape()[1], shape.tokens);
    let length = given.next_multiple_of(rows).min(shape.context / rows * rows);
    let input = joined(&window.slice(1, 0, 1, given.min(length)), None, 1, length).cast(window.dtype());
    let (mut output, mut cache) = (None::<Tensor>, Tensors::new());
    for cached in (0..length).step_by(rows) {
        let inputs = feed(graph, &input.slice(1, cached, 1, rows), &shape.positions(config, cached), &cache)?;
        let (state, new) = sort_outputs(graph, call(&inputs)?);
        if !matches!(*state.shape(), [1, found, _] if found == rows) {
            return Err(broken(format!("a part ends in a tensor of shape {:?}, not [1, {rows}, N]", state.shape())));
        }
        let append = |old: Option<&Tensor>, new: &Tensor, axis| {
            old.map_or_else(|| new.cast(DType::Float32), |old| joined(old, Some(new), axis, cached + rows))
        };
        output = Some(append(output.as_ref(), &state, 1));
        cache = new.iter().map(|(name, new)| (name.clone(), append(cache.get(name), new, token_axis(name)))).collect();
    }
    Ok(Trace { input, output: output.expect("there was a call"), cache })
}
