//! Reasons from the lines that were found to a cause.

use hexlift_diag::{Code, Finding, Severity};
use serde::Serialize;

use crate::{
    Cause,
    lines::Line,
    scan::{Errors, Hit, Scan},
    signature::Weight,
    status,
};

/// What a log or a code means.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// How far it could be explained.
    pub verdict: Verdict,
    /// The number of lines in the log.
    pub lines: u64,
    /// The causes, likeliest first, and then notes.
    pub findings: Vec<Finding>,
}

/// How far a log could be explained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// It shows no failure.
    Healthy,
    /// It shows one cause.
    Explained,
    /// It leaves several candidates.
    Undecided,
    /// It shows a failure that has no signature.
    Unknown,
    /// A bare code was looked up.
    Code,
}

pub(crate) fn reach(scan: &Scan) -> Explanation {
    // In a log that never names QNN, nothing shows that an error is somebody else's.
    let errors = if scan.errors.count > 0 || scan.is_about_qnn {
        &scan.errors
    } else {
        &scan.others_errors
    };
    let (verdict, mut findings) = match scan.strongest() {
        Some(hit)
            if hit.signature.weight == Weight::Fallback
                && errors.first.first().is_some_and(|first| *first != hit.line) =>
        {
            (Verdict::Unknown, vec![unknown(errors), other_cause(hit)])
        }
        Some(hit) if hit.signature.causes.len() > 1 => (Verdict::Undecided, explain(scan, hit)),
        Some(hit) => (Verdict::Explained, explain(scan, hit)),
        None if errors.count > 0 => (Verdict::Unknown, vec![unknown(errors)]),
        None => (Verdict::Healthy, vec![healthy(scan)]),
    };
    if verdict != Verdict::Healthy {
        let quoted = findings
            .iter()
            .flat_map(|finding| &finding.evidence)
            .map(String::as_str);
        findings.extend(status::decode(
            quoted.chain(errors.first.iter().map(|line| line.text.as_str())),
        ));
    }
    findings.extend(harmless(scan, verdict));
    Explanation {
        verdict,
        lines: scan.lines,
        findings,
    }
}

fn quotes<'a>(lines: impl IntoIterator<Item = &'a Line>, limit: usize) -> Vec<String> {
    lines.into_iter().take(limit).map(Line::quote).collect()
}

fn explain(scan: &Scan, decisive: &Hit) -> Vec<Finding> {
    let (&code, candidates) = decisive.signature.causes.split_first().expect("it has a cause");
    let agrees = |hit: &&Hit| hit.signature.weight != Weight::Vague && hit.signature.causes.contains(&code);
    let support: Vec<&Hit> = [decisive].into_iter().chain(scan.hits.iter().filter(agrees)).collect();
    let mut shown: Vec<&Line> = support.iter().take(6).map(|hit| &hit.line).collect();
    if decisive.signature.weight != Weight::Cause {
        // The reason for a step's failure is often an earlier line that has no signature.
        shown.extend(
            scan.errors
                .first
                .iter()
                .take(2)
                .filter(|line| line.number < decisive.line.number),
        );
    }
    shown.sort();
    shown.dedup();

    let mut cause = decisive
        .finding()
        .with_evidence(quotes(shown.iter().copied(), usize::MAX));
    cause.node = support.iter().find_map(|hit| hit.node.clone());
    if let Some(node) = &cause.node {
        cause.message += &format!(" (node `{node}`)");
    }
    let details = support
        .iter()
        .filter(|hit| hit.signature.weight == Weight::Detail && !hit.message.is_empty());
    cause.message.extend(details.map(|hit| format!("; {}", hit.message)));
    if !candidates.is_empty() && decisive.signature.weight == Weight::Vague {
        cause.message += &format!(". Most likely {}", Cause::of(code).meaning);
    }

    let mut findings = vec![cause];
    findings.extend(
        candidates
            .iter()
            .map(|&code| Cause::warning(code, format!("or: {}", Cause::of(code).meaning))),
    );
    let named = |hit: &&Hit| hit.signature.weight == Weight::Cause && hit.line != decisive.line;
    for hit in scan.hits.iter().filter(named) {
        if findings.iter().all(|finding| finding.code != hit.signature.causes[0]) {
            findings.push(other_cause(hit));
        }
    }
    if !candidates.is_empty() {
        findings.push(undecided(decisive));
    }
    let (unshown, repeated): (Vec<_>, Vec<_>) = decisive.later.first.iter().partition(|line| !shown.contains(line));
    if !unshown.is_empty() {
        let message = format!(
            "the later errors follow from that ({} in all)",
            decisive.later.count - repeated.len() as u64
        );
        findings.push(Cause::note(Code::Consequence, message).with_evidence(quotes(unshown, 5)));
    }
    findings
}

fn undecided(decisive: &Hit) -> Finding {
    let mut note = Cause::note(Code::LogUndecided, "the log cannot decide between these causes");
    if decisive.signature.weight == Weight::Cause {
        note.fix = "Only the files can: run `hexlift doctor --device adb`, or `hexlift doctor` on a host.".to_owned();
    }
    note
}

fn other_cause(hit: &Hit) -> Finding {
    let mut finding = hit
        .finding()
        .with_severity(Severity::Warning)
        .with_evidence([hit.line.quote()]);
    finding.message.insert_str(0, "also: ");
    finding
}

fn unknown(errors: &Errors) -> Finding {
    let message = format!(
        "hexlift does not know this failure. Its first error is on line {}",
        errors.first[0].number
    );
    Cause::error(Code::UnknownFailure, message).with_evidence(quotes(&errors.first, 6))
}

fn healthy(scan: &Scan) -> Finding {
    let message = match scan.others_errors.count {
        _ if !scan.is_about_qnn => "the log shows no failure, and nothing of QNN either",
        0 => "the log shows no failure",
        _ => "the log shows no failure of QNN. Its errors, such as these, are FastRPC's or other programs'",
    };
    Cause::note(Code::Healthy, message).with_evidence(quotes(&scan.others_errors.first, 3))
}

fn harmless(scan: &Scan, verdict: Verdict) -> Option<Finding> {
    let is_harmless = |hit: &&Hit| match hit.signature.weight {
        Weight::Suspect => verdict == Verdict::Healthy,
        weight => weight == Weight::Harmless,
    };
    let lines = scan
        .hits
        .iter()
        .filter(is_harmless)
        .map(|hit| format!("{}  ({})", hit.line.quote(), hit.message));
    let lines: Vec<_> = lines.collect();
    if lines.is_empty() {
        return None;
    }
    Some(Cause::note(Code::Harmless, "these lines are harmless").with_evidence(lines))
}
