//! Granite: Llama with four multipliers. Of Granite 4, the models that have neither Mamba nor experts.

use hexlift_diag::Result;

use super::{Family, llama, refused_layers};
use crate::{Config, config::Multipliers, settings::Settings};

pub(super) const FAMILY: Family = Family {
    model_type: "granite",
    class: "GraniteForCausalLM",
    read,
};

pub(super) const HYBRID: Family = Family {
    model_type: "granitemoehybrid",
    class: "GraniteMoeHybridForCausalLM",
    read: read_hybrid,
};

fn read(settings: &mut Settings) -> Result<Config> {
    let mut factor = |key| settings.positive(key, Some(1.0)).map(|factor| factor as f32);
    Ok(Config {
        multipliers: Multipliers {
            embedding: factor("embedding_multiplier")?,
            scores: factor("attention_multiplier")?,
            residual: factor("residual_multiplier")?,
            logits: factor("logits_scaling")?.recip(),
        },
        ..llama::read(settings)?
    })
}

fn read_hybrid(settings: &mut Settings) -> Result<Config> {
    if settings.take::<usize>("num_local_experts")?.is_none() {
        return Err(refused_layers(
            "expert layers, since it has no `num_local_experts` of 0",
        ));
    }
    if settings.0.get("layer_types").is_none_or(|types| types.is_null()) {
        return Err(refused_layers("recurrent layers, since it has no `layer_types`"));
    }
    // These size only the layers that it does not have.
    let is_unused = |key: &str| key.starts_with("mamba_") || ["time_step_limit", "num_experts_per_tok"].contains(&key);
    settings.0.retain(|key, _| !is_unused(key));
    settings.expect("normalization_function", "rmsnorm");

    let mut config = read(settings)?;
    settings.expect("layer_types", vec!["attention"; config.layers]);
    let has_rope = settings.take::<String>("position_embedding_type")?.as_deref() == Some("rope");
    config.layer_kinds.iter_mut().for_each(|kind| kind.has_rope = has_rope);
    config.intermediate = settings.size("shared_intermediate_size", Some(1024))?;
    config.layout.gate_up = Some("shared_mlp.input_linear");
    config.layout.down = "shared_mlp.output_linear";
    Ok(config)
}
