//! What `--report` says. `tests/browser` looks at the page in Chromium.

use crate::{
    models::{classifier, tower, with_data},
    support::Folder,
};

fn page(folder: &Folder, flags: &str, status: i32) -> String {
    let outcome = folder.hexlift(&format!("compile model.onnx {flags} --report page.html"));
    assert_eq!(outcome.status, Some(status), "{outcome}");
    String::from_utf8(folder.read("page.html")).unwrap()
}

#[test]
fn the_verdict_is_that_of_the_command() {
    let folder = Folder::with_model(&classifier());
    for (flags, status, verdict) in [
        ("", 0, "Passed"),
        ("--tolerance 0", 1, "Failed"),
        ("--no-verify", 0, "Not verified"),
    ] {
        let page = page(&folder, &format!("--soc SM8650 {flags}"), status);
        assert!(page.contains(&format!("<strong>{verdict}</strong>")), "{page}");
        assert_eq!(page.contains("<svg"), flags != "--no-verify");
    }
    folder
        .hexlift("compile model.onnx --soc SM8650 --report model.onnx --json")
        .fails(2, "usage");
    folder
        .hexlift("compile model.onnx --soc SM8650 --report missing/page.html --json")
        .fails(2, "file-not-found");
}

#[test]
fn it_covers_several_chips_and_models_in_fixed_point() {
    let folder = with_data(&tower());
    folder.write("second.onnx", tower().to_bytes());
    let page = page(
        &folder,
        "second.onnx --soc QCS9100,QCS6490 --precision w8a16 --calibration data -o=-net.pte --tune",
        0,
    );
    let expected = [
        "Error by layer of second",
        "hexlift deploy .&#x2f;-net_QCS6490.pte",
        "w8a16",
        " µs</dd>",
        "Latency of second on QCS6490",
        "Time by layer, simulated",
        "Of which spilled",
        "<h2>Tuning",
    ];
    assert_eq!(
        (
            expected.into_iter().find(|it| !page.contains(it)),
            page.matches("<svg").count()
        ),
        (None, 2),
        "{page}"
    );
}
