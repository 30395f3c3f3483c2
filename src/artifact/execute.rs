//! Passes values through a method's graphs, one after another.

use std::collections::HashMap;

use bytes::Bytes;
use hexlift_diag::Result;

use super::{Call, Interface};
use crate::data::NamedTensors;

impl Interface<'_> {
    /// `run` gets a graph's position and its inputs for each sample, and gives its outputs for each.
    pub fn execute(
        &self,
        samples: &[NamedTensors],
        mut run: impl FnMut(usize, &Call, Vec<Vec<Bytes>>) -> Result<Vec<Vec<Bytes>>>,
    ) -> Result<Vec<NamedTensors>> {
        let by_id = |sample| self.input_ids.iter().copied().zip(self.encode(sample)).collect();
        let mut memories: Vec<HashMap<&str, Bytes>> = samples.iter().map(by_id).collect();
        for (index, call) in self.calls.iter().enumerate() {
            let read = |memory: &HashMap<&str, Bytes>| call.inputs.iter().map(|it| memory[&*it.id].clone()).collect();
            let outputs = run(index, call, memories.iter().map(read).collect())?;
            for (memory, buffers) in memories.iter_mut().zip(outputs) {
                memory.extend(call.outputs.iter().zip(buffers).filter_map(|(value, it)| Some((&*(*value)?.id, it))));
            }
        }
        memories.iter().map(|memory| self.decode(self.output_ids.iter().map(|id| memory[id].clone()))).collect()
    }

    pub fn encode(&self, sample: &NamedTensors) -> Vec<Bytes> {
        sample.iter().zip(&self.inputs).map(|((_, tensor), port)| port.encode(tensor)).collect()
    }

    pub fn decode(&self, buffers: impl IntoIterator<Item = Bytes>) -> Result<NamedTensors> {
        self.outputs.iter().zip(buffers).map(|(port, buffer)| Ok((port.name.clone(), port.decode(buffer)?))).collect()
    }
}
