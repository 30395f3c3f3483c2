//! An operator with its operands. It notes what its reader asks for, so that nothing is left out in silence.

use std::{cell::RefCell, collections::HashSet};

use hexlift_diag::Code;
use hexlift_ir::{Graph, MOVE_OUT, NodeError, Result, Value, ensure, nn::IndexMode};
use hexlift_tensor::Tensor;
use hexlift_tflite::{Operator, OptionValue, Subgraph, TensorInfo};

/// What stands for a tensor.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Value(Value),
    /// The real and the imaginary part.
    Complex([Value; 2]),
    /// A variable in which a recurrent layer keeps its state. It begins as zeros.
    State,
}

pub(super) struct Node<'a> {
    pub operator: &'a Operator,
    subgraph: &'a Subgraph,
    pub inputs: Vec<Option<Operand>>,
    pub index_mode: IndexMode,
    read_inputs: RefCell<HashSet<usize>>,
    read_options: RefCell<HashSet<&'static str>>,
}

/// An axis that may count from the end.
pub(super) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is outside rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

pub(super) fn to_size(number: i64) -> Result<usize> {
    ensure!((0..=i32::MAX.into()).contains(&number), "{number} is not a valid size");
    Ok(number as usize)
}

impl<'a> Node<'a> {
    pub fn new(
        subgraph: &'a Subgraph,
        operator: &'a Operator,
        inputs: Vec<Option<Operand>>,
        index_mode: IndexMode,
    ) -> Self {
        Self {
            operator,
            subgraph,
            inputs,
            index_mode,
            read_inputs: RefCell::default(),
            read_options: RefCell::default(),
        }
    }

    pub fn operand(&self, index: usize) -> Option<Operand> {
        self.read_inputs.borrow_mut().insert(index);
        *self.inputs.get(index)?
    }

    pub fn optional(&self, index: usize) -> Result<Option<Value>> {
        let what = match self.operand(index) {
            None => return Ok(None),
            Some(Operand::Value(value)) => return Ok(Some(value)),
            Some(Operand::Complex(_)) => "is complex",
            Some(Operand::State) => "is a variable",
        };
        Err(NodeError::unsupported(format!("its input {index} {what}"), MOVE_OUT))
    }

    pub fn input(&self, index: usize) -> Result<Value> {
        self.optional(index)?.ok_or_else(|| missing(index))
    }

    /// There is at least one.
    pub fn all_inputs(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// What the file says of an input.
    pub fn input_info(&self, index: usize) -> Result<&'a TensorInfo> {
        let tensor = self.operator.inputs.get(index).copied().flatten();
        Ok(&self.subgraph.tensors[tensor.ok_or_else(|| missing(index))?])
    }

    /// What the file says of an output.
    pub fn output_info(&self, index: usize) -> Result<&'a TensorInfo> {
        ensure!(index < self.operator.outputs.len(), "it has too few outputs");
        Ok(&self.subgraph.tensors[self.operator.outputs[index]])
    }

    /// A short constant, such as a shape.
    pub fn constant(&self, g: &Graph, index: usize) -> Result<Tensor> {
        const LONGEST: usize = 1 << 16;
        let Some(tensor) = g.tensor(self.input(index)?) else {
            let reason = format!(
                "`{}` depends on the data, and the NPU needs it to be constant",
                self.input_info(index)?.name
            );
            return Err(NodeError::new(Code::DynamicShape, reason, MOVE_OUT));
        };
        ensure!(
            tensor.ty().elements() <= LONGEST,
            "its input {index} is {}",
            tensor.ty()
        );
        Ok(tensor.clone())
    }

    /// The integers of a constant input.
    pub fn list(&self, g: &Graph, index: usize) -> Result<Vec<i64>> {
        let tensor = self.constant(g, index)?;
        ensure!(tensor.dtype().is_integer(), "its input {index} is {}", tensor.ty());
        Ok(tensor.to_i64())
    }

    pub fn sizes(&self, g: &Graph, index: usize) -> Result<Vec<usize>> {
        self.list(g, index)?.into_iter().map(to_size).collect()
    }

    /// The one number of a constant input.
    pub fn number(&self, g: &Graph, index: usize) -> Result<f64> {
        let tensor = self.constant(g, index)?;
        ensure!(
            tensor.ty().elements() == 1,
            "its input {index} is {}, not one number",
            tensor.ty()
        );
        Ok(tensor.to_f64()[0])
    }

    /// An input that names an axis.
    pub fn axis(&self, g: &Graph, index: usize, rank: usize) -> Result<usize> {
        resolve_axis(self.number(g, index)? as i64, rank)
    }

    pub fn option(&self, name: &'static str) -> Option<&'a OptionValue> {
        self.read_options.borrow_mut().insert(name);
        let stated = self.operator.options.iter().find(|(known, _)| *known == name);
        stated.map(|(_, value)| value)
    }

    /// For an option that cannot change the result.
    pub fn ignore(&self, name: &'static str) {
        self.option(name);
    }

    pub fn int_or(&self, name: &'static str, default: i64) -> i64 {
        match self.option(name) {
            Some(OptionValue::Int(number)) => *number,
            _ => default,
        }
    }

    /// Like most options, it is 0 if the file leaves it out.
    pub fn int(&self, name: &'static str) -> i64 {
        self.int_or(name, 0)
    }

    pub fn size(&self, name: &'static str) -> Result<usize> {
        to_size(self.int(name))
    }

    pub fn flag(&self, name: &'static str) -> bool {
        self.int(name) != 0
    }

    pub fn float(&self, name: &'static str) -> Result<f32> {
        let Some(&OptionValue::Float(number)) = self.option(name) else {
            return Ok(0.0);
        };
        ensure!(number.is_finite(), "its {name} is {number}");
        Ok(number)
    }

    pub fn ints(&self, name: &'static str) -> Vec<i64> {
        match self.option(name) {
            Some(OptionValue::Ints(numbers)) => numbers.clone(),
            _ => Vec::new(),
        }
    }

    /// The choice that an option has the number of.
    pub fn choice<T: Copy>(&self, name: &'static str, choices: &[T]) -> Result<T> {
        let number = self.int(name);
        let unsupported =
            || NodeError::unsupported(format!("its {name} is {number}, which is not supported"), MOVE_OUT);
        choices.get(number as usize).copied().ok_or_else(unsupported)
    }

    pub fn check_all_read(&self) -> Result<()> {
        let is_unread = |&index: &usize| self.inputs[index].is_some() && !self.read_inputs.borrow().contains(&index);
        let mut names = self.operator.options.iter().map(|&(name, _)| name);
        let unread = if let Some(index) = (0..self.inputs.len()).find(is_unread) {
            format!("its input {index}")
        } else if let Some(name) = names.find(|name| !self.read_options.borrow().contains(name)) {
            format!("its option `{name}`")
        } else if let Some(slot) = self.operator.unknown_option {
            format!("field {slot} of its options")
        } else {
            return Ok(());
        };
        let advice = "Convert the model with an older LiteRT, or upgrade hexlift.";
        Err(NodeError::unsupported(
            format!("hexlift does not read {unread}"),
            advice,
        ))
    }
}

fn missing(index: usize) -> NodeError {
    NodeError::invalid(format!("its input {index} is missing"))
}
