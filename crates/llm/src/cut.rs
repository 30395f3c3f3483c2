//! Groups a model's blocks into parts.

use std::ops::Range;

/// Some consecutive blocks of a model, and their size.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cut {
    /// Which blocks.
    pub blocks: Range<usize>,
    /// The number of weights that take part in multiplications.
    pub weights: u64,
    /// The size of all weights on the NPU.
    pub bytes: u64,
    /// The size of all weights as they are handed to Qualcomm's compiler, which takes a byte for four bits.
    pub unpacked_bytes: u64,
    /// Whether a part has to begin here.
    pub(crate) starts_part: bool,
}

impl Cut {
    pub(crate) fn of(block: usize, weights: u64, bits: u8) -> Self {
        let (bytes, unpacked_bytes) = (weights * u64::from(bits) / 8, weights * u64::from(bits.div_ceil(8)));
        Self { blocks: block..block + 1, weights, bytes, unpacked_bytes, starts_part: false }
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
        if let Some(block) = blocks.iter().filter(|block| !fits(block)).max_by_key(|block| block.unpacked_bytes) {
            return Err(block.clone());
        }
        let within = |most: u64| {
            let mut parts: Vec<Self> = Vec::new();
            for block in blocks {
                let longer = parts.last().filter(|_| !block.starts_part).map(|last| last.plus(block));
                match longer.filter(|it| it.unpacked_bytes <= most && fits(it)) {
                    Some(longer) => *parts.last_mut().expect("it was lengthened") = longer,
                    None => parts.push(block.clone()),
                }
            }
            parts
        };
        let (fewest, total) = (within(u64::MAX), blocks.iter().map(|it| it.unpacked_bytes).sum::<u64>());
        let mut evener = (1..=200).map(|share| within(total * share / 200));
        Ok(evener.find(|parts| parts.len() == fewest.len()).unwrap_or(fewest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_few_and_even_and_begin_where_they_must() {
        let blocks = Vec::from_iter((0..8).map(|at| Cut { starts_part: at == 1, ..Cut::of(at, 100, 8) }));
        let grouped = |most| {
            Cut::group(&blocks, |it| it.bytes <= most).map(|all| Vec::from_iter(all.into_iter().map(|it| it.blocks)))
        };
        assert_eq!(grouped(600), Ok(vec![0..1, 1..5, 5..8]));
        assert_eq!(grouped(9999), Ok(vec![0..1, 1..8]));
        assert!(grouped(99).is_err());
    }
}
