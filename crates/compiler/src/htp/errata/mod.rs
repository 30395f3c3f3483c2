//! The faults of Qualcomm's compiler, each with its workaround: valid graphs that it gets wrong, crashes on or refuses.
//!
//! `src/selftest/errata.txt`, in the root crate, has a reproducer for each.

pub(crate) mod encodings;
pub(crate) mod graph;
mod plan;

use hexlift_target::SdkVersion;

pub(crate) use self::plan::{HIDDEN_SEAM, work_around};
use crate::{
    htp::editor::Edit,
    rewrite::{Affected, PassOptions, Rule, RuleFn},
};

const QAIRT_2_51: SdkVersion = SdkVersion::new(2, 51, 0);

/// A fault of Qualcomm's compiler.
#[derive(Clone, Copy)]
pub struct Erratum {
    /// Its name, which is also that of its case in the self-test.
    pub name: &'static str,
    /// What goes wrong.
    pub fault: &'static str,
    /// What hexlift emits in its place.
    pub remedy: &'static str,
    /// The SDK releases and the architectures that have it.
    pub affects: Affected,
    workaround: Workaround,
}

#[derive(Clone, Copy)]
enum Workaround {
    /// A rule, which the pipeline lists. What it adds is calibrated and simulated like any other node.
    Graph(RuleFn),
    /// The quantizer asks whether the erratum applies, where it picks an encoding.
    Quantizer,
    /// Lowering asks whether the erratum applies, where it picks an operator.
    Lowering,
    /// An edit of the plan, where each tensor's encoding is known.
    Plan(Edit),
    /// A rule, and an edit of the plan for the cases that the rule cannot see.
    Both(RuleFn, Edit),
}

impl Erratum {
    /// Whether the target has it and its workaround is not switched off.
    pub(crate) fn applies(&self, options: &PassOptions) -> bool {
        self.affects.includes(&options.target) && !options.disabled.contains(self.name)
    }

    /// The workaround as a rule, for the pipeline's table.
    pub(crate) const fn rule(&self) -> Rule {
        let (Workaround::Graph(apply) | Workaround::Both(apply, _)) = self.workaround else {
            panic!("its workaround is no rule")
        };
        Rule {
            affects: Some(self.affects),
            ..Rule::required(self.name, apply)
        }
    }
}

/// All of them: first those that are worked around in the graph, then by encodings, then in the plan.
pub fn errata() -> impl Iterator<Item = &'static Erratum> {
    graph::ERRATA
        .iter()
        .chain([&encodings::ERRATA])
        .chain(plan::ERRATA)
        .copied()
        .flatten()
}
