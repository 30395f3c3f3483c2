//! Names the slow parts of a model, and says where a timing is in doubt.

use std::collections::BTreeMap;

use hexlift_diag::{Code, Finding};
use hexlift_target::microseconds;

use super::{LayerTime, Timing};

/// A time is slow from this many times its floor.
const SLOW: f64 = 10.0;
/// Slow layers of one kind are named once they have this share of the time together.
const REAL_SHARE: f64 = 0.05;
/// Any call costs about this many microseconds, so a layer that takes less is not worth naming.
const LEAST_LAYER_US: f64 = 100.0;
/// A small graph is far over its floor whatever it does.
const LEAST_GRAPH_US: f64 = 1000.0;
/// The slices are in doubt if their sum is off the whole by more than this factor.
const MOST_SCALING: f64 = 2.0;
/// A finding lists no more layers than this.
const MOST_LISTED: usize = 8;

const REWRITE: &str =
    "Try another --precision or --tune, express this step with other operators, or move it into the app.";

/// The note for a graph that is far over its floor.
pub(crate) fn slow_graph(simulated_us: u64, floor_us: f64, fix: &str) -> Option<Finding> {
    if simulated_us as f64 <= LEAST_GRAPH_US.max(SLOW * floor_us) {
        return None;
    }
    let message = format!(
        "the simulated time of {simulated_us} µs is {:.0} times the {} that the arithmetic or the memory traffic needs",
        simulated_us as f64 / floor_us,
        microseconds(floor_us)
    );
    Some(Finding::note(Code::SlowGraph, message, fix))
}

pub(super) fn findings(timing: &Timing) -> Vec<Finding> {
    let whole = timing.estimated_us as f64;
    // Scaling to the whole must not be what makes a layer slow.
    let is_slow = |layer: &&LayerTime| layer.simulated_us.min(layer.slices_us) > SLOW * layer.floor_us;
    let mut slow: Vec<_> = timing.layers.iter().filter(is_slow).collect();
    slow.sort_by(|a, b| b.simulated_us.total_cmp(&a.simulated_us));

    // A network's blocks repeat, and one finding serves for all that are slow in the same way.
    let mut by_kind = BTreeMap::<_, Vec<&LayerTime>>::new();
    for layer in slow {
        by_kind
            .entry((&layer.op_type, &layer.slowest_operator))
            .or_default()
            .push(layer);
    }
    let matters = |layers: &Vec<&LayerTime>| total_us(layers) >= LEAST_LAYER_US.max(REAL_SHARE * whole);
    let mut parts: Vec<_> = by_kind.into_values().filter(matters).collect();
    parts.sort_by(|a, b| total_us(b).total_cmp(&total_us(a)));

    if parts.is_empty() {
        let fix = "No one layer stands out. Fewer and larger operators suit the NPU best.";
        return Vec::from_iter(slow_graph(timing.estimated_us, timing.floor_us, fix));
    }
    parts.iter().map(|layers| slow_part(layers, whole)).collect()
}

fn total_us(layers: &[&LayerTime]) -> f64 {
    layers.iter().map(|layer| layer.simulated_us).sum()
}

/// `layers` have one operator, and the slowest is first.
fn slow_part(layers: &[&LayerTime], whole_us: f64) -> Finding {
    let LayerTime {
        node,
        op_type,
        slowest_operator,
        ..
    } = layers[0];
    let (subject, owner) = match layers.len() {
        1 => (format!("`{node}` ({op_type}) is"), "its"),
        count => (format!("{count} {op_type} nodes, such as `{node}`, are"), "their"),
    };
    let us = total_us(layers);
    let floor_us: f64 = layers.iter().map(|layer| layer.floor_us).sum();
    let message = format!(
        "{subject} a slow part of the model: {}, {:.0}% of the simulated time and {:.0} times {owner} floor, most of all in QNN's {slowest_operator}",
        microseconds(us),
        100.0 * us / whole_us,
        us / floor_us
    );
    let mut evidence = Vec::new();
    if layers.len() > 1 {
        let line = |layer: &&LayerTime| format!("{}: {}", layer.node, microseconds(layer.simulated_us));
        evidence.extend(layers.iter().take(MOST_LISTED).map(line));
    }
    Finding::warning(Code::SlowLayer, message, REWRITE)
        .with_node(node)
        .with_evidence(evidence)
}

/// `untimed` counts the operators whose slices Qualcomm's compiler failed on.
pub(super) fn doubts(timing: &Timing, untimed: usize) -> Vec<Finding> {
    let mut messages = Vec::new();
    let whole = timing.estimated_us as f64;
    if let Some(slices_us) = timing.slices_us
        && (slices_us > MOST_SCALING * whole || whole > MOST_SCALING * slices_us)
        && (slices_us - whole).abs() > LEAST_LAYER_US
    {
        messages.push(format!(
            "the layers' times are rough: in slices they add up to {}, and were scaled to {}",
            microseconds(slices_us),
            microseconds(whole)
        ));
    }
    if untimed > 0 {
        messages.push(format!(
            "{untimed} operator(s) could not be simulated in a slice, and count only with their floors"
        ));
    }
    let note = |message| Finding::note(Code::ProfileUncertain, message, "Measure the layers with --device.");
    messages.into_iter().map(note).collect()
}
