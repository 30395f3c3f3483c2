//! The metrics of outputs that choose a class: for a sample, for each token, or for each pixel.

use std::collections::BTreeMap;

use hexlift_tensor::Tensor;

use super::{
    outputs::{Ending, Output},
    tally::Share,
};
use crate::accuracy::axes::Axis;

/// The class of a place whose scores hold a NaN. It agrees with nothing.
const NO_CLASS: i64 = i64::MIN;
/// A class with fewer pixels than this weighs less, so that a stray pixel is not a lost object.
const FULL_WEIGHT_PIXELS: f64 = 100.0;

/// How an output tells its classes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Classes {
    /// The highest score along this axis.
    Scores(Axis),
    /// One score for each place, which is a probability or a logit.
    Binary,
    /// The output holds the classes themselves.
    Indices,
}

impl Classes {
    /// For a classifier or a language model, if the output can be one's.
    pub fn of_top_class(output: &Output) -> Option<Self> {
        if !output.is_float {
            return Some(Self::Indices);
        }
        let index = match output.ending {
            Ending::Softmax(Some(index)) => index,
            Ending::Detections { .. } => return None,
            _ if (1..=3).contains(&output.rank()) => output.rank() - 1,
            _ => return None,
        };
        (output.shape[index] > 1).then(|| Self::Scores(Axis::of(&output.shape, index)))
    }

    /// For a segmentation, if the output can be one.
    pub fn of_pixels(output: &Output) -> Option<Self> {
        let sides = output.shape.iter().filter(|&&size| size > 1).count();
        if sides < 2 || !(3..=4).contains(&output.rank()) || matches!(output.ending, Ending::Detections { .. }) {
            return None;
        }
        Some(match output.channel_axis() {
            _ if !output.is_float => Self::Indices,
            Some(index) if output.shape[index] > 1 && output.ending != Ending::Sigmoid => {
                Self::Scores(Axis::of(&output.shape, index))
            }
            _ => Self::Binary,
        })
    }

    /// How many places of an output have a class.
    pub fn places(self, output: &Output) -> usize {
        match self {
            Self::Scores(axis) => output.elements() / axis.size,
            Self::Binary | Self::Indices => output.elements(),
        }
    }

    /// How many classes there are, if that is known.
    pub fn count(self) -> Option<usize> {
        match self {
            Self::Scores(axis) => Some(axis.size),
            Self::Binary => Some(2),
            Self::Indices => None,
        }
    }

    /// The class of each place, or `None` where it is padded. `float` is the float model's result.
    pub fn read(self, result: &Tensor, float: &Tensor, counted: Option<&[bool]>) -> Vec<Option<i64>> {
        let counts = |at: usize| counted.is_none_or(|counted| counted[at]);
        let classes = match self {
            Self::Scores(axis) => return top_classes(&result.floats(), axis, counts),
            Self::Indices => result.to_i64(),
            Self::Binary => {
                let is_probability = float.floats().iter().all(|score| (0.0..=1.0).contains(score));
                let threshold = if is_probability { 0.5 } else { 0.0 };
                let class = |&score: &f32| {
                    if score.is_nan() {
                        NO_CLASS
                    } else {
                        i64::from(score > threshold)
                    }
                };
                result.floats().iter().map(class).collect()
            }
        };
        classes
            .into_iter()
            .enumerate()
            .map(|(at, class)| counts(at).then_some(class))
            .collect()
    }
}

/// Of equal scores the first wins, as in an app.
fn top_classes(scores: &[f32], Axis { stride, size }: Axis, counts: impl Fn(usize) -> bool) -> Vec<Option<i64>> {
    let top_class = |place: usize| {
        let first = place / stride * stride * size + place % stride;
        let mut top: Option<(usize, f32)> = None;
        for class in (0..size).filter(|class| counts(first + class * stride)) {
            let score = scores[first + class * stride];
            if score.is_nan() {
                return Some(NO_CLASS);
            }
            if top.is_none_or(|(_, best)| score > best) {
                top = Some((class, score));
            }
        }
        top.map(|(class, _)| class as i64)
    };
    (0..scores.len() / size).map(top_class).collect()
}

/// The classes at each place that counts.
fn pairs<'a>(actual: &'a [Option<i64>], expected: &'a [Option<i64>]) -> impl Iterator<Item = (i64, i64)> + 'a {
    actual
        .iter()
        .zip(expected)
        .filter_map(|(actual, expected)| actual.zip(*expected))
}

/// The places that have the expected class.
pub(super) fn agreement(actual: &[Option<i64>], expected: &[Option<i64>]) -> Share {
    let mut share = Share::default();
    for (actual, expected) in pairs(actual, expected) {
        share.add(f64::from(actual == expected && actual != NO_CLASS), 1.0);
    }
    share
}

/// The mean intersection over union of the classes that either side has.
pub(super) fn overlap(actual: &[Option<i64>], expected: &[Option<i64>]) -> Share {
    #[derive(Default)]
    struct Pixels {
        both: f64,
        either: f64,
    }
    let mut by_class = BTreeMap::<i64, Pixels>::new();
    for (actual, expected) in pairs(actual, expected) {
        by_class.entry(expected).or_default().either += 1.0;
        let pixels = by_class.entry(actual).or_default();
        if actual != expected {
            pixels.either += 1.0;
        } else if actual != NO_CLASS {
            pixels.both += 1.0;
        }
    }
    let largest = by_class.values().map(|pixels| pixels.either).fold(0.0, f64::max);
    let mut share = Share::default();
    for Pixels { both, either } in by_class.into_values() {
        share.add(both / either, (either / FULL_WEIGHT_PIXELS.min(largest)).min(1.0));
    }
    share.normalized()
}
