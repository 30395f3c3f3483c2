//! The simplifications that every node gets as it is added, so that rewrites meet one form of each thing.

use std::collections::HashSet;

use hexlift_tensor::TensorType;

use super::{Graph, Value};
use crate::{
    error::Result,
    ops::{Op, Reshape, Transpose},
};

impl Graph {
    /// The earliest value of which every element of `value` is a copy.
    pub fn selected_from(&self, mut value: Value) -> Value {
        while self.op(value).is_some_and(Op::only_selects) {
            value = self.operands(value)[0];
        }
        value
    }

    /// Whether some of a value comes straight from an input, which may hold infinities. A weight of zero makes
    /// NaN of those.
    pub fn passes_an_input(&self, value: Value) -> bool {
        let mut waiting = vec![value];
        let mut seen = HashSet::new();
        while let Some(source) = waiting.pop().map(|part| self.selected_from(part)) {
            match self.op(source) {
                None if self.tensor(source).is_none() => return true,
                Some(Op::Concat(_)) if seen.insert(source) => waiting.extend(self.operands(source)),
                _ => {}
            }
        }
        false
    }

    /// How many elements go into each result of a reduction.
    pub fn reduced_count(&self, reduction: Value) -> f64 {
        (self.ty(self.operands(reduction)[0]).elements() / self.ty(reduction).elements()) as f64
    }

    /// A simpler way to the result of `op`, which has type `ty`.
    pub(super) fn canonicalize(&mut self, op: &Op, inputs: &[Value], ty: &TensorType) -> Option<Result<Value>> {
        let x = inputs[0];
        let keeps_type = self.ty(x) == ty;
        let does_nothing = match op {
            Op::Cast(_)
            | Op::NarrowingCast(_)
            | Op::Reshape(_)
            | Op::Broadcast(_)
            | Op::Concat(_)
            | Op::Pad(_)
            | Op::Reduce(_) => keeps_type,
            Op::Slice(slice) => keeps_type && slice.spans.iter().all(|span| span.step > 0 || span.len == 1),
            Op::Transpose(Transpose(perm)) => perm.is_sorted(),
            Op::FakeQuant(_) => self.op(self.selected_from(x)) == Some(op),
            _ => false,
        };
        if does_nothing {
            return Some(Ok(x));
        }
        Some(match (op, self.op(x)) {
            (Op::Reshape(_), Some(Op::Reshape(_))) => self.apply(Reshape(ty.shape.clone()), &[self.operands(x)[0]]),
            (Op::Transpose(Transpose(second)), Some(Op::Transpose(Transpose(first)))) => {
                let both = second.iter().map(|&axis| first[axis]).collect();
                self.apply(Transpose(both), &[self.operands(x)[0]])
            }
            (Op::Binary(binary), _) if binary.commutes() && self.tensor(x).is_some() => {
                self.apply(*binary, &[inputs[1], x])
            }
            _ => return None,
        })
    }
}
