//! Talking to bundles, and finding the mistakes in them that Genie lets pass.

use std::{io::Write, process::Stdio};

use hexlift::DType;
use hexlift_onnx::GraphBuilder;
use serde_json::{Value, json};

use super::{edit, in_transformers};
use crate::{
    fixtures::genie_config,
    seeded_llm::{TWO_PARTS, build, with_model},
    support::{Folder, session},
};

const CONFIG: &str = "bundle/genie_config.json";

#[test]
fn chat_applies_the_template_and_answers_as_transformers_does() {
    let folder = with_model("qwen3");
    let expected = in_transformers("qwen3");
    build(&folder, "--no-verify").ok();
    folder
        .hexlift("llm chat bundle --prompt Hello --json")
        .fails(1, "artifact-not-runnable");
    build(&folder, "--no-verify --no-share").ok();
    let chat = "llm chat bundle --max-tokens 2";
    let answer = folder.hexlift(&format!("{chat} --prompt Hello --json")).ok().json()["answers"][0].take();
    assert_eq!(
        (&answer["tokens"], &answer["prompt_tokens"]),
        (&expected["answer"], &expected["prompt_tokens"])
    );
    let streamed = folder.hexlift(&format!("{chat} --prompt Hello")).ok().stdout;
    assert_eq!(
        streamed.chars().count(),
        answer["text"].as_str().unwrap().chars().count() + 1
    );

    let mut child = folder
        .command(&format!("{chat} --json"))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"Hello\r\n\r\nAnd?\r\n").unwrap();
    let answers = folder.finish(child).ok().json()["answers"].take();
    assert!(
        answers[0] == answer && answers[1]["prompt_tokens"].as_u64() > Some(23) && answers[2].is_null(),
        "{answers}"
    );
    for length in [52, 64] {
        folder
            .hexlift(&format!("{chat} --json --prompt {}", "x".repeat(length)))
            .fails(2, "usage");
    }

    // Other tools name files as they lie on a device, and mark templates for training.
    edit(&folder, CONFIG, |config| {
        config["dialog"]["tokenizer"]["path"] = "/data/local/tmp/x/tokenizer.json".into()
    });
    let template = String::from_utf8(folder.read("bundle/chat_template.jinja")).unwrap();
    let marked = format!("{{%- generation %}}{template}{{% endgeneration %}}{{{{ strftime_now('%Y')[:0] }}}}");
    folder.write("bundle/chat_template.jinja", marked);
    assert_eq!(
        folder.hexlift(&format!("{chat} --prompt Hello --json")).ok().json()["answers"][0],
        answer
    );

    // The context may fill up.
    let long = folder
        .hexlift(&format!("llm chat bundle --json --prompt {}", "x".repeat(45)))
        .ok()
        .json();
    let (count, room) = (long["answers"][0]["tokens"].as_array().unwrap().len(), 64 - 53);
    assert!(
        count <= room && long["answers"][0]["is_complete"] == (count < room),
        "{long}"
    );
}

/// The findings of `inspect`, which `check` must have too.
#[track_caller]
fn misfits(folder: &Folder) -> Vec<String> {
    let [inspected, checked] =
        ["inspect bundle --json", "check bundle --soc SM8650 --json"].map(|command| folder.hexlift(command));
    assert!(
        inspected.codes().iter().all(|code| checked.codes().contains(code)),
        "{inspected}{checked}"
    );
    assert_eq!(inspected.status, checked.status);
    inspected.codes()
}

#[test]
fn wrong_settings_are_found_in_our_bundles_and_in_foreign_ones() {
    let folder = with_model("llama3");
    build(&folder, &format!("--no-verify {TWO_PARTS}")).ok();
    let (error, warning) = ("error genie-config-invalid", "warning genie-config-invalid");
    let cases = [
        (
            "engine/model/binary/ctx-bins",
            json!(["part_2_of_2.bin"]),
            ["error artifact-incomplete"; 2],
        ),
        (
            "engine/model/positional-encoding/rope-theta",
            json!(500_000),
            [error; 2],
        ),
        (
            "engine/model/positional-encoding/rope-scaling/factor",
            json!(32),
            [error, warning],
        ),
        ("context/eos-token", json!(264), [error; 2]),
        ("engine/model/positional-encoding/rope-dim", json!(32), [error; 2]),
        ("engine/backend/QnnHtp/kv-dim", json!(64), [warning; 2]),
        ("context/n-vocab", json!(260), [warning; 2]),
        ("context/size", json!(128), [error; 2]),
        ("embedding/size", json!(32), [error; 2]),
        (
            "embedding/lut-path",
            json!("other.lut"),
            ["error artifact-incomplete"; 2],
        ),
        ("context/bos-token", json!(0), [error, warning]),
        ("tokenizer/path", json!("other.json"), ["error artifact-incomplete"; 2]),
    ];
    for is_foreign in [false, true] {
        if is_foreign {
            folder.remove("bundle/hexlift_manifest.json");
            assert_eq!(misfits(&folder), ["note not-checked"]);
            folder.write("bundle/config.json", folder.read("model/config.json"));
        }
        assert_eq!(misfits(&folder), [""; 0]);
        for (place, value, expected) in &cases {
            let set = |config: &mut Value| *config.pointer_mut(&format!("/dialog/{place}")).unwrap() = value.clone();
            let before = edit(&folder, CONFIG, set);
            assert_eq!(misfits(&folder), [expected[usize::from(is_foreign)]], "{place}");
            folder.write(CONFIG, before);
        }
    }
}

#[test]
fn the_older_form_of_the_positions_is_read_with_its_defaults() {
    let folder = with_model("llama2");
    build(&folder, "--no-verify").ok();
    edit(&folder, CONFIG, |config| {
        config["dialog"]["engine"]["model"]
            .as_object_mut()
            .unwrap()
            .remove("positional-encoding");
        config["dialog"]["engine"]["backend"]["QnnHtp"]["pos-id-dim"] = 16.into();
    });
    assert_eq!(misfits(&folder), [""; 0]);
}

#[test]
fn a_changed_binary_stops_check_and_chat() {
    let folder = with_model("llama3");
    build(&folder, "--no-verify --no-share").ok();
    for file in ["bundle/part_1_of_1.bin", "bundle/embedding.lut"] {
        let intact = folder.read(file);
        let mut changed = intact.clone();
        *changed.iter_mut().nth_back(5000).unwrap() ^= 1;
        folder.write(file, changed);
        for command in ["check bundle --soc SM8650", "llm chat bundle --prompt Hi"] {
            folder
                .hexlift(&format!("{command} --json"))
                .fails(1, "artifact-damaged");
        }
        folder.write(file, intact);
    }
}

#[test]
fn a_second_rope_a_table_and_a_ring_must_fit_the_model() {
    let folder = with_model("gemma3");
    build(&folder, "--no-verify").ok();
    let ring = json!([{"prefix": "past_", "longcontext": {"type": "sliding-window"}}]);
    type Change<'a> = &'a dyn Fn(&mut Value);
    let changes: [(Change, _); 5] = [
        (
            &|dialog| dialog["engine"]["model"]["positional-encoding"][1]["rope-theta"] = 1e4.into(),
            "`rope-theta`",
        ),
        (
            &|dialog| dialog["engine"]["model"]["positional-encoding"][1]["prefix"] = "a_".into(),
            "`positional-encoding`",
        ),
        (
            &|dialog| dialog["embedding"]["quant-param"]["offset"] = 0.into(),
            "`quant-param`",
        ),
        (&|dialog| dialog["embedding"] = Value::Null, "`embedding`"),
        (
            &|dialog| dialog["engine"]["cache-groups"] = ring.clone(),
            "makes a cache a ring",
        ),
    ];
    for (change, words) in changes {
        let before = edit(&folder, CONFIG, |config| change(&mut config["dialog"]));
        let finding = folder
            .hexlift("check bundle --soc SM8650 --json")
            .fails(1, "genie-config-invalid");
        assert!(finding["message"].to_string().contains(words), "{finding}");
        folder.write(CONFIG, before);
    }
}

#[test]
fn logits_of_the_last_token_alone_are_found() {
    let mut g = GraphBuilder::new(20);
    g.graph
        .inputs
        .push(GraphBuilder::value_info("input_ids", DType::Int32, &[1, 8]));
    let (table, axes) = (g.random(&[256, 256]), g.ints(&[1]));
    let rows = g.op("Gather", [&table, "input_ids"]);
    let last = g.op("ReduceMax", [&rows, &axes]);
    g.output("logits", &last);
    let folder = Folder::new();
    folder.write("prompt_ar8_cl64_1_of_1.onnx", g.to_bytes());
    folder.write(CONFIG, genie_config(&["part.bin"]));
    folder
        .hexlift("compile prompt_ar8_cl64_1_of_1.onnx --soc SM8650 --no-verify -o bundle/part.bin")
        .ok();
    let finding = folder
        .hexlift("inspect bundle --json")
        .fails(1, "artifact-inconsistent");
    assert!(
        finding["message"]
            .to_string()
            .contains("takes 8 tokens and gives logits for 1"),
        "{finding}"
    );
}

/// Compiles a chain of graphs with these names, as another tool might. Returns what `check` says of their order.
fn order_findings(names: &[String], sdk: &str) -> Vec<String> {
    let folder = Folder::new();
    for (index, name) in names.iter().enumerate() {
        let mut g = GraphBuilder::new(20);
        let hidden = if index == 0 {
            let (table, ids) = (g.random(&[256, 256]), g.typed_input("input_ids", DType::Int32, &[1, 1]));
            g.op("Gather", [&table, &ids])
        } else {
            let before = g.input(&format!("hidden_{index}"), &[1, 1, 256]);
            g.op("Relu", [&before])
        };
        let is_last = index + 1 == names.len();
        g.output(
            &if is_last {
                "logits".to_owned()
            } else {
                format!("hidden_{}", index + 1)
            },
            &hidden,
        );
        folder.write(&format!("{name}.onnx"), g.to_bytes());
    }
    folder.write(CONFIG, genie_config(&["parts.bin"]));
    let models = names.join(".onnx ") + ".onnx";
    folder
        .hexlift(&format!(
            "compile {models} --soc SM8650 --sdk {sdk} --no-verify -o bundle/parts.bin"
        ))
        .ok();
    let mut codes = folder
        .hexlift(&format!("check bundle --soc SM8650 --sdk {sdk} --json"))
        .codes();
    codes.retain(|code| code.ends_with("artifact-inconsistent"));
    codes
}

#[test]
fn parts_that_genie_would_run_out_of_order_are_found() {
    session().install_sdk(Some("2.49")).unwrap();
    let (error, warning) = ("error artifact-inconsistent", "warning artifact-inconsistent");
    let unpadded = Vec::from_iter((1..=10).map(|part| format!("token_ar1_cl64_{part}_of_10")));
    assert_eq!(order_findings(&unpadded, "2.49"), [error]);
    assert_eq!(order_findings(&unpadded, "2.51"), [warning]);
    let padded = Vec::from_iter((1..=10).map(|part| format!("token_ar1_cl64_{part:02}_of_10")));
    assert_eq!(order_findings(&padded, "2.49"), [""; 0]);
    let swapped = ["ar1_1_of_3", "ar1_3_of_3", "ar1_2_of_3"].map(String::from);
    assert_eq!(order_findings(&swapped, "2.51"), [error]);
}
