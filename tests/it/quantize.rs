//! Quantizing from calibration data.

use std::io::Cursor;

use hexlift::{DType, Data, Precision, Preprocessing, Resize, Tensor, TensorType};
use hexlift_compiler::{PassOptions, QuantizeSettings, QuantizeSetup, optimize};
use hexlift_onnx::GraphBuilder;

use crate::{
    models::{Seeded, import, ramp, tower, with_data},
    support::{Folder, assert_quantizes, named, session},
};

const COMPILE: &str = "compile model.onnx --calibration data --json";

#[test]
fn more_bits_give_less_noise_on_chips_with_and_without_fp16() {
    let folder = with_data(&tower());
    let ratio = |soc: &str, precision: &str| {
        let outcome = folder
            .hexlift(&format!(
                "{COMPILE} --soc {soc} --precision {}",
                precision.to_uppercase()
            ))
            .ok();
        assert_eq!(outcome.json()["outputs"][0]["precision"], precision);
        (outcome.snr_db(), folder.read("model.bin").len())
    };
    for soc in ["QCS6490", "SM8650"] {
        let [w4a16, w8a8, w8a16] = ["w4a16", "w8a8", "w8a16"].map(|precision| ratio(soc, precision).0);
        assert!(
            w4a16 > 15.0 && w8a8 > w4a16 + 10.0 && w8a16 > w8a8 + 3.0,
            "{soc}: {w4a16} {w8a8} {w8a16}"
        );
        let checked = folder.hexlift("check model.bin --json --soc QCS6490").codes();
        assert!(
            !checked.iter().any(|code| code.ends_with("fp16-unsupported")),
            "{checked:?}"
        );
    }
    assert!(ratio("SM8650", "w16a16").0 > 52.0);
}

#[test]
fn every_method_gives_a_right_result_and_a_file_that_repeats_it() {
    let (folder, mut binaries) = (with_data(&tower()), Vec::new());
    let methods = [
        "",
        "--ranges Min-Max",
        "--ranges percentile=99.9",
        "--equalize",
        "--no-bias-correction",
        "--quantized-io",
    ];
    for method in methods {
        assert!(
            folder
                .hexlift(&format!("{COMPILE} --soc SM8550 --precision w8a8 {method}"))
                .ok()
                .snr_db()
                > 25.0,
            "{method}"
        );
        folder
            .hexlift("compile model.onnx --soc SM8550 --encodings model.bin.encodings -o again.bin --no-verify")
            .ok();
        assert!(folder.read("again.bin") == folder.read("model.bin"), "{method}");
        assert_eq!(folder.read("again.bin.encodings"), folder.read("model.bin.encodings"));
        // So few values have no tail, and the least error is that of their extremes.
        assert_eq!(
            binaries.contains(&folder.read("model.bin")),
            method.ends_with("Max"),
            "{method}"
        );
        binaries.push(folder.read("model.bin"));
    }
}

#[test]
fn inputs_and_outputs_are_floats_unless_asked_in_every_format() {
    let folder = with_data(&tower());
    for file in ["out.bin", "out.pte", "out.onnx"] {
        for (flag, dtype) in [("", "float32"), ("--quantized-io", "uint16")] {
            folder
                .hexlift(&format!("{COMPILE} --soc QCS6490 --precision w8a16 -o {file} {flag}"))
                .ok();
            let input = folder.hexlift(&format!("inspect {file} --json")).json()["contexts"][0]["graphs"][0]["inputs"]
                [0]
            .take();
            assert_eq!(
                (input["dtype"].as_str(), input["encoding"]["scale"].is_f64()),
                (Some(dtype), !flag.is_empty()),
                "{input}"
            );
            assert!(
                folder
                    .hexlift(&format!("verify {file} --against model.onnx --json"))
                    .ok()
                    .snr_db()
                    > 30.0
            );
        }
    }
    folder.write_npz("loud.npz", &[("image", ramp(&[1, 3, 12, 12], 0.0, 255.0))]);
    folder
        .hexlift(&format!("{COMPILE} --soc QCS6490 --precision w8a8"))
        .ok();
    assert_eq!(
        folder.hexlift("run model.bin --input loud.npz -o y.npz --json").codes(),
        ["warning wrong-output-quantized-io"]
    );
}

/// Attention over 16 positions, masked by `mask` in the way that `apply` builds.
fn attention(mask: DType, apply: fn(&mut Seeded, &str) -> String) -> Seeded {
    let mut g = Seeded::new(0);
    let (x, _) = (g.input("x", &[1, 16, 8]), g.typed_input("mask", mask, &[1, 1, 16]));
    let keys = g.transpose(&x, &[0, 2, 1]);
    let scores = g.op("MatMul", [&x, &keys]);
    let scores = g.with("Mul", &scores, 0.3);
    let masked = apply(&mut g, &scores);
    let shares = g.op("Softmax", [&masked]);
    let y = g.op("MatMul", [&shares, &x]);
    g.output("y", &y);
    g
}

#[test]
fn masks_spoil_no_range_even_if_calibration_had_no_padding() {
    fn added(g: &mut Seeded, scores: &str, lowest: f32) -> String {
        let (keep, one) = (g.cast("mask", DType::Float32), g.scalar(1.0));
        let padding = g.op("Sub", [&one, &keep]);
        let mask = g.with("Mul", &padding, lowest);
        g.op("Add", [scores, &mask])
    }
    fn chosen(g: &mut Seeded, scores: &str, lowest: f32) -> String {
        let lowest = g.scalar(lowest);
        g.op("Where", ["mask", scores, &lowest])
    }
    let forms = [
        (
            attention(DType::Int64, |g, scores| added(g, scores, f32::MIN)),
            DType::Int64,
            [1.0, 0.0],
        ),
        (
            attention(DType::Float32, |g, scores| added(g, scores, -10_000.0)),
            DType::Float32,
            [1.0, 0.0],
        ),
        (
            attention(DType::Float32, |g, scores| added(g, scores, -100.0)),
            DType::Float32,
            [1.0, 0.0],
        ),
        (
            attention(DType::Bool, |g, scores| chosen(g, scores, -50.0)),
            DType::Bool,
            [1.0, 0.0],
        ),
        (
            attention(DType::Bool, |g, scores| chosen(g, scores, f32::NEG_INFINITY)),
            DType::Bool,
            [1.0, 0.0],
        ),
        (
            attention(DType::Float32, |g, scores| g.op("Add", [scores, "mask"])),
            DType::Float32,
            [0.0, f64::NEG_INFINITY],
        ),
    ];
    for (index, (mut g, dtype, [kept, dropped])) in forms.into_iter().enumerate() {
        let (folder, x) = (Folder::with_model(&g), g.sample().remove(0).1);
        let mask = |length| {
            Tensor::from_reals(
                dtype,
                &[1, 1, 16],
                (0..16).map(|at| if at < length { kept } else { dropped }),
            )
        };
        folder.write_npz("data/full.npz", &[("x", x.clone()), ("mask", mask(16))]);
        folder.write_npz("padded.npz", &[("x", x), ("mask", mask(9))]);
        for (flags, least) in [
            ("--soc QCS6490 --precision w8a8", 25.0),
            ("--soc SM8650 --precision w8a16", 50.0),
        ] {
            let ratio = folder
                .hexlift(&format!("{COMPILE} {flags} --input padded.npz"))
                .snr_db();
            assert!(ratio > least, "form {index}, {flags}: {ratio}");
        }
    }
}

#[test]
fn a_large_bias_beside_tiny_weights_and_dead_channels_do_not_overflow() {
    let mut g = GraphBuilder::new(21);
    let x = g.input("x", &[4, 3]);
    let weights = g.constant(Tensor::from_f32(
        &[3, 3],
        [1e-9, 0.0, 0.5, -1e-9, 0.0, 0.25, 1e-9, 0.0, -1.0],
    ));
    let bias = g.constant(Tensor::from_f32(&[3], [3.0, -2.0, 0.0]));
    let y = g.op("Gemm", [&x, &weights, &bias]);
    let zeros = g.op("Sub", [&x, &x]);
    let y = g.op("Add", [&y, &zeros]);
    g.output("y", &y);
    for (precision, least) in [(Precision::W8A8, 35.0), (Precision::W8A16, 50.0)] {
        assert_quantizes(
            &g,
            "SM8650",
            precision,
            &named(&[("x", ramp(&[4, 3], -1.0, 2.0))]),
            least,
        );
    }
}

#[test]
fn values_beyond_fp16_are_no_trouble() {
    let mut g = Seeded::new(0);
    let x = g.input("x", &[4, 8]);
    let y = g.with("Mul", &x, 3.0);
    g.output("y", &y);
    let (folder, sample) = (Folder::with_model(&g), [("x", ramp(&[4, 8], -5e5, 1e5))]);
    folder.write_npz("data/x.npz", &sample);
    assert!(
        folder
            .hexlift(&format!("{COMPILE} --soc SM8650 --precision w8a16"))
            .ok()
            .snr_db()
            > 60.0
    );
    assert_eq!(
        folder
            .hexlift("run model.bin --input data -o y.npz --json")
            .ok()
            .codes(),
        [""; 0]
    );
    folder.write_npz("nan.npz", &[("x", sample[0].1.map(|_| f64::NAN))]);
    folder
        .hexlift("run model.bin --input nan.npz -o y.npz --json")
        .fails(1, "input-mismatch");
}

#[test]
fn sixteen_bits_leave_room_for_values_that_calibration_did_not_see() {
    let mut g = Seeded::new(0);
    let (audio, steps, scores) = (
        g.input("audio", &[32]),
        g.typed_input("steps", DType::Int32, &[32]),
        g.input("scores", &[32]),
    );
    let (steps, powers) = (g.cast(&steps, DType::Float32), g.op("Exp", [&scores]));
    for (name, value, factor) in [("a", audio, 1e-4), ("b", steps, 0.5), ("c", powers, 1e8)] {
        let y = g.with("Mul", &value, factor);
        g.output(name, &y);
    }
    let folder = Folder::with_model(&g);
    for (file, reach) in [("data/seen.npz", 1.0), ("unseen.npz", 1.8)] {
        let (audio, steps) = (
            ramp(&[32], -8000.0 * reach, 8000.0 * reach),
            ramp(&[32], 0.0, 120.0 * reach).cast(DType::Int32),
        );
        folder.write_npz(
            file,
            &[
                ("audio", audio),
                ("steps", steps),
                ("scores", ramp(&[32], -22.0, -19.0)),
            ],
        );
    }
    folder
        .hexlift(&format!(
            "{COMPILE} --soc QCS6490 --precision w8a16 --input unseen.npz --min-snr 40"
        ))
        .ok();
    folder
        .hexlift(&format!("{COMPILE} --soc QCS6490 --precision w8a8 --min-snr 20"))
        .ok();
}

#[test]
fn padding_on_several_axes_is_right() {
    let mut g = Seeded::new(0);
    for case in 0..24 {
        let (shape, fill) = (
            [1, g.size(1..=9), g.size(4..=12), g.pick(&[3, 16, 40])],
            g.pick(&[0.0, 0.5]),
        );
        let pads = [0; 8].map(|_| g.pick(&[0, 0, 1, 3]));
        let (x, pads, fill) = (g.live(&shape), g.ints(&pads), g.scalar(fill));
        let y = g.op("Pad", [&x, &pads, &fill]);
        g.output(&format!("y{case}"), &y);
    }
    let sample = g.sample();
    assert_quantizes(&g, "QCS6490", Precision::W8A8, &sample, 30.0);
}

#[test]
fn strided_columns_fold_into_channels_exactly() {
    let mut g = Seeded::new(3);
    for case in 0..12 {
        let (stride, kernel, channels) = (g.size(2..=3), g.size(5..=7), g.size(1..=4));
        let (shape, pads) = (
            [1, channels, 9, stride * g.size(4..=6)],
            [0; 4].map(|_| g.size(0..=3) as i64),
        );
        let (x, weights) = (g.live(&shape), g.random(&[4, channels, 3, kernel]));
        let y = g
            .node("Conv", [&x, &weights])
            .attr("strides", [2, stride as i64])
            .attr("pads", pads)
            .finish();
        g.output(&format!("y{case}"), &y);
    }
    let (mut settings, sample) = (QuantizeSettings::default(), g.sample());
    settings.precision = Some(Precision::W8A8);
    let (imported, inputs) = (import(&g), Vec::from_iter(sample.iter().map(|it| it.1.clone())));
    let setup = QuantizeSetup::new(&imported, &settings, Default::default(), true).unwrap();
    let optimized = optimize(&imported, &setup.pass_options(PassOptions::default()));
    assert!(optimized.rewrites()["fold-column-stride"] >= 8);
    let [folded, plain] = [optimized.graph(), &imported.graph].map(|graph| [graph.evaluate(&inputs).unwrap()]);
    assert!(setup.worst_noise(&[], &folded, &plain).db() > 100.0);
    assert_quantizes(&g, "QCS6490", Precision::W8A8, &sample, 30.0);
}

#[test]
fn a_target_raises_only_the_layer_that_needs_it() {
    // `spiked` has a few values that are a hundred times the others, and that its reader does not use.
    let mut g = GraphBuilder::new(21);
    let (x, first, second) = (g.input("x", &[16, 8]), g.random(&[8, 8]), g.random(&[8, 8]));
    let x = g.op("MatMul", [&x, &first]);
    let (spike, mut rows) = (
        g.constant(Tensor::from_f32(
            &[8],
            (0..8).map(|at| if at == 0 { 200.0 } else { 0.0 }),
        )),
        ramp(&[8, 8], -1.0, 1.0).to_f32(),
    );
    let x = g.op("Sin", [&x]);
    g.node("Add", [&x, &spike]).named("spike").finish_as(&["spiked"]);
    rows[..8].fill(0.0);
    let rows = g.constant(Tensor::from_f32(&[8, 8], rows));
    let x = g.op("MatMul", ["spiked", &rows]);
    let y = g.op("MatMul", [&x, &second]);
    g.output("y", &y);
    let (folder, compile) = (with_data(&g), format!("{COMPILE} --soc QCS6490 --precision w8a8"));
    assert!(folder.hexlift(&compile).snr_db() < 15.0);

    let mixed = folder.hexlift(&format!("{compile} --target-snr 28dB")).ok();
    assert!(mixed.snr_db() >= 28.0);
    assert_eq!(mixed.json()["outputs"][0]["raised"], serde_json::json!(["spiked"]));
    assert_eq!(mixed.json()["outputs"][0]["precision"], "w8a8+w8a16");
    folder
        .hexlift("compile model.onnx --soc QCS6490 --encodings model.bin.encodings -o again.bin --no-verify")
        .ok();
    assert!(folder.read("again.bin") == folder.read("model.bin"));

    assert!(
        folder
            .hexlift(&format!("{compile} --layer-precision spi*=w8a16"))
            .ok()
            .snr_db()
            >= 28.0
    );
    folder
        .hexlift(&format!("{compile} --layer-precision spike=fp16"))
        .fails(1, "fp16-unsupported");
    let in_fp16 = folder
        .hexlift(&format!(
            "{COMPILE} --soc SM8650 --precision w8a8 --layer-precision spike=fp16"
        ))
        .ok();
    assert!(in_fp16.snr_db() >= 28.0 && in_fp16.json()["outputs"][0]["precision"] == "w8a8+fp16");
    folder
        .hexlift(&format!("{compile} --layer-precision spoke=w8a16"))
        .fails(2, "usage");
    folder
        .hexlift(&format!("{compile} --target-snr 120 --no-verify"))
        .fails(1, "verification-failed");
}

#[test]
fn bad_calibration_data_is_named_and_stray_files_are_not() {
    let folder = with_data(&tower());
    let compile = |data: &str| {
        folder.hexlift(&format!(
            "compile model.onnx --soc QCS6490 --precision w8a8 --json {data}"
        ))
    };
    let message = |data: &str, code: &str| compile(data).fails(2, code)["message"].as_str().unwrap().to_owned();
    assert!(
        compile("").fails(2, "calibration-missing")["fix"]
            .as_str()
            .unwrap()
            .contains("--calibration")
    );
    folder
        .hexlift("compile model.onnx --soc SM8650 --calibration data --json")
        .fails(2, "usage");
    folder.write("empty/.DS_Store", "x");
    assert_eq!(
        message("--calibration empty", "input-unreadable"),
        "`empty` holds no samples"
    );

    let image = |value: f32| [("image", Tensor::from_f32(&[1, 3, 12, 12], [value; 432]))];
    folder.write_npz("zeros.npz", &image(0.0));
    assert!(message("--calibration zeros.npz", "calibration-invalid").contains("`image` is zero throughout"));
    folder.write_npz("data/5.npz", &image(f32::NAN));
    assert_eq!(
        message("--calibration data", "calibration-invalid"),
        "`data/5.npz`: input `image`: it holds NaN"
    );
    folder.write_npz("data/5.npz", &[("image", ramp(&[1, 3, 12, 11], 0.0, 1.0))]);
    assert!(message("--calibration data", "input-mismatch").starts_with("`data/5.npz`: `image` has the shape"));
    assert_eq!(folder.list("."), ["data", "empty", "model.onnx", "zeros.npz"]);

    folder.remove("data/5.npz");
    folder.write_npz("data/5.NPZ", &image(1.0));
    [".DS_Store", "._0.npz", "labels.txt", "Thumbs.db"]
        .iter()
        .for_each(|name| folder.write(&format!("data/{name}"), "x"));
    assert_eq!(compile("--calibration data").ok().json()["verification"]["samples"], 8);
}

#[test]
fn images_are_prepared_as_the_flags_say_and_that_is_printed() {
    let (folder, mut png) = (Folder::with_model(&tower()), Cursor::new(Vec::new()));
    // The centre is one colour, and the sides another.
    let pixel = |x: u32, _| {
        image::Rgb(if (20..60).contains(&x) {
            [255_u8, 51, 0]
        } else {
            [0, 0, 255]
        })
    };
    image::RgbImage::from_fn(80, 24, pixel)
        .write_to(&mut png, image::ImageFormat::Png)
        .unwrap();
    folder.write("data/A.PNG", png.into_inner());
    let first_pixel = |resize, mean: &[f32], deviation: f32| {
        let mut how = Preprocessing::default();
        (how.resize, how.mean, how.deviation) = (resize, mean.to_vec(), vec![deviation]);
        let inputs = [("image".to_owned(), TensorType::new(DType::Float32, [1, 3, 12, 12]))];
        let values = session()
            .read_data(&Data::Images(folder.path("data"), how), &inputs)
            .unwrap()[0][0]
            .1
            .to_f32();
        [0, 144, 288].map(|at| (100.0 * values[at]).round())
    };
    assert_eq!(first_pixel(Resize::Stretch, &[0.0], 1.0), [0.0, 0.0, 100.0]);
    assert_eq!(first_pixel(Resize::Crop, &[0.5, 0.1, 0.0], 0.25), [200.0, 40.0, 0.0]);
    assert_eq!(
        first_pixel(Resize::ShorterSide(16), &[127.5], 127.5),
        [100.0, -60.0, -100.0]
    );

    let flags = "--soc SM8650 --precision w8a16 --resize 16 --mean [0.5,0.4,0.3] --std 0.2";
    let printed = folder.hexlift(&format!("{COMPILE} {flags}")).ok().stderr;
    assert!(
        printed.contains("shorter side of 16") && printed.contains("mean [0.5, 0.4, 0.3] and deviation [0.2]"),
        "{printed}"
    );
    folder
        .hexlift(&format!("{COMPILE} --soc SM8650 --precision w8a8 --std 0"))
        .fails(2, "usage");
}

#[test]
fn a_dead_channel_does_not_come_out_as_noise() {
    let mut g = Seeded::new(0);
    let weights = (0..64 * 8).map(|at| (at * 37 % 101 - 50) as f32 * if at % 8 == 1 { 1e-12 } else { 0.01 });
    let (x, weights) = (g.live(&[4, 64]), g.constant(Tensor::from_f32(&[64, 8], weights)));
    let y = g.op("MatMul", [&x, &weights]);
    g.output("y", &y);
    let sample = g.sample();
    crate::support::assert_quantizes(&g, "QCS6490", hexlift::Precision::W8A16, &sample, 35.0);
}

#[test]
fn an_outlier_channel_does_not_shift_the_others() {
    let mut g = Seeded::new(0);
    let weights = (0..32 * 8).map(|at| (at * 37 % 101 - 50) as f32 * if at % 8 == 0 { 1.0 } else { 0.003 });
    let (x, weights) = (g.live(&[64, 32]), g.constant(Tensor::from_f32(&[32, 8], weights)));
    let sums = g.op("MatMul", [&x, &weights]);
    let ordinary = g.with_lists("Slice", &sums, &[&[1], &[8], &[1]]);
    g.output("all", &sums);
    g.output("ordinary", &ordinary);
    let sample = g.sample();
    assert_quantizes(&g, "QCS6490", Precision::W8A16, &sample, 30.0);
}

#[test]
fn one_layer_can_have_fewer_bits_than_the_rest() {
    let outcome = with_data(&tower())
        .hexlift(&format!("{COMPILE} --soc SM8650 --layer-precision conv2=w4a8"))
        .ok();
    assert!(
        outcome.json()["outputs"][0]["precision"]
            .as_str()
            .unwrap()
            .starts_with("w4a8+"),
        "{outcome}"
    );
}

#[test]
fn a_file_that_was_saved_for_other_weights_is_noticed() {
    let product = |factor: f32| {
        let mut g = GraphBuilder::new(21);
        let (x, weights) = (g.input("x", &[4, 8]), g.constant(ramp(&[8, 8], -factor, factor)));
        let y = g.op("MatMul", [&x, &weights]);
        g.output("y", &y);
        g
    };
    let folder = with_data(&product(1.0));
    folder
        .hexlift(&format!("{COMPILE} --soc SM8650 --precision w8a16"))
        .ok();
    let again = "compile model.onnx --soc SM8650 --encodings model.bin.encodings -o again.bin --no-verify --json";
    assert_eq!(folder.hexlift(again).ok().codes(), [""; 0]);
    folder.write("model.onnx", product(1.3).to_bytes());
    assert_eq!(folder.hexlift(again).ok().codes(), ["warning encodings-mismatch"]);
}

#[test]
fn slopes_may_lie_along_any_axis() {
    let mut g = Seeded::new(0);
    let (x, slopes) = (g.live(&[2, 3, 4, 5]), g.random(&[3, 1, 1]));
    let y = g.op("PRelu", [&x, &slopes]);
    g.output("y", &y);
    let sample = g.sample();
    assert_quantizes(&g, "QCS6490", Precision::W8A16, &sample, 60.0);
    assert_quantizes(&g, "SM8650", Precision::W8A8, &sample, 28.0);
}

#[test]
fn a_large_table_keeps_its_16_bits_and_is_not_read_whole() {
    for (rows, width) in [(33_000, 32), (4_200, 256)] {
        let mut g = GraphBuilder::new(21);
        let ids = g.typed_input("ids", DType::Int64, &[1, 40]);
        let table = g.random_between(&[rows, width], -0.3, 1.0);
        let y = g.op("Gather", [&table, &ids]);
        g.output("y", &y);
        let picked = (0..39).map(|at| at * 101).chain([-1]);
        let sample = named(&[("ids", Tensor::from_integers(DType::Int64, &[1, 40], picked))]);
        for soc in ["QCS6490", "SM8650"] {
            assert_quantizes(&g, soc, Precision::W8A16, &sample, 80.0);
        }

        let folder = Folder::with_model(&g);
        folder.write_npz("data/0.npz", &[("ids", sample[0].1.clone())]);
        let outcome = folder.hexlift(&format!("{COMPILE} --soc SM8650 --precision w8a16 --no-verify"));
        let read = outcome.ok().json()["outputs"][0]["traffic"]["read_bytes"].as_u64();
        assert!(read.unwrap() < (rows * width / 4) as u64, "{read:?}");
    }
}
