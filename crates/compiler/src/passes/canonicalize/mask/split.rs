//! Follows masks from their constants through the operators that build and apply them.

use std::collections::{HashMap, HashSet};

use hexlift_ir::{
    Graph, Result, Source, Value,
    ops::{Binary, Cast, Op, Pad, PadMode, Real, Reduction, Unary},
    roles::names_a_mask,
};
use hexlift_tensor::{DType, FP16_MAX, Tensor};

/// The mark for a huge finite number. It is below any usable score, and four of it still fit fp16.
pub(super) const MASKED: f64 = -16_000.0;

/// The mark for minus infinity. In float32, too, the lowest float added to itself is minus infinity.
pub(super) const INFINITE: f64 = 2.0 * MASKED;

/// From here on, fp16 keeps too little of a score that a mask is added to.
const MODERATE: f64 = 32.0;

/// A tensor that holds a mask. Both parts have its rank, and broadcast to its shape.
#[derive(Clone, Copy)]
pub(super) struct Split {
    /// The values where it is not masked; `None` for zeros.
    values: Option<Value>,
    /// Zero, [`MASKED`] or [`INFINITE`].
    pub marks: Value,
    pub may_be_infinite: bool,
    /// Whether a masked place may be finite, and so count in a row that is wholly masked.
    may_be_finite: bool,
    /// Whether the values in the masked places were replaced, not added to. They can then be anything.
    hides_values: bool,
}

impl Split {
    /// The values, with the marks in the masked places, in the shape of `whole`.
    pub fn join(self, g: &mut Graph, whole: Value) -> Result<Value> {
        let mut joined = self.marks;
        if let Some(values) = self.values {
            let ceiling = ceiling(g, self.marks)?;
            joined = g.binary(Binary::Min, values, ceiling)?;
        }
        g.broadcast(joined, &g.shape(whole))
    }

    /// As good as [`Self::join`] for a Softmax along `axis`, and faster: the NPU adds more quickly than it takes a
    /// minimum. The sum does not swallow the values, so those of wholly masked rows are set to zero first.
    pub fn join_for_softmax(self, g: &mut Graph, whole: Value, axis: usize) -> Result<Value> {
        let (Some(mut values), false) = (self.values, self.hides_values) else {
            return self.join(g, whole);
        };
        if self.may_be_finite {
            let largest = g.reduce(Reduction::Max, self.marks, &[axis])?;
            let is_alive = g.with_scalar(Binary::Greater, largest, MASKED / 2.0)?;
            let factor = g.cast(is_alive, g.dtype(values))?;
            values = g.mul(values, factor)?;
        }
        let sum = g.add(values, self.marks)?;
        g.broadcast(sum, &g.shape(whole))
    }

    /// A split made of `sources`, which may be whatever any of them may be.
    fn of(values: Option<Value>, marks: Value, sources: &[Self]) -> Self {
        let any = |property: fn(&Self) -> bool| sources.iter().any(property);
        let may_be_infinite = any(|split| split.may_be_infinite);
        let may_be_finite = any(|split| split.may_be_finite);
        Self {
            values,
            marks,
            may_be_infinite,
            may_be_finite,
            hides_values: any(|split| split.hides_values),
        }
    }

    /// Allows for places with this mark.
    fn marked_with(self, mark: f64) -> Self {
        Self {
            may_be_infinite: self.may_be_infinite || mark == INFINITE,
            may_be_finite: self.may_be_finite || mark == MASKED,
            ..self
        }
    }
}

/// The marks, with the largest number in place of each zero.
fn ceiling(g: &mut Graph, marks: Value) -> Result<Value> {
    if let (Some(Op::Select(_)), &[condition, a, b]) = (g.op(marks), g.operands(marks))
        && g.tensor(a).and(g.tensor(b)).is_some()
    {
        let a = ceiling(g, a)?;
        let b = ceiling(g, b)?;
        return g.select(condition, a, b);
    }
    let is_masked = g.with_scalar(Binary::Less, marks, 0.0)?;
    let largest = g.scalar(marks, FP16_MAX);
    g.select(is_masked, marks, largest)
}

fn mark(number: f64) -> f64 {
    match number {
        f64::NEG_INFINITY => INFINITE,
        _ if number <= -FP16_MAX => MASKED,
        _ => 0.0,
    }
}

#[derive(Default)]
pub(super) struct Splitter {
    splits: HashMap<Value, Split>,
    /// Values made from flags by no more than plain arithmetic, as `1 - attention_mask` is.
    flags: HashSet<Value>,
    /// Those of them that hold a mask which fits fp16.
    moderate: HashSet<Value>,
}

impl Splitter {
    pub fn get(&self, value: Value) -> Option<Split> {
        self.splits.get(&value).copied()
    }

    pub fn is_moderate(&self, value: Value) -> bool {
        self.moderate.contains(&value)
    }

    /// Splits `value` if it holds a mask. Its operands must have been visited.
    pub fn visit(&mut self, g: &mut Graph, value: Value) -> Result<()> {
        let (op, operands) = match g.source(value).clone() {
            Source::Op(op, operands) if g.dtype(value).is_float() => (op, operands),
            source => {
                let is_mask_input = matches!(source, Source::Input) && names_a_mask(&g.origin(value).name);
                if is_mask_input || !g.dtype(value).is_float() {
                    self.flags.insert(value);
                }
                return Ok(());
            }
        };
        if !op.keeps_elements_apart() {
            return Ok(());
        }
        if operands
            .iter()
            .all(|operand| self.flags.contains(operand) || g.tensor(*operand).is_some())
        {
            self.flags.insert(value);
            let is_large = |operand: &Value| {
                g.uniform(*operand)
                    .is_some_and(|number| (MODERATE..FP16_MAX).contains(&number.abs()))
            };
            if operands
                .iter()
                .any(|operand| is_large(operand) || self.moderate.contains(operand))
            {
                self.moderate.insert(value);
            }
        }
        for &operand in &operands {
            if let Some(split) = g
                .tensor(operand)
                .cloned()
                .and_then(|constant| split_constant(g, &constant))
            {
                self.splits.insert(operand, split);
            }
        }
        let pads_with_mask =
            matches!(op, Op::Pad(Pad { mode: PadMode::Constant(fill), .. }) if mark(fill.0.into()) != 0.0);
        let reads_mask = pads_with_mask || operands.iter().any(|operand| self.splits.contains_key(operand));
        if reads_mask && let Some(split) = self.carry(g, &op, &operands)? {
            self.splits.insert(value, split);
        }
        Ok(())
    }

    /// The split of any float value: one that holds no mask has no marks.
    fn parts(&self, g: &mut Graph, value: Value) -> Result<Split> {
        let plain = Split::of(
            Some(value).filter(|&values| g.uniform(values) != Some(0.0)),
            zeros(g, value)?,
            &[],
        );
        Ok(self.get(value).unwrap_or(plain))
    }

    fn carry(&self, g: &mut Graph, op: &Op, operands: &[Value]) -> Result<Option<Split>> {
        Ok(Some(match (op, operands) {
            (Op::Binary(Binary::Add), &[a, b]) => self.add(g, a, b)?,
            (Op::Binary(op @ (Binary::Mul | Binary::Div)), &[a, b]) => return self.multiply(g, *op, a, b),
            (Op::Select(_), &[condition, a, b]) => self.select(g, condition, a, b)?,
            (Op::Unary(Unary::Clip(low, Real(f32::INFINITY))), &[x]) if mark(low.0.into()) == MASKED => {
                let split = self.parts(g, x)?;
                Split {
                    marks: g.with_scalar(Binary::Max, split.marks, MASKED)?,
                    may_be_infinite: false,
                    ..split
                }
                .marked_with(MASKED)
            }
            (
                Op::Pad(Pad {
                    margins,
                    mode: PadMode::Constant(Real(fill)),
                }),
                &[x],
            ) => {
                let mark = mark((*fill).into());
                let padding = |fill: f32| {
                    Op::from(Pad {
                        margins: margins.clone(),
                        mode: PadMode::Constant(Real(fill)),
                    })
                };
                let split = self.rearrange(
                    g,
                    [&padding(if mark == 0.0 { *fill } else { 0.0 }), &padding(mark as f32)],
                    &[x],
                    &[],
                )?;
                split.marked_with(mark)
            }
            (Op::Cast(_) | Op::Concat(_), _) => self.rearrange(g, [op, op], operands, &[])?,
            _ if op.only_moves_data() => self.rearrange(g, [op, op], &operands[..1], &operands[1..])?,
            _ => return Ok(None),
        }))
    }

    fn add(&self, g: &mut Graph, a: Value, b: Value) -> Result<Split> {
        let both_masked = self.get(a).and(self.get(b)).is_some();
        let (masked, other) = if self.get(a).is_some() { (a, b) } else { (b, a) };
        let parts @ [masked, other] = [self.parts(g, masked)?, self.parts(g, other)?];
        let values = match (masked.values, other.values) {
            (Some(a), Some(b)) => Some(g.add(a, b)?),
            (a, b) => a.or(b),
        };
        if !both_masked {
            return Ok(Split::of(values, masked.marks, &parts));
        }
        let marks = g.add(masked.marks, other.marks)?;
        Ok(Split::of(values, g.with_scalar(Binary::Max, marks, INFINITE)?, &parts).marked_with(INFINITE))
    }

    /// A positive constant leaves a mask a mask, and a flag switches it on and off.
    fn multiply(&self, g: &mut Graph, op: Binary, a: Value, b: Value) -> Result<Option<Split>> {
        let (mut split, factor) = match (self.get(a), self.get(b), op) {
            (Some(split), None, _) => (split, b),
            (None, Some(split), Binary::Mul) => (split, a),
            _ => return Ok(None),
        };
        if op == Binary::Mul && self.flags.contains(&factor) {
            let is_on = g.with_scalar(Binary::Greater, factor, 0.0)?;
            let off = zeros(g, factor)?;
            split.marks = g.select(is_on, split.marks, off)?;
        } else if !g
            .tensor(factor)
            .is_some_and(|tensor| tensor.without_repeats().to_f64().iter().all(|&x| x > 0.0))
        {
            return Ok(None);
        }
        split.values = split.values.map(|values| g.binary(op, values, factor)).transpose()?;
        Ok(Some(split))
    }

    fn select(&self, g: &mut Graph, condition: Value, then: Value, otherwise: Value) -> Result<Split> {
        let a = self.parts(g, then)?;
        let b = self.parts(g, otherwise)?;
        let zero = zeros(g, then)?;
        let is_all_masked = |split: Split| g.uniform(split.marks).is_some_and(|mark| mark < 0.0);
        let tests_otherwise =
            g.op(condition) == Some(&Cast(DType::Bool).into()) && g.operands(condition) == [otherwise];
        let values = match (a.values, b.values) {
            // `x.masked_fill(x.bool(), lowest)` leaves only zeros.
            _ if is_all_masked(a) && tests_otherwise => None,
            _ if is_all_masked(a) => b.values,
            _ if is_all_masked(b) => a.values,
            (None, None) => None,
            (a, b) => Some(g.select(condition, a.unwrap_or(zero), b.unwrap_or(zero))?),
        };
        let split = Split::of(values, g.select(condition, a.marks, b.marks)?, &[a, b]);
        Ok(Split {
            hides_values: split.hides_values || values.is_some(),
            ..split
        })
    }

    /// Applies one operator to the values of `sources` and another to their marks, each followed by `rest`.
    fn rearrange(
        &self,
        g: &mut Graph,
        [on_values, on_marks]: [&Op; 2],
        sources: &[Value],
        rest: &[Value],
    ) -> Result<Split> {
        let splits = sources
            .iter()
            .map(|&source| self.parts(g, source))
            .collect::<Result<Vec<_>>>()?;
        let mut apply = |op: &Op, part: fn(&Split) -> Option<Value>| {
            let whole = |(split, &source): (&Split, &Value)| {
                let part = part(split).map_or_else(|| zeros(g, source), Ok)?;
                g.broadcast(part, &g.shape(source))
            };
            let operands = splits.iter().zip(sources).map(whole).collect::<Result<Vec<_>>>()?;
            g.apply(op.clone(), &[&operands, rest].concat())
        };
        let values = apply(on_values, |split| split.values)?;
        let marks = apply(on_marks, |split| Some(split.marks))?;
        let values = Some(values).filter(|&values| g.uniform(values) != Some(0.0));
        Ok(Split::of(values, marks, &splits))
    }
}

/// A zero with the type and rank of `like`.
fn zeros(g: &mut Graph, like: Value) -> Result<Value> {
    g.filled(g.dtype(like), &vec![1; g.rank(like)], 0.0)
}

fn split_constant(g: &mut Graph, constant: &Tensor) -> Option<Split> {
    if !constant.dtype().is_float() || f64::from(constant.largest_magnitude()) < FP16_MAX {
        return None;
    }
    let constant = constant.without_repeats();
    let values = constant.map(|x| if mark(x) == 0.0 { x } else { 0.0 });
    let marks = constant.map(mark);
    let found = marks.to_f64();
    let values = (values.largest_magnitude() != 0.0).then(|| g.constant(values));
    let split = found
        .into_iter()
        .fold(Split::of(values, g.constant(marks), &[]), Split::marked_with);
    (split.may_be_finite || split.may_be_infinite).then_some(split)
}
