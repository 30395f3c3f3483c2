//! Applies the entries of an encodings file to the model's tensors, as they are defined.

use std::collections::{BTreeSet, HashMap};

use hexlift_diag::Result;
use hexlift_ir::{
    Graph, Value,
    encodings::{ChannelAxes, EncodingRecord, NamedEncodings},
};
use hexlift_onnx::proto;

#[derive(Default)]
pub(super) struct Given<'a> {
    file: Option<&'a NamedEncodings>,
    entries: HashMap<&'a str, &'a EncodingRecord>,
    unmatched: BTreeSet<&'a str>,
    /// The node that reads each tensor as its second input.
    layers: HashMap<&'a str, &'a proto::Node>,
    /// The Identity or Transpose that reads a tensor. Exporters that fold no constants leave those before a layer.
    moves: HashMap<&'a str, &'a proto::Node>,
}

impl<'a> Given<'a> {
    pub fn new(encodings: &'a NamedEncodings, graph: &'a proto::Graph) -> Self {
        let named = || encodings.entries.iter().map(|entry| (entry.name.as_str(), &entry.encoding));
        let mut given = Self {
            file: Some(encodings),
            entries: named().filter_map(|(name, numbers)| Some((name, numbers.as_ref()?))).collect(),
            unmatched: named().map(|(name, _)| name).collect(),
            layers: HashMap::new(),
            moves: HashMap::new(),
        };
        if !encodings.entries.is_empty() {
            given.match_names(graph);
        }
        given
    }

    fn match_names(&mut self, graph: &'a proto::Graph) {
        let defined = graph.inputs.iter().map(|it| &it.name).chain(graph.initializers.iter().map(|it| &it.name));
        for name in defined.chain(graph.nodes.iter().flat_map(|node| &node.outputs)) {
            self.unmatched.remove(name.as_str());
        }
        self.layers.extend(graph.nodes.iter().filter_map(|node| Some((node.inputs.get(1)?.as_str(), node))));
        let moves = graph.nodes.iter().filter(|node| ["Identity", "Transpose"].contains(&&*node.op_type));
        self.moves.extend(moves.filter_map(|node| Some((node.inputs.first()?.as_str(), node))));
        let attributes = graph.nodes.iter().flat_map(|node| &node.attributes);
        attributes.filter_map(|it| it.graph.as_deref()).for_each(|branch| self.match_names(branch));
    }

    pub fn unmatched(&self) -> Vec<&'a str> {
        self.unmatched.iter().copied().collect()
    }

    /// The value that the name stands for once it is encoded.
    pub fn apply(&mut self, g: &mut Graph, name: &'a str, value: Value) -> Result<Value> {
        let Some((numbers, file)) = self.entries.get(name).zip(self.file) else { return Ok(value) };
        let misfit = |why: String| file.misfit(name, &why);
        if !g.dtype(value).is_float() {
            self.unmatched.insert(name);
            return Ok(value);
        }
        let Some(tensor) = g.tensor(value).cloned() else {
            let fixed = numbers.encoding().map_err(misfit)?;
            return g.fake_quant(value, fixed).map_err(|refusal| super::fatal(refusal, &g.current_origin));
        };
        let grid = numbers.quant_params(tensor.shape(), self.layer_axes(name, g.rank(value)).map(|[outputs, inputs]| ChannelAxes { outputs, inputs })).ok_or_else(|| {
            let (count, shape) = (numbers.scales.len(), tensor.shape());
            misfit(match numbers.block_size {
                None if shape.iter().filter(|&&size| size == count).count() > 1 => {
                    format!(
                        "has {count} scales, which fit several axes of its shape {shape:?}; version 2.0.0 says which"
                    )
                }
                None => format!(
                    "has {count} scales, which do not fit its shape {shape:?} (version 0.6.1 cannot describe blocks)"
                ),
                Some(_) => format!("has {count} scales, which do not fit its shape {shape:?}"),
            })
        })?;
        Ok(g.constant_with_params(tensor, Some(grid).filter(|grid| grid.bits <= EncodingRecord::MOST_BITS)))
    }

    /// The axes of the output and the input channels, if this is a layer's weights.
    fn layer_axes(&self, name: &str, rank: usize) -> Option<[usize; 2]> {
        let mover = self.moves.get(name).filter(|_| rank == 2 && !self.layers.contains_key(name));
        let swaps =
            |node: &&proto::Node| node.op_type == "Transpose" && node.attributes.iter().all(|it| it.ints != [0, 1]);
        let [outputs, inputs] =
            self.direct_axes(mover.map_or(Some(name), |it| it.outputs.first().map(String::as_str))?, rank)?;
        Some(if mover.is_some_and(swaps) { [inputs, outputs] } else { [outputs, inputs] })
    }

    fn direct_axes(&self, name: &str, rank: usize) -> Option<[usize; 2]> {
        let node = self.layers.get(name).filter(|_| rank >= 2)?;
        let is_transposed =
            node.attributes.iter().any(|it| it.name == "transB" && it.int.is_some_and(|flag| flag != 0));
        match node.op_type.as_str() {
            "Conv" => Some([0, 1]),
            "Gemm" if is_transposed => Some([0, 1]),
            "ConvTranspose" => Some([1, 0]),
            "Gemm" | "MatMul" => Some([rank - 1, rank - 2]),
            _ => None,
        }
    }
}
