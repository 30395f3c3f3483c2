//! An ONNX node as a reader sees it. What the reader does not read is an error, not a silent default.

use std::{cell::Cell, rc::Rc};

use hexlift_diag::Code;
use hexlift_ir::{Graph, MOVE_OUT, NodeError, Result, Value, ensure, nn::IndexMode};
use hexlift_onnx::{
    dtype_from_code,
    proto::{self, attribute_kind},
};
use hexlift_tensor::{DType, Tensor};

pub(super) struct Node<'a> {
    proto: &'a proto::Node,
    inputs: Vec<Input>,
    attributes_read: Rc<[Cell<bool>]>,
    pub opset: i64,
    /// Indices are clamped in a branch that runs even when the model would skip it.
    pub index_mode: IndexMode,
}

struct Input {
    value: Option<Value>,
    is_read: Cell<bool>,
}

impl Input {
    fn new(value: Option<Value>) -> Self {
        Self {
            value,
            is_read: Cell::new(false),
        }
    }
}

impl<'a> Node<'a> {
    pub fn new(proto: &'a proto::Node, inputs: Vec<Option<Value>>, opset: i64, index_mode: IndexMode) -> Self {
        let inputs = inputs.into_iter().map(Input::new).collect();
        Self {
            proto,
            inputs,
            attributes_read: proto.attributes.iter().map(|_| Cell::new(false)).collect(),
            opset,
            index_mode,
        }
    }

    /// The same attributes with other inputs, for an operator that is defined in terms of another.
    pub fn with_inputs(&self, inputs: impl IntoIterator<Item = Value>) -> Self {
        let inputs = inputs.into_iter().map(|value| Input::new(Some(value))).collect();
        Self {
            inputs,
            attributes_read: self.attributes_read.clone(),
            ..*self
        }
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn input_name(&self, index: usize) -> &str {
        &self.proto.inputs[index]
    }

    pub fn output_count(&self) -> usize {
        self.proto.outputs.len()
    }

    pub fn wants_output(&self, index: usize) -> bool {
        self.proto.outputs.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn optional(&self, index: usize) -> Option<Value> {
        let input = self.inputs.get(index)?;
        input.is_read.set(true);
        input.value
    }

    pub fn input(&self, index: usize) -> Result<Value> {
        self.optional(index)
            .ok_or_else(|| NodeError::invalid(format!("its input {index} is missing")))
    }

    /// All the inputs, of which there is at least one.
    pub fn all_inputs(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// An optional input that must be known at compile time.
    pub fn optional_constant(&self, g: &Graph, index: usize) -> Result<Option<Tensor>> {
        let Some(value) = self.optional(index) else {
            return Ok(None);
        };
        let Some(tensor) = g.tensor(value) else {
            let reason = format!(
                "its input `{}` depends on the data, and must be constant",
                self.proto.inputs[index]
            );
            let advice = "Make it a constant in the model: shapes cannot depend on the data.";
            return Err(NodeError::new(Code::DynamicShape, reason, advice));
        };
        // The caller lists its elements, and a few bytes can stand for any number of them.
        g.workload.check_constant(tensor.ty().elements())?;
        Ok(Some(tensor.clone()))
    }

    pub fn constant(&self, g: &Graph, index: usize) -> Result<Tensor> {
        self.input(index)?;
        Ok(self.optional_constant(g, index)?.expect("it is there"))
    }

    /// A constant input that holds a short list, such as a shape.
    pub fn optional_list(&self, g: &Graph, index: usize) -> Result<Option<Vec<i64>>> {
        const MAX_LENGTH: usize = 1 << 16;
        let Some(tensor) = self.optional_constant(g, index)? else {
            return Ok(None);
        };
        let is_list = tensor.dtype().is_integer() && tensor.ty().elements() <= MAX_LENGTH;
        ensure!(is_list, "its input {index} is {}, not a list of integers", tensor.ty());
        Ok(Some(tensor.to_i64()))
    }

    pub fn list(&self, g: &Graph, index: usize) -> Result<Vec<i64>> {
        self.input(index)?;
        Ok(self.optional_list(g, index)?.expect("it is there"))
    }

    /// A list that was an attribute until opset `since`, and has been an input from then on.
    pub fn moved_list(&self, g: &Graph, name: &str, index: usize, since: i64) -> Result<Option<Vec<i64>>> {
        if self.opset < since {
            self.ints(name)
        } else {
            self.optional_list(g, index)
        }
    }

    /// A constant input of one element.
    pub fn optional_number(&self, g: &Graph, index: usize) -> Result<Option<f64>> {
        let Some(tensor) = self.optional_constant(g, index)? else {
            return Ok(None);
        };
        ensure!(
            tensor.ty().elements() == 1,
            "its input {index} is {}, not one number",
            tensor.ty()
        );
        Ok(Some(tensor.to_f64()[0]))
    }

    pub fn number(&self, g: &Graph, index: usize) -> Result<f64> {
        self.input(index)?;
        Ok(self.optional_number(g, index)?.expect("it is there"))
    }

    /// A constant input of one number that is at least 1. `what` names it in a message.
    pub fn count_input(&self, g: &Graph, index: usize, what: &str) -> Result<usize> {
        size(what, self.number(g, index)? as i64, 1)
    }

    fn attribute(&self, name: &str, kind: i32) -> Result<Option<&'a proto::Attribute>> {
        let Some(index) = self
            .proto
            .attributes
            .iter()
            .position(|attribute| attribute.name == name)
        else {
            return Ok(None);
        };
        self.attributes_read[index].set(true);
        let attribute = &self.proto.attributes[index];
        ensure!(attribute.kind == kind, "its attribute `{name}` has the wrong type");
        Ok(Some(attribute))
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self
            .attribute(name, attribute_kind::INT)?
            .map(|attribute| attribute.int.unwrap_or(0)))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// An attribute that has to be there, and at least 1.
    pub fn count(&self, name: &str) -> Result<usize> {
        size(name, required(name, self.int(name)?)?, 1)
    }

    /// An attribute that is at least `least`.
    pub fn size(&self, name: &str, default: i64, least: usize) -> Result<usize> {
        size(name, self.int(name)?.unwrap_or(default), least)
    }

    /// A size for which 0 means the same as leaving it out.
    pub fn size_unless_zero(&self, name: &str) -> Result<Option<usize>> {
        Ok(Some(self.size(name, 0, 0)?).filter(|&size| size > 0))
    }

    /// Refuses an attribute that is there and not 0.
    pub fn unset(&self, name: &str) -> Result<()> {
        let refusal = || {
            NodeError::unsupported(
                format!("hexlift does not implement `{name}`"),
                "Export the model without it.",
            )
        };
        if self.flag(name, false)? {
            Err(refusal())
        } else {
            Ok(())
        }
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let dtype = self.int(name)?.map(|code| dtype_from_code(code as i32)).transpose();
        dtype.map_err(|name| NodeError::unsupported(format!("the NPU has no {name}"), MOVE_OUT))
    }

    pub fn string(&self, name: &str) -> Result<Option<String>> {
        let bytes = self
            .attribute(name, attribute_kind::STRING)?
            .map(|attribute| attribute.string.as_deref().unwrap_or_default());
        Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()))
    }

    pub fn strings(&self, name: &str) -> Result<Option<Vec<String>>> {
        let list = self
            .attribute(name, attribute_kind::STRINGS)?
            .map(|attribute| attribute.strings.iter());
        Ok(list.map(|list| list.map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()))
    }

    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self
            .attribute(name, attribute_kind::INTS)?
            .map(|attribute| attribute.ints.clone()))
    }

    pub fn optional_float(&self, name: &str) -> Result<Option<f32>> {
        Ok(self
            .attribute(name, attribute_kind::FLOAT)?
            .map(|attribute| attribute.float.unwrap_or(0.0)))
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub fn floats(&self, name: &str) -> Result<Option<Vec<f32>>> {
        Ok(self
            .attribute(name, attribute_kind::FLOATS)?
            .map(|attribute| attribute.floats.clone()))
    }

    /// A string attribute, as the meaning that `options` gives it. The first option is the default.
    pub fn choice<T: Copy>(&self, name: &str, options: &[(&str, T)]) -> Result<T> {
        let Some(text) = self.string(name)? else {
            return Ok(options[0].1);
        };
        options
            .iter()
            .find(|(option, _)| *option == text)
            .map(|&(_, meaning)| meaning)
            .ok_or_else(|| {
                let known = options.iter().map(|&(option, _)| option).collect::<Vec<_>>().join(", ");
                NodeError::unsupported(
                    format!("{name}={text} is not supported (only {known})"),
                    "Export the model with one of those.",
                )
            })
    }

    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let tensor = self
            .attribute(name, attribute_kind::TENSOR)?
            .and_then(|attribute| attribute.tensor.as_ref());
        tensor
            .map(|tensor| {
                tensor
                    .decode_elements()
                    .map_err(|why| NodeError::invalid(format!("its `{name}` {why}")))
            })
            .transpose()
    }

    pub fn subgraph(&self, name: &str) -> Result<&'a proto::Graph> {
        required(
            name,
            self.attribute(name, attribute_kind::GRAPH)?
                .and_then(|attribute| attribute.graph.as_deref()),
        )
    }

    /// The `axis` attribute, for a tensor of this rank.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.int("axis")?.unwrap_or(default), rank)
    }

    /// Passes over an attribute that cannot change the result. Say why at the call.
    pub fn ignore(&self, name: &str) {
        for (index, attribute) in self.proto.attributes.iter().enumerate() {
            if attribute.name == name {
                self.attributes_read[index].set(true);
            }
        }
    }

    pub fn check_all_read(&self) -> Result<()> {
        let mut unread = Vec::new();
        for (index, attribute) in self.proto.attributes.iter().enumerate() {
            if !self.attributes_read[index].get() {
                unread.push(format!("the attribute `{}`", attribute.name));
            }
        }
        for (index, input) in self.inputs.iter().enumerate() {
            if input.value.is_some() && !input.is_read.get() {
                unread.push(format!("the input `{}`", self.input_name(index)));
            }
        }
        if unread.is_empty() {
            return Ok(());
        }
        let reason = format!("hexlift does not implement {}", unread.join(" or "));
        Err(NodeError::unsupported(
            reason,
            "Export the model without it, or with an older opset.",
        ))
    }
}

pub(super) fn required<T>(name: &str, attribute: Option<T>) -> Result<T> {
    attribute.ok_or_else(|| NodeError::invalid(format!("its `{name}` is missing")))
}

/// An axis that may count from the end.
pub(super) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    ensure!(
        (-(rank as i64)..rank as i64).contains(&axis),
        "a tensor of rank {rank} has no axis {axis}"
    );
    Ok(axis.rem_euclid(rank as i64) as usize)
}

pub(super) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let resolved = axes
        .iter()
        .map(|&axis| resolve_axis(axis, rank))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        (1..resolved.len()).all(|i| !resolved[..i].contains(&resolved[i])),
        "the axes {axes:?} repeat"
    );
    Ok(resolved)
}

/// A size or count of at least `least`. The upper bound keeps products of two from overflowing.
pub(super) fn size(what: &str, value: i64, least: usize) -> Result<usize> {
    ensure!(
        (least as i64..=i32::MAX.into()).contains(&value),
        "{value} is not a valid {what}"
    );
    Ok(value as usize)
}

pub(super) fn sizes(what: &str, values: &[i64], least: usize) -> Result<Vec<usize>> {
    values.iter().map(|&value| size(what, value, least)).collect()
}
