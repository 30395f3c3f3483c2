//! A rough model of each operator's time at each width, which is quick enough to order thousands of choices.

use std::collections::HashMap;

use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_target::rates::{BYTES_PER_US, products_per_us};

use super::{groups::Groups, sensitivity::NoiseSource};
use crate::scheme::Scheme;

/// How many elements of 8 bits the vector units write, or convert, in a microsecond of the simulation.
const ELEMENTS_PER_US: f64 = 12_000.0;
/// A layer writes its results this many times as fast.
const LAYER_SPEED_UP: f64 = 8.0;

/// The bits of what is in fixed point.
#[derive(Clone, Default)]
pub(super) struct Widths {
    /// By representative.
    activations: HashMap<Value, u8>,
    /// By layer.
    weights: HashMap<Value, u8>,
}

impl Widths {
    pub fn of(g: &Graph, groups: &Groups, scheme: &Scheme) -> Self {
        let mut widths = Self::default();
        for (_, value) in groups.activations() {
            if let Some(encoding) = scheme.encodings.get(&value)
                && groups.representative(value) == Some(value)
            {
                widths.activations.insert(value, encoding.bits);
            }
            if let Some(weights) = scheme.weights(g, value) {
                widths.weights.insert(value, weights.bits());
            }
        }
        widths
    }

    pub fn get(&self, source: NoiseSource) -> Option<u8> {
        match source {
            NoiseSource::Activation(value) => self.activations.get(&value).copied(),
            NoiseSource::Weights(layer) => self.weights.get(&layer).copied(),
        }
    }

    pub fn set(&mut self, source: NoiseSource, bits: Option<u8>) {
        let (widths, value) = match source {
            NoiseSource::Activation(value) => (&mut self.activations, value),
            NoiseSource::Weights(layer) => (&mut self.weights, layer),
        };
        match bits {
            Some(bits) => widths.insert(value, bits),
            None => widths.remove(&value),
        };
    }
}

pub(super) struct CostModel {
    operators: HashMap<Value, Operator>,
    /// The operators that read or write each group.
    neighbours: HashMap<Value, Vec<Value>>,
}

struct Operator {
    /// The activations that it reads and writes.
    tensors: Vec<Activation>,
    results: f64,
    /// The multiply-accumulates of a layer or a matrix product.
    products: Option<f64>,
    weights: f64,
}

struct Activation {
    representative: Value,
    elements: f64,
}

impl CostModel {
    pub fn new(g: &Graph, groups: &Groups) -> Self {
        let mut operators = HashMap::new();
        let mut neighbours = HashMap::<Value, Vec<Value>>::new();
        for (_, value) in groups.activations() {
            let Some(op) = g.op(value).filter(|op| !matches!(op, Op::Reshape(_))) else {
                continue;
            };
            let mut tensors = Vec::new();
            for &tensor in g.operands(value).iter().chain([&value]) {
                let Some(representative) = groups.representative(tensor) else {
                    continue;
                };
                let around = neighbours.entry(representative).or_default();
                if around.last() != Some(&value) {
                    around.push(value);
                }
                tensors.push(Activation {
                    representative,
                    elements: g.ty(tensor).elements() as f64,
                });
            }
            let multiplies = op.has_weights() || matches!(op, Op::MatMul(_));
            let weights = if op.has_weights() {
                g.ty(g.operands(value)[1]).elements()
            } else {
                0
            };
            let operator = Operator {
                tensors,
                results: g.ty(value).elements() as f64,
                products: multiplies.then(|| g.operations(value).unwrap_or(0) as f64),
                weights: weights as f64,
            };
            operators.insert(value, operator);
        }
        Self { operators, neighbours }
    }

    /// The operators whose time depends on a source's width.
    pub fn operators_at(&self, source: NoiseSource) -> Vec<Value> {
        match source {
            NoiseSource::Activation(value) => self.neighbours.get(&value).cloned().unwrap_or_default(),
            NoiseSource::Weights(layer) => vec![layer],
        }
    }

    /// Their time in microseconds.
    pub fn us_around(&self, source: NoiseSource, widths: &Widths) -> f64 {
        let operators = self.operators_at(source);
        operators.into_iter().map(|value| self.us(value, widths)).sum()
    }

    pub fn is_in_fp16(&self, value: Value, widths: &Widths) -> bool {
        self.operators[&value].width(widths).is_none()
    }

    fn us(&self, value: Value, widths: &Widths) -> f64 {
        let operator = &self.operators[&value];
        let width = operator.width(widths);
        let mut converted = 0.0;
        for tensor in &operator.tensors {
            if widths.activations.get(&tensor.representative).copied() != width {
                converted += tensor.elements;
            }
        }
        let writing_us = operator.results * f64::from(width.unwrap_or(16) / 8) / ELEMENTS_PER_US;
        let own_us = match operator.products {
            None => writing_us,
            Some(products) => {
                let bits = width.map(|bits| [widths.weights.get(&value).map_or(bits, |&own| own.min(bits)), bits]);
                let bytes = operator.weights * f64::from(bits.map_or(16, |[weights, _]| weights)) / 8.0;
                // Weights are read while others are multiplied, but the two do not overlap wholly.
                (products / products_per_us(bits)).hypot(bytes / BYTES_PER_US) + writing_us / LAYER_SPEED_UP
            }
        };
        own_us + converted / ELEMENTS_PER_US
    }
}

impl Operator {
    /// The most bits that one of its tensors has. `None` is fp16.
    fn width(&self, widths: &Widths) -> Option<u8> {
        self.tensors.iter().try_fold(0, |most, tensor| {
            Some(most.max(*widths.activations.get(&tensor.representative)?))
        })
    }
}
