//! What a rule sees besides the graph.

use std::cell::RefCell;

use hexlift_ir::{Graph, Value, ops::Op};

use super::{
    choice::{Choice, Decisions},
    options::{Numerics, PassOptions},
};

pub(crate) struct Context<'a> {
    pub options: &'a PassOptions,
    pub decisions: RefCell<Decisions>,
}

impl Context<'_> {
    /// Whether the choice is to be taken here, where it is possible. `pays` is the rule's own heuristic.
    pub fn choose(&self, g: &Graph, choice: Choice, pays: bool) -> bool {
        let node = &g.current_origin.name;
        let is_taken = match self.options.choices.get(&choice) {
            Some(&forced) => forced,
            None => self.recorded_decision(choice, node).unwrap_or(pays),
        };
        self.decisions
            .borrow_mut()
            .entry((choice, is_taken))
            .or_default()
            .insert(node.clone());
        is_taken
    }

    /// What the build that is being repeated decided at a node, unless that is left to the heuristic.
    fn recorded_decision(&self, choice: Choice, node: &str) -> Option<bool> {
        let recorded = self.options.recorded.as_ref()?;
        let Some(taken_at) = recorded.get(&choice) else {
            return Some(false);
        };
        taken_at.as_ref().map(|nodes| nodes.contains(node))
    }

    /// The width of most activations, if none will be stored in fp16.
    pub fn fixed_point_bits(&self) -> Option<u8> {
        match self.options.numerics {
            Numerics::FixedPoint { bits } => Some(bits),
            Numerics::Fp16 | Numerics::Mixed => None,
        }
    }

    /// Whether nothing will be quantized. A rule that asks either loses in fixed point or was measured only in fp16.
    pub fn in_fp16(&self) -> bool {
        self.options.numerics == Numerics::Fp16
    }

    /// Whether a tensor that a rule introduces is sure to have a number format. Beside imported encodings there may be
    /// no data to calibrate it on.
    pub fn can_add_activations(&self) -> bool {
        self.options.numerics != Numerics::Mixed
    }

    /// Whether the NPU may compute this value in fp16.
    pub fn may_be_fp16(&self, g: &Graph, value: Value) -> bool {
        let is_quantized =
            |&operand: &Value| g.tensor(operand).is_some() || matches!(g.op(operand), Some(Op::FakeQuant(_)));
        g.dtype(value).is_float() && self.fixed_point_bits().is_none() && !g.operands(value).iter().all(is_quantized)
    }
}
