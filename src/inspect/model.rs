//! The report on a model that is not compiled.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use hexlift_compiler::{PassOptions, optimize};
use hexlift_diag::{Code, ErrorKind, Finding, Result, Severity};
use hexlift_frontend::{Frontend, InputShapes, onnx::unsupported_nodes, tflite};
use hexlift_onnx::{Model, dtype_from_code, proto};
use serde::Serialize;

use super::{Dimension, MethodReport, ValueReport};

/// An ONNX or LiteRT model, and what stands in the way of compiling it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelReport {
    /// The version of ONNX's standard operator set.
    pub opset: Option<i64>,
    /// Its inputs, in order. Of several signatures, they are the first one's.
    pub inputs: Vec<ValueReport>,
    /// Its outputs, in order.
    pub outputs: Vec<ValueReport>,
    /// The names of the dynamic dimensions of its inputs.
    pub open_dimensions: BTreeSet<String>,
    /// How many nodes it has of each operator.
    pub operators: BTreeMap<String, usize>,
    /// The nodes that hexlift does not support. Qualcomm's compiler may refuse more.
    pub refusals: Vec<Finding>,
    /// How far the search for refusals went.
    pub checked: Checked,
}

/// How much of a model was looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Checked {
    /// The names of the operators, because shapes are dynamic or the model is a member of a folder or archive.
    Operators,
    /// Also the attributes and shapes of the nodes, but not the weights, which are too large to read quickly.
    Nodes,
    /// All that hexlift checks before it calls Qualcomm's compiler.
    Everything,
}

impl ModelReport {
    /// Needs neither the weights nor fixed shapes.
    pub(super) fn new(model: &Model) -> Self {
        let inputs = model.graph.fed_inputs();
        let mut operators = BTreeMap::new();
        model
            .graph
            .nodes
            .iter()
            .for_each(|node| *operators.entry(node.op_type.clone()).or_default() += 1);
        let dynamic = inputs
            .iter()
            .filter_map(|input| input.dims())
            .flatten()
            .filter(|dim| dim.fixed().is_none());
        Self {
            opset: model.opset,
            open_dimensions: dynamic.filter_map(|dim| dim.name().map(str::to_owned)).collect(),
            inputs: inputs.into_iter().map(value).collect(),
            outputs: model.graph.outputs.iter().map(value).collect(),
            operators,
            refusals: unsupported_nodes(model),
            checked: Checked::Operators,
        }
    }

    pub(super) fn of_tflite(model: &hexlift_tflite::Model) -> Self {
        let MethodReport { inputs, outputs, .. } = MethodReport::of_signature(model, &model.entry_points()[0]);
        let symbol = |dim: &Dimension| match dim {
            Dimension::Open(symbol) if symbol == tflite::BATCH => Some(symbol.clone()),
            _ => None,
        };
        Self {
            opset: None,
            open_dimensions: inputs
                .iter()
                .filter_map(|input| symbol(input.shape.as_ref()?.first()?))
                .collect(),
            inputs,
            outputs,
            operators: model.operator_counts(),
            refusals: tflite::unsupported_nodes(model),
            checked: Checked::Operators,
        }
    }

    /// Imports the model as `compile` does. Returns notes on the shapes that are still dynamic, which prevent that.
    pub(super) fn check_fully(&mut self, path: &Path, shapes: &InputShapes) -> Result<Vec<Finding>> {
        let models = hexlift_frontend::open(path)?;
        let mut refusals = Vec::new();
        let mut least_checked = Checked::Everything;
        for model in &models {
            match check(&**model, path, shapes) {
                Ok((found, checked)) => {
                    refusals.extend(found);
                    if checked == Checked::Nodes {
                        least_checked = checked;
                    }
                }
                Err(error) if error.code() == Code::DynamicShape => {
                    let notes = error.findings.into_iter();
                    return Ok(notes.map(|finding| finding.with_severity(Severity::Note)).collect());
                }
                Err(error) => return Err(error),
            }
        }
        (self.refusals, self.checked) = (refusals, least_checked);
        Ok(Vec::new())
    }
}

fn check(model: &dyn Frontend, path: &Path, shapes: &InputShapes) -> Result<(Vec<Finding>, Checked)> {
    const MAX_BYTES_READ: u64 = 300_000_000;
    let files = model.other_files().into_iter().chain([path.to_owned()]);
    let sizes = files.map(|file| Ok(fs_err::metadata(file)?.len()));
    let is_small = sizes.sum::<Result<u64>>()? <= MAX_BYTES_READ;
    Ok(match model.import(shapes, &Default::default()) {
        Ok(program) if is_small && program.activation_encodings().is_empty() => (
            optimize(&program, &PassOptions::default()).in_fp16().lower().refusals,
            Checked::Everything,
        ),
        Ok(program) => (program.refusals, Checked::Nodes),
        Err(error) if error.kind == ErrorKind::Refused => (error.findings, Checked::Nodes),
        Err(error) => return Err(error),
    })
}

fn value(info: &proto::ValueInfo) -> ValueReport {
    let dimension = |dim: &proto::Dim| {
        dim.fixed()
            .map_or_else(|| Dimension::Open(dim.name().unwrap_or("?").into()), Dimension::Fixed)
    };
    ValueReport {
        name: Some(info.name.clone()),
        dtype: info.tensor_type().and_then(|ty| dtype_from_code(ty.data_type).ok()),
        shape: info.dims().map(|dims| dims.iter().map(dimension).collect()),
    }
}
