//! The builds that `--precision auto` weighed.

use hexlift::{PrecisionSearch, WeighedBuild};

use super::{count, table};

pub fn precision_search(search: &PrecisionSearch) -> String {
    let mut builds: Vec<&WeighedBuild> = search.builds.iter().collect();
    builds.sort_by_key(|build| build.estimated_us.unwrap_or(u64::MAX));
    let heading = ["Layers", "Time", "Metric", "Samples", ""].map(str::to_owned);
    let mut title = format!("Weighed {}", count(builds.len(), "build"));
    if builds.iter().any(|build| build.estimated_us.is_some()) {
        title += &format!(", with times simulated on {}", search.soc);
    }
    format!(
        "{title}:\n{}",
        table("  ", [heading].into_iter().chain(builds.into_iter().map(row)))
    )
}

fn row(build: &WeighedBuild) -> [String; 5] {
    let metric = build.metric.as_ref();
    [
        build.precision.clone(),
        build.estimated_us.map(|us| format!("{us} µs")).unwrap_or_default(),
        metric
            .map(|metric| format!("{} {}", metric.name, metric.shown_value()))
            .unwrap_or_default(),
        metric.map(|metric| metric.samples.to_string()).unwrap_or_default(),
        build.rejected.clone().unwrap_or_else(|| "chosen".to_owned()),
    ]
}
