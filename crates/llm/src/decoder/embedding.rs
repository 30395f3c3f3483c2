//! The embedding, as a table of 16-bit rows that Genie looks up on the host, or else a first part does.

use std::{io::Write, sync::Arc};

use hexlift_diag::Result;
use hexlift_ir::{InputRole, ops::Gather};
use hexlift_tensor::{DType, Encoding, QuantizedTensor, Range, Tensor, TensorType};

use super::{Decoder, EMBEDDING, graph::DecoderGraph, parameters::Parameters};
use crate::{Config, Corpus, HiddenStates, Part, PartOptions, Tensors, contract::TOKENS, states::Trace};

/// The table is gone through in pieces of this many rows, so that it is never held whole.
const ROWS: usize = 4096;

impl Decoder {
    /// Writes the rotated table. Returns its encoding, and the input of the first part.
    pub fn write_embedding(&self, corpus: &Corpus, file: &mut dyn Write) -> Result<(Encoding, HiddenStates)> {
        let Config { vocabulary, hidden, .. } = self.config;
        let piece = |first: usize| -> Result<Tensor> {
            let mut rows = self.embeddings(first, ROWS.min(vocabulary - first))?;
            self.rotation.apply(&mut rows);
            Ok(Tensor::from_vec(&[rows.len()], rows))
        };
        let mut largest = 0.0_f32;
        for first in (0..vocabulary).step_by(ROWS) {
            largest = largest.max(piece(first)?.largest_magnitude());
        }
        let encoding = Encoding::symmetric(Range::new(-largest, largest), 16);
        for first in (0..vocabulary).step_by(ROWS) {
            file.write_all(
                &QuantizedTensor::per_tensor(&piece(first)?, encoding)
                    .values()
                    .to_bytes(),
            )?;
        }

        let embed = |windows: &[Vec<u32>], is_rotated: bool| -> Result<Vec<Tensor>> {
            let of_window = |tokens: &Vec<u32>| {
                let mut values = Vec::new();
                for &token in tokens {
                    values.extend(self.embeddings(token as usize, 1)?);
                }
                if is_rotated {
                    self.rotation.apply(&mut values);
                }
                Ok(Tensor::from_vec(&[1, tokens.len(), hidden], values))
            };
            windows.iter().map(of_window).collect()
        };
        let rotated = embed(&corpus.evaluation, true)?;
        let states = HiddenStates {
            calibration: embed(&corpus.calibration, true)?,
            floats: embed(&corpus.evaluation, false)?,
            simulated: rotated.iter().map(|window| encoding.fake_quant(window)).collect(),
            encoding: Some(encoding),
            score: None,
        };
        Ok((encoding, states))
    }

    /// The part that holds the table, for a dialog that cannot look it up.
    pub(super) fn make_embedding(&self, options: &PartOptions, before: &HiddenStates) -> Result<Part> {
        let Config { vocabulary, hidden, .. } = self.config;
        let mut bytes = Vec::with_capacity(self.config.table_bytes() as usize);
        let (encoding, states) = self.write_embedding(options.corpus, &mut bytes)?;
        let values = Tensor::from_bytes(TensorType::new(DType::Uint16, [vocabulary, hidden]), bytes);
        let quantized = Arc::new(QuantizedTensor::new(
            values.expect("each weight has a value"),
            encoding.into(),
        ));
        let name = self.result_name(0);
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
        let trace = before.simulated.first().map(|input| Trace {
            input: input.clone(),
            output: states.simulated[0].clone(),
            cache: Tensors::new(),
        });
        Part::new(&self.config, options, programs, states, trace)
    }

    fn embeddings(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let mut rows = self.checkpoint.rows(&format!("{EMBEDDING}.weight"), first, count)?;
        rows.iter_mut().for_each(|x| *x *= self.config.multipliers.embedding);
        Ok(rows)
    }
}
