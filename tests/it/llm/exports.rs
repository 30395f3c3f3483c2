//! Models that come as ONNX files with AIMET's encodings.

use serde_json::Value;

use super::{assert_above, edit};
use crate::{
    seeded_llm::with_model,
    stock::python,
    support::{Folder, Outcome},
};

fn export(form: &str) -> Folder {
    let folder = with_model("llama3");
    folder
        .execute(python(&folder, "../llm/make_export.py").args(["model", form]))
        .ok();
    folder
}

fn build(folder: &Folder, flags: &str) -> Outcome {
    folder.hexlift(&format!("llm build model --soc SM8650 -o bundle --json {flags}"))
}

#[track_caller]
fn assert_answers(built: &Value) {
    assert_above(&built["verification"]["genie"]["snr_db"], 22.0);
    assert_above(&built["verification"]["genie"]["simulation_snr_db"], 28.0);
    assert_eq!(built["manifest"]["target"]["precision"], "w8a16");
}

#[test]
fn a_whole_export_is_cut_only_if_it_has_to_be() {
    let folder = export("whole");
    let whole = build(&folder, "").ok().json();
    assert_answers(&whole);
    assert_eq!(
        (&whole["forecast"]["parts"], &whole["context"]),
        (&1.into(), &64.into())
    );
    let limit = whole["forecast"]["memory_bytes"].as_f64().unwrap() / 1e6 - 0.001;
    let cut = build(&folder, &format!("--max-memory {limit}MB")).ok().json();
    assert_answers(&cut);
    assert_eq!(cut["forecast"]["parts"], 2);
    build(&folder, "--precision w4a16").fails(2, "usage");
}

#[test]
fn parts_are_ordered_by_what_flows_between_them() {
    let folder = export("parts");
    let built = build(&folder, "").ok().json();
    assert_answers(&built);
    assert_eq!(built["forecast"]["parts"], 3);
    let by_part = build(&folder, "--verify-by-part").ok().json();
    (0..3).for_each(|part| assert_above(&by_part["verification"]["parts_snr_db"][part], 28.0));

    fs_err::remove_dir_all(folder.path("model/b_1.aimet")).unwrap();
    assert!(
        build(&folder, "").fails(1, "llm-unsupported")["message"]
            .to_string()
            .contains("reads `embedded`")
    );
}

#[test]
fn encodings_that_genie_would_misread_are_refused() {
    let folder = export("whole");
    for (name, key, value, words) in [
        ("attention_mask", "offset", -60_000.0, "ends at"),
        ("position_ids_cos", "scale", 1.0 / 32_768.0, "its opposite"),
        ("past_key_1_in", "scale", 0.5, "two different"),
    ] {
        let before = edit(&folder, "model/model.encodings", |file| {
            let mut entries = file["activation_encodings"].as_array_mut().unwrap().iter_mut();
            entries.find(|entry| entry["name"] == name).unwrap()[key][0] = value.into();
        });
        let finding = build(&folder, "").fails(1, "artifact-inconsistent");
        assert!(
            finding["message"].to_string().contains(words) && !folder.path("bundle").exists(),
            "{finding}"
        );
        folder.write("model/model.encodings", before);
    }
}
