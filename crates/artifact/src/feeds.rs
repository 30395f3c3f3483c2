//! What a runtime does around each call: it fills the inputs that are not data, and checks the counts of padded results.

use std::collections::BTreeMap;

use hexlift_diag::{Code, Error, Result};
use serde::{Deserialize, Serialize};

/// The inputs and outputs of one graph that a runtime looks after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Feeds {
    /// The inputs that stand for random nodes, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub noise: BTreeMap<String, Noise>,
    /// The outputs that are the next call's inputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub state: Vec<StateLink>,
    /// The outputs that count the entries of a padded result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub counts: Vec<CountLimit>,
}

/// An output that counts the entries of a padded result, which has lost some if it is over `most`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct CountLimit {
    pub output: String,
    pub most: u32,
}

impl CountLimit {
    /// Fails if entries were lost.
    pub fn check(&self, count: i64) -> Result<()> {
        let Self { output, most } = self;
        if count <= i64::from(*most) {
            return Ok(());
        }
        Err(Error::bad_input(
            Code::InputMismatch,
            format!("with this input `{output}` is {count}, and its result is pinned at a maximum of {most}"),
            format!("Compile again with a maximum of {count} or more."),
        ))
    }
}

/// What an input is to be filled with.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Noise {
    Normal { mean: f32, deviation: f32 },
    Uniform { low: f32, high: f32 },
}

/// An output that is the next call's input, by their names in the model. Before the first call it is zero.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct StateLink {
    pub output: String,
    pub input: String,
}

impl Feeds {
    /// Whether there is nothing to look after.
    pub fn is_empty(&self) -> bool {
        self.noise.is_empty() && self.state.is_empty() && self.counts.is_empty()
    }

    /// Whether it has a value for this input.
    pub fn covers(&self, input: &str) -> bool {
        self.noise.contains_key(input) || self.state.iter().any(|link| link.input == input)
    }
}
