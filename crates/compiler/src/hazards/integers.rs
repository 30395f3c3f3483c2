//! Integers that pass through fp16, which holds every one only up to 2048, and none beyond 65504.

use std::collections::{HashMap, HashSet};

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Unary},
};
use hexlift_tensor::{DType, FP16_MAX};

use super::{Context, Hazard, ranges::Ranges};
use crate::passes::canonicalize::precise::embedded_timestep;

const LARGEST_EXACT: f64 = 2048.0;
/// Generated floats stay below this, so a remainder by it never wraps around.
const BEYOND_SAMPLES: f64 = 4.0;

/// One hazard for each float input that is embedded as a timestep or a position.
pub(super) fn find_float_timesteps(g: &mut Graph, values: &[Value]) -> Vec<Hazard> {
    let mut found = Vec::new();
    let mut inputs = HashSet::new();
    for &node in values {
        if let Some(input) = embedded_timestep(g, node).filter(|&input| inputs.insert(input)) {
            let reason = format!(
                "it embeds the float `{}` as a timestep or position, which fp16 rounds by up to 1/2048 of its size",
                g.origin(input).name
            );
            found.push(Hazard { node, reason });
        }
    }
    found
}

pub(super) fn find(context: &Context, ranges: &Ranges) -> Vec<Hazard> {
    let mut found = find_cast_integers(context, ranges);
    found.extend(find_float_inputs(context, ranges));
    found
}

/// Follows the floats that are made only of integers and constants.
fn find_cast_integers(context: &Context, ranges: &Ranges) -> Vec<Hazard> {
    let g = context.g;
    let mut found = Vec::new();
    // For each such float, the largest magnitude on the way to it.
    let mut peaks: HashMap<Value, f64> = HashMap::new();
    for &node in &context.values {
        let (Some(op), operands) = (g.op(node), g.operands(node)) else {
            continue;
        };
        let inherited = operands
            .iter()
            .filter_map(|operand| peaks.get(operand).copied())
            .reduce(f64::max);
        if let Some(peak) = inherited.filter(|&peak| peak > LARGEST_EXACT && needs_every_digit(op)) {
            let reason = format!("it needs every digit of integers up to {peak:.0}, and fp16 rounds those above 2048");
            found.push(Hazard { node, reason });
            continue;
        }
        let magnitude = ranges.get(node).magnitude();
        // Flags are left out, since they are scaled into masks.
        let begins = matches!(op, Op::Cast(_)) && g.dtype(operands[0]).is_integer() && magnitude > 1.0;
        let is_known = |operand: &Value| {
            peaks.contains_key(operand) || g.tensor(*operand).is_some() || !g.dtype(*operand).is_float()
        };
        let goes_on = inherited.is_some() && operands.iter().all(is_known) && !matches!(op, Op::Select(_));
        if !(begins || goes_on) || !g.dtype(node).is_float() || !magnitude.is_finite() {
            continue;
        }
        if magnitude <= FP16_MAX {
            peaks.insert(node, magnitude.max(inherited.unwrap_or(0.0)));
        } else if begins {
            let reason =
                "it makes floats of integers that nothing limits to fp16, which is exact to 2048 and ends at 65504";
            found.push(Hazard {
                node,
                reason: reason.to_owned(),
            });
        } else if !context.is_added_to_scores(node) {
            let reason = format!("it makes floats of up to {magnitude:.1e} from integers, and fp16 ends at 65504");
            found.push(Hazard { node, reason });
        }
    }
    found
}

/// Whether an error of one in an operand can change the result entirely.
fn needs_every_digit(op: &Op) -> bool {
    match op {
        Op::Binary(binary) => matches!(binary, Binary::Equal | Binary::Mod | Binary::NotEqual | Binary::Rem),
        Op::Cast(cast) => cast.0.is_integer(),
        Op::Unary(unary) => matches!(
            unary,
            Unary::Ceil | Unary::Cos | Unary::Floor | Unary::Round | Unary::Sin
        ),
        _ => false,
    }
}

/// Float inputs that the model uses as it would large integers.
fn find_float_inputs(context: &Context, ranges: &Ranges) -> Vec<Hazard> {
    let g = context.g;
    let mut found = Vec::new();
    // For each value that only copies such an input, the input.
    let mut inputs: HashMap<Value, Value> = HashMap::new();
    for &node in &context.values {
        if context.is_data_input(node) && g.dtype(node) == DType::Float32 {
            inputs.insert(node, node);
        }
        let (Some(op), operands) = (g.op(node), g.operands(node)) else {
            continue;
        };
        let Some(&input) = inputs.get(&operands[0]) else {
            continue;
        };
        let is_models_own = matches!(g.origin(node).op_type.as_str(), "Cast" | "CastLike" | "Mod");
        let is_large = match op {
            Op::Cast(cast) => cast.0.is_integer() && ranges.get(node).magnitude() > LARGEST_EXACT,
            Op::Binary(Binary::Mod | Binary::Rem) => {
                g.uniform(operands[1]).is_some_and(|divisor| divisor >= BEYOND_SAMPLES)
            }
            _ => false,
        };
        if is_large && is_models_own {
            let name = &g.origin(input).name;
            let reason = format!("it needs every digit of the float `{name}`, and fp16 rounds integers above 2048");
            found.push(Hazard { node, reason });
        } else if op.only_moves_data() {
            inputs.insert(node, input);
        }
    }
    found
}
