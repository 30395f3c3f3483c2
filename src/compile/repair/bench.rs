//! Builds excerpts of a graph, to run them on the emulator or to learn what they cost.

use std::{collections::BTreeSet, time::Instant};

use hexlift_compiler::Excerpt;
use hexlift_diag::Result;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;

use super::fault::{Suspect, is_fault};
use crate::{
    parallel,
    profile::TIMED_CHIP,
    stages::{Builder, NamedPlan, Recipe, ScratchBuild, tensors},
    toolchain::{Toolchain, worker::protocol::Figures},
};

pub(super) enum Verdict {
    Sound,
    /// These regions of the excerpt are not computed as planned.
    Miscompiled(BTreeSet<usize>),
    /// Qualcomm's compiler refused it, hung or crashed, or the emulator crashed.
    Broken,
    /// The time is up, or the excerpt cannot be judged.
    Unknown,
}

/// The cheapest sorts first. An operator that the simulation has no cost for may hide any time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cost {
    uncosted_ops: u64,
    microseconds: u64,
    traffic_bytes: u64,
}

impl Cost {
    /// That of a plan that does not compile for the timed chip.
    const UNKNOWN: Self = Self::untimed(usize::MAX);

    const fn untimed(operators: usize) -> Self {
        Self {
            uncosted_ops: operators as u64,
            microseconds: 0,
            traffic_bytes: 0,
        }
    }

    fn of(Figures { estimate, traffic }: Figures) -> Self {
        Self {
            uncosted_ops: estimate.map_or(0, |estimate| estimate.uncosted_ops),
            microseconds: estimate.map_or(0, |estimate| estimate.microseconds),
            traffic_bytes: traffic.map_or(0, |traffic| traffic.total_bytes()),
        }
    }
}

pub(super) struct Bench<'a> {
    pub toolchain: &'a Toolchain,
    pub deadline: Instant,
    soc: &'static Soc,
    /// It has only what Qualcomm's compiler is told.
    settings: Recipe,
    job_count: usize,
}

impl<'a> Bench<'a> {
    pub fn new(toolchain: &'a Toolchain, suspect: &Suspect, recipe: &Recipe, deadline: Instant) -> Self {
        let mut settings = Recipe::default();
        settings.choices.optimization_level = recipe.choices.optimization_level;
        Self {
            toolchain,
            deadline,
            soc: suspect.soc,
            settings,
            job_count: parallel::count(suspect.weight_bytes),
        }
    }

    pub fn has_time(&self) -> bool {
        Instant::now() < self.deadline
    }

    fn start_compiler(&self, soc: &Soc) -> Result<Builder> {
        Ok(Builder::start(self.toolchain, soc, &self.settings, Some(self.deadline))?.stopping_hangs())
    }

    pub fn judge(&self, excerpt: &Excerpt) -> Verdict {
        let plan = excerpt.program().lower();
        if !self.has_time() || !plan.refusals.is_empty() {
            return Verdict::Unknown;
        }
        let names = plan.inputs.iter().map(|(port, _)| port.name.clone());
        let named = |inputs: &Vec<Tensor>| names.clone().zip(inputs.iter().cloned()).collect();
        let samples = Vec::from_iter(excerpt.samples().iter().map(named));
        let outputs = self
            .start_compiler(self.soc)
            .and_then(|builder| ScratchBuild::by(builder, self.toolchain, plan))
            .and_then(|build| build.run(self.toolchain, &samples, None));
        match outputs {
            Ok(outputs) => match excerpt.miscompiled_regions(&Vec::from_iter(outputs.into_iter().map(tensors))) {
                Some(regions) if regions.is_empty() => Verdict::Sound,
                Some(regions) => Verdict::Miscompiled(regions),
                None => Verdict::Unknown,
            },
            Err(error) if is_fault(error.code()) => Verdict::Broken,
            Err(_) => Verdict::Unknown,
        }
    }

    pub fn shows_fault(&self, excerpt: &Excerpt) -> bool {
        matches!(self.judge(excerpt), Verdict::Miscompiled(_) | Verdict::Broken)
    }

    pub fn is_sound(&self, excerpt: &Excerpt) -> bool {
        matches!(self.judge(excerpt), Verdict::Sound)
    }

    /// What `test` makes of the first item that it accepts. Several are tried at once, which does not change the result.
    pub fn first<T: Send, R: Send>(&self, items: Vec<T>, test: impl Fn(T) -> Option<R> + Sync) -> Option<R> {
        // The queue ends at the first job that returns an error, which here is a find.
        parallel::run(items, self.job_count, |item| test(item).map_or(Ok(()), Err)).err()
    }

    /// One for each excerpt. They share a worker for as long as it lives, since loading the compiler takes the longest.
    pub fn costs(&self, excerpts: &[&Excerpt]) -> Vec<Cost> {
        /// The compiler's time grows with the square of the operators, of which one unrolled loop makes thousands.
        const MOST_TIMED_OPERATORS: usize = 1000;
        let plans = Vec::from_iter(excerpts.iter().map(|excerpt| excerpt.program().lower()));
        if plans.iter().any(|plan| plan.nodes.len() > MOST_TIMED_OPERATORS) {
            return plans.iter().map(|plan| Cost::untimed(plan.nodes.len())).collect();
        }
        let soc = Soc::find(TIMED_CHIP).unwrap_or(self.soc);
        let mut alive = None;
        let mut costs = Vec::new();
        for (index, plan) in plans.into_iter().enumerate() {
            let plan = NamedPlan {
                name: format!("excerpt{index}"),
                model: 0,
                plan,
            };
            let mut builder = alive.take().or_else(|| self.start_compiler(soc).ok());
            let figures = builder.as_mut().and_then(|builder| builder.compile(vec![plan]).ok());
            if figures.is_some() {
                alive = builder;
            }
            costs.push(figures.map_or(Cost::UNKNOWN, |figures| Cost::of(figures[0])));
        }
        costs
    }
}
