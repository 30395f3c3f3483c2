//! NonZero and NonMaxSuppression on the NPU, padded and with a count.

use hexlift::{DType, Tensor};
use hexlift_onnx::{GraphBuilder, proto};

use crate::{runtime::with_runtime, support::Folder};

const BOXES: usize = 24;

/// Boxes of up to 640 pixels, two samples and two classes. The scores are all different in 8 bits too.
fn detections() -> [(&'static str, Tensor); 2] {
    let corner = |at: usize| {
        let (item, field) = (at / 4, at % 4);
        let start = (item * [5, 7][field % 2] % 3 * 150 + item % 4 * 6) as f32;
        start + [0.0, 0.0, 300.0, 200.0][field]
    };
    let scores = (0..4 * BOXES).map(|at| (at * 37 % 97) as f32 / 97.0);
    [
        ("boxes", Tensor::from_f32(&[2, BOXES, 4], (0..8 * BOXES).map(corner))),
        ("scores", Tensor::from_f32(&[2, 2, BOXES], scores)),
    ]
}

fn detector(is_centred: bool) -> GraphBuilder {
    let mut g = GraphBuilder::new(17);
    let (boxes, scores) = (g.input("boxes", &[2, BOXES, 4]), g.input("scores", &[2, 2, BOXES]));
    let (most, overlap, least) = (g.ints(&[4]), g.scalar(0.45), g.scalar(0.5));
    g.node("NonMaxSuppression", [&boxes, &scores, &most, &overlap, &least])
        .attr("center_point_box", i64::from(is_centred))
        .finish_as(&["kept"]);
    g.graph.outputs.push(proto::ValueInfo::untyped("kept"));
    let column = g.constant(Tensor::scalar(DType::Int64, 2.0));
    let indices = g.node("Gather", ["kept", &column]).attr("axis", 1).finish();
    let picked = g.node("Gather", [&boxes, &indices]).attr("axis", 1).finish();
    g.output("picked", &picked);
    g
}

#[test]
fn non_max_suppression_keeps_the_boxes_that_onnx_runtime_keeps() {
    for (is_centred, flags) in [
        (false, "--soc SM8650 --input x.npz"),
        (true, "--soc SM8450 --input x.npz"),
        (
            false,
            "--soc QCS6490 --precision w8a16 --calibration x.npz --allow-mismatches 0",
        ),
    ] {
        let folder = Folder::with_model(&detector(is_centred));
        folder.write_npz("x.npz", &detections());
        folder
            .hexlift(&format!("compile model.onnx --pin kept=20 {flags}"))
            .ok();
        let outputs = folder.run("x.npz").remove(0);
        let [(_, kept), _, (name, count)] = &outputs[..] else {
            panic!("{outputs:?}")
        };
        let count = count.to_i64()[0] as usize;
        assert!(name == "kept_count" && (8..=16).contains(&count), "{name}: {count}");
        assert!(kept.shape() == [20, 3] && kept.to_i64()[3 * count..].iter().all(|&index| index == 0));
    }
}

fn search(then: &str) -> Folder {
    let mut g = GraphBuilder::new(17);
    let x = g.input("x", &[2, 3]);
    g.node("NonZero", [&x]).finish_as(&["found"]);
    let y = g.op(then, ["found"]);
    g.output("y", &y);
    let folder = Folder::with_model(&g);
    for (name, values) in [
        ("two", [0.0, -2.0, 0.0, 0.0, 0.0, 0.5]),
        ("none", [0.0; 6]),
        ("all", [1.0; 6]),
    ] {
        folder.write_npz(&format!("{name}.npz"), &[("x", Tensor::from_f32(&[2, 3], values))]);
    }
    folder
}

#[test]
fn non_zero_is_padded_and_counted_and_never_shortened() {
    let folder = search("Transpose");
    folder
        .hexlift("compile model.onnx --soc SM8650 --pin found=4 --input two.npz")
        .ok();
    let results = |data: &str| Vec::from_iter(folder.run(data).remove(0).iter().map(|(_, tensor)| tensor.to_i64()));
    assert_eq!(results("two.npz"), [vec![0, 1, 1, 2, 0, 0, 0, 0], vec![2]]);
    assert_eq!(results("none.npz"), [vec![0; 8], vec![0]]);
    for command in ["run model.bin -o y.npz", "verify model.bin --against model.onnx"] {
        folder
            .hexlift(&format!("{command} --input all.npz --json"))
            .fails(2, "input-mismatch");
    }
}

#[test]
fn the_runtime_refuses_a_count_over_its_maximum() {
    with_runtime(|runtime| {
        let folder = search("Transpose");
        folder
            .hexlift("compile model.onnx --soc SM8650 --pin found=4 --input two.npz")
            .ok();
        let artifact = runtime.open_artifact(&folder.path("model.bin")).unwrap();
        let mut method = runtime.load(&artifact, None).unwrap();
        method.write_input(0, &[1.0, 0.0, 1.0, 1.0, 0.0, 1.0]).unwrap();
        method.execute().unwrap();
        method.write_input(0, &[1.0, 1.0, 1.0, 1.0, 0.0, 1.0]).unwrap();
        let error = method.execute().unwrap_err().to_string();
        assert!(error.contains("`found_count` is 5"), "{error}");
    });
}

#[test]
fn what_would_read_the_padding_needs_the_cpu() {
    for then in ["ReduceMin", "Size"] {
        let outcome = search(then).hexlift("compile model.onnx --soc SM8650 --pin found=4 --json");
        assert!(outcome.fails(2, "usage")["fix"].to_string().contains("--allow-cpu"));
    }
}
