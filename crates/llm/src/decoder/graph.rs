//! The graph of some blocks for one shape, and its way through the quantizer.
//!
//! The blocks write it in the form that the NPU is to run, so no pass changes it. Its activations are named after their
//! blocks, which lets one calibration serve the graphs of every shape.

use std::{collections::HashMap, sync::Arc};

use hexlift_compiler::{
    Optimized, PassOptions, Precision, Program, QuantizeSettings, QuantizeSetup, Quantizer, Rounding, Sample,
};
use hexlift_diag::Result;
use hexlift_ir::{
    Graph, InputRole, Origin, Value,
    ops::{Conv, Op},
};
use hexlift_target::Soc;
use hexlift_tensor::{Encoding, QuantizedTensor, Tensor, TensorType};

use super::parameters::{Parameters, Weights};

pub(super) struct DecoderGraph<'a> {
    pub ir: Graph,
    parameters: &'a Parameters,
    roles: Vec<InputRole>,
    /// The results of the layers whose weights are floats, by name.
    float_layers: Vec<(String, Value)>,
    placeholders: Vec<(Value, Arc<QuantizedTensor>)>,
}

impl<'a> DecoderGraph<'a> {
    pub fn new(parameters: &'a Parameters) -> Self {
        Self {
            ir: Graph::default(),
            parameters,
            roles: Vec::new(),
            float_layers: Vec::new(),
            placeholders: Vec::new(),
        }
    }

    /// Attributes the operators that follow to a block. They must be the same ones in every graph that has it.
    pub fn begin_block(&mut self, name: &str, kind: &str) {
        self.ir.current_origin = Arc::new(Origin::new(name, kind));
    }

    pub fn input(&mut self, name: &str, ty: TensorType, role: InputRole) -> Result<Value> {
        let input = self.ir.add_model_input(name, ty)?;
        self.ir.label(input, name);
        self.roles.push(role);
        Ok(input)
    }

    pub fn output(&mut self, name: &str, value: Value) {
        self.ir.label(value, name);
        self.ir.add_output(name, value);
    }

    /// A constant that is quantized already. Its floats are never made.
    pub fn quantized_constant(&mut self, contents: Arc<QuantizedTensor>) -> Value {
        let placeholder = self.ir.placeholder(contents.values().shape());
        self.placeholders.push((placeholder, contents));
        placeholder
    }

    /// Applies one of the parameters' layers to the last of four axes.
    pub fn layer(&mut self, name: &str, x: Value) -> Result<Value> {
        let layer = &self.parameters.layers[name];
        let weights = match &layer.weights {
            Weights::Float { values, .. } => self.ir.constant(values.clone()),
            Weights::Quantized(contents) => self.quantized_constant(contents.clone()),
        };
        let bias = self.ir.constant(layer.bias.clone());
        let result = self.ir.apply(Conv::pointwise(2), &[x, weights, bias])?;
        if matches!(layer.weights, Weights::Float { .. }) {
            self.float_layers.push((name.to_owned(), result));
        }
        Ok(result)
    }

    /// Gives a tensor an encoding, if there is one to give.
    pub fn encode(&mut self, x: Value, encoding: Option<Encoding>) -> Result<Value> {
        let Some(encoding) = encoding else { return Ok(x) };
        Ok(self.ir.fake_quant(x, encoding)?)
    }

    /// The graph, to be run on the CPU.
    pub fn into_float_graph(self) -> Graph {
        assert!(self.placeholders.is_empty(), "its weights are quantized");
        self.ir
    }

    /// Runs `count` samples in floats, and hands each one's outputs to `keep`, in order. Returns the parameters with an
    /// encoding for every activation, and with the weights rounded by GPTQ.
    pub fn calibrate(
        self,
        soc: &'static Soc,
        count: usize,
        load: &(dyn Fn(usize) -> Result<Sample> + Sync),
        keep: &mut dyn FnMut(Vec<Tensor>),
    ) -> Result<Parameters> {
        let mut parameters = self.parameters.clone();
        let layers = self.float_layers.clone();
        let mut quantizer = self.into_quantizer()?;
        quantizer.calibrate_with_outputs(count, load, keep)?;
        let program = quantizer.program(soc)?;

        for (value, _) in program.graph().live() {
            let Some(encoding) = program.encoding(value) else {
                continue;
            };
            for label in program.graph().labels(value) {
                parameters.encodings.insert(label.name.clone(), encoding);
            }
        }
        for (name, result) in layers {
            let weights = program.quantized_weights(result).expect("every layer is quantized");
            parameters.layers.get_mut(&name).expect("it was used").weights = Weights::Quantized(weights.clone());
        }
        Ok(parameters)
    }

    /// The graph in fixed point, with quantized inputs and outputs. The parameters must be calibrated.
    pub fn quantize(self, soc: &'static Soc) -> Result<Program> {
        self.into_quantizer()?.program(soc)
    }

    fn into_quantizer(mut self) -> Result<Quantizer> {
        name_activations(&mut self.ir);
        let mut presets = Vec::new();
        for (value, _) in self.ir.live() {
            let known = self
                .ir
                .labels(value)
                .iter()
                .filter_map(|label| self.parameters.encodings.get(&label.name));
            presets.extend(known.map(|&encoding| (value, encoding)));
        }

        let mut settings = QuantizeSettings::default();
        settings.precision = Some(Precision::W8A16);
        settings.rounding = Rounding::Gptq;
        settings.quantized_io = true;
        let setup = QuantizeSetup::for_graph(settings, self.roles);
        let optimized = Optimized::as_written(self.ir, setup.pass_options(PassOptions::default()));
        let mut quantizer = Quantizer::new(optimized, &setup)?;
        for (value, encoding) in presets {
            quantizer.preset_encoding(value, encoding);
        }
        for (placeholder, contents) in self.placeholders {
            quantizer.preset_constant(placeholder, contents);
        }
        for (name, result) in self.float_layers {
            if let Weights::Float { bits, .. } = self.parameters.layers[&name].weights {
                quantizer.set_weight_bits(result, bits);
            }
        }
        Ok(quantizer)
    }
}

/// Numbers the computed tensors of each block. Which reshapes and slices a graph has depends on its shape, so they do
/// not count.
fn name_activations(g: &mut Graph) {
    let mut counts = HashMap::<String, usize>::new();
    for (value, _) in g.live() {
        if g.op(value)
            .is_none_or(|op| op.only_moves_data() || matches!(op, Op::FakeQuant(_)))
        {
            continue;
        }
        let block = g.origin(value).name.clone();
        let count = counts.entry(block.clone()).or_default();
        *count += 1;
        g.label(value, &format!("{block}.{count}"));
    }
}
