//! Mistral: Llama with a sliding window in every layer.

use hexlift_diag::Result;

use super::{Family, with_window};
use crate::{Config, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    read,
};

fn read(settings: &mut Settings) -> Result<Config> {
    settings.or_default("sliding_window", 4096);
    with_window(settings, |_| true)
}
