//! Metrics of a model's task, each of which compares a build with the float model.
//!
//! A [`Task`] is what the graph says of its outputs. It binds [`Metric`]s to them, and gives a [`Scorer`], which takes
//! one sample at a time in constant memory.

mod boxes;
mod classes;
mod function;
mod outputs;
mod scorer;
mod signals;
mod tally;
mod task;
#[cfg(test)]
mod tests;

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

pub use self::{
    function::{FunctionSample, MetricFunction},
    scorer::{LabelledScore, Score, ScoredSample, Scorer},
    task::Task,
};

/// What a metric measures. For all of them, more is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MetricKind {
    /// The share of the samples, or of the tokens, whose top class is the float model's.
    Top1,
    /// The mean cosine between an embedding and the float model's.
    Cosine,
    /// The share of the detections that have a counterpart of the same class, place and score, in any order.
    Boxes,
    /// The intersection over union of segmentation masks, as a mean over the classes.
    Masks,
    /// The peak signal-to-noise ratio, in decibels.
    Psnr,
    /// The mean of a [`MetricFunction`].
    Custom,
}

impl MetricKind {
    /// The kinds that can be asked for by name.
    pub const BUILT_IN: [Self; 5] = [Self::Top1, Self::Cosine, Self::Boxes, Self::Masks, Self::Psnr];

    /// Its name in options and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Top1 => "top1",
            Self::Cosine => "cosine",
            Self::Boxes => "boxes",
            Self::Masks => "masks",
            Self::Psnr => "psnr",
            Self::Custom => "custom",
        }
    }

    fn default_limit(self) -> f64 {
        match self {
            Self::Top1 => 0.97,
            Self::Cosine => 0.99,
            Self::Boxes | Self::Masks => 0.9,
            Self::Psnr => 30.0,
            Self::Custom => 1.0,
        }
    }

    fn named(name: &str) -> Option<Self> {
        let letters = name.chars().filter(|c| !c.is_whitespace() && !matches!(c, '-' | '_'));
        Some(match letters.collect::<String>().to_lowercase().as_str() {
            "top1" => Self::Top1,
            "cosine" | "cos" => Self::Cosine,
            "boxes" | "box" => Self::Boxes,
            "masks" | "mask" | "iou" | "miou" => Self::Masks,
            "psnr" => Self::Psnr,
            _ => return None,
        })
    }
}

/// A metric that is asked for. It is parsed from `NAME`, `NAME=LIMIT` or `OUTPUT:NAME=LIMIT`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metric {
    /// What it measures.
    pub kind: MetricKind,
    /// The least value that passes, in place of the default.
    pub limit: Option<f64>,
    /// The output to measure. By default, those that it fits.
    pub output: Option<String>,
    /// The function of a custom metric, which cannot be stored.
    #[serde(skip)]
    function: Option<MetricFunction>,
}

impl Metric {
    /// A metric with its default limit, for the outputs that it fits.
    pub fn new(kind: MetricKind) -> Self {
        Self {
            kind,
            limit: None,
            output: None,
            function: None,
        }
    }

    /// A metric of all outputs, which passes if the function's mean over the samples is at least `limit`.
    pub fn custom(function: MetricFunction, limit: f64) -> Self {
        Self {
            limit: Some(limit),
            function: Some(function),
            ..Self::new(MetricKind::Custom)
        }
    }

    /// The name of its kind, or of its function.
    pub fn name(&self) -> &str {
        self.function.as_ref().map_or(self.kind.name(), MetricFunction::name)
    }

    /// The least value that passes.
    pub fn least(&self) -> f64 {
        self.limit.unwrap_or(self.kind.default_limit())
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(output) = &self.output {
            write!(f, "{output}:")?;
        }
        write!(f, "{}={}", self.name(), self.least())
    }
}

impl FromStr for Metric {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // An output's name may hold either separator, and the rest holds no colon.
        let (output, rest) = match text.rsplit_once(':') {
            Some((output, rest)) => (Some(output.trim().to_owned()), rest),
            None => (None, text),
        };
        let (name, limit) = match rest.split_once('=') {
            Some((name, limit)) => (name, Some(limit)),
            None => (rest, None),
        };
        let Some(kind) = MetricKind::named(name) else {
            let names = MetricKind::BUILT_IN.map(MetricKind::name).join(", ");
            return Err(format!("`{}` is no metric; choose from {names}", name.trim()));
        };
        Ok(Self {
            limit: limit.map(|limit| parse_limit(kind, limit.trim())).transpose()?,
            output,
            ..Self::new(kind)
        })
    }
}

fn parse_limit(kind: MetricKind, text: &str) -> Result<f64, String> {
    let lower = text.to_lowercase();
    let number = |digits: &str| digits.trim().parse::<f64>().ok();
    if kind == MetricKind::Psnr {
        let decibels = number(lower.strip_suffix("db").unwrap_or(&lower));
        return decibels
            .filter(|decibels| decibels.is_finite() && *decibels > 0.0)
            .ok_or_else(|| format!("the limit of psnr is a positive number of decibels, such as 30, not `{text}`"));
    }
    let fraction = match lower.strip_suffix('%') {
        Some(percent) => number(percent).map(|percent| percent / 100.0),
        None => number(&lower),
    };
    fraction
        .filter(|fraction| (0.0..=1.0).contains(fraction))
        .ok_or_else(|| {
            format!(
                "the limit of {} is from 0 to 1, such as 0.97 or 97%, not `{text}`",
                kind.name()
            )
        })
}
