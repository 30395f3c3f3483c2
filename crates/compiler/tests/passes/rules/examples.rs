//! One graph for each rule that needs other options, a huge tensor or a very particular formula.

use hexlift_compiler::{ExactForm, Numerics, PassOptions, Remedy};
use hexlift_tensor::{DType, Tensor};

use super::parts::{image, integers, rows};
use crate::models::Seeded;

fn fp16() -> PassOptions {
    PassOptions::default()
}

fn fixed_point() -> PassOptions {
    PassOptions {
        numerics: Numerics::FixedPoint { bits: 16 },
        ..PassOptions::default()
    }
}

fn exact(form: ExactForm) -> PassOptions {
    PassOptions {
        exact: vec![form],
        ..PassOptions::default()
    }
}

fn repairing(remedy: Remedy) -> PassOptions {
    PassOptions {
        repairs: [(remedy, ["faulty".to_owned()].into())].into(),
        ..PassOptions::default()
    }
}

fn faulty(g: &mut Seeded, function: &str) -> String {
    let (x, _) = rows(g);
    let scaled = g.with("Mul", &x, 8.0);
    g.node(function, [&scaled]).named("faulty").finish()
}

fn function_of_rows(g: &mut Seeded, function: &str) -> String {
    let (x, _) = rows(g);
    let scaled = g.with("Mul", &x, 4.0);
    g.op(function, [&scaled])
}

/// Quantized integers, with their scale and zero point.
fn quantized(g: &mut Seeded) -> [String; 3] {
    let (x, _) = rows(g);
    let scale = g.scalar(1.0 / 32.0);
    let zero_point = g.constant(Tensor::scalar(DType::Uint8, 100.0));
    [g.op("QuantizeLinear", [&x, &scale, &zero_point]), scale, zero_point]
}

fn embedding(g: &mut Seeded, positions: &str) -> String {
    let frequencies = g.constant(Tensor::from_f32(&[8], (0..8).map(|at| 0.25_f32.powi(at))));
    let angles = g.op("Mul", [positions, &frequencies]);
    g.op("Sin", [&angles])
}

examples! {
    broadcast_select, fixed_point() => |g| {
        let operands = [g.live_as(DType::Bool, &[3, 8]), g.live(&[2, 3, 8]), g.live(&[8])];
        g.op("Where", operands)
    };
    decompose_integer_matmul, fp16() => |g| {
        let operands = [[2, 3, 5], [2, 5, 4]].map(|shape| integers(g, DType::Int32, &shape, 1000));
        g.op("MatMul", operands)
    };
    decompose_integer_mean, fp16() => |g| {
        let x = integers(g, DType::Int32, &[3, 7], 1000);
        g.with_lists("ReduceMean", &x, &[&[1]])
    };
    decompose_prelu, fixed_point() => |g| {
        let operands = [g.live(&[2, 3, 8]), g.random(&[3, 1])];
        g.op("PRelu", operands)
    };
    decompose_wide_norm, fp16() => |g| {
        let operands = [g.live(&[1, 140_000]), g.random(&[140_000])];
        g.op("LayerNormalization", operands)
    };
    dilated_mean_as_conv, fp16() => |g| {
        let (x, _) = image(g, 2);
        g.node("AveragePool", [&x]).attr("kernel_shape", [2, 3]).attr("dilations", [2, 2]).finish()
    };
    drop_quantized_nan_test, fp16() => |g| {
        let operands = quantized(g);
        let reals = g.op("DequantizeLinear", &operands);
        let is_nan = g.op("IsNaN", [&reals]);
        g.op("Where", [&is_nan, &operands[1], &reals])
    };
    exact_gelu, exact(ExactForm::Gelu) => |g| function_of_rows(g, "Gelu");
    exact_sigmoid, exact(ExactForm::Sigmoid) => |g| function_of_rows(g, "Sigmoid");
    exact_softmax, exact(ExactForm::Softmax) => |g| function_of_rows(g, "Softmax");
    fold_wide_row, fp16() => |g| {
        let x = g.live(&[1, 140_000]);
        let largest = g.with_lists("ReduceMax", &x, &[&[1]]);
        g.op("Sub", [&x, &largest])
    };
    long_argmax, fp16() => |g| {
        let x = g.live(&[2, 40_000]);
        g.node("ArgMax", [&x]).attr("axis", 1).finish()
    };
    long_window, fp16() => |g| {
        let operands = [g.live(&[1, 1, 40_001]), g.random(&[2, 1, 10])];
        g.node("Conv", operands).attr("strides", [5]).attr("pads", [3, 6]).finish()
    };
    look_up_angle, fp16() => |g| {
        let positions = integers(g, DType::Int64, &[6, 1], 1000);
        let positions = g.cast(&positions, DType::Float32);
        embedding(g, &positions)
    };
    look_up_timestep, fp16() => |g| {
        let timesteps = g.input("timestep", &[6, 1]);
        embedding(g, &timesteps)
    };
    merge_reduced_axes, fp16() => |g| {
        let x = g.live(&[2, 3, 4, 5, 6]);
        g.with_lists("ReduceMax", &x, &[&[1, 3]])
    };
    reduce_hash, fp16() => |g| {
        let ids = integers(g, DType::Int64, &[3, 4], 30_000);
        let product = g.with_lists("Mul", &ids, &[&[1_000_003]]);
        g.with_lists("Mod", &product, &[&[65_521]])
    };
    decompose_quantize, fp16() => |g| {
        let [values, _, _] = quantized(g);
        g.cast(&values, DType::Int32)
    };
    repair_by_argument, repairing(Remedy::ReducedArgument) => |g| faulty(g, "Cos");
    repair_by_definition, repairing(Remedy::Decomposed) => |g| faulty(g, "HardSwish");
    split_wide_linear, fp16() => |g| {
        let operands = [g.live(&[1, 61_000]), g.random(&[61_000, 2]), g.random(&[2])];
        g.op("Gemm", operands)
    };
}
