//! What a graph says of each output: its last layer, its padding, and the kind of result that it plainly is.

use hexlift_ir::{
    Graph, Imported, Port, Value,
    ops::{Binary, Op, Unary},
};
use hexlift_tensor::{DType, Encoding, Tensor};

use super::MetricKind;
use crate::accuracy::{Padding, axes::Axis};

/// In a model of images, a last layer with fewer results than this may as well be a regression.
const FEWEST_PLAIN_CLASSES: usize = 10;
/// A side of an image has at least this many pixels.
const SMALLEST_SIDE: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct Output {
    pub name: String,
    /// If its size depends on the data, the shape that it had on one sample.
    pub shape: Vec<usize>,
    pub is_float: bool,
    pub padding: Padding,
    pub ending: Ending,
    /// What its integers stand for, if the model itself quantizes it.
    encoding: Option<Encoding>,
}

/// The last operator that does more than move the data.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Ending {
    /// It is along this axis of the output.
    Softmax(Option<usize>),
    Sigmoid,
    ArgMax,
    Normalization,
    Layer,
    /// Coordinates and then scores are joined along this axis, as a detector's head does it.
    Detections {
        axis: usize,
        has_objectness: bool,
    },
    #[default]
    Other,
}

impl Output {
    /// One for each output of the graph.
    pub fn all_of(model: &Imported) -> Vec<Self> {
        let g = &model.graph;
        let paddings = Padding::of_outputs(model);
        let encodings = model.output_encodings();
        let mut outputs = Vec::new();
        for (index, port) in model.outputs().into_iter().enumerate() {
            let (_, value) = g.outputs()[index];
            outputs.push(Self {
                is_float: port.ty.dtype.is_float() || encodings[index].is_some(),
                padding: paddings[index].clone(),
                ending: ending(g, value),
                encoding: encodings[index],
                ..Self::unknown(port)
            });
        }
        outputs
    }

    /// An output of which only the type is known.
    pub fn unknown(port: Port) -> Self {
        Self {
            name: port.name,
            is_float: port.ty.dtype.is_float(),
            shape: port.ty.shape,
            padding: Padding::default(),
            ending: Ending::Other,
            encoding: None,
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_named(&self, words: &[&str]) -> bool {
        let name = self.name.to_lowercase();
        words.iter().any(|word| name.contains(word))
    }

    /// A result of this output as the numbers that it stands for.
    pub fn dequantized(&self, result: &Tensor) -> Tensor {
        match self.encoding {
            Some(encoding) if result.dtype().is_integer() => encoding.dequantize(result),
            _ if result.dtype() == DType::Float16 => result.cast(DType::Float32),
            _ => result.clone(),
        }
    }

    /// The number of axes, without those at the end that a global pooling left.
    pub fn rank(&self) -> usize {
        match self.shape[..] {
            [_, _, 1, 1] => 2,
            _ => self.shape.len(),
        }
    }

    /// The axis of an image's channels: the second, unless the last is the smallest.
    pub fn channel_axis(&self) -> Option<usize> {
        match (&self.ending, &self.shape[..]) {
            (Ending::Softmax(Some(axis)), [_, _, _, _]) => Some(*axis),
            (_, &[_, first, second, last]) if last < first.min(second) && (first == second || last <= 4) => Some(3),
            (_, [_, _, _, _]) => Some(1),
            _ => None,
        }
    }

    /// The kind of result that the output plainly is by itself. `takes_image` is whether the model does.
    pub fn plain_kind(&self, takes_image: bool) -> Option<MetricKind> {
        let sides = self.shape.iter().skip(1).filter(|&&size| size >= SMALLEST_SIDE);
        let is_map = takes_image && sides.count() >= 2;
        let is_named_mask = self.is_named(&["mask", "seg"]);
        if !self.is_float {
            return match self.ending {
                Ending::ArgMax if is_map => Some(MetricKind::Masks),
                Ending::ArgMax => Some(MetricKind::Top1),
                _ => None,
            };
        }
        if self.rank() == 4 {
            let is_softmax = matches!(self.ending, Ending::Softmax(Some(1 | 3)));
            let channels = self.shape[self.channel_axis()?];
            if is_map && (is_named_mask || is_softmax || self.is_named(&["logit"])) {
                return Some(MetricKind::Masks);
            }
            return (is_map && channels == 3).then_some(MetricKind::Psnr);
        }
        if self.is_named(&["embed", "hidden", "feature", "pooler"]) || self.ending == Ending::Normalization {
            return Some(MetricKind::Cosine);
        }
        if self.is_named(&["waveform", "audio"]) {
            return Some(MetricKind::Psnr);
        }
        let is_classifier =
            takes_image && self.ending == Ending::Layer && self.rank() == 2 && self.shape[1] >= FEWEST_PLAIN_CLASSES;
        let has_classes = matches!(self.ending, Ending::Softmax(_)) || self.is_named(&["logit", "prob"]);
        (is_classifier || has_classes).then_some(MetricKind::Top1)
    }
}

fn ending(g: &Graph, output: Value) -> Ending {
    let mut moves = Vec::new();
    let mut last = output;
    while let Some(op) = g.op(last) {
        // A detector joins the heads of its scales along the anchors, after it has joined what each anchor has.
        let joins_heads = matches!(op, Op::Concat(_)) && joined_detections(g, last).is_none();
        let moves_data = matches!(
            op,
            Op::Reshape(_) | Op::Transpose(_) | Op::Cast(_) | Op::FakeQuant(_) | Op::Quantize(_)
        );
        if !moves_data && !joins_heads {
            break;
        }
        moves.push(last);
        last = g.operands(last)[0];
    }
    let in_output = |index: usize| {
        let start = Axis::of(&g.shape(last), index);
        let axis = moves
            .iter()
            .rev()
            .try_fold(start, |axis, &next| axis.through(g, next, 0))?;
        axis.index_in(&g.shape(output))
    };
    match g.op(last) {
        Some(Op::Softmax(softmax)) => Ending::Softmax(in_output(softmax.axis)),
        Some(Op::Unary(Unary::Sigmoid)) => Ending::Sigmoid,
        Some(Op::ArgMinMax(_)) => Ending::ArgMax,
        Some(Op::Normalize(_)) => Ending::Normalization,
        Some(Op::Binary(Binary::Div)) if is_norm(g, g.operands(last)[1]) => Ending::Normalization,
        Some(Op::Linear(_) | Op::MatMul(_) | Op::Conv(_)) => Ending::Layer,
        Some(Op::Binary(Binary::Add)) if adds_bias(g, last) => Ending::Layer,
        Some(Op::Concat(concat)) => match (joined_detections(g, last), in_output(concat.axis)) {
            (Some(has_objectness), Some(axis)) => Ending::Detections { axis, has_objectness },
            _ => Ending::Other,
        },
        _ => Ending::Other,
    }
}

fn adds_bias(g: &Graph, sum: Value) -> bool {
    let is_product = |operand: &Value| {
        let op = g.op(g.selected_from(*operand));
        matches!(op, Some(Op::Linear(_) | Op::MatMul(_) | Op::Conv(_)))
    };
    let operands = g.operands(sum);
    operands.iter().any(is_product) && operands.iter().any(|operand| g.tensor(*operand).is_some())
}

/// Whether a value is a square root, perhaps with a floor.
fn is_norm(g: &Graph, value: Value) -> bool {
    let value = g.selected_from(value);
    match g.op(value) {
        Some(Op::Unary(Unary::Sqrt)) => true,
        Some(Op::Unary(Unary::Clip(..)) | Op::Binary(Binary::Max)) => {
            matches!(
                g.op(g.selected_from(g.operands(value)[0])),
                Some(Op::Unary(Unary::Sqrt))
            )
        }
        _ => false,
    }
}

/// If a Concat puts four coordinates before probabilities, whether the first of those is that of any object at all.
fn joined_detections(g: &Graph, value: Value) -> Option<bool> {
    let Some(Op::Concat(concat)) = g.op(value) else {
        return None;
    };
    let operands = g.operands(value);
    let sizes: Vec<usize> = operands.iter().map(|&operand| g.shape(operand)[concat.axis]).collect();
    let mut scores = g.selected_from(*operands.last()?);
    if matches!(g.op(scores), Some(Op::FakeQuant(_))) {
        scores = g.operands(scores)[0];
    }
    if !matches!(g.op(scores), Some(Op::Unary(Unary::Sigmoid) | Op::Softmax(_))) {
        return None;
    }
    let is_last_axis = concat.axis + 1 == g.rank(value);
    match sizes[..] {
        [4, _] => Some(false),
        [4, 1, _] | [2, 2, 1, _] => Some(true),
        // YOLOv5 joins its rows in this way.
        [2, 2, scores] => Some(is_last_axis && scores > 1),
        _ => None,
    }
}
