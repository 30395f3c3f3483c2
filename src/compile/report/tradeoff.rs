//! Places the builds that `--precision auto` weighed on the chart of time against accuracy. Positions are percentages.

use serde::Serialize;

use crate::compile::{PrecisionSearch, WeighedBuild};

/// The share of each axis that stays free at its ends.
const MARGIN: f64 = 0.06;

#[derive(Serialize)]
pub(super) struct Tradeoff<'a> {
    points: Vec<Point<'a>>,
    /// The metric's name.
    metric: &'a str,
    /// The limit, and the least and the greatest value where they are apart from it.
    levels: Vec<Tick>,
    /// The shortest and the longest time.
    times: Vec<Tick>,
}

#[derive(Serialize)]
struct Point<'a> {
    build: &'a WeighedBuild,
    x: f64,
    y: f64,
}

#[derive(Serialize)]
struct Tick {
    value: f64,
    at: f64,
}

/// The extremes of some numbers.
#[derive(Clone, Copy)]
struct Axis {
    low: f64,
    high: f64,
}

impl Axis {
    fn of(numbers: impl Iterator<Item = f64> + Clone) -> Option<Self> {
        Some(Self {
            low: numbers.clone().reduce(f64::min)?,
            high: numbers.reduce(f64::max)?,
        })
    }

    fn place(self, number: f64) -> f64 {
        let share = if self.high > self.low {
            (number - self.low) / (self.high - self.low)
        } else {
            0.5
        };
        100.0 * (MARGIN + share * (1.0 - 2.0 * MARGIN))
    }
}

impl<'a> Tradeoff<'a> {
    /// Shows the builds that have a time, and a value of the metric that limits the chosen one.
    pub fn of(search: &'a PrecisionSearch) -> Option<Self> {
        /// Labels that are closer than this would overlap.
        const LEAST_GAP: f64 = 7.0;
        let scored = search.builds.iter().filter(|build| build.metric.is_some());
        let shown = scored.min_by_key(|build| build.rejected.is_some())?.metric.as_ref()?;
        let mut builds = Vec::new();
        for build in &search.builds {
            if let (Some(us), Some(metric)) = (build.estimated_us, &build.metric)
                && metric.name == shown.name
                && metric.value.is_finite()
            {
                builds.push((build, us as f64, metric.value));
            }
        }
        let time = Axis::of(builds.iter().map(|&(_, us, _)| us))?;
        let accuracy = Axis::of(builds.iter().map(|&(.., value)| value).chain([shown.limit]))?;
        let from_top = |value: f64| 100.0 - accuracy.place(value);

        let mut levels: Vec<Tick> = Vec::new();
        for value in [shown.limit, accuracy.low, accuracy.high] {
            let at = from_top(value);
            if levels.iter().all(|level| (level.at - at).abs() >= LEAST_GAP) {
                levels.push(Tick { value, at });
            }
        }
        let mut times = vec![time.low, time.high];
        times.dedup();
        let point = |(build, us, value)| Point {
            build,
            x: time.place(us),
            y: from_top(value),
        };
        let tick = |value: f64| Tick {
            value,
            at: time.place(value),
        };
        Some(Self {
            points: builds.into_iter().map(point).collect(),
            metric: &shown.name,
            levels,
            times: times.into_iter().map(tick).collect(),
        })
    }
}
