//! Matches a build's detections with the float model's, in any order.
//!
//! `layout` finds the outputs that hold them, and `decode` reads them. Whether the graph has suppressed the
//! non-maxima makes no difference here, since that is done again.

mod decode;
mod layout;

use super::tally::Share;

pub(super) use self::layout::Layout;

/// A detection with a lower score does not have to be found.
pub(super) const CONFIDENCE: f32 = 0.25;
/// A counterpart's score may be off by this fraction, and by [`LARGEST_SCORE_ERROR`] at most.
const SCORE_TOLERANCE: f32 = 0.2;
const LARGEST_SCORE_ERROR: f32 = 0.1;
/// No detection with a lower score can be a counterpart.
const LEAST_SCORE: f32 = CONFIDENCE * (1.0 - SCORE_TOLERANCE);
/// A box suppresses those of its class that overlap it by more.
const SUPPRESSING_IOU: f32 = 0.7;
/// The overlap of a box with itself as another build computes it.
const TIGHT_IOU: f32 = 0.75;
/// The overlap with a neighbour that the graph's own suppression kept in its place.
const LOOSE_IOU: f32 = 0.5;
const MOST_DETECTIONS: usize = 300;
/// A score this close to a threshold may fall on either side of it, if the other scores move as much.
const WIDEST_MARGIN: f32 = 0.05;

/// The detections of one sample that match.
#[derive(Default)]
pub(super) struct Matches {
    pub confident: Share,
    /// Where the graph lists detections and none is confident, those with at least half the best score.
    pub faint: Share,
}

#[derive(Clone, Copy, Debug)]
struct Detection {
    /// The two least coordinates, then the two greatest.
    corners: [f32; 4],
    /// The box's anchor, if the corners are relative to that.
    anchor: Option<usize>,
    class: i64,
    score: f32,
}

impl Detection {
    /// The intersection over union, which is zero for another class.
    fn overlap(&self, other: &Self) -> f32 {
        if self.class != other.class || self.anchor != other.anchor {
            return 0.0;
        }
        if self.corners == other.corners {
            return 1.0;
        }
        let [own, other] = [self.corners, other.corners];
        let area = |[left, top, right, bottom]: [f32; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
        let shared = area([
            own[0].max(other[0]),
            own[1].max(other[1]),
            own[2].min(other[2]),
            own[3].min(other[3]),
        ]);
        let overlap = shared / (area(own) + area(other) - shared);
        if overlap.is_finite() && own.iter().chain(&other).all(|x| x.is_finite()) {
            overlap
        } else {
            0.0
        }
    }
}

/// What one side found in one image.
#[derive(Default)]
struct Candidates {
    /// Those that can be a counterpart.
    detections: Vec<Detection>,
    /// How many had any score at all, and the extremes of those.
    count: usize,
    lowest_score: f32,
    highest_score: f32,
}

impl Candidates {
    fn add(&mut self, detection: Detection) {
        if detection.score > 0.0 {
            self.lowest_score = if self.count == 0 {
                detection.score
            } else {
                self.lowest_score.min(detection.score)
            };
            self.highest_score = self.highest_score.max(detection.score);
            self.count += 1;
        }
        if detection.score >= LEAST_SCORE {
            self.detections.push(detection);
        }
    }

    /// Those that an app would show.
    fn confident(&self) -> Vec<Detection> {
        let mut by_score = self.detections.clone();
        by_score.retain(|detection| detection.score >= CONFIDENCE);
        by_score.sort_by(|a, b| b.score.total_cmp(&a.score));
        let mut kept: Vec<Detection> = Vec::new();
        for detection in by_score {
            if kept.len() == MOST_DETECTIONS {
                break;
            }
            if kept.iter().all(|better| better.overlap(&detection) <= SUPPRESSING_IOU) {
                kept.push(detection);
            }
        }
        kept
    }

    fn counterpart(&self, wanted: &Detection) -> Option<Counterpart> {
        let mut best: Option<Counterpart> = None;
        for candidate in self
            .detections
            .iter()
            .filter(|candidate| candidate.class == wanted.class)
        {
            let overlap = candidate.overlap(wanted);
            let score_error = (candidate.score - wanted.score).abs();
            let tolerance = LARGEST_SCORE_ERROR.min(SCORE_TOLERANCE * candidate.score.max(wanted.score));
            if overlap >= LOOSE_IOU && score_error <= tolerance && best.is_none_or(|best| overlap > best.overlap) {
                best = Some(Counterpart { overlap, score_error });
            }
        }
        best
    }
}

#[derive(Clone, Copy)]
struct Counterpart {
    overlap: f32,
    score_error: f32,
}

/// The confident detections of either side that the other has too. Each counts half, so that a pair counts once.
fn matched(actual: &Candidates, expected: &Candidates) -> Share {
    struct Search {
        counterpart: Option<Counterpart>,
        /// How far its score is from where the other side's list may have been cut.
        from_cut: f32,
    }
    let mut searches = Vec::new();
    for (own, other) in [(expected, actual), (actual, expected)] {
        // Two lists of one length may be the best so many.
        let may_be_full = own.count == other.count && other.count > 1;
        let cut = if may_be_full {
            other.lowest_score.max(CONFIDENCE)
        } else {
            CONFIDENCE
        };
        searches.extend(own.confident().iter().map(|wanted| Search {
            counterpart: other.counterpart(wanted),
            from_cut: (wanted.score - cut).abs(),
        }));
    }

    let found: Vec<Counterpart> = searches.iter().filter_map(|search| search.counterpart).collect();
    let tight = found.iter().filter(|found| found.overlap >= TIGHT_IOU);
    let margin = tight
        .clone()
        .map(|found| 2.0 * found.score_error)
        .fold(0.0, f32::max)
        .min(WIDEST_MARGIN);
    // A few loose counterparts are neighbours. If most are loose, the boxes have moved.
    let least_overlap = if 2 * tight.count() >= found.len() {
        LOOSE_IOU
    } else {
        TIGHT_IOU
    };
    let mut share = Share::default();
    for Search { counterpart, from_cut } in searches {
        match counterpart {
            Some(found) => share.add(f64::from(found.overlap >= least_overlap), 0.5),
            None if from_cut < margin => {}
            None => share.add(0.0, 0.5),
        }
    }
    share
}
