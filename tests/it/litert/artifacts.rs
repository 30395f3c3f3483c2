//! Compiled `.tflite` files: ours in the stock LiteRT, and ours and Google's in hexlift's commands.

use std::{env, path::Path};

use hexlift::{Data, NamedTensors};
use hexlift_tensor::{DType, Tensor};
use hexlift_tflite::Model;
use serde_json::json;
use zip::CompressionMethod::Deflated;

use super::{
    builder::{Builder, signature},
    quantizer::quantized,
    reference::{folder_with, is_close, read_npz, run_file, tensors},
};
use crate::{
    fixtures::{AARCH64, android_libraries, library, pinned_build, write_all, zip},
    models::{product, ramp},
    stock::python,
    support::{Folder, session},
};

const INPUTS: [&str; 4] = ["zeta", "unused", "alpha", "ids"];
const OUTPUTS: [&str; 4] = ["sum_dump", "picked", "alpha", "difference"];

/// Its ports have one shape where they can, so that only the numbers show a mix-up. They are listed in neither the
/// order of their names nor that of their use, an input is not read, and an output has an input's name.
fn awkward() -> (Model, NamedTensors) {
    let mut builder = Builder::of(["SUB x:2,3 x:2,3 -> f32:2,3", "GATHER w:3,3 i:2 -> f32:2,3"]);
    let [product, sum] =
        ["MUL @:0 @:1 -> f32:2,3", "TANH @:0 -> f32:2,3 | ADD $ @:1 -> f32:2,3"].map(|line| builder.line(line)[0]);
    builder.line("ABS x:2,3");
    let subgraph = &mut builder.subgraph;
    subgraph.operators.pop();
    subgraph.outputs = vec![sum, subgraph.outputs[1], product, subgraph.outputs[0]];
    let order = [1, 3, 0, 2];
    subgraph.inputs = order.map(|at| subgraph.inputs[at]).to_vec();
    let sample = order
        .iter()
        .zip(INPUTS)
        .map(|(&at, name)| (name.to_owned(), builder.sample[at].1.clone()));
    let mut model = builder.model();
    model.signatures = vec![signature(&model, "awkward-order", 0, &INPUTS, &OUTPUTS)];
    (model, sample.collect())
}

fn build_dispatch_library(folder: &Folder) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let library = env::current_exe().unwrap().with_file_name("libhexlift_capi.so");
    std::os::unix::fs::symlink(library, folder.path("libhexlift.so")).unwrap();
    let mut cc = folder.program("cc");
    cc.args([
        "-std=gnu2x",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        "-o",
        "libLiteRtDispatch_Test.so",
    ])
    .arg(root.join("tests/runtimes/dispatch.c"))
    .arg("-I")
    .arg(root.join("crates/capi/include"))
    .args(["-L.", "-lhexlift", "-Wl,-rpath,$ORIGIN"]);
    folder.execute(&mut cc).ok();
}

#[test]
fn the_stock_runtime_gives_the_models_numbers_under_its_names() {
    // A second signature, whose ports are int8.
    let (mut model, sample) = awkward();
    let layer = Builder::of(["CONV_2D x:1,4,4,3 w:5,3,3,3 w:5 stride_h=1 stride_w=1"]);
    let int8 = quantized(&layer, DType::Int8);
    let [input, output] =
        [&int8.subgraphs[0].inputs, &int8.subgraphs[0].outputs].map(|ports| &int8.subgraphs[0].tensors[ports[0]]);
    let pixels = input.encoding().unwrap().quantize(&layer.sample[0].1, DType::Int8);
    let folder = folder_with(&model);
    folder.write("int8.tflite", int8.to_bytes());
    let floats = run_file(&folder.path("model.tflite"), &tensors(&sample), &[DType::Float32; 4]);
    let integers = run_file(
        &folder.path("int8.tflite"),
        std::slice::from_ref(&pixels),
        &[DType::Int8],
    );
    model.subgraphs.push(int8.subgraphs[0].clone());
    model
        .signatures
        .push(signature(&model, "int8", 1, &["pixels"], &["features"]));
    folder.write("model.tflite", model.to_bytes());
    folder.write("net.onnx", product(0.5).to_bytes());
    let x = ramp(&product(0.5).graph.inputs[0].fixed_type().unwrap().shape, -1.0, 1.0);

    hexlift::write_npz(&folder.path("a.npz"), &[sample]).unwrap();
    folder.write_npz("b.npz", &[("pixels", pixels)]);
    folder.write_npz("c.npz", &[("x", x)]);
    folder
        .hexlift("compile model.tflite --soc SM8650 --input a.npz --input b.npz -o npu.tflite")
        .ok();
    folder.hexlift("compile net.onnx --soc SM8650 -o net.tflite").ok();
    folder.hexlift("run net.tflite --input c.npz -o c.expected.npz").ok();
    build_dispatch_library(&folder);
    let mut stock = python(&folder, "run_litert.py");
    stock
        .env("QNN_LIBRARIES", &session().sdk().unwrap().path)
        .env_remove("LD_LIBRARY_PATH");
    stock.args([
        "npu.tflite,0,a.npz,a.out.npz",
        "npu.tflite,1,b.npz,b.out.npz",
        "net.tflite,0,c.npz,c.out.npz",
    ]);
    // The emulator prints a line of its own first.
    let printed = folder.execute(&mut stock).ok().stdout;
    assert!(printed.ends_with("awkward-order\nint8\nserving_default\n"), "{printed}");

    let results = read_npz(&folder, "a.out.npz");
    assert_eq!(Vec::from_iter(results.iter().map(|(name, _)| name)), OUTPUTS);
    for ((name, actual), expected) in results.iter().zip(&floats) {
        assert!(
            is_close(actual, expected, 0.005),
            "{name}: {actual:?}, not {expected:?}"
        );
    }
    let (_, features) = &read_npz(&folder, "b.out.npz")[0];
    assert!(
        is_close(features, &integers[0], 1.0 / 120.0),
        "{features:?}, not {integers:?}"
    );
    assert_eq!(read_npz(&folder, "c.out.npz"), read_npz(&folder, "c.expected.npz"));

    // The tensors keep their own names and scales too.
    let written = Model::decode(&folder.read("npu.tflite").into()).unwrap();
    for (written, original) in written.subgraphs[1].tensors.iter().zip([input, output]) {
        assert_eq!(
            (&written.name, written.ty(), written.encoding()),
            (&original.name, original.ty(), original.encoding())
        );
    }
    folder
        .hexlift("verify npu.tflite --against model.tflite --graph int8 --input b.npz --layers")
        .ok();
    folder
        .hexlift("verify npu.tflite --against model.tflite --graph awkward_order --input a.npz")
        .ok();
}

#[test]
fn a_file_of_googles_plugin_is_inspected_run_and_verified() {
    let builder = Builder::of([
        "SUB x:2,3 x:2,3 -> f32:2,3",
        "MUL @:1 @:0 -> f32:2,3 | TANH $ -> f32:2,3",
    ]);
    let mut model = builder.model();
    model.subgraphs[0].inputs.reverse();
    model.subgraphs[0].outputs.reverse();
    let folder = folder_with(&model);
    folder
        .execute(python(&folder, "compile_litert.py").args(["model.tflite", "google.tflite"]))
        .ok();

    let report = folder.hexlift("inspect google.tflite --json").ok().json();
    assert_eq!(
        (&report["kind"], &report["contexts"][0]["htp_arch"]),
        (&json!("litert"), &json!(75))
    );
    assert_eq!(report["methods"][0]["inputs"][0]["name"], "x_1");
    folder.hexlift("verify google.tflite --against model.tflite").ok();
    let options = hexlift::RunOptions::new(
        folder.path("google.tflite"),
        Data::Samples(vec![builder.sample.clone()]),
    );
    let results = session().run(&options).unwrap().samples.remove(0);
    let inputs: Vec<Tensor> = tensors(&builder.sample).into_iter().rev().collect();
    let expected = run_file(&folder.path("model.tflite"), &inputs, &[DType::Float32; 2]);
    assert!(
        results
            .iter()
            .zip(&expected)
            .all(|((_, actual), expected)| is_close(actual, expected, 0.005))
    );
    folder.hexlift("check google.tflite --soc SM8650").ok();
    let failure = folder
        .hexlift("compile google.tflite --soc SM8650 --json")
        .fails(2, "model-unreadable");
    assert!(failure["message"].as_str().unwrap().contains("already compiled"));
}

#[test]
fn check_and_deploy_know_the_dispatch_library() {
    const DISPATCH: &str = "libLiteRtDispatch_Qualcomm.so";
    let folder = Folder::with_model(&product(0.5));
    folder
        .hexlift("compile model.onnx --soc SM8650 --no-verify -o net.tflite")
        .ok();
    let mut libraries = android_libraries(pinned_build(), &[75]);
    write_all(&folder, "without", &libraries);
    write_all(&folder, "old", &android_libraries("v2.47.0.260601120000", &[75]));
    let net = folder.read("net.tflite");
    let mut members = Vec::from_iter(
        libraries
            .iter()
            .map(|(name, bytes)| (format!("lib/arm64-v8a/{name}"), &bytes[..])),
    );
    members.extend([
        ("assets/net.tflite".to_owned(), &net[..]),
        ("AndroidManifest.xml".to_owned(), b"libcdsprpc.so"),
    ]);
    folder.write(
        "app.apk",
        zip(
            Deflated,
            &Vec::from_iter(members.iter().map(|(name, bytes)| (&**name, *bytes))),
        ),
    );
    libraries.push((DISPATCH.to_owned(), library(DISPATCH, "libc.so", AARCH64, 0)));
    write_all(&folder, "with", &libraries);

    let codes = |arguments: &str| {
        folder
            .hexlift(&format!("check {arguments} --soc SM8650 --os android --json"))
            .codes()
    };
    assert_eq!(codes("net.tflite --libs with --litert 2.3"), [""; 0]);
    assert_eq!(codes("net.tflite --libs with"), ["note not-checked"]);
    assert_eq!(
        codes("net.tflite --libs without --litert 2.3"),
        ["warning libraries-missing"]
    );
    assert_eq!(codes("app.apk --litert 2.3"), ["error libraries-missing"]);
    let too_old = "error framework-version-mismatch".to_owned();
    assert!(codes("net.tflite --libs old --litert 2.3").contains(&too_old));
    assert!(!codes("net.tflite --libs old --litert 2.2").contains(&too_old));

    let deployed = folder
        .hexlift("deploy net.tflite --soc SM8650 --os android --libs with --litert 2.2 --to out --json")
        .ok();
    assert!(
        deployed.stdout.contains("com.google.ai.edge.litert:litert:2.2.0"),
        "{deployed}"
    );
    let inside = |path: &str| folder.path(&format!("out/{}/{path}", pinned_build()));
    assert!(inside("jniLibs/arm64-v8a").join(DISPATCH).exists());
    assert!(inside("assets/net.tflite").exists());
}
