//! Functions of two or three elements, with broadcasting.

use hexlift_tensor::{DType, Tensor, TensorType};

use super::{Operation, ensure_same_dtype};
use crate::{
    ensure,
    error::{NodeError, Result},
};

/// A function of two elements of one type. The operands have equal ranks, and their unit axes broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    /// `a + b`.
    Add,
    /// Both booleans are true.
    And,
    /// The bits that both integers have.
    BitAnd,
    /// The bits that either integer has.
    BitOr,
    /// The bits that exactly one of the integers has.
    BitXor,
    /// `a / b`. Integers are truncated.
    Div,
    /// `a == b`.
    Equal,
    /// `a > b`.
    Greater,
    /// `a >= b`.
    GreaterOrEqual,
    /// `a < b`.
    Less,
    /// `a <= b`.
    LessOrEqual,
    /// The larger, or NaN if either is.
    Max,
    /// The smaller, or NaN if either is.
    Min,
    /// The remainder with the sign of the divisor.
    Mod,
    /// `a * b`.
    Mul,
    /// `a != b`, which for booleans is their exclusive or.
    NotEqual,
    /// Either boolean is true.
    Or,
    /// `a` to the power of `b`.
    Pow,
    /// The first operand, times the second where it is negative.
    PRelu,
    /// The remainder with the sign of the dividend.
    Rem,
    /// `a << b`. A shift by a negative amount or by all the bits gives 0.
    ShiftLeft,
    /// `a >> b`. A shift by a negative amount or by all the bits leaves only the sign.
    ShiftRight,
    /// `a - b`.
    Sub,
}

impl Binary {
    /// Whether the graph may swap the operands, as it does to put a constant second.
    pub fn commutes(self) -> bool {
        matches!(
            self,
            Self::Add | Self::And | Self::Equal | Self::Max | Self::Min | Self::Mul | Self::NotEqual | Self::Or
        )
    }

    /// Whether it is a bitwise operator or a shift.
    pub fn works_on_bits(self) -> bool {
        matches!(
            self,
            Self::BitAnd | Self::BitOr | Self::BitXor | Self::ShiftLeft | Self::ShiftRight
        )
    }

    /// Whether it is a comparison, which gives booleans.
    pub fn compares(self) -> bool {
        self.compare(0, 0).is_some()
    }

    fn compare<T: PartialOrd>(self, a: T, b: T) -> Option<bool> {
        Some(match self {
            Self::Equal => a == b,
            Self::Greater => a > b,
            Self::GreaterOrEqual => a >= b,
            Self::Less => a < b,
            Self::LessOrEqual => a <= b,
            Self::NotEqual => a != b,
            _ => return None,
        })
    }

    /// The result for two floats. A comparison gives 0 or 1.
    pub fn on_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Div => a / b,
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Mod => a - b * (a / b).floor(),
            Self::Mul => a * b,
            Self::Pow => a.powf(b),
            Self::PRelu if a < 0.0 => a * b,
            Self::PRelu => a,
            Self::Rem => a % b,
            Self::Sub => a - b,
            _ => (self.compare(a, b) == Some(true)).into(),
        }
    }

    /// `None` is a division by zero.
    fn on_integers(self, a: i64, b: i64) -> Option<i64> {
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::And | Self::BitAnd => a & b,
            Self::BitXor => a ^ b,
            Self::Div => a.checked_div(b)?,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Mod => a.checked_rem(b).map(|rest| {
                if rest != 0 && (rest < 0) != (b < 0) {
                    rest + b
                } else {
                    rest
                }
            })?,
            Self::Mul => a.wrapping_mul(b),
            Self::Or | Self::BitOr => a | b,
            Self::Pow => u32::try_from(b).map_or_else(|_| (a as f64).powf(b as f64) as i64, |b| a.wrapping_pow(b)),
            Self::PRelu if a < 0 => a.wrapping_mul(b),
            Self::PRelu => a,
            Self::Rem => a.checked_rem(b)?,
            Self::ShiftLeft => a.unbounded_shl(u32::try_from(b).unwrap_or(u32::MAX)),
            Self::ShiftRight => a.unbounded_shr(u32::try_from(b).unwrap_or(u32::MAX)),
            Self::Sub => a.wrapping_sub(b),
            _ => self.compare(a, b)?.into(),
        })
    }
}

/// The shape to which shapes of equal rank broadcast.
pub fn broadcast_shapes(shapes: &[&[usize]]) -> Result<Vec<usize>> {
    let mut result = shapes[0].to_vec();
    for shape in shapes {
        let fits = shape.len() == result.len() && shape.iter().zip(&result).all(|(&a, &b)| a == b || a == 1 || b == 1);
        ensure!(fits, "the shapes {shapes:?} do not broadcast together");
        for (size, &other) in result.iter_mut().zip(*shape) {
            if *size == 1 {
                *size = other;
            }
        }
    }
    Ok(result)
}

impl Operation for Binary {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure_same_dtype(inputs)?;
        let dtype = inputs[0].dtype;
        let is_logic = matches!(self, Self::And | Self::Or);
        let fits = if self.works_on_bits() {
            dtype.is_integer()
        } else {
            is_logic == (dtype == DType::Bool)
        };
        ensure!(self.compares() || fits, "it is not defined for {dtype}");
        let shape = broadcast_shapes(&[&inputs[0].shape, &inputs[1].shape])?;
        Ok(TensorType::new(
            if self.compares() { DType::Bool } else { dtype },
            shape,
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let a = inputs[0].without_repeats();
        let b = inputs[1].without_repeats();
        let shape = broadcast_shapes(&[a.shape(), b.shape()])?;
        let a = a.broadcast(&shape);
        let b = b.broadcast(&shape);
        let result = if a.dtype().is_float() {
            let values = a
                .to_f64()
                .into_iter()
                .zip(b.to_f64())
                .map(|(a, b)| self.on_floats(a, b));
            Tensor::from_reals(output.dtype, &shape, values)
        } else {
            let values: Option<Vec<_>> = a
                .to_i64()
                .into_iter()
                .zip(b.to_i64())
                .map(|(a, b)| self.on_integers(a, b))
                .collect();
            Tensor::from_integers(
                output.dtype,
                &shape,
                values.ok_or_else(|| NodeError::invalid("it divides by zero"))?,
            )
        };
        Ok(result.broadcast(&output.shape))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}

/// The second operand where the first is true, else the third.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Select;

impl Operation for Select {
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType> {
        ensure!(
            inputs[0].dtype == DType::Bool,
            "the condition is {}, not bool",
            inputs[0].dtype
        );
        ensure_same_dtype(&inputs[1..])?;
        Ok(TensorType::new(
            inputs[1].dtype,
            broadcast_shapes(&[&inputs[0].shape, &inputs[1].shape, &inputs[2].shape])?,
        ))
    }

    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor> {
        let [condition, then, otherwise] = [0, 1, 2].map(|index| inputs[index].broadcast(&output.shape).to_bytes());
        let size = output.dtype.size();
        let pairs = then.chunks(size).zip(otherwise.chunks(size));
        let bytes = condition
            .iter()
            .zip(pairs)
            .flat_map(|(&flag, (a, b))| if flag != 0 { a } else { b });
        Ok(Tensor::from_bytes(output.clone(), bytes.copied().collect::<Vec<_>>()).expect("one element for each flag"))
    }

    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        Some(Vec::new())
    }
}
