//! A transformer decoder from a checkpoint, as a row of blocks that are calibrated one at a time.
//!
//! Each block has two forms that compute the same. The plain one is the reference. The tuned one has its weights
//! rearranged so that few bits go far: see `rotation`, `attention` and `mlp`.

mod attention;
mod embedding;
mod head;
mod mlp;
mod part;
mod rotation;
mod weights;

use hexlift_compiler::{Flow, InputRole, Network, Parameters, Scale};
use hexlift_diag::Result;
use hexlift_tensor::{DType, Tensor, TensorType};

use self::{attention::Attention, head::Head, mlp::Mlp, rotation::Rotation};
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
    /// Of the hidden state.
    rotation: Rotation,
}

/// What the tuned form of a block is made for.
#[derive(Clone, Copy)]
struct Tuning<'a> {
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
    mask: Flow,
    cos: Flow,
    sin: Flow,
}

impl Decoder {
    pub fn new(config: Config, checkpoint: Checkpoint) -> Result<Self> {
        let (table, head) = (format!("{EMBEDDING}.weight"), format!("{HEAD}.weight"));
        let has_head = !config.ties_embeddings || checkpoint.contains(&head);
        let ends = [table.clone()].into_iter().chain(has_head.then(|| head.clone()));
        let ends = ends.map(|name| (name, vec![config.vocabulary, config.hidden]));
        let layers = (0..config.layers).flat_map(|it| [attention::tensors(&config, it), mlp::tensors(&config, it)]);
        checkpoint.check(ends.chain([(head::GAINS.to_owned(), vec![config.hidden])]).chain(layers.flatten()))?;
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
            let cached = cut(2 * layer + 1, 2 * kv_heads * head_size, attention::cached_bits(&self.config, bits));
            let attention = cut(2 * layer + 1, 2 * heads * head_size, bits).plus(&cached);
            Cut { starts_part: layer == 0, ..attention.plus(&cut(2 * layer + 2, 3 * intermediate, bits)) }
        };
        let (first, last) = (Cut { weights: 0, ..cut(0, vocabulary, 16) }, cut(2 * layers + 1, vocabulary, head::BITS));
        [first].into_iter().chain((0..layers).map(layer)).chain([last]).collect()
    }

    /// Reads a block's weights into `parameters`, in the tuned form or else in the plain one.
    fn load(&self, index: usize, tuning: Option<Tuning>, parameters: &mut Parameters) -> Result<Block> {
        match (index - 1) / 2 {
            layer if layer == self.config.layers => Head::load(self, tuning.is_some(), parameters).map(Block::Head),
            layer if index % 2 == 1 => Attention::load(self, layer, tuning, parameters).map(Block::Attention),
            layer => Mlp::load(self, layer, tuning, parameters).map(Block::Mlp),
        }
    }

    /// The name of what a block puts out.
    fn result_name(&self, index: usize) -> String {
        if index > 2 * self.config.layers { LOGITS.to_owned() } else { format!("hidden_{index}") }
    }

    /// The graph of consecutive blocks from the one with the index `first`.
    fn network<'a>(
        &self,
        first: usize,
        blocks: &[Block],
        parameters: &'a Parameters,
        shape: Shape,
    ) -> Result<Network<'a>> {
        let (config, mut net) = (&self.config, Network::new(parameters));
        let x = net.input(&self.result_name(first - 1), floats([1, shape.rows, config.hidden]), InputRole::Data)?;
        let (mut x, mut positions) = (net.reshape(x, &[1, 1, shape.rows, config.hidden])?, None);
        for (index, block) in (first..).zip(blocks) {
            x = match block {
                Block::Attention(attention) => {
                    let new = || Positions::new(&mut net, config, shape, attention.is_tuned());
                    let positions = *positions.insert(positions.map_or_else(new, Ok)?);
                    attention.build(&mut net, config, shape, positions, x)?
                }
                Block::Mlp(mlp) => mlp.build(&mut net, config, x)?,
                Block::Head(head) => head.build(&mut net, config, x)?,
            };
            net.name(x, &self.result_name(index));
        }
        let result = net.reshape(x, &net.shape(x)[1..])?;
        net.output(&self.result_name(first + blocks.len() - 1), result);
        Ok(net)
    }
}

impl Positions {
    fn new(net: &mut Network, config: &Config, shape: Shape, is_rounded: bool) -> Result<Self> {
        let mut input = |name, width, role, low, high| {
            let input = net.input(name, floats([1, 1, shape.rows, width]), role)?;
            net.round(input, is_rounded.then(|| Scale::between(low, high, 16)))
        };
        Ok(Self {
            mask: input(MASK, shape.context, InputRole::AdditiveMask, MASKED, 0.0)?,
            cos: input(COS, config.head_size / 2, InputRole::Data, -1.0, 1.0)?,
            sin: input(SIN, config.head_size / 2, InputRole::Data, -1.0, 1.0)?,
        })
    }
}

fn floats<const RANK: usize>(shape: [usize; RANK]) -> TensorType {
    TensorType::new(DType::Float32, shape)
}

/// Its gains are in the weights that read it.
fn normalized(net: &mut Network, config: &Config, x: Flow) -> Result<Flow> {
    net.rms_norm(x, &vec![1.0; config.hidden], config.epsilon)
}
