//! Rotary position embeddings (RoPE).

use std::{f64::consts::TAU, path::Path};

use hexlift_diag::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    files::read_json,
    settings::{Settings, invalid, missing},
};

/// RoPE's frequencies: how fast each pair of a head's channels rotates with the position.
#[derive(Clone, Debug, Serialize)]
pub struct Rope {
    theta: f64,
    /// The pairs take the first channels of a head. Any others do not rotate.
    pub(crate) pairs: usize,
    /// The factor on cosines and sines. It is folded into the queries, so Genie's tables stay within ±1.
    pub(crate) magnitude: f32,
    scaling: Scaling,
}

#[derive(Clone, Debug, Serialize)]
enum Scaling {
    None,
    /// Frequencies whose wavelength is long beside the original context are divided by `factor`.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
    /// A divisor for the frequency of each pair.
    Divisors(Vec<f64>),
}

impl Rope {
    /// The base of the frequencies, for `transformers` and for Genie, unless another is given.
    pub const USUAL_THETA: f64 = 10_000.0;

    /// Reads RoPE's settings from the `config.json` of a folder, and ignores the others. It gives none for a model
    /// whose RoPE can be put to Genie in more than one way.
    pub fn load(folder: &Path) -> Option<Self> {
        let mut settings = Settings(read_json(&folder.join("config.json")).ok()?);
        let mut rope = Self::settings(&mut settings).ok()?;
        let parsed = Self::parse(&mut rope, 0).ok()?;
        let is_plain =
            !matches!(parsed.scaling, Scaling::Divisors(_)) && !settings.0.contains_key("rope_local_base_freq");
        (is_plain && rope.finish().is_ok()).then_some(parsed)
    }

    /// Takes RoPE's settings out of a model's. `transformers` 5 keeps them all in `rope_parameters`.
    pub(crate) fn settings(settings: &mut Settings) -> Result<Settings> {
        let mut rope = Settings(Map::new());
        rope.0.extend(settings.0.shift_remove_entry("rope_theta"));
        for key in ["rope_parameters", "rope_scaling"] {
            rope.0.extend(settings.take::<Map<_, _>>(key)?.unwrap_or_default());
        }
        if let Some(older) = rope.0.shift_remove("type") {
            rope.or_default("rope_type", older);
        }
        Ok(rope)
    }

    /// Reads the RoPE of a model that has one, on whole heads.
    pub(crate) fn take(settings: &mut Settings, pairs: usize) -> Result<Self> {
        let mut rope = Self::settings(settings)?;
        let parsed = Self::parse(&mut rope, pairs)?;
        settings.expect("partial_rotary_factor", 1.0);
        settings.restore("rope_scaling", rope);
        Ok(parsed)
    }

    /// Reads what [`Self::settings`] gave. A type of scaling that is not known stays unread.
    pub(crate) fn parse(rope: &mut Settings, pairs: usize) -> Result<Self> {
        let theta = rope.positive("rope_theta", Some(Self::USUAL_THETA))?;
        rope.expect("partial_rotary_factor", 1.0);
        let scaling = match rope.take::<String>("rope_type")?.as_deref() {
            None | Some("default") => Scaling::None,
            Some("llama3") => Scaling::Llama3 {
                factor: rope.positive("factor", None)?,
                low: rope.positive("low_freq_factor", None)?,
                high: rope.positive("high_freq_factor", None)?,
                original_context: rope.positive("original_max_position_embeddings", None)?,
            },
            Some("linear") => Scaling::Divisors(vec![rope.positive("factor", None)?; pairs]),
            // This is how GGUF files hold any scaling.
            Some("divisors") => Scaling::Divisors(divisors(rope, "divisors", pairs)?),
            Some(other) => {
                rope.or_default("rope_type", other);
                Scaling::None
            }
        };
        Ok(Self {
            theta,
            pairs,
            magnitude: 1.0,
            scaling,
        })
    }

    /// Reads LongRoPE as it is within the original context, where it has the short factors.
    pub(crate) fn parse_long(rope: &mut Settings, pairs: usize, original: f64, longest: f64) -> Result<Self> {
        divisors(rope, "long_factor", pairs)?;
        let factor = rope.positive("factor", Some(longest / original))?;
        let usual_magnitude = (1.0 + factor.max(1.0).ln() / original.ln()).sqrt();
        Ok(Self {
            theta: rope.positive("rope_theta", Some(Self::USUAL_THETA))?,
            pairs,
            magnitude: rope.positive("attention_factor", Some(usual_magnitude))? as f32,
            scaling: Scaling::Divisors(divisors(rope, "short_factor", pairs)?),
        })
    }

    /// The inverse frequency of a pair of channels, in radians for each position.
    pub(crate) fn frequency(&self, pair: usize) -> f64 {
        let unscaled = self.theta.powf(-(pair as f64) / self.pairs as f64);
        match self.scaling {
            Scaling::None => unscaled,
            Scaling::Llama3 {
                factor,
                low,
                high,
                original_context,
            } => {
                let smooth = ((original_context * unscaled / TAU - low) / (high - low)).clamp(0.0, 1.0);
                unscaled * (smooth + (1.0 - smooth) / factor)
            }
            Scaling::Divisors(ref divisors) => unscaled / divisors[pair],
        }
    }

    /// The channel of a head that rotates together with this one, if it rotates.
    pub(crate) fn partner(&self, channel: usize) -> Option<usize> {
        (channel < 2 * self.pairs).then(|| (channel + self.pairs) % (2 * self.pairs))
    }

    /// An entry of Genie's `positional-encoding` setting.
    pub fn to_genie(&self) -> Value {
        let mut json = json!({"type": "rope", "rope-dim": self.pairs, "rope-theta": self.theta});
        json["rope-scaling"] = match &self.scaling {
            Scaling::None => return json,
            Scaling::Llama3 {
                factor,
                low,
                high,
                original_context,
            } => json!({
                "rope-type": "llama3",
                "factor": factor,
                "low-freq-factor": low,
                "high-freq-factor": high,
                "original-max-position-embeddings": *original_context as u64,
            }),
            // With equal lists and a factor of 1, LongRoPE does nothing but divide, whatever the context.
            Scaling::Divisors(divisors) => json!({
                "rope-type": "longrope",
                "factor": 1.0,
                "original-max-position-embeddings": 4096,
                "short-factor": divisors,
                "long-factor": divisors,
            }),
        };
        json
    }
}

fn divisors(rope: &mut Settings, key: &str, pairs: usize) -> Result<Vec<f64>> {
    let divisors: Vec<f64> = rope.list(key, pairs)?.ok_or_else(|| missing(key))?;
    match divisors.iter().find(|&&divisor| divisor <= 0.0) {
        Some(divisor) => Err(invalid(format!("`{key}` cannot hold {divisor}"))),
        None => Ok(divisors),
    }
}
