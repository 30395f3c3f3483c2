//! How an operator describes its QNN counterpart.

use hexlift_ir::ops::Window;
use hexlift_tensor::{DType, Tensor};

use crate::htp::plan::Param;

type Arrange = Box<dyn Fn(usize, &Tensor) -> Tensor>;

/// A QNN operator with its parameters.
pub(crate) struct Call {
    pub op_type: &'static str,
    pub params: Vec<(String, Param)>,
    pub(super) arrange: Option<Arrange>,
    pub(super) result_shape: Option<Vec<usize>>,
    pub(super) has_channels_first: bool,
    pub(super) gives_positions: bool,
}

impl Call {
    pub fn new(op_type: &'static str) -> Self {
        Self {
            op_type,
            params: Vec::new(),
            arrange: None,
            result_shape: None,
            has_channels_first: false,
            gives_positions: false,
        }
    }

    /// Lays out the constant operands after the first as QNN wants them. `arrange` gets each with its position.
    pub fn arranging_weights(self, arrange: impl Fn(usize, &Tensor) -> Tensor + 'static) -> Self {
        Self {
            arrange: Some(Box::new(arrange)),
            ..self
        }
    }

    /// For an operator whose weights, once arranged, have the output channels first and not last.
    pub fn with_channels_first(self) -> Self {
        Self {
            has_channels_first: true,
            ..self
        }
    }

    /// For an operator that gives its result another shape than the node has.
    pub fn giving_shape(self, shape: Vec<usize>) -> Self {
        Self {
            result_shape: Some(shape),
            ..self
        }
    }

    /// For an operator with a second result, of integers, that nothing reads.
    pub fn also_giving_positions(self) -> Self {
        Self {
            gives_positions: true,
            ..self
        }
    }

    pub(super) fn arranged(&self, position: usize, constant: &Tensor) -> Tensor {
        match &self.arrange {
            Some(arrange) if position > 0 => arrange(position, constant),
            _ => constant.clone(),
        }
    }

    /// Adds the stride and the padding of a window.
    pub fn sliding(self, window: &Window) -> Self {
        let pads: Vec<_> = window.0.iter().map(|axis| [axis.before, axis.after]).collect();
        self.uints("stride", window.0.iter().map(|axis| axis.stride))
            .uint_rows("pad_amount", &pads)
    }

    pub fn flag(self, name: &str, value: bool) -> Self {
        self.param(name, Param::Bool(value))
    }

    pub fn int(self, name: &str, value: i32) -> Self {
        self.param(name, Param::Int32(value))
    }

    pub fn uint(self, name: &str, value: usize) -> Self {
        self.param(name, Param::Uint32(value as u32))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.param(name, Param::Float32(value))
    }

    pub fn uints(self, name: &str, values: impl IntoIterator<Item = usize>) -> Self {
        let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
        self.param(
            name,
            Param::Tensor(Tensor::from_integers(DType::Uint32, &[values.len()], values)),
        )
    }

    pub fn uint_rows<const N: usize>(self, name: &str, rows: &[[usize; N]]) -> Self {
        let values = rows.as_flattened().iter().map(|&value| value as i64);
        self.param(
            name,
            Param::Tensor(Tensor::from_integers(DType::Uint32, &[rows.len(), N], values)),
        )
    }

    pub fn int_rows<const N: usize>(self, name: &str, rows: &[[isize; N]]) -> Self {
        let values = rows.as_flattened().iter().map(|&value| value as i64);
        self.param(
            name,
            Param::Tensor(Tensor::from_integers(DType::Int32, &[rows.len(), N], values)),
        )
    }

    fn param(mut self, name: &str, value: Param) -> Self {
        self.params.push((name.to_owned(), value));
        self
    }
}
