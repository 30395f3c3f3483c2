//! Shares a graph's simulated time out among its operators.
//!
//! Qualcomm's compiler gives one time for a whole graph. So each operator is simulated together with those that feed it,
//! and those are simulated without it. The difference leaves out the cost of getting into the slice, and is about zero
//! for an operator that is fused into the one before it.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use hexlift_compiler::Plan;
use hexlift_diag::{Error, Result};
use hexlift_qnn::Estimate;
use hexlift_target::Soc;
use hexlift_target::rates::BYTES_PER_US;

use super::{floor::Floor, slice::Slice};
use crate::{
    event::Event,
    parallel,
    stages::{Builder, NamedPlan, Recipe},
    toolchain::Toolchain,
};

/// A worker keeps every graph that it compiled, so each gets only this many.
const SLICES_PER_WORKER: usize = 16;
/// Qualcomm's compiler can hang on a slice. A worker gets this long, and ten times what the whole graph took.
const LEAST_PATIENCE: Duration = Duration::from_secs(60);
/// A slice reaches this many operators back, so that Qualcomm's compiler lays out and fuses as in the whole graph.
const DEPTH: usize = 2;
/// A slice with more feeders than this reaches no further back.
const MOST_FEEDERS: usize = 8;
/// Beyond this many times its floor, a slice may be slow because of the sums that end it.
const SUSPECT: f64 = 3.0;

pub(super) struct Simulator<'a> {
    pub toolchain: &'a Toolchain,
    pub soc: &'static Soc,
    pub recipe: &'a Recipe,
    pub whole_compile_time: Duration,
}

pub(super) struct OperatorTime {
    /// Its part of the whole graph's time.
    pub us: f64,
    /// What it added to its slice.
    pub sliced_us: f64,
    /// False if Qualcomm's compiler failed on its slices, so that it has only its floor.
    pub was_simulated: bool,
}

/// The distinct slices of a plan. A network's blocks repeat, so they are often few.
#[derive(Default)]
struct Slices {
    all: Vec<Slice>,
    by_form: HashMap<Vec<String>, usize>,
}

/// The slices that time one operator.
struct Trial {
    feeders: BTreeSet<usize>,
    with: usize,
    /// `None` if it reads only inputs and constants.
    without: Option<usize>,
}

impl Slices {
    fn add(&mut self, plan: &Plan, nodes: &BTreeSet<usize>) -> usize {
        let slice = Slice::cut(plan, nodes);
        *self.by_form.entry(slice.form()).or_insert_with(|| {
            self.all.push(slice);
            self.all.len() - 1
        })
    }

    /// Adds the slices for each node of a plan.
    fn add_trials(&mut self, plan: &Plan) -> Vec<Trial> {
        let mut producers = HashMap::<usize, usize>::new();
        let mut trials = Vec::new();
        for (index, node) in plan.nodes.iter().enumerate() {
            let feeders = feeders_of(plan, &producers, index);
            trials.push(Trial {
                with: self.add(plan, &feeders.iter().copied().chain([index]).collect()),
                without: (!feeders.is_empty()).then(|| self.add(plan, &feeders)),
                feeders,
            });
            producers.extend(node.outputs.iter().map(|&output| (output, index)));
        }
        trials
    }
}

/// The nodes shortly before one, on which it depends. `producers` has the node that writes each tensor.
fn feeders_of(plan: &Plan, producers: &HashMap<usize, usize>, node: usize) -> BTreeSet<usize> {
    let mut feeders = BTreeSet::new();
    let mut pending = VecDeque::from([(node, DEPTH)]);
    while let Some((reader, depth)) = pending.pop_front() {
        if depth == 0 || feeders.len() > MOST_FEEDERS {
            continue;
        }
        for &producer in plan.nodes[reader]
            .inputs
            .iter()
            .filter_map(|input| producers.get(input))
        {
            if feeders.insert(producer) {
                let is_counted = plan.nodes[producer].op_type != "Reshape";
                pending.push_back((producer, depth - usize::from(is_counted)));
            }
        }
    }
    feeders
}

impl Simulator<'_> {
    /// Returns a time for each node of the plan. They add up to that of the `whole`.
    pub fn time_operators(&self, named: &NamedPlan, whole: Estimate) -> Result<Vec<OperatorTime>> {
        let plan = &named.plan;
        let mut slices = Slices::default();
        let trials = slices.add_trials(plan);
        let whole_us = whole.microseconds as f64;
        let times = self.time_slices(&slices.all, whole_us / whole.cycles.max(1) as f64, named.weight_bytes())?;
        let added = |trial: &Trial| Some(times[trial.with]? - trial.without.map_or(Some(0.0), |slice| times[slice])?);

        let floors: Vec<f64> = plan
            .nodes
            .iter()
            .map(|node| Floor::of_nodes(plan, &[node]).inside_us())
            .collect();
        let mut excess: Vec<f64> = (0..trials.len())
            .map(|index| added(&trials[index]).map_or(0.0, |us| us - floors[index]))
            .collect();
        settle_deficits(&mut excess, &trials);

        // What is over the floors is scaled. The floors shrink too only if weights are read during others' arithmetic.
        let all_floors: f64 = floors.iter().sum();
        let all_excess: f64 = excess.iter().sum();
        let share = |index: usize| {
            if all_floors < whole_us && all_excess > 0.0 {
                floors[index] + excess[index] * (whole_us - all_floors) / all_excess
            } else if all_floors + all_excess > 0.0 {
                (floors[index] + excess[index]) * whole_us / (all_floors + all_excess)
            } else {
                whole_us / trials.len() as f64
            }
        };
        let time = |(index, trial)| OperatorTime {
            us: share(index),
            sliced_us: floors[index] + excess[index],
            was_simulated: added(trial).is_some(),
        };
        Ok(trials.iter().enumerate().map(time).collect())
    }

    /// The microseconds of each slice without the writing of its results, unless Qualcomm's compiler fails on it.
    fn time_slices(&self, slices: &[Slice], us_per_cycle: f64, weight_bytes: u64) -> Result<Vec<Option<f64>>> {
        let stage = format!("Timing the layers, in {} slices", slices.len());
        self.toolchain.report(Event::Stage(&stage));
        let done = AtomicU64::new(0);
        let simulate_batch = |batch: &[Slice]| {
            let mut worker = SliceWorker::new(self);
            let times: Vec<_> = batch
                .iter()
                .map(|slice| worker.time(slice, us_per_cycle))
                .collect::<Result<_>>()?;
            let count = batch.len() as u64;
            self.toolchain.report(Event::Progress {
                done: done.fetch_add(count, Ordering::Relaxed) + count,
                total: slices.len() as u64,
            });
            Ok::<_, Error>(times)
        };
        let batches = slices.chunks(SLICES_PER_WORKER).collect();
        Ok(parallel::run(batches, parallel::count(weight_bytes), simulate_batch)?.concat())
    }
}

/// Qualcomm's compiler for one batch of slices.
struct SliceWorker<'a> {
    simulator: &'a Simulator<'a>,
    /// `None` until it is needed, and after a failure.
    builder: Option<Builder>,
    graphs: usize,
}

impl<'a> SliceWorker<'a> {
    fn new(simulator: &'a Simulator) -> Self {
        Self {
            simulator,
            builder: None,
            graphs: 0,
        }
    }

    /// How a slice ends only ever adds time, so the faster ending is the truer.
    fn time(&mut self, slice: &Slice, us_per_cycle: f64) -> Result<Option<f64>> {
        let mut simulate = |slice: &Slice| {
            let us = self.cycles(&slice.plan)?.map(|cycles| cycles as f64 * us_per_cycle);
            Ok::<_, Error>(us.map(|us| us - slice.extra_bytes() / BYTES_PER_US))
        };
        let Some(summed) = slice.with_images_summed() else {
            return simulate(slice);
        };
        match simulate(&summed)? {
            Some(us) if us <= SUSPECT * Floor::of_plan(&slice.plan).us() => Ok(Some(us)),
            Some(us) => Ok(Some(simulate(slice)?.map_or(us, |written| written.min(us)))),
            None => simulate(slice),
        }
    }

    fn cycles(&mut self, plan: &Plan) -> Result<Option<u64>> {
        let Simulator {
            toolchain,
            soc,
            recipe,
            whole_compile_time,
        } = self.simulator;
        let deadline = Instant::now() + LEAST_PATIENCE + 10 * *whole_compile_time;
        let mut builder = match self.builder.take() {
            Some(builder) => builder,
            None => Builder::start(toolchain, soc, recipe, Some(deadline))?,
        };
        self.graphs += 1;
        let named = NamedPlan {
            name: format!("slice{}", self.graphs),
            model: 0,
            plan: plan.clone(),
        };
        let Ok(figures) = builder.compile(vec![named]) else {
            return Ok(None);
        };
        self.builder = Some(builder);
        Ok(figures[0].estimate.map(|estimate| estimate.cycles))
    }
}

/// An operator that seems to take less than its floor shows that the end of its feeders' slice was costly, which the
/// whole graph does not pay for. So they give that time back, as far as they have it.
fn settle_deficits(excess: &mut [f64], trials: &[Trial]) {
    for (index, trial) in trials.iter().enumerate().rev() {
        let deficit = -excess[index];
        if deficit <= 0.0 {
            continue;
        }
        excess[index] = 0.0;
        let available: f64 = trial.feeders.iter().map(|&feeder| excess[feeder].max(0.0)).sum();
        for &feeder in &trial.feeders {
            if excess[feeder] > 0.0 {
                excess[feeder] *= 1.0 - (deficit / available).min(1.0);
            }
        }
    }
}
