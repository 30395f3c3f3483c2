//! A model that AIMET exported: ONNX files that follow Genie's contract, and their encodings.
//!
//! There is a chain of files for each sequence length. A file is a part, or is cut further if it is too large.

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
    contract::{LOGITS, concat_padded, contract_violation, feed, sort_outputs, token_axis},
    states::Trace,
};

pub(crate) struct Export {
    /// One chain for each sequence length, the longest first.
    chains: Vec<Chain>,
    segments: Vec<Segment>,
}

impl Export {
    /// Returns `None` unless the folder, or one inside it, has a file of encodings.
    pub fn find(folder: &Path, config: &Config) -> Result<Option<Self>> {
        let Some(chains) = Chain::all_in(folder, config)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            segments: segments::of(&chains),
            chains,
        }))
    }

    pub fn files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::from_iter(
            self.chains
                .iter()
                .flat_map(|chain| &chain.files)
                .flat_map(|file| file.paths()),
        );
        paths.sort();
        paths.dedup();
        paths
    }

    pub fn shapes(&self) -> Vec<Shape> {
        self.chains.iter().map(|chain| chain.shape).collect()
    }

    pub fn cuts(&self) -> Vec<Cut> {
        self.segments.iter().map(|segment| segment.cut.clone()).collect()
    }

    pub fn make_part(&self, config: &Config, cut: &Cut, options: &PartOptions, before: HiddenStates) -> Result<Part> {
        let first = &self.segments[cut.blocks.start];
        let last = &self.segments[cut.blocks.end - 1];
        let mut settings = QuantizeSettings::default();
        settings.quantized_io = true;
        let mut graphs = Vec::new();
        let mut reference = None;
        let mut findings = Vec::new();
        for chain in &self.chains {
            let (model, encodings) = chain.part(config, first, last);
            let imported = onnx::import(&model, &InputShapes::default(), &encodings.imported())?;
            let setup = QuantizeSetup::new(&imported, &settings, encodings, false)?;
            let optimized = optimize(&imported, &setup.pass_options(PassOptions::default()));
            let quantized = Quantizer::new(optimized, &setup)?.quantize(options.soc)?;
            if reference.is_none() {
                reference = Some(onnx::import(
                    &model,
                    &InputShapes::default(),
                    &NamedEncodings::default(),
                )?);
                findings = quantized.findings;
            }
            graphs.push(quantized.program);
        }

        let reference = reference.expect("there is a chain");
        let shape = self.chains[0].shape;
        let mut states = HiddenStates::default();
        let mut first_trace = None;
        for (window, tokens) in options.corpus.evaluation.iter().enumerate() {
            let float = run(config, shape, &reference.graph, &before.floats[window], |inputs| {
                reference.run(inputs)
            })?
            .output;
            let trace = run(config, shape, graphs[0].graph(), &before.simulated[window], |inputs| {
                graphs[0].simulate(inputs)
            })?;
            if last.output == LOGITS {
                states.add_score(Score::of(tokens, [&float, &trace.output]));
            } else {
                states.floats.push(float);
                states.simulated.push(trace.output.clone());
            }
            first_trace.get_or_insert(trace);
        }
        Ok(Part {
            findings,
            ..Part::new(config, options, graphs, states, first_trace)?
        })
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
    let given = window.shape()[1];
    let per_call = shape.tokens;
    let length = given
        .next_multiple_of(per_call)
        .min(shape.context / per_call * per_call);
    let input = concat_padded(&window.slice(1, 0, 1, given.min(length)), None, 1, length).cast(window.dtype());
    let mut output = None;
    let mut cache = Tensors::new();
    for cached in (0..length).step_by(per_call) {
        let inputs = feed(
            graph,
            &input.slice(1, cached, 1, per_call),
            &shape.positions(config, cached),
            &cache,
        )?;
        let (state, new) = sort_outputs(graph, call(&inputs)?);
        if !matches!(*state.shape(), [1, found, _] if found == per_call) {
            return Err(contract_violation(format!(
                "a part ends in a tensor of shape {:?}, not [1, {per_call}, N]",
                state.shape()
            )));
        }
        let append = |old: Option<&Tensor>, new: &Tensor, axis| {
            old.map_or_else(
                || new.cast(DType::Float32),
                |old| concat_padded(old, Some(new), axis, cached + per_call),
            )
        };
        output = Some(append(output.as_ref(), &state, 1));
        cache = new
            .iter()
            .map(|(name, new)| (name.clone(), append(cache.get(name), new, token_axis(name))))
            .collect();
    }
    Ok(Trace {
        input,
        output: output.expect("there was a call"),
        cache,
    })
}
