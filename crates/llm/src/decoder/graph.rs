//! The graph of some blocks for one shape, and its way through the quantizer.
//!
//! The blocks write it in the form that the NPU is to run, so no pass changes it. Its activations are named after their
//! blocks, which lets one calibration serve the graphs of every shape.

use std::{collections::HashMap, sync::Arc};

use hexlift_compiler::{
    BlockSize, Optimized, PassOptions, Precision, Program, QuantizeSettings, QuantizeSetup, Quantizer, Rounding, Sample,
};
use hexlift_diag::Result;
use hexlift_ir::{
    Graph, InputRole, Origin, Value,
    ops::{Conv, Op},
};
use hexlift_target::Soc;
use hexlift_tensor::{Encoding, QuantizedTensor, Tensor, TensorType};

use super::{
    parameters::{Layer, Parameters, Weights},
    stream::encoding_for_massive_tokens,
};
use crate::{LOGITS, PartOptions, Tensors, is_cache};

/// A few thousand tokens say little about other text, so GPTQ trusts them far less than it does images.
const GPTQ_DAMPING: f32 = 1.2;

/// What calibration makes of a graph.
pub(super) struct Calibration {
    /// They have an encoding for every activation, and quantized weights.
    pub parameters: Parameters,
    /// The hidden state after each sample, in floats. The logits are large, and are not kept.
    pub states: Vec<Tensor>,
    /// The sum of the updates after each, if the graph gives that.
    pub updates: Vec<Tensor>,
}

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

    /// Runs `count` samples in floats, and rounds the weights.
    pub fn calibrate(
        self,
        options: &PartOptions,
        count: usize,
        load: &(dyn Fn(usize) -> Result<Sample> + Sync),
    ) -> Result<Calibration> {
        let mut parameters = self.parameters.clone();
        let layers = self.float_layers.clone();
        let graph = self.ir.clone();
        let (result_name, result) = graph.outputs().last().expect("the hidden state comes last");
        let (mut states, mut updates) = (Vec::new(), Vec::new());
        let mut quantizer = self.into_quantizer(options.block_size)?;
        quantizer.calibrate_with_outputs(count, load, &mut |outputs| {
            if result_name != LOGITS {
                let outputs = BlockOutputs::of(&graph, outputs);
                states.push(outputs.hidden);
                updates.extend(outputs.updates);
            }
        })?;
        if let Some(encoding) = encoding_for_massive_tokens(&states) {
            quantizer.preset_encoding(graph.selected_from(*result), encoding);
        }
        let program = quantizer.program(options.soc)?;

        for (value, _) in program.graph().live() {
            let Some(encoding) = program.encoding(value) else {
                continue;
            };
            for label in program.graph().labels(value) {
                parameters.encodings.insert(label.name.clone(), encoding);
            }
        }
        for (name, result) in layers {
            let rounded = program.quantized_weights(result).zip(program.quantized_bias(result));
            let (weights, bias) = rounded.expect("every layer is quantized");
            let layer = Layer {
                weights: Weights::Quantized(weights.clone()),
                bias: bias.clone(),
            };
            parameters.layers.insert(name, layer);
        }
        Ok(Calibration {
            parameters,
            states,
            updates,
        })
    }

    /// The graph in fixed point, with quantized inputs and outputs. The parameters must be calibrated.
    pub fn quantize(self, soc: &'static Soc) -> Result<Program> {
        self.into_quantizer(None)?.program(soc)
    }

    fn into_quantizer(mut self, block_size: Option<BlockSize>) -> Result<Quantizer> {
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

        let mut widths = Vec::new();
        for (name, result) in &self.float_layers {
            if let Weights::Float { bits, .. } = self.parameters.layers[name].weights {
                widths.push((*result, bits));
            }
        }

        let mut settings = QuantizeSettings::default();
        settings.precision = Some(Precision::W8A16);
        // At 8 bits, bias correction does nearly as well as GPTQ, which would take a third of the build.
        if widths.iter().any(|&(_, bits)| bits < 8) {
            settings.rounding = Rounding::Gptq;
        }
        settings.block_size = block_size;
        settings.quantized_io = true;
        let setup = QuantizeSetup::for_graph(settings, self.roles).with_damping(GPTQ_DAMPING);
        let optimized = Optimized::as_written(self.ir, setup.pass_options(PassOptions::default()));
        let mut quantizer = Quantizer::new(optimized, &setup)?;
        for (value, encoding) in presets {
            quantizer.preset_encoding(value, encoding);
        }
        for (placeholder, contents) in self.placeholders {
            quantizer.preset_constant(placeholder, contents);
        }
        for (layer, bits) in widths {
            quantizer.set_weight_bits(layer, bits);
        }
        Ok(quantizer)
    }
}

/// A block's outputs by their kind.
pub(super) struct BlockOutputs {
    pub hidden: Tensor,
    pub updates: Option<Tensor>,
    pub cache: Tensors,
}

impl BlockOutputs {
    /// The hidden state comes last, and any updates just before it.
    pub fn of(graph: &Graph, outputs: Vec<Tensor>) -> Self {
        let named = graph.output_ports().into_iter().map(|port| port.name).zip(outputs);
        let (cache, mut states): (Vec<_>, Vec<_>) = named.partition(|(name, _)| is_cache(name));
        Self {
            hidden: states.pop().expect("every block has one").1,
            updates: states.pop().map(|(_, updates)| updates),
            cache: cache.into_iter().collect(),
        }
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
