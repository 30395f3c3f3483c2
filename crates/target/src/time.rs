//! Times on the NPU, as the terminal and the report write them.

/// Formats microseconds, with one decimal below 10.
pub fn microseconds(time: f64) -> String {
    let decimals = usize::from(time < 9.95);
    format!("{time:.decimals$} µs")
}
