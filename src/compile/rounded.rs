//! The quantized weights of a first build. Rounding them again would be most of our part of a timing trial.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hexlift_compiler::{Program, Quantizer};
use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_tensor::QuantizedTensor;

/// A layer's node and the shape of its weights. That tells enough for a time, but not for a result.
type LayerKey = (String, Vec<usize>);

pub(super) struct RoundedWeights(HashMap<LayerKey, Vec<Option<Arc<QuantizedTensor>>>>);

/// The layers with each key, in order.
fn layers(g: &Graph) -> HashMap<LayerKey, Vec<Value>> {
    let mut layers = HashMap::<LayerKey, Vec<Value>>::new();
    for (value, _) in g.live() {
        if g.op(value).is_some_and(Op::has_weights) {
            let key = (g.origin(value).name.clone(), g.ty(g.operands(value)[1]).shape.clone());
            layers.entry(key).or_default().push(value);
        }
    }
    layers
}

impl RoundedWeights {
    pub fn of(program: &Program) -> Self {
        let weights = |layers: Vec<Value>| {
            layers
                .into_iter()
                .map(|layer| program.quantized_weights(layer).cloned())
                .collect()
        };
        Self(
            layers(program.graph())
                .into_iter()
                .map(|(key, layers)| (key, weights(layers)))
                .collect(),
        )
    }

    /// Presets the weights of the layers that the passes left as they were in the first build.
    pub fn preset_in(&self, quantizer: &mut Quantizer) {
        let g = quantizer.optimized().graph();
        // A preset would also replace a table that is tied to a layer's weights.
        let tables: HashSet<Value> = g
            .live()
            .into_iter()
            .filter_map(|(value, _)| g.operands(value).first().copied())
            .collect();
        let mut presets = Vec::new();
        for (key, layers) in layers(g) {
            let Some(known) = self.0.get(&key).filter(|known| known.len() == layers.len()) else {
                continue;
            };
            for (layer, rounded) in layers.into_iter().zip(known) {
                let weights = g.operands(layer)[1];
                if let Some(rounded) = rounded
                    && !tables.contains(&weights)
                {
                    presets.push((weights, rounded.clone()));
                }
            }
        }
        for (weights, rounded) in presets {
            quantizer.preset_constant(weights, rounded);
        }
    }
}
