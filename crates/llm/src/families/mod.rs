//! The families of models. Each reads its own settings, and says how it differs from [`Config::plain`].

mod gemma2;
mod gemma3;
mod granite;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod smollm3;

use hexlift_diag::{Code, Error, Result};
use serde_json::Value;

use crate::{
    Config,
    settings::{Settings, invalid, missing},
};

struct Family {
    model_type: &'static str,
    /// Its class in `transformers`.
    class: &'static str,
    read: fn(&mut Settings) -> Result<Config>,
}

const FAMILIES: [Family; 10] = [
    gemma2::FAMILY,
    gemma3::FAMILY,
    granite::FAMILY,
    granite::HYBRID,
    llama::FAMILY,
    mistral::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    smollm3::FAMILY,
];

pub(crate) fn read(mut settings: Settings) -> Result<Config> {
    refuse_other_layers(&settings)?;
    let model_type: String = settings.take("model_type")?.ok_or_else(|| missing("model_type"))?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        let known = FAMILIES.map(|family| family.model_type).join(", ");
        let fix = if settings.0.contains_key("text_config") {
            format!(
                "This model has a text decoder inside it. Save that alone, if it is of one of these types: {known}."
            )
        } else {
            format!("Use a model of one of these types: {known}.")
        };
        let message = format!("config.json sets `model_type` to \"{model_type}\", which hexlift does not implement");
        return Err(Error::refused(Code::LlmUnsupported, message, fix));
    };
    settings.expect("architectures", [family.class]);
    let config = (family.read)(&mut settings)?;
    settings.finish()?;
    Ok(Config {
        family: model_type,
        ..config
    })
}

/// Names what keeps a model out, whether or not its family is known.
fn refuse_other_layers(settings: &Settings) -> Result<()> {
    const EXPERTS: [&str; 3] = ["num_local_experts", "num_experts", "n_routed_experts"];
    const RECURRENT: [&str; 3] = ["mamba", "linear_attention", "conv"];
    let decoder = settings.0.get("text_config").and_then(Value::as_object);
    let decoder = decoder.unwrap_or(&settings.0);
    let experts = EXPERTS.iter().find_map(|key| {
        let count = decoder.get(*key)?.as_u64().filter(|&count| count > 0)?;
        Some(format!("expert layers: `{key}` is {count}"))
    });
    let mut types = decoder
        .get("layer_types")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let recurrent = types.find(|kind| RECURRENT.iter().any(|name| kind == name));
    match experts.or(recurrent.map(|kind| format!("recurrent layers: `layer_types` has {kind}"))) {
        Some(what) => Err(refused_layers(&what)),
        None => Ok(()),
    }
}

fn refused_layers(what: &str) -> Error {
    Error::refused(
        Code::LlmUnsupported,
        format!("the model has {what}, and hexlift does not implement those"),
        "Use a dense model whose layers all have attention.",
    )
}

fn read_attention_bias(settings: &mut Settings, config: &mut Config) -> Result<()> {
    config.has_qkv_bias = settings.flag("attention_bias")?;
    config.has_output_bias = config.has_qkv_bias;
    Ok(())
}

/// Gives the `sliding_window` to the layers that `layer_types` names or, without that, to those that `slides` picks.
/// It takes the place of [`Config::plain`] for a family that has windows, since that reads a list without any.
fn with_window(settings: &mut Settings, slides: impl Fn(usize) -> bool) -> Result<Config> {
    let mut listed = Settings(settings.0.shift_remove_entry("layer_types").into_iter().collect());
    let mut config = Config::plain(settings)?;
    let types: Option<Vec<String>> = listed.list("layer_types", config.layers)?;
    let window = settings.take::<usize>("sliding_window")?;
    for (layer, kind) in config.layer_kinds.iter_mut().enumerate() {
        kind.has_window = match types.as_ref().map(|types| types[layer].as_str()) {
            None => window.is_some() && slides(layer),
            Some("sliding_attention") => true,
            Some("full_attention") => false,
            Some(other) => return Err(refused_layers(&format!("layers of the type \"{other}\""))),
        };
    }
    if config.layer_kinds.iter().any(|kind| kind.has_window) {
        let window = window.filter(|&tokens| tokens > 0);
        config.window =
            Some(window.ok_or_else(|| invalid("some layers slide, but no `sliding_window` is in use".into()))?);
    }
    Ok(config)
}

/// Drops the `sliding_window` of a family that has one only with `use_sliding_window`.
fn apply_window_switch(settings: &mut Settings) -> Result<()> {
    if !settings.flag("use_sliding_window")? {
        settings.0.shift_remove("sliding_window");
    }
    Ok(())
}
