//! The residual stream, summed so that its roundings do not add up.
//!
//! One encoding must hold a first token that is hundreds of times the others, which leaves those a few bits. Adding each
//! block's result to the last hidden state would round them anew every time. So the blocks' results have a sum of their
//! own, with a fine scale, and each hidden state is that sum plus the last one that took in something massive.

use hexlift_ir::{Graph, Result, Value, ops::Binary};
use hexlift_tensor::{Encoding, Range, Tensor};

use crate::HiddenStates;

/// What a block adds to the hidden state.
pub(super) struct Update {
    pub terms: Vec<Value>,
    /// A further term, which is massive for the first token and zero for most.
    pub massive: Option<Value>,
}

/// The hidden state within a graph, as `base + updates`.
pub(super) struct Stream {
    pub hidden: Value,
    pub base: Value,
    pub updates: Option<Value>,
}

impl Stream {
    pub fn starting_at(hidden: Value) -> Self {
        Self {
            hidden,
            base: hidden,
            updates: None,
        }
    }

    pub fn plus(self, g: &mut Graph, update: Update) -> Result<Self> {
        let terms = Vec::from_iter(self.updates.into_iter().chain(update.terms));
        let updates = g.combine(Binary::Add, &terms)?;
        let hidden = g.add(self.base, updates)?;
        Ok(match update.massive {
            Some(massive) => Self::starting_at(g.add(hidden, massive)?),
            None => Self {
                hidden,
                base: self.base,
                updates: Some(updates),
            },
        })
    }
}

/// The name of the sum of the updates after a block.
pub(super) fn updates_name(index: usize) -> String {
    format!("updates_{index}")
}

/// The two terms of the corpus's hidden states, on their way from one block to the next.
pub(super) struct Carried {
    /// The block whose result is the base.
    pub base_index: usize,
    pub base: HiddenStates,
    pub updates: HiddenStates,
}

/// Whether another sum in the next block pays, because the updates have a far finer scale than the hidden states.
pub(super) fn are_worth_carrying(updates: &[Tensor], hidden: &[Tensor]) -> bool {
    const LEAST_GAIN: f32 = 16.0;
    let spreads = Spread::of(hidden).zip(Spread::of(updates));
    spreads.is_some_and(|(hidden, updates)| hidden.all.magnitude() > LEAST_GAIN * updates.all.magnitude())
}

/// The encoding of hidden states in which a few tokens, such as the first, are many times larger than the rest. Those
/// hardly vary with the text, and the usual headroom above them would take another bit from the few that the rest have.
pub(super) fn encoding_for_massive_tokens(states: &[Tensor]) -> Option<Encoding> {
    const MASSIVE: f32 = 16.0;
    const HEADROOM: f32 = 1.25;
    let Spread { all, median } = Spread::of(states)?;
    (all.magnitude() > MASSIVE * median).then(|| Encoding::covering(all.times(HEADROOM), 16))
}

/// The range of all tokens, and the magnitude of the median one.
struct Spread {
    all: Range,
    median: f32,
}

impl Spread {
    fn of(states: &[Tensor]) -> Option<Self> {
        let mut tokens = Vec::new();
        for window in states {
            tokens.extend(window.floats().chunks(window.shape()[2]).map(Range::of));
        }
        tokens.sort_by(|a, b| a.magnitude().total_cmp(&b.magnitude()));
        Some(Self {
            median: tokens.get(tokens.len() / 2)?.magnitude(),
            all: tokens.into_iter().fold(Range::EMPTY, Range::union),
        })
    }
}
