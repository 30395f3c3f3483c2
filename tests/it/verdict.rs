//! The second question of a verdict: is each part of each output close enough to the float model's?

use hexlift::{DType, Tensor};
use hexlift_compiler::{Closeness, Parts};

use crate::models::{Seeded, import, ramp, tower, with_data};

const JOINS: [&str; 6] = ["concat", "scaled after", "transposed", "chosen", "padded", "one layer"];

fn layer(g: &mut Seeded, x: &str, outputs: usize) -> String {
    let weights = g.random(&[16, outputs]);
    g.op("MatMul", [x, &weights])
}

/// `y[1, 50, 6]`: four columns of coordinates up to 640, and two of scores below 1.
fn detector(join: &str) -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 50, 16]);
    let units = g.constant(Tensor::from_f32(&[6], [640.0, 640.0, 640.0, 640.0, 0.25, 0.25]));
    let shares = |g: &mut Seeded, count| {
        let logits = layer(g, &x, count);
        g.op("Sigmoid", [&logits])
    };
    let [boxes, scores] = if join == "chosen" { [6, 6] } else { [4, 2] }.map(|count| shares(&mut g, count));
    let (pixels, small) = (g.with("Mul", &boxes, 640.0), g.with("Mul", &scores, 0.25));
    let y = match join {
        "concat" => g.node("Concat", [&pixels, &small]).attr("axis", 2).finish(),
        "scaled after" => {
            let joined = g.node("Concat", [&boxes, &scores]).attr("axis", 2).finish();
            g.op("Mul", [&joined, &units])
        }
        "transposed" => {
            let rows = [&pixels, &small].map(|part| g.transpose(part, &[0, 2, 1]));
            let joined = g.node("Concat", rows).attr("axis", 1).finish();
            g.transpose(&joined, &[0, 2, 1])
        }
        "chosen" => {
            let is_box = g.constant(Tensor::from_integers(DType::Bool, &[6], [1, 1, 1, 1, 0, 0]));
            g.op("Where", [&is_box, &pixels, &small])
        }
        "padded" => {
            let left = g.with_lists("Pad", &pixels, &[&[0, 0, 0, 0, 0, 2]]);
            let right = g.with_lists("Pad", &small, &[&[0, 0, 4, 0, 0, 0]]);
            g.op("Add", [&left, &right])
        }
        _ => {
            let sums = layer(&mut g, &x, 6);
            g.op("Mul", [&sums, &units])
        }
    };
    g.output("y", &y);
    g
}

/// How close the model's first output would be if the NPU changed each element so, given its position.
fn closeness(g: &mut Seeded, change: impl Fn(usize, f32) -> f32) -> Closeness {
    let (program, inputs) = (
        import(g),
        Vec::from_iter(g.sample().into_iter().map(|(_, tensor)| tensor)),
    );
    let expected = program.run(&inputs).unwrap().remove(0);
    let changed = expected.to_f32().into_iter().enumerate().map(|(at, x)| change(at, x));
    Closeness::measure(
        &Parts::of_outputs(&program)[0],
        &[(Tensor::from_f32(expected.shape(), changed), expected)],
    )
}

#[test]
fn boxes_hide_no_scores_however_they_are_joined() {
    for join in JOINS {
        let found = closeness(&mut detector(join), |at, x| if at % 6 < 4 { x } else { 0.0 });
        assert!(
            found.noise.db() < 1.0 && found.relative_error > 0.9,
            "{join}: {found:?}"
        );
        assert_eq!(found.noisiest_part.unwrap().share, 1.0 / 3.0, "{join}");
    }
}

#[test]
fn scores_keep_their_precision_however_they_are_joined() {
    for join in JOINS {
        let folder = with_data(&detector(join));
        for (flags, least) in [("SM8650 --precision w8a16", 40), ("SM8750 --precision w8a8", 28)] {
            folder
                .hexlift(&format!(
                    "compile model.onnx --soc {flags} --calibration data --min-snr {least}"
                ))
                .ok();
        }
        folder
            .hexlift("compile model.onnx --soc SM8750 --encodings model.bin.encodings -o again.bin --no-verify")
            .ok();
        assert!(folder.read("again.bin") == folder.read("model.bin"), "{join}");
    }
}

#[test]
fn without_fp16_a_join_gets_16_bits() {
    let folder = with_data(&detector("scaled after"));
    let compile = "compile model.onnx --soc QCS6490 --precision w8a8 --calibration data --json";
    assert!(folder.hexlift(compile).ok().snr_db() > 30.0);
    // The output's type is the app's to choose here, so the scores are lost, and the verdict says so.
    let finding = folder
        .hexlift(&format!("{compile} --quantized-io"))
        .fails(1, "verification-failed");
    assert!(
        finding["message"]
            .as_str()
            .unwrap()
            .starts_with("a part of output `y` (33% of it"),
        "{finding}"
    );
}

#[test]
fn an_offset_hides_no_signal() {
    for offsets in [[1013.0; 4], [1013.0, 2020.0, -500.0, 300.0]] {
        let mut g = Seeded::new(0);
        let (x, constant) = (g.live(&[8, 16]), g.constant(Tensor::from_f32(&[4], offsets)));
        let signal = layer(&mut g, &x, 4);
        let y = g.op("Add", [&signal, &constant]);
        g.output("y", &y);
        let found = closeness(&mut g, |at, _| offsets[at % 4]);
        assert!(
            found.noise.db() < 1.0 && found.relative_error > 0.4,
            "{offsets:?}: {found:?}"
        );
        with_data(&g)
            .hexlift("compile model.onnx --soc SM8650 --input data --json")
            .fails(1, "verification-failed");
    }
}

#[test]
fn only_a_mask_is_a_mask() {
    let output = |is_mask: bool| {
        let mut g = Seeded::new(0);
        let x = g.live(&[64]);
        let y = if is_mask {
            let (keep, fill) = (g.live_as(DType::Bool, &[64]), g.scalar(f32::MIN));
            g.op("Where", [&keep, &x, &fill])
        } else {
            let depths = g.constant(ramp(&[64], -9000.0, -6000.0));
            let deep = g.op("Add", [&x, &depths]);
            g.node("Concat", [&x, &deep]).attr("axis", 0).finish()
        };
        g.output("y", &y);
        g
    };
    let moderate = |_, x: f32| if x < -5000.0 { -5500.0 } else { x };
    assert_eq!(closeness(&mut output(true), moderate).relative_error, 0.0);
    assert!(closeness(&mut output(false), moderate).relative_error > 0.3);
    assert!(closeness(&mut output(true), |_, x| if x < -5000.0 { x } else { 0.0 }).relative_error > 0.9);
    assert!(closeness(&mut output(true), |_, x| x.max(-30.0)).relative_error > 0.9);
}

#[test]
fn samples_are_held_out_of_calibration_if_there_are_enough() {
    let folder = with_data(&tower());
    let compile = "compile model.onnx --soc SM8650 --precision w8a8 --calibration data --json";
    let few = folder.hexlift(compile).ok().json()["verification"].take();
    assert_eq!((&few["samples"], &few["calibration_inputs"]), (&8.into(), &true.into()));

    // Of ten, the third and the eighth are held out. Had this one calibrated, it would not be clipped.
    folder.write_npz("data/1a.npz", &[("image", ramp(&[1, 3, 12, 12], -40.0, 40.0))]);
    folder.write_npz("data/9.npz", &[("image", ramp(&[1, 3, 12, 12], -1.0, 1.0))]);
    let outcome = folder.hexlift(compile);
    outcome.fails(1, "verification-failed");
    let enough = outcome.json()["verification"].take();
    assert_eq!(
        (&enough["samples"], &enough["calibration_inputs"]),
        (&2.into(), &false.into())
    );
}

#[test]
fn a_partition_is_held_to_its_plan_too() {
    let mut g = Seeded::new(0);
    let (x, weights) = (g.live(&[1, 3, 16, 16]), g.random(&[4, 3, 9, 9]));
    let sums = g.node("Conv", [&x, &weights]).attr("pads", [4; 4]).finish();
    let y = g.op("Tan", [&sums]);
    g.output("sums", &sums);
    g.output("y", &y);
    let folder = with_data(&g);
    let mut command = folder
        .command("compile model.onnx --soc SM8650 --allow-cpu -o out.onnx --precision w8a16 --calibration data --json");
    command.args(["--disable-rule", "repair"]);
    folder
        .execute(command.env("HEXLIFT_NO_WORKAROUNDS", "nine-by-nine"))
        .fails(1, "compiler-fault");
}
