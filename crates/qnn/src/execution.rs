//! Graphs that are bound to their buffers once, and then executed any number of times.

use std::{ffi::CString, ptr, rc::Rc};

use crate::{
    Context, Error, GraphInfo, NodeCycles, Result, TensorInfo, TensorRole,
    abi::{self, Handle},
    profile::{Level, Profile},
    tensor::Descriptor,
};

/// A buffer of one [`Execution`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(usize);

/// A sequence of graphs, and the buffers that they read and write. One graph's output can be a later one's input.
#[derive(Default)]
pub struct Execution {
    graphs: Vec<BoundGraph>,
    /// The graphs hold pointers into these, so none is ever resized or removed.
    buffers: Vec<Vec<u8>>,
}

/// The arguments of one call into the library.
struct BoundGraph {
    handle: Handle,
    inputs: Vec<abi::Tensor>,
    outputs: Vec<abi::Tensor>,
    /// They own the names and shapes that the tensors point to.
    _descriptors: Vec<Descriptor>,
    context: Rc<Context>,
}

impl Execution {
    /// Allocates a buffer of zeros, which keeps its address for as long as the execution lives.
    pub fn add_buffer(&mut self, bytes: usize) -> BufferId {
        self.buffers.push(vec![0; bytes]);
        BufferId(self.buffers.len() - 1)
    }

    /// The contents of a buffer.
    pub fn buffer(&self, id: BufferId) -> &[u8] {
        &self.buffers[id.0]
    }

    /// The contents of a buffer, to be filled.
    pub fn buffer_mut(&mut self, id: BufferId) -> &mut [u8] {
        &mut self.buffers[id.0]
    }

    /// Appends a graph that reads these buffers, one for each input. Returns a new buffer for each of its outputs.
    pub fn bind(&mut self, context: &Rc<Context>, graph: &GraphInfo, inputs: &[BufferId]) -> Result<Vec<BufferId>> {
        if inputs.len() != graph.inputs.len() {
            return Err(Error::Argument(format!(
                "the graph takes {} inputs, not {}",
                graph.inputs.len(),
                inputs.len()
            )));
        }
        let name = CString::new(graph.name.as_str())?;
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the name outlives the call.
        let status = unsafe { (context.backend.api.graph_retrieve)(context.handle, name.as_ptr(), &mut handle) };
        Error::check("finding the graph", status)?;

        let mut descriptors = Vec::new();
        let mut raw_inputs = Vec::new();
        for (tensor, &buffer) in graph.inputs.iter().zip(inputs) {
            raw_inputs.push(self.attach(tensor, TensorRole::Input, buffer, &mut descriptors)?);
        }
        let mut outputs = Vec::new();
        let mut raw_outputs = Vec::new();
        for tensor in &graph.outputs {
            let buffer = self.add_buffer(tensor.bytes()?);
            raw_outputs.push(self.attach(tensor, TensorRole::Output, buffer, &mut descriptors)?);
            outputs.push(buffer);
        }
        self.graphs.push(BoundGraph {
            handle,
            inputs: raw_inputs,
            outputs: raw_outputs,
            _descriptors: descriptors,
            context: context.clone(),
        });
        Ok(outputs)
    }

    /// A C tensor whose data is the buffer. What else it points to is added to `descriptors`.
    fn attach(
        &mut self,
        tensor: &TensorInfo,
        role: TensorRole,
        buffer: BufferId,
        descriptors: &mut Vec<Descriptor>,
    ) -> Result<abi::Tensor> {
        let buffer = &mut self.buffers[buffer.0];
        tensor.check_size(buffer)?;
        let mut descriptor = Descriptor::new(tensor, role, None)?;
        let raw = abi::Tensor {
            data: buffer.as_mut_ptr().cast(),
            data_size: buffer.len() as u32,
            ..descriptor.raw()
        };
        descriptors.push(descriptor);
        Ok(raw)
    }

    /// Runs the graphs in the order in which they were bound. It looks nothing up, and allocates nothing.
    pub fn execute(&mut self) -> Result<()> {
        self.graphs
            .iter_mut()
            .try_for_each(|graph| graph.execute(ptr::null_mut()))
    }

    /// Runs the graphs under QNN's detailed profile, which slows them, and returns what each node took.
    pub fn execute_profiled(&mut self) -> Result<Vec<NodeCycles>> {
        let mut nodes = Vec::new();
        for graph in &mut self.graphs {
            let backend = graph.context.backend.clone();
            let profile = Profile::create(&backend, Level::Detailed)?;
            graph.execute(profile.handle)?;
            nodes.extend(profile.node_cycles()?);
        }
        Ok(nodes)
    }
}

impl BoundGraph {
    /// `profile` is a live profile, or null.
    fn execute(&mut self, profile: Handle) -> Result<()> {
        let Self {
            handle,
            inputs,
            outputs,
            context,
            ..
        } = self;
        let no_signal = ptr::null_mut();
        // SAFETY: the context, the descriptors and the buffers live as long as the execution, which is borrowed
        // mutably, so there is no reference into a buffer. Each buffer has the size that its tensor's shape and type need.
        let status = unsafe {
            (context.backend.api.execute)(
                *handle,
                inputs.as_ptr(),
                inputs.len() as u32,
                outputs.as_mut_ptr(),
                outputs.len() as u32,
                profile,
                no_signal,
            )
        };
        Error::check("executing the graph", status)
    }
}
