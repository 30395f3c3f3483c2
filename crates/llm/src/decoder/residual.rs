//! The way from a block's last layer back into the residual stream.
//!
//! Mostly that layer writes the rotated stream itself. A norm after it prevents that, since its weights scale the
//! model's own channels. The rotation is then a layer of its own after the norm.

use hexlift_diag::Result;
use hexlift_ir::ops::Binary;
use ndarray::{Array1, Array2};

use super::{Decoder, graph::DecoderGraph, parameters::Parameters, rms_norm, stream::Update, weights::Linear};
use crate::Config;

pub(super) const ROTATION_BITS: u8 = 8;

/// A norm between a block and the residual sum.
pub(super) struct PostNorm {
    weights: Vec<f32>,
    /// The name of the layer that rotates its result, in the transformed form.
    rotation: Option<String>,
}

impl Decoder {
    /// Folds what follows a block's last layer into it, and returns what could not be. `norm` names the weights of a
    /// norm after the block, in a model that has those.
    pub(super) fn fold_exit(
        &self,
        last: &mut Linear,
        norm: &str,
        is_transformed: bool,
        parameters: &mut Parameters,
    ) -> Result<Option<PostNorm>> {
        let Config {
            hidden, multipliers, ..
        } = self.config;
        if !self.config.has_post_norms {
            last.scale(multipliers.residual);
            if is_transformed {
                last.rotate_outputs(&self.rotation);
            }
            return Ok(None);
        }
        let rotation = is_transformed.then(|| format!("{norm}.rotation"));
        if let Some(name) = &rotation {
            let mut layer = Linear {
                weights: Array2::eye(hidden),
                bias: Array1::zeros(hidden),
            };
            layer.rotate_outputs(&self.rotation);
            layer.store(parameters, name, ROTATION_BITS);
        }
        let weights = self.norm_weights(norm)?;
        Ok(Some(PostNorm {
            weights: weights.iter().map(|weight| weight * multipliers.residual).collect(),
            rotation,
        }))
    }
}

/// What the results of a block's branches add to the stream.
pub(super) fn after_post_norm(
    g: &mut DecoderGraph,
    config: &Config,
    results: Update,
    post_norm: Option<&PostNorm>,
) -> Result<Update> {
    let Some(PostNorm { weights, rotation }) = post_norm else {
        return Ok(results);
    };
    let terms = Vec::from_iter(results.terms.into_iter().chain(results.massive));
    let sum = g.ir.combine(Binary::Add, &terms)?;
    let mut result = rms_norm(&mut g.ir, sum, Some(weights), config)?;
    if let Some(name) = rotation {
        result = g.layer(name, result)?;
    }
    Ok(Update {
        terms: vec![result],
        massive: None,
    })
}
