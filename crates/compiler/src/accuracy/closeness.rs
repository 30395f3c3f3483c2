//! How close an output is to the float model's: as a whole, and in each part on its own scale and about its mean.

use hexlift_tensor::{FP16_SMALLEST_NORMAL, Tensor};

use super::{Noise, Parts, masks::clear_masked};

/// Fewer values than this have no mean worth the name.
const FEWEST_FOR_A_MEAN: usize = 8;
/// Parts with fewer values than this are judged together with others of about their size.
const FEWEST_ALONE: usize = 64;
/// Amplitudes within this ratio are about the same size.
const SAME_SIZE: f64 = 4.0;
/// Variation below this fraction of the values is float32's own rounding.
const FLOAT_RESOLUTION: f64 = 1e-6;

/// The errors of an output, each where it is worst.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Closeness {
    /// The signal and the noise.
    pub noise: Noise,
    /// The part that has that noise, unless the whole output does.
    pub noisiest_part: Option<PartSummary>,
    /// The largest difference, as a fraction of the largest value, or of the span of the values if that is less.
    pub relative_error: f64,
    /// The part that has that error, unless the whole output does.
    pub furthest_part: Option<PartSummary>,
}

/// Enough about a part of an output for a user to recognize it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PartSummary {
    /// The fraction that it is of the output's elements.
    pub share: f64,
    /// Its lowest and highest value on the CPU.
    pub values: [f64; 2],
}

#[derive(Clone, Copy)]
struct Moments {
    count: usize,
    sum: f64,
    squares: f64,
    low: f64,
    high: f64,
}

impl Moments {
    const EMPTY: Self = Self {
        count: 0,
        sum: 0.0,
        squares: 0.0,
        low: f64::INFINITY,
        high: f64::NEG_INFINITY,
    };

    fn add(&mut self, x: f64) {
        self.count += 1;
        self.sum += x;
        self.squares += x * x;
        self.low = self.low.min(x);
        self.high = self.high.max(x);
    }

    fn signal(&self, keeps_level: bool) -> Signal {
        let magnitude = self.high.max(-self.low);
        let span = self.high - self.low;
        if keeps_level || self.count < FEWEST_FOR_A_MEAN || span <= FLOAT_RESOLUTION * magnitude {
            return Signal {
                energy: self.squares,
                scale: magnitude,
            };
        }
        Signal {
            energy: (self.squares - self.sum.powi(2) / self.count as f64).max(0.0),
            scale: magnitude.min(span),
        }
    }
}

#[derive(Clone, Copy)]
struct Signal {
    energy: f64,
    scale: f64,
}

#[derive(Clone, Copy)]
struct Sums {
    values: Moments,
    /// The same less the constants that the graph added.
    less_offsets: Moments,
    noise: f64,
    largest_difference: f64,
}

/// One or more parts that are judged as one.
struct Group {
    count: usize,
    signal: Signal,
    noise: f64,
    largest_difference: f64,
    values: [f64; 2],
}

impl Group {
    fn of(sums: &Sums, is_bounded: bool) -> Self {
        let plain = sums.values.signal(is_bounded);
        let shifted = sums.less_offsets.signal(is_bounded);
        let offsets_dominate = shifted.energy > 0.0 && shifted.energy * SAME_SIZE.powi(2) < plain.energy;
        Self {
            count: sums.values.count,
            signal: if offsets_dominate { shifted } else { plain },
            noise: sums.noise,
            largest_difference: sums.largest_difference,
            values: [sums.values.low, sums.values.high],
        }
    }

    fn amplitude(&self) -> f64 {
        (self.signal.energy / self.count as f64).sqrt()
    }

    fn absorb(&mut self, other: &Self) {
        self.count += other.count;
        self.signal.energy += other.signal.energy;
        self.signal.scale = self.signal.scale.max(other.signal.scale);
        self.noise += other.noise;
        self.largest_difference = self.largest_difference.max(other.largest_difference);
        self.values = [self.values[0].min(other.values[0]), self.values[1].max(other.values[1])];
    }
}

impl Closeness {
    /// Each pair is a sample's actual and expected tensor, of equal size.
    pub fn measure(parts: &Parts, pairs: &[(Tensor, Tensor)]) -> Self {
        Self::of_counted(parts, pairs, &[])
    }

    /// The same without padded positions. `counted` has what [`Padding`](super::Padding) says of each sample.
    pub fn of_counted(parts: &Parts, pairs: &[(Tensor, Tensor)], counted: &[Option<Vec<bool>>]) -> Self {
        let mut whole = Self {
            noise: Noise::default(),
            noisiest_part: None,
            relative_error: 0.0,
            furthest_part: None,
        };
        let empty = Sums {
            values: Moments::EMPTY,
            less_offsets: Moments::EMPTY,
            noise: 0.0,
            largest_difference: 0.0,
        };
        let mut sums = vec![empty; parts.count()];
        let labels = parts.labels();
        let offsets = parts.offsets();
        for (sample, (actual, expected)) in pairs.iter().enumerate() {
            let mut actual = actual.to_f32();
            let mut expected = expected.to_f32();
            let mut is_ignored = if parts.holds_mask() {
                clear_masked(&mut actual, &mut expected)
            } else {
                vec![false; expected.len()]
            };
            if let Some(Some(counted)) = counted.get(sample) {
                // An infinity or a NaN still counts, since an app that multiplies by the mask does not get rid of it.
                for at in (0..counted.len().min(expected.len())).filter(|&at| !counted[at]) {
                    if actual[at].is_finite() {
                        (actual[at], expected[at], is_ignored[at]) = (0.0, 0.0, true);
                    }
                }
            }
            whole
                .noise
                .add_pairs(actual.iter().copied().zip(expected.iter().copied()));
            whole.relative_error = whole.relative_error.max(relative_error(&actual, &expected));
            // A size that depends on the data has no known parts.
            let is_traced = expected.len() == labels.len();
            for at in 0..expected.len() {
                let value = f64::from(expected[at]);
                let difference = f64::from(actual[at]) - f64::from(expected[at]);
                if !difference.is_finite() || is_ignored[at] {
                    continue;
                }
                let (part, offset) = if is_traced { (labels[at], offsets[at]) } else { (0, 0.0) };
                let part = &mut sums[part];
                part.values.add(value);
                part.less_offsets.add(value - f64::from(offset));
                part.noise += difference * difference;
                part.largest_difference = part.largest_difference.max(difference.abs());
            }
        }

        let total: usize = sums.iter().map(|part| part.values.count).sum();
        for group in groups(parts, &sums) {
            let summary = PartSummary {
                share: group.count as f64 / total as f64,
                values: group.values,
            };
            let summary = (group.count < total).then_some(summary);
            let noise = Noise::new(group.signal.energy, group.noise);
            if noise.db() < whole.noise.db() {
                (whole.noise, whole.noisiest_part) = (noise, summary);
            }
            let error = group.largest_difference / group.signal.scale.max(FP16_SMALLEST_NORMAL);
            if error > whole.relative_error {
                (whole.relative_error, whole.furthest_part) = (error, summary);
            }
        }
        whole
    }
}

/// A part that is all but zero, as a dead channel is, has no scale of its own, and counts only in the whole.
fn groups(parts: &Parts, sums: &[Sums]) -> Vec<Group> {
    let seen = sums.iter().enumerate().filter(|(_, part)| part.values.count > 0);
    let mut each: Vec<Group> = seen
        .map(|(part, sums)| Group::of(sums, parts.is_bounded(part)))
        .collect();
    each.sort_by(|a, b| b.amplitude().total_cmp(&a.amplitude()));
    let loudest = each.first().map_or(0.0, Group::amplitude);
    each.retain(|part| part.amplitude() > FLOAT_RESOLUTION * loudest);

    let (mut groups, small): (Vec<_>, Vec<_>) = each.into_iter().partition(|part| part.count >= FEWEST_ALONE);
    let mut first_amplitude = f64::INFINITY;
    for part in small {
        match groups.last_mut() {
            Some(group) if part.amplitude() * SAME_SIZE >= first_amplitude => group.absorb(&part),
            _ => {
                first_amplitude = part.amplitude();
                groups.push(part);
            }
        }
    }
    groups
}

/// It is infinite if only one side has an infinity or a NaN somewhere.
fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let mut scale = FP16_SMALLEST_NORMAL;
    let mut largest = 0.0_f64;
    for (&actual, &expected) in actual.iter().zip(expected) {
        if expected.is_finite() {
            scale = scale.max(expected.abs().into());
        }
        if actual != expected && !(actual.is_nan() && expected.is_nan()) {
            let difference = (f64::from(actual) - f64::from(expected)).abs();
            largest = largest.max(if difference.is_nan() { f64::INFINITY } else { difference });
        }
    }
    largest / scale
}
