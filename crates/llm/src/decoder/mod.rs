//! A transformer decoder from a checkpoint, as a row of blocks that are calibrated one at a time.
//!
//! Each block has two forms that compute the same. The published one is the reference. The transformed one has its weights
//! rearranged so that few bits go far: see `rotation`, `attention` and `mlp`.

mod attention;
mod embedding;
mod graph;
mod head;
mod mlp;
mod parameters;
mod part;
mod rotation;
mod weights;

use hexlift_diag::Result;
use hexlift_ir::{
    Graph, InputRole, Value,
    ops::{Norm, Normalize, Real},
};
use hexlift_tensor::{DType, Encoding, Range, Tensor, TensorType};

use self::{
    attention::Attention, graph::DecoderGraph, head::Head, mlp::Mlp, parameters::Parameters, rotation::Rotation,
};
use crate::{
    Config, Cut, Shape,
    checkpoint::{Checkpoint, mismatch},
    contract::{COS, LOGITS, MASK, MASKED, SIN},
};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub(crate) struct Decoder {
    config: Config,
    pub checkpoint: Checkpoint,
    /// The rotation of the hidden state.
    rotation: Rotation,
}

/// What the transformed form of a block is made for.
#[derive(Clone, Copy)]
struct Transform<'a> {
    /// The block's input for each calibration window.
    samples: &'a [Tensor],
    bits: u8,
}

/// What a block after the embedding needs besides its parameters.
enum Block {
    Attention(Attention),
    Mlp(Mlp),
    Head(Head),
}

/// The inputs that every attention block reads.
#[derive(Clone, Copy)]
struct Positions {
    mask: Value,
    cos: Value,
    sin: Value,
}

impl Decoder {
    pub fn new(config: Config, checkpoint: Checkpoint) -> Result<Self> {
        let (table, head) = (format!("{EMBEDDING}.weight"), format!("{HEAD}.weight"));
        let has_head = !config.ties_embeddings || checkpoint.contains(&head);
        let ends = [table.clone()].into_iter().chain(has_head.then(|| head.clone()));
        let ends = ends.map(|name| (name, vec![config.vocabulary, config.hidden]));
        let layers = (0..config.layers).flat_map(|it| [attention::tensors(&config, it), mlp::tensors(&config, it)]);
        checkpoint.check(ends.chain([(head::NORM_WEIGHTS.to_owned(), vec![config.hidden])]).chain(layers.flatten()))?;
        if config.ties_embeddings && has_head && !checkpoint.are_equal(&table, &head)? {
            return Err(mismatch(format!("it ties the embeddings, and `{head}` differs from them")));
        }
        Ok(Self { rotation: Rotation::new(config.hidden), config, checkpoint })
    }

    /// The embedding, which is a part of its own, the attention and the MLP of each layer, and the head.
    pub fn cuts(&self, bits: u8) -> Vec<Cut> {
        let Config { layers, hidden, intermediate, heads, kv_heads, head_size, vocabulary, .. } = self.config;
        let cut = |block, width: usize, bits| Cut::of(block, (width * hidden) as u64, bits);
        let layer = |layer: usize| {
            let cached =
                cut(2 * layer + 1, 2 * kv_heads * head_size, attention::kv_projection_bits(&self.config, bits));
            let attention = cut(2 * layer + 1, 2 * heads * head_size, bits).plus(&cached);
            Cut { starts_part: layer == 0, ..attention.plus(&cut(2 * layer + 2, 3 * intermediate, bits)) }
        };
        let (first, last) = (Cut { weights: 0, ..cut(0, vocabulary, 16) }, cut(2 * layers + 1, vocabulary, head::BITS));
        [first].into_iter().chain((0..layers).map(layer)).chain([last]).collect()
    }

    /// Reads a block's weights into `parameters`, in the transformed form or else in the published one.
    fn load(&self, index: usize, transform: Option<Transform>, parameters: &mut Parameters) -> Result<Block> {
        match (index - 1) / 2 {
            layer if layer == self.config.layers => Head::load(self, transform.is_some(), parameters).map(Block::Head),
            layer if index % 2 == 1 => Attention::load(self, layer, transform, parameters).map(Block::Attention),
            layer => Mlp::load(self, layer, transform, parameters).map(Block::Mlp),
        }
    }

    /// The name of what a block puts out.
    fn result_name(&self, index: usize) -> String {
        if index > 2 * self.config.layers { LOGITS.to_owned() } else { format!("hidden_{index}") }
    }

    /// The graph of consecutive blocks from the one with the index `first`.
    fn graph<'a>(
        &self,
        first: usize,
        blocks: &[Block],
        parameters: &'a Parameters,
        shape: Shape,
    ) -> Result<DecoderGraph<'a>> {
        let config = &self.config;
        let mut g = DecoderGraph::new(parameters);
        let input = g.input(&self.result_name(first - 1), floats([1, shape.tokens, config.hidden]), InputRole::Data)?;
        let mut x = g.ir.unsqueeze(input, 0)?;
        let mut shared_positions = None;
        for (index, block) in (first..).zip(blocks) {
            x = match block {
                Block::Attention(attention) => {
                    let positions = match shared_positions {
                        Some(positions) => positions,
                        None => Positions::new(&mut g, config, shape, attention.is_transformed())?,
                    };
                    shared_positions = Some(positions);
                    attention.build(&mut g, config, shape, positions, x)?
                }
                Block::Mlp(mlp) => mlp.build(&mut g, config, x)?,
                Block::Head(head) => head.build(&mut g, config, x)?,
            };
            g.ir.label(x, &self.result_name(index));
        }
        let result = g.ir.squeeze(x, &[0])?;
        g.output(&self.result_name(first + blocks.len() - 1), result);
        Ok(g)
    }
}

impl Positions {
    fn new(g: &mut DecoderGraph, config: &Config, shape: Shape, is_quantized: bool) -> Result<Self> {
        let mut input = |name, width, role, range| {
            let input = g.input(name, floats([1, 1, shape.tokens, width]), role)?;
            g.encode(input, is_quantized.then(|| Encoding::covering(range, 16)))
        };
        Ok(Self {
            mask: input(MASK, shape.context, InputRole::AdditiveMask, Range::new(MASKED, 0.0))?,
            cos: input(COS, config.head_size / 2, InputRole::Data, Range::new(-1.0, 1.0))?,
            sin: input(SIN, config.head_size / 2, InputRole::Data, Range::new(-1.0, 1.0))?,
        })
    }
}

fn floats<const RANK: usize>(shape: [usize; RANK]) -> TensorType {
    TensorType::new(DType::Float32, shape)
}

/// RMSNorm along the last of four axes. Without `weights`, they have been absorbed by the layers that read the result.
fn rms_norm(g: &mut Graph, x: Value, weights: Option<&[f32]>, config: &Config) -> hexlift_ir::Result<Value> {
    let shape = [1, 1, 1, g.ty(x).shape[3]];
    let weights = g.constant(Tensor::from_vec(&shape, weights.map_or_else(|| vec![1.0; shape[3]], <[f32]>::to_vec)));
    let zeros = g.filled(DType::Float32, &shape, 0.0)?;
    g.apply(Normalize { norm: Norm::Rms, axis: 3, epsilon: Real(config.epsilon) }, &[x, weights, zeros])
}
