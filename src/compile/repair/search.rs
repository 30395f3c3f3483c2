//! Narrows one fault to a few nodes, finds the cheapest remedy for them, and the other places that need it.

use hexlift_compiler::{Excerpt, ExcerptNode, Remedy};

use super::{
    bench::{Bench, Verdict},
    fault::Suspect,
    shrink::shorter_runs,
};
use crate::{compile::driver::Driver, stages::Recipe};

/// A graph of up to this many nodes is narrowed only if no remedy cures it whole.
const FEW_NODES: usize = 6;

pub(super) enum Diagnosis {
    Cured {
        remedy: Remedy,
        nodes: Vec<String>,
    },
    /// The smallest excerpt that was seen to have the fault.
    Incurable(Box<Excerpt>),
}

/// A remedy at some nodes, and the excerpt with it.
struct Treatment {
    remedy: Remedy,
    sites: Vec<String>,
    excerpt: Excerpt,
}

pub(super) struct Search<'a> {
    pub driver: Driver<'a>,
    pub bench: Bench<'a>,
    pub suspect: &'a Suspect,
    pub recipe: &'a Recipe,
    /// The suspect's graph, which has the fault.
    pub whole: Excerpt,
}

fn names(nodes: &[ExcerptNode]) -> Vec<String> {
    nodes.iter().map(|node| node.origin.name.clone()).collect()
}

impl Search<'_> {
    pub fn run(&self) -> Diagnosis {
        let count = self.whole.nodes().len();
        if count <= FEW_NODES
            && let Some(Treatment { remedy, sites, .. }) = self.cure(&self.whole)
        {
            return Diagnosis::Cured { remedy, nodes: sites };
        }
        let narrowest = self.narrow();
        let is_tried = count <= FEW_NODES && narrowest.nodes().len() == count;
        let cure = if is_tried { None } else { self.cure(&narrowest) };
        let Some(cure) = cure else {
            return Diagnosis::Incurable(narrowest.into());
        };
        let Treatment { remedy, mut sites, .. } = self.cheapest_at_its_sites(&narrowest, cure);
        sites.extend(self.sites_elsewhere(&narrowest, remedy, &sites));
        Diagnosis::Cured { remedy, nodes: sites }
    }

    /// A run of nodes that has the fault by itself, and of which no shorter one was seen to.
    fn narrow(&self) -> Excerpt {
        let mut faulty = self.whole.clone();
        loop {
            let nodes = names(&faulty.nodes());
            self.driver
                .begin(&format!("Narrowing the fault down, from {} node(s)", nodes.len()));
            let shorter = self.bench.first(shorter_runs(nodes.len()), |run| {
                let part = faulty.cut(&[nodes[run].to_vec()]).ok()?;
                self.bench.shows_fault(&part).then_some(part)
            });
            match shorter {
                Some(part) => faulty = part,
                None => return faulty,
            }
        }
    }

    /// The cheapest remedy that makes an excerpt sound, taken back from the nodes that do not need it.
    fn cure(&self, faulty: &Excerpt) -> Option<Treatment> {
        let treat_all = |remedy| self.treat(faulty, remedy, faulty.sites(remedy));
        let treatments = Vec::from_iter(Remedy::ALL.into_iter().filter_map(treat_all));
        self.driver.begin(&format!("Trying {} remedies", treatments.len()));
        let mut cure = self.first_sound(self.cheapest_first(treatments))?;
        while let Some(smaller) = self.bench.first(shorter_runs(cure.sites.len()), |run| {
            let treatment = self.treat(faulty, cure.remedy, cure.sites[run].to_vec())?;
            self.bench.is_sound(&treatment.excerpt).then_some(treatment)
        }) {
            cure = smaller;
        }
        Some(cure)
    }

    /// A remedy that was dear at all the nodes may be cheap at the few that matter. That counts in a large model,
    /// where it may be needed many times.
    fn cheapest_at_its_sites(&self, faulty: &Excerpt, cure: Treatment) -> Treatment {
        if faulty.sites(cure.remedy) == cure.sites {
            return cure;
        }
        let treat_there = |remedy| {
            let mut sites = faulty.sites(remedy);
            sites.retain(|site| cure.sites.contains(site));
            self.treat(faulty, remedy, sites)
        };
        let mut cheaper = self.cheapest_first(Remedy::ALL.into_iter().filter_map(treat_there).collect());
        let own_rank = cheaper.iter().position(|other| other.remedy == cure.remedy);
        cheaper.truncate(own_rank.unwrap_or(0));
        self.first_sound(cheaper).unwrap_or(cure)
    }

    fn cheapest_first(&self, treatments: Vec<Treatment>) -> Vec<Treatment> {
        let excerpts = Vec::from_iter(treatments.iter().map(|treatment| &treatment.excerpt));
        let mut ranked = Vec::from_iter(self.bench.costs(&excerpts).into_iter().zip(treatments));
        ranked.sort_by_key(|&(cost, _)| cost);
        ranked.into_iter().map(|(_, treatment)| treatment).collect()
    }

    fn first_sound(&self, treatments: Vec<Treatment>) -> Option<Treatment> {
        let if_sound = |treatment: Treatment| self.bench.is_sound(&treatment.excerpt).then_some(treatment);
        self.bench.first(treatments, if_sound)
    }

    fn treat(&self, faulty: &Excerpt, remedy: Remedy, sites: Vec<String>) -> Option<Treatment> {
        if sites.is_empty() || !self.bench.has_time() {
            return None;
        }
        let excerpt = if remedy.rewrites_graph() {
            let mut options = self.recipe.pass_options(self.driver.target(self.suspect.soc).ok()?);
            options.repairs.entry(remedy).or_default().extend(sites.iter().cloned());
            let program = self.suspect.graph.optimize(options).in_fp16();
            program.optimized().check_whole().ok()?;
            let rewritten = Excerpt::whole(program, self.whole.samples().to_vec());
            rewritten.cut(&[names(&faulty.nodes())]).ok()?
        } else {
            faulty.with_remedy(remedy, &sites)
        };
        Some(Treatment { remedy, sites, excerpt })
    }

    /// A model repeats its blocks, and so their faults. Other runs of the same operators are built side by side, and
    /// those that go wrong get the remedy at the same places.
    fn sites_elsewhere(&self, faulty: &Excerpt, remedy: Remedy, sites: &[String]) -> Vec<String> {
        let pattern = faulty.nodes();
        let is_alike = |(own, other): (&ExcerptNode, &ExcerptNode)| {
            own.origin.op_type == other.origin.op_type && own.precision == other.precision
        };
        let nodes = self.whole.nodes();
        let runs = nodes.windows(pattern.len().max(1));
        let mut alike = Vec::from_iter(runs.filter(|run| pattern.iter().zip(*run).all(is_alike)).map(names));
        let pattern = names(&pattern);
        alike.retain(|run| *run != pattern);
        if alike.is_empty() {
            return Vec::new();
        }

        self.driver
            .begin(&format!("Looking for the fault in {} similar place(s)", alike.len()));
        let possible = self.whole.sites(remedy);
        let mut found = Vec::new();
        for run in self.faulty_among(&alike) {
            let places = (0..pattern.len()).filter(|&place| sites.contains(&pattern[place]));
            found.extend(places.map(|place| run[place].clone()));
        }
        found.retain(|name| possible.contains(name));
        found
    }

    fn faulty_among<'r>(&self, runs: &'r [Vec<String>]) -> Vec<&'r Vec<String>> {
        match self.whole.cut(runs).map(|excerpt| self.bench.judge(&excerpt)) {
            Ok(Verdict::Miscompiled(regions)) => regions.into_iter().map(|region| &runs[region]).collect(),
            Ok(Verdict::Broken) if runs.len() == 1 => vec![&runs[0]],
            Ok(Verdict::Broken) => {
                let halves = runs.chunks(runs.len().div_ceil(2));
                halves.flat_map(|half| self.faulty_among(half)).collect()
            }
            Ok(Verdict::Sound | Verdict::Unknown) | Err(_) => Vec::new(),
        }
    }
}
