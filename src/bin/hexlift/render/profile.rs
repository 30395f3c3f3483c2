//! The result of `profile`.

use hexlift::{LayerTime, Profile, Timing};
use hexlift_target::microseconds;

use super::{count, place, table};

/// The JSON has all layers.
const ROWS: usize = 15;

pub fn profile(profile: &Profile) -> String {
    let timing = &profile.timing;
    let mut text = format!("{} in {} for {}\n", timing.model, timing.precision, timing.soc);
    if let Some(measured) = timing.measured_us {
        text += &format!(
            "Measured latency: {measured} µs, on {}\n",
            place(profile.device.as_ref())
        );
    }
    text += &match (timing.forecast_us, &timing.forecast) {
        (Some(forecast), Some(range)) => format!(
            "Forecast latency: {forecast} µs, likely {} to {} µs\n  From Qualcomm's measurements of {} in {} on {}; median error {:.0}%\n",
            range.low_us,
            range.high_us,
            count(range.models, "model"),
            range.precision,
            range.device,
            100.0 * range.median_error
        ),
        _ => "Forecast latency: none\n".to_owned(),
    };
    text += &format!(
        "Simulated NPU time on {}: {} µs, {:.1} times the floor of {}\n  The simulation has no cost for {}\n",
        timing.simulated_soc,
        timing.estimated_us,
        timing.estimated_us as f64 / timing.floor_us,
        microseconds(timing.floor_us),
        count(timing.uncosted_ops as usize, "operator")
    );
    if !profile.cpu_nodes.is_empty() {
        let nodes = count(profile.cpu_nodes.len(), "node");
        text += &format!("  No time includes the {nodes} left to the CPU\n");
    }
    text += &layers(timing);
    let artifacts = profile.outputs.iter().map(|file| &file.path);
    for path in artifacts.chain(&profile.report) {
        text += &format!("Wrote {}\n", path.display());
    }
    text
}

fn layers(timing: &Timing) -> String {
    let whole = timing.measured_us.unwrap_or(timing.estimated_us).max(1) as f64;
    let mut layers: Vec<&LayerTime> = timing.layers.iter().collect();
    layers.sort_by(|a, b| b.us.total_cmp(&a.us));
    let rest = layers.split_off(layers.len().min(ROWS));

    let kind = if timing.measured_us.is_some() {
        "Measured"
    } else {
        "Simulated"
    };
    let time = |us: f64| format!("{:>10}", microseconds(us));
    let share = |us: f64| format!("{:4.1}%", 100.0 * us / whole);
    let heading = [&format!("{kind:>10}"), "Share", "Over floor", "Bound by", "Node"];
    let mut rows = vec![heading.map(String::from)];
    for layer in layers {
        rows.push([
            time(layer.us),
            share(layer.us),
            format!("{:9.1}×", layer.over_floor),
            layer.bound_by.as_str().to_owned(),
            format!("{} ({})", layer.node, layer.op_type),
        ]);
    }
    if !rest.is_empty() {
        let us = rest.iter().map(|layer| layer.us).sum();
        let others = count(rest.len(), "other layer");
        rows.push([time(us), share(us), String::new(), String::new(), others]);
    }
    table("", rows)
}
