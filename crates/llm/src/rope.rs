//! Rotary position embeddings (RoPE).

use std::{f64::consts::TAU, path::Path};

use hexlift_diag::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    config::{Settings, unsupported},
    files::read_json,
};

/// RoPE's frequencies: how fast each pair of a head's channels rotates with the position.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Rope {
    theta: f64,
    llama3: Option<Llama3>,
}

/// Llama 3's RoPE scaling: frequencies whose wavelength is long beside the original context are divided by `factor`.
#[derive(Clone, Copy, Debug, Serialize)]
struct Llama3 {
    factor: f64,
    low: f64,
    high: f64,
    original_context: f64,
}

impl Rope {
    /// The base of the frequencies, for `transformers` and for Genie, unless another is given.
    pub const USUAL_THETA: f64 = 10_000.0;

    /// Reads RoPE's settings from the `config.json` of a folder, and ignores the others.
    pub fn load(folder: &Path) -> Result<Self> {
        Self::parse(&mut Settings(read_json(&folder.join("config.json"))?))
    }

    /// `transformers` 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`.
    pub(crate) fn parse(settings: &mut Settings) -> Result<Self> {
        let mut rope = Settings(Map::new());
        for key in ["rope_parameters", "rope_scaling"] {
            rope.0.extend(settings.take::<Map<_, _>>(key)?.unwrap_or_default());
        }
        let theta = rope.positive(
            "rope_theta",
            Some(settings.positive("rope_theta", Some(Self::USUAL_THETA))?),
        )?;
        settings.expect("partial_rotary_factor", 1.0)?;
        rope.expect("partial_rotary_factor", 1.0)?;
        let llama3 = match rope.take::<String>("rope_type")?.or(rope.take("type")?).as_deref() {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3 {
                factor: rope.positive("factor", None)?,
                low: rope.positive("low_freq_factor", None)?,
                high: rope.positive("high_freq_factor", None)?,
                original_context: rope.positive("original_max_position_embeddings", None)?,
            }),
            Some(other) => return Err(unsupported("rope_type", &other.into())),
        };
        rope.finish()?;
        Ok(Self { theta, llama3 })
    }

    /// The inverse frequency of one of `pairs` pairs of channels, in radians for each position.
    pub(crate) fn frequency(self, pair: usize, pairs: usize) -> f64 {
        let unscaled = self.theta.powf(-(pair as f64) / pairs as f64);
        self.llama3.map_or(
            unscaled,
            |Llama3 {
                 factor,
                 low,
                 high,
                 original_context,
             }| {
                let smooth = ((original_context * unscaled / TAU - low) / (high - low)).clamp(0.0, 1.0);
                unscaled * (smooth + (1.0 - smooth) / factor)
            },
        )
    }

    /// The value of Genie's `positional-encoding` setting.
    pub fn to_genie(self, head_size: usize) -> Value {
        let mut json = json!({"type": "rope", "rope-dim": head_size / 2, "rope-theta": self.theta});
        if let Some(Llama3 {
            factor,
            low,
            high,
            original_context,
        }) = self.llama3
        {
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
