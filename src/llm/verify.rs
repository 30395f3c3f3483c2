//! Verifies a bundle, and says what that leaves open.

use std::path::Path;

use hexlift_compiler::{Noise, Precision};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_llm::{GENIE_CONFIG, Score, TestCall, logit_noise};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    build::{Build, precision},
    dialog,
    outline::Trial,
    workspace::State,
};
use crate::{
    data::Data,
    event::Event,
    run::{self, RunOptions},
    toolchain::worker::protocol::Query,
};

/// The emulator and the simulation round alike, but a step that falls the other way grows from layer to layer. In a
/// trained model they agree to 20 or 30 dB, and with a wrong operator or input to hardly any.
const LEAST_AGREEMENT_DB: f64 = 15.0;

/// How a bundle compares with the float model, on text that did not calibrate it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LlmVerification {
    /// Whether every ratio is above its limit.
    pub passed: bool,
    /// The limit against the float model, in decibels.
    pub min_snr_db: f64,
    /// The whole quantized model, simulated on the CPU.
    pub simulation: SimulationCheck,
    /// The whole compiled model in Genie on the emulator, if it is small.
    pub genie: Option<GenieCheck>,
    /// Otherwise, for each part: the worst output of one call on the emulator against the simulation, in decibels.
    pub parts_snr_db: Vec<f64>,
    /// What none of this shows.
    pub not_checked: Vec<String>,
}

/// The simulation against the float model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SimulationCheck {
    /// How many were predicted.
    pub tokens: usize,
    /// How often both found the same one the likeliest.
    pub same_top: usize,
    /// The mean signal-to-noise ratio of the logits, in decibels.
    pub snr_db: f64,
    /// Of the quantized model.
    pub perplexity: f64,
    /// Of the float model.
    pub float_perplexity: f64,
}

/// Genie's logits for a prompt and for some tokens after it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GenieCheck {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many sets of logits were compared.
    pub steps: usize,
    /// Their mean signal-to-noise ratio against the float model's, in decibels.
    pub snr_db: f64,
    /// The same against the simulation's.
    pub simulation_snr_db: f64,
    /// Whether a copy without shared weights was run.
    pub unshared_twin: bool,
}

impl Build<'_> {
    /// The ratio of the worst output of a part's last graph.
    pub(super) fn run_alone(&self, index: usize, binary: &Path, test_call: TestCall) -> Result<f64> {
        self.stage(index, "running it on the emulator");
        let mut options = RunOptions::new(binary, Data::Samples(vec![test_call.inputs]));
        options.graph = self.outline.shapes.last().map(|shape| shape.graph_name(index, self.outline.cuts.len()));
        let ratio = |(name, actual): &(String, _)| {
            let mut noise = Noise::default();
            noise.add(actual, &test_call.expected[name]);
            self.toolchain.report(Event::Log(&format!("{name}: {:.1} dB", noise.db())));
            noise.db()
        };
        Ok(run::run(&self.toolchain.without_progress()?, &options)?.samples[0]
            .iter()
            .map(ratio)
            .fold(Noise::EXACT_DB, f64::min))
    }

    pub(super) fn verify(&self, state: &State) -> Result<Option<LlmVerification>> {
        let Some(score) = &state.states.score else { return Ok(None) };
        let ([float_perplexity, perplexity], &Score { tokens, same_top, .. }) = (score.perplexities(), score);
        let (is_whole, is_shared) = (self.outline.evaluation == Trial::InGenie, self.outline.shares_weights);
        let window = self.outline.corpus.evaluation[0].len();
        let beyond = format!("positions beyond {window}");
        let gaps = [
            (!is_whole, "the parts together in Genie"),
            (!is_whole && self.outline.shapes.len() > 1, "the compiled prompt graphs"),
            (window < self.outline.context(), &beyond),
            (is_shared, "the files with shared weights, which only a device can load"),
            (true, "any device"),
        ];

        let mut verification = LlmVerification {
            passed: true,
            min_snr_db: self.options.min_snr_db.unwrap_or(least_snr_db(precision(state))),
            simulation: SimulationCheck { tokens, same_top, snr_db: score.snr_db(), perplexity, float_perplexity },
            genie: is_whole.then(|| self.run_in_genie(score)).transpose()?,
            parts_snr_db: state.parts.iter().filter_map(|part| part.snr_db).collect(),
            not_checked: gaps.into_iter().filter_map(|(is_open, gap)| is_open.then_some(gap.to_owned())).collect(),
        };
        verification.passed = verification.findings().is_empty();
        Ok(Some(verification))
    }

    /// The evaluation text is fed back in place of the model's own tokens, so that every step can be compared.
    fn run_in_genie(&self, score: &Score) -> Result<GenieCheck> {
        const PROMPT: usize = 11;
        const STEPS: usize = 4;
        let unshared_twin = self.outline.shares_weights;
        let folder = if unshared_twin { self.workspace.twin() } else { self.workspace.bundle() };
        if unshared_twin {
            self.write_settings(&folder, false)?;
        }
        let mut config: Value =
            serde_json::from_slice(&fs_err::read(folder.join(GENIE_CONFIG))?).map_err(std::io::Error::from)?;
        let (prompt, forced) = self.outline.corpus.evaluation[0][..PROMPT + STEPS].split_at(PROMPT);
        // The text has its first token already, and none of its tokens may end it. Genie pads with the end token.
        config["dialog"]["context"]["bos-token"] = json!(-1);
        config["dialog"]["context"]["eos-token"] = json!((0..).find(|token| !forced.contains(token)));
        let query = Query { prompt: prompt.to_vec(), most_tokens: STEPS as u32, forced: forced.to_vec() };
        self.toolchain.report(Event::Stage("Running Genie on the emulator"));
        let mut done = 0;
        let logits = dialog::emulate_dialog(self.toolchain, &folder, config, query, &mut |_| {
            done += 1;
            self.toolchain.report(Event::Progress { done, total: STEPS as u64 });
        })?
        .logits;
        let expected = &score.first_logits[PROMPT - 1..];
        if logits.len() < STEPS || logits.iter().any(|row| row.len() != expected[0][0].len()) {
            return Err(Error::internal(format!("Genie did not give {STEPS} whole sets of logits")));
        }
        let mean = |model: usize| {
            logits[..STEPS].iter().zip(expected).map(|(row, both)| logit_noise(row, &both[model])).sum::<f64>()
                / STEPS as f64
        };
        Ok(GenieCheck {
            prompt_tokens: PROMPT,
            steps: STEPS,
            snr_db: mean(0),
            simulation_snr_db: mean(1),
            unshared_twin,
        })
    }
}

impl LlmVerification {
    pub(super) fn findings(&self) -> Vec<Finding> {
        let too_coarse =
            "Use --precision w8a16, or more text like the model's own with --calibration. --min-snr changes the limit.";
        let miscompiled = "Try another SDK with --sdk. If that fails too, please report it.";
        let of_float = |what: &str, db| (format!("{what} against the float model's"), db, self.min_snr_db, too_coarse);
        let of_simulation =
            |what: &str, db| (format!("{what} against the simulation's"), db, LEAST_AGREEMENT_DB, miscompiled);
        let mut checks = vec![of_float("the simulated logits", self.simulation.snr_db)];
        checks.extend(self.genie.iter().map(|genie| of_float("Genie's logits", genie.snr_db)));
        checks.extend(self.genie.iter().map(|genie| of_simulation("Genie's logits", genie.simulation_snr_db)));
        checks.extend(
            (1..).zip(&self.parts_snr_db).map(|(part, &db)| of_simulation(&format!("the outputs of part {part}"), db)),
        );
        let failed = checks.into_iter().filter(|(_, db, least, _)| db.is_nan() || db < least);
        let finding = |(what, db, least, fix)| {
            Finding::error(
                Code::VerificationFailed,
                format!("{what} have {db:.1} dB, below the limit of {least} dB"),
                fix,
            )
        };
        failed.map(finding).collect()
    }
}

/// The default limit on the logits' ratio, which is taken over the whole vocabulary and about zero.
fn least_snr_db(precision: Precision) -> f64 {
    match precision {
        Precision::W4A8 | Precision::W4A16 => 6.0,
        Precision::W8A8 => 12.0,
        _ => 18.0,
    }
}
