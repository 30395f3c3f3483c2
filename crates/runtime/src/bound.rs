//! One method's graphs, bound to their buffers.

use std::{collections::HashMap, rc::Rc};

use hexlift_artifact::{CountLimit, Feeds, StateLink, Value};
use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::{BufferId, Context, Execution, GraphInfo, TensorInfo};

use crate::{error::inconsistent, resolve::ResolvedMethod, spec::TensorSpec, types::stored_type};

pub(crate) struct Bound {
    pub execution: Execution,
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
    pub input_buffers: Vec<BufferId>,
    pub output_buffers: Vec<BufferId>,
    pub state: Vec<Carried>,
    /// Each with the position of its output.
    counts: Vec<(usize, CountLimit)>,
}

/// The positions of an output and of the input that it becomes. The two hold the same bytes for the same values.
#[derive(Clone, Copy)]
pub(crate) struct Carried {
    pub output: usize,
    pub input: usize,
}

impl Bound {
    /// `contexts` has the loaded binary of each call. A value that passes between calls is not copied.
    pub fn of_method(method: ResolvedMethod, contexts: &[Rc<Context>], feeds: Feeds) -> Result<Self> {
        let mut execution = Execution::default();
        let mut buffers = HashMap::new();
        let mut input_buffers = Vec::new();
        for (&id, input) in method.input_ids.iter().zip(&method.inputs) {
            input_buffers.push(
                *buffers
                    .entry(id)
                    .or_insert_with(|| execution.add_buffer(input.stored_bytes())),
            );
        }
        for (call, context) in method.calls.iter().zip(contexts) {
            let inputs: Vec<_> = call.inputs.iter().map(|value| buffers[value.id.as_str()]).collect();
            let outputs = execution.bind(context, call.graph, &inputs).map_err(execute_failed)?;
            for (value, buffer) in call.outputs.iter().zip(outputs) {
                if let Some(Value { id, .. }) = value {
                    buffers.insert(id, buffer);
                }
            }
        }
        let position =
            |specs: &[TensorSpec], name: &str| specs.iter().position(|spec| spec.position_in(&[name]).is_some());
        let counted = |limit: CountLimit| match position(&method.outputs, &limit.output) {
            Some(output) if method.outputs[output].stored_bytes() >= size_of::<i32>() => Ok((output, limit)),
            _ => Err(inconsistent(format!(
                "its manifest takes `{}` for a count, which it cannot be",
                limit.output
            ))),
        };
        let carried = |link: &StateLink| match position(&method.outputs, &link.output)
            .zip(position(&method.inputs, &link.input))
        {
            Some((output, input)) if method.outputs[output].is_stored_like(&method.inputs[input]) => {
                Ok(Carried { output, input })
            }
            _ => Err(inconsistent(format!(
                "its manifest makes `{}` the next `{}`, which it cannot be",
                link.output, link.input
            ))),
        };
        Ok(Self {
            execution,
            state: feeds.state.iter().map(carried).collect::<Result<_>>()?,
            counts: feeds.counts.into_iter().map(counted).collect::<Result<_>>()?,
            output_buffers: method.output_ids.iter().map(|id| buffers[id]).collect(),
            inputs: method.inputs,
            outputs: method.outputs,
            input_buffers,
        })
    }

    /// Binds one graph, whose inputs and outputs are of their stored types.
    pub fn of_graph(graph: &GraphInfo, context: &Rc<Context>) -> Result<Self> {
        let spec = |tensor: &TensorInfo| Ok(TensorSpec::new(tensor.name.clone(), stored_type(tensor)?));
        let inputs: Vec<_> = graph.inputs.iter().map(spec).collect::<Result<_>>()?;
        let outputs = graph.outputs.iter().map(spec).collect::<Result<_>>()?;
        let mut execution = Execution::default();
        let input_buffers: Vec<_> = inputs
            .iter()
            .map(|input| execution.add_buffer(input.stored_bytes()))
            .collect();
        let output_buffers = execution.bind(context, graph, &input_buffers).map_err(execute_failed)?;
        Ok(Self {
            execution,
            inputs,
            outputs,
            state: Vec::new(),
            counts: Vec::new(),
            input_buffers,
            output_buffers,
        })
    }

    /// Fails if the last run left a padded result too little room.
    pub fn check_counts(&self) -> Result<()> {
        for (output, limit) in &self.counts {
            // The NPU counts in 32 bits, also for an output of 64.
            let low_bytes = self.output_buffer(*output).first_chunk().expect("its size was checked");
            limit.check(i32::from_le_bytes(*low_bytes).into())?;
        }
        Ok(())
    }

    pub fn input_buffer(&mut self, position: usize) -> &mut [u8] {
        self.execution.buffer_mut(self.input_buffers[position])
    }

    pub fn output_buffer(&self, position: usize) -> &[u8] {
        self.execution.buffer(self.output_buffers[position])
    }
}

pub(crate) fn execute_failed(error: hexlift_qnn::Error) -> Error {
    let fix = "Look for the cause in QNN's log. Check that indices in the input, such as token ids, are in range.";
    Error::refused(Code::GraphExecuteFailed, error.to_string(), fix)
}
