//! Chat templates, rendered as `transformers` does.

use std::fmt::Write;

use chrono::{Local, NaiveDateTime};
use minijinja::{Environment, ErrorKind, syntax::SyntaxConfig};
use serde_json::Value;

/// Real templates take some hundred instructions for a turn.
const MAX_FUEL: u64 = 5_000_000;

pub(crate) fn render(template: &str, variables: &Value) -> Result<String, minijinja::Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()
            .expect("it is valid"),
    );
    jinja.set_fuel(Some(MAX_FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |why: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, why))
    });
    // Finished conversations are calibration data, which has to give the same bytes on any day.
    let now = if variables["add_generation_prompt"] == true {
        Local::now().naive_local()
    } else {
        NaiveDateTime::default()
    };
    jinja.add_function("strftime_now", move |format: String| {
        let mut text = String::new();
        write!(text, "{}", now.format(&format))
            .map(|()| text)
            .map_err(minijinja::Error::from)
    });
    jinja.render_str(&without_generation_tags(template), minijinja::value::Serde(variables))
}

/// `transformers` puts its own tag, `{% generation %}`, around what a model is trained on. It adds no text.
fn without_generation_tags(template: &str) -> String {
    let plain = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    Vec::from_iter(template.split("{%").map(plain)).join("{%")
}
