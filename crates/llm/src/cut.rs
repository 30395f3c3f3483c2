//! Groups a model's blocks into parts.

use std::ops::Range;

use serde::Serialize;

/// Some consecutive blocks of a model, and their size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cut {
    /// The indices of the blocks.
    pub blocks: Range<usize>,
    /// The number of weights that take part in multiplications.
    pub weights: u64,
    /// The size of all weights on the NPU.
    pub bytes: u64,
    /// The size of all weights as they are passed to Qualcomm's compiler, which takes a byte for four bits.
    pub unpacked_bytes: u64,
    /// Whether a part has to begin here.
    pub(crate) starts_part: bool,
}

impl Cut {
    pub(crate) fn of(block: usize, weights: u64, bits: u8) -> Self {
        // The smallest blocks of 4-bit weights add a byte to every sixteen.
        let bytes = weights * u64::from(bits) / 8 + if bits < 8 { weights / 16 } else { 0 };
        let unpacked_bytes = weights * u64::from(bits.div_ceil(8));
        Self {
            blocks: block..block + 1,
            weights,
            bytes,
            unpacked_bytes,
            starts_part: false,
        }
    }

    pub(crate) fn plus(&self, next: &Self) -> Self {
        Self {
            blocks: self.blocks.start..next.blocks.end,
            weights: self.weights + next.weights,
            bytes: self.bytes + next.bytes,
            unpacked_bytes: self.unpacked_bytes + next.unpacked_bytes,
            starts_part: self.starts_part,
        }
    }

    /// The fewest parts that `fits` accepts, as even as they can be. The error is a block that does not fit alone.
    pub fn group(blocks: &[Self], fits: impl Fn(&Self) -> bool) -> Result<Vec<Self>, Self> {
        if let Some(block) = blocks
            .iter()
            .filter(|block| !fits(block))
            .max_by_key(|block| block.unpacked_bytes)
        {
            return Err(block.clone());
        }
        let group_greedily = |max_bytes: u64| {
            let mut parts: Vec<Self> = Vec::new();
            for block in blocks {
                if !block.starts_part
                    && let Some(last) = parts.last_mut()
                {
                    let longer = last.plus(block);
                    if longer.unpacked_bytes <= max_bytes && fits(&longer) {
                        *last = longer;
                        continue;
                    }
                }
                parts.push(block.clone());
            }
            parts
        };
        let fewest = group_greedily(u64::MAX);
        // The lowest limit on a part's size that adds no part gives the most even ones.
        const LIMITS_TRIED: u64 = 200;
        let total: u64 = blocks.iter().map(|block| block.unpacked_bytes).sum();
        let mut candidates = (1..=LIMITS_TRIED).map(|step| group_greedily(total * step / LIMITS_TRIED));
        Ok(candidates.find(|parts| parts.len() == fewest.len()).unwrap_or(fewest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_few_and_even_and_begin_where_they_must() {
        let blocks = Vec::from_iter((0..8).map(|at| Cut {
            starts_part: at == 1,
            ..Cut::of(at, 100, 8)
        }));
        let grouped = |max_bytes| {
            Cut::group(&blocks, |part| part.bytes <= max_bytes)
                .map(|parts| Vec::from_iter(parts.into_iter().map(|part| part.blocks)))
        };
        assert_eq!(grouped(600), Ok(vec![0..1, 1..5, 5..8]));
        assert_eq!(grouped(9999), Ok(vec![0..1, 1..8]));
        assert!(grouped(99).is_err());
    }
}
