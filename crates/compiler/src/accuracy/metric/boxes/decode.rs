//! Reads detections from a model's outputs. The float model's values tell what the numbers mean, on both sides.

use std::collections::HashSet;

use hexlift_tensor::Tensor;

use super::{CONFIDENCE, Candidates, Detection, Layout, Matches, matched};

/// SSD's usual factors for the offsets of a box's centre and of the logarithm of its size.
const OFFSET_SCALES: [f32; 2] = [0.1, 0.2];
const LARGEST_BATCH: f32 = 64.0;

/// A matrix for one image.
#[derive(Clone, Default)]
struct Rows {
    values: Vec<f32>,
    width: usize,
}

impl Rows {
    fn new(tensor: &Tensor, images: usize, image: usize, width: usize) -> Self {
        let values = tensor.floats();
        let size = values.len() / images;
        Self {
            values: values[image * size..][..size].to_vec(),
            width: width.max(1),
        }
    }

    fn iter(&self) -> impl Iterator<Item = &[f32]> + Clone {
        self.values.chunks_exact(self.width.max(1))
    }

    fn count(&self) -> usize {
        self.values.len() / self.width.max(1)
    }

    fn columns(&self, range: std::ops::Range<usize>) -> Self {
        Self {
            values: self.iter().flat_map(|row| &row[range.clone()]).copied().collect(),
            width: range.len(),
        }
    }

    fn is_whole_numbers(&self) -> bool {
        self.values.iter().all(|value| value.fract() == 0.0)
    }

    /// A list that is not full may be padded with -1.
    fn is_probabilities(&self) -> bool {
        self.values
            .iter()
            .all(|&value| (-0.001..=1.001).contains(&value) || value == -1.0)
    }

    fn share_of(&self, holds: impl Fn(&[f32]) -> bool) -> f32 {
        self.iter().filter(|row| holds(row)).count() as f32 / self.count().max(1) as f32
    }
}

/// One image's results, whatever outputs they came in.
#[derive(Default)]
struct Table {
    boxes: Rows,
    scores: Rows,
    labels: Option<Rows>,
    valid_rows: Option<usize>,
    /// The class and the row of those that NonMaxSuppression kept.
    selected: Option<HashSet<[usize; 2]>>,
}

fn with_rows_first(tensor: &Tensor, is_transposed: bool) -> Tensor {
    match tensor.shape().len() {
        2 if is_transposed => tensor.permute(&[1, 0]),
        3 if is_transposed => tensor.permute(&[0, 2, 1]),
        _ => tensor.clone(),
    }
}

impl Layout {
    /// The detections of one sample that match. The error says why the float model's outputs are no detections.
    pub fn score(&self, actual: &[Tensor], expected: &[Tensor]) -> Result<Matches, &'static str> {
        let images = match expected[self.outputs()[0]].shape() {
            [images, _, _, ..] => *images,
            _ => 1,
        };
        let mut matches = Matches::default();
        for image in 0..images {
            let [actual, float] = [actual, expected].map(|own| self.table(own, expected, images, image));
            if !float.scores.is_probabilities() && matches!(self, Self::Joined { .. }) && float.labels.is_none() {
                return Err("its scores are not from 0 to 1");
            }
            let meaning = Meaning::of(&float);
            if meaning.coordinates == Coordinates::Offsets && matches!(self, Self::Joined { .. }) {
                return Err("its first four numbers are no box");
            }
            let with_gain = |gain: f32| [&actual, &float].map(|table| meaning.read(table, gain));
            let [found, wanted] = with_gain(1.0);
            matches.confident += matched(&found, &wanted);
            if float.labels.is_some() && wanted.highest_score > 0.0 && wanted.highest_score < CONFIDENCE {
                let [found, wanted] = with_gain(2.0 * CONFIDENCE / wanted.highest_score);
                matches.faint += matched(&found, &wanted);
            }
        }
        Ok(matches)
    }

    fn table(&self, outputs: &[Tensor], float: &[Tensor], images: usize, image: usize) -> Table {
        let column = |index: usize| Rows::new(&outputs[index], images, image, 1);
        match *self {
            Self::Joined {
                output,
                is_transposed,
                has_objectness,
                labels,
            } => {
                let [own, float] = [outputs, float].map(|outputs| {
                    let tensor = with_rows_first(&outputs[output], is_transposed);
                    Rows::new(&tensor, images, image, tensor.shape().last().copied().unwrap_or(0))
                });
                if own.width != float.width || own.width < 5 {
                    return Table::default();
                }
                let list = if is_transposed {
                    None
                } else {
                    list_with_classes(&own, &float)
                };
                let table = list.unwrap_or_else(|| with_class_scores(&own, has_objectness));
                Table {
                    labels: labels.map(column).or(table.labels),
                    ..table
                }
            }
            Self::Apart {
                boxes,
                is_transposed,
                scores,
                labels,
                count,
                selected,
            } => {
                let boxes = Rows::new(&with_rows_first(&outputs[boxes], is_transposed), images, image, 4);
                // Nothing but their values tells two unnamed float outputs apart.
                let is_whole = |index: usize| Rows::new(&float[index], 1, 0, 1).is_whole_numbers();
                let (scores, labels) = match labels {
                    Some(labels) if is_whole(scores) && !is_whole(labels) => (labels, Some(scores)),
                    _ => (scores, labels),
                };
                let has_classes_first = matches!(*outputs[scores].shape(), [_, first, _] if first != boxes.count());
                let classes = outputs[scores].ty().elements() / (images * boxes.count()).max(1);
                let kept = |index: usize| {
                    let rows = Rows::new(&outputs[index], 1, 0, 3);
                    let of_image = rows.iter().filter(|row| row[0] == image as f32);
                    of_image.map(|row| [row[1] as usize, row[2] as usize]).collect()
                };
                Table {
                    scores: Rows::new(
                        &with_rows_first(&outputs[scores], has_classes_first),
                        images,
                        image,
                        classes,
                    ),
                    boxes,
                    labels: labels.map(column),
                    valid_rows: count.and_then(|count| Some(column(count).values.first()?.round() as usize)),
                    selected: selected.map(kept),
                }
            }
        }
    }
}

/// Splits rows of six or seven numbers, if a column of whole numbers among them is the class.
fn list_with_classes(rows: &Rows, float: &Rows) -> Option<Table> {
    let is_whole = |index: usize| float.columns(index..index + 1).is_whole_numbers();
    // Of seven columns, the first is the image's number.
    let is_numbered = || is_whole(0) && float.iter().all(|row| row[0] < LARGEST_BATCH);
    let [first, score, class] = match rows.width {
        6 if is_whole(5) => [0, 4, 5],
        6 if is_whole(4) => [0, 5, 4],
        7 if is_numbered() && is_whole(5) => [1, 6, 5],
        7 if is_numbered() && is_whole(6) => [1, 5, 6],
        7 if is_numbered() && is_whole(1) => [3, 2, 1],
        _ => return None,
    };
    Some(Table {
        boxes: rows.columns(first..first + 4),
        scores: rows.columns(score..score + 1),
        labels: Some(rows.columns(class..class + 1)),
        ..Table::default()
    })
}

/// Splits rows that hold a box and then a score for each class.
fn with_class_scores(rows: &Rows, has_objectness: bool) -> Table {
    let mut scores = rows.columns(4..rows.width);
    if has_objectness && scores.width > 1 {
        let products = scores
            .iter()
            .flat_map(|row| row[1..].iter().map(|score| score * row[0]));
        scores = Rows {
            values: products.collect(),
            width: scores.width - 1,
        };
    }
    Table {
        boxes: rows.columns(0..4),
        scores,
        ..Table::default()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Coordinates {
    Corners,
    CentreAndSize,
    /// They are relative to anchors that the app has.
    Offsets,
}

#[derive(Clone, Copy)]
enum Activation {
    None,
    Softmax,
    Sigmoid,
}

struct Meaning {
    coordinates: Coordinates,
    activation: Activation,
    /// The class that stands for no object.
    background: Option<usize>,
}

impl Meaning {
    fn of(float: &Table) -> Self {
        // A model may let a few boxes turn inside out.
        let nearly_all = |holds: fn(&[f32]) -> bool| float.boxes.count() == 0 || float.boxes.share_of(holds) >= 0.98;
        let coordinates = if nearly_all(|row| row[2] >= row[0] && row[3] >= row[1]) {
            Coordinates::Corners
        } else if nearly_all(|row| row[2] >= 0.0 && row[3] >= 0.0) {
            Coordinates::CentreAndSize
        } else {
            Coordinates::Offsets
        };

        let scores = &float.scores;
        let are_logits = !scores.is_probabilities();
        let may_be_softmax = are_logits || scores.share_of(|row| (row.iter().sum::<f32>() - 1.0).abs() < 0.05) > 0.5;
        // An image is mostly background. Without a softmax, no logit of such a row is high.
        let is_background = |&class: &usize| {
            let wins = |row: &[f32]| row[class] > 0.0 && row.iter().all(|&score| score <= row[class]);
            may_be_softmax && scores.width > 1 && scores.share_of(wins) > 0.5
        };
        let background = [0, scores.width.saturating_sub(1)].into_iter().find(is_background);
        let activation = match background {
            _ if !are_logits => Activation::None,
            Some(_) => Activation::Softmax,
            None => Activation::Sigmoid,
        };
        Self {
            coordinates,
            activation,
            background,
        }
    }

    /// The scores are multiplied by `gain`.
    fn read(&self, table: &Table, gain: f32) -> Candidates {
        let mut candidates = Candidates::default();
        let rows = table.boxes.iter().zip(table.scores.iter());
        for (row, (numbers, scores)) in rows.enumerate().take(table.valid_rows.unwrap_or(usize::MAX)) {
            let corners = self.corners(numbers);
            let label = table.labels.as_ref().and_then(|labels| labels.values.get(row));
            for (class, score) in self.probabilities(scores).into_iter().enumerate() {
                let is_selected = table
                    .selected
                    .as_ref()
                    .is_none_or(|selected| selected.contains(&[class, row]));
                if is_selected && self.background != Some(class) {
                    candidates.add(Detection {
                        corners,
                        anchor: (self.coordinates == Coordinates::Offsets).then_some(row),
                        class: label.map_or(class as i64, |label| label.round() as i64),
                        score: gain * score,
                    });
                }
            }
        }
        candidates
    }

    fn corners(&self, row: &[f32]) -> [f32; 4] {
        let [shift, growth] = OFFSET_SCALES;
        let [x, y, width, height] = match self.coordinates {
            Coordinates::Corners => return [row[0], row[1], row[2], row[3]],
            Coordinates::CentreAndSize => [row[0], row[1], row[2], row[3]],
            Coordinates::Offsets => [
                shift * row[0],
                shift * row[1],
                (growth * row[2]).exp(),
                (growth * row[3]).exp(),
            ],
        };
        [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0]
    }

    fn probabilities(&self, scores: &[f32]) -> Vec<f32> {
        match self.activation {
            Activation::None => scores.to_vec(),
            Activation::Sigmoid => scores.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
            Activation::Softmax => {
                let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let total: f32 = scores.iter().map(|logit| (logit - largest).exp()).sum();
                scores.iter().map(|logit| (logit - largest).exp() / total).collect()
            }
        }
    }
}
