//! The limits on memory and work, and the estimates behind them.

use hexlift::{Code, DType, Tensor};
use hexlift_compiler::{PassOptions, optimize};
use hexlift_ir::Imported;
use hexlift_onnx::{GraphBuilder, proto};
use insta::assert_snapshot;

use crate::{models::try_import, support::Folder};

fn model(build: impl FnOnce(&mut GraphBuilder) -> String) -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let y = build(&mut g);
    g.output("y", &y);
    g
}

/// A model that applies `build` to one float input.
fn on_input(shape: &[usize], build: impl FnOnce(&mut GraphBuilder, &str) -> String) -> GraphBuilder {
    model(|g| {
        let x = g.input("x", shape);
        build(g, &x)
    })
}

/// The same, `count` times in a row.
fn chain(shape: &[usize], count: usize, link: impl Fn(&mut GraphBuilder, &str) -> String) -> GraphBuilder {
    on_input(shape, |g, x| (0..count).fold(x.to_owned(), |x, _| link(g, &x)))
}

/// A constant of any size that takes a few bytes in the file.
fn zeros(g: &mut GraphBuilder, shape: &[i64]) -> String {
    let shape = g.ints(shape);
    g.op("ConstantOfShape", [&shape])
}

fn integer(g: &mut GraphBuilder, value: i64) -> String {
    g.constant(Tensor::from_integers(DType::Int64, &[], [value]))
}

/// A Loop that carries `x`. `step` gives the next condition and state from the step's number and the state.
fn loop_while(
    g: &mut GraphBuilder,
    x: &str,
    most_steps: i64,
    step: impl FnOnce(&mut GraphBuilder, &str, &str) -> [String; 2],
) -> String {
    let mut body = GraphBuilder::new(20);
    let number = body.typed_input("number", DType::Int64, &[0; 0]);
    body.typed_input("go", DType::Bool, &[0; 0]);
    body.graph
        .inputs
        .push(proto::ValueInfo::tensor("state", DType::Float32, None));
    let [condition, state] = step(&mut body, &number, "state");
    body.output("go_on", &condition);
    body.output("next", &state);
    let (most, go) = (integer(g, most_steps), g.constant(Tensor::scalar(DType::Bool, 1.0)));
    g.node("Loop", [&*most, &go, x]).attr("body", body.graph).finish()
}

fn repeat(g: &mut GraphBuilder, x: &str, steps: i64, step: impl FnOnce(&mut GraphBuilder, &str) -> String) -> String {
    loop_while(g, x, steps, |body, _, state| ["go".to_owned(), step(body, state)])
}

fn tanh(g: &mut GraphBuilder, x: &str) -> String {
    g.op("Tanh", [x])
}

/// A Loop whose count is no limit, and whose condition ends it after this many steps.
fn counting_to(steps: i64) -> GraphBuilder {
    on_input(&[8], |g, x| {
        loop_while(g, x, i64::MAX, |body, number, state| {
            let last = integer(body, steps - 1);
            [body.op("Less", [number, &last]), tanh(body, state)]
        })
    })
}

fn lstm(steps: usize, direction: &str) -> GraphBuilder {
    let ways = if direction == "bidirectional" { 2 } else { 1 };
    on_input(&[steps, 1, 4], |g, x| {
        let (weights, recurrence) = (g.random(&[ways, 16, 4]), g.random(&[ways, 16, 4]));
        g.node("LSTM", [x, &weights, &recurrence])
            .attr("direction", direction)
            .finish()
    })
}

fn pool(op: &str, shape: &[usize], kernel: &[i64]) -> GraphBuilder {
    let pads = Vec::from_iter(kernel.iter().map(|size| size / 2)).repeat(2);
    on_input(shape, |g, x| {
        g.node(op, [x])
            .attr("kernel_shape", kernel.to_vec())
            .attr("pads", pads)
            .finish()
    })
}

fn expanded(g: &mut GraphBuilder, x: &str, shape: &[i64]) -> String {
    let shape = g.ints(shape);
    g.op("Expand", [x, &shape])
}

fn large_inside() -> GraphBuilder {
    on_input(&[1], |g, x| {
        let wide = expanded(g, x, &[1000, 1000, 1000]);
        g.op("ReduceSum", [&wide])
    })
}

/// The message for each model.
#[track_caller]
fn refusals(models: impl IntoIterator<Item = GraphBuilder>) -> String {
    let mut messages = Vec::new();
    for (index, g) in models.into_iter().enumerate() {
        let Err(error) = try_import(&g.model()) else {
            panic!("{index} was imported")
        };
        let finding = &error.findings[0];
        assert!(
            finding.code == Code::WorkTooLarge && finding.node.is_some(),
            "{index}: {error}"
        );
        messages.push(finding.message.clone());
    }
    messages.join("\n")
}

#[track_caller]
fn accepted(g: &GraphBuilder) -> Imported {
    let program = try_import(&g.model()).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(program.refusals, []);
    program
}

#[test]
fn every_command_refuses_alike() {
    let folder = Folder::with_binary(&on_input(&[1], tanh));
    let models = [
        on_input(&[1_000_000_000], |g, x| g.op("Relu", [x])),
        large_inside(),
        pool("MaxPool", &[1, 1, 8, 8], &[30_001, 30_001]),
        on_input(&[1], |g, x| repeat(g, x, 9999, tanh)),
    ];
    for g in models {
        folder.write("large.onnx", g.to_bytes());
        let compiled = folder
            .hexlift("compile large.onnx --soc SM8650 --json")
            .fails(1, "work-too-large");
        let verified = folder
            .hexlift("verify model.bin --against large.onnx --json")
            .fails(1, "work-too-large");
        let inspected = folder.hexlift("inspect large.onnx --json").json()["model"]["refusals"][0].take();
        assert_eq!([&verified, &inspected], [&compiled; 2]);
    }
}

#[test]
fn large_tensors_and_sums_are_refused() {
    let messages = refusals([
        on_input(&[500_000_000], tanh),
        on_input(&[1], |g, x| expanded(g, x, &[500_000_000])),
        model(|g| {
            let inputs = Vec::from_iter((0..6).map(|index| g.input(&format!("x{index}"), &[350_000_000])));
            g.op("Sum", &inputs)
        }),
        large_inside(),
        chain(&[100_000_000], 1000, tanh),
        chain(&[16_384, 16_384], 5, |g, x| g.op("MatMul", [x, x])),
        on_input(&[1, 1, 100, 100], |g, x| {
            let sizes = g.ints(&[1, 1, 30_000, 30_000]);
            g.op("Resize", [x, "", "", &sizes])
        }),
        on_input(&[30_000], |g, x| {
            let count = g.ints(&[30_000]);
            g.op("TopK", [x, &count])
        }),
    ]);
    assert_snapshot!(messages);
}

#[test]
fn wide_windows_are_refused() {
    let messages = refusals([
        pool("MaxPool", &[1, 1, 64], &[30_001]),
        pool("AveragePool", &[1, 3, 8, 8], &[30_001, 30_001]),
        pool("LpPool", &[1, 1, 8, 8, 8], &[1001, 1001, 1001]),
        pool("AveragePool", &[1, 1, 4_000_000], &[5001]),
        on_input(&[1, 1, 30_100], |g, x| {
            g.node("MaxPool", [x]).attr("kernel_shape", [30_001]).finish()
        }),
        on_input(&[1, 1, 1_000_000], |g, x| {
            g.node("MaxPool", [x])
                .attr("kernel_shape", [1000])
                .attr("dilations", [2])
                .finish()
        }),
        on_input(&[1, 1, 8, 8], |g, x| {
            let weights = g.random(&[1, 1, 3, 3]);
            g.node("Conv", [x, &weights])
                .attr("dilations", [30_000; 2])
                .attr("pads", [30_000; 4])
                .finish()
        }),
        on_input(&[1, 1, 2, 2], |g, x| {
            let weights = g.random(&[1, 1, 3, 3]);
            g.node("ConvTranspose", [x, &weights])
                .attr("strides", [30_000; 2])
                .attr("pads", [15_000; 4])
                .finish()
        }),
        chain(&[1, 1, 50_000_000], 20, |g, x| {
            let weights = g.random(&[1, 1, 3]);
            g.op("Conv", [x, &weights])
        }),
    ]);
    assert_snapshot!(messages);
}

#[test]
fn long_loops_are_refused() {
    let messages = refusals([
        on_input(&[8], |g, x| repeat(g, x, 4097, tanh)),
        counting_to(1_000_000),
        on_input(&[8], |g, x| repeat(g, x, 100, |body, x| repeat(body, x, 100, tanh))),
        on_input(&[8], |g, x| {
            repeat(g, x, 4000, |body, x| (0..30).fold(x.to_owned(), |x, _| tanh(body, &x)))
        }),
        on_input(&[100_000_000], |g, x| repeat(g, x, 1000, tanh)),
        on_input(&[5000, 8], |g, x| {
            let body = on_input(&[8], tanh).graph;
            g.node("Scan", [x])
                .attr("body", body)
                .attr("num_scan_inputs", 1)
                .finish()
        }),
        lstm(9999, "forward"),
        lstm(4000, "bidirectional"),
    ]);
    assert_snapshot!(messages);
}

#[test]
fn large_computed_constants_are_refused() {
    let reading_zeros = |op: &str, shape: &[i64]| {
        on_input(&[1], |g, x| {
            let all = zeros(g, shape);
            let folded = g.op(op, [&all]);
            g.op("Add", [x, &folded])
        })
    };
    let messages = refusals([
        model(|g| {
            let (column, row) = (g.random(&[15_000, 1]), g.random(&[15_000]));
            g.op("Add", [&column, &row])
        }),
        reading_zeros("ReduceSum", &[1_000_000_000]),
        reading_zeros("NonZero", &[1_000_000_000]),
        model(|g| {
            let square = zeros(g, &[4096, 4096]);
            g.op("MatMul", [&square, &square])
        }),
        model(|g| {
            let (row, repeats) = (g.random(&[1000]), g.ints(&[300_000]));
            g.op("Tile", [&row, &repeats])
        }),
        model(|g| {
            let bounds = [0, 60_000_000, 1].map(|value| integer(g, value));
            g.op("Range", &bounds)
        }),
        on_input(&[1, 30_000], |g, x| {
            let weights = zeros(g, &[30_000, 30_000]);
            g.op("MatMul", [x, &weights])
        }),
        on_input(&[1, 10_000, 1], |g, x| g.op("DFT", [x])),
        on_input(&[18_000, 18_000], |g, x| g.op("Trilu", [x])),
        on_input(&[1, 15_000, 1, 1], |g, x| g.node("LRN", [x]).attr("size", 3).finish()),
        on_input(&[300_000_000], |g, x| {
            let (place, update) = (g.ints(&[7]), g.random(&[1]));
            g.op("ScatterElements", [x, &place, &update])
        }),
        on_input(&[100_000_000], |g, x| {
            let size = g.ints(&[2]);
            g.node("Resize", [x, "", "", &size])
                .attr("mode", "linear")
                .attr("antialias", 1)
                .finish()
        }),
    ]);
    assert_snapshot!(messages);
}

#[test]
fn what_users_bring_is_within_the_limits() {
    let conv = |g: &mut GraphBuilder, x: &str, shape: &[usize]| {
        let weights = g.random(shape);
        g.node("Conv", [x, &weights]).attr("auto_pad", "SAME_UPPER").finish()
    };
    let super_resolution = on_input(&[1, 3, 2160, 3840], |g, x| {
        let mut features = conv(g, x, &[64, 3, 3, 3]);
        for _ in 0..32 {
            let active = g.op("Relu", [&features]);
            features = conv(g, &active, &[64, 64, 3, 3]);
        }
        let blocks = conv(g, &features, &[48, 64, 3, 3]);
        g.node("DepthToSpace", [&blocks]).attr("blocksize", 4).finish()
    });
    assert_eq!(accepted(&super_resolution).outputs()[0].ty.shape, [1, 3, 8640, 15_360]);

    let half_a_minute = 30 * 48_000;
    accepted(&chain(&[1, 32, half_a_minute], 60, |g, x| conv(g, x, &[32, 32, 7])));
    accepted(&on_input(&[1, half_a_minute, 1], |g, x| {
        let (step, length) = (integer(g, 256), integer(g, 1024));
        g.op("STFT", [x, &step, "", &length])
    }));
    accepted(&on_input(&[1, 8, half_a_minute], |g, x| {
        g.node("AveragePool", [x])
            .attr("kernel_shape", [half_a_minute as i64])
            .finish()
    }));
    accepted(&pool("MaxPool", &[1, 1, 512, 512], &[101, 101]));
    accepted(&on_input(&[64, 1080, 1920], |g, x| {
        let all = zeros(g, &[64, 1080, 1920]);
        let ones = g.op("Exp", [&all]);
        g.op("Add", [x, &ones])
    }));
    accepted(&lstm(3000, "forward"));
    accepted(&on_input(&[8], |g, x| repeat(g, x, 4096, tanh)));
    accepted(&counting_to(10));
}

#[test]
fn the_cpu_may_take_a_long_loop_but_not_a_large_tensor() {
    let folder = Folder::with_model(&on_input(&[4, 8], |g, x| {
        let weights = g.random(&[8, 8]);
        let product = g.op("MatMul", [x, &weights]);
        repeat(g, &product, 9999, |body, state| body.op("Neg", [state]))
    }));
    let compile = "compile model.onnx --soc SM8650 --allow-cpu -o out.onnx --json";
    let compiled = folder.hexlift(compile).ok().json();
    assert!(
        compiled["cpu_nodes"][0]["reason"].to_string().contains("9,999 steps"),
        "{compiled}"
    );
    folder.hexlift("verify out.onnx --against model.onnx").ok();
    folder.write("model.onnx", large_inside().to_bytes());
    folder.hexlift(compile).fails(1, "work-too-large");
}

#[test]
fn a_transposed_convolution_uses_each_weight_once_for_each_input_pixel() {
    let program = accepted(&on_input(&[1, 6, 5, 7], |g, x| {
        let weights = g.random(&[6, 4, 2, 2]);
        g.node("ConvTranspose", [x, &weights])
            .attr("strides", [2, 2])
            .attr("group", 2)
            .finish()
    }));
    let optimized = optimize(&program, &PassOptions::default());
    let graph = optimized.graph();
    let values = graph.live().into_iter().map(|(value, _)| value);
    let operations: u64 = values
        .filter(|&value| !matches!(graph.op(value), None | Some(hexlift_ir::ops::Op::Reshape(_))))
        .filter_map(|value| graph.operations(value))
        .sum();
    // Beside the products, the transposes before and after count an operation for each element.
    let transposes = 6 * 5 * 7 + 8 * 10 * 14;
    assert_eq!(operations, (5 * 7) * (6 * 4 * 2 * 2) + transposes);
}
