//! Works out from the graph what values each input may take, so that generated inputs are valid.

use std::collections::{HashMap, HashSet};

use crate::{
    graph::Graph,
    ops::{Binary, Op, Unary},
    value::Value,
};

/// How a model uses an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputRole {
    /// It indexes a table, as token ids do.
    Index {
        /// The valid indices are those below this.
        count: usize,
    },
    /// It is one where a position counts, and zero where it is padding.
    KeepMask,
    /// It is added to attention scores: zero where a position counts, and very negative elsewhere.
    AdditiveMask,
    /// It is a divisor, or its root or logarithm is taken.
    Positive,
    /// It is an integer that is only cast to a float or hashed, as a timestep is, so that any value is valid.
    Count,
    /// Nothing is known.
    Data,
}

/// The role of each of the graph's inputs, in order.
pub fn input_roles(g: &Graph) -> Vec<InputRole> {
    let roles = demanded_roles(g, |_| true);
    let counts = counts(g);
    let role = |(name, value): &(String, Value)| match (roles.get(value), names_a_mask(name)) {
        (Some(InputRole::AdditiveMask), true) if g.dtype(*value).is_float() => InputRole::AdditiveMask,
        (_, true) => InputRole::KeepMask,
        (Some(InputRole::AdditiveMask) | None, false) if counts.contains(value) => InputRole::Count,
        (Some(InputRole::AdditiveMask) | None, false) => InputRole::Data,
        (Some(role), false) => *role,
    };
    g.inputs().iter().map(role).collect()
}

/// Whether an input with this name is taken to be an attention mask.
pub fn names_a_mask(name: &str) -> bool {
    name.to_lowercase().contains("mask")
}

/// What the users of each value ask of it. Only the nodes that `is_included` accepts ask anything.
pub fn demanded_roles(g: &Graph, is_included: impl Fn(Value) -> bool) -> HashMap<Value, InputRole> {
    // Each user's demand is handed back towards the inputs, so users come first.
    let mut roles: HashMap<Value, InputRole> = HashMap::new();
    for (value, _) in g.live().into_iter().rev() {
        let Some(op) = g.op(value) else { continue };
        if !is_included(value) {
            continue;
        }
        for (operand, role) in demands(g, op, g.operands(value), roles.get(&value).copied()) {
            roles
                .entry(operand)
                .and_modify(|known| *known = stricter(*known, role))
                .or_insert(role);
        }
    }
    roles
}

/// The integers that lead to a cast to float or to a remainder, and to nothing that could limit them.
fn counts(g: &Graph) -> HashSet<Value> {
    let mut counted = HashSet::new();
    let mut limited = HashSet::new();
    for (value, _) in g.live().into_iter().rev() {
        let (Some(op), operands) = (g.op(value), g.operands(value)) else {
            continue;
        };
        // Other operators that are imported as casts and remainders may have limits of their own.
        let is_models_own = matches!(g.origin(value).op_type.as_str(), "Cast" | "CastLike" | "Mod");
        let takes_any = match op {
            Op::Cast(cast) => is_models_own && cast.0.is_float(),
            Op::Binary(Binary::Mod | Binary::Rem) => is_models_own && g.tensor(operands[1]).is_some(),
            _ => false,
        };
        let passes_on = match op {
            Op::Binary(Binary::Add | Binary::BitXor | Binary::Mul | Binary::Sub) => true,
            Op::Binary(Binary::BitAnd | Binary::Div | Binary::Max | Binary::Min) => g.tensor(operands[1]).is_some(),
            Op::Gather(_) => g.tensor(operands[1]).is_some(),
            _ => op.only_moves_data() || matches!(op, Op::Cast(_) | Op::Concat(_) | Op::Reduce(_)),
        };
        for &operand in operands.iter().filter(|&&operand| g.dtype(operand).is_integer()) {
            if takes_any || counted.contains(&value) {
                counted.insert(operand);
            }
            if !takes_any && (!passes_on || !g.dtype(value).is_integer() || limited.contains(&value)) {
                limited.insert(operand);
            }
        }
    }
    &counted - &limited
}

fn stricter(a: InputRole, b: InputRole) -> InputRole {
    match (a, b) {
        (InputRole::Index { count: a }, InputRole::Index { count: b }) => InputRole::Index { count: a.min(b) },
        (_, InputRole::Index { .. }) => b,
        _ => a,
    }
}

/// What an operator asks of its operands, given what is asked of its result.
fn demands(g: &Graph, op: &Op, operands: &[Value], asked: Option<InputRole>) -> Vec<(Value, InputRole)> {
    let first = operands[0];
    let largest_constant = || {
        g.tensor(*operands.get(1)?)
            .map(|tensor| tensor.largest_magnitude() as usize)
    };
    let all = |values: &[Value], role: InputRole| values.iter().map(|&value| (value, role)).collect();
    let mut demands = match (op, asked) {
        (Op::Unary(Unary::Log | Unary::Sqrt), _) => vec![(first, InputRole::Positive)],
        (Op::Binary(Binary::Pow), _)
            if g.uniform(operands[1])
                .is_none_or(|power| power < 0.0 || power.fract() != 0.0) =>
        {
            vec![(first, InputRole::Positive)]
        }
        (Op::Binary(Binary::Div), _) => vec![(operands[1], InputRole::Positive)],
        (Op::Softmax(_), _) => vec![(first, InputRole::AdditiveMask)],
        (Op::Cast(cast), _) if cast.0 == hexlift_tensor::DType::Bool => vec![(first, InputRole::KeepMask)],
        (Op::Binary(Binary::Add), Some(InputRole::AdditiveMask)) => all(operands, InputRole::AdditiveMask),
        (Op::Binary(Binary::Add), Some(InputRole::Index { count })) => {
            let count = count.saturating_sub(largest_constant().unwrap_or(0));
            // The branch that resolves negative indices adds the whole count, and asks for nothing.
            if count > 0 {
                all(operands, InputRole::Index { count })
            } else {
                Vec::new()
            }
        }
        (Op::Binary(Binary::Mul), Some(InputRole::Index { count })) => {
            Vec::from_iter(largest_constant().map(|factor| {
                (
                    first,
                    InputRole::Index {
                        count: count.div_ceil(factor.max(1)),
                    },
                )
            }))
        }
        (Op::Select(_), Some(role)) => all(&operands[1..], role),
        (Op::Concat(_) | Op::Cast(_), Some(role)) => all(operands, role),
        (_, Some(role)) if op.only_moves_data() => vec![(first, role)],
        _ => Vec::new(),
    };
    if let Op::Gather(gather) = op {
        demands.push((
            operands[1],
            InputRole::Index {
                count: g.ty(first).shape[gather.axis],
            },
        ));
    }
    demands
}
