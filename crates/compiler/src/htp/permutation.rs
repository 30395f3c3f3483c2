//! Any chain of reshapes and transposes as one permutation of axes, and its steps on the NPU.

use hexlift_ir::{Graph, Result, Value, ops::inverse};

use super::limits::{CHANNEL_BLOCK, PREFERRED_RANK};

/// A transpose of an operand that is seen in the shape `sizes`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Permutation {
    sizes: Vec<usize>,
    perm: Vec<usize>,
}

/// Axes of a transpose's operand that stay together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    first_axis: usize,
    size: usize,
}

impl Permutation {
    /// Drops unit axes, and merges axes that stay together.
    pub fn new(shape: &[usize], perm: &[usize]) -> Self {
        // The runs are in the order of the result.
        let mut runs: Vec<Run> = Vec::new();
        let mut next = None;
        for &axis in perm.iter().filter(|&&axis| shape[axis] > 1) {
            match runs.last_mut() {
                Some(run) if next == Some(axis) => run.size *= shape[axis],
                _ => runs.push(Run {
                    first_axis: axis,
                    size: shape[axis],
                }),
            }
            next = (axis + 1..shape.len()).find(|&later| shape[later] > 1);
        }
        let mut in_source = runs.clone();
        in_source.sort_unstable();
        let position = |run: &Run| in_source.iter().position(|other| other == run);
        Self {
            perm: runs.iter().filter_map(position).collect(),
            sizes: in_source.iter().map(|run| run.size).collect(),
        }
    }

    pub fn rank(&self) -> usize {
        self.perm.len()
    }

    /// This one and then `next`, if the axes of both can be cut into common factors.
    pub fn then(&self, next: &Self) -> Option<Self> {
        let between: Vec<usize> = self.perm.iter().map(|&axis| self.sizes[axis]).collect();
        let first_ends = running_products(&between);
        let second_ends = running_products(&next.sizes);
        let mut ends = [&[1], &first_ends[..], &second_ends].concat();
        ends.sort_unstable();
        ends.dedup();
        if ends.windows(2).any(|pair| !pair[1].is_multiple_of(pair[0])) {
            return None;
        }

        // The factors are numbered in the order that they have between the two transposes.
        let axis_of = |factor: usize, axis_ends: &[usize]| axis_ends.partition_point(|&end| end < ends[factor + 1]);
        let mut in_source = Vec::from_iter(0..ends.len() - 1);
        let mut in_result = in_source.clone();
        in_source.sort_by_key(|&factor| self.perm[axis_of(factor, &first_ends)]);
        let places = inverse(&next.perm);
        in_result.sort_by_key(|&factor| places[axis_of(factor, &second_ends)]);
        let source_axes = inverse(&in_source);
        let sizes = Vec::from_iter(in_source.iter().map(|&factor| ends[factor + 1] / ends[factor]));
        let perm = Vec::from_iter(in_result.iter().map(|&factor| source_axes[factor]));
        Some(Self::new(&sizes, &perm))
    }

    /// Transposes of at most four axes that have the same effect. Each brings one axis forward to its place, and
    /// its four are those that are done, passed and moved, and the rest.
    pub fn steps(&self) -> Vec<Self> {
        if self.rank() <= PREFERRED_RANK {
            return vec![self.clone()];
        }
        let size = |axes: &[usize]| axes.iter().map(|&axis| self.sizes[axis]).product();
        let mut order: Vec<usize> = (0..self.rank()).collect();
        let mut steps = Vec::new();
        for (place, &axis) in self.perm.iter().enumerate() {
            let from = inverse(&order)[axis];
            if from > place {
                steps.push(Self {
                    sizes: vec![
                        size(&order[..place]),
                        size(&order[place..from]),
                        self.sizes[axis],
                        size(&order[from + 1..]),
                    ],
                    perm: vec![0, 2, 1, 3],
                });
                order[place..=from].rotate_right(1);
            }
        }
        steps
    }

    /// The time of its steps, in passes over the data. The NPU pads the last axis to a whole block, and takes about
    /// twice as long to move that axis as any other.
    pub fn cost(&self) -> f64 {
        let padding = |size: usize| size.next_multiple_of(CHANNEL_BLOCK) as f64 / size as f64;
        let step_cost = |step: Self| {
            let Self { sizes, perm } = Self::new(&step.sizes, &step.perm);
            let (Some(&old_last), Some(&new_last)) = (sizes.last(), perm.last()) else {
                return 0.0;
            };
            match (perm.len(), new_last + 1 == perm.len()) {
                (1, _) => 0.0,
                (_, true) => padding(old_last),
                (_, false) => padding(old_last) + padding(sizes[new_last]),
            }
        };
        self.steps().into_iter().map(step_cost).sum()
    }

    /// The result has the elements in their new order, and a shape that the caller still has to set.
    pub fn apply(&self, g: &mut Graph, x: Value) -> Result<Value> {
        let blocks = g.reshape(x, &self.sizes)?;
        g.transpose(blocks, &self.perm)
    }

    /// As [`Self::apply`], by its [steps](Self::steps).
    pub fn apply_in_steps(&self, g: &mut Graph, x: Value) -> Result<Value> {
        self.steps().iter().try_fold(x, |x, step| step.apply(g, x))
    }
}

fn running_products(sizes: &[usize]) -> Vec<usize> {
    let multiply = |product: &mut usize, size: &usize| {
        *product *= size;
        Some(*product)
    };
    sizes.iter().scan(1, multiply).collect()
}
