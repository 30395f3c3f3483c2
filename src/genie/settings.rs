//! Checks a bundle's configuration against its graphs, and against what is known of its model.

use std::{fmt::Display, path::Path, slice};

use hexlift_artifact::{BundleManifest, GenieConfig};
use hexlift_diag::{Code, Finding, Result, Severity};
use hexlift_llm::{COS, LOGITS, MASK, Rope, Tokenizer};
use serde_json::Value;

use super::{can_be_listed, graphs::Graphs};

pub(super) fn wrong(
    config: &GenieConfig,
    key: &str,
    given: impl Display,
    right: impl Display,
    source: &str,
) -> Finding {
    let message = format!(
        "`{}` sets `{key}` to {given}, but by {source} it is {right}",
        config.config
    );
    Finding::error(Code::GenieConfigInvalid, message, format!("Set `{key}` to {right}."))
}

pub(super) fn not_beside(config: &GenieConfig, file: &str) -> Finding {
    let message = format!("`{}` needs `{file}`, which is not beside it", config.config);
    Finding::error(Code::ArtifactIncomplete, message, "Copy that file there too.")
}

pub(super) fn problems(
    folder: &Path,
    config: &GenieConfig,
    graphs: &Graphs,
    manifest: Result<Option<&BundleManifest>>,
) -> Vec<Finding> {
    let longest = graphs.width_of(MASK);
    // No harm has been seen from the last two.
    let sizes = [
        (
            "size",
            config.context_size.filter(|&size| Some(size) > longest),
            longest,
            Severity::Error,
        ),
        (
            "rope-dim",
            rope_with(&config.positions, &Value::Null).and_then(|rope| rope["rope-dim"].as_u64()),
            graphs.width_of(COS),
            Severity::Error,
        ),
        (
            "kv-dim",
            config.head_size,
            graphs.width_of("past_value_"),
            Severity::Warning,
        ),
        ("n-vocab", config.vocabulary, graphs.width_of(LOGITS), Severity::Warning),
    ];
    let differing = |(key, given, right, severity): (_, Option<u64>, Option<u64>, _)| {
        (given? != right?).then_some(wrong(config, key, given?, right?, "the graphs").with_severity(severity))
    };
    let mut findings: Vec<_> = sizes.into_iter().filter_map(differing).collect();
    let lacked = config
        .end_tokens
        .iter()
        .find(|&&token| graphs.width_of(LOGITS).is_some_and(|count| token >= count));
    findings.extend(lacked.map(|token| {
        let message = format!(
            "`{}` ends answers with token {token}, which the model lacks",
            config.config
        );
        Finding::error(
            Code::GenieConfigInvalid,
            message,
            "Set `eos-token` to the model's `eos_token_id`.",
        )
    }));
    if can_be_listed(folder) {
        let manifest = manifest.map_err(|error| findings.extend(error.findings)).ok().flatten();
        findings.extend(positions(folder, config, manifest));
        findings.extend(tokenizer(folder, config, graphs, manifest));
    }
    findings
}

fn positions(folder: &Path, config: &GenieConfig, manifest: Option<&BundleManifest>) -> Option<Finding> {
    let published = || Rope::load(folder).map(|rope| (rope.to_genie(), "config.json"));
    let Some((right, source)) = manifest
        .map(|manifest| (manifest.model.positions.clone(), "the manifest"))
        .or_else(published)
    else {
        let message = "`rope-theta` and `rope-scaling` were not checked, because no binary holds them";
        return Some(Finding::note(
            Code::NotChecked,
            message,
            "Put the model's config.json in the bundle.",
        ));
    };
    // Qualcomm's own bundles of Llama 3.2 have another factor, which shows only far into a context.
    let of_scaling = if manifest.is_some() {
        Severity::Error
    } else {
        Severity::Warning
    };
    ropes(&right).iter().find_map(|rope| {
        let Some(given) = rope_with(&config.positions, &rope["prefix"]) else {
            return Some(wrong(config, "positional-encoding", &config.positions, &right, source));
        };
        let theta = Value::from(given["rope-theta"].as_f64().unwrap_or(Rope::USUAL_THETA));
        let scaling = Some(&given["rope-scaling"])
            .filter(|scaling| scaling["rope-type"] != "default")
            .unwrap_or_default();
        let settings = [
            ("rope-theta", &theta, Severity::Error),
            ("rope-scaling", scaling, of_scaling),
        ];
        let (key, given, severity) = settings
            .into_iter()
            .find(|(key, given, _)| !is_same(given, &rope[key]))?;
        Some(wrong(config, key, given, &rope[key], source).with_severity(severity))
    })
}

/// `positional-encoding` is one RoPE, or a list of them.
fn ropes(positions: &Value) -> &[Value] {
    positions.as_array().map_or(slice::from_ref(positions), Vec::as_slice)
}

/// The RoPE that fills the inputs with this prefix, which is null for the usual ones.
fn rope_with<'a>(positions: &'a Value, prefix: &Value) -> Option<&'a Value> {
    ropes(positions)
        .iter()
        .find(|rope| rope["prefix"].as_str().unwrap_or("") == prefix.as_str().unwrap_or(""))
}

/// Whether a number is written as 8 or as 8.0 makes no difference.
pub(super) fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => b
            .iter()
            .all(|(key, value)| a.get(key).is_some_and(|own| is_same(own, value))),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b)),
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        _ => a == b,
    }
}

fn tokenizer(
    folder: &Path,
    config: &GenieConfig,
    graphs: &Graphs,
    manifest: Option<&BundleManifest>,
) -> Option<Finding> {
    let path = folder.join(config.tokenizer_name());
    if !path.exists() {
        return Some(not_beside(config, config.tokenizer_name()));
    }
    let tokenizer = match Tokenizer::with_tokenizer(&path) {
        Ok(tokenizer) => tokenizer,
        Err(error) => return error.findings.into_iter().next(),
    };
    if let Some(Err(error)) = graphs
        .width_of(LOGITS)
        .map(|logits| tokenizer.check_size(logits as usize))
    {
        return error.findings.into_iter().next();
    }
    let number = |token: Option<u32>| token.map_or(-1, i64::from);
    let (right, source, severity) = match manifest {
        Some(manifest) => (manifest.model.start_token, "the manifest", Severity::Error),
        // An app may have a template of its own.
        None => (
            tokenizer.token_to_prepend().ok()?,
            "the tokenizer and any chat template",
            Severity::Warning,
        ),
    };
    let finding = wrong(config, "bos-token", number(config.start_token), number(right), source);
    (config.start_token != right).then_some(finding.with_severity(severity))
}
