//! Modular hashes. Their products overflow int32, so each factor and each step is reduced by the modulus.

use hexlift_ir::{
    Graph, Result, Value,
    ops::{Binary, Op, Reduction},
};
use hexlift_tensor::DType;

use super::MAX_VISITS;
use crate::rewrite::{Context, Miss::NoMatch, Outcome, require};

const INT32_LIMIT: f64 = (1_u64 << 31) as f64;

const INT64_LIMIT: f64 = (1_u64 << 63) as f64;

/// Above this, a product would take more than 14 digits.
const LARGEST_MODULUS: i64 = 1 << 28;

/// A remainder by a positive constant, or the low bits, of sums and products that can leave int32.
pub(crate) fn reduce_hash(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Binary(op)), &[x, constant]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let dtype = g.dtype(value);
    if !matches!(op, Binary::BitAnd | Binary::Mod | Binary::Rem) || !matches!(dtype, DType::Int32 | DType::Int64) {
        return Err(NoMatch);
    }
    require(g.tensor(constant).is_some())?;
    let modulus = if op == Binary::BitAnd {
        g.plus(constant, 1.0)?
    } else {
        constant
    };
    let moduli = g.tensor(modulus).ok_or(NoMatch)?.without_repeats().to_i64();
    let smallest = *moduli.iter().min().ok_or(NoMatch)?;
    let largest = *moduli.iter().max().ok_or(NoMatch)?;
    let takes_low_bits = moduli.iter().all(|modulus| modulus.count_ones() == 1);
    if smallest < 1 || largest > LARGEST_MODULUS || (op == Binary::BitAnd && !takes_low_bits) {
        return Err(NoMatch);
    }
    let is_uniform = smallest == largest;
    let modulus = if is_uniform {
        g.scalar(value, largest as f64)
    } else {
        modulus
    };
    let mut reducer = Reducer {
        g,
        modulus,
        largest: largest as f64,
        is_uniform,
        takes_low_bits,
        visits: 0,
        has_sum: false,
    };
    let residue = reducer.reduce(x)?;

    // The model's own type wraps around too, which changes a residue unless the modulus is a power of two.
    let can_wrap = residue.bound
        >= if dtype == DType::Int64 {
            INT64_LIMIT
        } else {
            INT32_LIMIT
        };
    let is_exact = match op {
        // The sign of a sum cannot be told from the residues of its terms.
        Binary::Rem => !can_wrap && !reducer.has_sum,
        _ => !can_wrap || takes_low_bits,
    };
    if !is_exact || !residue.overflows {
        return Err(NoMatch);
    }
    let result = g.binary(if op == Binary::Rem { op } else { Binary::Mod }, residue.value, modulus)?;
    Ok(g.broadcast(result, &g.shape(value))?)
}

/// Stands for a value of the model.
#[derive(Clone, Copy)]
struct Residue {
    /// Congruent to the model's value, and smaller in magnitude than the modulus.
    value: Value,
    /// The largest magnitude of the model's value.
    bound: f64,
    /// Whether the model's value can leave int32 by more than a small offset does.
    overflows: bool,
}

struct Reducer<'a> {
    g: &'a mut Graph,
    modulus: Value,
    /// The largest modulus.
    largest: f64,
    is_uniform: bool,
    takes_low_bits: bool,
    visits: usize,
    has_sum: bool,
}

impl Reducer<'_> {
    fn reduce(&mut self, x: Value) -> Outcome<Residue> {
        self.visits += 1;
        if self.visits > MAX_VISITS {
            return Err(NoMatch);
        }
        let Some(op) = self.g.op(x).cloned().filter(|op| self.keeps_congruence(op, x)) else {
            let bound = bound_of(self.g, x);
            return Ok(Residue {
                value: self.remainder(x)?,
                bound,
                overflows: bound > INT32_LIMIT,
            });
        };
        let operands = self.g.operands(x).to_vec();
        let parts = operands
            .iter()
            .map(|&operand| self.reduce(operand))
            .collect::<Outcome<Vec<_>>>()?;
        let values: Vec<Value> = parts.iter().map(|part| part.value).collect();
        let widest = parts.iter().map(|part| part.bound).fold(0.0, f64::max);
        self.has_sum |= matches!(op, Op::Binary(_) | Op::Reduce(_)) && op != Binary::Mul.into();
        let (value, bound) = match op {
            Op::Binary(Binary::Mul) => (self.product(values[0], values[1]), parts[0].bound * parts[1].bound),
            Op::Binary(Binary::Add | Binary::Sub) => (self.reduced(op, &values), parts[0].bound + parts[1].bound),
            Op::Binary(_) => (self.reduced(op, &values), 2.0 * widest),
            Op::Reduce(_) => (self.reduced(op, &values), widest * self.g.reduced_count(x)),
            _ => (self.g.apply(op, &values), widest),
        };
        let overflows = bound >= 2.0 * INT32_LIMIT || parts.iter().any(|part| part.overflows);
        Ok(Residue {
            value: value?,
            bound,
            overflows,
        })
    }

    /// Whether the residue of `x` follows from those of its operands.
    fn keeps_congruence(&self, op: &Op, x: Value) -> bool {
        match op {
            Op::Binary(Binary::Add | Binary::Mul | Binary::Sub) => true,
            Op::Binary(Binary::BitAnd | Binary::BitOr | Binary::BitXor) => self.takes_low_bits,
            Op::Reduce(reduce) if reduce.kind == Reduction::Sum => {
                self.is_uniform && self.g.reduced_count(x) * self.largest < INT32_LIMIT
            }
            Op::Concat(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Slice(_) | Op::Transpose(_) => self.is_uniform,
            _ => false,
        }
    }

    fn remainder(&mut self, x: Value) -> Result<Value> {
        self.g.binary(Binary::Rem, x, self.modulus)
    }

    fn reduced(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let result = self.g.apply(op, operands)?;
        self.remainder(result)
    }

    /// By Horner's rule, with digits of `b` so small that no step overflows.
    fn product(&mut self, a: Value, b: Value) -> Result<Value> {
        if self.largest * self.largest < INT32_LIMIT {
            return self.reduced(Binary::Mul.into(), &[a, b]);
        }
        let base = (INT32_LIMIT / 2.0 / self.largest).floor();
        let mut digits = Vec::new();
        let mut rest = b;
        let mut capacity = 1.0;
        while capacity < self.largest {
            digits.push(self.g.with_scalar(Binary::Rem, rest, base)?);
            rest = self.g.with_scalar(Binary::Div, rest, base)?;
            capacity *= base;
        }
        let mut product = self.g.scalar(a, 0.0);
        for digit in digits.into_iter().rev() {
            let shifted = self.g.scale(product, base)?;
            let term = self.g.mul(a, digit)?;
            let sum = self.g.add(shifted, term)?;
            product = self.remainder(sum)?;
        }
        Ok(product)
    }
}

/// The largest magnitude of a value that is not looked into. Whatever the NPU computes lies within int32.
fn bound_of(g: &Graph, x: Value) -> f64 {
    let largest = |x: Value| {
        Some(
            g.tensor(x)?
                .without_repeats()
                .to_f64()
                .into_iter()
                .fold(0.0, |a, b| b.abs().max(a)),
        )
    };
    let known = match (g.op(x), g.operands(x)) {
        (Some(Op::Binary(Binary::Mod | Binary::Rem)), &[_, modulus]) => largest(modulus),
        (Some(Op::Cast(_)), &[from]) if g.dtype(from).size() == 1 => Some(255.0),
        _ => largest(x),
    };
    known.unwrap_or(INT32_LIMIT)
}
