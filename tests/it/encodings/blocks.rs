//! Weights of four bits in blocks (LPBQ), whether they are asked for or come with the model.

use hexlift::{BlockSize, Code, Precision, Rounding, Tensor};
use hexlift_compiler::Quantized;
use serde_json::{Value, json};

use super::saved::{Build, file_that_repeats, samples, snr_db};
use crate::models::{Seeded, import, with_data};

/// Weights whose size depends on the run of 16 inputs that they are in.
fn uneven(input: usize, output: usize) -> f32 {
    let at = (input * 131 + output * 17) % 1009;
    ((at * at) as f32).sin() * 0.02 * (1 + (input / 16 + output) % 4) as f32
}

/// A convolution of single pixels and a product, which can have blocks, and a product with 8 outputs, which cannot.
fn layers() -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 64, 3, 2]);
    let kernel = (0..128 * 64).map(|at| uneven(at % 64, at / 64));
    let kernel = g.constant(Tensor::from_f32(&[128, 64, 1, 1], kernel));
    let bias = g.random_between(&[128], -0.1, 0.1);
    let convolved = g.op("Conv", [&x, &kernel, &bias]);
    let bent = g.op("Tanh", [&convolved]);
    let mut y = g.transpose(&bent, &[0, 2, 3, 1]);
    for (name, inputs, outputs) in [("y", 128, 64), ("z", 64, 8)] {
        let matrix = (0..inputs * outputs).map(|at| uneven(at / outputs, at % outputs));
        let matrix = g.constant(Tensor::from_f32(&[inputs, outputs], matrix));
        y = g.op("MatMul", [&y, &matrix]);
        g.output(name, &y);
    }
    g
}

fn tensors_in_blocks(quantized: &Quantized) -> usize {
    let plan = quantized.program.lower();
    plan.tensors.iter().filter(|tensor| tensor.blocks.is_some()).count()
}

#[test]
fn blocks_are_more_exact_than_channels_and_a_file_repeats_them() {
    let mut g = layers();
    let (model, all) = (import(&g), samples(&mut g, 44));
    let (seen, unseen) = all.split_at(40);
    let build = |rounding, size: Option<usize>| {
        let mut build = Build::calibrated(&model, Precision::W4A16, seen);
        build.settings.rounding = rounding;
        build.settings.block_size = size.map(|size| BlockSize::try_from(size).unwrap());
        build.run().unwrap()
    };
    for rounding in [Rounding::Nearest, Rounding::Gptq] {
        let blocks = build(rounding, Some(16));
        let gain = snr_db(&model, &blocks, unseen) - snr_db(&model, &build(rounding, None), unseen);
        assert!(gain > 2.0, "{rounding:?}: {gain} dB");
        assert_eq!(tensors_in_blocks(&blocks), 2);

        let file = file_that_repeats(&model, &blocks, &unseen[0]);

        let mut damaged: Value = serde_json::from_str(&file).unwrap();
        damaged["lock"]["weights"][0]["encoding"]["scales"][0] = 99.0.into();
        let error = Build::from_file(&model, &damaged.to_string()).run().err().unwrap();
        assert_eq!(error.code(), Code::EncodingsMismatch);
    }

    assert_eq!(tensors_in_blocks(&build(Rounding::Gptq, Some(128))), 1);
    let too_long = build(Rounding::Nearest, Some(256));
    assert!(too_long.findings[0].message.contains("no layer was given any"));
}

#[test]
fn the_npu_computes_the_blocks_that_were_asked_for() {
    let folder = with_data(&layers());
    for soc in ["QCS6490", "SM8750"] {
        let flags = "--precision w4a16 --block-size 16 --calibration data --disable-rule repair";
        folder.hexlift(&format!("compile model.onnx --soc {soc} {flags}")).ok();
    }
    let verified = folder
        .hexlift("verify model.bin --against model.onnx --input data --json")
        .ok()
        .json();
    assert_eq!(verified["verification"]["plan"][0]["passed"], true, "{verified}");
    folder
        .hexlift("compile model.onnx --soc SM8750 --precision w8a16 --block-size 16 --calibration data --json")
        .fails(2, "usage");
}

#[test]
fn lpbq_from_aimet_is_stored_in_four_bits() {
    const WIDTH: usize = 256;
    const BLOCK: usize = 64;
    const BASE: f32 = 0.001;
    let multiple = |output: usize, block: usize| 1 + (output + 5 * block) % 16;
    let weight = |at: usize| {
        let integer = (at * at % 1009 % 16) as f32 - 8.0;
        integer * BASE * multiple(at % WIDTH, at / WIDTH / BLOCK) as f32
    };
    let mut g = Seeded::new(0);
    let x = g.live(&[2, WIDTH]);
    let matrix = g.constant(Tensor::from_f32(&[WIDTH, WIDTH], (0..WIDTH * WIDTH).map(weight)));
    let y = g.op("MatMul", [&x, &matrix]);
    g.output("y", &y);

    let blocks = WIDTH / BLOCK;
    let multiples = Vec::from_iter((0..WIDTH * blocks).map(|at| multiple(at / blocks, at % blocks)));
    let weights = json!({"name": matrix, "dtype": "INT", "is_sym": true, "bw": 8, "compressed_bw": 4, "enc_type": "LPBQ", "block_size": BLOCK, "scale": vec![BASE; WIDTH], "offset": vec![-128; WIDTH], "per_block_int_scale": multiples});
    let activation = |name: &str| json!({"name": name, "dtype": "INT", "is_sym": false, "bw": 16, "enc_type": "PER_TENSOR", "scale": [2e-4], "offset": [-32768]});
    let file = json!({"version": "1.0.0", "param_encodings": [weights], "activation_encodings": [activation(&x), activation("y")]});
    let folder = with_data(&g);
    folder.write("aimet.encodings", file.to_string());
    let build = |flags: &str| {
        let command =
            format!("compile model.onnx --soc SM8750 --encodings aimet.encodings --input data --json {flags}");
        (folder.hexlift(&command).ok().snr_db(), folder.read("model.bin").len())
    };
    let ((db, narrow), (_, wide)) = (build(""), build("--disable-rule keep-narrow-weights"));
    assert!(
        db > 60.0 && narrow + WIDTH * WIDTH / 3 < wide,
        "{db} dB, {narrow} against {wide}"
    );
}
