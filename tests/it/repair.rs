//! Faults of Qualcomm's compiler that `compile` meets with no workaround, since that is switched off.

use hexlift::{DType, Remedy, Tensor};
use hexlift_onnx::Model;
use serde_json::{Value, json};

use crate::{
    models::{Seeded, signed, with_data},
    support::{Folder, Outcome, home},
};

const W8A16: &str = "--precision w8a16 --calibration data";

fn compile(folder: &Folder, flags: &str) -> Outcome {
    folder.hexlift(&format!("compile model.onnx --soc SM8650 --json {flags}"))
}

/// The names of the nodes that have any remedy.
fn repaired_nodes(outcome: &Outcome) -> Vec<String> {
    let repairs = outcome.json()["repairs"].as_array().unwrap().clone();
    let of_repair = |repair: Value| serde_json::from_value::<Vec<String>>(repair["nodes"].clone()).unwrap();
    repairs.into_iter().flat_map(of_repair).collect()
}

fn conv(g: &mut Seeded, name: &str, x: &str, kernel: [usize; 4]) -> String {
    let weights = g.random(&kernel);
    let pads = signed(&[kernel[2] / 2, kernel[3] / 2].repeat(2));
    g.node("Conv", [x, &weights]).named(name).attr("pads", pads).finish()
}

/// A chain of convolutions of which two, `wide1` and `wide3`, are 9×9 and read three channels.
fn with_two_faults() -> Seeded {
    let mut g = Seeded::new(0);
    let mut x = g.live(&[1, 3, 16, 16]);
    for block in 0..5 {
        let side = if block % 2 == 1 { 9 } else { 3 };
        x = conv(&mut g, &format!("wide{block}"), &x, [4, 3, side, side]);
        x = g.op("Relu", [&x]);
        x = conv(&mut g, &format!("narrow{block}"), &x, [3, 4, 1, 1]);
    }
    g.output("y", &x);
    g
}

#[test]
fn a_miscompile_is_repaired_where_it_is_and_the_saved_files_repeat_that() {
    let folder = with_data(&with_two_faults());
    let without = "--disable-rule nine-by-nine";
    compile(&folder, &format!("{W8A16} {without},repair")).fails(1, "compiler-fault");
    let repaired = compile(&folder, &format!("{W8A16} {without}")).ok();
    assert_eq!(repaired_nodes(&repaired), ["wide1", "wide3"], "{repaired}");
    assert!(repaired.codes().contains(&"note repaired".to_owned()), "{repaired}");

    // The debug build has the repairs too, or its layers would be wrong.
    let verified = folder.hexlift("verify model.bin --against model.onnx --input data/0.npz --layers --json");
    let verification = verified.ok().json()["verification"].take();
    assert_eq!(verification["plan"][0]["passed"], true);
    let layers = verification["layers"].as_array().unwrap();
    assert!(layers.iter().all(|layer| layer["drift"].is_null()), "{layers:?}");

    for saved in [
        format!("{W8A16} --choices model.bin.choices.json"),
        "--encodings model.bin.encodings".to_owned(),
    ] {
        let again = folder.hexlift(&format!(
            "compile model.onnx --soc SM8650 {without} {saved} --no-verify -o again.bin"
        ));
        again.ok();
        assert!(folder.read("again.bin") == folder.read("model.bin"), "{saved}");
    }
}

#[test]
fn a_wrong_fusion_is_parted() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 3, 33, 7]);
    let sums = conv(&mut g, "layer", &x, [16, 3, 1, 1]);
    let gate = g.op("Sigmoid", [&sums]);
    let y = g.op("Mul", [&sums, &gate]);
    g.output("y", &y);
    let repaired = compile(&with_data(&g), &format!("{W8A16} --disable-rule fused-silu")).ok();
    assert_eq!(repaired_nodes(&repaired).len(), 1, "{repaired}");
}

#[test]
fn a_missing_kernel_a_refusal_and_a_crash_are_repaired() {
    type Build = fn(&mut Seeded) -> String;
    let cases: [(&str, &str, Build); 3] = [
        ("reshaped-sigmoid", "op-prepare-failed", |g| {
            let x = g.live(&[2, 3, 4, 2, 5]);
            g.op("Sigmoid", [&x])
        }),
        ("negative-to-bool", "op-validation-failed", |g| {
            let x = g.live(&[4, 16]);
            g.cast(&x, DType::Bool)
        }),
        ("column-pool", "worker-crashed", |g| {
            let x = g.live(&[1, 4, 8, 8]);
            let pool = g.node("MaxPool", [&x]).attr("kernel_shape", [3, 1]);
            pool.attr("strides", [2, 2]).finish()
        }),
    ];
    for (erratum, code, build) in cases {
        let mut g = Seeded::new(0);
        let y = build(&mut g);
        g.output("y", &y);
        let folder = with_data(&g);
        let failed = compile(&folder, &format!("--input data/0.npz --disable-rule {erratum},repair"));
        assert_eq!(failed.codes(), [format!("error {code}")], "{failed}");
        let repaired = compile(&folder, &format!("--input data/0.npz --disable-rule {erratum}")).ok();
        assert_eq!(repaired_nodes(&repaired).len(), 1, "{repaired}");
    }
}

#[test]
fn a_compiler_that_hangs_is_stopped() {
    let mut g = Seeded::new(0);
    let operands = [g.live(&[1, 1]), g.random(&[1, 10])];
    let y = g.op("MatMul", operands);
    g.output("y", &y);
    compile(&with_data(&g), &format!("{W8A16} --disable-rule single-feature,repair")).fails(3, "compiler-hung");
}

#[test]
fn a_partition_is_repaired_too() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 3, 16, 16]);
    let sums = conv(&mut g, "wide", &x, [4, 3, 9, 9]);
    let bounded = g.op("Tanh", [&sums]);
    let y = g.op("Tan", [&bounded]);
    g.output("y", &y);
    let flags = format!("{W8A16} --allow-cpu -o out.onnx --disable-rule nine-by-nine");
    assert_eq!(repaired_nodes(&compile(&with_data(&g), &flags).ok()), ["wide"]);
}

#[test]
fn a_fault_with_no_remedy_gets_a_reproducer_that_has_nothing_of_the_model() {
    let mut g = Seeded::new(0);
    let x = g.input("secret_input", &[4, 16]);
    let numbers = Tensor::from_f32(&[4, 16], (0..64).map(|at| 20_001.5 + 613.0 * at as f32));
    let divisors = g.constant(numbers.clone());
    let mut y = g.op("Abs", [&x]);
    y = g.node("Add", [&y, &divisors]).named("secret_sum").finish();
    y = g.node("Div", [&divisors, &y]).named("secret_quotient").finish();
    y = g.op("Sqrt", [&y]);
    g.output("secret_output", &y);
    let folder = Folder::with_model(&g);
    folder.write_npz("x.npz", &[("secret_input", Tensor::from_f32(&[4, 16], [1.5; 64]))]);

    let finding = compile(&folder, "--input x.npz --disable-rule large-divisor").fails(1, "compiler-fault");
    assert!(!folder.path("model.bin").exists());
    let fix = finding["fix"].as_str().unwrap();
    assert!(fix.contains("among `secret_quotient`."), "{fix}");
    let place = home().join(fix.split('`').find_map(|part| part.strip_prefix("[home]/")).unwrap());

    let report = Folder::new();
    let weight_bytes = numbers.to_bytes();
    for name in ["README.txt", "model.onnx", "sample.npz"] {
        let contents = fs_err::read(place.join(name)).unwrap();
        let has = |part: &[u8]| contents.windows(part.len()).any(|window| window == part);
        assert!(!has(b"secret") && !weight_bytes.chunks(4).any(has), "{name}");
        report.write(name, contents);
    }
    let nodes = Model::load(&report.path("model.onnx")).unwrap().graph.nodes;
    assert_eq!(
        Vec::from_iter(nodes.iter().map(|node| &node.op_type)),
        ["Div", "Identity"]
    );
    let readme = String::from_utf8(report.read("README.txt")).unwrap();
    let (_, command) = readme.split_once("    hexlift ").unwrap();
    let arguments = shlex::split(command.lines().next().unwrap()).unwrap();
    assert!(arguments.contains(&"--sdk".to_owned()), "{readme}");
    report
        .execute(report.command("--json").args(arguments))
        .fails(1, "compiler-fault");
}

/// A little of each kind of operator that a remedy treats in its own way.
fn assorted() -> Seeded {
    let mut g = Seeded::new(0);
    let image = g.live(&[1, 8, 10, 12]);
    let rows = g.live(&[2, 6, 40]);
    let [kernel, filters, matrix] = [&[6, 8, 3, 2][..], &[8, 1, 3, 3], &[40, 7]].map(|shape| g.random(shape));
    let indices = g.ints(&[5, 0, 3]);
    let other = g.live(&[2, 40, 3]);
    let strided = g.node("Conv", [&image, &kernel]).attr("strides", [2, 3]);
    let strided = strided.attr("pads", [1, 0, 2, 1]).finish();
    let pooled = g.node("MaxPool", [&image]).attr("kernel_shape", [3, 3]);
    let pooled = pooled.attr("strides", [2, 1]).attr("pads", [1; 4]).finish();
    let results = [
        strided,
        pooled,
        g.node("Conv", [&image, &filters]).attr("group", 8).finish(),
        g.node("Gather", [&rows, &indices]).attr("axis", 1).finish(),
        g.op("MatMul", [&rows, &matrix]),
        g.op("MatMul", [&rows, &other]),
        g.op("Mul", [&rows, &rows]),
        g.op("Sigmoid", [&rows]),
        g.op("Softmax", [&rows]),
        g.with_lists("ReduceSum", &rows, &[&[1]]),
    ];
    for (position, result) in results.iter().enumerate() {
        g.output(&format!("y{position}"), result);
    }
    g
}

#[test]
fn every_remedy_changes_the_binary_and_not_the_results() {
    let g = assorted();
    let folder = with_data(&g);
    let nodes = g.graph.nodes.iter().filter(|node| node.op_type != "Identity");
    let names = Vec::from_iter(nodes.map(|node| &node.name));
    let flags_for = |remedy| match remedy {
        Remedy::Fp16 | Remedy::SixteenBits => "--precision w8a8 --calibration data/0.npz",
        Remedy::UnitProduct => "--precision w8a16 --calibration data/0.npz",
        _ => "--exact none",
    };
    for remedy in Remedy::ALL {
        let flags = format!("{} --input data/0.npz --disable-rule repair", flags_for(remedy));
        compile(&folder, &format!("{flags} --no-verify -o plain.bin")).ok();
        let choices = json!({"hexlift_choices_version": 2, "repairs": {remedy.to_string(): names}});
        folder.write("choices.json", choices.to_string());
        let treated = compile(&folder, &format!("{flags} --choices choices.json -o treated.bin")).ok();
        assert_eq!(treated.json()["repairs"][0]["remedy"], remedy.to_string());
        assert!(folder.read("treated.bin") != folder.read("plain.bin"), "{remedy}");
    }

    let stale = json!({"hexlift_choices_version": 2, "repairs": {"barrier": ["renamed"]}});
    folder.write("choices.json", stale.to_string());
    let warned = compile(&folder, "--choices choices.json --no-verify").ok();
    assert_eq!(warned.codes(), ["warning choices-unreadable"], "{warned}");
}
