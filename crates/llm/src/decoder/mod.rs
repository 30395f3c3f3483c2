//! A transformer decoder from a checkpoint, as a sequence of blocks that are calibrated one at a time.
//!
//! Each block has two forms that compute the same. The published one is the float reference. The transformed one is
//! easier to quantize: it has Hadamard rotations folded into its weights, as in QuaRot (see `rotation` and `attention`),
//! and its outlier channels split off (see `mlp`).

mod attention;
mod embedding;
mod graph;
mod head;
mod heads;
mod mlp;
mod parameters;
mod part;
mod positions;
mod residual;
mod rotation;
mod stream;
mod weights;

use hexlift_diag::Result;
use hexlift_ir::{
    Graph, InputRole, Value,
    ops::{Norm, Normalize, Real, Unary},
};
use hexlift_tensor::{DType, Tensor, TensorType};

use self::{
    attention::Attention,
    graph::DecoderGraph,
    head::Head,
    mlp::Mlp,
    parameters::Parameters,
    positions::Positions,
    rotation::Rotation,
    stream::{Stream, updates_name},
};
use crate::{
    Config, Cut, Shape,
    checkpoint::{Checkpoint, mismatch},
    contract::{EMBEDDINGS, LOGITS},
};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub(crate) struct Decoder {
    config: Config,
    pub checkpoint: Checkpoint,
    /// The Hadamard rotation of the residual stream.
    rotation: Rotation,
    /// Whether Genie looks the embedding up, which it does for an input of a certain name.
    pub has_table: bool,
}

/// The calibration data and the bit width for which a block is transformed.
#[derive(Clone, Copy)]
struct Transform<'a> {
    /// The block's input for each calibration window.
    samples: &'a [Tensor],
    bits: u8,
}

/// A block's place in the model.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BlockKind {
    Embedding,
    Attention { layer: usize },
    Mlp { layer: usize },
    Head,
}

impl BlockKind {
    /// Blocks are numbered in this order: the embedding, the attention and the MLP of each layer, and the head.
    fn at(index: usize, config: &Config) -> Self {
        let Some(after_embedding) = index.checked_sub(1) else {
            return Self::Embedding;
        };
        let layer = after_embedding / 2;
        if layer == config.layers {
            Self::Head
        } else if after_embedding.is_multiple_of(2) {
            Self::Attention { layer }
        } else {
            Self::Mlp { layer }
        }
    }
}

/// What a block after the embedding needs besides its parameters.
enum Block {
    Attention(Attention),
    Mlp(Mlp),
    Head(Head),
}

/// A block, and how it adds to the [`stream`].
struct Step {
    block: Block,
    /// The block whose result is the base, if this one goes on with the sum of the updates since.
    base_index: Option<usize>,
}

/// What a graph gives besides the new keys and values.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outputs {
    Hidden,
    /// For one block of several that are calibrated in turn.
    HiddenAndUpdates,
}

impl Decoder {
    pub fn new(config: Config, checkpoint: Checkpoint) -> Result<Self> {
        let table = format!("{EMBEDDING}.weight");
        let head = format!("{HEAD}.weight");
        let has_head = !config.ties_embeddings || checkpoint.contains(&head);
        let mut expected = vec![(table.clone(), vec![config.vocabulary, config.hidden])];
        if has_head {
            expected.push((head.clone(), vec![config.vocabulary, config.hidden]));
        }
        expected.push((head::NORM_WEIGHTS.to_owned(), vec![config.hidden]));
        // The layers are listed lazily, because a damaged config can ask for a million.
        let layers =
            (0..config.layers).flat_map(|layer| [attention::tensors(&config, layer), mlp::tensors(&config, layer)]);
        checkpoint.check(expected.into_iter().chain(layers.flatten()))?;
        if config.ties_embeddings && has_head && !checkpoint.are_equal(&table, &head)? {
            return Err(mismatch(format!(
                "it ties the embeddings, and `{head}` differs from them"
            )));
        }
        Ok(Self {
            rotation: Rotation::new(config.hidden),
            has_table: false,
            config,
            checkpoint,
        })
    }

    /// The embedding, the attention and the MLP of each layer, and the head.
    pub fn cuts(&self, bits: u8) -> Vec<Cut> {
        let Config {
            layers,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_size,
            vocabulary,
            ..
        } = self.config;
        let cut = |block, width: usize, bits| Cut::of(block, (width * hidden) as u64, bits);
        let kv_bits = attention::kv_projection_bits(&self.config, bits);
        let rotations = if self.config.has_post_norms { 2 * hidden } else { 0 };
        // The embedding is only looked up, so it counts no weights that multiply.
        let mut cuts = vec![Cut {
            weights: 0,
            ..cut(0, vocabulary, 16)
        }];
        for layer in 0..layers {
            let attention = 2 * layer + 1;
            let query_and_output = cut(attention, 2 * heads * head_size, bits);
            let key_and_value = cut(attention, 2 * kv_heads * head_size, kv_bits);
            let mlp = cut(attention + 1, 3 * intermediate, bits).plus(&cut(
                attention + 1,
                rotations,
                residual::ROTATION_BITS,
            ));
            cuts.push(Cut {
                starts_part: layer == 0,
                ..query_and_output.plus(&key_and_value).plus(&mlp)
            });
        }
        cuts.push(cut(2 * layers + 1, vocabulary, head::BITS));
        cuts
    }

    /// Reads a block's weights into `parameters`, in the transformed form or else in the published one.
    fn load(&self, index: usize, transform: Option<Transform>, parameters: &mut Parameters) -> Result<Block> {
        match BlockKind::at(index, &self.config) {
            BlockKind::Attention { layer } => Attention::load(self, layer, transform, parameters).map(Block::Attention),
            BlockKind::Mlp { layer } => Mlp::load(self, layer, transform, parameters).map(Block::Mlp),
            BlockKind::Head => Head::load(self, transform.is_some(), parameters).map(Block::Head),
            BlockKind::Embedding => unreachable!("the embedding is a table, or a part of its own"),
        }
    }

    /// The name of a block's output.
    fn result_name(&self, index: usize) -> String {
        match BlockKind::at(index, &self.config) {
            BlockKind::Embedding if self.has_table => EMBEDDINGS.to_owned(),
            BlockKind::Head => LOGITS.to_owned(),
            _ => format!("hidden_{index}"),
        }
    }

    /// The graph of consecutive blocks from the one with the index `first`.
    fn graph<'a>(
        &self,
        first: usize,
        steps: &[Step],
        parameters: &'a Parameters,
        shape: Shape,
        outputs: Outputs,
    ) -> Result<DecoderGraph<'a>> {
        let config = &self.config;
        let mut g = DecoderGraph::new(parameters);
        let mut input = |name: String| -> Result<Value> {
            let input = g.input(&name, floats([1, shape.tokens, config.hidden]), InputRole::Data)?;
            Ok(g.ir.unsqueeze(input, 0)?)
        };
        let mut stream = Stream::starting_at(input(self.result_name(first - 1))?);
        if let Some(base_index) = steps[0].base_index {
            stream.base = input(self.result_name(base_index))?;
            stream.updates = Some(input(updates_name(first - 1))?);
        }
        let mut positions = Positions::new(config, shape);
        for (index, Step { block, base_index }) in (first..).zip(steps) {
            let x = stream.hidden;
            if base_index.is_none() {
                stream = Stream::starting_at(x);
            }
            stream = match block {
                Block::Attention(attention) => {
                    let update = attention.build(&mut g, config, &mut positions, x)?;
                    stream.plus(&mut g.ir, update)?
                }
                Block::Mlp(mlp) => {
                    let update = mlp.build(&mut g, config, x)?;
                    stream.plus(&mut g.ir, update)?
                }
                Block::Head(head) => Stream::starting_at(head.build(&mut g, config, x)?),
            };
            g.ir.label(stream.hidden, &self.result_name(index));
        }
        let last = first + steps.len() - 1;
        if let (Outputs::HiddenAndUpdates, Some(updates)) = (outputs, stream.updates) {
            let updates = g.ir.squeeze(updates, &[0])?;
            g.output(&updates_name(last), updates);
        }
        let result = g.ir.squeeze(stream.hidden, &[0])?;
        g.output(&self.result_name(last), result);
        Ok(g)
    }
}

/// Soft capping of `x`, which was divided by `cap` already.
fn capped(g: &mut Graph, x: Value, cap: Option<f32>) -> hexlift_ir::Result<Value> {
    let Some(cap) = cap else { return Ok(x) };
    let bounded = g.unary(Unary::Tanh, x)?;
    g.scale(bounded, cap.into())
}

fn floats<const RANK: usize>(shape: [usize; RANK]) -> TensorType {
    TensorType::new(DType::Float32, shape)
}

/// RMSNorm along the last of four axes. `weights` is `None` if they were folded into the layers that follow.
fn rms_norm(g: &mut Graph, x: Value, weights: Option<&[f32]>, config: &Config) -> hexlift_ir::Result<Value> {
    let shape = [1, 1, 1, g.ty(x).shape[3]];
    let weights = weights.map_or_else(|| vec![1.0; shape[3]], <[f32]>::to_vec);
    let weights = g.constant(Tensor::from_vec(&shape, weights));
    let zeros = g.filled(DType::Float32, &shape, 0.0)?;
    g.apply(
        Normalize {
            norm: Norm::Rms,
            axis: 3,
            epsilon: Real(config.epsilon),
        },
        &[x, weights, zeros],
    )
}
