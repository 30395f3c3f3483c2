//! Finds the elements of an output that belong to padded positions, which no app reads.
//!
//! To ignore a real position would hide an error. So an input counts as a mask only if it is seen to hide a key from
//! attention, and an axis of an output counts as the sequence only if it comes from that of the keys.

use std::collections::HashMap;

use hexlift_ir::{
    Graph, Imported, InputRole, Value,
    ops::{Binary, Op},
};
use hexlift_tensor::{DType, Tensor};

use super::axes::Axis;

/// A score at or below this has no weight after a softmax.
const HIDDEN_SCORE: f32 = -100.0;
/// What an additive mask holds at a padded position.
const ADDITIVE_PADDING: f64 = -10_000.0;
/// By convention, an input of this name is zero at padded positions, even in a model without attention.
const CONVENTIONAL_NAME: &str = "attention_mask";

/// Which elements of an output are at padded positions. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Padding(Option<PaddedOutput>);

#[derive(Clone, Debug)]
struct PaddedOutput {
    mask: Mask,
    /// The axes along which the positions lie. Attention's weights have two.
    sequences: Vec<Axis>,
    elements: usize,
}

/// An input with a value for each position of each row of the batch.
#[derive(Clone, Copy, Debug)]
struct Mask {
    input: usize,
    batch: usize,
    length: usize,
    marker: Marker,
}

/// What a mask holds at a padded position.
#[derive(Clone, Copy, Debug)]
enum Marker {
    Zero,
    One,
    VeryNegative,
}

impl Marker {
    fn marks(self, value: f32) -> bool {
        match self {
            Self::Zero => value == 0.0,
            Self::One => value == 1.0,
            Self::VeryNegative => value <= HIDDEN_SCORE,
        }
    }
}

impl Padding {
    /// The padding of each output of a model.
    pub fn of_outputs(model: &Imported) -> Vec<Self> {
        let g = &model.graph;
        let mut paddings = vec![Self::default(); g.outputs().len()];
        for (input, role) in model.input_roles().into_iter().enumerate().take(model.inputs().len()) {
            if !matches!(role, InputRole::KeepMask | InputRole::AdditiveMask | InputRole::Data) {
                continue;
            }
            let Some(masking) = Masking::of(g, input) else { continue };
            let mask = masking.mask;
            for axes in masking.sequences(g, model.inputs().len()) {
                for (padding, (_, output)) in paddings.iter_mut().zip(g.outputs()) {
                    let has_batch = mask.batch == 1 || g.shape(*output).first() == Some(&mask.batch);
                    if has_batch && let Some(sequences) = axes.get(output) {
                        padding.0.get_or_insert_with(|| PaddedOutput {
                            mask,
                            sequences: sequences.clone(),
                            elements: g.ty(*output).elements(),
                        });
                    }
                }
            }
        }
        paddings
    }

    /// For each element of the output, whether it counts on this sample. `None` if all do.
    pub fn counted(&self, inputs: &[Tensor]) -> Option<Vec<bool>> {
        let PaddedOutput {
            mask,
            sequences,
            elements,
        } = self.0.as_ref()?;
        let values = inputs.get(mask.input)?.floats();
        let is_padded: Vec<bool> = values.iter().map(|&value| mask.marker.marks(value)).collect();
        // A sample that is all padding would otherwise pass with nothing compared.
        if is_padded.len() != mask.batch * mask.length || !is_padded.contains(&true) || !is_padded.contains(&false) {
            return None;
        }
        let counts = |at: usize| {
            let row = &is_padded[at / (elements / mask.batch) * mask.length..];
            sequences.iter().all(|axis| !row[at / axis.stride % axis.size])
        };
        Some((0..*elements).map(counts).collect())
    }
}

/// A mask, and the attention scores that it hides.
struct Masking {
    mask: Mask,
    /// Their last axis is that of the keys. There are none if only its name says that the input is a mask.
    scores: Vec<Value>,
}

impl Masking {
    fn of(g: &Graph, input: usize) -> Option<Self> {
        let (name, value) = &g.inputs()[input];
        let shape = g.shape(*value);
        let (&length, leading) = shape.split_last()?;
        let batch = leading.first().copied().unwrap_or(1);
        let has_softmax = |(value, _): &(Value, u32)| matches!(g.op(*value), Some(Op::Softmax(_)));
        if length < 2 || batch * length != g.ty(*value).elements() || batch == 0 {
            return None;
        }
        let mask = |marker| Mask {
            input,
            batch,
            length,
            marker,
        };
        // Masks are integers or flags, or say what they are. To probe any other input would run the model.
        let may_be_mask = !g.dtype(*value).is_float() || hexlift_ir::roles::names_a_mask(name);
        if may_be_mask && g.live().iter().any(has_softmax) {
            let probes = [
                (Marker::Zero, 1.0, 0.0),
                (Marker::One, 0.0, 1.0),
                (Marker::VeryNegative, 0.0, ADDITIVE_PADDING),
            ];
            for (marker, real, padded) in probes {
                let with_last = |last: f64| {
                    let values = (1..=batch * length).map(|at| if at % length == 0 { last } else { real });
                    hidden_scores(g, *value, &Tensor::from_reals(g.dtype(*value), &shape, values), length)
                };
                let without_padding = with_last(real);
                let mut with_padding = with_last(padded);
                with_padding
                    .retain(|scores, hidden| without_padding.get(scores).is_some_and(|before| *hidden > *before));
                if !with_padding.is_empty() {
                    return Some(Self {
                        mask: mask(marker),
                        scores: with_padding.into_keys().collect(),
                    });
                }
            }
        }
        (name == CONVENTIONAL_NAME && shape.len() == 2).then(|| Self {
            mask: mask(Marker::Zero),
            scores: Vec::new(),
        })
    }

    /// For each axis of another input that the mask is for, where it lies in each value.
    fn sequences(&self, g: &Graph, input_count: usize) -> Vec<HashMap<Value, Vec<Axis>>> {
        let Mask { batch, length, .. } = self.mask;
        let keys = Axis {
            stride: 1,
            size: length,
        };
        let mut found = Vec::new();
        for (index, (name, input)) in g.inputs()[..input_count].iter().enumerate() {
            let shape = g.shape(*input);
            for axis in (0..shape.len()).filter(|&axis| index != self.mask.input && shape[axis] == length) {
                let axes = trace_axis(g, *input, Axis::of(&shape, axis));
                let has_keys = |scores: &Value| axes.get(scores).is_some_and(|axes| axes.contains(&keys));
                let is_conventional = axis == 1 && shape[0] == batch && !name.starts_with("decoder");
                if self.scores.iter().any(has_keys) || (self.scores.is_empty() && is_conventional) {
                    found.push(axes);
                }
            }
        }
        found
    }
}

fn trace_axis(g: &Graph, input: Value, axis: Axis) -> HashMap<Value, Vec<Axis>> {
    let mut traced = HashMap::from([(input, vec![axis])]);
    for (value, _) in g.live() {
        let mut axes = Vec::new();
        for (position, operand) in g.operands(value).iter().enumerate() {
            for axis in traced.get(operand).into_iter().flatten() {
                match axis.through(g, value, position) {
                    Some(axis) if !axes.contains(&axis) => axes.push(axis),
                    _ => {}
                }
            }
        }
        if !axes.is_empty() {
            traced.insert(value, axes);
        }
    }
    traced
}

/// Computes what depends on the mask alone, and applies that to scores of zero. Returns, for each tensor of scores
/// that it is applied to, how often the last key is hidden.
fn hidden_scores(g: &Graph, input: Value, mask: &Tensor, length: usize) -> HashMap<Value, usize> {
    let mut known = HashMap::from([(input, mask.clone())]);
    let mut hidden = HashMap::new();
    for (value, _) in g.live() {
        let Some(op) = g.op(value) else { continue };
        let operands = g.operands(value);
        if op.has_weights()
            || matches!(op, Op::MatMul(_))
            || !operands.iter().any(|operand| known.contains_key(operand))
        {
            continue;
        }
        let tensor = |operand: &Value| known.get(operand).or(g.tensor(*operand)).cloned();
        if let Some(tensors) = operands.iter().map(tensor).collect::<Option<Vec<_>>>() {
            // An embedding of the input is no mask, and may be large.
            let is_lookup = matches!(op, Op::Gather(_)) && !known.contains_key(&operands[0]);
            if !is_lookup && let Ok(result) = g.compute(value, &tensors) {
                known.insert(value, result);
            }
            continue;
        }
        let applies_mask = matches!(op, Op::Binary(Binary::Add | Binary::Sub) | Op::Select(_));
        // The layers of a model share one mask, so the first few show all that there is to see.
        if applies_mask && g.dtype(value).is_float() && g.shape(value).last() == Some(&length) && hidden.len() < 4 {
            let or_zeros = |operand: &Value| {
                tensor(operand).unwrap_or_else(|| Tensor::scalar(g.dtype(*operand), 0.0).broadcast(&g.shape(*operand)))
            };
            if let Ok(scores) = g.compute(value, &Vec::from_iter(operands.iter().map(or_zeros))) {
                let last_keys = scores.slice(g.rank(value) - 1, length - 1, 1, 1).cast(DType::Float32);
                hidden.insert(
                    value,
                    last_keys
                        .floats()
                        .iter()
                        .filter(|&&score| score <= HIDDEN_SCORE)
                        .count(),
                );
            }
        }
    }
    hidden
}
