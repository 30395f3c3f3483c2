//! The errata that depend on the number format or on what the compiler fuses, whose workarounds edit the plan.
//!
//! Such a workaround computes the same values from the same encodings, so neither the simulation nor a saved encodings
//! file knows of it.

mod activations;
mod conversions;
mod editor;
mod layers;
mod lookup;
mod movement;
mod norms;
mod windows;

use std::collections::HashSet;

pub(super) use self::editor::Edit;
pub(crate) use self::windows::HIDDEN_SEAM;
use super::{Erratum, Workaround};
use crate::{
    htp::plan::{Plan, Role},
    rewrite::PassOptions,
};

/// In the order in which they are applied. Each sees what the earlier ones emitted.
pub(super) const ERRATA: &[&[Erratum]] = &[
    layers::ERRATA,
    windows::ERRATA,
    activations::ERRATA,
    norms::ERRATA,
    movement::ERRATA,
    conversions::ERRATA,
];

/// Applies the workarounds that the target needs, but for those that are switched off.
pub(crate) fn work_around(mut plan: Plan, options: &PassOptions) -> Plan {
    if !plan.refusals.is_empty() {
        return plan;
    }
    let has_split_tables = editor::apply(&mut plan, lookup::look_up_bytes);
    for erratum in ERRATA.iter().copied().flatten() {
        if let Workaround::Plan(edit) | Workaround::Both(_, edit) = erratum.workaround
            && erratum.applies(options)
            && editor::apply(&mut plan, edit)
        {
            plan.workarounds.push(erratum.name);
        }
    }
    if has_split_tables || !plan.workarounds.is_empty() {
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
        if node
            .outputs
            .iter()
            .any(|output| read.contains(output) || plan.tensors[*output].role == Role::Output)
        {
            read.extend(node.inputs.iter().chain(&node.outputs).copied());
        }
    }
    plan.nodes.retain(|node| read.contains(&node.outputs[0]));
}
