//! Finds the parts that an output joins, such as a detector's boxes and scores, and the constants added to them.
//!
//! Each element is followed through the last operators of the graph, back to the layers that mix elements.

use std::collections::HashMap;

use hexlift_ir::{
    Graph, Imported, Value,
    ops::{Binary, Op, Pad, PadMode, Real, Unary, broadcast_shapes},
};
use hexlift_tensor::{DType, Tensor, TensorType};

use super::masks::masked_values;

/// How many operators before an output are followed. It keeps the work linear in long chains.
const DEEPEST: usize = 48;
/// Factors belong to different parts if there is this ratio between them, with none in between.
const GAP: f32 = 32.0;
/// A constant with up to this many values was written by hand. One with more was learned, and has outliers.
const FEW_VALUES: usize = 16;
/// A wider layer gives classes or features, which have one scale.
const WIDEST_HEAD: usize = 1024;

/// How the elements of a tensor fall into parts, each of which is judged on its own scale.
#[derive(Clone)]
pub struct Parts {
    /// The part of each element, as a float32 tensor of the same shape, so that it can be rearranged alike.
    labels: Tensor,
    /// The constant that was added to each element.
    offsets: Tensor,
    /// For each part, whether it comes from a bounded function. A probability's mean means something, unlike an offset.
    is_bounded: Vec<bool>,
    holds_mask: bool,
}

fn zeros(shape: &[usize]) -> Tensor {
    Tensor::scalar(DType::Float32, 0.0).broadcast(shape)
}

impl Parts {
    /// One part, of which nothing is known.
    pub fn whole(shape: &[usize]) -> Self {
        Self {
            labels: zeros(shape),
            offsets: zeros(shape),
            is_bounded: vec![false],
            holds_mask: false,
        }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.labels.ty().elements()
    }

    pub(crate) fn count(&self) -> usize {
        self.is_bounded.len()
    }

    /// The part of each element, in row-major order.
    pub(crate) fn labels(&self) -> Vec<usize> {
        self.labels.floats().iter().map(|&label| label as usize).collect()
    }

    pub(super) fn offsets(&self) -> Vec<f32> {
        self.offsets.to_f32()
    }

    pub(super) fn is_bounded(&self, part: usize) -> bool {
        self.is_bounded[part]
    }

    pub(super) fn holds_mask(&self) -> bool {
        self.holds_mask
    }

    fn without_offsets(self) -> Self {
        Self {
            offsets: zeros(self.labels.shape()),
            ..self
        }
    }

    /// Broadcast to `shape`, and split wherever `other` has another label.
    fn refined(&self, other: &Tensor, shape: &[usize]) -> Self {
        let own = self.labels.without_repeats();
        let other = other.without_repeats();
        let distinct = broadcast_shapes(&[own.shape(), other.shape()]).expect("the operands broadcast");
        let own = own.broadcast(&distinct).floats();
        let other = other.broadcast(&distinct).floats();
        let mut numbers = HashMap::new();
        let mut is_bounded = Vec::new();
        let label = |(&own, &other): (&f32, &f32)| {
            *numbers.entry((own as usize, other as usize)).or_insert_with(|| {
                is_bounded.push(self.is_bounded[own as usize]);
                (is_bounded.len() - 1) as f32
            })
        };
        let labels = Tensor::from_f32(&distinct, own.iter().zip(other.iter()).map(label)).broadcast(shape);
        Self {
            labels,
            offsets: self.offsets.broadcast(shape),
            is_bounded,
            holds_mask: false,
        }
    }
}

impl Parts {
    /// The parts of each output of a model. The passes would change how its masks look.
    pub fn of_outputs(model: &Imported) -> Vec<Self> {
        let g = &model.graph;
        let traced = trace_parts(g);
        let masked = masked_values(g);
        let parts = |(_, output): &(String, Value)| Self {
            holds_mask: masked.contains(output),
            ..parts_of(g, &traced, *output)
        };
        g.outputs().iter().map(parts).collect()
    }
}

/// The parts of the outputs, and of the float values that lead to them element by element.
pub(crate) fn trace_parts(g: &Graph) -> HashMap<Value, Parts> {
    let live = g.live();
    let mut depths: HashMap<Value, usize> = g.outputs().iter().map(|(_, output)| (*output, 0)).collect();
    for (value, _) in live.iter().rev() {
        let Some(depth) = depths.get(value).copied() else {
            continue;
        };
        if depth < DEEPEST && g.op(*value).is_some_and(Op::keeps_elements_apart) {
            for operand in g.operands(*value) {
                depths
                    .entry(*operand)
                    .and_modify(|known| *known = (depth + 1).min(*known))
                    .or_insert(depth + 1);
            }
        }
    }
    let mut traced = HashMap::new();
    for (value, _) in live {
        if depths.contains_key(&value) && g.dtype(value).is_float() && g.op(value).is_some() {
            let parts = trace(g, &traced, value).unwrap_or_else(|| Parts::whole(&g.shape(value)));
            traced.insert(value, parts);
        }
    }
    traced
}

fn parts_of(g: &Graph, traced: &HashMap<Value, Parts>, value: Value) -> Parts {
    traced
        .get(&value)
        .cloned()
        .unwrap_or_else(|| Parts::whole(&g.shape(value)))
}

/// `None` is one part.
fn trace(g: &Graph, traced: &HashMap<Value, Parts>, value: Value) -> Option<Parts> {
    let op = g.op(value)?;
    let operands = g.operands(value);
    let shape = g.shape(value);
    let operand = |index: usize| parts_of(g, traced, operands[index]);
    let floats = TensorType::new(DType::Float32, shape.clone());
    Some(match op {
        Op::Cast(_) | Op::FakeQuant(_) => operand(0),
        Op::Softmax(softmax) => Parts {
            is_bounded: vec![!softmax.log],
            ..Parts::whole(&shape)
        },
        Op::Unary(Unary::Atan | Unary::Cos | Unary::Erf | Unary::Sigmoid | Unary::Sin | Unary::Tanh) => Parts {
            is_bounded: vec![true; operand(0).count()],
            ..operand(0).without_offsets()
        },
        Op::Unary(Unary::Clip(..)) => operand(0),
        Op::Unary(_) => operand(0).without_offsets(),
        Op::Binary(binary) => trace_binary(g, *binary, [operands[0], operands[1]], [operand(0), operand(1)], &shape)?,
        Op::Select(_) => {
            let (live, other) = if g.tensor(operands[1]).is_some() {
                (2, 1)
            } else {
                (1, 2)
            };
            let both = operand(live).refined(&operand(other).labels, &shape).without_offsets();
            match g.tensor(operands[0]) {
                Some(condition) => both.refined(&condition.cast(DType::Float32), &shape),
                None => both,
            }
        }
        Op::Concat(_) => {
            let mut joined = Parts {
                is_bounded: Vec::new(),
                ..Parts::whole(&shape)
            };
            let mut labels = Vec::new();
            let mut offsets = Vec::new();
            for part in (0..operands.len()).map(operand) {
                let first = joined.count() as f64;
                labels.push(
                    part.labels
                        .without_repeats()
                        .map(|label| first + label)
                        .broadcast(part.labels.shape()),
                );
                offsets.push(part.offsets);
                joined.is_bounded.extend(part.is_bounded);
            }
            joined.labels = op.evaluate(&Vec::from_iter(&labels), &floats).ok()?;
            joined.offsets = op.evaluate(&Vec::from_iter(&offsets), &floats).ok()?;
            // An empty part, which a slice left over, is dropped.
            joined.refined(&zeros(&shape), &shape)
        }
        Op::Pad(pad) => {
            let mut parts = operand(0);
            let padded = |tensor: &Tensor, fill: f32| {
                let is_filled = matches!(pad.mode, PadMode::Constant(_));
                let mode = if is_filled {
                    PadMode::Constant(Real(fill))
                } else {
                    pad.mode
                };
                Op::from(Pad { mode, ..pad.clone() }).evaluate(&[tensor], &floats).ok()
            };
            parts.labels = padded(&parts.labels, parts.count() as f32)?;
            parts.offsets = padded(&parts.offsets, 0.0)?;
            parts.is_bounded.push(false);
            parts
        }
        _ if op.only_moves_data() => {
            let parts = operand(0);
            Parts {
                labels: moved(g, value, &parts.labels)?,
                offsets: moved(g, value, &parts.offsets)?,
                ..parts
            }
        }
        Op::Conv(_) | Op::ConvTranspose(_) | Op::Linear(_) | Op::MatMul(_) => trace_layer(g, value)?,
        _ => return None,
    })
}

/// What a rearranging operator makes of a tensor in the place of its data.
fn moved(g: &Graph, value: Value, data: &Tensor) -> Option<Tensor> {
    let op = g.op(value)?;
    let shape = g.shape(value);
    let distinct = data.without_repeats();
    if distinct.ty().elements() == 1 {
        return Some(distinct.reshape(&[]).broadcast(&shape));
    }
    let mut operands = vec![data.clone()];
    if let Op::Gather(gather) = op {
        let indices = g.operands(value)[1];
        // Which rows are picked at run time makes no difference if all rows are alike.
        let rows_are_alike = || data.slice(gather.axis, 0, 0, data.shape()[gather.axis]).to_bytes() == data.to_bytes();
        operands.push(match g.tensor(indices) {
            Some(known) => known.clone(),
            None if rows_are_alike() => Tensor::scalar(DType::Int64, 0.0).broadcast(&g.shape(indices)),
            None => return None,
        });
    }
    op.evaluate(&Vec::from_iter(&operands), &TensorType::new(DType::Float32, shape))
        .ok()
}

fn trace_binary(g: &Graph, op: Binary, operands: [Value; 2], parts: [Parts; 2], shape: &[usize]) -> Option<Parts> {
    let [left, right] = operands.map(|operand| g.tensor(operand).map(|tensor| tensor.cast(DType::Float32)));
    let floats = TensorType::new(DType::Float32, shape);
    let offsets = |a: &Tensor, b: &Tensor| Op::from(op).evaluate(&[a, b], &floats).ok();
    let [first, second] = parts;
    Some(match (op, left, right) {
        (Binary::Mul | Binary::Div, None, Some(factors)) => Parts {
            offsets: offsets(&first.offsets, &factors)?,
            ..first.refined(&by_magnitude(&factors), shape)
        },
        (Binary::Add | Binary::Sub, left, right) => {
            let offsets = offsets(
                left.as_ref().unwrap_or(&first.offsets),
                right.as_ref().unwrap_or(&second.offsets),
            )?;
            let (live, other) = if left.is_some() {
                (second, first)
            } else {
                (first, second)
            };
            Parts {
                offsets,
                ..live.refined(&other.labels, shape)
            }
        }
        _ => first.refined(&second.labels, shape).without_offsets(),
    })
}

/// A layer's channels are parts if a scaling of its result was folded into its weights.
fn trace_layer(g: &Graph, layer: Value) -> Option<Parts> {
    let operands = g.operands(layer);
    let shape = g.shape(layer);
    let weights = g.tensor(operands[1])?;
    let channels = *shape.last()?;
    if channels > WIDEST_HEAD {
        return None;
    }
    let mut squares = vec![0.0; channels];
    for row in weights.floats().chunks(channels) {
        squares
            .iter_mut()
            .zip(row)
            .for_each(|(sum, weight)| *sum += weight * weight);
    }
    let norms = Tensor::from_f32(&[channels], squares.into_iter().map(f32::sqrt));
    let mut parts = Parts::whole(&shape).refined(&by_magnitude(&norms).broadcast(&shape), &shape);
    if let Some(bias) = operands.get(2).and_then(|&bias| g.tensor(bias)) {
        parts.offsets = bias.cast(DType::Float32).broadcast(&shape);
    }
    Some(parts)
}

/// A label for each factor, which changes at every wide gap between their magnitudes.
fn by_magnitude(factors: &Tensor) -> Tensor {
    let distinct = factors.without_repeats();
    let mut sizes: Vec<f32> = distinct.floats().iter().map(|factor| factor.abs()).collect();
    sizes.sort_by(f32::total_cmp);
    let is_written = sizes.chunk_by(|a, b| a == b).count() <= FEW_VALUES;
    // A few of the smallest learned factors are dead channels, which nobody reads.
    let fewest_below = if is_written { 1 } else { sizes.len() / 2 };
    let gaps = sizes
        .windows(2)
        .zip(1..)
        .filter(|(pair, below)| pair[1] > GAP * pair[0] && *below >= fewest_below);
    let starts: Vec<f32> = gaps.map(|(pair, _)| pair[1]).collect();
    let label = |factor: f64| starts.partition_point(|&start| f64::from(start) <= factor.abs()) as f64;
    distinct.map(label).broadcast(factors.shape())
}
