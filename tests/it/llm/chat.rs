//! Conversations of several turns, and the ways to choose a token.

use hexlift::{Answer, ChatOptions, Turn};
use serde_json::{Value, json};

use super::edit;
use crate::{
    seeded_llm::{BUILD, with_model},
    support::{Folder, session},
};

const CONFIG: &str = "bundle/genie_config.json";
const TEMPLATE: &str = "bundle/chat_template.jinja";

/// Makes each token that a seeded model can give a word that reads back as that token, as a trained model's mostly do.
fn with_words() -> Folder {
    let folder = with_model("qwen3");
    edit(&folder, "model/tokenizer.json", |tokenizer| {
        let word = |id: usize| char::from_u32(0x4e00 + id as u32).unwrap().to_string();
        let words = ["<s>", "</s>", "<turn>"]
            .map(String::from)
            .into_iter()
            .chain((3..264).map(word));
        tokenizer["model"] = json!({"type": "BPE", "vocab": Value::from_iter(words.zip(0..)), "merges": []});
        tokenizer["pre_tokenizer"] = Value::Null;
        tokenizer["decoder"] = json!({"type": "Fuse"});
    });
    folder
}

/// Asks three questions in one conversation, and checks each answer against that of a bundle that is freshly loaded.
fn converse(folder: &Folder) -> Vec<Answer> {
    let options = ChatOptions::new(folder.path("bundle"));
    let mut chat = session().chat(&options).unwrap();
    let (mut turns, mut answers) = (Vec::new(), Vec::new());
    for question in ["丈三上下", "不与", "丑专"] {
        turns.push(Turn::new("user", question));
        let answer = chat.answer(&turns, Some(4)).unwrap();
        let fresh = session().chat(&options).unwrap().answer(&turns, Some(4)).unwrap();
        assert_eq!((&answer.tokens, answer.is_complete), (&fresh.tokens, fresh.is_complete));
        turns.push(Turn::new("assistant", &answer.text));
        answers.push(answer);
    }
    answers
}

fn cached(answers: &[Answer]) -> Vec<usize> {
    answers.iter().map(|answer| answer.cached_tokens).collect()
}

#[test]
fn only_the_new_turn_is_read_unless_earlier_ones_have_changed() {
    let folder = with_words();
    folder.write(
        "words.txt",
        String::from_iter((0x4e03..0x4f08).filter_map(char::from_u32)).repeat(2),
    );
    folder
        .hexlift(&format!(
            "{BUILD} bundle --no-verify --no-share --calibration words.txt"
        ))
        .ok();
    let answers = converse(&folder);
    let whole = |answer: &Answer| answer.prompt_tokens + answer.tokens.len() + 1;
    // The text of an answer has no special tokens, so one that had them reads back otherwise.
    let reads_back = answers[1].tokens.iter().all(|&token| token >= 3);
    let after_two = if reads_back { whole(&answers[1]) } else { 0 };
    assert_eq!(cached(&answers), [0, whole(&answers[0]), after_two]);

    // The model ends its first answer with an EOS token that is not the template's, and Genie is to supply BOS.
    let config = edit(&folder, CONFIG, |config| {
        config["dialog"]["context"]["eos-token"] = json!([answers[0].tokens[2], 1]);
        config["dialog"]["context"]["bos-token"] = 0.into();
    });
    let manifest = folder.read("bundle/hexlift_manifest.json");
    folder.remove("bundle/hexlift_manifest.json");
    let ended = converse(&folder);
    assert!(ended[0].is_complete && ended[0].tokens == answers[0].tokens[..2] && ended[1].cached_tokens == 0);
    folder.write(CONFIG, config);
    folder.write("bundle/hexlift_manifest.json", manifest);

    // As Qwen 3's does, this template has a mark in the last turn that it drops from the earlier ones.
    let template = String::from_utf8(folder.read(TEMPLATE)).unwrap();
    folder.write(TEMPLATE, template + "{% if add_generation_prompt %}丐{% endif %}");
    assert_eq!(cached(&converse(&folder)), [0; 3]);
}

#[test]
fn the_sampler_is_the_models_and_flags_change_it() {
    let folder = with_model("qwen3");
    let advised = json!({"do_sample": true, "temperature": 1.5, "top_k": 20, "min_p": 0.1});
    folder.write("model/generation_config.json", advised.to_string());
    let built = folder.hexlift(&format!("{BUILD} bundle --no-share --top-p 0.9")).ok();
    assert_eq!(built.codes(), ["warning llm-unsupported"]);
    let sampler = &serde_json::from_slice::<Value>(&folder.read(CONFIG)).unwrap()["dialog"]["sampler"];
    assert_eq!(
        [&sampler["temp"], &sampler["top-k"], &sampler["top-p"]],
        [&json!(1.5), &json!(20), &json!(0.9)]
    );

    let chat = |flags: &str| {
        folder.hexlift(&format!(
            "llm chat bundle --prompt Hello --max-tokens 24 --json {flags}"
        ))
    };
    let answer = |flags: &str| chat(flags).ok().json()["answers"][0].take();
    let greedy = answer("--greedy");
    assert_eq!(greedy["tokens"][0], super::in_transformers("qwen3")["answer"][0]);
    let drawn = answer("");
    assert!(drawn != greedy && drawn != answer("--seed 7"));
    let [mild, strong] = ["1.0001", "1.5"].map(|by| answer(&format!("--temperature 0 --repetition-penalty {by}")));
    assert!(mild == greedy && strong != greedy && strong["tokens"][0] == greedy["tokens"][0]);
    for flags in [
        "--top-p 0",
        "--repetition-penalty 9",
        "--temperature nan",
        "--lookahead --top-k 5",
        "--lookahead",
    ] {
        chat(flags).fails(2, "usage");
    }

    let template = String::from_utf8(folder.read(TEMPLATE)).unwrap();
    folder.write(TEMPLATE, template + "{% if enable_thinking is false %}ok{% endif %}");
    let length = |answer: &Value| answer["prompt_tokens"].as_u64().unwrap();
    assert_eq!(length(&answer("--no-thinking")), length(&greedy) + 2);
}

#[test]
fn lookahead_gives_the_tokens_of_plain_decoding() {
    let folder = with_model("qwen3");
    let answer = |flags: &str| {
        folder.hexlift(&format!("{BUILD} bundle --no-share {flags}")).ok();
        let chat = folder.hexlift("llm chat bundle --prompt Hello --max-tokens 24 --json");
        chat.ok().json()["answers"][0].take()
    };
    assert_eq!(answer("--greedy"), answer("--lookahead"));
    let config: Value = serde_json::from_slice(&folder.read(CONFIG)).unwrap();
    assert_eq!(config["dialog"]["type"], "lade");
}
