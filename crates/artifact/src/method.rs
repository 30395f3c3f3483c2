//! What a runtime can call in a file: partitions, and the values that pass between them.

use std::collections::BTreeMap;

use hexlift_tensor::{Encoding, TensorType};

/// The [`Partition::backend`] of a partition that runs on QNN.
pub const QNN: &str = "QNN";

/// A method of a `.pte`, a signature of a `.tflite`, or the graph of an EPContext model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Method {
    /// Its name.
    pub name: String,
    /// What the app passes, in order.
    pub inputs: Vec<Value>,
    /// What the app gets, in order.
    pub outputs: Vec<Value>,
    /// The parts that are handed to a backend, in the order in which they run.
    pub partitions: Vec<Partition>,
    /// The operators that the runtime runs itself, and how many there are of each.
    pub cpu_operators: BTreeMap<String, usize>,
}

/// An input or output of a method or a partition.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Value {
    /// An identifier that is the same wherever the method uses this value.
    pub id: String,
    /// What the app calls it, if the file says.
    pub name: Option<String>,
    /// Its type, if the file declares a tensor of fixed shape.
    pub ty: Option<TensorType>,
    /// Set if a CPU operator converts between the app's floats and the integers under [`Self::id`].
    pub conversion: Option<Encoding>,
}

/// A part of a method that one backend runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partition {
    /// [`QNN`], or the file's name for another backend.
    pub backend: String,
    /// The name of the QNN graph.
    pub graph: String,
    /// The item's contexts in which that graph is looked for. There are none if the device must compile it.
    pub contexts: std::ops::Range<usize>,
    pub(crate) arguments: Arguments,
}

/// How a runtime gives a graph its values.
#[derive(Clone, Debug)]
pub(crate) enum Arguments {
    /// ONNX Runtime: by name, or else in order.
    Named { inputs: Vec<Value>, outputs: Vec<Value> },
    /// LiteRT: in order.
    Positional { inputs: Vec<Value>, outputs: Vec<Value> },
    /// ExecuTorch: inputs and then outputs in one list. It reads the tensors' names unless they are another tool's.
    Listed { values: Vec<Value>, foreign_names: bool },
}

/// The values of a partition, in the order of its graph's tensors.
#[derive(Debug, PartialEq)]
pub struct Bound<'a> {
    /// One for each input.
    pub inputs: Vec<&'a Value>,
    /// One for each output, unless the runtime drops it.
    pub outputs: Vec<Option<&'a Value>>,
}

impl Value {
    /// A value under the name that the app knows.
    pub fn named(id: &str, name: &str, ty: Option<TensorType>) -> Self {
        Self {
            id: id.to_owned(),
            name: Some(name.to_owned()),
            ty,
            conversion: None,
        }
    }
}

impl Method {
    /// The call of one graph of a bare context. The ids of the values are the names of its tensors.
    pub fn of_graph(name: &str, context: usize, inputs: Vec<Value>, outputs: Vec<Value>) -> Self {
        let arguments = Arguments::Named {
            inputs: inputs.clone(),
            outputs: outputs.clone(),
        };
        let partition = Partition {
            backend: QNN.to_owned(),
            graph: name.to_owned(),
            contexts: context..context + 1,
            arguments,
        };
        Self {
            name: crate::epcontext::plain_name(name).to_owned(),
            inputs,
            outputs,
            partitions: vec![partition],
            ..Self::default()
        }
    }

    /// Whether it has CPU operators besides the conversions of its inputs and outputs.
    pub fn needs_cpu(&self) -> bool {
        let conversions = self
            .inputs
            .iter()
            .chain(&self.outputs)
            .filter(|value| value.conversion.is_some());
        self.cpu_operators.values().sum::<usize>() > conversions.count()
    }
}

impl Partition {
    /// Matches the values with a graph's tensors, as the runtime would. The error says why they do not match.
    pub fn bind(&self, inputs: &[&str], outputs: &[&str]) -> Result<Bound<'_>, String> {
        let (values, foreign_names) = match &self.arguments {
            Arguments::Named {
                inputs: given,
                outputs: taken,
            } => {
                let outputs = by_name(taken, outputs)?.into_iter().map(Some).collect();
                return Ok(Bound {
                    inputs: by_name(given, inputs)?,
                    outputs,
                });
            }
            Arguments::Positional {
                inputs: given,
                outputs: taken,
            } => return by_position(given, taken, inputs, outputs),
            Arguments::Listed { values, foreign_names } => (values, *foreign_names),
        };
        if let Some(state) = inputs.iter().find(|name| name.contains("mutbuf_")) {
            return Err(format!(
                "it keeps state between calls in `{state}`, which has no first value"
            ));
        }
        // Before 0.4, ExecuTorch took every tensor in the binary's order and had no prefixes.
        let has_prefixes = !foreign_names && outputs.iter().any(|name| name.starts_with("output_"));
        let is_bound = |name: &&str| !has_prefixes || name.starts_with("output_");
        let needed = inputs.len() + outputs.iter().copied().filter(is_bound).count();
        if needed != values.len() {
            return Err(format!(
                "its graph has {needed} inputs and outputs, and is called with {}",
                values.len()
            ));
        }
        let position = |name: &&str| name.strip_prefix("input_")?.split('_').next()?.parse::<usize>().ok();
        let mut order: Vec<usize> = (0..inputs.len()).collect();
        if !foreign_names && let Some(positions) = inputs.iter().map(position).collect::<Option<Vec<_>>>() {
            order.sort_by_key(|&index| positions[index]);
        }
        let mut given: Vec<_> = order.into_iter().zip(values).collect();
        given.sort_by_key(|&(index, _)| index);
        let mut taken = values[inputs.len()..].iter();
        Ok(Bound {
            inputs: given.into_iter().map(|(_, value)| value).collect(),
            outputs: outputs
                .iter()
                .map(|name| if is_bound(name) { taken.next() } else { None })
                .collect(),
        })
    }
}

/// Qualcomm's dispatch library keeps to itself the outputs that were added for debugging.
fn by_position<'a>(
    given: &'a [Value],
    taken: &'a [Value],
    inputs: &[&str],
    outputs: &[&str],
) -> Result<Bound<'a>, String> {
    let is_bound = |name: &&str| !name.ends_with("_dump");
    let needed = (inputs.len(), outputs.iter().copied().filter(is_bound).count());
    if needed != (given.len(), taken.len()) {
        return Err(format!(
            "its graph has {} inputs and {} outputs, and is called with {} and {}",
            needed.0,
            needed.1,
            given.len(),
            taken.len()
        ));
    }
    let mut taken = taken.iter();
    Ok(Bound {
        inputs: given.iter().collect(),
        outputs: outputs
            .iter()
            .map(|name| if is_bound(name) { taken.next() } else { None })
            .collect(),
    })
}

fn by_name<'a>(values: &'a [Value], names: &[&str]) -> Result<Vec<&'a Value>, String> {
    if values.len() != names.len() {
        return Err(format!(
            "its graph has the tensors {names:?}, and is called with {} values",
            values.len()
        ));
    }
    let find = |name: &&str| {
        values
            .iter()
            .find(|value| value.id == *name)
            .or_else(|| values.iter().find(|value| value.name.as_deref() == Some(name)))
    };
    Ok(names
        .iter()
        .map(find)
        .collect::<Option<_>>()
        .unwrap_or_else(|| values.iter().collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bind(foreign_names: bool, inputs: &[&str], outputs: &[&str]) -> Result<String, String> {
        let values = ["a", "b", "c"].map(|id| Value::named(id, id, None)).to_vec();
        let arguments = Arguments::Listed { values, foreign_names };
        let partition = Partition {
            backend: QNN.to_owned(),
            graph: String::new(),
            contexts: 0..1,
            arguments,
        };
        let Bound { inputs, outputs } = partition.bind(inputs, outputs)?;
        Ok(inputs
            .into_iter()
            .map(Some)
            .chain(outputs)
            .map(|value| value.map_or("-", |value| &value.id))
            .collect())
    }

    #[test]
    fn executorch_sorts_its_own_inputs_by_number_and_drops_inner_tensors() {
        let inputs = ["input_10_x", "input_9_y"];
        assert_eq!(bind(false, &inputs, &["dump", "output_z"]).unwrap(), "ba-c");
        assert_eq!(bind(true, &inputs, &["z"]).unwrap(), "abc");
        assert_eq!(bind(false, &["arg1", "arg0"], &["sum"]).unwrap(), "abc");
        assert!(
            bind(false, &inputs, &["output_y", "output_z"])
                .unwrap_err()
                .contains("has 4")
        );
        assert!(
            bind(false, &["input_0_x", "input_1_mutbuf_0_k"], &["output_z"])
                .unwrap_err()
                .contains("state")
        );
    }
}
