//! Reads the argument of a sine or cosine as a sum of counts times constant frequencies.

use hexlift_ir::{
    Graph, Source, Value,
    ops::{Binary, Op, Slice, Span, Unary},
};
use hexlift_tensor::DType;

use super::MAX_VISITS;
use crate::rewrite::{Miss::NoMatch, Outcome, require};

/// Enough for the coordinates of a point in space and time, twice over.
const MAX_TERMS: usize = 8;

/// Up to here, fp16 holds an angle to within 0.002.
const SMALL_ANGLE: f32 = 8.0;

/// `count * frequency`. Both have the rank of the angle, and broadcast to its shape.
#[derive(Clone, Copy)]
pub(super) struct Term {
    /// Int64, or else floats that come from an input.
    pub count: Value,
    /// A float64 constant, in radians.
    pub frequency: Value,
}

/// The sum of the terms and the offset.
pub(super) struct Angle {
    pub terms: Vec<Term>,
    /// A float64 constant, which broadcasts as the terms do.
    pub offset: Value,
    /// The float inputs that the counts come from.
    pub float_inputs: Vec<Value>,
}

impl Angle {
    /// The argument of `value`, if that is a sine or cosine of this form.
    pub fn behind(g: &mut Graph, value: Value) -> Outcome<Self> {
        let (Some(Op::Unary(Unary::Cos | Unary::Sin)), &[x]) = (g.op(value), g.operands(value)) else {
            return Err(NoMatch);
        };
        Reader { g, visits: 0 }.read(x)
    }

    /// The magnitudes of all frequencies but zero, the slowest first.
    pub fn frequencies(&self, g: &Graph) -> Vec<f64> {
        let mut all = Vec::new();
        for tensor in self.terms.iter().filter_map(|term| g.tensor(term.frequency)) {
            all.extend(
                tensor
                    .without_repeats()
                    .to_f64()
                    .into_iter()
                    .map(f64::abs)
                    .filter(|&size| size > 0.0),
            );
        }
        all.sort_by(f64::total_cmp);
        all
    }

    /// The float input that is a timestep or a position, by its name or because the frequencies span decades. Slow ones
    /// are of use only to an input that is large for the fast ones.
    pub fn timestep(&self, g: &Graph) -> Option<Value> {
        /// Of the fastest frequency to the lower quartile. Normally distributed ones have about 8.
        const WIDE_SPAN: f64 = 25.0;
        const NAMES: [&str; 3] = ["time", "step", "position"];
        let frequencies = self.frequencies(g);
        let is_wide = *frequencies.last()? >= WIDE_SPAN * frequencies[frequencies.len() / 4];
        let is_named = |input: Value| {
            let name = g.origin(input).name.to_lowercase();
            matches!(name.as_str(), "t" | "pos") || NAMES.iter().any(|word| name.contains(word))
        };
        self.float_inputs
            .iter()
            .copied()
            .find(|&input| is_wide || is_named(input))
    }
}

/// The float input that is a timestep or a position, if `value` is a sine or cosine that embeds it.
pub(crate) fn embedded_timestep(g: &mut Graph, value: Value) -> Option<Value> {
    // An angle that is too large to read is for the passes to report.
    Angle::behind(g, value).map_or(None, |angle| angle.timestep(g))
}

struct Reader<'a> {
    g: &'a mut Graph,
    visits: usize,
}

impl Reader<'_> {
    fn read(&mut self, x: Value) -> Outcome<Angle> {
        self.visits += 1;
        // A model that computes its angles in float16 has that rounding as part of its result.
        let is_rounded = self.g.dtype(x) == DType::Float16 && self.g.op(x).is_some_and(|op| !op.only_moves_data());
        if self.visits > MAX_VISITS || is_rounded || !self.g.dtype(x).is_float() {
            return Err(NoMatch);
        }
        let angle = match self.g.source(x).clone() {
            Source::Input => Angle {
                float_inputs: vec![x],
                ..self.counted(x, 1.0)?
            },
            Source::Constant(_) => Angle {
                terms: Vec::new(),
                offset: self.constant(x)?,
                float_inputs: Vec::new(),
            },
            Source::Op(op, operands) => self.read_operator(x, &op, &operands)?,
        };
        require(angle.terms.len() <= MAX_TERMS)?;
        Ok(angle)
    }

    fn read_operator(&mut self, x: Value, op: &Op, operands: &[Value]) -> Outcome<Angle> {
        let first = operands[0];
        match op {
            Op::Cast(_) if self.g.dtype(first).is_integer() => {
                let count = self.g.cast(first, DType::Int64)?;
                self.counted(count, 1.0)
            }
            Op::Cast(_) => self.read(first),
            Op::Unary(Unary::Clip(low, high)) if self.is_cast_integer(first) => {
                self.read_clipped(self.g.operands(first)[0], low.0.into(), high.0.into())
            }
            Op::Unary(Unary::Abs | Unary::Ceil | Unary::Clip(..) | Unary::Floor | Unary::Round) => {
                self.read_as_count(x, first)
            }
            Op::Select(_) => match self.read_as_count(x, operands[1]) {
                Err(NoMatch) => self.read_as_count(x, operands[2]),
                first => first,
            },
            Op::Unary(Unary::Neg) => self.read_negated(first),
            Op::Binary(op @ (Binary::Add | Binary::Sub)) => {
                let left = self.read(first)?;
                let right = if *op == Binary::Add {
                    self.read(operands[1])?
                } else {
                    self.read_negated(operands[1])?
                };
                self.sum(left, right)
            }
            Op::Binary(op @ (Binary::Div | Binary::Mul)) => {
                let factor = self.constant(operands[1])?;
                let angle = self.read(first)?;
                self.scaled(angle, *op, factor)
            }
            Op::MatMul(_) => self.read_product(first, operands[1]),
            Op::Concat(concat) => self.read_concat(operands, concat.axis),
            Op::Gather(_) if self.g.tensor(first).is_some() => self.read_lookup(op, first, operands[1]),
            _ if op.only_moves_data() => {
                let angle = self.read(first)?;
                self.moved(angle, x)
            }
            _ => Err(NoMatch),
        }
    }

    /// `x` in float64, if it is a finite constant.
    fn constant(&mut self, x: Value) -> Outcome {
        let tensor = self.g.tensor(x).ok_or(NoMatch)?.without_repeats();
        let is_usable = self.g.quant_params(x).is_none() && tensor.largest_magnitude().is_finite();
        require(is_usable)?;
        Ok(self.g.constant(tensor.cast(DType::Float64)))
    }

    fn counted(&mut self, count: Value, frequency: f64) -> Outcome<Angle> {
        let units = vec![1; self.g.rank(count)];
        let frequency = self.g.filled(DType::Float64, &units, frequency)?;
        let offset = self.g.filled(DType::Float64, &units, 0.0)?;
        Ok(Angle {
            terms: vec![Term { count, frequency }],
            offset,
            float_inputs: Vec::new(),
        })
    }

    fn is_cast_integer(&self, x: Value) -> bool {
        matches!(self.g.op(x), Some(Op::Cast(_))) && self.g.dtype(self.g.operands(x)[0]).is_integer()
    }

    /// Whole bounds can be applied before the cast.
    fn read_clipped(&mut self, integers: Value, low: f64, high: f64) -> Outcome<Angle> {
        let [low, high] = [low, high].map(|bound| bound.clamp(i32::MIN.into(), i32::MAX.into()));
        if low.fract() != 0.0 || high.fract() != 0.0 {
            return Err(NoMatch);
        }
        let count = self
            .g
            .cast(integers, DType::Int64)
            .and_then(|wide| self.g.clamp(wide, low, high))?;
        self.counted(count, 1.0)
    }

    /// Takes `x` itself for a count, if the `operand` that it bounds, rounds or chooses comes from a float input.
    fn read_as_count(&mut self, x: Value, operand: Value) -> Outcome<Angle> {
        let float_inputs = self.read(operand)?.float_inputs;
        require(!float_inputs.is_empty())?;
        Ok(Angle {
            float_inputs,
            ..self.counted(x, 1.0)?
        })
    }

    fn read_negated(&mut self, x: Value) -> Outcome<Angle> {
        let angle = self.read(x)?;
        let minus_one = self.g.scalar(angle.offset, -1.0);
        self.scaled(angle, Binary::Mul, minus_one)
    }

    fn scaled(&mut self, mut angle: Angle, op: Binary, factor: Value) -> Outcome<Angle> {
        for term in &mut angle.terms {
            term.frequency = self.g.binary(op, term.frequency, factor)?;
        }
        angle.offset = self.g.binary(op, angle.offset, factor)?;
        Ok(angle)
    }

    fn sum(&mut self, mut left: Angle, right: Angle) -> Outcome<Angle> {
        left.offset = self.g.add(left.offset, right.offset)?;
        left.terms.extend(right.terms);
        left.float_inputs.extend(right.float_inputs);
        Ok(left)
    }

    /// A product with a constant matrix is a sum of outer products, one for each position of the inner axis.
    fn read_product(&mut self, left: Value, right: Value) -> Outcome<Angle> {
        let last = self.g.rank(left) - 1;
        let is_left_constant = self.g.tensor(left).is_some();
        let depth = self.g.ty(left).shape[last];
        if depth > MAX_TERMS {
            return Err(NoMatch);
        }
        let mut total = None;
        for position in 0..depth {
            let column = self.g.narrow(left, last, position, 1)?;
            let row = self.g.narrow(right, last - 1, position, 1)?;
            let factor = self.constant(if is_left_constant { column } else { row })?;
            let angle = self.read(if is_left_constant { row } else { column })?;
            let product = self.scaled(angle, Binary::Mul, factor)?;
            total = Some(match total {
                Some(earlier) => self.sum(earlier, product)?,
                None => product,
            });
        }
        total.ok_or(NoMatch)
    }

    /// Rows of a table of large angles, which are counted in steps fine enough to lose nothing.
    fn read_lookup(&mut self, gather: &Op, table: Value, indices: Value) -> Outcome<Angle> {
        const STEPS: f64 = (1 << 30) as f64;
        let largest = self.g.tensor(table).ok_or(NoMatch)?.largest_magnitude();
        if largest <= SMALL_ANGLE || !largest.is_finite() || self.g.quant_params(table).is_some() {
            return Err(NoMatch);
        }
        let step = f64::from(largest) / STEPS;
        let steps = self
            .g
            .tensor(table)
            .ok_or(NoMatch)?
            .cast(DType::Float64)
            .map(|angle| (angle / step).round());
        let steps = self.g.constant(steps.cast(DType::Int64));
        let count = self.g.apply(gather.clone(), &[steps, indices])?;
        self.counted(count, step)
    }

    /// The n-th terms of all parts are joined, where a part that has fewer takes a frequency of zero.
    fn read_concat(&mut self, parts: &[Value], axis: usize) -> Outcome<Angle> {
        let angles = parts.iter().map(|&part| self.read(part)).collect::<Outcome<Vec<_>>>()?;
        let lengths: Vec<usize> = parts.iter().map(|&part| self.g.ty(part).shape[axis]).collect();
        let units = vec![1; self.g.rank(parts[0])];
        let mut terms = Vec::new();
        while let Some(&example) = angles.iter().find_map(|angle| angle.terms.get(terms.len())) {
            let count = self.g.filled(self.g.dtype(example.count), &units, 0.0)?;
            let absent = Term {
                count,
                frequency: self.g.filled(DType::Float64, &units, 0.0)?,
            };
            let nth: Vec<Term> = angles
                .iter()
                .map(|part| part.terms.get(terms.len()).copied().unwrap_or(absent))
                .collect();
            let count = self.joined(&Vec::from_iter(nth.iter().map(|term| term.count)), &lengths, axis)?;
            let frequency = self.joined(&Vec::from_iter(nth.iter().map(|term| term.frequency)), &lengths, axis)?;
            terms.push(Term { count, frequency });
        }
        let offset = self.joined(&Vec::from_iter(angles.iter().map(|angle| angle.offset)), &lengths, axis)?;
        Ok(Angle {
            terms,
            offset,
            float_inputs: angles.into_iter().flat_map(|part| part.float_inputs).collect(),
        })
    }

    /// Joins values that broadcast to parts of these lengths, and repeats them no more than that needs.
    fn joined(&mut self, values: &[Value], lengths: &[usize], axis: usize) -> Outcome {
        let mut shape = self.g.shape(values[0]);
        if shape[axis] == 1 && values.iter().all(|&value| value == values[0]) {
            return Ok(values[0]);
        }
        for &value in values {
            shape = shape
                .iter()
                .zip(self.g.shape(value))
                .map(|(&size, other)| size.max(other))
                .collect();
        }
        let mut parts = Vec::new();
        for (&value, &length) in values.iter().zip(lengths) {
            shape[axis] = length;
            parts.push(self.g.broadcast(value, &shape)?);
        }
        Ok(self.g.concat(&parts, axis)?)
    }

    /// The angle after the operator that computes `result`, which only moves data.
    fn moved(&mut self, mut angle: Angle, result: Value) -> Outcome<Angle> {
        for term in &mut angle.terms {
            term.count = self.move_part(term.count, result)?;
            term.frequency = self.move_part(term.frequency, result)?;
            require(self.g.tensor(term.frequency).is_some())?;
        }
        angle.offset = self.move_part(angle.offset, result)?;
        require(self.g.tensor(angle.offset).is_some())?;
        Ok(angle)
    }

    /// Moves one value that broadcasts to the operand. Where it can, it stays as small as it is.
    fn move_part(&mut self, part: Value, result: Value) -> Outcome {
        let g = &mut *self.g;
        let op = g.op(result).ok_or(NoMatch)?.clone();
        let mut operands = g.operands(result).to_vec();
        let own = g.shape(part);
        let before = g.shape(operands[0]);
        let after = g.shape(result);
        let is_long = |size: &&usize| **size > 1;
        match op {
            _ if g.ty(part).elements() == 1 => Ok(g.reshape(part, &vec![1; after.len()])?),
            Op::Broadcast(_) => Ok(part),
            Op::Transpose(_) => Ok(g.apply(op, &[part])?),
            Op::Slice(Slice { spans }) => {
                let spans: Vec<Span> = spans.into_iter().filter(|span| own[span.axis] > 1).collect();
                Ok(g.apply(Slice { spans }, &[part])?)
            }
            Op::Reshape(_) if before.iter().filter(is_long).eq(after.iter().filter(is_long)) => {
                let mut sizes = (0..own.len()).filter(|&axis| before[axis] > 1).map(|axis| own[axis]);
                let shape = after.iter().map(|&size| if size > 1 { sizes.next() } else { Some(1) });
                Ok(g.reshape(part, &shape.collect::<Option<Vec<_>>>().ok_or(NoMatch)?)?)
            }
            _ => {
                operands[0] = g.broadcast(part, &before)?;
                Ok(g.apply(op, &operands)?)
            }
        }
    }
}
