//! GPTQ on an ordinary model, and the file that repeats it.

use hexlift::{Code, Precision, Rounding, Tensor};

use super::saved::{Build, file_that_repeats, samples, snr_db};
use crate::models::{Seeded, import, tower, with_data};

/// A strided convolution and a linear layer, whose inputs are mixtures of a few sources, as real features are.
fn correlated(first_weight: f32) -> Seeded {
    let mut g = Seeded::new(0);
    let (x, mixing) = (g.live(&[1, 2, 15, 15]), g.random(&[16, 2, 1, 1]));
    let mixed = g.op("Conv", [&x, &mixing]);
    let features = g.op("Tanh", [&mixed]);
    let kernel = g.random_between(&[24, 16, 3, 3], -0.1, 0.1);
    let hidden = g
        .node("Conv", [&features, &kernel])
        .attr("strides", [2, 2])
        .attr("pads", [1, 0, 1, 0])
        .finish();
    let rows = g.transpose(&hidden, &[0, 2, 3, 1]);
    let weight = |at: usize| {
        if at == 0 {
            first_weight
        } else {
            ((at * at) as f32).sin()
        }
    };
    let matrix = g.constant(Tensor::from_f32(&[24, 10], (0..240).map(weight)));
    let y = g.op("MatMul", [&rows, &matrix]);
    g.output("y", &y);
    g
}

#[test]
fn it_beats_rounding_to_nearest_and_a_file_repeats_it_for_the_same_weights_only() {
    let mut g = correlated(0.5);
    let (model, all) = (import(&g), samples(&mut g, 20));
    let (seen, unseen) = all.split_at(16);
    let build = |rounding| {
        let mut build = Build::calibrated(&model, Precision::W4A16, seen);
        build.settings.rounding = rounding;
        // The mixing would otherwise be most of the noise, and has too few inputs to make up for it.
        build.settings.layers = vec![("Conv_0".to_owned(), Precision::W8A16)];
        build.run().unwrap()
    };
    let gptq = build(Rounding::Gptq);
    let gain = snr_db(&model, &gptq, unseen) - snr_db(&model, &build(Rounding::Nearest), unseen);
    assert!(gain > 3.0, "{gain}");

    let file = file_that_repeats(&model, &gptq, &unseen[0]);
    let error = Build::from_file(&import(&correlated(-0.5)), &file).run().err().unwrap();
    assert_eq!(error.code(), Code::EncodingsMismatch);
}

#[test]
fn the_npu_computes_what_was_rounded_and_verify_knows_it() {
    let folder = with_data(&tower());
    folder
        .hexlift("compile model.onnx --soc SM8650 --precision w4a16 --rounding GPTQ --calibration data")
        .ok();
    let verified = folder
        .hexlift("verify model.bin --against model.onnx --input data --json")
        .ok()
        .json();
    assert_eq!(verified["verification"]["plan"][0]["passed"], true, "{verified}");
    folder
        .hexlift("compile model.onnx --soc SM8650 --encodings model.bin.encodings -o again.bin --no-verify")
        .ok();
    assert_eq!(folder.read("again.bin"), folder.read("model.bin"));
    folder
        .hexlift("compile model.onnx --soc SM8650 --rounding gptq --json")
        .fails(2, "usage");
}
