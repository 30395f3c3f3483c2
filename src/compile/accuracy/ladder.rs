//! Sets of layers in the order of their cost, and the search for the cheapest one that passes in few builds.

use super::layers::Group;

/// The most builds of one search. Each runs the emulator.
const MOST_BUILDS: usize = 6;
/// Each rung may leave this fraction of the harm that the one below it may.
const HARM_STEP: f64 = 0.8;
/// The last of these steps leaves a ten-millionth of the harm.
const STEPS: i32 = 72;
/// A rung that costs more than this fraction of the next is not worth a build of its own.
const LEAST_SAVING: f64 = 0.9;
/// The search ends when it could save at most this fraction of what the forms cost in all layers.
const NEGLIGIBLE: f64 = 0.01;

/// What verification said of a build.
pub(super) struct Verdict<T> {
    pub build: T,
    pub passed: bool,
    /// The worst error, as a multiple of its limit.
    pub over_limit: f64,
}

struct Rung {
    /// The positions of the groups that get their form.
    groups: Vec<usize>,
    cost: u64,
    /// The share of the harm that the other groups do.
    harm_left: f64,
}

/// The first rung has no group, and the last has all.
pub(super) struct Ladder(Vec<Rung>);

/// A rung whose error is known.
#[derive(Clone, Copy)]
struct Tried {
    rung: usize,
    over_limit: f64,
}

impl Ladder {
    pub fn new(groups: &[Group]) -> Self {
        let total: f64 = groups.iter().map(|group| group.harm).sum();
        let rung = |chosen: Vec<usize>| {
            let removed: f64 = chosen.iter().map(|&index| groups[index].harm).sum();
            Rung {
                cost: chosen.iter().map(|&index| groups[index].cost).sum(),
                harm_left: 1.0 - removed / total,
                groups: chosen,
            }
        };
        let mut rungs = vec![rung((0..groups.len()).collect())];
        for step in (1..=STEPS).rev() {
            let lower = rung(cheap_set(groups, total * (1.0 - HARM_STEP.powi(step))));
            if rungs
                .last()
                .is_some_and(|higher| (lower.cost as f64) < LEAST_SAVING * higher.cost as f64)
            {
                rungs.push(lower);
            }
        }
        if !groups.is_empty() {
            rungs.push(rung(Vec::new()));
        }
        rungs.reverse();
        Self(rungs)
    }

    /// The cheapest build that was seen to pass, or else the one with all groups. `over_limit` is the error with none,
    /// and `verify` gives `None` for a set that cannot be built.
    pub fn search<T>(&self, over_limit: f64, mut verify: impl FnMut(&[usize]) -> Option<Verdict<T>>) -> Option<T> {
        let top = self.0.len() - 1;
        if top == 0 {
            return None;
        }
        let mut failing = Tried { rung: 0, over_limit };
        let mut passing = None;
        let mut best = None;
        // The first guess is that the approximations cause all the error.
        let flawless = Tried {
            rung: top,
            over_limit: 0.0,
        };
        let mut rung = self.predicted(failing, flawless);
        for _ in 0..MOST_BUILDS {
            match verify(&self.0[rung].groups) {
                Some(Verdict {
                    build,
                    passed: true,
                    over_limit,
                }) => {
                    passing = Some(Tried { rung, over_limit });
                    best = Some(build);
                }
                verdict if rung == top => return verdict.map(|verdict| verdict.build),
                verdict => {
                    let over_limit = verdict.map_or(failing.over_limit, |verdict| verdict.over_limit);
                    failing = Tried { rung, over_limit };
                }
            }
            // After a miss comes the test of whether any set can pass.
            let Some(passing) = passing else {
                rung = top;
                continue;
            };
            // The harms are only estimates, so the next rung down is tried even if it is predicted to fail.
            let predicted = self.predicted(failing, passing).min(passing.rung - 1);
            let saving = self.0[passing.rung].cost - self.0[predicted].cost;
            if predicted == failing.rung || saving as f64 <= NEGLIGIBLE * self.0[top].cost as f64 {
                break;
            }
            // The errors are noisy, so a build has to rule out a quarter of the rungs, however it ends.
            let margin = (passing.rung - failing.rung) / 4;
            rung = predicted.clamp(failing.rung + margin, passing.rung - margin);
        }
        best
    }

    /// The lowest rung above `failing` that should pass, if the squared error is linear in the harm that is left.
    fn predicted(&self, failing: Tried, passing: Tried) -> usize {
        let most_left = self.0[failing.rung].harm_left;
        let least_left = self.0[passing.rung].harm_left;
        let slack = (1.0 - passing.over_limit.powi(2)) / (failing.over_limit.powi(2) - passing.over_limit.powi(2));
        let allowed = least_left + slack * (most_left - least_left);
        (failing.rung + 1..passing.rung)
            .find(|&rung| self.0[rung].harm_left <= allowed)
            .unwrap_or(passing.rung)
    }
}

/// Groups that together do the `wanted` harm: those that do most for their cost, less any that turn out not to be needed.
fn cheap_set(groups: &[Group], wanted: f64) -> Vec<usize> {
    let worth = |index: usize| groups[index].harm / groups[index].cost.max(1) as f64;
    let mut by_worth: Vec<_> = (0..groups.len()).collect();
    by_worth.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));

    let mut chosen = Vec::new();
    let mut spare = -wanted;
    for index in by_worth {
        if spare >= 0.0 {
            break;
        }
        chosen.push(index);
        spare += groups[index].harm;
    }
    chosen.reverse();
    chosen.retain(|&index| {
        let is_needed = groups[index].harm > spare;
        if !is_needed {
            spare -= groups[index].harm;
        }
        is_needed
    });
    chosen.sort_unstable();
    chosen
}

#[cfg(test)]
mod tests {
    use hexlift_compiler::ExactForm;

    use super::*;

    struct Searched {
        chosen: Option<Vec<usize>>,
        builds: usize,
    }

    /// Each layer is a cost and a harm.
    fn groups(layers: &[(u64, f64)]) -> Vec<Group> {
        let group = |&(cost, harm): &(u64, f64)| Group {
            form: ExactForm::Sigmoid,
            names: [].into(),
            cost,
            harm,
        };
        layers.iter().map(group).collect()
    }

    /// The squared error is `floor` and the harm that is left, and its limit is 1.
    fn search(layers: &[(u64, f64)], floor: f64) -> Searched {
        let groups = groups(layers);
        let error = |chosen: &[usize]| {
            let others = (0..groups.len()).filter(|index| !chosen.contains(index));
            (floor + others.map(|index| groups[index].harm).sum::<f64>()).sqrt()
        };
        let mut builds = 0;
        let chosen = Ladder::new(&groups).search(error(&[]), |chosen| {
            builds += 1;
            Some(Verdict {
                build: chosen.to_vec(),
                passed: error(chosen) <= 1.0,
                over_limit: error(chosen),
            })
        });
        Searched { chosen, builds }
    }

    #[test]
    fn one_harmful_layer_takes_one_build() {
        let Searched { chosen, builds } = search(&[(20, 0.1), (900, 0.1), (100, 50.0), (900, 0.1)], 0.1);
        assert_eq!((chosen, builds), (Some(vec![2]), 1));
    }

    #[test]
    fn a_costly_layer_whose_harm_was_overestimated_is_left_out() {
        let groups = groups(&[(1, 40.0), (100, 10.0), (100, 0.0)]);
        let chosen = Ladder::new(&groups).search(7.0, |chosen| {
            let passed = chosen.contains(&0);
            Some(Verdict {
                build: chosen.to_vec(),
                passed,
                over_limit: if passed { 0.9 } else { 7.0 },
            })
        });
        assert_eq!(chosen, Some(vec![0]));
    }

    #[test]
    fn of_layers_that_do_equal_harm_the_cheapest_are_taken() {
        let layers: Vec<_> = (1..=40).map(|size| (size * size, 0.05)).collect();
        let Searched { chosen, builds } = search(&layers, 0.48);
        // The fewest that pass are 30.
        let chosen = chosen.unwrap();
        assert!((30..=32).contains(&chosen.len()), "{chosen:?}");
        assert_eq!(chosen, Vec::from_iter(0..chosen.len()));
        assert!(builds <= MOST_BUILDS);
    }

    #[test]
    fn an_error_that_no_form_removes_ends_the_search_with_all_layers() {
        let Searched { chosen, builds } = search(&[(1, 5.0), (10, 0.1), (100, 0.0)], 2.0);
        assert_eq!((chosen, builds), (Some(vec![0, 1, 2]), 2));
        let Searched { chosen, builds } = search(&[], 2.0);
        assert_eq!((chosen, builds), (None, 0));
    }
}
