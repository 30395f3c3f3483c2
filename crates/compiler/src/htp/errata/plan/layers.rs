//! Faults in convolutions and fully connected layers.

use hexlift_tensor::{QuantParams, Tensor};

use crate::{
    htp::{
        editor::{Editor, TensorId},
        errata::{Erratum, QAIRT_2_51, Workaround},
        limits::CHANNEL_BLOCK,
        plan::PlanNode,
    },
    rewrite::{Affected, Miss::NoMatch, Outcome, require},
};

pub(super) const ERRATA: &[Erratum] = &[
    Erratum {
        name: "narrow-depthwise",
        fault: "In 8 bits, a depthwise convolution of up to four channels with a stride gives a constant for some kernels",
        remedy: "a dense convolution",
        affects: Affected::seen(QAIRT_2_51, &[73, 75, 79, 81]),
        workaround: Workaround::Plan(make_dense),
    },
    Erratum {
        name: "pointwise-depthwise",
        fault: "In 16 bits, a 1×1 depthwise convolution of positive numbers saturates in some channels",
        remedy: "a second column of zero weights",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(widen_pointwise),
    },
    Erratum {
        name: "single-feature",
        fault: "In fixed point, a fully connected layer of one number never finishes compiling",
        remedy: "a second feature with zero weights",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(add_feature),
    },
    Erratum {
        name: "nine-by-nine",
        fault: "In fixed point, a 9×9 convolution of three channels is wrong",
        remedy: "a tenth column of zero weights",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(widen_nine_by_nine),
    },
    Erratum {
        name: "wide-strided-batch",
        fault: "In 16 bits, a convolution of a batch with a stride of 2 and 9 columns or more is wrong",
        remedy: "a convolution for each sample",
        affects: Affected::seen(QAIRT_2_51, &[68, 69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(split_batch),
    },
    Erratum {
        name: "long-reach",
        fault: "In fp16, a convolution of one row or column is wrong if its padding is over an eighth of the length",
        remedy: "one more position, which is cut off",
        affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(lengthen_line),
    },
    Erratum {
        name: "long-batches",
        fault: "In fp16, a fully connected layer of several matrices with over 1,024 rows each mixes up the rows",
        remedy: "one matrix of all the rows",
        affects: Affected::seen(QAIRT_2_51, &[69, 73, 75, 79, 81]),
        workaround: Workaround::Plan(stack_matrices),
    },
    Erratum {
        name: "tall-narrow-sum",
        fault: "A reshape of a sum of thousands of narrow rows is moved before it, and then does not fit 2 MB of VTCM",
        remedy: "a copy before the reshape",
        affects: Affected::seen(QAIRT_2_51, &[68]),
        workaround: Workaround::Plan(pin_tall_sum),
    },
];

const CONVOLUTIONS: [&str; 2] = ["Conv2d", "DepthWiseConv2d"];

fn make_dense(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let (window, &[x, weights, bias]) = (node.window(e).ok_or(NoMatch)?, &node.inputs[..]) else {
        return Err(NoMatch);
    };
    let channels = *e.shape(x).last().ok_or(NoMatch)?;
    let is_strided = window.0.iter().any(|axis| axis.stride > 1);
    if !node.is(&["DepthWiseConv2d"]) || e.bits(x) != Some(8) || channels > 4 || !is_strided {
        return Err(NoMatch);
    }
    let own = e.data(weights)?;
    let zero = e
        .tensor(weights)
        .quantization
        .as_ref()
        .and_then(QuantParams::zero_point)
        .unwrap_or(0);
    let values = own.to_i64();
    let shape = [window.kernel(), vec![channels; 2]].concat();
    let diagonal = (0..values.len() * channels).map(|at| {
        let tap = at / channels / channels;
        let input = at / channels % channels;
        let output = at % channels;
        if input == output {
            values[tap * channels + output]
        } else {
            zero.into()
        }
    });
    let dense = e.constant_like(weights, Tensor::from_integers(own.dtype(), &shape, diagonal));
    let conv = PlanNode {
        op_type: "Conv2d".to_owned(),
        ..node.clone()
    };
    Ok(e.again(&conv, &[x, dense, bias], &e.shape(node.outputs[0])))
}

fn add_feature(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let x = node.inputs[0];
    require(node.is(&["FullyConnected"]) && e.bits(x).is_some() && e.tensor(x).ty.elements() == 1)?;
    Ok(e.with_zero_feature(node)?)
}

fn widen_nine_by_nine(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    let x = node.inputs[0];
    let is_faulty = node.is(&CONVOLUTIONS) && window.kernel() == [9, 9] && e.shape(x)[3] == 3 && e.bits(x).is_some();
    require(is_faulty)?;
    Ok(e.with_zero_column(node, window)?)
}

fn widen_pointwise(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    let is_faulty = node.is(&["DepthWiseConv2d"]) && window.kernel() == [1, 1] && e.bits(node.inputs[0]) == Some(16);
    require(is_faulty)?;
    Ok(e.with_zero_column(node, window)?)
}

fn split_batch(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    let window = node.window(e).ok_or(NoMatch)?;
    let x = node.inputs[0];
    let mut shape = e.shape(node.outputs[0]);
    let columns = window.0.last().ok_or(NoMatch)?;
    let batch = std::mem::replace(&mut shape[0], 1);
    let is_wide = columns.kernel >= 9 && columns.stride.is_multiple_of(2);
    if !node.is(&CONVOLUTIONS) || e.bits(x) != Some(16) || batch == 1 || !is_wide {
        return Err(NoMatch);
    }
    let convolve = |index: usize| {
        let sample = e.narrow(x, 0, index, 1);
        e.again(node, &[&[sample], &node.inputs[1..]].concat(), &shape)
    };
    let samples: Vec<_> = (0..batch).map(convolve).collect();
    Ok(e.concat(&samples, 0)?)
}

/// The compiler folds a line into eight, and lets each borrow only from its neighbours. It does that only if the result
/// is as long as the operand.
fn lengthen_line(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    const FOLDED_LINES: usize = 8;
    let mut window = node.window(e).ok_or(NoMatch)?;
    let image = e.shape(node.inputs[0]);
    let mut result = e.shape(node.outputs[0]);
    if !node.is(&CONVOLUTIONS) || e.bits(node.inputs[0]).is_some() || image != [&result[..3], &image[3..]].concat() {
        return Err(NoMatch);
    }
    let axis = [1, 2]
        .into_iter()
        .find(|&axis| image[3 - axis] == 1 && image[axis] > 1)
        .ok_or(NoMatch)?;
    let sliding = &mut window.0[axis - 1];
    if FOLDED_LINES * sliding.before.max(sliding.after) <= image[axis] {
        return Err(NoMatch);
    }
    sliding.after += sliding.stride;
    result[axis] += 1;
    let longer = e.again(&node.with_window(&window), &node.inputs, &result);
    Ok(e.narrow(longer, axis, 0, image[axis]))
}

fn stack_matrices(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    const MOST_ROWS: usize = 1024;
    let x = node.inputs[0];
    let shape = e.shape(node.inputs[0]);
    let [matrices @ .., rows, depth] = &shape[..] else {
        return Err(NoMatch);
    };
    let count: usize = matrices.iter().product();
    let is_long = *rows > MOST_ROWS || matrices.iter().any(|&size| size > MOST_ROWS);
    if !node.is(&["FullyConnected"]) || e.bits(x).is_some() || count == 1 || !is_long {
        return Err(NoMatch);
    }
    let matrix = e.reshape(x, &[count * rows, *depth]);
    Ok(e.again_on(node, matrix))
}

fn pin_tall_sum(e: &mut Editor, node: &PlanNode) -> Outcome<TensorId> {
    const MOST_ROWS: usize = 2048;
    require(node.is(&["Reshape"]))?;
    let x = node.inputs[0];
    let (sum, &[_, rows, width]) = (e.producer(x).ok_or(NoMatch)?, &e.shape(x)[..]) else {
        return Err(NoMatch);
    };
    let is_layer = |&term: &TensorId| {
        e.producer(e.source_behind(term, &["Reshape"]))
            .is_some_and(|producer| producer.is(&["FullyConnected"]))
    };
    if !sum.is(&["ElementWiseAdd"]) || !sum.inputs.iter().any(is_layer) || rows <= MOST_ROWS || width >= CHANNEL_BLOCK {
        return Err(NoMatch);
    }
    Ok(e.again_after_barrier(node))
}
