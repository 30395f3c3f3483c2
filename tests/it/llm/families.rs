//! Each family computes what `transformers` does, in floats, in simulation and in Genie.

use hexlift::Soc;
use hexlift_llm::{Corpus, HiddenStates, LogitPair, Model, PartOptions, Shape, logit_snr_db};

use super::{assert_above, in_transformers};
use crate::seeded_llm::{build, with_model};

fn check(family: &str) {
    let folder = with_model(family);
    let recorded = in_transformers(family);
    let model = Model::open(&folder.path("model")).unwrap();
    let mut corpus = Corpus::default();
    corpus.calibration = Corpus::calibration(&model.tokenizer, 64, None, 256).unwrap();
    corpus.evaluation = vec![serde_json::from_value(recorded["tokens"].clone()).unwrap()];
    let options = PartOptions {
        soc: Soc::find("SM8650").unwrap(),
        bits: 8,
        shapes: &Shape::prefill_and_decode(64),
        corpus: &corpus,
    };
    let through = |states, cut| model.make_part(cut, &options, states, &|_| {}).unwrap().states;
    let score = model
        .blocks(8)
        .iter()
        .fold(HiddenStates::of(&corpus), through)
        .score
        .unwrap();
    let expected: Vec<f32> = serde_json::from_value(recorded["logits_at_15"].clone()).unwrap();
    let LogitPair { float, simulated } = &score.first_logits[15];
    assert!(
        float
            .iter()
            .zip(&expected)
            .all(|(ours, theirs)| (ours - theirs).abs() < 0.001),
        "{float:?}"
    );
    assert_above(&logit_snr_db(simulated, &expected).into(), 20.0);

    let genie = build(&folder, "").ok().json()["verification"]["genie"].take();
    assert_above(&genie["snr_db"], 24.0);
    assert_above(&genie["simulation_snr_db"], 33.0);
    assert_eq!(genie["unshared_twin"], true);
}

#[test]
fn llama_2_with_biases_in_fp16_shards() {
    check("llama2");
}

#[test]
fn llama_3_with_scaled_rope_and_tied_embeddings() {
    check("llama3");
}

#[test]
fn mistral_with_one_kv_head_in_fp32() {
    check("mistral");
}

#[test]
fn qwen_2() {
    check("qwen2");
}

#[test]
fn qwen_3_with_qk_norm() {
    check("qwen3");
}
