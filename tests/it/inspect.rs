//! `inspect` on every kind of file.

use hexlift::DType;
use hexlift_onnx::GraphBuilder;
use insta::assert_snapshot;
use serde_json::json;
use zip::CompressionMethod;

use crate::{
    fixtures::{AARCH64, genie_config, library, one_of_each, zip},
    models::product,
    support::{Folder, session},
};

#[test]
fn each_kind_is_known_by_its_content() {
    let (folder, names) = one_of_each();
    let reports = names.map(|name| folder.hexlift(&format!("inspect {name} -q")).ok().stdout);
    insta::with_settings!({filters => [(r"\d+ kB\n", "[size]\n")]}, { assert_snapshot!(reports.join("\n")) });

    let kinds = names.map(|name| {
        folder.write("renamed.txt", folder.read(name));
        let report = folder.hexlift("inspect renamed.txt --json").ok().json();
        format!(
            "{} {}",
            report["kind"].as_str().unwrap(),
            report["contexts"][0]["htp_arch"]
        )
    });
    let expected = "context_binary 75, pte 75, epcontext 75, epcontext 75, dlc 75, genie_bundle 75, onnx null, library null, apk 75";
    assert_eq!(kinds.join(", "), expected);
}

#[test]
fn a_folder_lists_what_it_holds_and_a_damaged_member_hides_nothing() {
    let folder = Folder::with_binary(&product(0.5));
    let backend = library("libQnnHtp.so", "libc.so.6", AARCH64, 0);
    let aar = [
        ("AndroidManifest.xml", &b"?"[..]),
        ("jni/arm64-v8a/libQnnHtp.so", &backend),
    ];
    folder.write("all/deep/runtime.aar", zip(CompressionMethod::Deflated, &aar));
    folder.write("all/good.bin", folder.read("model.bin"));
    folder.write("all/half.bin", &folder.read("model.bin")[..20_000]);
    folder.write("all/notes.txt", "nothing");
    assert_eq!(
        folder.hexlift("inspect all/deep/runtime.aar --json").ok().json()["kind"],
        "aar"
    );

    let outcome = folder.hexlift("inspect all --json");
    assert!(
        outcome.fails(1, "context-unreadable")["message"]
            .to_string()
            .contains("half.bin")
    );
    let report = outcome.json();
    let members: Vec<_> = report["members"]
        .as_array()
        .unwrap()
        .iter()
        .map(|member| member["path"].as_str().unwrap())
        .collect();
    assert_eq!(
        members,
        ["all/deep/runtime.aar!/jni/arm64-v8a/libQnnHtp.so", "all/good.bin"]
    );
    assert_eq!(report["members"][0]["library"]["platform"], "linux");
    assert_eq!(report["contexts"][0]["soc"], "SM8650");
}

#[test]
fn a_genie_bundle_is_read_however_its_config_was_saved() {
    let folder = Folder::with_binary(&product(0.5));
    folder.write("bundle/a.bin", folder.read("model.bin"));
    folder.write("bundle/b.bin", folder.read("model.bin"));
    let config = genie_config(&["a.bin", "./b.bin"]);
    let reports = [
        config.clone(),
        format!("\u{feff}\r\n{}\r\n", config.replace('\n', "\r\n")),
    ]
    .map(|text| {
        folder.write("bundle/genie_config.json", text);
        let report = folder.hexlift("inspect bundle --json").ok().json();
        json!([report["kind"], report["genie"], report["contexts"]])
    });
    assert_eq!(reports[0], reports[1]);
    assert_eq!(
        (&reports[0][0], reports[0][2].as_array().unwrap().len()),
        (&json!("genie_bundle"), 2)
    );
}

#[test]
fn the_sdks_own_libraries_are_identified() {
    let sdk = session().sdk().unwrap();
    let backend = session()
        .inspect(&sdk.path.join("libQnnHtp.so"))
        .unwrap()
        .library
        .unwrap();
    assert_eq!(
        (backend.role, backend.platform),
        (hexlift::Role::Backend, hexlift::Platform::Linux)
    );
    assert_eq!(
        (backend.build_id.as_ref(), backend.machine),
        (Some(&sdk.build_id), "x86_64")
    );
}

#[test]
fn an_onnx_model_shows_its_open_dimensions_and_what_would_be_refused() {
    let mut g = GraphBuilder::new(20);
    let x = g.typed_input("x", DType::Float32, &["batch", "4"]);
    let found = g.op("Unique", [&x]);
    let odd = g.node("Relu", [&x]).attr("slope", 2).finish();
    g.output("found", &found);
    g.output("odd", &odd);
    let folder = Folder::with_model(&g);
    let reports = ["", "--dim batch=2"].map(|flags| folder.hexlift(&format!("inspect model.onnx {flags}")).to_string());
    assert_snapshot!(reports.join("\n"));
}

#[test]
fn a_context_that_the_sdk_cannot_read_still_yields_its_build_id() {
    let folder = Folder::with_binary(&product(0.5));
    folder.remove("model.bin.manifest.json");
    let mut offline = folder.command("inspect model.bin --offline --json");
    let report = folder
        .execute(offline.env("HEXLIFT_HOME", folder.path("empty")))
        .ok()
        .json();
    assert_eq!(report["contexts"][0]["sdk_version"], "2.51.0");

    for (version, code) in [
        ("2.99.0", "context-newer-than-runtime"),
        ("2.12.0", "context-unreadable"),
    ] {
        let mut binary = folder.read("model.bin");
        let start = binary.windows(7).position(|window| window == b"v2.51.0").unwrap();
        binary[start + 1..][..6].copy_from_slice(version.as_bytes());
        // A version of the format that no release has.
        binary[3] = 9;
        folder.write("other.bin", binary);
        let report = folder.hexlift("inspect other.bin --json").ok().json();
        let context = &report["contexts"][0];
        let finding = &report["findings"][0];
        assert_eq!(
            json!([context["sdk_version"], finding["code"], finding["severity"]]),
            json!([version, code, "warning"])
        );
        folder
            .hexlift("verify other.bin --against model.onnx --json")
            .fails(1, code);
    }
}
