//! Places the layers on the chart of their errors. Positions are percentages, so that the chart fits any width.

use serde::Serialize;

use crate::verify::LayerCheck;

/// Below this range a layer is noise, and above it exact for every purpose.
const DECIBELS: [f64; 2] = [-20.0, 90.0];
const GRID: f64 = 10.0;

#[derive(Serialize)]
pub(super) struct Chart<'a> {
    /// The decibels of each line, and its distance from the top.
    grid: Vec<(i64, f64)>,
    points: Vec<Point<'a>>,
}

#[derive(Serialize)]
struct Point<'a> {
    layer: &'a LayerCheck,
    x: f64,
    total: f64,
    own: f64,
    limit: f64,
}

impl<'a> Chart<'a> {
    pub fn of(layers: &'a [LayerCheck]) -> Option<Self> {
        let bounded = |db: f64| {
            if db.is_nan() {
                DECIBELS[0]
            } else {
                db.clamp(DECIBELS[0], DECIBELS[1])
            }
        };
        let all = layers
            .iter()
            .flat_map(|layer| [layer.snr_db, layer.own_snr_db, layer.threshold_db])
            .map(bounded);
        let low = (all.clone().reduce(f64::min)? / GRID - 0.25).floor() as i64;
        let high = (all.reduce(f64::max)? / GRID).ceil() as i64;
        let from_top = |db: f64| 100.0 * (high as f64 - db / GRID) / (high - low) as f64;
        let point = |(index, layer): (usize, &'a LayerCheck)| Point {
            layer,
            x: 100.0 * (index as f64 + 0.5) / layers.len() as f64,
            total: from_top(bounded(layer.snr_db)),
            own: from_top(bounded(layer.own_snr_db)),
            limit: from_top(bounded(layer.threshold_db)),
        };
        let grid = (low..=high)
            .map(|line| (line * GRID as i64, from_top(line as f64 * GRID)))
            .collect();
        Some(Self {
            grid,
            points: layers.iter().enumerate().map(point).collect(),
        })
    }
}
