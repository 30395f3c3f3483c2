//! The first part: a table of 16-bit rows.

use hexlift_compiler::{InputRole, Network, Parameters, Scale};
use hexlift_diag::Result;
use hexlift_tensor::{DType, Tensor, TensorType};

use super::{Decoder, EMBEDDING};
use crate::{Config, Part, Recipe, Shape, Streams, Tensors, contract::TOKENS, streams::Passage};

impl Decoder {
    pub(super) fn make_embedding(&self, recipe: &Recipe, before: Streams) -> Result<Part> {
        let (Config { vocabulary, hidden, .. }, name) = (&self.config, self.result_name(0));
        let (steps, scale) = self.table()?;
        let mut parameters = Parameters::default();
        parameters.add_table(&name, steps, scale);
        let graph = |shape: &Shape| {
            let (mut net, ty) = (Network::new(&parameters), TensorType::new(DType::Int32, [1, shape.rows]));
            let tokens = net.input(TOKENS, ty, InputRole::Index { count: *vocabulary })?;
            net.scope(EMBEDDING);
            let rows = net.lookup(&name, tokens)?;
            net.output(&name, rows);
            net.quantize(recipe.soc)
        };
        let graphs = recipe.shapes.iter().map(graph).collect::<Result<Vec<_>>>()?;

        let table = self.checkpoint.tensor(&format!("{EMBEDDING}.weight"))?;
        let embed = |tokens: &Tensor, is_rotated: bool| {
            let rows = tokens.to_i64().into_iter().flat_map(|token| table.slice(0, token as usize, 1, 1).to_f32());
            let mut values: Vec<f32> = rows.collect();
            if is_rotated {
                self.rotation.apply(&mut values);
            }
            Tensor::from_vec(&[1, tokens.shape()[1], *hidden], values)
        };
        let streams = Streams {
            calibration: before.calibration.iter().map(|tokens| embed(tokens, true)).collect(),
            floats: before.floats.iter().map(|tokens| embed(tokens, false)).collect(),
            simulated: before.simulated.iter().map(|tokens| scale.round(&embed(tokens, true))).collect(),
            scale: Some(scale),
            score: None,
        };
        let ends = before.simulated.into_iter().zip(streams.simulated.clone()).next();
        let passage = ends.map(|(input, output)| Passage { input, output, cache: Tensors::new() });
        Part::new(&self.config, recipe, graphs, streams, passage)
    }

    /// The rotated table is gone through twice, so that its floats are never held whole.
    fn table(&self) -> Result<(Tensor, Scale)> {
        const ROWS: usize = 4096;
        let Config { vocabulary, hidden, .. } = self.config;
        let pieces = || {
            (0..vocabulary).step_by(ROWS).map(|first| -> Result<Tensor> {
                let mut rows =
                    self.checkpoint.rows(&format!("{EMBEDDING}.weight"), first, ROWS.min(vocabulary - first))?;
                self.rotation.apply(&mut rows);
                Ok(Tensor::from_vec(&[rows.len()], rows))
            })
        };
        let largest =
            pieces().try_fold(0.0_f32, |largest, piece| piece.map(|it| largest.max(it.largest_magnitude())))?;
        let (scale, mut bytes) = (Scale::symmetric(largest, 16), Vec::with_capacity(2 * vocabulary * hidden));
        pieces().try_for_each(|piece| piece.map(|it| bytes.extend_from_slice(&scale.steps(&it).to_bytes())))?;
        let steps = Tensor::from_bytes(TensorType::new(DType::Uint16, [vocabulary, hidden]), bytes);
        Ok((steps.expect("there is a step for each weight"), scale))
    }
}
