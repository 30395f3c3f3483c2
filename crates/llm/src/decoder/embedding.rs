//! The first part: a table of 16-bit embeddings.

use std::sync::Arc;

use hexlift_diag::Result;
use hexlift_ir::{InputRole, ops::Gather};
use hexlift_tensor::{DType, Encoding, QuantizedTensor, Range, Tensor, TensorType};

use super::{Decoder, EMBEDDING, graph::DecoderGraph, parameters::Parameters};
use crate::{Config, HiddenStates, Part, PartOptions, Tensors, contract::TOKENS, states::Trace};

impl Decoder {
    pub(super) fn make_embedding(&self, options: &PartOptions, before: HiddenStates) -> Result<Part> {
        let Config { vocabulary, hidden, .. } = self.config;
        let name = self.result_name(0);
        let (values, encoding) = self.quantized_table()?;
        let quantized = Arc::new(QuantizedTensor::new(values, encoding.into()));
        let mut parameters = Parameters::default();
        parameters.encodings.insert(name.clone(), encoding);
        let mut programs = Vec::new();
        for shape in options.shapes {
            let mut g = DecoderGraph::new(&parameters);
            let ty = TensorType::new(DType::Int32, [1, shape.tokens]);
            let tokens = g.input(TOKENS, ty, InputRole::Index { count: vocabulary })?;
            g.begin_block(EMBEDDING, "embedding");
            let table = g.quantized_constant(quantized.clone());
            let embeddings = g.ir.apply(Gather { axis: 0 }, &[table, tokens])?;
            g.output(&name, embeddings);
            programs.push(g.quantize(options.soc)?);
        }

        let table = self.checkpoint.tensor(&format!("{EMBEDDING}.weight"))?;
        let embed = |tokens: &Tensor, is_rotated: bool| {
            let rows = tokens
                .to_i64()
                .into_iter()
                .flat_map(|token| table.slice(0, token as usize, 1, 1).to_f32());
            let mut values: Vec<f32> = rows.map(|x| x * self.config.multipliers.embedding).collect();
            if is_rotated {
                self.rotation.apply(&mut values);
            }
            Tensor::from_vec(&[1, tokens.shape()[1], hidden], values)
        };
        let states = HiddenStates {
            calibration: before.calibration.iter().map(|tokens| embed(tokens, true)).collect(),
            floats: before.floats.iter().map(|tokens| embed(tokens, false)).collect(),
            simulated: before
                .simulated
                .iter()
                .map(|tokens| encoding.fake_quant(&embed(tokens, true)))
                .collect(),
            encoding: Some(encoding),
            score: None,
        };
        let trace = before.simulated.first().map(|input| Trace {
            input: input.clone(),
            output: states.simulated[0].clone(),
            cache: Tensors::new(),
        });
        Part::new(&self.config, options, programs, states, trace)
    }

    /// The rotated table is gone through twice, so that its floats are never held whole.
    fn quantized_table(&self) -> Result<(Tensor, Encoding)> {
        const ROWS: usize = 4096;
        let Config { vocabulary, hidden, .. } = self.config;
        let rotated_rows = |first: usize| -> Result<Tensor> {
            let mut rows = self
                .checkpoint
                .rows(&format!("{EMBEDDING}.weight"), first, ROWS.min(vocabulary - first))?;
            rows.iter_mut().for_each(|x| *x *= self.config.multipliers.embedding);
            self.rotation.apply(&mut rows);
            Ok(Tensor::from_vec(&[rows.len()], rows))
        };
        let mut largest = 0.0_f32;
        for first in (0..vocabulary).step_by(ROWS) {
            largest = largest.max(rotated_rows(first)?.largest_magnitude());
        }
        let encoding = Encoding::symmetric(Range::new(-largest, largest), 16);
        let mut bytes = Vec::with_capacity(2 * vocabulary * hidden);
        for first in (0..vocabulary).step_by(ROWS) {
            bytes.extend_from_slice(
                &QuantizedTensor::per_tensor(&rotated_rows(first)?, encoding)
                    .values()
                    .to_bytes(),
            );
        }
        let values = Tensor::from_bytes(TensorType::new(DType::Uint16, [vocabulary, hidden]), bytes);
        Ok((values.expect("each weight has a value"), encoding))
    }
}
