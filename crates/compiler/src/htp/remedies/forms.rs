//! The remedies that need other arithmetic, as rules. The passes after them legalize what they emit.

use hexlift_ir::{
    Graph, Value,
    ops::{Binary, Cast, Op, Pad, Pooling, Reduce, Reduction, Unary},
};
use hexlift_tensor::DType;

use crate::{
    htp::legalize::{exact, formulas, pad::pad_axis, window},
    rewrite::{Context, Miss::NoMatch, Outcome, Remedy, require},
};

pub(crate) fn repair_by_argument(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    apply_where_asked(g, cx, value, Remedy::ReducedArgument)
}

pub(crate) fn repair_by_definition(g: &mut Graph, cx: &Context, value: Value) -> Outcome {
    apply_where_asked(g, cx, value, Remedy::Decomposed)
}

fn apply_where_asked(g: &mut Graph, cx: &Context, value: Value, remedy: Remedy) -> Outcome {
    let names = cx.options.repairs.get(&remedy).ok_or(NoMatch)?;
    require(cx.in_fp16() && names.contains(&g.origin(value).name))?;
    apply(g, value, remedy)
}

pub(crate) fn apply(g: &mut Graph, value: Value, remedy: Remedy) -> Outcome {
    match remedy {
        Remedy::ReducedArgument => reduce_argument(g, value),
        Remedy::Decomposed => decompose(g, value),
        _ => Err(NoMatch),
    }
}

/// A periodic function loses its whole periods. Another is clipped to where its result still changes in fp16.
fn reduce_argument(g: &mut Graph, value: Value) -> Outcome {
    let (Some(&Op::Unary(function)), &[x]) = (g.op(value), g.operands(value)) else {
        return Err(NoMatch);
    };
    let reduced = match function {
        Unary::Cos | Unary::Sin => formulas::without_whole_turns(g, x)?,
        Unary::Atan => g.clamp(x, -4096.0, 4096.0)?,
        Unary::Exp => g.clamp(x, -20.0, 12.0)?,
        Unary::Sigmoid => g.clamp(x, -20.0, 20.0)?,
        Unary::Tanh => g.clamp(x, -10.0, 10.0)?,
        _ => return Err(NoMatch),
    };
    Ok(g.unary(function, reduced)?)
}

fn decompose(g: &mut Graph, value: Value) -> Outcome {
    let op = g.op(value).ok_or(NoMatch)?.clone();
    let x = g.operands(value)[0];
    let is_float = g.dtype(x).is_float();
    Ok(match op {
        Op::ArgMinMax(arg) => formulas::search_for_extreme(g, x, arg)?,
        Op::Cast(Cast(DType::Bool)) => g.with_scalar(Binary::NotEqual, x, 0.0)?,
        Op::Cast(Cast(to)) if is_float && to.is_integer() => formulas::truncate(g, x, to)?,
        Op::ConvTranspose(conv) => window::convolve_spread(g, conv, value)?,
        Op::CumSum(sum) => g.scan(Binary::Add, x, sum.axis)?,
        Op::Pad(Pad { margins, mode }) => margins
            .into_iter()
            .try_fold(x, |x, margin| pad_axis(g, x, margin, mode, false))?,
        Op::Pool(pool) if pool.kind == Pooling::Max => window::max_by_gathers(g, value, &pool.window)?,
        Op::Pool(_) => window::mean_as_conv(g, value, |_| true)?,
        Op::Reduce(Reduce { kind, axes }) => {
            let combine = match kind {
                Reduction::Max => Binary::Max,
                Reduction::Min => Binary::Min,
                Reduction::Sum => Binary::Add,
                Reduction::Mean | Reduction::Prod => return Err(NoMatch),
            };
            require(g.dtype(x) != DType::Bool)?;
            g.tree_reduce(combine, x, &axes)?
        }
        Op::Softmax(softmax) if softmax.log => formulas::log_softmax(g, x, softmax.axis)?,
        Op::Softmax(softmax) => exact::decomposed_softmax(g, x, softmax.axis)?,
        Op::Unary(function) if is_float => decompose_function(g, function, x)?,
        _ => return Err(NoMatch),
    })
}

fn decompose_function(g: &mut Graph, function: Unary, x: Value) -> Outcome {
    Ok(match function {
        Unary::Abs => g.scale(x, -1.0).and_then(|negated| g.binary(Binary::Max, x, negated))?,
        Unary::HardSwish => {
            let gate = g.affine(x, 1.0 / 6.0, 0.5).and_then(|line| g.clamp(line, 0.0, 1.0))?;
            g.mul(x, gate)?
        }
        Unary::Neg => g.scale(x, -1.0)?,
        Unary::Sigmoid => g.scale(x, 0.5).and_then(|half| exact::gate(g, half))?,
        Unary::Softplus => formulas::softplus(g, x)?,
        _ => return Err(NoMatch),
    })
}
