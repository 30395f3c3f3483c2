//! Files in the repository that are made from the code. `HEXLIFT_UPDATE=1` writes them again.

use std::path::Path;

use hexlift_compiler::{Erratum, PASSES, errata};

use crate::{models::classifier, support::Folder};

#[track_caller]
fn assert_current(name: &str, expected: &[u8]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    if std::env::var_os("HEXLIFT_UPDATE").is_some() {
        fs_err::write(&path, expected).unwrap();
    }
    assert!(
        fs_err::read(path).unwrap() == expected,
        "{name} is stale: run this test with HEXLIFT_UPDATE=1"
    );
}

/// The table stands between two marks in a page.
#[track_caller]
fn assert_table_is_current(name: &str, table: &str) {
    const MARK: &str = "<!-- generated -->\n";
    let page = fs_err::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name)).unwrap();
    let [before, _, after] = page.split(MARK).collect::<Vec<_>>()[..] else {
        panic!("{name} lost its marks")
    };
    assert_current(name, [before, table, after].join(MARK).as_bytes());
}

#[test]
fn the_example_model_is_current_and_verifies() {
    assert_current("examples/tiny.onnx", &classifier().to_bytes());
    Folder::with_model(&classifier())
        .hexlift("compile model.onnx --soc SM8650")
        .ok();
}

#[test]
fn the_list_of_operators_is_current() {
    let mut rows: Vec<(Option<&str>, Vec<String>)> = Vec::new();
    for operator in hexlift_frontend::onnx::supported_operators() {
        let name = format!(
            "{}{}",
            if operator.domain.is_empty() { "" } else { "ms." },
            operator.name
        );
        match rows.iter_mut().find(|(limit, _)| *limit == operator.limit) {
            Some((_, names)) => names.push(name),
            None => rows.push((operator.limit, vec![name])),
        }
    }
    let rows = rows
        .iter()
        .map(|(limit, names)| format!("| {} | {} |\n", names.join(", "), limit.unwrap_or("None of their own")));
    let table = format!("| Operators | Limits |\n|---|---|\n{}", rows.collect::<String>());
    assert_table_is_current("docs/operators.md", &table);
}

#[test]
fn the_list_of_litert_operators_is_current() {
    let names = hexlift_frontend::tflite::supported_operators();
    let listed = Vec::from_iter(names.iter().map(|name| format!("`{name}`")));
    let lines = Vec::from_iter(listed.chunks(8).map(|line| line.join(", ")));
    assert_table_is_current(
        "docs/litert.md",
        &format!("hexlift reads these {}:\n{}.\n", names.len(), lines.join(",\n")),
    );
}

#[test]
fn the_list_of_errata_is_current() {
    let mut table = "| Erratum | Fault | hexlift emits | Seen on |\n|---|---|---|---|\n".to_owned();
    for &Erratum {
        name,
        fault,
        remedy,
        affects,
        ..
    } in errata()
    {
        let architectures = |list: &[u32]| Vec::from_iter(list.iter().map(|arch| format!("V{arch}"))).join(", ");
        assert!(!affects.seen_on.is_empty(), "{name} was seen nowhere");
        let mut seen = format!("{}: {}", affects.seen_with, architectures(affects.seen_on));
        if let Some(release) = affects.fixed_in {
            seen += &format!("; fixed in {release}");
        }
        if !affects.absent_on.is_empty() {
            seen += &format!("; absent on {}", architectures(affects.absent_on));
        }
        table += &format!("| `{name}` | {fault} | {remedy} | {seen} |\n");
    }
    assert_table_is_current("docs/errata.md", &table);
}

#[test]
fn the_list_of_passes_is_current() {
    let mut table = "| Pass | Phase | Runs | Rules |\n|---|---|---|---|\n".to_owned();
    for pass in PASSES {
        let mode = if pass.runs_to_fixpoint() {
            "to a fixpoint"
        } else {
            "once"
        };
        table += &format!(
            "| `{}` | {} | {mode} | `{}` |\n",
            pass.name,
            pass.phase,
            pass.rule_names().join("`, `")
        );
    }
    assert_table_is_current("docs/passes.md", &table);
}

#[test]
fn the_troubleshooting_page_is_current() {
    assert_current(
        "docs/troubleshooting.md",
        hexlift_explain::troubleshooting_page().as_bytes(),
    );
}

#[test]
fn the_c_header_is_current() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/capi");
    let config = cbindgen::Config::from_file(source.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(source.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    assert_current("crates/capi/include/hexlift.h", &header);
}
