//! Applies [remedies](Remedy) at the nodes that the options name.
//!
//! Unlike an erratum's workaround, a remedy does not know what the fault is. It applies to every operator for which it
//! computes the same values, and a search finds out whether that helps.

pub(crate) mod forms;
mod fusion;
mod precision;
mod shapes;
mod windows;

use super::{
    editor::{self, Edit},
    plan::Plan,
};
use crate::rewrite::{Miss::NoMatch, PassOptions, Remedy, require};

/// `None` if the remedy is no edit of the plan, or not for this target.
fn edit_for(remedy: Remedy, options: &PassOptions) -> Option<Edit> {
    Some(match remedy {
        Remedy::UnitProduct => fusion::multiply_by_one,
        Remedy::Barrier => fusion::copy_operands,
        Remedy::MergedAxes => shapes::merge_axes,
        Remedy::SpareElement => shapes::add_spare_element,
        Remedy::Pieces => shapes::compute_in_pieces,
        Remedy::ExplicitPadding => windows::pad_first,
        Remedy::SwappedAxes => shapes::swap_axes,
        Remedy::UnitStride => windows::stride_afterwards,
        Remedy::SixteenBits => precision::compute_in_16_bits,
        Remedy::Fp16 if options.target.soc.is_none_or(|soc| soc.fp16) => precision::compute_in_fp16,
        Remedy::Fp16 | Remedy::ReducedArgument | Remedy::Decomposed => return None,
    })
}

/// The errata's workarounds follow this, and so cover the nodes that it adds.
pub(crate) fn repair(mut plan: Plan, options: &PassOptions) -> Plan {
    if options.repairs.is_empty() || !plan.refusals.is_empty() {
        return plan;
    }
    // The copies come last, since they go between the nodes that the other remedies make.
    for (&remedy, names) in options.repairs.iter().rev() {
        let Some(edit) = edit_for(remedy, options) else {
            continue;
        };
        let mut repaired = Vec::new();
        editor::apply(&mut plan, |e, node| {
            require(names.contains(&node.origin.name))?;
            // A remedy that cannot be built for a node is not for it.
            let result = edit(e, node).map_err(|_| NoMatch)?;
            repaired.push(node.origin.name.clone());
            Ok(result)
        });
        if !repaired.is_empty() {
            plan.repairs.insert(remedy, repaired.into_iter().collect());
        }
    }
    editor::tidy(&mut plan);
    plan
}
