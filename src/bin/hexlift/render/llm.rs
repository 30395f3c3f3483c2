//! The result of `llm build`.

use hexlift::{BuiltBundle, LlmVerification, SimulationCheck};

use super::{count, size};

pub fn bundle(built: &BuiltBundle) -> String {
    let manifest = &built.manifest;
    let mut text = format!(
        "{} {} ({} in {}): {} for {}, with a context of {}, by QAIRT {}\n",
        if built.passed() {
            "Wrote"
        } else {
            "Kept the failed build as"
        },
        built.path.display(),
        size(
            manifest
                .parts
                .iter()
                .chain(&manifest.files)
                .map(|file| file.digest.bytes)
                .sum()
        ),
        count(manifest.parts.len(), "part"),
        manifest.target.precision,
        manifest.target.soc,
        Vec::from_iter(built.contexts.iter().map(usize::to_string)).join(" or "),
        built.sdk.version
    );
    for forecast in &built.forecast.decoding {
        text += &format!(
            "At a context of {}, a token reads {}",
            forecast.context,
            size(forecast.bytes_per_token)
        );
        text += &match forecast.tokens_per_second {
            Some(rate) => format!(": the forecast is {rate:.0} tokens a second\n"),
            None => ". There is no forecast of tokens a second for this chip\n".to_owned(),
        };
    }
    for time in &built.simulated {
        text += &format!(
            "Simulated NPU time for {} at a context of {}: {} µs, {:.2} times the floor\n",
            count(time.tokens, "token"),
            time.context,
            time.estimated_us,
            time.estimated_us as f64 / time.floor_us
        );
    }
    text + &built
        .verification
        .as_ref()
        .map_or_else(|| "Not verified\n".to_owned(), verification)
}

fn verification(checks: &LlmVerification) -> String {
    let SimulationCheck {
        tokens,
        same_top,
        snr_db,
        perplexity,
        float_perplexity,
        ..
    } = checks.simulation;
    let mut text = format!(
        "{}, with a limit of {} dB against the float model:\n  Simulated on the CPU, {tokens} tokens: {snr_db:.1} dB, the same top token for {same_top}, perplexity {perplexity:.2} against {float_perplexity:.2} ({:+.1}%)\n",
        if checks.passed {
            "Verified"
        } else {
            "Verification FAILED"
        },
        checks.min_snr_db,
        100.0 * (perplexity / float_perplexity - 1.0)
    );
    if let Some(genie) = &checks.genie {
        text += &format!(
            "  Genie on the emulator{}, {} steps after a prompt of {}: {:.1} dB where the simulation has {:.1}, and {:.1} dB against the simulation\n",
            if genie.unshared_twin {
                " with an unshared build"
            } else {
                ""
            },
            genie.steps,
            genie.prompt_tokens,
            genie.snr_db,
            genie.expected_snr_db,
            genie.simulation_snr_db
        );
    }
    if !checks.parts_snr_db.is_empty() {
        let ratios = Vec::from_iter(checks.parts_snr_db.iter().map(|db| format!("{db:.1}"))).join(", ");
        text += &format!("  One call of each part on the emulator, against the simulation: {ratios} dB\n");
    }
    text + &format!("  Not checked: {}\n", checks.not_checked.join("; "))
}
