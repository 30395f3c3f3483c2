//! The metrics of a model's task.

use std::fmt::Write;

use hexlift::{MetricCheck, ScoredOn};

use super::count;

pub fn metrics(checks: &[MetricCheck]) -> String {
    let Some(first) = checks.first() else {
        return String::new();
    };
    let has_socs = checks.iter().any(|check| check.soc != first.soc);
    let has_graphs = checks.iter().any(|check| check.graph != first.graph);
    let mut text = "Agreement with the float model:\n".to_owned();
    for check in checks {
        let mut path = Vec::new();
        if has_socs {
            path.extend(check.soc.as_deref());
        }
        if has_graphs {
            path.push(&check.graph);
        }
        path.push(&check.output);
        let verdict = match check.limit {
            Some(limit) => format!("(limit {limit})  {}", if check.passed { "ok" } else { "FAILED" }),
            None => "(no limit: --metric sets one)".to_owned(),
        };
        _ = writeln!(
            text,
            "  {}  {} {} {verdict}",
            path.join(" / "),
            check.name,
            check.shown_value()
        );
        for line in details(check) {
            _ = writeln!(text, "    {line}");
        }
    }
    text
}

fn details(check: &MetricCheck) -> Vec<String> {
    let place = match check.scored_on {
        ScoredOn::Simulation => "in the CPU simulation",
        ScoredOn::Device => "on the device",
        _ => "on the emulator",
    };
    let interval = check
        .interval
        .map(|[low, high]| format!("; 95% interval {low:.4} to {high:.4}"));
    let mut lines = vec![format!(
        "{} {place}{}",
        count(check.samples, "sample"),
        interval.unwrap_or_default()
    )];
    if let Some(few) = check.confirmation {
        let [emulated, simulated] = [few.value, few.simulated_value]
            .map(|value| value.map_or_else(|| "nothing to compare".to_owned(), |value| format!("{value:.4}")));
        lines.push(format!(
            "{} of them on the emulator: {emulated}, and {simulated} in the simulation",
            few.samples
        ));
    }
    if let Some(accuracy) = check.accuracy {
        lines.push(format!(
            "accuracy by the labels: {:.4} for the float model, {:.4} for this build",
            accuracy.before, accuracy.after
        ));
    }
    lines
}
