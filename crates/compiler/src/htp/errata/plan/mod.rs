//! The errata that depend on the number format or on what the compiler fuses, whose workarounds edit the plan.
//!
//! Such a workaround computes the same values from the same encodings, so neither the simulation nor a saved encodings
//! file knows of it.

mod activations;
mod conversions;
mod dilation;
mod layers;
mod lookup;
mod movement;
mod norms;
mod windows;

pub(crate) use self::windows::HIDDEN_SEAM;
use super::{Erratum, Workaround};
use crate::{
    htp::{editor, plan::Plan},
    rewrite::PassOptions,
};

/// In the order in which they are applied. Each sees what the earlier ones emitted.
pub(super) const ERRATA: &[&[Erratum]] = &[
    dilation::ERRATA,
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
    let has_exposed_indices = options.disabled.contains(movement::NEXT_INDEX.name)
        && editor::apply(&mut plan, movement::expose_input_indices);
    for erratum in ERRATA.iter().copied().flatten() {
        if let Workaround::Plan(edit) | Workaround::Both(_, edit) = erratum.workaround
            && erratum.applies(options)
            && editor::apply(&mut plan, edit)
        {
            plan.workarounds.push(erratum.name);
        }
    }
    if has_split_tables || has_exposed_indices || !plan.workarounds.is_empty() {
        editor::tidy(&mut plan);
    }
    plan
}
