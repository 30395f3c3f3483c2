//! The fused layers that ONNX Runtime's optimizers and quantizers write into transformers.

use hexlift_ir::{
    Graph, Result, Value, ensure,
    ops::{Gather, Norm, Reduction, Unary},
};
use hexlift_tensor::{DType, Tensor};

use super::{
    Family,
    Import::{Many, One},
    import_as,
    indexing::from_start,
    normalization::normalized,
};
use crate::onnx::node::{Node, size};

pub(super) const OPERATORS: Family = &[
    ("BiasGelu", One(|g, n| biased(g, n, Unary::Gelu))),
    ("EmbedLayerNormalization", Many(embed_layer_norm)),
    ("FastGelu", One(|g, n| biased(g, n, Unary::GeluTanh))),
    ("FusedMatMul", One(fused_matmul)),
    ("Gelu", One(|g, n| g.unary(Unary::Gelu, n.input(0)?))),
    ("MatMulNBits", One(matmul_n_bits)),
    ("QuickGelu", One(|g, n| g.swish(n.input(0)?, n.float("alpha", 1.702)?.into()))),
    ("SkipLayerNormalization", Many(|g, n| skip_layer_norm(g, n, Norm::Layer))),
    ("SkipSimplifiedLayerNormalization", Many(|g, n| skip_layer_norm(g, n, Norm::Rms))),
];

const EPSILON: f32 = 1e-12;

fn biased(g: &mut Graph, node: &Node, function: Unary) -> Result<Value> {
    g.add_optional(node.input(0)?, node.optional(1)).and_then(|sum| g.unary(function, sum))
}

fn fused_matmul(g: &mut Graph, node: &Node) -> Result<Value> {
    let mut operand = |index: usize, side: &str| {
        node.unset(&format!("transBatch{side}"))?;
        let (x, is_transposed) = (node.input(index)?, node.flag(&format!("trans{side}"), false)?);
        if is_transposed && g.rank(x) >= 2 { g.swap_axes(x, g.rank(x) - 2, g.rank(x) - 1) } else { Ok(x) }
    };
    let operands = [operand(0, "A")?, operand(1, "B")?];
    super::matmul::with_alpha(g, node, operands, |g, both| import_as("MatMul", g, &node.with_inputs(both)))
}

fn skip_layer_norm(g: &mut Graph, node: &Node, norm: Norm) -> Result<Vec<Value>> {
    let (shift, bias) =
        if norm == Norm::Layer { (node.optional(3), node.optional(4)) } else { (None, node.optional(3)) };
    // The bias comes first, so that it folds into the layer before.
    let sum = g.add_optional(node.input(0)?, bias).and_then(|x| g.add(x, node.input(1)?))?;
    ensure!(g.rank(sum) > 0, "it cannot normalize a scalar");
    let results = normalized(g, norm, sum, g.rank(sum) - 1, node.float("epsilon", EPSILON)?, (node.input(2)?, shift))?;
    Ok([&results[..], &[sum]].concat())
}

fn embed_layer_norm(g: &mut Graph, node: &Node) -> Result<Vec<Value>> {
    // It only says whether the second output is used.
    node.ignore("mask_index_type");
    let [batch, length] = g.dims(node.input(0)?)?;
    let positions = node.optional(8).map_or_else(|| g.counting(DType::Int64, length, 1, 2), Ok)?;
    let mut rows = |table: Value, ids: Value| {
        let ids = from_start(g, ids, g.dims::<2>(table)?[0])?;
        g.apply(Gather { axis: 0 }, &[table, ids])
    };
    let (words, places) = (rows(node.input(2)?, node.input(0)?)?, rows(node.input(3)?, positions)?);
    let segments = node.optional(1).map(|ids| rows(node.input(4)?, ids)).transpose()?;
    let sum = g.add(words, places).and_then(|sum| g.add_optional(sum, segments))?;
    let affine = (node.input(5)?, node.optional(6));
    let [y, ..] = normalized(g, Norm::Layer, sum, 2, node.float("epsilon", EPSILON)?, affine)?;
    let lengths = match node.optional(7) {
        Some(mask) => g.reshape(mask, &[batch, length]).and_then(|mask| g.reduce(Reduction::Sum, mask, &[1]))?,
        None => g.filled(DType::Int32, &[batch], 0.0)?,
    };
    Ok(vec![y, g.reshape(lengths, &[batch])?, sum])
}

/// The weights are `[outputs, blocks, bytes]`, with the first element in the low bits of a byte. They become floats.
fn matmul_n_bits(g: &mut Graph, node: &Node) -> Result<Value> {
    // It allows a CPU to round the activations too.
    node.ignore("accuracy_level");
    let (inputs, outputs, block) = (node.count("K")?, node.count("N")?, node.count("block_size")?);
    let (bits, blocks) = (size("number of bits", node.int("bits")?.unwrap_or(4), 1)?, inputs.div_ceil(block));
    ensure!(matches!(bits, 2 | 4 | 8) && block.is_multiple_of(8), "it has blocks of {block} elements of {bits} bits");
    let unpack =
        |bytes: &[u8], index: usize| f32::from(bytes[index * bits / 8] >> (index * bits % 8) & (u8::MAX >> (8 - bits)));
    let (packed, scales, zeros) = (node.constant(g, 1)?, node.constant(g, 2)?.to_f32(), node.optional_constant(g, 3)?);
    let (row_bytes, zero_bytes) = (blocks * block * bits / 8, (blocks * bits).div_ceil(8));
    let zeros = match zeros {
        None => vec![f32::from(1_u8 << (bits - 1)); scales.len()],
        Some(zeros) if zeros.dtype().is_float() => zeros.to_f32(),
        Some(zeros) => {
            let rows = zeros.to_bytes();
            rows.chunks_exact(zero_bytes).flat_map(|row| (0..blocks).map(|index| unpack(row, index))).collect()
        }
    };
    let fits = packed.dtype() == DType::Uint8 && Some(packed.ty().elements()) == row_bytes.checked_mul(outputs);
    ensure!(
        fits && [scales.len(), zeros.len()] == [outputs * blocks; 2],
        "its constants do not fit {inputs} by {outputs}"
    );
    let (packed, numbers) = (packed.to_bytes(), scales.chunks(blocks).zip(zeros.chunks(blocks)));
    let reals = packed.chunks(row_bytes).zip(numbers).flat_map(|(row, (scales, zeros))| {
        (0..inputs).map(move |index| (unpack(row, index) - zeros[index / block]) * scales[index / block])
    });
    let x = node.input(0)?;
    let weights = g.constant(Tensor::from_f32(&[outputs, inputs], reals).cast(g.dtype(x)).permute(&[1, 0]));
    import_as("MatMul", g, &node.with_inputs([x, weights])).and_then(|y| g.add_optional(y, node.optional(5)))
}
