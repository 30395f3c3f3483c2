//! Gathers, for the layers of a graph, the Hessians with which GPTQ rounds their weights.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use hexlift_ir::{
    Graph, Value,
    cpu::matrix,
    ops::{Op, Window, WindowAxis},
};
use hexlift_tensor::{QuantizedTensor, Tensor};
use ndarray::{Array2, Axis};
use rayon::prelude::*;

use super::{
    gptq::{Factors, Grid, Hessian},
    lpbq,
    settings::BlockSize,
};

/// Neighbouring pixels say nearly the same, so a sample adds at most about this many rows to a Hessian.
pub(super) const MOST_ROWS: usize = 4096;

/// What a layer's weights multiply. Layers with the same, such as attention's three projections, share a Hessian.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LayerInput {
    source: Value,
    /// `None` if the layer reads one position at a time.
    patches: Option<Patches>,
    /// This many neighbouring inputs may share a scale, and so are rounded one after the other.
    run: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Patches {
    window: Window,
    output_shape: Vec<usize>,
}

impl LayerInput {
    /// `None` for a layer that is not one matrix product.
    fn of(g: &Graph, layer: Value, block_size: Option<BlockSize>) -> Option<Self> {
        let patches = match g.op(layer)? {
            Op::Linear(_) => None,
            Op::Conv(conv) if conv.groups > 1 => return None,
            Op::Conv(conv) if conv.window.0.iter().all(|axis| *axis == WindowAxis::POINT) => None,
            Op::Conv(conv) => Some(Patches {
                window: conv.window.clone(),
                output_shape: g.shape(layer),
            }),
            _ => return None,
        };
        Some(Self {
            source: g.operands(layer)[0],
            patches,
            run: lpbq::block_size(g, layer, block_size).unwrap_or(1),
        })
    }

    /// Evenly spread rows of the matrix that the weights multiply (im2col).
    fn rows(&self, input: &Tensor, most: usize) -> Array2<f32> {
        let values = input.floats();
        let channels = input.shape()[input.shape().len() - 1];
        let Some(Patches { window, output_shape }) = &self.patches else {
            let all = matrix(&values, channels);
            let kept: Vec<usize> = (0..all.nrows()).step_by(row_step(all.nrows(), most)).collect();
            return all.select(Axis(0), &kept);
        };
        let places: usize = output_shape[..output_shape.len() - 1].iter().product();
        let step = row_step(places, most);
        let width = window.kernel().iter().product::<usize>() * channels;
        let mut rows = vec![0.0; places.div_ceil(step) * width];
        window.for_each_tap(output_shape, input.shape(), |place, tap, pixel| {
            if place.is_multiple_of(step) {
                let at = place / step * width + tap * channels;
                rows[at..][..channels].copy_from_slice(&values[pixel * channels..][..channels]);
            }
        });
        Array2::from_shape_vec((places.div_ceil(step), width), rows).expect("the rows are whole")
    }
}

/// The step is odd, so that the rows of an image do not all give the same columns.
fn row_step(rows: usize, most: usize) -> usize {
    rows.div_ceil(most) | 1
}

/// The Hessians while calibration runs.
pub(super) struct HessianSums {
    sums: Vec<(LayerInput, Hessian)>,
    /// For each layer, its place in `sums`.
    layers: HashMap<Value, usize>,
    rows_per_sample: usize,
}

impl HessianSums {
    pub fn new(g: &Graph, layers: &[Value], rows_per_sample: usize, block_size: Option<BlockSize>) -> Self {
        let mut all = Self {
            sums: Vec::new(),
            layers: HashMap::new(),
            rows_per_sample,
        };
        let mut places = HashMap::new();
        for &layer in layers {
            let Some(input) = LayerInput::of(g, layer, block_size) else {
                continue;
            };
            let place = *places.entry(input.clone()).or_insert(all.sums.len());
            if place == all.sums.len() {
                let weights = g.ty(g.operands(layer)[1]);
                all.sums.push((
                    input,
                    Hessian::new(weights.elements() / weights.shape[weights.rank() - 1]),
                ));
            }
            all.layers.insert(layer, place);
        }
        all
    }

    /// The values that [`Self::add`] needs of each sample.
    pub fn sources(&self) -> impl Iterator<Item = Value> {
        self.sums.iter().map(|(input, _)| input.source)
    }

    pub fn add(&mut self, samples: &[HashMap<Value, Tensor>]) {
        self.sums.par_iter_mut().for_each(|(input, hessian)| {
            for sample in samples {
                // A layer can also read a constant, of which nothing is observed.
                if let Some(tensor) = sample.get(&input.source) {
                    hessian.add(input.rows(tensor, self.rows_per_sample));
                }
            }
        });
    }

    pub fn factor(self, damping: f32) -> Hessians {
        let factor = |(input, hessian): (LayerInput, Hessian)| hessian.factor(damping, input.run);
        let factors = self.sums.into_par_iter().map(factor).collect();
        Hessians {
            factors,
            layers: self.layers,
            rounded: Mutex::default(),
        }
    }
}

/// The factored Hessians.
#[derive(Default)]
pub(super) struct Hessians {
    factors: Vec<Factors>,
    layers: HashMap<Value, usize>,
    /// The last result for each layer and width. A mixed-precision search asks for the same again and again.
    rounded: Mutex<HashMap<(Value, u8), Arc<QuantizedTensor>>>,
}

impl Hessians {
    /// The weights as GPTQ rounds them, if the layer has a Hessian and they have at most 8 bits.
    pub fn round(&self, layer: Value, weights: &Tensor, grid: Grid) -> Option<Arc<QuantizedTensor>> {
        let Grid { bits, scales, .. } = grid;
        let factors = &self.factors[*self.layers.get(&layer)?];
        if bits > 8 {
            return None;
        }
        let cache = || self.rounded.lock().expect("nothing panics with the lock");
        if let Some(earlier) = cache().get(&(layer, bits)).filter(|earlier| earlier.scales() == scales) {
            return Some(earlier.clone());
        }
        let rounded = Arc::new(factors.round(weights, grid));
        cache().insert((layer, bits), rounded.clone());
        Some(rounded)
    }
}
