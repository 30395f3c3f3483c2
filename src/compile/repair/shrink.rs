//! The order in which a run of nodes is made shorter.

use std::ops::Range;

/// The shorter runs to try in place of one of this length: its halves, the half about its middle, and then all but a
/// quarter at either end.
pub(super) fn shorter_runs(len: usize) -> Vec<Range<usize>> {
    let half = len / 2;
    let quarter = (len / 4).max(1).min(len);
    let mut runs = Vec::new();
    for run in [
        0..half,
        half..len,
        quarter..len - quarter,
        0..len - quarter,
        quarter..len,
    ] {
        if (1..len).contains(&run.len()) && !runs.contains(&run) {
            runs.push(run);
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_neighbours_are_found_wherever_they_are() {
        for len in 1..60 {
            for width in 1..=len.min(3) {
                for start in 0..=len - width {
                    let mut run = 0..len;
                    while let Some(shorter) = shorter_runs(run.len())
                        .into_iter()
                        .map(|part| run.start + part.start..run.start + part.end)
                        .find(|part| part.start <= start && start + width <= part.end)
                    {
                        run = shorter;
                    }
                    assert_eq!(run, start..start + width, "among {len}");
                }
            }
        }
    }
}
