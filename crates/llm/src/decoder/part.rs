//! Takes the hidden states through a part, a block at a time, and puts its graphs together.

use std::slice;

use hexlift_compiler::Sample;
use hexlift_diag::Result;
use hexlift_tensor::Tensor;
use rayon::prelude::*;

use super::{
    Block, BlockKind, Decoder, Outputs, Step, Transform,
    graph::{BlockOutputs, Calibration},
    parameters::Parameters,
    stream::{Carried, are_worth_carrying, updates_name},
};
use crate::{Cut, HiddenStates, Part, PartOptions, Score, Shape, Tensors, contract::feed, states::Trace};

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
    step: Step,
    parameters: Parameters,
    /// The sum of the updates after it, if it has one.
    updates: HiddenStates,
}

/// What a block makes of one window of the evaluation text.
#[derive(Default)]
struct Evaluated {
    /// The block's result as it was published and as it was quantized. The head has a score in their place, since its
    /// logits are large.
    states: Option<(Tensor, Tensor)>,
    score: Option<Score>,
    /// The sum of the updates in the simulation.
    updates: Option<Tensor>,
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
        let mut steps = Vec::new();
        let start = |input: &Tensor| Trace {
            input: input.clone(),
            output: input.clone(),
            cache: Tensors::new(),
        };
        let mut trace = states.simulated.first().map(start);
        let mut carried: Option<Carried> = None;
        for index in cut.blocks.clone() {
            let before = states.clone();
            let mut calibrated = self.calibrate(index, options, &mut states, carried.as_ref())?;
            if let Some(trace) = &mut trace {
                self.evaluate(&mut calibrated, options, &mut states, carried.as_ref(), trace)?;
            }
            let (base_index, base) = carried.map_or((index - 1, before), |carried| (carried.base_index, carried.base));
            let goes_on = are_worth_carrying(&calibrated.updates.calibration, &states.calibration)
                && BlockKind::at(index + 1, &self.config) != BlockKind::Head;
            carried = goes_on.then_some(Carried {
                base_index,
                base,
                updates: calibrated.updates,
            });
            parameters.extend(calibrated.parameters);
            steps.push(calibrated.step);
            on_block(steps.len());
        }
        let mut programs = Vec::new();
        for &shape in options.shapes {
            let graph = self.graph(cut.blocks.start, &steps, &parameters, shape, Outputs::Hidden)?;
            programs.push(graph.quantize(options.soc)?);
        }
        Part::new(&self.config, options, programs, states, trace)
    }

    /// The positions of a window, with the two terms that are carried into a block. `pick` takes that window's.
    fn side_inputs(
        &self,
        index: usize,
        positions: &Tensors,
        carried: Option<&Carried>,
        pick: impl Fn(&HiddenStates) -> Tensor,
    ) -> Tensors {
        let mut inputs = positions.clone();
        if let Some(carried) = carried {
            inputs.insert(self.result_name(carried.base_index), pick(&carried.base));
            inputs.insert(updates_name(index - 1), pick(&carried.updates));
        }
        inputs
    }

    fn calibrate(
        &self,
        index: usize,
        options: &PartOptions,
        states: &mut HiddenStates,
        carried: Option<&Carried>,
    ) -> Result<Calibrated> {
        let samples = std::mem::take(&mut states.calibration);
        let mut floats = Parameters::default();
        let mut given = vec![(self.result_name(index - 1), states.encoding)];
        if let Some(carried) = carried {
            given.push((self.result_name(carried.base_index), carried.base.encoding));
            given.push((updates_name(index - 1), carried.updates.encoding));
        }
        floats
            .encodings
            .extend(given.into_iter().filter_map(|(name, encoding)| Some((name, encoding?))));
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
        let step = Step {
            block,
            base_index: carried.map(|carried| carried.base_index),
        };
        let graph = self.graph(index, slice::from_ref(&step), &floats, shape, Outputs::HiddenAndUpdates)?;

        let ports = graph.ir.clone();
        let positions = shape.positions(&self.config, 0);
        let load = |window: usize| {
            let side = self.side_inputs(index, &positions, carried, |states| states.calibration[window].clone());
            let inputs = feed(&ports, &samples[window], &side, &Tensors::new())?;
            Ok(Sample {
                name: format!("window {} of the calibration text", window + 1),
                inputs,
            })
        };
        let Calibration {
            parameters,
            states: results,
            updates,
        } = graph.calibrate(options, samples.len(), &load)?;
        states.calibration = results;
        states.encoding = parameters.encodings.get(&self.result_name(index)).copied();
        let updates = HiddenStates {
            calibration: updates,
            encoding: parameters.encodings.get(&updates_name(index)).copied(),
            ..HiddenStates::default()
        };
        Ok(Calibrated {
            index,
            step,
            parameters,
            updates,
        })
    }

    /// Runs the evaluation text through the block as it was published and as it was quantized.
    fn evaluate(
        &self,
        calibrated: &mut Calibrated,
        options: &PartOptions,
        states: &mut HiddenStates,
        carried: Option<&Carried>,
        trace: &mut Trace,
    ) -> Result<()> {
        let Calibrated {
            index,
            step,
            parameters,
            updates,
        } = calibrated;
        let shape = whole(&states.floats[0]);
        let mut published = Parameters::default();
        let published_step = Step {
            block: self.load(*index, None, &mut published)?,
            base_index: None,
        };
        let reference = self
            .graph(*index, &[published_step], &published, shape, Outputs::Hidden)?
            .into_float_graph();
        let program = self
            .graph(
                *index,
                slice::from_ref(step),
                parameters,
                shape,
                Outputs::HiddenAndUpdates,
            )?
            .quantize(options.soc)?;
        let positions = shape.positions(&self.config, 0);

        let of_window = |window: usize| -> Result<Evaluated> {
            let inputs = feed(&reference, &states.floats[window], &positions, &Tensors::new())?;
            let float = BlockOutputs::of(&reference, reference.run(&inputs)?).hidden;
            let side = self.side_inputs(*index, &positions, carried, |states| states.simulated[window].clone());
            let inputs = feed(program.graph(), &states.simulated[window], &side, &Tensors::new())?;
            let BlockOutputs {
                hidden: simulated,
                updates,
                cache,
            } = BlockOutputs::of(program.graph(), program.simulate(&inputs)?);
            let mut evaluated = Evaluated {
                updates,
                ..Evaluated::default()
            };
            if window == 0 {
                evaluated.traced = Some((simulated.clone(), cache));
            }
            if step.block.is_head() {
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
            updates.simulated.extend(window.updates);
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
