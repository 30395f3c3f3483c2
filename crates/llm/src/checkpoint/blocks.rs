//! ggml's block types: how each packs a run of weights, and how to unpack it.

use half::f16;

/// A way to store a fixed number of consecutive weights of a row.
pub(crate) struct BlockType {
    pub name: &'static str,
    /// The number of weights in a block.
    pub size: usize,
    pub bytes: usize,
    unpack: fn(&[u8], &mut [f32]),
}

const fn block_type(name: &'static str, size: usize, bytes: usize, unpack: fn(&[u8], &mut [f32])) -> BlockType {
    BlockType {
        name,
        size,
        bytes,
        unpack,
    }
}

/// A file of K-quants has the others too, for rows whose length is no multiple of 256.
pub(crate) static BLOCK_TYPES: [BlockType; 12] = [
    block_type("Q4_0", 32, 18, q4_0),
    block_type("Q4_1", 32, 20, q4_1),
    block_type("Q5_0", 32, 22, q5_0),
    block_type("Q5_1", 32, 24, q5_1),
    block_type("Q8_0", 32, 34, q8_0),
    block_type("Q2_K", 256, 84, q2_k),
    block_type("Q3_K", 256, 110, q3_k),
    block_type("Q4_K", 256, 144, q4_k),
    block_type("Q5_K", 256, 176, q5_k),
    block_type("Q6_K", 256, 210, q6_k),
    block_type("IQ4_NL", 32, 18, iq4_nl),
    block_type("IQ4_XS", 256, 136, iq4_xs),
];

impl BlockType {
    /// Turns whole blocks into as many weights as they hold.
    pub fn unpack(&self, bytes: &[u8], weights: &mut [f32]) {
        for (block, weights) in bytes.chunks_exact(self.bytes).zip(weights.chunks_exact_mut(self.size)) {
            (self.unpack)(block, weights);
        }
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Number `i` of a sequence of fields of `BITS` bits. Each `RUN` bytes hold the next `RUN` fields in their lowest bits,
/// as many again in the bits above those, and so on.
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> i8 {
    let per_byte = 8 / BITS;
    let byte = bytes[i / (RUN * per_byte) * RUN + i % RUN];
    ((byte >> (i / RUN % per_byte * BITS)) & ((1 << BITS) - 1)) as i8
}

/// Sets each weight to scale * integer + minimum. `affine` gives the scale and the minimum of each group.
fn fill<const GROUP: usize>(weights: &mut [f32], affine: impl Fn(usize) -> (f32, f32), integer: impl Fn(usize) -> i8) {
    for (group, weights) in weights.chunks_exact_mut(GROUP).enumerate() {
        let (scale, minimum) = affine(group);
        for (i, weight) in (group * GROUP..).zip(weights) {
            *weight = scale * f32::from(integer(i)) + minimum;
        }
    }
}

fn q4_0(block: &[u8], weights: &mut [f32]) {
    fill::<32>(
        weights,
        |_| (half_at(block, 0), 0.0),
        |i| field::<4, 16>(&block[2..], i) - 8,
    );
}

fn q8_0(block: &[u8], weights: &mut [f32]) {
    fill::<32>(weights, |_| (half_at(block, 0), 0.0), |i| block[2 + i] as i8);
}

fn q4_1(block: &[u8], weights: &mut [f32]) {
    let integer = |i| field::<4, 16>(&block[4..], i);
    fill::<32>(weights, |_| (half_at(block, 0), half_at(block, 2)), integer);
}

/// Four bytes of fifth bits, and then the lower four bits.
fn five_bits(bytes: &[u8], i: usize) -> i8 {
    field::<1, 1>(bytes, i) << 4 | field::<4, 16>(&bytes[4..], i)
}

fn q5_0(block: &[u8], weights: &mut [f32]) {
    let integer = |i| five_bits(&block[2..], i) - 16;
    fill::<32>(weights, |_| (half_at(block, 0), 0.0), integer);
}

fn q5_1(block: &[u8], weights: &mut [f32]) {
    let integer = |i| five_bits(&block[4..], i);
    fill::<32>(weights, |_| (half_at(block, 0), half_at(block, 2)), integer);
}

fn q2_k(block: &[u8], weights: &mut [f32]) {
    let (scale, minimum) = (half_at(block, 80), -half_at(block, 82));
    let affine = |group: usize| {
        let steps = block[group];
        (scale * f32::from(steps & 15), minimum * f32::from(steps >> 4))
    };
    fill::<16>(weights, affine, |i| field::<2, 32>(&block[16..], i));
}

fn q3_k(block: &[u8], weights: &mut [f32]) {
    let steps = |group| (field::<2, 4>(&block[104..], group) << 4 | field::<4, 8>(&block[96..], group)) - 32;
    let affine = |group| (half_at(block, 108) * f32::from(steps(group)), 0.0);
    let integer = |i| (field::<1, 32>(block, i) << 2 | field::<2, 32>(&block[32..], i)) - 4;
    fill::<16>(weights, affine, integer);
}

/// In Q4_K and Q5_K, twelve bytes give each of eight groups a scale and a minimum of six bits.
fn six_bit_affine(block: &[u8], group: usize) -> (f32, f32) {
    let packed = &block[4..16];
    let (scale, minimum) = if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        let low = packed[group + 4];
        (
            packed[group - 4] >> 6 << 4 | low & 15,
            packed[group] >> 6 << 4 | low >> 4,
        )
    };
    (
        half_at(block, 0) * f32::from(scale),
        -half_at(block, 2) * f32::from(minimum),
    )
}

fn q4_k(block: &[u8], weights: &mut [f32]) {
    let integer = |i| field::<4, 32>(&block[16..], i);
    fill::<32>(weights, |group| six_bit_affine(block, group), integer);
}

fn q5_k(block: &[u8], weights: &mut [f32]) {
    let integer = |i| field::<1, 32>(&block[16..], i) << 4 | field::<4, 32>(&block[48..], i);
    fill::<32>(weights, |group| six_bit_affine(block, group), integer);
}

fn q6_k(block: &[u8], weights: &mut [f32]) {
    let affine = |group: usize| (half_at(block, 208) * f32::from(block[192 + group] as i8), 0.0);
    let integer = |i| (field::<2, 32>(&block[128..], i) << 4 | field::<4, 64>(block, i)) - 32;
    fill::<16>(weights, affine, integer);
}

/// In the IQ4 types, four bits choose among levels that lie closer together near 0.
fn level(bytes: &[u8], i: usize) -> i8 {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    LEVELS[field::<4, 16>(bytes, i) as usize]
}

fn iq4_nl(block: &[u8], weights: &mut [f32]) {
    fill::<32>(weights, |_| (half_at(block, 0), 0.0), |i| level(&block[2..], i));
}

fn iq4_xs(block: &[u8], weights: &mut [f32]) {
    let steps = |group| (field::<2, 1>(&block[2..], group) << 4 | field::<4, 1>(&block[4..], group)) - 32;
    let affine = |group| (half_at(block, 0) * f32::from(steps(group)), 0.0);
    fill::<32>(weights, affine, |i| level(&block[8..], i));
}
