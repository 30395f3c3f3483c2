//! Files that are not usable models, and models that must be refused.

use hexlift::{DType, Tensor};
use hexlift_compiler::{PassOptions, optimize};
use hexlift_onnx::{GraphBuilder, proto};
use insta::assert_snapshot;

use crate::{
    models::{Seeded, classifier, try_import},
    support::Folder,
};

/// The header of a context binary, which a compile may replace.
const EARLIER: &[u8] = &[0, 0, 0, 2, 0, 0, 0, 3];

/// What the user sees when `model.onnx` is compiled. An earlier output must survive it.
fn failure(folder: &Folder, flags: &str) -> String {
    folder.write("out.bin", EARLIER);
    let before = folder.list(".");
    let outcome = folder.hexlift(&format!("compile model.onnx -q -o out.bin {flags}"));
    assert_eq!(
        (folder.read("out.bin"), folder.list(".")),
        (EARLIER.to_vec(), before),
        "{outcome}"
    );
    outcome.to_string()
}

fn failure_of(contents: impl AsRef<[u8]>) -> String {
    let folder = Folder::new();
    folder.write("model.onnx", contents);
    failure(&folder, "--soc SM8650")
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let whole = classifier().to_bytes();
    let files: [&[u8]; 8] = [
        b"",
        &whole[..whole.len() / 2],
        b"name,score\nresnet,0.7\n",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
        b"\xef\xbb\xbfversion https://git-lfs.github.com/spec/v1\r\noid sha256:00\r\nsize 9\r\n",
        b"PK\x03\x04archive/data.pkl",
        b"\x1c\0\0\0TFL3\0\0",
        b"\n<!DOCTYPE html><html>",
    ];
    assert_snapshot!(files.map(failure_of).join("\n"));
}

#[test]
fn a_model_in_another_published_form_is_sent_to_the_command_that_takes_it() {
    let folder = Folder::new();
    folder.write("m.pt2", b"PK\x03\x04m/archive_format");
    folder.write("m.gguf", b"GGUF\x03\0\0\0");
    for file in ["my llama/config.json", "minilm/config.json", "minilm/onnx/model.onnx"] {
        folder.write(file, "{}");
    }
    for (model, what, fix) in [
        ("m.pt2", "torch.export", "hexlift.compile("),
        ("m.gguf", "GGUF", "hexlift llm build"),
        (
            "my llama",
            "Hugging Face model's folder",
            "hexlift llm build 'my llama'",
        ),
        ("minilm", "Hugging Face model's folder", "minilm/onnx/model.onnx"),
        ("Qwen/Qwen2.5-0.5B", "hub id", "hexlift llm build Qwen/Qwen2.5-0.5B"),
    ] {
        let outcome = folder.execute(folder.command("compile --soc SM8650 --json").arg(model));
        let finding = outcome.fails(2, "model-unreadable");
        assert!(
            finding["message"].to_string().contains(what) && finding["fix"].to_string().contains(fix),
            "{finding}"
        );
    }
    for missing in ["models/absent.onnx", "minilm/absent"] {
        let outcome = folder.hexlift(&format!("compile {missing} --soc SM8650"));
        assert!(
            outcome.status == Some(2) && !outcome.stderr.contains("hub"),
            "{outcome}"
        );
    }
}

#[test]
fn malformed_graphs_are_explained() {
    let mut cycle = GraphBuilder::new(20);
    let x = cycle.input("x", &[2]);
    cycle.node("Add", [&x, "b"]).finish_as(&["a"]);
    cycle.node("Relu", ["a"]).finish_as(&["b"]);
    cycle.output("y", "b");

    let mut dangling = GraphBuilder::new(20);
    dangling.output("y", "ghost");

    let mut nested = GraphBuilder::new(20);
    for _ in 0..60 {
        let inner = std::mem::take(&mut nested.graph);
        nested.node("If", ["x"]).attr("then_branch", inner).finish();
    }

    let mut ancient = GraphBuilder::new(6);
    ancient.graph = classifier().graph;
    assert_snapshot!(
        [cycle, dangling, nested, ancient]
            .map(|model| failure_of(model.to_bytes()))
            .join("\n")
    );
}

/// The classifier with its weights in the file `location`, and that file's contents.
fn with_external_weights(location: &str) -> (GraphBuilder, Vec<u8>) {
    let (mut model, mut weights) = (classifier(), Vec::new());
    for tensor in &mut model.graph.initializers {
        let data = tensor.raw_data.take().unwrap();
        let entries = [
            ("location", location),
            ("offset", &weights.len().to_string()),
            ("length", &data.len().to_string()),
        ];
        tensor.external_data = entries
            .map(|(key, value)| proto::Entry {
                key: key.into(),
                value: value.into(),
            })
            .into();
        tensor.is_external = true;
        weights.extend(data);
    }
    (model, weights)
}

#[test]
fn external_weights_give_the_same_binary() {
    let (model, weights) = with_external_weights("data/weights");
    let folder = Folder::with_model(&model);
    folder.write("data/weights", weights);
    folder.hexlift("compile model.onnx --soc SM8650").ok();
    assert!(folder.read("model.bin") == Folder::with_binary(&classifier()).read("model.bin"));
}

#[test]
fn external_weights_must_be_whole_and_inside_the_folder() {
    let (elsewhere, (_, weights)) = (Folder::new(), with_external_weights(""));
    elsewhere.write("weights", &weights);
    let report = |location: &str| {
        let folder = Folder::with_model(&with_external_weights(location).0);
        folder.write("short", &weights[..100]);
        std::os::unix::fs::symlink(elsewhere.path("weights"), folder.path("link")).unwrap();
        failure(&folder, "--soc SM8650")
    };
    assert_snapshot!(
        ["missing", "short", "../weights", "/weights", "link"]
            .map(report)
            .join("\n")
    );
}

#[test]
fn the_output_never_replaces_the_weights() {
    let (model, weights) = with_external_weights("model.bin");
    let folder = Folder::with_model(&model);
    folder.write("model.bin", &weights);
    folder
        .hexlift("compile model.onnx --soc SM8650 --json")
        .fails(2, "output-would-overwrite");
    assert!(folder.read("model.bin") == weights);
}

#[test]
fn one_refusal_lists_every_node_at_fault() {
    let mut g = GraphBuilder::new(20);
    let (x, counts) = (g.input("x", &[1, 4]), g.typed_input("counts", DType::Int32, &[4, 4]));
    let (shape, huge) = (g.typed_input("shape", DType::Int64, &[1]), g.scalar(1e9));
    let pair = g.constant(Tensor::from_f32(&[2], [1.0, 2.0]));
    let results = [
        g.op("NonZero", [&x]),
        g.node("Relu", [&x]).attr("slope", 0.5).finish(),
        g.op("Reshape", [&x, &shape]),
        g.op("Add", [&x, &pair]),
        g.op("IsNaN", [&x]),
        g.op("Mul", [&x, &huge]),
        // Only Qualcomm's validation refuses this one.
        g.op("PRelu", [&counts, &counts]),
    ];
    results
        .iter()
        .enumerate()
        .for_each(|(index, value)| g.output(&format!("y{index}"), value));
    assert_snapshot!(failure_of(g.to_bytes()));
}

#[test]
fn open_dimensions_show_the_flag_to_add() {
    let mut g = GraphBuilder::new(20);
    let (a, b) = (
        g.typed_input("a", DType::Float32, &["batch", "3"]),
        g.typed_input("b", DType::Float32, &["?", "3"]),
    );
    let sum = g.op("Add", [&a, &b]);
    g.output("y", &sum);
    let folder = Folder::with_model(&g);
    let flags = [
        "",
        "--dim bach=1",
        "--dim batch=2 --shape b=2,4",
        "--dim batch=2 --shape a=3,3",
    ];
    assert_snapshot!(
        flags
            .map(|flags| failure(&folder, &format!("--soc SM8650 {flags}")))
            .join("\n")
    );

    folder
        .hexlift("compile model.onnx --soc SM8650 --dim batch=2 --shape b=2x3")
        .ok();
    folder.hexlift("verify model.bin --against model.onnx").ok();
}

#[test]
fn unusable_chips_are_refused() {
    let folder = Folder::with_model(&classifier());
    assert_snapshot!(
        ["--soc SM8651", "--soc 8sgen3"]
            .map(|flags| failure(&folder, flags))
            .join("\n")
    );
}

#[test]
fn a_full_disk_leaves_the_earlier_output() {
    let folder = Folder::with_model(&classifier());
    folder.write("model.bin", EARLIER);
    // A limit on the size of files makes a write fail half way, as a full disk does, and needs no root.
    let script = r#"trap "" XFSZ; ulimit -f 8; exec "$0" compile model.onnx --soc SM8650 --json"#;
    folder
        .execute(folder.program("sh").args(["-c", script, crate::support::PROGRAM]))
        .fails(2, "disk-full");
    assert_eq!(folder.read("model.bin"), EARLIER);
    assert_eq!(folder.list("."), ["model.bin", "model.onnx"]);
}

#[test]
fn damaged_models_never_panic() {
    let (mut dice, mut imported) = (Seeded::new(0), 0);
    let whole = crate::models::mixed_types().to_bytes();
    for _ in 0..5000 {
        let mut bytes = whole.clone();
        for _ in 0..dice.size(1..=3) {
            bytes[dice.size(0..=whole.len() - 1)] = dice.size(0..=255) as u8;
        }
        let model = hexlift_onnx::Model::decode(bytes.into(), "model");
        let program = model.and_then(|model| try_import(&model));
        imported += program
            .map(|program| optimize(&program, &PassOptions::default()).in_fp16().lower())
            .iter()
            .count();
    }
    assert!((100..4900).contains(&imported), "{imported} were imported");
}

#[test]
fn an_omitted_output_is_no_tensor() {
    for (steps, outputs) in [(3, ["all", "", "last"]), (1, ["", "last", ""])] {
        let mut g = GraphBuilder::new(20);
        let (x, weights, recurrence) = (
            g.input("x", &[steps, 1, 4]),
            g.random(&[1, 16, 4]),
            g.random(&[1, 16, 4]),
        );
        g.node("LSTM", [&x, &weights, &recurrence])
            .attr("hidden_size", 4)
            .finish_as(&outputs);
        for name in outputs.into_iter().filter(|name| !name.is_empty()) {
            let y = g.op("Sigmoid", [name]);
            g.output(&format!("y_{name}"), &y);
        }
        let verified = Folder::with_binary(&g)
            .hexlift("verify model.bin --against model.onnx --layers --json")
            .ok();
        let layers = verified.json()["verification"]["layers"].take();
        let names = Vec::from_iter(
            layers
                .as_array()
                .unwrap()
                .iter()
                .map(|layer| layer["name"].as_str().unwrap()),
        );
        assert!(names.contains(&"last") && !names.contains(&""), "{names:?}");
    }
}
