//! Takes the streams through a part, a block at a time, and puts its graphs together.

use std::slice;

use hexlift_compiler::{Parameters, Program, in_parallel};
use hexlift_diag::Result;
use hexlift_tensor::Tensor;

use super::{Block, Decoder, Tuning};
use crate::{
    Cut, Part, Recipe, Score, Shape, Streams, Tensors,
    contract::{feed, sort_outputs},
    streams::Passage,
};

/// A whole window in one call. A cache cannot be empty, so it has one position, which is masked.
fn whole(window: &Tensor) -> Shape {
    Shape { rows: window.shape()[1], context: window.shape()[1] + 1 }
}

impl Decoder {
    pub fn make_part(
        &self,
        cut: &Cut,
        recipe: &Recipe,
        mut streams: Streams,
        on_block: &dyn Fn(usize),
    ) -> Result<Part> {
        if cut.blocks.start == 0 {
            return self.make_embedding(recipe, streams);
        }
        let (mut parameters, mut blocks) = (Parameters::default(), Vec::new());
        let start = |input: &Tensor| Passage { input: input.clone(), output: input.clone(), cache: Tensors::new() };
        let mut passage = streams.simulated.first().map(start);
        for index in cut.blocks.clone() {
            let (block, rounded) = self.calibrate(index, recipe, &mut streams)?;
            if let Some(passage) = &mut passage {
                self.try_out(index, (&block, &rounded), recipe, &mut streams, passage)?;
            }
            parameters.extend(rounded);
            blocks.push(block);
            on_block(blocks.len());
        }
        let graph = |&shape: &Shape| self.network(cut.blocks.start, &blocks, &parameters, shape)?.quantize(recipe.soc);
        let graphs = recipe.shapes.iter().map(graph).collect::<Result<_>>()?;
        Part::new(&self.config, recipe, graphs, streams, passage)
    }

    fn calibrate(&self, index: usize, recipe: &Recipe, streams: &mut Streams) -> Result<(Block, Parameters)> {
        let (samples, mut floats) = (std::mem::take(&mut streams.calibration), Parameters::default());
        streams.scale.into_iter().for_each(|scale| floats.set_scale(&self.result_name(index - 1), scale));
        let block = self.load(index, Some(Tuning { samples: &samples, bits: recipe.bits }), &mut floats)?;
        let network = || self.network(index, slice::from_ref(&block), &floats, whole(&samples[0]));
        let (program, positions) = (network()?.into_floats()?, whole(&samples[0]).positions(&self.config, 0));
        let load = |window: usize| feed(&program, &samples[window], &positions, &Tensors::new());
        // The logits are large, and nothing reads them.
        let keep = |outputs| streams.calibration.extend((!block.is_head()).then(|| sort_outputs(&program, outputs).0));
        let rounded = network()?.calibrate(recipe.soc, samples.len(), load, keep)?;
        streams.scale = rounded.scale(&self.result_name(index));
        Ok((block, rounded))
    }

    /// Runs the trial text through the block as it was published and as it was rounded.
    fn try_out(
        &self,
        index: usize,
        (block, rounded): (&Block, &Parameters),
        recipe: &Recipe,
        streams: &mut Streams,
        passage: &mut Passage,
    ) -> Result<()> {
        let (shape, mut plain) = (whole(&streams.floats[0]), Parameters::default());
        let published = self.load(index, None, &mut plain)?;
        let reference = self.network(index, &[published], &plain, shape)?.into_floats()?;
        let quantized = self.network(index, slice::from_ref(block), rounded, shape)?.quantize(recipe.soc)?;
        let positions = shape.positions(&self.config, 0);
        let run = |program: &Program, stream: &Tensor| -> Result<_> {
            Ok(sort_outputs(program, program.simulate(&feed(program, stream, &positions, &Tensors::new())?)?))
        };
        let of_window = |&window: &usize| -> Result<_> {
            let float = run(&reference, &streams.floats[window])?.0;
            let (simulated, cache) = run(&quantized, &streams.simulated[window])?;
            let score = block.is_head().then(|| Score::of(&recipe.corpus.trial[window], [&float, &simulated]));
            let first = (window == 0).then(|| (simulated.clone(), cache));
            Ok((score.ok_or((float, simulated)), first))
        };
        let results = in_parallel(&Vec::from_iter(0..streams.floats.len()), of_window);
        (streams.floats, streams.simulated) = Default::default();
        for result in results {
            let (outcome, first) = result?;
            match outcome {
                Ok(score) => streams.score = streams.score.take().into_iter().chain([score]).reduce(Score::plus),
                Err((float, simulated)) => {
                    streams.floats.push(float);
                    streams.simulated.push(simulated);
                }
            }
            if let Some((output, cache)) = first {
                passage.output = output;
                passage.cache.extend(cache);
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
