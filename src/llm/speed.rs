//! How fast a bundle decodes: a forecast for its chip, and the times that Qualcomm's compiler simulates.

use std::sync::LazyLock;

use hexlift_llm::{Model, Shape};
use hexlift_target::Soc;
use serde::{Deserialize, Serialize};

use super::outline::Outline;

/// What generating a token costs at one context length.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DecodeForecast {
    /// The context length.
    pub context: usize,
    /// The weights and the KV cache, which are read once for each token.
    pub bytes_per_token: u64,
    /// The rate to expect, if Qualcomm has published those of other models on the chip.
    pub tokens_per_second: Option<f64>,
}

/// One call of the whole model in Qualcomm's simulation, which only some chips have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GraphTime {
    /// The tokens of the call.
    pub tokens: usize,
    /// The context length.
    pub context: usize,
    /// The simulated time, in microseconds.
    pub estimated_us: u64,
    /// The time of its arithmetic alone, or of reading its weights and its cache once.
    pub floor_us: f64,
}

/// A line through Qualcomm's measurements on one chip, which `benchmarks/fit_decoding.py` writes.
#[derive(Deserialize)]
struct Fit {
    soc: String,
    bytes_per_us: f64,
    fixed_us: f64,
}

static FITS: LazyLock<Vec<Fit>> =
    LazyLock::new(|| serde_json::from_str(include_str!("decoding_fits.json")).expect("the fits are valid"));

pub(super) fn forecast(model: &Model, outline: &Outline, soc: &Soc) -> Vec<DecodeForecast> {
    let fit = FITS.iter().find(|fit| fit.soc == soc.part);
    let weight_bytes: u64 = outline.cuts.iter().map(|cut| cut.bytes).sum();
    // Of an embedding in a part, only one row is read.
    let unread = if outline.table_bytes == 0 {
        model.config.table_bytes()
    } else {
        0
    };
    let of_context = |context| {
        let bytes_per_token = weight_bytes.saturating_sub(unread) + model.config.cache_bytes(context);
        let microseconds = fit.map(|fit| fit.fixed_us + bytes_per_token as f64 / fit.bytes_per_us);
        DecodeForecast {
            context,
            bytes_per_token,
            tokens_per_second: microseconds.map(|us| (1e7 / us).round() / 10.0),
        }
    };
    outline.contexts().into_iter().map(of_context).collect()
}

impl GraphTime {
    pub(super) fn new(Shape { tokens, context }: Shape, estimated_us: u64, floor_us: f64) -> Self {
        Self {
            tokens,
            context,
            estimated_us,
            floor_us,
        }
    }

    /// The sums over the parts, each of which has a time for every graph or for none.
    pub(super) fn totals<'a>(parts: impl Iterator<Item = &'a [Self]>) -> Vec<Self> {
        let add = |sums: Vec<Self>, part: Vec<Self>| {
            let plus = |(sum, time): (Self, Self)| Self {
                estimated_us: sum.estimated_us + time.estimated_us,
                floor_us: sum.floor_us + time.floor_us,
                ..sum
            };
            sums.into_iter().zip(part).map(plus).collect()
        };
        parts.map(<[Self]>::to_vec).reduce(add).unwrap_or_default()
    }
}
