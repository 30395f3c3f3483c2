//! Faults of Qualcomm's compiler that depend on the number format or on what it fuses, each with its workaround.
//!
//! They are applied to the plan, where each tensor's encoding is known. A workaround computes the same values from the
//! same encodings, so neither the simulation nor a saved encodings file knows of it.

mod activations;
mod conversions;
mod editor;
mod layers;
mod movement;
mod norms;
mod windows;

use std::collections::{BTreeSet, HashSet};

use self::editor::{Workaround, sweep};
use crate::htp::plan::{Plan, Role};

/// A fault of Qualcomm's compiler.
#[derive(Clone, Copy)]
pub struct Erratum {
    /// Its name, which is also that of its case in the self-test.
    pub name: &'static str,
    /// What goes wrong.
    pub fault: &'static str,
    /// What hexlift emits in its place.
    pub remedy: &'static str,
    workaround: Workaround,
}

/// All of them, in the order in which they are applied. Each sees what the earlier ones emitted.
pub fn errata() -> impl Iterator<Item = &'static Erratum> {
    [layers::ERRATA, windows::ERRATA, activations::ERRATA, norms::ERRATA, movement::ERRATA, conversions::ERRATA]
        .into_iter()
        .flatten()
}

/// Applies the workarounds, but for those that are named.
pub(crate) fn work_around(mut plan: Plan, switched_off: &BTreeSet<String>) -> Plan {
    if !plan.refusals.is_empty() {
        return plan;
    }
    for erratum in errata().filter(|erratum| !switched_off.contains(erratum.name)) {
        if sweep(&mut plan, erratum.workaround) > 0 {
            plan.workarounds.push(erratum.name);
        }
    }
    if !plan.workarounds.is_empty() {
        drop_unread_nodes(&mut plan);
        // A node's name begins with its position, by which a log's line is traced to it.
        for (position, node) in plan.nodes.iter_mut().enumerate() {
            node.name = format!("n{position}_{}", node.name.split_once('_').map_or("", |(_, tail)| tail));
        }
    }
    plan
}

fn drop_unread_nodes(plan: &mut Plan) {
    let mut read = HashSet::new();
    for node in plan.nodes.iter().rev() {
        if node.outputs.iter().any(|output| read.contains(output) || plan.tensors[*output].role == Role::Output) {
            read.extend(node.inputs.iter().chain(&node.outputs).copied());
        }
    }
    plan.nodes.retain(|node| read.contains(&node.outputs[0]));
}
