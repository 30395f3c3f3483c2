//! The state of one quantization.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use hexlift_diag::{Finding, Result};
use hexlift_ir::{Graph, Value, ops::Op};
use hexlift_target::Soc;
use hexlift_tensor::{Encoding, QuantizedTensor, Tensor};

use super::{
    equalize::equalize, groups::Groups, hessians::Hessians, observe::Observations, setup::QuantizeSetup, smooth,
};
use crate::{
    encodings::{Saved, Smoothing},
    htp::errata::encodings as errata,
    program::Optimized,
    rewrite::{PassOptions, Target},
};

/// Holds an optimized graph and what is known of its tensors, and quantizes it for any chip.
pub struct Quantizer {
    pub(super) optimized: Optimized,
    pub(super) setup: QuantizeSetup,
    pub(super) groups: Groups,
    pub(super) joins: Joins,
    pub(super) presets: Presets,
    pub(super) overrides: Overrides,
    pub(super) observations: Observations,
    pub(super) hessians: Hessians,
    pub(super) smoothings: Vec<Smoothing>,
    pub(super) warnings: Vec<Finding>,
}

/// What a file or the graph's author has decided, which calibration leaves alone.
#[derive(Default)]
pub(super) struct Presets {
    /// By representative. `None` is fp16.
    pub activations: HashMap<Value, Option<Encoding>>,
    /// By layer.
    pub weights: HashMap<Value, Saved>,
    /// The contents of placeholders.
    pub constants: HashMap<Value, Arc<QuantizedTensor>>,
}

/// The widths that differ from the default.
#[derive(Clone, Default)]
pub(super) struct Overrides {
    /// By representative. `None` is fp16.
    pub activations: HashMap<Value, Option<u8>>,
    /// By layer.
    pub weights: HashMap<Value, u8>,
}

/// The tensors before an output that join parts of very different sizes, and so need more than the usual bits.
#[derive(Default)]
pub(super) struct Joins {
    /// The joins that get 16 bits.
    pub widened: HashSet<Value>,
    /// The joins that are fp16 on a chip that has it. What they join keeps its own encodings.
    pub in_fp16: HashSet<Value>,
}

/// What matters of a chip to quantization, with the errata that are to be avoided on it.
#[derive(Clone, Copy)]
pub(super) struct Chip {
    pub has_fp16: bool,
    /// The widest weights. This also limits the second factor of a matrix product.
    pub most_weight_bits: u8,
    pub has_narrow_running_sum: bool,
    pub has_log_range: bool,
    pub has_fill_as_padding: bool,
    pub has_dead_channel: bool,
    pub has_coarse_requantization: bool,
}

impl Quantizer {
    /// `optimized` was made with the setup's [options](QuantizeSetup::pass_options).
    pub fn new(mut optimized: Optimized, setup: &QuantizeSetup) -> Result<Self> {
        // A graph with holes cannot be calibrated.
        optimized.check_whole()?;
        if setup.settings.equalize
            && let Some(equalized) = equalize(optimized.graph())
        {
            optimized.set_graph(equalized);
        }
        let file = &setup.file;
        if !file.smoothed.is_empty() {
            optimized.set_graph(smooth::apply(optimized.graph(), &file.smoothed, &file.file)?);
        }
        let mut quantizer = Self {
            groups: Groups::of(optimized.graph(), &HashSet::new(), &setup.settings.state),
            optimized,
            setup: setup.clone(),
            joins: Joins::default(),
            presets: Presets::default(),
            overrides: Overrides::default(),
            observations: Observations::default(),
            hessians: Hessians::default(),
            smoothings: file.smoothed.clone(),
            warnings: setup.warnings.clone(),
        };
        quantizer.restore()?;
        quantizer.overrides = quantizer.overrides_by_name()?;
        Ok(quantizer)
    }

    /// Equalizes the layers, before calibration. Returns whether that changed any.
    pub fn equalize(&mut self) -> Result<bool> {
        if self.setup.settings.equalize {
            return Ok(false);
        }
        let Some(equalized) = equalize(self.graph()) else {
            return Ok(false);
        };
        self.setup.settings.equalize = true;
        self.replace_graph(equalized)?;
        Ok(true)
    }

    /// Smooths the norms that have outliers on these samples, once, after any equalization and before calibration.
    /// Returns whether there are any.
    pub fn smooth(&mut self, samples: &[Vec<Tensor>]) -> Result<bool> {
        self.smoothings = smooth::measure(self.graph(), samples)?;
        if self.smoothings.is_empty() {
            return Ok(false);
        }
        self.replace_graph(smooth::apply(self.graph(), &self.smoothings, "the calibration")?)?;
        Ok(true)
    }

    fn replace_graph(&mut self, graph: Graph) -> Result<()> {
        self.groups = Groups::of(&graph, &HashSet::new(), &self.setup.settings.state);
        self.optimized.set_graph(graph);
        self.overrides = self.overrides_by_name()?;
        Ok(())
    }

    /// The graph that is being quantized, in floats.
    pub fn optimized(&self) -> &Optimized {
        &self.optimized
    }

    /// Fixes the encoding of an activation that represents its group. Any other follows its representative.
    pub fn preset_encoding(&mut self, value: Value, encoding: Encoding) {
        if self.groups.representative(value) == Some(value) {
            self.presets.activations.insert(value, Some(encoding));
        }
    }

    /// Gives the contents of a [placeholder](Graph::placeholder) for a layer's weights or for a table.
    pub fn preset_constant(&mut self, placeholder: Value, contents: Arc<QuantizedTensor>) {
        self.presets.constants.insert(placeholder, contents);
    }

    /// Gives one layer's weights another width than the default.
    pub fn set_weight_bits(&mut self, layer: Value, bits: u8) {
        self.overrides.weights.insert(layer, bits);
    }

    pub(super) fn target(&self, soc: &'static Soc) -> Target {
        Target {
            soc: Some(soc),
            ..self.optimized.options().target
        }
    }

    pub(super) fn chip(&self, soc: &'static Soc) -> Chip {
        let options = PassOptions {
            target: self.target(soc),
            ..self.optimized.options().clone()
        };
        Chip {
            has_fp16: soc.fp16,
            most_weight_bits: if soc.has_16_bit_weights() { 16 } else { 8 },
            has_narrow_running_sum: errata::NARROW_RUNNING_SUM.applies(&options),
            has_log_range: errata::LOG_RANGE.applies(&options),
            has_fill_as_padding: errata::FILL_AS_PADDING.applies(&options),
            has_dead_channel: errata::DEAD_CHANNEL.applies(&options),
            has_coarse_requantization: errata::COARSE_REQUANTIZATION.applies(&options),
        }
    }

    pub(super) fn graph(&self) -> &Graph {
        self.optimized.graph()
    }

    /// Whether a group's encoding came with the model.
    pub(super) fn is_imported(&self, representative: Value) -> bool {
        matches!(self.graph().op(representative), Some(Op::FakeQuant(_)))
    }

    /// The width of a group that nothing overrides. `None` is fp16.
    pub(super) fn activation_bits(&self, representative: Value) -> Option<u8> {
        match self.presets.activations.get(&representative) {
            Some(preset) => preset.map(|encoding| encoding.bits),
            None => self.setup.default_bits.map(|bits| bits.activations),
        }
    }
}
