//! The core operators. Each is a type that says how it is typed and computed.
//!
//! They are stricter than ONNX's: operands have equal ranks, axes are not negative, reductions keep their axes, and
//! images are channels-last.

mod binary;
mod blocks;
mod conv;
mod convert;
mod gather;
mod matmul;
mod movement;
mod normalize;
mod pad;
mod pool;
mod quantize;
mod reduce;
mod resize;
mod unary;
mod window;

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::{Deref, DerefMut},
};

use hexlift_tensor::{Tensor, TensorType};

use crate::{ensure, error::Result};

pub use self::{
    binary::{Binary, Select, broadcast_shapes},
    blocks::{DepthToSpace, SpaceToDepth},
    conv::{Conv, ConvTranspose},
    convert::{Cast, NarrowingCast},
    gather::Gather,
    matmul::{Linear, MatMul},
    movement::{Broadcast, Concat, Reshape, Slice, Span, Transpose, inverse},
    normalize::{GroupNorm, Norm, Normalize, Softmax},
    pad::{Margin, Pad, PadMode},
    pool::{Pool, Pooling},
    quantize::{FakeQuant, Quantize},
    reduce::{ArgMinMax, CumSum, Reduce, Reduction, TopK},
    resize::{Resize, Sampling, Taps},
    unary::Unary,
    window::{Window, WindowAxis},
};

/// How a core operator is typed and computed.
pub trait Operation: fmt::Debug {
    /// Checks the operands, and gives the type of the result.
    fn infer(&self, inputs: &[&TensorType]) -> Result<TensorType>;

    /// Computes the result, which has type `output` and is not empty.
    fn evaluate(&self, inputs: &[&Tensor], output: &TensorType) -> Result<Tensor>;

    /// The axes that the operator works along, if it treats all other axes alike and its operands have the rank of
    /// its result. With this, the layout and rank passes can move it without knowing what it is.
    fn axes_mut(&mut self) -> Option<Vec<&mut usize>> {
        None
    }
}

macro_rules! operators {
    ($($name:ident),*) => {
        /// Any core operator. It dereferences to its [`Operation`].
        #[derive(Clone, PartialEq, Eq, Hash)]
        pub enum Op {
            $(
                #[doc = concat!("See [`", stringify!($name), "`].")]
                $name($name)
            ),*
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*

        impl Deref for Op {
            type Target = dyn Operation;

            fn deref(&self) -> &Self::Target {
                match self { $(Self::$name(op) => op),* }
            }
        }

        impl DerefMut for Op {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self { $(Self::$name(op) => op),* }
            }
        }
    };
}

operators!(
    ArgMinMax,
    Binary,
    Cast,
    Concat,
    Conv,
    ConvTranspose,
    CumSum,
    DepthToSpace,
    NarrowingCast,
    Gather,
    GroupNorm,
    TopK,
    Linear,
    MatMul,
    Normalize,
    Pad,
    Pool,
    FakeQuant,
    Reduce,
    Broadcast,
    Reshape,
    Resize,
    Select,
    Slice,
    Softmax,
    SpaceToDepth,
    Quantize,
    Transpose,
    Unary
);

impl Op {
    /// Whether it mixes no elements from different places.
    pub fn keeps_elements_apart(&self) -> bool {
        self.is_elementwise() || self.only_moves_data() || matches!(self, Self::Concat(_) | Self::Pad(_))
    }

    /// Whether every element of the result is an element of the first operand.
    pub fn only_moves_data(&self) -> bool {
        matches!(
            self,
            Self::Gather(_) | Self::Broadcast(_) | Self::Reshape(_) | Self::Slice(_) | Self::Transpose(_)
        )
    }

    /// Whether every element of the result is an element of the first operand, perhaps chosen by its size.
    pub fn only_selects(&self) -> bool {
        match self {
            Self::DepthToSpace(_) | Self::TopK(_) | Self::SpaceToDepth(_) => true,
            Self::Pool(pool) => pool.kind == Pooling::Max,
            Self::Reduce(reduce) => matches!(reduce.kind, Reduction::Max | Reduction::Min),
            Self::Resize(resize) => resize.sampling == Sampling::Nearest,
            _ => self.only_moves_data(),
        }
    }

    /// Whether its second operand is weights and its third a bias, both with the output channels last.
    pub fn has_weights(&self) -> bool {
        matches!(self, Self::Conv(_) | Self::ConvTranspose(_) | Self::Linear(_))
    }

    /// Whether each element of the result depends only on those at the same place in the operands.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Binary(_) | Self::Cast(_) | Self::FakeQuant(_) | Self::Select(_) | Self::Unary(_)
        )
    }

    /// See [`Operation::axes_mut`].
    pub fn axes(&self) -> Option<Vec<usize>> {
        Some(self.clone().axes_mut()?.into_iter().map(|axis| *axis).collect())
    }

    /// The same operator for operands whose axis `a` has become axis `moved[a]`.
    pub fn with_axes_moved(&self, moved: &[usize]) -> Option<Self> {
        let mut op = self.clone();
        for axis in op.axes_mut()? {
            *axis = moved[*axis];
        }
        Some(op)
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

/// A float attribute, compared by its bits so that operators can be hashed.
#[derive(Clone, Copy)]
pub struct Real(pub f32);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl fmt::Debug for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn ensure_same_dtype(inputs: &[&TensorType]) -> Result<()> {
    for other in inputs {
        ensure!(
            other.dtype == inputs[0].dtype,
            "the operands {} and {other} differ in element type",
            inputs[0]
        );
    }
    Ok(())
}

fn ensure_floats(inputs: &[&TensorType]) -> Result<()> {
    ensure!(inputs[0].dtype.is_float(), "it needs floats, not {}", inputs[0]);
    ensure_same_dtype(inputs)
}

/// Replaces each line of `x` along `axis` with what `compute` makes of it.
fn map_lines(x: &Tensor, axis: usize, output: &TensorType, compute: impl FnMut(&[f64]) -> Vec<f64>) -> Tensor {
    let perm: Vec<usize> = (0..output.rank())
        .filter(|&other| other != axis)
        .chain([axis])
        .collect();
    let shape: Vec<usize> = perm.iter().map(|&axis| output.shape[axis]).collect();
    let lines = x.permute(&perm).to_f64();
    Tensor::from_reals(output.dtype, &shape, lines.chunks(x.shape()[axis]).flat_map(compute)).permute(&inverse(&perm))
}
