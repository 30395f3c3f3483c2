//! Which tensors share an encoding, and under which name.

use std::collections::{HashMap, HashSet};

use crate::{
    encoding::Fixed,
    graph::{Graph, Value},
    ops::{Op, Unary},
};

/// Each float that is not a constant has the encoding of its leader.
pub(super) struct Ties {
    leaders: HashMap<Value, Value>,
    /// Each value under each of its names, in order. One that the model does not name is called after its node.
    pub names: Vec<(String, Value)>,
}

/// The one encoding in which the NPU can give this result.
pub(super) fn required_encoding(op: &Op, bits: u8) -> Option<Fixed> {
    let step = (-f32::from(bits)).exp2();
    match op {
        Op::Softmax(softmax) if !softmax.log => Some(Fixed::new(bits, step, 0)),
        Op::Unary(Unary::Sigmoid) => Some(Fixed::new(bits, step, 0)),
        Op::Unary(Unary::Tanh) => Some(Fixed::new(bits, 2.0 * step, 1 << (bits - 1))),
        _ => None,
    }
}

fn is_barrier(g: &Graph, value: Value) -> bool {
    g.op(value) == Some(&Op::Unary(Unary::BARRIER))
}

/// Whether the result has the encoding of the first operand.
pub(super) fn keeps_encoding(g: &Graph, value: Value) -> bool {
    let keeps = |op: &Op| op.only_selects() || matches!(op, Op::Cast(_) | Op::Resize(_));
    (g.op(value).is_some_and(keeps) || is_barrier(g, value)) && g.dtype(g.operands(value)[0]).is_float()
}

impl Ties {
    /// The operands of the values in `apart` do not follow them.
    pub fn of(g: &Graph, apart: &HashSet<Value>) -> Self {
        let is_tensor = |value: &Value| g.dtype(*value).is_float() && g.tensor(*value).is_none();
        let live: Vec<Value> = g.live().into_iter().map(|(value, _)| value).collect();
        let values: Vec<Value> = live.iter().copied().filter(is_tensor).collect();

        // Forwards: what only selects or interpolates has its source's encoding. `None` is a reader that takes no part.
        let (mut sources, mut readers) =
            (HashMap::<Value, Value>::new(), HashMap::<Value, HashSet<Option<Value>>>::new());
        for &value in &live {
            let kept = g.operands(value).first().filter(|first| keeps_encoding(g, value) && is_tensor(first));
            sources.insert(value, kept.map_or(value, |first| sources[first]));
            if kept.is_none() || matches!(g.op(value), Some(Op::Resize(_))) {
                let reader = kept.is_none().then_some(value);
                g.operands(value).iter().for_each(|it| _ = readers.entry(sources[it]).or_default().insert(reader));
            }
        }
        g.outputs().iter().for_each(|(_, output)| _ = readers.entry(sources[output]).or_default().insert(None));

        // Backwards: a result that is only clipped or copied is rounded once, to the steps of what is made of it.
        let mut leaders = HashMap::new();
        for &value in values.iter().rev().filter(|value| sources[value] == **value) {
            let reader = readers.get(&value).filter(|all| all.len() == 1).and_then(|all| *all.iter().next()?);
            let is_bound = g.op(value).is_some_and(|op| required_encoding(op, 8).is_some() || keeps_encoding(g, value));
            let follows = |reader: &Value| match g.op(*reader) {
                _ if matches!(g.op(value), Some(Op::Quantize(_))) || apart.contains(reader) => false,
                Some(Op::Quantize(_)) => true,
                Some(Op::Concat(_) | Op::Select(_) | Op::Unary(Unary::Clip(..))) => !is_bound,
                _ => false,
            };
            leaders.insert(value, reader.filter(follows).map_or(value, |reader| leaders[&reader]));
        }
        let leaders = values.iter().map(|value| (*value, leaders[&sources[value]])).collect();

        let (mut names, mut unnamed) = (Vec::new(), HashMap::<&str, usize>::new());
        for value in values {
            names.extend(g.labels(value).iter().map(|label| (label.name.clone(), value)));
            if is_barrier(g, value) {
                // It takes no number, so that saved encodings name the same tensors with a guard as without.
                names.push((format!("{}#barrier", g.origin(value).name), value));
            } else if g.labels(value).is_empty() {
                let (node, count) = (&g.origin(value).name, unnamed.entry(&g.origin(value).name).or_default());
                *count += 1;
                names.push((format!("{node}#{count}"), value));
            }
        }
        Self { leaders, names }
    }

    pub fn leader(&self, value: Value) -> Option<Value> {
        self.leaders.get(&value).copied()
    }

    /// Each value under its first name, in order.
    pub fn values(&self) -> impl Iterator<Item = (&str, Value)> {
        self.names.chunk_by(|a, b| a.1 == b.1).map(|names| (names[0].0.as_str(), names[0].1))
    }

    pub fn leaders(&self) -> impl Iterator<Item = (&str, Value)> {
        self.values().filter(|(_, value)| self.leaders[value] == *value)
    }
}
