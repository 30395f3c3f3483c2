//! A floor or epsilon below fp16's range. It shows that the model expects values so small, and a logarithm, a quotient
//! or a root then magnifies what fp16 has lost of them.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Op, Reduction, Unary},
};
use hexlift_tensor::{DType, FP16_SMALLEST_NORMAL};

use super::{Context, Hazard, ranges::Ranges};

/// The workaround for the root of a sum of squares keeps an epsilon from here up.
const SMALLEST_GUARDED_EPSILON: f64 = 0.99e-8;

/// How a value comes near zero.
#[derive(Clone, Copy, Default)]
struct Smallness {
    /// Whether it shrinks with an input, as the spectrum of quiet audio does.
    fades: bool,
    /// Whether it fades as a square does, and so leaves fp16 long before the input.
    is_square: bool,
    /// Whether it is the root of such a square, which has lost what the square lost.
    is_root: bool,
    /// Whether it pools many values that do not fade, as the length of an embedding does. That is not near zero.
    is_steady: bool,
    /// A floor under it that is too low for fp16.
    floor: Option<f64>,
}

impl Smallness {
    /// Below this, its values have lost digits.
    fn resolution(self) -> f64 {
        if self.is_root {
            FP16_SMALLEST_NORMAL.sqrt()
        } else {
            FP16_SMALLEST_NORMAL
        }
    }
}

pub(super) fn find(context: &Context, ranges: &Ranges) -> Vec<Hazard> {
    let g = context.g;
    let mut found = Vec::new();
    let mut known = vec![Smallness::default(); g.size()];
    for &node in context.values.iter().filter(|&&value| g.dtype(value).is_float()) {
        let Some(op) = g.op(node) else {
            known[node.index()].fades = context.is_data_input(node);
            continue;
        };
        match reason_against(g, node, op, &known, ranges) {
            Some(reason) => found.push(Hazard { node, reason }),
            None => known[node.index()] = smallness(g, node, op, &known, ranges),
        }
    }
    found
}

fn reason_against(g: &Graph, node: Value, op: &Op, known: &[Smallness], ranges: &Ranges) -> Option<String> {
    let operands = g.operands(node);
    let (operand, what) = match op {
        Op::Binary(Binary::Div) => (operands[1], "divisor"),
        Op::Binary(Binary::Pow) if ranges.get(operands[1]).low < 1.0 => (operands[0], "base"),
        Op::Unary(Unary::Log) => (operands[0], "argument"),
        Op::Unary(Unary::Sqrt) if !is_guarded_length(g, operands[0]) => (operands[0], "argument"),
        _ => return None,
    };
    let small = known[operand.index()];
    let is_log = *op == Unary::Log.into();
    // A model in float16 loses the same digits on the CPU.
    if g.dtype(node) == DType::Float16 || ranges.get(operand).low >= small.resolution() {
        return None;
    }
    let resolution = small.resolution();
    match small.floor {
        Some(floor) if is_log || !small.is_steady => Some(format!(
            "its {what} has a floor of {floor:.0e}, and fp16 loses what lies below {resolution:.0e}"
        )),
        None if is_log && (small.is_square || small.is_root) => Some(format!(
            "its {what} is made of squares and has no floor, and fp16 loses what lies below {resolution:.0e}"
        )),
        _ => None,
    }
}

/// Whether it is a sum or mean of squares with an epsilon that the workaround for its root keeps.
fn is_guarded_length(g: &Graph, radicand: Value) -> bool {
    let (Some(Op::Binary(Binary::Add)), &[total, epsilon]) = (g.op(radicand), g.operands(radicand)) else {
        return false;
    };
    g.uniform(epsilon)
        .is_some_and(|epsilon| epsilon >= SMALLEST_GUARDED_EPSILON)
        && is_sum_of_squares(g, total)
}

fn is_sum_of_squares(g: &Graph, value: Value) -> bool {
    let unreshaped = |x: Value| {
        if matches!(g.op(x), Some(Op::Reshape(_))) {
            g.operands(x)[0]
        } else {
            x
        }
    };
    let total = unreshaped(value);
    let (Some(Op::Reduce(reduce)), &[terms]) = (g.op(total), g.operands(total)) else {
        return false;
    };
    let (Some(Op::Binary(Binary::Mul)), &[a, b]) = (g.op(unreshaped(terms)), g.operands(unreshaped(terms))) else {
        return false;
    };
    a == b && matches!(reduce.kind, Reduction::Mean | Reduction::Sum)
}

fn smallness(g: &Graph, node: Value, op: &Op, known: &[Smallness], ranges: &Ranges) -> Smallness {
    let operands = g.operands(node);
    let operand = |index: usize| known[operands[index].index()];
    let is_constant = |index: usize| g.tensor(operands[index]).is_some();
    let first = operand(0);
    // A constant that is added or chosen lifts a value, unless it is zero or too small to count.
    let lifted = |small: Smallness, lift: f64| match lift {
        0.0 => small,
        _ if lift < small.resolution() => Smallness {
            floor: Some(lift),
            ..small
        },
        _ => Smallness {
            is_steady: small.is_steady,
            ..Smallness::default()
        },
    };
    let lift_of = |index: usize| ranges.get(operands[index]).magnitude();
    match op {
        Op::Cast(_) if g.dtype(operands[0]).is_integer() => Smallness {
            fades: ranges.get(node).magnitude() > 1.0,
            ..Smallness::default()
        },
        Op::Unary(Unary::Clip(low, _)) => lifted(first, low.0.max(0.0).into()),
        Op::Binary(Binary::Add | Binary::Max) if is_constant(1) => lifted(first, lift_of(1)),
        Op::Select(_) if is_constant(1) => lifted(operand(2), lift_of(1)),
        Op::Select(_) if is_constant(2) => lifted(operand(1), lift_of(2)),
        Op::Select(_) => either(operand(1), operand(2)),
        Op::Concat(_) => (1..operands.len()).map(operand).fold(first, either),
        Op::Binary(Binary::Add | Binary::Max | Binary::Sub) => {
            let second = operand(1);
            let both = either(first, second);
            if first.fades && second.fades {
                both
            } else {
                Smallness {
                    is_steady: first.is_steady || second.is_steady,
                    floor: both.floor,
                    ..Smallness::default()
                }
            }
        }
        Op::Binary(Binary::Div | Binary::Min | Binary::Mul | Binary::PRelu) | Op::MatMul(_) if is_constant(1) => first,
        Op::Binary(Binary::Mul) | Op::MatMul(_) => {
            let second = operand(1);
            let both = either(first, second);
            let is_steady = both.is_steady || (!both.fades && matches!(op, Op::MatMul(_)));
            Smallness {
                is_square: both.is_square || (first.fades && second.fades),
                is_steady,
                ..both
            }
        }
        Op::Binary(Binary::Pow) if ranges.get(operands[1]).low > 0.0 => Smallness {
            is_square: first.is_square || (first.fades && lift_of(1) > 1.0),
            ..first
        },
        Op::Unary(Unary::Sqrt) if is_guarded_length(g, operands[0]) => Smallness {
            is_steady: true,
            ..Smallness::default()
        },
        // The workaround for a norm keeps its squares in range.
        Op::Unary(Unary::Sqrt) => Smallness {
            is_square: false,
            is_root: first.is_square && !is_sum_of_squares(g, operands[0]),
            ..first
        },
        Op::CumSum(_) | Op::Pool(_) | Op::Reduce(_) => Smallness {
            is_steady: !first.fades,
            ..first
        },
        Op::Conv(_) | Op::ConvTranspose(_) if is_constant(2) => lifted(first, lift_of(2)),
        Op::Unary(Unary::Abs | Unary::Elu(_) | Unary::Gelu | Unary::GeluTanh | Unary::Neg | Unary::Tanh) => first,
        Op::Cast(_) | Op::Pad(_) | Op::Resize(_) => first,
        _ if op.only_selects() => first,
        _ => Smallness::default(),
    }
}

/// The smallness of a value that has elements like those of both.
fn either(a: Smallness, b: Smallness) -> Smallness {
    Smallness {
        fades: a.fades || b.fades,
        is_square: a.is_square || b.is_square,
        is_root: a.is_root || b.is_root,
        is_steady: a.is_steady && b.is_steady,
        floor: a.floor.or(b.floor),
    }
}
