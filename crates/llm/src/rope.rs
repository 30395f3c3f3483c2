//! Rotary position embeddings.

use std::{f64::consts::TAU, path::Path};

use hexlift_diag::Result;
use serde_json::{Map, Value, json};

use crate::{
    config::{Settings, unsupported},
    files::read_json,
};

/// How fast each pair of a head's channels turns with the position.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    theta: f64,
    llama3: Option<Llama3>,
}

/// Waves that are long beside the original context are slowed by `factor`.
#[derive(Clone, Copy, Debug)]
struct Llama3 {
    factor: f64,
    low: f64,
    high: f64,
    original_context: f64,
}

impl Rope {
    /// The base of the frequencies, for `transformers` and for Genie, unless another is given.
    pub const USUAL_THETA: f64 = 10_000.0;

    /// From the `config.json` of a folder, whatever else that holds.
    pub fn load(folder: &Path) -> Result<Self> {
        Self::parse(&mut Settings(read_json(&folder.join("config.json"))?))
    }

    /// `transformers` 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`.
    pub(crate) fn parse(settings: &mut Settings) -> Result<Self> {
        let mut own = Settings(Map::new());
        for key in ["rope_parameters", "rope_scaling"] {
            own.0.extend(settings.take::<Map<_, _>>(key)?.unwrap_or_default());
        }
        let theta = own.positive("rope_theta", Some(settings.positive("rope_theta", Some(Self::USUAL_THETA))?))?;
        settings.expect("partial_rotary_factor", 1.0)?;
        own.expect("partial_rotary_factor", 1.0)?;
        let llama3 = match own.take::<String>("rope_type")?.or(own.take("type")?).as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3 {
                factor: own.positive("factor", None)?,
                low: own.positive("low_freq_factor", None)?,
                high: own.positive("high_freq_factor", None)?,
                original_context: own.positive("original_max_position_embeddings", None)?,
            }),
            Some(other) => return Err(unsupported("rope_type", &other.into())),
        };
        own.finish().map(|()| Self { theta, llama3 })
    }

    /// The radians for each position of one of `pairs`.
    pub(crate) fn frequency(self, pair: usize, pairs: usize) -> f64 {
        let plain = self.theta.powf(-(pair as f64) / pairs as f64);
        self.llama3.map_or(plain, |Llama3 { factor, low, high, original_context }| {
            let kept = ((original_context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
            plain * (kept + (1.0 - kept) / factor)
        })
    }

    /// As Genie's `positional-encoding`.
    pub fn to_genie(self, head_size: usize) -> Value {
        let mut json = json!({"type": "rope", "rope-dim": head_size / 2, "rope-theta": self.theta});
        if let Some(Llama3 { factor, low, high, original_context }) = self.llama3 {
            json["rope-scaling"] = json!({
                "rope-type": "llama3",
                "factor": factor,
                "low-freq-factor": low,
                "high-freq-factor": high,
                "original-max-position-embeddings": original_context as u64,
            });
        }
        json
    }
}
