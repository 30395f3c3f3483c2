//! What a rule sees besides the graph.

use std::cell::RefCell;

use hexlift_ir::Graph;

use super::{
    choice::{Choice, Decisions},
    options::{Numerics, PassOptions},
};

pub(crate) struct Context<'a> {
    pub options: &'a PassOptions,
    pub decisions: RefCell<Decisions>,
}

impl Context<'_> {
    /// `Some` if the choice is to be taken here, where it is possible. `pays` is the rule's own heuristic.
    pub fn choose(&self, g: &Graph, choice: Choice, pays: bool) -> Option<()> {
        let node = &g.current_origin.name;
        let pays = pays
            && (self.options.numerics == Numerics::Fp16
                || matches!(choice, Choice::SplitDilatedConv | Choice::FoldStride | Choice::FoldColumnStride));
        let by_default = match self.options.recorded.as_ref().map(|recorded| recorded.get(&choice)) {
            None | Some(Some(None)) => pays,
            Some(Some(Some(nodes))) => nodes.contains(node),
            Some(None) => false,
        };
        let is_taken = self.options.choices.get(&choice).copied().unwrap_or(by_default);
        self.decisions.borrow_mut().entry((choice, is_taken)).or_default().insert(node.clone());
        is_taken.then_some(())
    }

    /// The width of most activations, if none will be held in fp16.
    pub fn fixed_point_bits(&self) -> Option<u8> {
        match self.options.numerics {
            Numerics::FixedPoint { bits } => Some(bits),
            Numerics::Fp16 | Numerics::Mixed => None,
        }
    }

    /// `Some` unless the graph is to be quantized. For rewrites that are no [`Choice`], and were measured only in fp16.
    pub fn in_fp16(&self) -> Option<()> {
        (self.options.numerics == Numerics::Fp16).then_some(())
    }
}
