//! Applies the entries of an encodings file to the model's tensors, as they are defined.

use std::collections::{BTreeSet, HashMap};

use hexlift_diag::Result;
use hexlift_ir::{
    Graph, Value,
    encodings::{ChannelAxes, EncodingRecord, NamedEncodings},
};
use hexlift_onnx::proto;

#[derive(Default)]
pub(super) struct ImportedEncodings<'a> {
    file: Option<&'a NamedEncodings>,
    entries: HashMap<&'a str, &'a EncodingRecord>,
    unmatched: BTreeSet<&'a str>,
    /// The node that reads each tensor as its second input.
    layers: HashMap<&'a str, &'a proto::Node>,
    /// The Identity or Transpose that reads a tensor. Exporters that fold no constants leave those before a layer.
    moves: HashMap<&'a str, &'a proto::Node>,
}

impl<'a> ImportedEncodings<'a> {
    pub fn new(encodings: &'a NamedEncodings, graph: &'a proto::Graph) -> Self {
        let named = || {
            encodings
                .entries
                .iter()
                .map(|entry| (entry.name.as_str(), &entry.encoding))
        };
        let mut imported = Self {
            file: Some(encodings),
            entries: named()
                .filter_map(|(name, record)| Some((name, record.as_ref()?)))
                .collect(),
            unmatched: named().map(|(name, _)| name).collect(),
            layers: HashMap::new(),
            moves: HashMap::new(),
        };
        if !encodings.entries.is_empty() {
            imported.match_names(graph);
        }
        imported
    }

    fn match_names(&mut self, graph: &'a proto::Graph) {
        let defined = graph
            .inputs
            .iter()
            .map(|input| &input.name)
            .chain(graph.initializers.iter().map(|weight| &weight.name));
        for name in defined.chain(graph.nodes.iter().flat_map(|node| &node.outputs)) {
            self.unmatched.remove(name.as_str());
        }
        self.layers.extend(
            graph
                .nodes
                .iter()
                .filter_map(|node| Some((node.inputs.get(1)?.as_str(), node))),
        );
        let moves = graph
            .nodes
            .iter()
            .filter(|node| ["Identity", "Transpose"].contains(&&*node.op_type));
        self.moves
            .extend(moves.filter_map(|node| Some((node.inputs.first()?.as_str(), node))));
        let attributes = graph.nodes.iter().flat_map(|node| &node.attributes);
        for subgraph in attributes.filter_map(|attribute| attribute.graph.as_deref()) {
            self.match_names(subgraph);
        }
    }

    pub fn unmatched(&self) -> Vec<&'a str> {
        self.unmatched.iter().copied().collect()
    }

    /// The value that the name stands for once it is encoded.
    pub fn apply(&mut self, g: &mut Graph, name: &'a str, value: Value) -> Result<Value> {
        let Some((record, file)) = self.entries.get(name).zip(self.file) else {
            return Ok(value);
        };
        if !g.dtype(value).is_float() {
            self.unmatched.insert(name);
            return Ok(value);
        }
        file.apply(g, name, record, value, self.layer_axes(name, g.rank(value)))
    }

    /// The axes of the output and the input channels, if this is a layer's weights.
    fn layer_axes(&self, name: &str, rank: usize) -> Option<ChannelAxes> {
        if rank != 2 || self.layers.contains_key(name) {
            return self.direct_axes(name, rank);
        }
        let mover = self.moves.get(name)?;
        let axes = self.direct_axes(mover.outputs.first()?, rank)?;
        let swaps = mover.op_type == "Transpose" && mover.attributes.iter().all(|attribute| attribute.ints != [0, 1]);
        Some(if swaps {
            ChannelAxes {
                outputs: axes.inputs,
                inputs: axes.outputs,
            }
        } else {
            axes
        })
    }

    /// The same axes, if a layer reads the tensor itself.
    fn direct_axes(&self, name: &str, rank: usize) -> Option<ChannelAxes> {
        if rank < 2 {
            return None;
        }
        let node = self.layers.get(name)?;
        let transposes =
            |attribute: &proto::Attribute| attribute.name == "transB" && attribute.int.is_some_and(|flag| flag != 0);
        match node.op_type.as_str() {
            "Conv" => Some(ChannelAxes { outputs: 0, inputs: 1 }),
            "Gemm" if node.attributes.iter().any(transposes) => Some(ChannelAxes { outputs: 0, inputs: 1 }),
            "ConvTranspose" => Some(ChannelAxes { outputs: 1, inputs: 0 }),
            "Gemm" | "MatMul" => Some(ChannelAxes {
                outputs: rank - 1,
                inputs: rank - 2,
            }),
            _ => None,
        }
    }
}
