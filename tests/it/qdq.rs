//! Models that are already quantized.

use hexlift::{DType, Tensor};
use hexlift_onnx::{Model, proto};

use crate::{
    models::{Seeded, with_data},
    support::Folder,
};

const SCALE: f32 = 1.0 / 32.0;

/// One use of each operator on quantized integers.
fn every_operator() -> Seeded {
    let mut g = Seeded::new(0);
    let (scale, zero) = (g.scalar(SCALE), g.constant(Tensor::scalar(DType::Uint8, 120.0)));
    let mut steps = |shape: &[usize]| {
        let x = g.live(shape);
        g.op("QuantizeLinear", [&x, &scale, &zero])
    };
    let (image, other, rows) = (steps(&[1, 2, 6, 6]), steps(&[1, 2, 6, 6]), steps(&[5, 6]));
    let (flags, small, none) = (
        g.live_as(DType::Bool, &[1, 2, 6, 6]),
        g.scalar(0.004),
        g.constant(Tensor::scalar(DType::Int8, 0.0)),
    );
    let mut weights = |shape: &[usize]| {
        let values = Vec::from_iter((0..shape.iter().product()).map(|_| g.size(0..=120) as i64 - 60));
        g.constant(Tensor::from_integers(DType::Int8, shape, values))
    };
    let (kernel, matrix, bias) = (
        weights(&[3, 2, 3, 3]),
        weights(&[6, 3]),
        g.constant(Tensor::from_integers(DType::Int32, &[3], [900, 0, -4000])),
    );
    let (s, z) = (scale.as_str(), zero.as_str());
    let (one, two) = ([&image, s, z, s, z], [&image, s, z, &other, s, z, s, z]);
    let mut microsoft = |op: &str, inputs: &[&str], attribute: Option<(&str, hexlift_onnx::Attribute)>| {
        let node = attribute
            .into_iter()
            .fold(g.node(op, inputs).in_domain("com.microsoft"), |node, (name, it)| {
                node.attr(name, it)
            });
        if op == "QLinearSoftmax" {
            node.attr("axis", -1).finish()
        } else {
            node.finish()
        }
    };
    let mut results = vec![
        microsoft("QLinearAdd", &two, None),
        microsoft("QLinearMul", &two, None),
        microsoft("QLinearSigmoid", &[&image, s, z, &small, ""], None),
        microsoft("QLinearLeakyRelu", &one, Some(("alpha", 0.1.into()))),
        microsoft(
            "QLinearGlobalAveragePool",
            &[&image, s, z, &small, z],
            Some(("channels_last", 0.into())),
        ),
        microsoft("QLinearAveragePool", &one, Some(("kernel_shape", [2, 2].into()))),
        microsoft("QLinearSoftmax", &[&image, s, z, &small, z], Some(("opset", 13.into()))),
        microsoft(
            "QLinearConcat",
            &[s, z, &image, s, z, &other, &small, z],
            Some(("axis", 1.into())),
        ),
        microsoft("QLinearWhere", &[&[flags.as_str()], &two[..]].concat(), None),
        microsoft("QGemm", &[&rows, s, z, &matrix, &small, &none, &bias, s, z], None),
        g.op("QLinearConv", [&image, s, z, &kernel, &small, &none, s, z, &bias]),
        g.op("QLinearMatMul", [&other, s, z, &matrix, &small, &none, s, z]),
    ];
    results.push(g.node("MaxPool", [&image]).attr("kernel_shape", [2, 2]).finish());
    results.push(g.live_as(DType::Uint8, &[4, 4]));
    for value in results {
        // Reading them with another scale than they were made with is allowed too.
        let reals = g.op("DequantizeLinear", [&value, s, z]);
        g.output(&format!("y_{value}"), &reals);
    }
    let reals = g.op("DequantizeLinear", [&rows, s, z]);
    let is_nan = g.op("IsNaN", [&reals]);
    let guarded = g.op("Where", [&is_nan, s, &reals]);
    g.output("guarded", &guarded);
    g.output("steps", &rows);
    g
}

#[test]
fn every_operator_on_quantized_integers_agrees() {
    let folder = Folder::with_model(&every_operator());
    for soc in ["QCS6490", "SM8650"] {
        let json = folder
            .hexlift(&format!("compile model.onnx --soc {soc} --min-snr 26 --json"))
            .ok()
            .json();
        assert!(
            json["rewrites"]["decompose-quantize"].is_u64() && json["rewrites"]["drop-quantized-nan-test"] == 1,
            "{json}"
        );
        assert_eq!(json["findings"], serde_json::json!([]));
    }
}

/// A residual block with clipping activations, which the quantizer removes, and a head with a Softmax.
fn network() -> Seeded {
    let mut g = Seeded::new(0);
    let (x, first, second, bias) = (
        g.input("x", &[1, 4, 8, 8]),
        g.random(&[8, 4, 3, 3]),
        g.random(&[8, 8, 1, 1]),
        g.random(&[8]),
    );
    let sums = g.op("Conv", [&x, &first, &bias]);
    let x = g.op("Relu", [&sums]);
    let (sums, low, high) = (g.op("Conv", [&x, &second]), g.scalar(0.0), g.scalar(6.0));
    let clipped = g.op("Clip", [&sums, &low, &high]);
    let gate = g.op("Sigmoid", [&sums]);
    let gated = g.op("Mul", [&clipped, &gate]);
    let x = g.op("Add", [&x, &gated]);
    let x = g
        .node("MaxPool", [&x])
        .attr("kernel_shape", [2, 2])
        .attr("strides", [2, 2])
        .finish();
    let (x, weights) = (g.reshape(&x, &[8, 9]), g.random_between(&[9, 6], -0.2, 0.2));
    let scores = g.op("MatMul", [&x, &weights]);
    let y = g.op("Softmax", [&scores]);
    g.output("y", &y);
    g.graph.outputs[0] = hexlift_onnx::GraphBuilder::value_info("y", DType::Float32, &[8, 6]);
    g
}

#[test]
fn what_onnx_runtimes_quantizer_writes_keeps_its_scales() {
    let folder = with_data(&network());
    folder
        .execute(&mut crate::stock::python(&folder, "quantize_stock.py"))
        .ok();
    let forms = [
        ("signed", "QCS6490", "w8a8", 30.0),
        ("unsigned", "QCS6490", "w8a8", 30.0),
        ("operators", "QCS6490", "w8a8", 30.0),
        ("signed_operators", "QCS6490", "w8a8", 30.0),
        ("sixteen", "QCS6490", "w8a16", 55.0),
        ("contrib", "SM8650", "w8a16", 55.0),
        ("four", "SM8650", "w4a16", 55.0),
        ("partly", "SM8650", "w8a8+fp16", 30.0),
    ];
    for (name, soc, precision, least) in forms {
        let outcome = folder
            .hexlift(&format!(
                "compile {name}.onnx --soc {soc} --input data --min-snr {least} --json"
            ))
            .ok();
        assert_eq!(outcome.json()["outputs"][0]["precision"], precision, "{name}");
        assert!(!outcome.codes().contains(&"warning encodings-changed".into()), "{name}");
    }

    folder.hexlift("compile unsigned.onnx --soc SM8650 --quantized-io").ok();
    let (model, inspected) = (
        Model::load(&folder.path("unsigned.onnx")).unwrap(),
        folder.hexlift("inspect unsigned.bin --json").json(),
    );
    let number = |name: &str| {
        model
            .graph
            .initializers
            .iter()
            .find(|it| it.name == name)
            .unwrap()
            .decode_elements()
            .unwrap()
            .to_f32()[0]
    };
    let encoding = &inspected["contexts"][0]["graphs"][0]["inputs"][0]["encoding"];
    assert_eq!(
        ["scale", "zero_point"].map(|key| encoding[key].as_f64().unwrap() as f32),
        ["x_scale", "x_zero_point"].map(number)
    );
    folder
        .hexlift("compile signed.onnx --soc SM8650 --precision fp16 --json")
        .fails(2, "usage");
    let overruled = folder
        .hexlift("compile signed.onnx --soc SM8650 --precision w8a16 --no-verify --json")
        .ok();
    assert_eq!(overruled.codes(), ["warning usage"]);
    folder
        .hexlift("verify signed.bin --against signed.onnx --input data --layers")
        .ok();
}

#[test]
fn weights_alone_in_four_bit_blocks_run_in_fp16() {
    let mut g = Seeded::new(0);
    let (x, scales) = (g.live(&[2, 8]), g.random_between(&[2, 3], 0.05, 0.2));
    let nibbles = Some(Vec::from_iter((0..12_u8).map(|at| at.wrapping_mul(37))).into());
    g.graph.initializers.push(proto::Tensor {
        name: "w".into(),
        dims: vec![8, 3],
        data_type: 22,
        raw_data: nibbles,
        ..Default::default()
    });
    let weights = g
        .node("DequantizeLinear", ["w", &scales])
        .attr("axis", 0)
        .attr("block_size", 4)
        .finish();
    let y = g.op("MatMul", [&x, &weights]);
    g.output("y", &y);
    let outcome = Folder::with_model(&g)
        .hexlift("compile model.onnx --soc SM8650 --tolerance 0.2 --json")
        .ok();
    assert_eq!(outcome.json()["outputs"][0]["precision"], "fp16");
}

#[test]
fn a_scale_that_is_not_positive_is_refused_by_name() {
    for scale in [0.0, -0.1, f32::NAN] {
        let mut g = Seeded::new(0);
        let (x, scale) = (g.live(&[4]), g.scalar(scale));
        let steps = g.op("QuantizeLinear", [&x, &scale]);
        g.output("y", &steps);
        let finding = Folder::with_model(&g)
            .hexlift("compile model.onnx --soc SM8650 --json")
            .fails(1, "encodings-unreadable");
        assert!(
            finding["node"] == "QuantizeLinear_0" && finding["message"].as_str().unwrap().contains("`c0`"),
            "{finding}"
        );
    }
}
