//! The numbers that QNN and FastRPC return.

use std::sync::LazyLock;

use hexlift_diag::{Code, Finding};
use regex::bytes::Regex;
use serde::Deserialize;

use crate::{Cause, Explanation, Verdict, signature::compile};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StatusCode {
    pub number: u32,
    pub name: Option<String>,
    pub meaning: String,
    #[serde(default)]
    pub causes: Vec<Code>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Component {
    from: u32,
    to: u32,
    name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Table {
    pub code: Vec<StatusCode>,
    component: Vec<Component>,
}

pub(crate) static TABLE: LazyLock<Table> =
    LazyLock::new(|| toml::from_str(include_str!("../data/codes.toml")).expect("codes.toml is valid"));

/// Reads a code in decimal, in hexadecimal, or as a name with or without its first words.
fn parse(text: &str) -> Option<u32> {
    let text = text.to_uppercase().replace('-', "_");
    let is_named = |code: &&StatusCode| {
        code.name
            .as_ref()
            .is_some_and(|name| *name == text || text.contains('_') && name.ends_with(&format!("_{text}")))
    };
    match text.strip_prefix("0X") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text
            .parse()
            .ok()
            .or_else(|| Some(TABLE.code.iter().find(is_named)?.number)),
    }
}

fn find(number: u32) -> Option<&'static StatusCode> {
    TABLE.code.iter().find(|code| code.number == number)
}

/// FastRPC's codes are only ever printed in hexadecimal.
pub(crate) fn format_number(number: u32) -> String {
    if number > u16::MAX.into() {
        format!("{number:#x}")
    } else {
        format!("{number} ({number:#x})")
    }
}

fn describe(number: u32) -> Option<String> {
    let component = TABLE
        .component
        .iter()
        .find(|component| (component.from..=component.to).contains(&number))?;
    Some(match find(number) {
        Some(StatusCode {
            name: Some(name),
            meaning,
            ..
        }) => format!("{} is {name}: {meaning}", format_number(number)),
        Some(StatusCode { meaning, .. }) => format!("{}: {meaning}", format_number(number)),
        None => format!(
            "{} is a code of the {} API, and hexlift knows no more of it",
            format_number(number),
            component.name
        ),
    })
}

/// A note on the codes in some lines, if they have any.
pub(crate) fn decode<'a>(lines: impl Iterator<Item = &'a str>) -> Option<Finding> {
    static CODE: LazyLock<Regex> = LazyLock::new(|| {
        compile(
            r"(?:err|error|code|status|failed|with|device|lib|symbols)\W{1,4}(0x[0-9a-f]+|\d{4,5})\b|\b(QNN_\w+_ERROR_\w+)",
        )
    });
    let mut described = Vec::new();
    for groups in lines.flat_map(|line| CODE.captures_iter(line.as_bytes())) {
        let (_, [text]) = groups.extract();
        let description = parse(&String::from_utf8_lossy(text)).and_then(describe);
        if let Some(description) = description
            && !described.contains(&description)
        {
            described.push(description);
        }
    }
    if described.is_empty() {
        return None;
    }
    let fix = "Go by the first specific line: the same code ends unrelated failures.";
    Some(Finding::note(Code::StatusCode, "the codes in these lines", fix).with_evidence(described))
}

/// Explains `30010`, `0x753a`, the name of such a code, or the code of a finding. All the findings are notes.
pub fn explain_code(text: &str) -> Option<Explanation> {
    let note = |cause: &Cause| Cause::note(cause.code, &cause.meaning).with_evidence(cause.sources.clone());
    let findings = match Code::find(&text.trim().to_lowercase().replace('_', "-")) {
        Some(code) => vec![note(Cause::of(code))],
        None => {
            let number = parse(text.trim())?;
            let causes = find(number).into_iter().flat_map(|code| &code.causes);
            let mut findings: Vec<_> = causes.map(|&code| note(Cause::of(code))).collect();
            findings.push(Cause::note(Code::StatusCode, describe(number)?));
            findings
        }
    };
    Some(Explanation {
        verdict: Verdict::Code,
        lines: 0,
        findings,
    })
}
