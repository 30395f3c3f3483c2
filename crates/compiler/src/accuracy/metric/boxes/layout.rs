//! Finds the outputs that hold a detector's results.

use crate::accuracy::metric::outputs::{Ending, Output};

/// The width of YOLOv5's rows for COCO: a box, the probability of any object, and 80 classes.
const YOLOV5_WIDTH: usize = 85;

/// Each number is the position of an output.
#[derive(Clone, Debug)]
pub(in crate::accuracy::metric) enum Layout {
    /// One tensor has a row for each box, with its coordinates and then its scores, or its score and its class.
    Joined {
        output: usize,
        /// Whether the rows lie along the last axis, as YOLOv8's do.
        is_transposed: bool,
        has_objectness: bool,
        labels: Option<usize>,
    },
    /// The boxes are one tensor, and their scores another: one for each box, or one for each box and class.
    Apart {
        boxes: usize,
        is_transposed: bool,
        scores: usize,
        labels: Option<usize>,
        /// How many of the rows are valid.
        count: Option<usize>,
        /// The image, class and box of each row that NonMaxSuppression kept.
        selected: Option<usize>,
    },
}

impl Layout {
    /// The layout whose boxes are in the output `only`, or in any.
    pub fn find(outputs: &[Output], only: Option<usize>) -> Option<Self> {
        let mut candidates: Vec<usize> = (0..outputs.len()).collect();
        candidates.retain(|&index| outputs[index].is_float && only.is_none_or(|only| only == index));
        candidates.sort_by_key(|&index| {
            let output = &outputs[index];
            let is_scores = matches!(output.ending, Ending::Softmax(_) | Ending::Sigmoid);
            (
                !output.is_named(&["box", "loc"]),
                is_scores,
                usize::MAX - output.shape.len(),
            )
        });
        let apart = candidates.iter().filter_map(|&boxes| Self::apart(outputs, boxes));
        let joined = candidates.iter().filter_map(|&output| Self::joined(outputs, output));
        apart.chain(joined).min_by_key(|layout| !layout.is_plain(outputs))
    }

    /// Whether the graph or the outputs' names say that these are detections.
    pub fn is_plain(&self, outputs: &[Output]) -> bool {
        match *self {
            Self::Joined { output, .. } => {
                matches!(outputs[output].ending, Ending::Detections { .. }) || outputs[output].is_named(&["box", "det"])
            }
            Self::Apart { boxes, .. } => outputs[boxes].is_named(&["box"]),
        }
    }

    /// Whether it has rows of six numbers that no layer computed as they are, as a detector's list has.
    pub fn is_list(&self, outputs: &[Output]) -> bool {
        let Self::Joined {
            output,
            is_transposed: false,
            ..
        } = *self
        else {
            return false;
        };
        outputs[output].ending == Ending::Other
            && outputs[output].shape.last() == Some(&6)
            && outputs[output].shape != [1, 6]
    }

    /// The outputs that it reads, that of the boxes first.
    pub fn outputs(&self) -> Vec<usize> {
        let all = match *self {
            Self::Joined { output, labels, .. } => vec![Some(output), labels],
            Self::Apart {
                boxes,
                scores,
                labels,
                count,
                selected,
                ..
            } => vec![Some(boxes), Some(scores), labels, count, selected],
        };
        all.into_iter().flatten().collect()
    }

    fn joined(outputs: &[Output], index: usize) -> Option<Self> {
        let output = &outputs[index];
        let (is_transposed, has_objectness) = match (&output.ending, &output.shape[..]) {
            (&Ending::Detections { axis, has_objectness }, shape @ ([_, _] | [_, _, _])) => {
                (axis + 1 < shape.len(), has_objectness)
            }
            (Ending::Softmax(_) | Ending::Normalization, _) => return None,
            (_, [_, 5..=7] | [_, _, 5..=7]) => (false, false),
            (_, &[_, width @ (5..), rows]) if width <= rows => (true, false),
            (_, &[_, _, width @ (5..)]) => (false, width == YOLOV5_WIDTH),
            _ => return None,
        };
        let rows = &output.shape[..output.shape.len() - 1];
        let is_labels = |other: &Output| !other.is_float && other.shape == rows;
        Some(Self::Joined {
            output: index,
            is_transposed,
            has_objectness,
            labels: outputs.iter().position(is_labels),
        })
    }

    fn apart(outputs: &[Output], boxes: usize) -> Option<Self> {
        let (images, rows, is_transposed) = match outputs[boxes].shape[..] {
            [rows, 4] => (1, rows, false),
            [images, rows, 4] | [images, rows, 1, 4] => (images, rows, false),
            [images, 4, rows] => (images, rows, true),
            _ => return None,
        };
        let find = |fits: &dyn Fn(&Output) -> bool, taken: &[Option<usize>]| {
            (0..outputs.len()).find(|&index| index != boxes && !taken.contains(&Some(index)) && fits(&outputs[index]))
        };
        let is_named_labels = |output: &Output| output.is_named(&["label", "class"]) && !output.is_named(&["score"]);
        let has_one_each = |output: &Output| output.elements() == images * rows;
        let has_rows = |output: &Output| match output.shape[..] {
            [first, _] if images == 1 && first == rows => true,
            [first, second, third] => first == images && (second == rows || third == rows),
            _ => has_one_each(output),
        };

        let count = find(
            &|output| output.elements() == images && output.is_named(&["num", "count", "valid"]),
            &[],
        );
        let may_be_scores = |output: &Output| output.is_float && has_rows(output);
        let scores = find(
            &|output| may_be_scores(output) && output.is_named(&["score", "conf"]),
            &[count],
        )
        .or_else(|| find(&|output| may_be_scores(output) && !is_named_labels(output), &[count]))
        .or_else(|| find(&may_be_scores, &[count]))?;
        let labels = find(
            &|output| has_one_each(output) && has_one_each(&outputs[scores]),
            &[count, Some(scores)],
        );
        let taken = [count, Some(scores), labels];
        Some(Self::Apart {
            boxes,
            is_transposed,
            scores,
            labels,
            count: count.or_else(|| find(&|output| !output.is_float && output.shape == [images], &taken)),
            selected: find(&|output| !output.is_float && matches!(output.shape[..], [_, 3]), &taken),
        })
    }
}
