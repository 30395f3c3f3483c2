//! How Genie chooses each token: its sampler, and lookahead.

use hexlift_diag::{Code, Error, Finding, Result};
use serde_json::{Map, Value, json};

/// Settings of `generation_config.json` that Genie's sampler does not have, each with the value that turns it off.
const LACKING: [(&str, f64); 7] = [
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("num_beams", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_new_tokens", 0.0),
];

const PENALTY: &str = "token-penalty";

/// Changes to the way in which a bundle chooses its tokens. What is not given stays as it is.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Decoding {
    /// The logits are divided by this. 0 always takes the likeliest token.
    pub temperature: Option<f64>,
    /// Only this many of the likeliest tokens are drawn from. 0 is all.
    pub top_k: Option<u32>,
    /// Only the likeliest tokens that have this probability together are drawn from.
    pub top_p: Option<f64>,
    /// Makes tokens that were generated before less likely. It is from 0.5 to 2, and 1 is no penalty.
    pub repetition_penalty: Option<f64>,
    /// The seed of the draws.
    pub seed: Option<u32>,
    /// Guesses tokens ahead and checks them in one call. The answer is that of [`Self::greedy`].
    pub lookahead: bool,
}

fn dialog_in(config: &mut Value) -> Option<&mut Map<String, Value>> {
    config.get_mut("dialog")?.as_object_mut()
}

impl Decoding {
    /// Always the likeliest token, with no penalty.
    pub fn greedy() -> Self {
        Self {
            temperature: Some(0.0),
            repetition_penalty: Some(1.0),
            ..Self::default()
        }
    }

    /// What a `generation_config.json` asks for, with the defaults of `transformers`, and a warning of what Genie lacks.
    pub(crate) fn published(file: &str, json: &Map<String, Value>) -> Result<(Self, Option<Finding>)> {
        let invalid = |why: String| {
            let fix = "Use the file as the model was published.";
            Error::bad_input(Code::ModelInvalid, format!("in {file}, {why}"), fix)
        };
        let number = |key: &str, default: f64| match json.get(key) {
            None | Some(Value::Null) => Ok(Some(default)),
            Some(Value::Number(number)) => Ok(number.as_f64()),
            Some(other) => Err(invalid(format!("`{key}` cannot be {other}"))),
        };
        let mut decoding = Self::greedy();
        decoding.repetition_penalty = number("repetition_penalty", 1.0)?;
        if json.get("do_sample") == Some(&Value::Bool(true)) {
            decoding.temperature = number("temperature", 1.0)?;
            // Some files write -1 for all tokens.
            decoding.top_k = number("top_k", 50.0)?.map(|count| count as u32);
            decoding.top_p = number("top_p", 1.0)?;
        }
        if let Some(why) = decoding.out_of_range() {
            return Err(invalid(why));
        }
        let is_set = |(key, off): &&(&str, f64)| {
            json.get(*key)
                .and_then(Value::as_f64)
                .is_some_and(|given| given != *off)
        };
        let lacking = Vec::from_iter(LACKING.iter().filter(is_set).map(|(key, _)| format!("`{key}`")));
        let warning = (!lacking.is_empty()).then(|| {
            Finding::warning(
                Code::LlmUnsupported,
                format!(
                    "{file} sets {}, which Genie's sampler does not have",
                    lacking.join(", ")
                ),
                "Judge the answers without that, and adjust the temperature, top-k or top-p.",
            )
        });
        Ok((decoding, warning))
    }

    fn out_of_range(&self) -> Option<String> {
        let check = |name: &str, value: Option<f64>, is_valid: fn(f64) -> bool, range: &str| {
            let value = value.filter(|&value| !is_valid(value) || !value.is_finite())?;
            Some(format!("{name} is {value}, and must be {range}"))
        };
        check("the temperature", self.temperature, |x| x >= 0.0, "0 or more")
            .or(check(
                "top-p",
                self.top_p,
                |x| x > 0.0 && x <= 1.0,
                "above 0 and at most 1",
            ))
            .or(check(
                "the repetition penalty",
                self.repetition_penalty,
                // Genie scales the logits as integers, which wrap around past the headroom of their encoding.
                |x| (0.5..=2.0).contains(&x),
                "from 0.5 to 2",
            ))
    }

    /// Fails if a value is out of its range, or contradicts another.
    pub fn check(&self) -> Result<()> {
        if let Some(why) = self.out_of_range() {
            return Err(Error::bad_input(Code::Usage, why, "Pass a value in that range."));
        }
        if self.lookahead
            && (self.samples() == Some(true) || self.repetition_penalty.is_some_and(|penalty| penalty != 1.0))
        {
            let message = "lookahead always takes the likeliest token, so it goes with no sampling and no penalty";
            return Err(Error::bad_input(Code::Usage, message, "Leave out one of them."));
        }
        Ok(())
    }

    /// Whether tokens are to be drawn at random, if that is said.
    fn samples(&self) -> Option<bool> {
        if self.temperature == Some(0.0) || self.top_k == Some(1) {
            return Some(false);
        }
        (self.temperature.is_some() || self.top_k.is_some() || self.top_p.is_some()).then_some(true)
    }

    /// Makes these changes to a Genie configuration.
    pub fn apply(&self, config: &mut Value) {
        let Some(dialog) = dialog_in(config).filter(|_| *self != Self::default()) else {
            return;
        };
        let context = dialog.get("context").and_then(|context| context["size"].as_u64());
        let mut sampler = dialog
            .get("sampler")
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default();
        let change = if self.lookahead { &Self::greedy() } else { self };
        change.change_sampler(&mut sampler, context.unwrap_or(4096));
        let is_plain = sampler["greedy"] == true;
        dialog.insert("sampler".into(), sampler.into());
        if self.lookahead {
            // With longer n-grams Genie fails to execute the graph.
            let lookahead = json!({"version": 1, "update-mode": "ALWAYS_FWD_ONE", "window": 2, "ngram": 2, "gcap": 2});
            dialog.insert("type".into(), "lade".into());
            dialog.insert("lade".into(), lookahead);
        } else if !is_plain {
            Self::remove_lookahead(config);
        }
    }

    /// Turns a Genie configuration that has lookahead into a plain one.
    pub fn remove_lookahead(config: &mut Value) {
        if let Some(dialog) = dialog_in(config)
            && dialog.shift_remove("lade").is_some()
        {
            dialog.insert("type".into(), "basic".into());
        }
    }

    fn change_sampler(&self, sampler: &mut Map<String, Value>, context: u64) {
        /// Genie applies no penalty when it decodes greedily. A draw with so low a top-p is greedy too, and has one.
        const ONLY_THE_LIKELIEST: f64 = 0.001;
        let is = |key: &str, value: f64| sampler.get(key).and_then(Value::as_f64) == Some(value);
        let was_greedy = is("top-k", 1.0) || is("temp", 0.0) || is("top-p", ONLY_THE_LIKELIEST);
        let draws = self.samples().unwrap_or(!was_greedy);
        match self.repetition_penalty {
            Some(1.0) => drop(sampler.shift_remove(PENALTY)),
            Some(penalty) => {
                let penalty = json!({"version": 1, "penalize-last-n": context, "repetition-penalty": penalty});
                sampler.insert(PENALTY.to_owned(), penalty);
            }
            None => {}
        }
        let has_penalty = sampler.contains_key(PENALTY);
        let (temperature, top_k, top_p) = match (draws, was_greedy) {
            (false, _) if has_penalty => (Some(1.0), Some(2), Some(ONLY_THE_LIKELIEST)),
            // `greedy` alone does not make Genie decode greedily.
            (false, _) => (Some(0.0), Some(1), Some(1.0)),
            (true, true) => (
                self.temperature.or(Some(1.0)),
                self.top_k.or(Some(0)),
                self.top_p.or(Some(1.0)),
            ),
            (true, false) => (self.temperature, self.top_k, self.top_p),
        };
        let mut set = |key: &str, value: Option<Value>| sampler.extend(value.map(|value| (key.to_owned(), value)));
        set("version", Some(1.into()));
        set("seed", self.seed.map(Value::from));
        set("temp", temperature.map(Value::from));
        set("top-k", top_k.map(Value::from));
        set("top-p", top_p.map(Value::from));
        set("greedy", Some(Value::from(!draws && !has_penalty)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The configuration of a model with this `generation_config.json`, after a user's changes.
    fn dialog(published: Value, changes: &[Decoding]) -> Value {
        let mut config = json!({"dialog": {"type": "basic", "context": {"size": 64}, "sampler": {"seed": 42}}});
        let (advised, _) = Decoding::published("it", published.as_object().unwrap()).unwrap();
        [advised]
            .iter()
            .chain(changes)
            .for_each(|decoding| decoding.apply(&mut config));
        config["dialog"].take()
    }

    fn sampler(temperature: f64, top_k: u32, top_p: f64) -> Value {
        json!({"seed": 42, "version": 1, "temp": temperature, "top-k": top_k, "top-p": top_p, "greedy": top_k == 1})
    }

    #[test]
    fn flags_change_only_what_they_name() {
        let qwen = json!({"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95});
        let top_p = Decoding {
            top_p: Some(0.5),
            ..Decoding::default()
        };
        let cases = [
            (json!({}), Decoding::default(), sampler(0.0, 1, 1.0)),
            (json!({"temperature": 0.6}), Decoding::default(), sampler(0.0, 1, 1.0)),
            (json!({"do_sample": true}), Decoding::default(), sampler(1.0, 50, 1.0)),
            (qwen.clone(), Decoding::default(), sampler(0.6, 20, 0.95)),
            (qwen.clone(), top_p.clone(), sampler(0.6, 20, 0.5)),
            (json!({}), top_p, sampler(1.0, 0, 0.5)),
            (qwen, Decoding::greedy(), sampler(0.0, 1, 1.0)),
            (
                json!({"repetition_penalty": 1.1}),
                Decoding::greedy(),
                sampler(0.0, 1, 1.0),
            ),
        ];
        for (published, change, expected) in cases {
            assert_eq!(dialog(published, &[change])["sampler"], expected);
        }
    }

    #[test]
    fn lookahead_is_greedy_and_gives_way_to_sampling() {
        let [mut lookahead, mut warm] = [Decoding::default(), Decoding::default()];
        (lookahead.lookahead, warm.temperature) = (true, Some(0.7));
        let ahead = dialog(json!({"do_sample": true}), &[lookahead.clone(), Decoding::greedy()]);
        assert_eq!(
            (&ahead["type"], &ahead["sampler"]),
            (&json!("lade"), &sampler(0.0, 1, 1.0))
        );
        assert_eq!(
            dialog(json!({}), &[lookahead, warm.clone()]),
            dialog(json!({}), &[warm])
        );
    }

    #[test]
    fn what_genie_lacks_is_a_warning_and_nonsense_an_error() {
        let read = |json: Value| Decoding::published("it", json.as_object().unwrap()).map(|(_, warning)| warning);
        assert!(
            read(json!({"min_p": 0.05}))
                .unwrap()
                .unwrap()
                .message
                .contains("`min_p`")
        );
        assert!(read(json!({"num_beams": 1, "min_p": null})).unwrap().is_none());
        assert!(read(json!({"do_sample": true, "top_p": 2})).is_err());
        assert!(read(json!({"do_sample": true, "temperature": "hot"})).is_err());
    }
}
