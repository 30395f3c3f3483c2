//! Lines of text as input data.

use hexlift::{DType, Data, TensorType};
use hexlift_onnx::GraphBuilder;
use serde_json::{Value, json};

use crate::support::{Folder, session};

/// It puts `[CLS]` and `[SEP]` around the words, as BERT's does.
pub fn tokenizer(words: [&str; 3]) -> Value {
    let tokens = ["[UNK]", "[CLS]", "[SEP]", "[PAD]"].into_iter().chain(words);
    let vocabulary: serde_json::Map<_, _> = tokens
        .enumerate()
        .map(|(id, token)| (token.into(), id.into()))
        .collect();
    json!({
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    })
}

fn with_tokenizer() -> Folder {
    let folder = Folder::new();
    folder.write("tokenizer.json", tokenizer(["good", "bad", "#film"]).to_string());
    folder
}

/// For each sample, the values of each input.
fn read(folder: &Folder, names: &[&str], shape: &[usize]) -> Result<Vec<Vec<Vec<i64>>>, String> {
    let input = |name: &&str| (name.to_string(), TensorType::new(DType::Int32, shape));
    let inputs: Vec<_> = names.iter().map(input).collect();
    let samples = session().read_data(&Data::Path(folder.path("lines.txt")), &inputs);
    let values = |sample: &hexlift::NamedTensors| sample.iter().map(|(_, tensor)| tensor.to_i64()).collect();
    Ok(samples.map_err(|error| error.to_string())?.iter().map(values).collect())
}

#[test]
fn each_line_fills_every_input_and_is_padded_or_truncated() {
    let folder = with_tokenizer();
    folder.write(
        "lines.txt",
        "\u{feff}#film good\r\n\r\n \t\nbad bad new good good\rgood",
    );
    let names = ["attention_mask", "input_ids", "position_ids", "token_type_ids"];
    let sample = |mask, ids| [mask, ids, [0, 1, 2, 3, 4], [0; 5]];
    let expected = [
        sample([1, 1, 1, 1, 0], [1, 6, 4, 2, 3]),
        sample([1; 5], [1, 5, 5, 0, 2]),
        sample([1, 1, 1, 0, 0], [1, 4, 2, 3, 3]),
    ];
    assert_eq!(read(&folder, &names, &[1, 5]).unwrap(), expected);

    folder.write(
        "tokenizer_config.json",
        r#"{"pad_token": "[SEP]", "padding_side": "left"}"#,
    );
    assert_eq!(
        read(&folder, &names[..3], &[5]).unwrap()[2],
        [[0, 0, 1, 1, 1], [2, 2, 1, 4, 2], [0, 0, 0, 1, 2]]
    );
}

#[test]
fn an_input_list_is_not_taken_for_text() {
    let folder = with_tokenizer();
    folder.write("my ids", [7_i32, 8, 9].map(i32::to_le_bytes).concat());
    for list in ["my ids", "# outputs\ninput_ids := my ids"] {
        folder.write("lines.txt", list);
        assert_eq!(read(&folder, &["input_ids"], &[1, 3]).unwrap(), [[[7, 8, 9]]]);
    }
    folder.write("lines.txt", "missing.raw");
    assert!(
        read(&folder, &["input_ids"], &[1, 3])
            .unwrap_err()
            .contains("missing.raw")
    );
}

#[test]
fn what_text_cannot_fill_is_refused() {
    let folder = with_tokenizer();
    let refuses = |names: &[&str], shape: &[usize], why: &str| {
        let error = read(&folder, names, shape).unwrap_err();
        assert!(error.contains(why), "{error}");
    };
    folder.write("lines.txt", "good");
    refuses(
        &["input_ids", "decoder_input_ids"],
        &[1, 5],
        "no value for `decoder_input_ids`",
    );
    refuses(&["input_ids"], &[2, 5], "is not one sequence");
    refuses(&["input_ids"], &[1, 2], "leaves no room");
    folder.write("lines.txt", "\n \n");
    refuses(&["input_ids"], &[1, 5], "holds no samples");
    folder.write("lines.txt", b"caf\xe9");
    refuses(&["input_ids"], &[1, 5], "not UTF-8");
    folder.write("lines.txt", "good");
    folder.write("tokenizer.json", "{");
    refuses(&["input_ids"], &[1, 5], "cannot be read as a tokenizer");
    folder.remove("tokenizer.json");
    refuses(&["input_ids"], &[1, 5], "there is no tokenizer.json");
}

#[test]
fn the_commands_find_the_tokenizer_beside_the_model_or_take_another() {
    let mut g = GraphBuilder::new(20);
    let ids = g.typed_input("input_ids", DType::Int64, &[1, 4]);
    let table = g.random(&[7, 8]);
    let embeddings = g.op("Gather", [&table, &ids]);
    g.output("y", &embeddings);
    let folder = with_tokenizer();
    folder.write("model.onnx", g.to_bytes());
    folder.write("data/lines.txt", "good bad\nbad #film good\n");
    folder.write("data/swapped.txt", "bad good\ngood #film\n");
    folder.write("other/tokenizer.json", tokenizer(["bad", "good", "#film"]).to_string());

    let compiled = folder
        .hexlift("compile model.onnx --soc SM8650 --precision w8a16 --calibration data/lines.txt")
        .ok();
    for said in ["padded with `[PAD]` to 4 tokens", "more than 4 tokens are truncated"] {
        assert!(compiled.stderr.contains(said), "{compiled}");
    }
    let verified = folder.hexlift("verify model.bin --against model.onnx --input data/lines.txt --json");
    assert_eq!(verified.ok().json()["verification"]["samples"], 2);
    let refused = folder.hexlift("run model.bin -o out.npz --input data/lines.txt --json");
    assert!(
        refused.stdout.contains("line 2: it has more than the 4 tokens"),
        "{refused}"
    );
    refused.fails(2, "input-mismatch");
    folder.write("data/lines.txt", "good bad\nbad #film\n");
    let run = |flags: &str| {
        folder
            .hexlift(&format!("run model.bin -o out.npz --input {flags}"))
            .ok();
        folder.read("out.npz")
    };
    assert!(run("data/lines.txt") == run("data/swapped.txt --tokenizer other"));
    assert!(run("data/lines.txt") != run("data/swapped.txt"));
}
