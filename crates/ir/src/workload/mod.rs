//! Estimates the memory and the work that a graph takes, and refuses what is over the limits.
//!
//! A small file can describe any amount of work, so each step of an import is charged before it is taken. The limits
//! lie above real models; docs/limits.md says which models, and what was measured.

mod cost;

use std::collections::HashSet;

use hexlift_diag::{Code, Hint};
use hexlift_tensor::{Tensor, TensorType};
use smallvec::SmallVec;

use self::cost::{Expansion, WindowCost, folded_elements, is_broadcast};
use crate::{
    error::{NodeError, Result},
    ops::Op,
    value::Value,
};

pub use self::cost::{LONGEST_AXIS, PIECE, multiplications};

/// The most operators that a model may have or become.
pub const MAX_OPERATORS: usize = 250_000;

const SHRINK: fn() -> String =
    || "Use smaller shapes, such as tiles of an image or pieces of a recording, or split the model.".into();
const SHORTEN: fn() -> String = || Hint::OrRunOnCpu("Export fewer steps and pass the state from call to call").into();
const NARROW: fn() -> String = || "Use a smaller window or a larger stride, or pool in several steps.".into();
const PRECOMPUTE: fn() -> String = || "Use smaller shapes, or store the constant in the model as a weight.".into();

/// A 4K image with 64 channels fits.
const TENSOR: Limit = Limit {
    most: 600_000_000,
    unit: "elements",
    advice: SHRINK,
};
/// A 4K image that is enlarged four times fits. Verification holds several copies of an input or output.
const PORT: Limit = Limit {
    most: 400_000_000,
    unit: "elements",
    advice: SHRINK,
};
const ALL_PORTS: Limit = Limit {
    most: 2_000_000_000,
    unit: "elements",
    advice: SHRINK,
};
const ACTIVATIONS: Limit = Limit {
    most: 256_000_000_000,
    unit: "bytes",
    advice: SHRINK,
};
const MULTIPLICATIONS: Limit = Limit {
    most: 20_000_000_000_000,
    unit: "multiply-accumulates",
    advice: SHRINK,
};
const OPERATORS: Limit = Limit {
    most: MAX_OPERATORS as u64,
    unit: "operators",
    advice: SHRINK,
};
/// The time of Qualcomm's compiler grows with the square of the length of a chain of operators.
const STEPS: Limit = Limit {
    most: 4096,
    unit: "steps",
    advice: SHORTEN,
};
const UNROLLED: Limit = Limit {
    most: 100_000,
    unit: "nodes",
    advice: SHORTEN,
};
/// A window of 127 by 127 with a stride of 1 fits, and so does one that covers the whole input.
const OVERLAP: Limit = Limit {
    most: 16_384,
    unit: "taps for each element of its input",
    advice: NARROW,
};
/// Beyond this the emulator's time and memory for each place of the window grow steeply.
const POOL_WIDTH: Limit = Limit {
    most: 8192,
    unit: "taps along an axis",
    advice: NARROW,
};
const POOL_TAPS: Limit = Limit {
    most: 10_000_000_000,
    unit: "taps",
    advice: NARROW,
};
/// These two are raised for a model with weights, which are rightly cast, scaled and dequantized.
const CONSTANT: Limit = Limit {
    most: 1 << 25,
    unit: "elements",
    advice: PRECOMPUTE,
};
const ALL_CONSTANTS: Limit = Limit {
    most: 1 << 27,
    unit: "elements",
    advice: PRECOMPUTE,
};

#[derive(Clone, Copy)]
struct Limit {
    most: u64,
    unit: &'static str,
    advice: fn() -> String,
}

impl Limit {
    fn raised_by(self, more: u64) -> Self {
        Self {
            most: self.most + more,
            ..self
        }
    }

    /// `subject` begins a sentence that the amount completes.
    fn check(self, subject: &str, amount: u64) -> Result<()> {
        if amount <= self.most {
            return Ok(());
        }
        let reason = format!(
            "{subject} {} {}, and the limit is {}",
            grouped(amount),
            self.unit,
            grouped(self.most)
        );
        Err(NodeError::new(Code::WorkTooLarge, reason, (self.advice)()))
    }
}

/// With commas between the thousands.
fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// What a model has taken so far.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    port_elements: u64,
    activation_bytes: u64,
    multiplications: u64,
    operators: u64,
    unrolled_nodes: u64,
    constant_elements: u64,
}

impl Totals {
    /// The totals once all that was added since `before` has been added `times` more.
    fn repeated(self, before: Self, times: u64) -> Self {
        let extend = |now: u64, before: u64| now.saturating_add((now - before).saturating_mul(times));
        Self {
            port_elements: self.port_elements,
            activation_bytes: extend(self.activation_bytes, before.activation_bytes),
            multiplications: extend(self.multiplications, before.multiplications),
            operators: extend(self.operators, before.operators),
            unrolled_nodes: extend(self.unrolled_nodes, before.unrolled_nodes),
            constant_elements: extend(self.constant_elements, before.constant_elements),
        }
    }
}

/// The account of one import. The default has no limits, and is that of a graph which is being rewritten: what
/// the rules will add is estimated at import.
#[derive(Clone, Default)]
pub struct Workload {
    is_limited: bool,
    weight_bytes: u64,
    /// What has been charged. An importer puts back an earlier copy to take back the charges of a refused node.
    pub totals: Totals,
    /// The product of the steps of the loops around the current node, if there are any.
    pub enclosing_steps: Option<u64>,
    /// The weights that are stored as one repeated number, and have been charged at their whole size.
    filled_weights: HashSet<Value>,
}

/// An operand of a new operator.
pub(crate) struct Operand<'a> {
    pub value: Value,
    pub ty: &'a TensorType,
    pub constant: Option<&'a Tensor>,
}

impl Workload {
    /// For a model whose weights take this many bytes in its files.
    pub fn limited(weight_bytes: u64) -> Self {
        Self {
            is_limited: true,
            weight_bytes,
            ..Self::default()
        }
    }

    /// Refuses a graph of this many nodes, before any is looked at.
    pub fn check_nodes(count: usize) -> Result<()> {
        OPERATORS.check("the model has", count as u64)
    }

    /// Refuses one tensor that is over the limit.
    pub fn check_tensor(ty: &TensorType) -> Result<()> {
        TENSOR.check("it needs a tensor of", ty.elements() as u64)
    }

    /// Charges an input or an output of the model.
    pub fn add_port(&mut self, ty: &TensorType) -> Result<()> {
        PORT.check("it has", ty.elements() as u64)?;
        self.totals.port_elements += ty.elements() as u64;
        self.check_totals(self.totals)
    }

    /// Charges an operator that the NPU is to run.
    pub(crate) fn add_operator<'a>(
        &mut self,
        op: &Op,
        operands: impl Iterator<Item = Operand<'a>> + Clone,
        result: &TensorType,
    ) -> Result<()> {
        if !self.is_limited {
            return Ok(());
        }
        Self::check_tensor(result)?;
        let types = SmallVec::<[_; 4]>::from_iter(operands.clone().map(|operand| operand.ty));
        check_window(op, types[0], result)?;
        if op.has_weights() || matches!(op, Op::MatMul(_) | Op::Gather(_)) {
            for operand in operands {
                if operand.constant.is_some_and(is_broadcast) && self.filled_weights.insert(operand.value) {
                    self.add_constant(operand.ty.elements())?;
                }
            }
        }
        let expansion = Expansion::of(op, types[0], result);
        self.add_constant(expansion.index_elements)?;
        self.totals.operators += expansion.operators;
        self.totals.activation_bytes += expansion.passes * (result.elements() * result.dtype.size()) as u64;
        self.totals.multiplications += multiplications(op, &types, result).unwrap_or(0);
        self.check_totals(self.totals)
    }

    /// Charges an operator that is computed now, because its operands are constants.
    pub(crate) fn add_folding(&mut self, op: &Op, operands: &[&Tensor], result: &TensorType) -> Result<()> {
        /// Folding an element takes about as long as this many multiply-accumulates.
        const PRODUCTS_AN_ELEMENT: u64 = 8;
        if !self.is_limited {
            return Ok(());
        }
        let types = Vec::from_iter(operands.iter().map(|operand| operand.ty()));
        check_window(op, types[0], result)?;
        self.totals.constant_elements += multiplications(op, &types, result).unwrap_or(0) / PRODUCTS_AN_ELEMENT;
        if let Op::Pool(pool) = op {
            self.totals.constant_elements += WindowCost::of(&pool.window, types[0], result).taps;
        }
        self.add_constant(folded_elements(op, operands, result))
    }

    /// Refuses to list this many elements at compile time.
    pub fn check_constant(&self, elements: usize) -> Result<()> {
        if !self.is_limited {
            return Ok(());
        }
        // A byte can hold two weights.
        CONSTANT
            .raised_by(2 * self.weight_bytes)
            .check("it needs a computed constant of", elements as u64)
    }

    /// Charges a constant or a table that is about to be computed.
    pub fn add_constant(&mut self, elements: usize) -> Result<()> {
        self.check_constant(elements)?;
        self.totals.constant_elements += elements as u64;
        self.check_totals(self.totals)
    }

    /// Refuses to unroll no steps, or too many. Otherwise returns how many that makes with the loops around them.
    pub fn check_steps(&self, steps: usize) -> Result<u64> {
        if steps == 0 {
            return Err(NodeError::unsupported(
                "it takes no steps",
                "Give it a sequence that is not empty.",
            ));
        }
        let all = self.enclosing_steps.unwrap_or(1).saturating_mul(steps as u64);
        let subject = if all > steps as u64 {
            "with the loops around it, it takes"
        } else {
            "it takes"
        };
        STEPS.check(subject, all)?;
        Ok(all)
    }

    /// Charges one run of a subgraph, whose nodes take time to import even if they fold away.
    pub fn add_subgraph(&mut self, nodes: usize) -> Result<()> {
        self.totals.unrolled_nodes += nodes as u64;
        self.check_totals(self.totals)
    }

    /// Ends step number `step` of a loop, which began with the totals `before`. If the `steps_left` that are sure to
    /// follow would pass a limit, the loop is refused without unrolling them.
    pub fn end_step(&mut self, before: Totals, step: usize, steps_left: usize) -> Result<()> {
        let operators = self.totals.operators - before.operators;
        self.totals.unrolled_nodes = self.totals.unrolled_nodes.max(before.unrolled_nodes + operators);
        // The first step is not typical: it folds the initial state, and makes the nodes that all steps share.
        let times = if step == 1 { steps_left as u64 } else { 0 };
        self.check_totals(self.totals.repeated(before, times))
    }

    fn check_totals(&self, totals: Totals) -> Result<()> {
        if !self.is_limited {
            return Ok(());
        }
        ALL_PORTS.check("with it, the inputs and outputs have", totals.port_elements)?;
        UNROLLED.check("with it, unrolling makes", totals.unrolled_nodes)?;
        OPERATORS.check("with it, the model becomes", totals.operators)?;
        ACTIVATIONS.check("with it, all activations together take", totals.activation_bytes)?;
        MULTIPLICATIONS.check("with it, one run takes", totals.multiplications)?;
        let constants = ALL_CONSTANTS.raised_by(16 * self.weight_bytes);
        constants.check(
            "with it, computing constants takes the work of",
            totals.constant_elements,
        )
    }
}

fn check_window(op: &Op, image: &TensorType, result: &TensorType) -> Result<()> {
    let cost = match op {
        Op::Conv(conv) => WindowCost::of(&conv.window, image, result),
        Op::Pool(pool) => WindowCost::of(&pool.window, image, result),
        // It is the convolution that leads from its result to its input, backwards.
        Op::ConvTranspose(conv) => WindowCost::of(&conv.window, result, image),
        _ => return Ok(()),
    };
    OVERLAP.check(
        "its windows have",
        cost.taps / image.elements().max(result.elements()) as u64,
    )?;
    if let Op::Pool(pool) = op {
        for (axis, &places) in pool.window.0.iter().zip(&result.shape[1..]) {
            if places > 1 && axis.stride < axis.kernel {
                POOL_WIDTH.check("its windows overlap, and have", axis.kernel as u64)?;
            }
        }
        POOL_TAPS.check("its windows have", cost.taps)?;
    }
    TENSOR.check("with its padding, its image has", cost.padded_elements)
}
