//! Faults in operators on integers, and in those that give positions.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Gather, Op, Reduce, Reduction, Unary},
    workload::LONGEST_AXIS,
};
use hexlift_tensor::DType;

use crate::{
    htp::{
        errata::{Erratum, QAIRT_2_51, Workaround},
        legalize::formulas,
    },
    rewrite::{Affected, Context, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[INTEGER_SUM, SHIFTING_DIVISION, INTEGER_LOOKUP, LONG_ARGMAX];

pub(crate) const INTEGER_SUM: Erratum = Erratum {
    name: "integer-sum",
    fault: "Sums of integers go through float32",
    remedy: "sums of halves",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(sum_elementwise),
};

fn sum_elementwise(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    const EXACT_IN_FLOAT32: usize = 1 << 24;
    require(g.dtype(value).is_integer())?;
    let (Some(op), &[x]) = (g.op(value).cloned(), g.operands(value)) else {
        return Err(NoMatch);
    };
    // A sum of flags stays small.
    let source = g.selected_from(x);
    let counts_flags = matches!(g.op(source), Some(Op::Cast(_))) && g.dtype(g.operands(source)[0]) == DType::Bool;
    require(!counts_flags || g.ty(x).elements() > EXACT_IN_FLOAT32)?;
    match op {
        Op::CumSum(sum) => Ok(g.scan(Binary::Add, x, sum.axis)?),
        Op::Reduce(Reduce {
            kind: Reduction::Sum,
            axes,
        }) => Ok(g.tree_reduce(Binary::Add, x, &axes)?),
        _ => Err(NoMatch),
    }
}

pub(crate) const SHIFTING_DIVISION: Erratum = Erratum {
    name: "shifting-division",
    fault: "A division of integers by a constant power of two is a shift, which rounds negative numbers down",
    remedy: "the sign taken out first",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(divide_magnitudes),
};

fn divide_magnitudes(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let [x, divisor] = g.as_binary(value, Binary::Div).ok_or(NoMatch)?;
    require(g.dtype(value).integer_range().is_some_and(|range| *range.start() < 0))?;
    let divisors = g.tensor(divisor).ok_or(NoMatch)?.without_repeats().to_i64();
    if !divisors.iter().all(|divisor| divisor.unsigned_abs().is_power_of_two()) {
        return Err(NoMatch);
    }
    // Only numbers that are not negative are divided. The lowest has no opposite, so one divisor is added first.
    let size = g.unary(Unary::Abs, divisor)?;
    let is_negative = g.with_scalar(Binary::Less, x, 0.0)?;
    let raised = g.add(x, size)?;
    let sign = g.unary(Unary::Sign, divisor)?;
    let upwards = g.div(x, size)?;
    let mirrored = g.scale(raised, -1.0)?;
    let is_below_one = g.with_scalar(Binary::Less, mirrored, 0.0)?;
    let downwards = g
        .div(mirrored, size)
        .and_then(|quotient| g.affine(quotient, -1.0, -1.0))?;
    let zero = g.scalar(x, 0.0);
    let downwards = g.select(is_below_one, zero, downwards)?;
    let quotient = g.select(is_negative, downwards, upwards)?;
    Ok(g.mul(quotient, sign)?)
}

pub(crate) const INTEGER_LOOKUP: Erratum = Erratum {
    name: "integer-lookup",
    fault: "A Gather from a table of integers can give zeros for the last row",
    remedy: "a Gather of single elements",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(gather_single_elements),
};

fn gather_single_elements(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::Gather(Gather { axis })), &[table, indices]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let shape = g.shape(table);
    let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|part| part.iter().product::<usize>());
    if !g.dtype(table).is_integer() || (inner == 1 && outer == 1) {
        return Err(NoMatch);
    }
    let column = g
        .reshape(indices, &[1, g.ty(indices).elements(), 1])
        .and_then(|column| g.cast(column, DType::Int32))?;
    let first_row = |at: usize| (at / inner * shape[axis] * inner + at % inner) as f64;
    let offsets = g.table(DType::Int32, &[outer, 1, inner], first_row)?;
    let places = g
        .scale(column, inner as f64)
        .and_then(|starts| g.add(starts, offsets))?;
    let elements = g.reshape(table, &[g.ty(table).elements()])?;
    let list = g.reshape(places, &[g.ty(value).elements()])?;
    let picked = g.apply(Gather { axis: 0 }, &[elements, list])?;
    Ok(g.reshape(picked, &g.shape(value))?)
}

pub(crate) const LONG_ARGMAX: Erratum = Erratum {
    name: "long-argmax",
    fault: "Beyond 32,768 elements, ArgMax and ArgMin do not give the first of equal values",
    remedy: "a search for the value",
    affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
    workaround: Workaround::Graph(search_for_extreme),
};

fn search_for_extreme(g: &mut Graph, _: &Context, value: Value) -> Outcome {
    let (Some(&Op::ArgMinMax(arg)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    require(g.ty(x).shape[arg.axis] > LONGEST_AXIS)?;
    formulas::search_for_extreme(g, x, arg)
}
