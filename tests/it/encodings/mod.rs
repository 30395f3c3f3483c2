//! AIMET's encodings, in each version and granularity. The modules below test hexlift's own files.

mod blocks;
mod gptq;
mod saved;

use hexlift::Tensor;
use hexlift_compiler::Noise;
use hexlift_onnx::GraphBuilder;
use serde_json::{Value, json};

use crate::{
    models::{ramp, with_data},
    support::{Folder, named, session},
};

const INPUTS: usize = 16;
const OUTPUTS: usize = 4;
const BLOCK: usize = 8;
/// The name, scale and zero point of each activation. As in AIMET's files, the sums and the flat tensor have none.
const ACTIVATIONS: [(&str, f64, i64); 3] = [("x", 1e-4, 30_000), ("a", 2e-4, 0), ("y", 6e-4, 32_000)];

/// The scale of the weights for an output channel and a block of inputs.
type Scale = fn(usize, usize) -> f64;

fn base(output: usize) -> f64 {
    0.004 * (1 + output) as f64
}

fn multiple(output: usize, block: usize) -> f64 {
    (16 - 3 * output - 5 * block) as f64
}

/// A convolution and a product, whose weights are rounded to four bits if there is a scale.
fn model(scale: Option<Scale>) -> GraphBuilder {
    let weight = |output: usize, input: usize| {
        let real = 0.4 * ((7 * output + 3 * input).pow(2) as f64).sin();
        scale
            .map(|scale| scale(output, input / BLOCK))
            .map_or(real, |step| (real / step).round().clamp(-8.0, 7.0) * step) as f32
    };
    let mut g = GraphBuilder::new(21);
    let x = g.input("x", &[1, INPUTS, 2, 2]);
    let kernel = g.constant(Tensor::from_f32(
        &[OUTPUTS, INPUTS, 1, 1],
        (0..64).map(|at| weight(at / INPUTS, at % INPUTS)),
    ));
    let matrix = g.constant(Tensor::from_f32(
        &[INPUTS, OUTPUTS],
        (0..64).map(|at| weight(at % OUTPUTS, at / OUTPUTS)),
    ));
    let bias = g.random(&[OUTPUTS]);
    let sums = g.op("Conv", [&x, &kernel, &bias]);
    g.node("Relu", [&sums]).finish_as(&["a"]);
    let flat = g.op("Flatten", ["a"]);
    let y = g.op("MatMul", [&flat, &matrix]);
    g.output("y", &y);
    g
}

fn table(scale: Scale) -> Vec<[f64; 2]> {
    (0..OUTPUTS)
        .map(|output| [scale(output, 0), scale(output, 1)])
        .collect()
}

fn transposed(table: &[[f64; 2]]) -> [Vec<f64>; 2] {
    [0, 1].map(|block| table.iter().map(|row| row[block]).collect())
}

fn version_0(scales: &[f64]) -> Value {
    let channel = |bits: i64, scale: f64, zero: i64| json!({"bitwidth": bits, "dtype": "int", "scale": scale, "offset": -zero as f64});
    let weights: Vec<_> = scales.iter().map(|&scale| channel(4, scale, 8)).collect();
    let activations =
        Value::from_iter(ACTIVATIONS.map(|(name, scale, zero)| (name, json!([channel(16, scale, zero)]))));
    json!({"version": "0.6.1", "activation_encodings": activations, "param_encodings": {"c0": weights, "c1": weights}})
}

fn version_1(weights: &Value) -> Value {
    let activation = |(name, scale, zero): (&str, f64, i64)| json!({"name": name, "bw": 16, "dtype": "INT", "enc_type": "PER_TENSOR", "scale": [scale], "offset": [-zero]});
    let weights = ["c0", "c1"].map(|name| with_name(weights, name));
    json!({"version": "1.0.0", "activation_encodings": ACTIVATIONS.map(activation), "param_encodings": weights})
}

fn version_2(kernel: &Value, matrix: &Value) -> Value {
    let activation =
        |(name, scale, zero)| json!({"name": name, "output_dtype": "uint16", "y_scale": scale, "y_zero_point": zero});
    let bias = json!({"name": "c2", "output_dtype": "int32", "axis": 0, "y_scale": [1e-6, 1e-6, 1e-6, 1e-6]});
    let all = [
        &ACTIVATIONS.map(activation)[..],
        &[with_name(kernel, "c0"), with_name(matrix, "c1"), bias],
    ]
    .concat();
    json!({"version": "2.0.0", "encodings": all, "producer": {"package": "aimet-onnx"}})
}

fn with_name(entry: &Value, name: &str) -> Value {
    let mut entry = entry.clone();
    entry["name"] = name.into();
    entry
}

fn per_channel() -> Value {
    let scales: Vec<f64> = (0..OUTPUTS).map(|output| 4.0 * base(output)).collect();
    version_1(&json!({"bw": 4, "dtype": "INT", "enc_type": "PER_CHANNEL", "scale": scales, "offset": [-8, -8, -8, -8]}))
}

/// Fails unless each file gives the same outputs, and those of the float model with its weights rounded by `scale`.
#[track_caller]
fn assert_rounds_as(scale: Scale, files: &[Value], least_db: f64, findings: &[&str]) {
    let (folder, sample) = (
        Folder::with_model(&model(Some(scale))),
        [("x", ramp(&[1, INPUTS, 2, 2], -2.0, 3.0).map(|x| 2.9 * (5.0 * x).sin()))],
    );
    folder.write_npz("x.npz", &sample);
    folder.write("m.aimet/any.ONNX", model(None).to_bytes());
    let expected = session()
        .run_on_cpu(&folder.path("model.onnx"), &[named(&sample)])
        .unwrap()
        .remove(0)
        .remove(0)
        .1;
    let results = Vec::from_iter(files.iter().map(|file| {
        folder.write(
            "m.aimet/any.encodings",
            format!("\u{feff}{file:#}").replace('\n', "\r\n"),
        );
        let outcome = folder
            .hexlift("compile m.aimet --soc QCS6490 -o model.bin --no-verify --json")
            .ok();
        assert_eq!(
            (outcome.codes(), &outcome.json()["outputs"][0]["precision"]),
            (
                Vec::from_iter(findings.iter().map(|it| it.to_string())),
                &"w4a16".into()
            )
        );
        folder.run("x.npz").remove(0).remove(0).1
    }));
    let mut noise = Noise::default();
    noise.add(&results[0], &expected);
    assert!(
        noise.db() > least_db && results.iter().all(|it| *it == results[0]),
        "{} {results:?}",
        noise.db()
    );
}

#[test]
fn per_tensor_and_per_channel_scales_are_read_from_every_version() {
    let whole = json!({"output_dtype": "int4", "y_scale": 0.05});
    let files = [
        version_0(&[0.05]),
        version_1(&json!({"bw": 4, "scale": [0.05], "offset": [-8]})),
        version_2(&whole, &whole),
    ];
    assert_rounds_as(|_, _| 0.05, &files, 45.0, &[]);

    let scales: Vec<f64> = (0..OUTPUTS).map(|output| 4.0 * base(output)).collect();
    let along = |axis: i64| json!({"output_dtype": "int4", "axis": axis, "y_scale": scales});
    assert_rounds_as(
        |output, _| 4.0 * base(output),
        &[version_0(&scales), per_channel(), version_2(&along(0), &along(-1))],
        45.0,
        &[],
    );
}

#[test]
fn lpbq_is_kept_exactly_and_other_blocks_are_rounded_again_with_a_warning() {
    let (bases, multiples): (Vec<f64>, _) = ((0..OUTPUTS).map(base).collect(), table(multiple));
    let first = json!({"bw": 8, "compressed_bw": 4, "enc_type": "LPBQ", "block_size": BLOCK, "scale": bases, "offset": [-128, -128, -128, -128], "per_block_int_scale": multiples.as_flattened()});
    let second = |axis: i64, bases: Value, multiples: Value| json!({"output_dtype": "int4", "axis": axis, "block_size": BLOCK, "per_channel_float_scale": bases, "per_block_int_scale": multiples});
    let second = version_2(
        &second(1, json!(bases.chunks(1).collect::<Vec<_>>()), json!(multiples)),
        &second(0, json!([bases]), json!(transposed(&multiples))),
    );
    let third =
        |axis: i64, scale: Value| json!({"output_dtype": "int4", "axis": axis, "block_size": BLOCK, "y_scale": scale});
    let raised = transposed(&table(|output, block| multiple(output, block) + 3.0));
    let mut third = version_2(
        &third(1, json!({"x": multiples, "x_scale": bases, "axis": 0})),
        &third(0, json!({"x": raised, "x_scale": bases, "x_zero_point": 3, "axis": -1})),
    );
    third["version"] = "2.1.0".into();
    assert_rounds_as(
        |output, block| base(output) * multiple(output, block),
        &[version_1(&first), second, third],
        45.0,
        &[],
    );

    let scale: Scale = |output, block| 0.05 + 0.013 * (output + 3 * block) as f64;
    let first = json!({"bw": 4, "enc_type": "PER_BLOCK", "block_size": BLOCK, "scale": table(scale).as_flattened(), "offset": vec![-8; 8]});
    let second = |axis: i64, scales: Value| json!({"output_dtype": "int4", "axis": axis, "block_size": BLOCK, "y_scale": scales});
    let second = version_2(
        &second(1, json!(table(scale))),
        &second(0, json!(transposed(&table(scale)))),
    );
    assert_rounds_as(
        scale,
        &[version_1(&first), second],
        33.0,
        &["warning encodings-changed"],
    );
}

#[test]
fn faults_in_a_file_are_named() {
    let folder = with_data(&model(None));
    let compile = |file: &Value, flags: &str| {
        folder.write("e.json", file.to_string());
        folder.hexlift(&format!(
            "compile model.onnx --encodings e.json --json --no-verify {flags}"
        ))
    };
    let changed = |pointer: &str, value: Value| {
        let mut file = per_channel();
        *file.pointer_mut(pointer).unwrap() = value;
        file
    };
    let refusal = |file: &Value, code: &str| {
        compile(file, "--soc SM8650").fails(2, code)["message"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    for scale in [0.0, -0.5] {
        let message = refusal(
            &changed("/activation_encodings/1/scale/0", scale.into()),
            "encodings-unreadable",
        );
        assert_eq!(
            message,
            format!("`e.json` says that `a` has the scale {scale}, which is not a positive number")
        );
    }
    assert!(
        refusal(
            &changed("/activation_encodings/0/offset/0", 5.into()),
            "encodings-unreadable"
        )
        .contains("`x` has an offset")
    );
    assert!(refusal(&changed("/version", "3.0.0".into()), "encodings-unreadable").contains("version 3.0.0"));
    assert!(refusal(&json!([1]), "encodings-unreadable").contains("no encodings"));
    assert!(refusal(&version_0(&[0.1; 8]), "encodings-mismatch").contains("`c0` has 8 scales"));
    let another: Value =
        serde_json::from_str(&per_channel().to_string().replace("\"name\":\"", "\"name\":\"net/")).unwrap();
    assert!(refusal(&another, "encodings-mismatch").starts_with("5 of the 5 names"));

    let misspelt = serde_json::from_str(&per_channel().to_string().replace("param_encodings", "param_encoding"));
    assert!(refusal(&misspelt.unwrap(), "encodings-unreadable").contains("`param_encoding`"));

    let as_float = changed("/param_encodings/0/dtype", "FLOAT".into());
    assert_eq!(
        compile(&as_float, "--soc SM8650").ok().codes(),
        ["warning encodings-changed"]
    );
    compile(&per_channel(), "--soc SM8650 --calibration data --target-snr 30").fails(2, "usage");

    // With one name wrong, `a` has no encoding.
    let typo = changed("/activation_encodings/1/name", "b".into());
    let outcome = compile(&typo, "--soc SM8650").ok();
    assert_eq!(
        outcome.codes(),
        ["warning encodings-mismatch", "note calibration-missing"]
    );
    assert_eq!(
        (
            &outcome.json()["findings"][0]["evidence"],
            &outcome.json()["findings"][1]["evidence"]
        ),
        (&json!(["b"]), &json!(["a"]))
    );
    compile(&typo, "--soc QCS6490").fails(1, "calibration-missing");
    assert_eq!(
        compile(&typo, "--soc QCS6490 --calibration data").ok().codes(),
        ["warning encodings-mismatch"]
    );
}

#[test]
fn a_constant_that_cannot_keep_a_scale_for_each_channel_is_reported() {
    let mut g = GraphBuilder::new(21);
    let (x, factors) = (g.input("x", &[2, 2]), g.constant(Tensor::from_f32(&[2], [3.0, 1.0])));
    let y = g.op("Mul", [&x, &factors]);
    g.output("y", &y);
    let activation = |name| json!({"name": name, "output_dtype": "int8", "y_scale": 0.1});
    let factors = json!({"name": factors, "output_dtype": "int8", "axis": 0, "y_scale": [0.03, 0.01]});
    let folder = Folder::with_model(&g);
    folder.write(
        "e.json",
        json!({"version": "2.0.0", "encodings": [activation("x"), activation("y"), factors]}).to_string(),
    );
    assert_eq!(
        folder
            .hexlift("compile model.onnx --soc QCS6490 --encodings e.json --json")
            .ok()
            .codes(),
        ["warning encodings-changed"]
    );
}

#[test]
fn a_bad_encoding_in_a_folder_is_traced_to_its_layer() {
    let (folder, mut file) = (with_data(&model(None)), per_channel());
    file["param_encodings"] = json!([]);
    file["activation_encodings"][1]["scale"][0] = 4e-6.into();
    folder.write("m.aimet/m.onnx", model(None).to_bytes());
    folder.write("m.aimet/m.encodings", file.to_string());
    folder
        .hexlift("compile m.aimet --soc SM8650 --json")
        .fails(1, "verification-failed");
    let finding = folder
        .hexlift("verify m.failed.bin --against m.aimet --layers --json")
        .fails(1, "layer-drift");
    assert!(
        finding["node"] == "Conv_0" && finding["message"].as_str().unwrap().contains("`a`"),
        "{finding}"
    );
}

#[test]
fn the_channels_of_a_square_weight_are_found_through_a_transpose() {
    let mut g = GraphBuilder::new(21);
    let (x, stored) = (
        g.input("x", &[4, 2]),
        g.constant(Tensor::from_f32(&[2, 2], [1.0, -1.0, 0.01, 0.005])),
    );
    let weights = g.op("Transpose", [&stored]);
    let y = g.op("MatMul", [&x, &weights]);
    g.output("y", &y);
    let entry = json!({"name": stored, "bw": 8, "dtype": "INT", "enc_type": "PER_CHANNEL", "is_sym": true,
        "scale": [0.01, 0.0001], "offset": [-128, -128]});
    let folder = with_data(&g);
    folder.write(
        "e.json",
        json!({"version": "1.0.0", "param_encodings": [entry]}).to_string(),
    );
    let flags = "--soc SM8650 --encodings e.json --precision w8a16 --calibration data --min-snr 50";
    folder.hexlift(&format!("compile model.onnx {flags}")).ok();
}
