//! Smoothing of activation outliers, as in SmoothQuant (Xiao et al., 2022): a norm writes its largest channels smaller,
//! and the weights of the layers after it make up for that. Any other reader gets them back by a product.

use std::collections::HashMap;

use hexlift_diag::{Code, Error, Hint, Result};
use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op},
};
use hexlift_tensor::Tensor;

use crate::encodings::Smoothing;

/// A norm is smoothed if a channel reaches this many times what the median one does.
const OUTLIER: f32 = 4.0;

fn is_free(g: &Graph, constant: Value) -> bool {
    g.tensor(constant).is_some() && g.quant_params(constant).is_none()
}

fn takes_factors(g: &Graph, layer: Value) -> bool {
    matches!(g.op(layer), Some(Op::Linear(_))) && is_free(g, g.operands(layer)[1])
}

/// The norms that a layer reads, in order.
fn norms(g: &Graph) -> Vec<Value> {
    let is_norm = |value: &Value| {
        matches!(g.op(*value), Some(Op::Normalize(norm)) if norm.axis + 1 == g.rank(*value))
            && g.operands(*value)[1..].iter().all(|&constant| is_free(g, constant))
    };
    let layers = g.live().into_iter().filter(|&(layer, _)| takes_factors(g, layer));
    let mut norms: Vec<Value> = layers.map(|(layer, _)| g.operands(layer)[0]).filter(is_norm).collect();
    norms.sort_unstable();
    norms.dedup();
    norms
}

fn channel_count(g: &Graph, value: Value) -> usize {
    g.ty(value).shape[g.rank(value) - 1]
}

/// The factors for each norm that has outliers on these samples.
pub(super) fn measure(g: &Graph, samples: &[Vec<Tensor>]) -> Result<Vec<Smoothing>> {
    let norms = norms(g);
    if norms.is_empty() {
        return Ok(Vec::new());
    }
    let zeros = |&norm: &Value| (norm, vec![0.0_f32; channel_count(g, norm)]);
    let mut peaks: HashMap<Value, Vec<f32>> = norms.iter().map(zeros).collect();
    for inputs in samples {
        g.run_with(inputs, |value, operands| {
            let result = g.compute(value, &operands)?;
            if let Some(peaks) = peaks.get_mut(&value) {
                for row in result.floats().chunks(peaks.len()) {
                    peaks
                        .iter_mut()
                        .zip(row)
                        .for_each(|(peak, x)| *peak = peak.max(x.abs()));
                }
            }
            Ok(result)
        })?;
    }

    let mut smoothings = Vec::new();
    let mut seen = HashMap::<&str, usize>::new();
    for norm in norms {
        let node = &g.origin(norm).name;
        let count = seen.entry(node).or_default();
        *count += 1;
        let peaks = &peaks[&norm];
        let median = *peaks.clone().select_nth_unstable_by(peaks.len() / 2, f32::total_cmp).1;
        if median.is_normal() && peaks.iter().any(|&peak| peak >= OUTLIER * median) {
            smoothings.push(Smoothing {
                node: node.clone(),
                position: *count - 1,
                // The root shares the excess evenly between the activations and the weights.
                factors: peaks.iter().map(|peak| (peak / median).max(1.0).sqrt()).collect(),
            });
        }
    }
    Ok(smoothings)
}

/// The graph with these norms smoothed. Errors call their source `file`.
pub(super) fn apply(graph: &Graph, smoothings: &[Smoothing], file: &str) -> Result<Graph> {
    let norms = norms(graph);
    let mut by_norm = HashMap::new();
    for Smoothing {
        node,
        position,
        factors,
    } in smoothings
    {
        let mut of_node = norms.iter().filter(|&&norm| graph.origin(norm).name == *node);
        match of_node.nth(*position) {
            Some(&norm) if channel_count(graph, norm) == factors.len() => by_norm.insert(norm, factors),
            _ => {
                let message = format!(
                    "`{file}` smooths `{node}`, which is no norm of {} channels before a layer",
                    factors.len()
                );
                return Err(Error::bad_input(Code::EncodingsMismatch, message, Hint::CalibrateAgain));
            }
        };
    }

    // The copy visits the live values in the same order.
    let mut originals = graph.live().into_iter();
    Ok(graph.rebuild(|g, copy| {
        let (original, _) = originals.next().expect("each copy has an original");
        let rewritten = if let Some(factors) = by_norm.get(&original) {
            smoothed_norm(g, copy, factors)
        } else if takes_factors(graph, original) && by_norm.contains_key(&graph.operands(original)[0]) {
            layer_of_smoothed(g, copy)
        } else {
            Ok(copy)
        };
        rewritten.expect("the constants kept their types")
    }))
}

/// The norm divided by the factors, times the factors.
fn smoothed_norm(g: &mut Graph, norm: Value, factors: &[f32]) -> hexlift_ir::Result<Value> {
    let (op, &[x, scale, bias]) = (g.op(norm).expect("it is a norm").clone(), g.operands(norm)) else {
        unreachable!("a norm has three operands")
    };
    let shape = g.shape(scale);
    let grow = g.table(g.dtype(norm), &shape, |at| factors[at].into())?;
    let shrink = g.table(g.dtype(norm), &shape, |at| f64::from(factors[at]).recip())?;
    let operands = [x, g.mul(scale, shrink)?, g.mul(bias, shrink)?];
    let smoothed = g.apply(op, &operands)?;
    g.mul(smoothed, grow)
}

/// A layer that reads [`smoothed_norm`]'s product, with that product folded into its weights.
fn layer_of_smoothed(g: &mut Graph, layer: Value) -> hexlift_ir::Result<Value> {
    let (op, &[product, weights, bias]) = (g.op(layer).expect("it is a layer").clone(), g.operands(layer)) else {
        unreachable!("a layer has three operands")
    };
    let Some([smoothed, grow]) = g.as_binary(product, Binary::Mul) else {
        return Ok(layer);
    };
    let per_input = g.reshape(grow, &[g.ty(grow).elements(), 1])?;
    let weights = g.mul(weights, per_input)?;
    g.apply(op, &[smoothed, weights, bias])
}
