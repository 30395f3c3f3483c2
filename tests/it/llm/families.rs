//! Each family computes what `transformers` does, in floats, in simulation and in Genie.

use hexlift::Soc;
use hexlift_llm::{Config, Corpus, HiddenStates, LogitPair, Model, PartOptions, Shape, logit_snr_db};
use serde_json::{Value, json};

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
        block_size: None,
        shapes: &Shape::prefill_and_decode(&[64]),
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
fn mistral_with_one_kv_head_and_a_window_in_fp32() {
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

#[test]
fn granite_3_with_multipliers() {
    check("granite3");
}

#[test]
fn granite_4_without_mamba() {
    check("granite4");
}

#[test]
fn phi_3_with_fused_projections_and_a_window() {
    check("phi3");
}

#[test]
fn phi_4_with_partial_long_rope() {
    check("phi4");
}

#[test]
fn smollm_3_with_a_layer_without_rope() {
    check("smollm3");
}

#[test]
fn gemma_2_with_soft_caps_and_a_window_shorter_than_a_call() {
    check("gemma2");
}

#[test]
fn gemma_3_with_a_window_and_a_second_rope() {
    check("gemma3");
}

/// Reads a small model's settings, with these others.
fn config(others: &Value) -> hexlift::Result<Config> {
    let sizes = json!({
        "num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9,
        "max_position_embeddings": 9000,
    });
    let all = [&sizes, others]
        .into_iter()
        .flat_map(|json| json.as_object().unwrap().clone());
    Config::from_json(all.collect())
}

#[test]
fn unread_settings_are_named_at_once_and_saved_defaults_are_not() {
    let mut saved = json!({
        "model_type": "llama", "pruned_heads": {}, "top_k": 50, "id2label": {"0": "LABEL_0"}, "length_penalty": 1.0,
        "chunk_size_feed_forward": 0, "add_cross_attention": false, "prefix": null,
    });
    config(&saved).unwrap();
    saved["pruned_heads"] = json!({"1": [0]});
    saved["hidden_act"] = json!("relu");
    saved["rope_scaling"] = json!({"type": "dynamic"});
    assert_eq!(
        config(&saved).unwrap_err().findings[0].message,
        "config.json sets `pruned_heads` to {\"1\":[0]}, `hidden_act` to \"relu\", `rope_scaling.rope_type` to \"dynamic\", which hexlift does not implement"
    );
}

#[test]
fn recurrent_and_expert_layers_are_refused_by_name() {
    let granite = "granitemoehybrid";
    let cases = [
        (
            json!({"model_type": "qwen3_moe", "num_experts": 128}),
            "expert layers: `num_experts` is 128",
        ),
        (
            json!({"model_type": granite, "num_local_experts": 64}),
            "expert layers: `num_local_experts` is 64",
        ),
        (json!({"model_type": granite}), "expert layers"),
        (
            json!({"model_type": granite, "num_local_experts": 0}),
            "recurrent layers",
        ),
        (
            json!({"model_type": granite, "layer_types": ["attention", "mamba"]}),
            "recurrent layers: `layer_types` has \"mamba\"",
        ),
        (
            json!({"model_type": "qwen3_5", "text_config": {"layer_types": ["linear_attention"]}}),
            "recurrent layers",
        ),
        (
            json!({"model_type": "gemma2", "layer_types": ["full_attention", "chunked_attention"]}),
            "chunked_attention",
        ),
    ];
    for (settings, words) in cases {
        let error = config(&settings).unwrap_err();
        assert!(error.findings[0].message.contains(words), "{error:?}");
    }
}

#[test]
fn long_rope_ends_where_its_frequencies_would_change() {
    let rope = json!({"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]});
    let limit = config(&json!({"model_type": "phi3", "rope_scaling": rope}))
        .unwrap()
        .max_context;
    assert_eq!(
        (limit.tokens, limit.setting),
        (4096, "original_max_position_embeddings")
    );
}
