//! The masks and RoPE tables that attention blocks read. A graph has only those that its blocks ask for.

use std::collections::HashMap;

use hexlift_diag::Result;
use hexlift_ir::{
    InputRole, Value,
    ops::{Binary, Reduction, Unary},
};
use hexlift_tensor::{DType, Encoding, Range};

use super::{floats, graph::DecoderGraph};
use crate::{
    Config, Shape,
    contract::{COS, MASK, MASKED, SIN},
};

pub(super) struct Positions<'a> {
    config: &'a Config,
    pub shape: Shape,
    inputs: HashMap<String, Value>,
    /// By the window that they have.
    masks: HashMap<Option<usize>, Value>,
}

/// RoPE's cosines and sines, as `[1, tokens, 1, pairs]`.
#[derive(Clone, Copy)]
pub(super) struct Angles {
    pub cos: Value,
    pub sin: Value,
}

fn mask_encoding() -> Encoding {
    Encoding::covering(Range::new(MASKED, 0.0), 16)
}

impl<'a> Positions<'a> {
    pub fn new(config: &'a Config, shape: Shape) -> Self {
        Self {
            config,
            shape,
            inputs: HashMap::new(),
            masks: HashMap::new(),
        }
    }

    /// The rows and columns of the image that the queries of one head of keys make, a head after another. Of the layouts
    /// that were simulated this is the fastest, for one token and for 128.
    pub fn query_grid(&self) -> [usize; 2] {
        let tokens = self.shape.tokens;
        let columns = if tokens.is_multiple_of(8) { 8 } else { tokens };
        [self.group() * tokens / columns, columns]
    }

    fn group(&self) -> usize {
        self.config.heads / self.config.kv_heads
    }

    /// The additive mask of a layer, for queries in that grid. This may begin a block of its own.
    pub fn mask(&mut self, g: &mut DecoderGraph, layer: usize, is_quantized: bool) -> Result<Value> {
        let Shape { tokens, context } = self.shape;
        let has_window = self.config.layer_kinds[layer].has_window;
        let window = self.config.window.filter(|&window| has_window && window < context);
        if let Some(&mask) = self.masks.get(&window) {
            return Ok(mask);
        }
        let encoding = is_quantized.then(mask_encoding);
        let mut mask = self.input(g, MASK, context, InputRole::AdditiveMask, encoding)?;
        if let Some(window) = window {
            mask = within_window(g, mask, self.shape, window, is_quantized)?;
        }
        // That of one token is broadcast.
        if tokens > 1 {
            g.begin_block("grouped_mask", "mask");
            let [rows, columns] = self.query_grid();
            mask = g.ir.concat(&vec![mask; self.group()], 2)?;
            mask = g.encode(mask, encoding)?;
            mask = g.ir.reshape(mask, &[1, rows, columns, context])?;
        }
        self.masks.insert(window, mask);
        Ok(mask)
    }

    /// `None` for a layer without RoPE.
    pub fn angles(&mut self, g: &mut DecoderGraph, layer: usize, is_quantized: bool) -> Result<Option<Angles>> {
        let Some((prefix, rope)) = self.config.rope_of(layer) else {
            return Ok(None);
        };
        let encoding = is_quantized.then(|| Encoding::covering(Range::new(-1.0, 1.0), 16));
        let mut table = |name| -> Result<Value> {
            let input = self.input(g, &format!("{prefix}{name}"), rope.pairs, InputRole::Data, encoding)?;
            Ok(g.ir.reshape(input, &[1, self.shape.tokens, 1, rope.pairs])?)
        };
        Ok(Some(Angles {
            cos: table(COS)?,
            sin: table(SIN)?,
        }))
    }

    fn input(
        &mut self,
        g: &mut DecoderGraph,
        name: &str,
        width: usize,
        role: InputRole,
        encoding: Option<Encoding>,
    ) -> Result<Value> {
        if let Some(&input) = self.inputs.get(name) {
            return Ok(input);
        }
        let input = g.input(name, floats([1, 1, self.shape.tokens, width]), role)?;
        let input = g.encode(input, encoding)?;
        self.inputs.insert(name.to_owned(), input);
        Ok(input)
    }
}

/// Genie's causal mask, with what lies before the window masked too.
///
/// The number of columns that a row sees is the length of the text up to its token. Each column has a greatest length at
/// which it is still in the window, and that is a constant, because Genie fills the cache from column 0. All of this is
/// exact in integers of 16 bits, so it needs no calibration, whose texts are shorter than most windows.
fn within_window(
    g: &mut DecoderGraph,
    causal: Value,
    shape: Shape,
    window: usize,
    is_quantized: bool,
) -> Result<Value> {
    let Shape { tokens, context } = shape;
    let counts = is_quantized.then(|| Encoding::new(16, 1.0, 0));
    let signed = is_quantized.then(|| Encoding::new(16, 1.0, 1 << 15));
    let masks = is_quantized.then(mask_encoding);
    g.begin_block("sliding_window", "mask");

    let shifted = g.ir.plus(causal, 1.0)?;
    let is_visible = g.ir.unary(Unary::RELU, shifted)?;
    let is_visible = g.encode(is_visible, counts)?;
    let length = g.ir.reduce(Reduction::Sum, is_visible, &[3])?;
    let length = g.encode(length, counts)?;

    let greatest_length = |at: usize| {
        let (row, column) = (at / context, at % context);
        match column.checked_sub(shape.past()) {
            None => context.min(column + window),
            Some(new) if row < new + window => context,
            Some(_) => 0,
        }
    };
    // The rows differ only if the tokens of one call are more than the window.
    let rows = if tokens > window { tokens } else { 1 };
    let greatest =
        g.ir.table(DType::Float32, &[1, 1, rows, context], |at| greatest_length(at) as f64)?;
    let greatest = g.encode(greatest, counts)?;
    let room = g.ir.sub(greatest, length)?;
    let room = g.encode(room, signed)?;
    let outside = g.ir.scale(room, -f64::from(MASKED))?;
    let outside = g.encode(outside, masks)?;
    let mask = g.ir.binary(Binary::Min, causal, outside)?;
    g.encode(mask, masks)
}
