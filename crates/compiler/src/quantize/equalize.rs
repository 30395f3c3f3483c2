//! Cross-layer equalization: moves a factor for each channel from one layer's weights into the next one's, so that no
//! channel between them is far smaller than the others.

use std::collections::HashMap;

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Unary},
};
use hexlift_tensor::Tensor;

use super::weights::channel_ranges;

/// The first layer, and the values from it to the second one's input, which all commute with a positive factor.
fn chain_before(g: &Graph, second: Value, users: &HashMap<Value, u32>) -> Option<Vec<Value>> {
    let is_layer = |layer: Value| {
        let is_rescalable = |constant: &Value| g.tensor(*constant).is_some() && g.quant_params(*constant).is_none();
        matches!(g.op(layer), Some(Op::Conv(_) | Op::Linear(_))) && g.operands(layer)[1..].iter().all(is_rescalable)
    };
    if !is_layer(second) {
        return None;
    }
    let mut chain = vec![g.operands(second)[0]];
    loop {
        let last = *chain.last().filter(|last| users[last] == 1)?;
        match g.op(last)? {
            _ if is_layer(last) => return Some(chain),
            op if matches!(op, Op::Pool(_)) || *op == Unary::RELU.into() => chain.push(g.operands(last)[0]),
            Op::Binary(Binary::PRelu) if g.tensor(g.operands(last)[1]).is_some() => chain.push(g.operands(last)[0]),
            _ => return None,
        }
    }
}

/// Views `weights[taps.., inputs per group, outputs]` as `[taps, inputs per group, groups, outputs per group]`.
fn by_group(weights: &Tensor, channels: usize) -> Tensor {
    let &[ref taps @ .., depth, outputs] = weights.shape() else {
        unreachable!("weights have two axes")
    };
    weights.reshape(&[
        taps.iter().product(),
        depth,
        channels / depth,
        outputs * depth / channels,
    ])
}

/// For each channel between two layers, the factor by which it should shrink.
fn factors(first: &Tensor, second: &Tensor) -> Vec<f32> {
    /// A dead channel would otherwise get any factor at all.
    const MOST: f32 = 32.0;
    let made = channel_ranges(first);
    let inputs_last = by_group(second, made.len()).permute(&[0, 3, 2, 1]);
    let read = channel_ranges(&inputs_last.reshape(&[second.ty().elements() / made.len(), made.len()]));
    let ratios = made
        .iter()
        .zip(read)
        .map(|(made, read)| (made.magnitude() / read.magnitude()).sqrt());
    ratios
        .map(|ratio| {
            if ratio.is_normal() {
                ratio.clamp(MOST.recip(), MOST)
            } else {
                1.0
            }
        })
        .collect()
}

/// `None` if no two layers allow it.
pub(super) fn equalize(graph: &Graph) -> Option<Graph> {
    let live = graph.live();
    let mut graph = graph.clone();
    let users = live.iter().copied().collect();
    let mut constants: HashMap<Value, [Tensor; 2]> = HashMap::new();
    let times = |x: &Tensor, factors: &Tensor| {
        let products = x
            .floats()
            .iter()
            .zip(factors.broadcast(x.shape()).floats().iter())
            .map(|(x, factor)| x * factor)
            .collect();
        Tensor::from_vec(x.shape(), products).cast(x.dtype())
    };
    for &(second, _) in &live {
        let Some(chain) = chain_before(&graph, second, &users) else {
            continue;
        };
        let first = chain[chain.len() - 1];
        let [[made, bias], [read, second_bias]] = [first, second].map(|layer| {
            let own = || {
                [1, 2].map(|index| {
                    graph
                        .tensor(graph.operands(layer)[index])
                        .expect("it is a constant")
                        .clone()
                })
            };
            constants.remove(&layer).unwrap_or_else(own)
        });
        let factors = factors(&made, &read);
        let count = factors.len();
        let grouped = by_group(&read, factors.len());
        let shrink = Tensor::from_f32(&[count], factors.iter().map(|factor| factor.recip()));
        let grow = Tensor::from_vec(&[count], factors);
        let per_input = grow
            .reshape(&[1, grouped.shape()[2], grouped.shape()[1], 1])
            .permute(&[0, 2, 1, 3]);
        constants.insert(first, [times(&made, &shrink), times(&bias, &shrink)]);
        constants.insert(second, [times(&grouped, &per_input).reshape(read.shape()), second_bias]);
        for value in chain {
            let shape = [vec![1; graph.rank(value) - 1], vec![count]].concat();
            graph.rescale_labels(value, &grow.reshape(&shape).cast(graph.dtype(value)));
        }
    }
    if constants.is_empty() {
        return None;
    }
    // The copy visits the live values in the same order.
    let mut originals = live.into_iter();
    Some(graph.rebuild(|g, copy| {
        let Some([weights, bias]) = originals.next().and_then(|(original, _)| constants.remove(&original)) else {
            return copy;
        };
        let op = g.op(copy).expect("it is a layer").clone();
        let operands = [g.operands(copy)[0], g.constant(weights), g.constant(bias)];
        g.apply(op, &operands).expect("the constants kept their types")
    }))
}
