//! A method that is loaded and bound to its buffers.

use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_qnn::NodeCycles;

use crate::{
    bound::{Bound, Carried, execute_failed},
    convert,
    error::inconsistent,
    spec::TensorSpec,
};

/// A method that is ready to run. It owns all that it needs, so it may outlive its artifact and its runtime.
///
/// Inputs and outputs are known by their positions, and a position that is out of range panics. An input keeps its
/// contents from call to call, unless it is state. No call allocates unless it fails.
pub struct LoadedMethod {
    /// The smallest first. Most methods have one.
    sizes: Vec<Bound>,
    picked: usize,
    /// Room for each piece of state, since an output may lie in the buffer of another piece's input.
    in_transit: Vec<Vec<u8>>,
    warnings: Vec<Finding>,
}

impl LoadedMethod {
    pub(crate) fn new(sizes: Vec<Bound>, warnings: Vec<Finding>) -> Result<Self> {
        let state_of =
            |size: &Bound| Vec::from_iter(size.state.iter().map(|carried| size.inputs[carried.input].clone()));
        let state = state_of(&sizes[0]);
        let is_alike = |other: Vec<TensorSpec>| {
            other.len() == state.len() && other.iter().zip(&state).all(|(a, b)| a.is_stored_like(b))
        };
        if !sizes.iter().map(state_of).all(is_alike) {
            return Err(inconsistent("its sizes differ in their state".to_owned()));
        }
        let mut method = Self {
            picked: sizes.len() - 1,
            in_transit: state.iter().map(|spec| vec![0; spec.stored_bytes()]).collect(),
            sizes,
            warnings,
        };
        method.reset_state();
        Ok(method)
    }

    /// What could not be checked as it was loaded, or was doubtful.
    pub fn warnings(&self) -> &[Finding] {
        &self.warnings
    }

    /// What the app passes, in order.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.sizes[self.picked].inputs
    }

    /// What the app gets, in order.
    pub fn outputs(&self) -> &[TensorSpec] {
        &self.sizes[self.picked].outputs
    }

    /// How many sizes the model was compiled for.
    pub fn size_count(&self) -> usize {
        self.sizes.len()
    }

    /// Picks the smallest size at which an input has room for this shape, and returns its position among the sizes.
    /// The caller pads to the shape that [`Self::inputs`] then has. At first, the largest is picked.
    ///
    /// Each size has its own buffers. Only the state goes along from one to another.
    pub fn pick_size(&mut self, input: usize, shape: &[usize]) -> Result<usize> {
        let has_room = |size: &Bound| {
            let own = &size.inputs[input].ty.shape;
            own.len() == shape.len() && own.iter().zip(shape).all(|(room, needed)| room >= needed)
        };
        let Some(size) = self.sizes.iter().position(has_room) else {
            let largest = &self.sizes[self.sizes.len() - 1].inputs[input];
            let message = format!(
                "`{}` has the shape {shape:?}, and its largest size is {:?}",
                largest.name, largest.ty.shape
            );
            return Err(Error::bad_input(
                Code::InputMismatch,
                message,
                "Pass a shorter input, or compile the model for a larger size.",
            ));
        };
        self.use_size(size);
        Ok(size)
    }

    /// Picks a size by its position, the smallest first.
    pub fn use_size(&mut self, size: usize) {
        assert!(size < self.sizes.len(), "there is no size {size}");
        if size != self.picked {
            let from = &self.sizes[self.picked];
            for (bytes, carried) in self.in_transit.iter_mut().zip(&from.state) {
                bytes.copy_from_slice(from.execution.buffer(from.input_buffers[carried.input]));
            }
            self.picked = size;
            self.deliver_state();
        }
    }

    /// Whether an input is state, which each run fills from an output. That takes the artifact's manifest.
    pub fn is_state(&self, input: usize) -> bool {
        self.sizes[self.picked]
            .state
            .iter()
            .any(|carried| carried.input == input)
    }

    /// Sets the state to zero, as it is after loading.
    pub fn reset_state(&mut self) {
        let bound = &self.sizes[self.picked];
        for (bytes, carried) in self.in_transit.iter_mut().zip(&bound.state) {
            let spec = &bound.inputs[carried.input];
            let zero = i64::from(spec.encoding.map_or(0, |encoding| encoding.zero_point)).to_le_bytes();
            for element in bytes.chunks_exact_mut(spec.stored.size()) {
                element.copy_from_slice(&zero[..element.len()]);
            }
        }
        self.deliver_state();
    }

    fn carry_state(&mut self) {
        let bound = &self.sizes[self.picked];
        for (bytes, carried) in self.in_transit.iter_mut().zip(&bound.state) {
            bytes.copy_from_slice(bound.output_buffer(carried.output));
        }
        self.deliver_state();
    }

    fn deliver_state(&mut self) {
        let Bound {
            execution,
            input_buffers,
            state,
            ..
        } = &mut self.sizes[self.picked];
        for (bytes, &Carried { input, .. }) in self.in_transit.iter().zip(&*state) {
            execution.buffer_mut(input_buffers[input]).copy_from_slice(bytes);
        }
    }

    /// The buffer that the graph reads, with elements of the type [`TensorSpec::stored`]. Its address never changes.
    pub fn input_buffer(&mut self, position: usize) -> &mut [u8] {
        self.sizes[self.picked].input_buffer(position)
    }

    /// The buffer that the graph writes, with elements of the type [`TensorSpec::stored`]. Its address never changes.
    pub fn output_buffer(&self, position: usize) -> &[u8] {
        self.sizes[self.picked].output_buffer(position)
    }

    /// Fills a float or quantized input from real values. What is outside a quantized range saturates.
    ///
    /// NaN is refused, and for a graph in fp16 so is a value beyond ±65504, unless it is low enough to be a mask.
    pub fn write_input(&mut self, position: usize, values: &[f32]) -> Result<()> {
        let bound = &mut self.sizes[self.picked];
        convert::write(
            &bound.inputs[position],
            values,
            bound.execution.buffer_mut(bound.input_buffers[position]),
        )
    }

    /// Reads the real values of a float or quantized output.
    pub fn read_output(&self, position: usize, values: &mut [f32]) -> Result<()> {
        convert::read(&self.outputs()[position], self.output_buffer(position), values)
    }

    /// Runs the method on what its input buffers hold, and then copies any state from its outputs to its inputs.
    /// It fails if a padded result has more entries than its maximum.
    pub fn execute(&mut self) -> Result<()> {
        self.sizes[self.picked].execution.execute().map_err(execute_failed)?;
        self.sizes[self.picked].check_counts()?;
        self.carry_state();
        Ok(())
    }

    /// Runs it under QNN's detailed profile, which slows it and allocates, and returns the cycles of each node.
    pub fn execute_profiled(&mut self) -> Result<Vec<NodeCycles>> {
        let cycles = self.sizes[self.picked]
            .execution
            .execute_profiled()
            .map_err(execute_failed)?;
        self.carry_state();
        Ok(cycles)
    }
}
