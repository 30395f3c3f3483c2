//! A histogram of fixed size, and the ranges that can be read from it.

use hexlift_tensor::Range;

use super::settings::RangeMethod;

/// A bin is a float's exponent and this many bits of its fraction, so it is at most 6% wide, and no first pass over the
/// data is needed to place the bins.
const FRACTION_BITS: u32 = 4;
const SHIFT: u32 = 23 - FRACTION_BITS;
/// The bins of one sign reach from 2⁻⁴⁰ to 2²⁴. The first and the last take in what lies beyond.
const FIRST: u32 = (127 - 40) << FRACTION_BITS;
const BINS: usize = 64 << FRACTION_BITS;

/// The counts of the positive numbers, then those of the negative ones.
#[derive(Clone)]
pub(super) struct Histogram(Box<[u64; 2 * BINS]>);

/// A bin of magnitudes.
#[derive(Clone, Copy)]
struct Bin {
    from: f64,
    to: f64,
    count: f64,
}

/// The bins of one sign that are not empty.
type Side = Vec<Bin>;

impl Histogram {
    pub fn of(numbers: &[f32]) -> Self {
        // Neighbours often fall into one bin, and counting them in separate tables lets the increments overlap.
        const TABLES: usize = 4;
        let bin = |x: &f32| {
            let sign = (x.to_bits() >> 31) as i16;
            let magnitude = ((x.to_bits() << 1) >> (SHIFT + 1)) as i16;
            sign * BINS as i16 + (magnitude - FIRST as i16).clamp(0, BINS as i16 - 1)
        };
        let mut tables = vec![[0_u32; 2 * BINS]; TABLES];
        let mut bins = Vec::new();
        for block in numbers.chunks(1024) {
            bins.clear();
            bins.extend(block.iter().map(bin));
            bins.resize(block.len().next_multiple_of(TABLES), 0);
            for run in bins.as_chunks::<TABLES>().0 {
                tables[..TABLES]
                    .iter_mut()
                    .zip(run)
                    .for_each(|(table, &bin)| table[bin as usize % (2 * BINS)] += 1);
            }
        }
        Self(Box::new(std::array::from_fn(|bin| {
            tables.iter().map(|table| u64::from(table[bin])).sum()
        })))
    }

    pub fn add(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .zip(other.0.iter())
            .for_each(|(count, more)| *count += more);
    }

    /// Zeros are left out, because every encoding has them exactly.
    fn side(&self, start: usize, limit: f32) -> Side {
        let edge = |bin: usize| f64::from(f32::from_bits((FIRST + bin as u32) << SHIFT).min(limit));
        let filled = (1..BINS).filter(|bin| self.0[start + bin] > 0);
        filled
            .map(|bin| Bin {
                from: edge(bin),
                to: edge(bin + 1),
                count: self.0[start + bin] as f64,
            })
            .collect()
    }

    /// A part of `extremes`, within which the numbers are taken to lie.
    pub fn range(&self, extremes: Range, method: RangeMethod, bits: u8) -> Range {
        let limits = [(-extremes.low).max(0.0), extremes.high.max(0.0)];
        let sides = [self.side(BINS, limits[0]), self.side(0, limits[1])];
        let [low, high] = match method {
            RangeMethod::MinMax => return extremes,
            RangeMethod::Percentile(percent) => {
                let spare = self.0.iter().sum::<u64>() as f64 * (1.0 - percent / 100.0);
                [0, 1].map(|side| without_last(&sides[side], spare).unwrap_or(limits[side].into()))
            }
            RangeMethod::Auto | RangeMethod::LeastError => least_error(&sides, limits.map(f64::from), bits),
        };
        Range::new(-low as f32, high as f32)
    }
}

/// The magnitude that only `spare` of the numbers exceed.
fn without_last(side: &Side, mut spare: f64) -> Option<f64> {
    side.iter().rev().find_map(|&Bin { from, to, count }| {
        spare -= count;
        (spare < 0.0).then(|| from + (to - from) * -spare / count)
    })
}

fn least_error(sides: &[Side; 2], limits: [f64; 2], bits: u8) -> [f64; 2] {
    const CANDIDATES: i32 = 48;
    const SHRINK: f64 = 0.95;
    /// A clipped value is a large one, and its error has one sign, so it harms what follows more than rounding does.
    const CLIPPING_WEIGHT: f64 = 3.0;
    let candidates = |side: usize| {
        let clipping = |end: f64| {
            let beyond = sides[side].iter().rev().take_while(|bin| bin.to > end);
            let squares = beyond.map(|&Bin { from, to, count }| {
                let near = (from - end).max(0.0);
                let far = to - end;
                count * (near * near + near * far + far * far) / 3.0
            });
            CLIPPING_WEIGHT * squares.sum::<f64>()
        };
        (0..CANDIDATES)
            .map(|power| limits[side] * SHRINK.powi(power))
            .map(|end| (end, clipping(end)))
            .collect::<Vec<_>>()
    };
    let count: f64 = sides.iter().flatten().map(|bin| bin.count).sum();
    let rounding = |width: f64| count * (width / f64::from(bits).exp2()).powi(2) / 12.0;
    let lows = candidates(0);
    let highs = candidates(1);
    let pairs = lows.iter().flat_map(|low| {
        highs
            .iter()
            .map(|high| ([low.0, high.0], low.1 + high.1 + rounding(low.0 + high.0)))
    });
    pairs
        .min_by(|a, b| a.1.total_cmp(&b.1))
        .map_or(limits, |(ends, _)| ends)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_method_treats_a_thin_tail_in_its_own_way() {
        // A million values between -1 and 1, and one at 4.
        let numbers: Vec<f32> = (0..1_000_000)
            .map(|i| i as f32 / 500_000.0 - 1.0)
            .chain([4.0])
            .collect();
        let range = |method, bits| Histogram::of(&numbers).range(Range::of(&numbers), method, bits);
        assert_eq!(range(RangeMethod::MinMax, 8), Range::new(-1.0, 4.0));
        let Range { low, high } = range(RangeMethod::Percentile(90.0), 8);
        assert!((low + 0.8).abs() < 0.001 && (high - 0.8).abs() < 0.001, "{low} {high}");
        assert!((1.0..3.0).contains(&range(RangeMethod::LeastError, 8).high));
        assert_eq!(range(RangeMethod::LeastError, 16), Range::new(-1.0, 4.0));
    }
}
