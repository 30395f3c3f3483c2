//! The gated MLP (SwiGLU or GeGLU) of one layer.
//!
//! At a model's first token a few channels inside some MLPs are thousands of times their usual size. These outlier
//! channels (massive activations) are split into a branch of their own, so that the others keep a fine scale.
//!
//! The NPU's layers are off by up to one step of their result, even where their input is zero. After a massive channel
//! that step is a twentieth of an ordinary token. So the largest is spread by an elementwise product, which keeps zeros.

use hexlift_diag::Result;
use hexlift_ir::{Value, ops::Unary};
use hexlift_tensor::Tensor;
use ndarray::{Array1, Axis, concatenate};

use super::{
    Decoder, Transform,
    graph::DecoderGraph,
    parameters::Parameters,
    residual::{PostNorm, after_post_norm},
    rms_norm,
    stream::Update,
    weights::{self, Linear},
};
use crate::{Config, config::Activation};

const OUTLIERS: &str = ".outliers";
const MASSIVE: &str = ".massive";
const OUTLIER_BITS: u8 = 8;

pub(super) struct Mlp {
    layer: usize,
    /// The suffix that each branch adds to the names of its layers.
    branches: Vec<&'static str>,
    /// What one unit of the massive channel adds to the hidden state, if there is such a channel.
    massive_direction: Option<Tensor>,
    post_norm: Option<PostNorm>,
}

/// The norm before the MLP.
fn norm_weights(config: &Config, layer: usize) -> String {
    let name = if config.has_post_norms {
        "pre_feedforward"
    } else {
        "post_attention"
    };
    format!("model.layers.{layer}.{name}_layernorm.weight")
}

fn post_norm_weights(layer: usize) -> String {
    format!("model.layers.{layer}.post_feedforward_layernorm.weight")
}

fn name(layer: usize, projection: &str, branch: &str) -> String {
    format!("model.layers.{layer}.mlp.{projection}_proj{branch}")
}

pub(super) fn tensors(config: &Config, layer: usize) -> Vec<(String, Vec<usize>)> {
    let Config {
        hidden,
        intermediate,
        has_mlp_bias,
        ..
    } = *config;
    let stored = |name: &str, outputs, inputs| {
        weights::tensors(format!("model.layers.{layer}.{name}"), outputs, inputs, has_mlp_bias)
    };
    let mut tensors = match config.layout.gate_up {
        Some(fused) => stored(fused, 2 * intermediate, hidden),
        None => ["mlp.gate_proj", "mlp.up_proj"]
            .map(|name| stored(name, intermediate, hidden))
            .concat(),
    };
    tensors.extend(stored(config.layout.down, hidden, intermediate));
    tensors.push((norm_weights(config, layer), vec![hidden]));
    if config.has_post_norms {
        tensors.push((post_norm_weights(layer), vec![hidden]));
    }
    tensors
}

impl Mlp {
    pub fn load(
        decoder: &Decoder,
        layer: usize,
        transform: Option<Transform>,
        parameters: &mut Parameters,
    ) -> Result<Self> {
        let config = &decoder.config;
        let width = config.intermediate;
        let widening = |projection, first| {
            let linear = match config.layout.gate_up {
                Some(fused) => decoder.linear_rows(&format!("model.layers.{layer}.{fused}"), first, width)?,
                None => decoder.linear(&name(layer, projection, ""))?,
            };
            decoder.fold_norm(linear, &norm_weights(config, layer), transform.is_some())
        };
        let mut main = Projections {
            gate: widening("gate", 0)?,
            up: widening("up", width)?,
            down: decoder.linear(&format!("model.layers.{layer}.{}", config.layout.down))?,
        };
        let post_norm = decoder.fold_exit(
            &mut main.down,
            &post_norm_weights(layer),
            transform.is_some(),
            parameters,
        )?;
        let mut branches = vec![""];
        let mut massive_direction = None;
        if let Some(transform) = transform {
            let Outliers { massive, others } = Outliers::find(decoder, transform.samples, &main.gate, &main.up);
            if !others.is_empty() {
                main.split_off(&others).store(parameters, layer, OUTLIERS, OUTLIER_BITS);
                branches.push(OUTLIERS);
            }
            if let Some(channel) = massive {
                let Projections { gate, up, down } = main.split_off(&[channel]);
                gate.store(parameters, &name(layer, "gate", MASSIVE), OUTLIER_BITS);
                up.store(parameters, &name(layer, "up", MASSIVE), OUTLIER_BITS);
                massive_direction = Some(Tensor::from_f32(&[1, 1, 1, config.hidden], down.weights));
            }
        }
        main.store(parameters, layer, "", transform.map_or(8, |transform| transform.bits));
        Ok(Self {
            layer,
            branches,
            massive_direction,
            post_norm,
        })
    }

    pub fn build(&self, g: &mut DecoderGraph, config: &Config, x: Value) -> Result<Update> {
        g.begin_block(&format!("model.layers.{}.mlp", self.layer), "MLP");
        let normalized = rms_norm(&mut g.ir, x, None, config)?;
        let gated = |g: &mut DecoderGraph, branch: &str| -> Result<Value> {
            let gate = g.layer(&name(self.layer, "gate", branch), normalized)?;
            let up = g.layer(&name(self.layer, "up", branch), normalized)?;
            let activated = match config.activation {
                Activation::Silu => g.ir.swish(gate, 1.0)?,
                Activation::GeluTanh => g.ir.unary(Unary::GeluTanh, gate)?,
            };
            Ok(g.ir.mul(activated, up)?)
        };
        let mut results = Update {
            terms: Vec::new(),
            massive: None,
        };
        for branch in &self.branches {
            let channels = gated(g, branch)?;
            results
                .terms
                .push(g.layer(&name(self.layer, "down", branch), channels)?);
        }
        if let Some(direction) = &self.massive_direction {
            let channel = gated(g, MASSIVE)?;
            let direction = g.ir.constant(direction.clone());
            results.massive = Some(g.ir.mul(channel, direction)?);
        }
        after_post_norm(g, config, results, self.post_norm.as_ref())
    }
}

/// The three linear layers of a branch.
struct Projections {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Projections {
    /// Moves some intermediate channels into a new branch, and zeroes them in this one.
    fn split_off(&mut self, channels: &[usize]) -> Self {
        let keep = Vec::from_iter((0..self.gate.bias.len()).map(|channel| f32::from(!channels.contains(&channel))));
        let take_outputs = |linear: &mut Linear| {
            let weights = linear.weights.select(Axis(0), channels);
            let bias = linear.bias.select(Axis(0), channels);
            linear.scale_outputs(&keep);
            Linear { weights, bias }
        };
        let down = Linear {
            weights: self.down.weights.select(Axis(1), channels),
            bias: Array1::zeros(self.down.bias.len()),
        };
        for &channel in channels {
            self.down.weights.column_mut(channel).fill(0.0);
        }
        Self {
            gate: take_outputs(&mut self.gate),
            up: take_outputs(&mut self.up),
            down,
        }
    }

    fn store(self, parameters: &mut Parameters, layer: usize, branch: &str, bits: u8) {
        self.gate.store(parameters, &name(layer, "gate", branch), bits);
        self.up.store(parameters, &name(layer, "up", branch), bits);
        self.down.store(parameters, &name(layer, "down", branch), bits);
    }
}

/// The channels that, at the beginning of some window, are many times the largest channel of the median token.
struct Outliers {
    /// The largest, if it is hundreds of times that.
    massive: Option<usize>,
    others: Vec<usize>,
}

impl Outliers {
    fn find(decoder: &Decoder, samples: &[Tensor], gate: &Linear, up: &Linear) -> Self {
        const FIRST_TOKENS: usize = 16;
        const OUTLIER_RATIO: f32 = 16.0;
        const MASSIVE_RATIO: f32 = 256.0;
        const MAX_OUTLIERS: usize = 32;
        let beginnings = Vec::from_iter(
            samples
                .iter()
                .map(|window| decoder.normalized_tokens(window, FIRST_TOKENS)),
        );
        let views = Vec::from_iter(beginnings.iter().map(|tokens| tokens.view()));
        let tokens = concatenate(Axis(0), &views).expect("all have the hidden size");
        let (gates, ups) = rayon::join(|| gate.apply(&tokens), || up.apply(&tokens));
        let activate = |x: f32| match decoder.config.activation {
            Activation::Silu => x / (1.0 + (-x).exp()),
            Activation::GeluTanh => Unary::GeluTanh.compute(x.into()) as f32,
        };
        let magnitudes = (gates.mapv(activate) * &ups).abs();

        let max_along = |axis| magnitudes.fold_axis(Axis(axis), 0.0_f32, |a, b| a.max(*b)).to_vec();
        let channel_max = max_along(0);
        let mut token_max = max_along(1);
        let (_, &mut median, _) = token_max.select_nth_unstable_by(tokens.nrows() / 2, f32::total_cmp);
        let mut channels =
            Vec::from_iter((0..channel_max.len()).filter(|&channel| channel_max[channel] > OUTLIER_RATIO * median));
        channels.sort_by(|&a, &b| channel_max[b].total_cmp(&channel_max[a]));
        channels.truncate(MAX_OUTLIERS);
        let has_massive = channels
            .first()
            .is_some_and(|&largest| channel_max[largest] > MASSIVE_RATIO * median);
        Self {
            massive: has_massive.then(|| channels.remove(0)),
            others: channels,
        }
    }
}
