//! The gated MLP of one layer.
//!
//! At a model's first token a few channels inside some MLPs are thousands of times their usual size. These outliers
//! get a branch of their own, so that the others keep a fine scale.

use hexlift_diag::Result;
use hexlift_ir::Value;
use hexlift_tensor::Tensor;
use ndarray::{Array1, Axis, concatenate};

use super::{
    Decoder, Transform,
    graph::DecoderGraph,
    parameters::Parameters,
    rms_norm,
    weights::{self, Linear},
};
use crate::Config;

pub(super) struct Mlp {
    layer: usize,
    /// What each adds to the names of its layers.
    branches: Vec<&'static str>,
}

fn norm_weights(layer: usize) -> String {
    format!("model.layers.{layer}.post_attention_layernorm.weight")
}

fn name(layer: usize, projection: &str, branch: &str) -> String {
    format!("model.layers.{layer}.mlp.{projection}_proj{branch}")
}

pub(super) fn tensors(config: &Config, layer: usize) -> Vec<(String, Vec<usize>)> {
    let Config { hidden, intermediate, has_mlp_bias, .. } = *config;
    let layers = [("gate", intermediate, hidden), ("up", intermediate, hidden), ("down", hidden, intermediate)];
    let all = layers.map(|(it, outputs, inputs)| weights::tensors(name(layer, it, ""), outputs, inputs, has_mlp_bias));
    all.into_iter().flatten().chain([(norm_weights(layer), vec![hidden])]).collect()
}

impl Mlp {
    pub fn load(
        decoder: &Decoder,
        layer: usize,
        transform: Option<Transform>,
        parameters: &mut Parameters,
    ) -> Result<Self> {
        const OUTLIERS: &str = ".outliers";
        let reader =
            |it| decoder.absorb_norm(decoder.linear(&name(layer, it, ""))?, &norm_weights(layer), transform.is_some());
        let (mut gate, mut up, mut down) = (reader("gate")?, reader("up")?, decoder.linear(&name(layer, "down", ""))?);
        let (mut branches, mut channels) = (vec![""], Vec::new());
        if let Some(transform) = transform {
            down.rotate_outputs(&decoder.rotation);
            channels = outliers(decoder, transform.samples, &gate, &up);
        }
        if !channels.is_empty() {
            branches.push(OUTLIERS);
            for (projection, linear) in [("gate", &mut gate), ("up", &mut up)] {
                let own = Linear {
                    weights: linear.weights.select(Axis(0), &channels),
                    bias: linear.bias.select(Axis(0), &channels),
                };
                own.store(parameters, &name(layer, projection, OUTLIERS), 8);
                linear.scale_outputs(&Vec::from_iter(
                    (0..linear.bias.len()).map(|it| f32::from(!channels.contains(&it))),
                ));
            }
            let own = Linear { weights: down.weights.select(Axis(1), &channels), bias: Array1::zeros(down.bias.len()) };
            own.store(parameters, &name(layer, "down", OUTLIERS), 8);
            channels.iter().for_each(|&channel| down.weights.column_mut(channel).fill(0.0));
        }
        for (projection, linear) in [("gate", gate), ("up", up), ("down", down)] {
            linear.store(parameters, &name(layer, projection, ""), transform.map_or(8, |it| it.bits));
        }
        Ok(Self { layer, branches })
    }

    pub fn build(&self, g: &mut DecoderGraph, config: &Config, x: Value) -> Result<Value> {
        g.begin_block(&format!("model.layers.{}.mlp", self.layer), "MLP");
        let normalized = rms_norm(&mut g.ir, x, None, config)?;
        let mut sum = x;
        for branch in &self.branches {
            let gate = g.layer(&name(self.layer, "gate", branch), normalized)?;
            let up = g.layer(&name(self.layer, "up", branch), normalized)?;
            let activated = g.ir.swish(gate, 1.0)?;
            let gated = g.ir.mul(activated, up)?;
            let result = g.layer(&name(self.layer, "down", branch), gated)?;
            sum = g.ir.add(sum, result)?;
        }
        Ok(sum)
    }
}

/// The channels that, at the beginning of some window, dwarf the largest channel of a typical token.
fn outliers(decoder: &Decoder, samples: &[Tensor], gate: &Linear, up: &Linear) -> Vec<usize> {
    const FIRST_TOKENS: usize = 16;
    const DWARFS: f32 = 16.0;
    const MOST: usize = 32;
    let beginnings = Vec::from_iter(samples.iter().map(|window| decoder.normalized_tokens(window, FIRST_TOKENS)));
    let rows = concatenate(Axis(0), &Vec::from_iter(beginnings.iter().map(|it| it.view()))).expect("they are as wide");
    let (gates, ups) = rayon::join(|| gate.apply(&rows), || up.apply(&rows));
    let sizes = (gates.mapv(|x| x / (1.0 + (-x).exp())) * &ups).abs();
    let [of_channels, mut of_tokens] =
        [0, 1].map(|axis| sizes.fold_axis(Axis(axis), 0.0_f32, |a, b| a.max(*b)).to_vec());
    let typical = *of_tokens.select_nth_unstable_by(rows.nrows() / 2, f32::total_cmp).1;
    let mut channels = Vec::from_iter((0..of_channels.len()).filter(|&it| of_channels[it] > DWARFS * typical));
    channels.sort_by(|&a, &b| of_channels[b].total_cmp(&of_channels[a]));
    channels.truncate(MOST);
    channels
}
