//! Takes the hidden states through a part, a block at a time, and puts its graphs together.

use std::slice;

use hexlift_compiler::Sample;
use hexlift_diag::Result;
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use super::{Block, Decoder, Transform, graph::Calibration, parameters::Parameters};
use crate::{
    Cut, HiddenStates, Part, PartOptions, Score, Shape, Tensors,
    contract::{feed, sort_outputs},
    states::Trace,
};

/// A whole window in one call. A cache cannot be empty, so it has one position, which is masked.
fn whole(window: &Tensor) -> Shape {
    Shape {
        tokens: window.shape()[1],
        context: window.shape()[1] + 1,
    }
}

/// Every eighth token of each window, from a place that moves on with the window. Only the range of the logits is
/// measured on them, and the head can have a fifth of all weights.
fn thinned(windows: &[Tensor]) -> Vec<Tensor> {
    const STEP: usize = 8;
    let thin =
        |(number, window): (usize, &Tensor)| window.slice(1, number % STEP, STEP as isize, window.shape()[1] / STEP);
    let kept: Vec<Tensor> = windows.iter().enumerate().map(thin).collect();
    // Products of few rows are slow, so the tokens are joined again. Samples must all have one shape.
    let together = (1..=STEP).rfind(|count| kept.len().is_multiple_of(*count)).unwrap_or(1);
    let join = |windows: &[Tensor]| {
        let shape = [1, together * windows[0].shape()[1], windows[0].shape()[2]];
        Tensor::from_f32(&shape, windows.iter().flat_map(Tensor::to_f32))
    };
    kept.chunks(together).map(join).collect()
}

/// A block whose activations have encodings and whose weights are quantized.
struct Calibrated {
    index: usize,
    block: Block,
    parameters: Parameters,
}

/// What a block makes of one window of the evaluation text.
#[derive(Default)]
struct Evaluated {
    /// The block's result as it was published and as it was quantized. The head has a score in their place, since its
    /// logits are large.
    states: Option<(Tensor, Tensor)>,
    score: Option<Score>,
    /// For the first window: the simulated result, and the new keys and values.
    traced: Option<(Tensor, Tensors)>,
}

impl Decoder {
    pub fn make_part(
        &self,
        cut: &Cut,
        options: &PartOptions,
        mut states: HiddenStates,
        on_block: &dyn Fn(usize),
    ) -> Result<Part> {
        if cut.blocks.start == 0 {
            return self.make_embedding(options, &states);
        }
        let mut parameters = Parameters::default();
        let mut blocks = Vec::new();
        let start = |input: &Tensor| Trace {
            input: input.clone(),
            output: input.clone(),
            cache: Tensors::new(),
        };
        let mut trace = states.simulated.first().map(start);
        for index in cut.blocks.clone() {
            let calibrated = self.calibrate(index, options, &mut states)?;
            if let Some(trace) = &mut trace {
                self.evaluate(&calibrated, options, &mut states, trace)?;
            }
            parameters.extend(calibrated.parameters);
            blocks.push(calibrated.block);
            on_block(blocks.len());
        }
        let mut programs = Vec::new();
        for &shape in options.shapes {
            programs.push(
                self.graph(cut.blocks.start, &blocks, &parameters, shape)?
                    .quantize(options.soc)?,
            );
        }
        Part::new(&self.config, options, programs, states, trace)
    }

    fn calibrate(&self, index: usize, options: &PartOptions, states: &mut HiddenStates) -> Result<Calibrated> {
        let samples = std::mem::take(&mut states.calibration);
        let mut floats = Parameters::default();
        if let Some(encoding) = states.encoding {
            floats.encodings.insert(self.result_name(index - 1), encoding);
        }
        let block = self.load(
            index,
            Some(Transform {
                samples: &samples,
                bits: options.bits,
            }),
            &mut floats,
        )?;
        let samples = if block.is_head() { thinned(&samples) } else { samples };
        let shape = whole(&samples[0]);
        let graph = self.graph(index, slice::from_ref(&block), &floats, shape)?;

        let ports = graph.ir.clone();
        let positions = shape.positions(&self.config, 0);
        let load = |window: usize| {
            let inputs = feed(&ports, &samples[window], &positions, &Tensors::new())?;
            Ok(Sample {
                name: format!("window {} of the calibration text", window + 1),
                inputs,
            })
        };
        let Calibration {
            parameters,
            states: results,
        } = graph.calibrate(options, samples.len(), &load)?;
        states.calibration = results;
        states.encoding = parameters.encodings.get(&self.result_name(index)).copied();
        Ok(Calibrated {
            index,
            block,
            parameters,
        })
    }

    /// Runs the evaluation text through the block as it was published and as it was quantized.
    fn evaluate(
        &self,
        calibrated: &Calibrated,
        options: &PartOptions,
        states: &mut HiddenStates,
        trace: &mut Trace,
    ) -> Result<()> {
        let Calibrated {
            index,
            block,
            parameters,
        } = calibrated;
        let shape = whole(&states.floats[0]);
        let mut published = Parameters::default();
        let published_block = self.load(*index, None, &mut published)?;
        let reference = self
            .graph(*index, &[published_block], &published, shape)?
            .into_float_graph();
        let program = self
            .graph(*index, slice::from_ref(block), parameters, shape)?
            .quantize(options.soc)?;
        let positions = shape.positions(&self.config, 0);

        let of_window = |window: usize| -> Result<Evaluated> {
            let inputs = feed(&reference, &states.floats[window], &positions, &Tensors::new())?;
            let (float, _) = sort_outputs(&reference, reference.run(&inputs)?);
            let inputs = feed(program.graph(), &states.simulated[window], &positions, &Tensors::new())?;
            let (simulated, cache) = sort_outputs(program.graph(), program.simulate(&inputs)?);
            let mut evaluated = Evaluated::default();
            if window == 0 {
                evaluated.traced = Some((simulated.clone(), cache));
            }
            if block.is_head() {
                evaluated.score = Some(Score::of(&options.corpus.evaluation[window], [&float, &simulated]));
            } else {
                evaluated.states = Some((float, simulated));
            }
            Ok(evaluated)
        };
        let windows: Vec<_> = (0..states.floats.len()).into_par_iter().map(of_window).collect();

        states.floats.clear();
        states.simulated.clear();
        for window in windows {
            let window = window?;
            if let Some((float, simulated)) = window.states {
                states.floats.push(float);
                states.simulated.push(simulated);
            }
            if let Some(score) = window.score {
                states.add_score(score);
            }
            if let Some((output, cache)) = window.traced {
                trace.output = output;
                trace.cache.extend(cache);
            }
        }
        Ok(())
    }
}

impl Block {
    fn is_head(&self) -> bool {
        matches!(self, Self::Head(_))
    }
}
