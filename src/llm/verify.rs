//! Verifies a bundle, and says what was not checked.

use std::path::Path;

use hexlift_compiler::{Noise, Precision};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_llm::{EMBEDDING_TABLE, GENIE_CONFIG, LogitPair, Score, TestCall, logit_snr_db};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    build::{Build, precision},
    dialog,
    outline::Emulation,
    workspace::State,
};
use crate::{
    data::Data,
    event::Event,
    run::{self, RunOptions},
};

/// The emulator and the simulation round alike, but a difference of one LSB grows from layer to layer. In a
/// trained model they agree to 20 or 30 dB, and with a wrong operator or input to hardly any.
const MIN_AGREEMENT_DB: f64 = 15.0;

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
    /// How many tokens were predicted.
    pub tokens: usize,
    /// How often both models had the same top-1 token.
    pub same_top: usize,
    /// The mean signal-to-noise ratio of the logits, in decibels.
    pub snr_db: f64,
    /// The quantized model's perplexity.
    pub perplexity: f64,
    /// The float model's perplexity.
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
    /// The same ratio for the simulation at these positions, which may be easier or harder than the rest of the text.
    pub expected_snr_db: f64,
    /// Their mean signal-to-noise ratio against the simulation's.
    pub simulation_snr_db: f64,
    /// Whether a build without shared weights was run in place of the bundle.
    pub unshared_twin: bool,
}

impl Build<'_> {
    /// Runs a part's decode graph, and returns the worst output's signal-to-noise ratio against the simulation.
    pub(super) fn run_alone(&self, index: usize, binary: &Path, test_call: TestCall) -> Result<f64> {
        self.stage(index, "running it on the emulator");
        let mut options = RunOptions::new(binary, Data::Samples(vec![test_call.inputs]));
        options.graph = self
            .outline
            .shapes
            .last()
            .map(|shape| shape.graph_name(index, self.outline.cuts.len()));
        let snr_db = |(name, actual): &(String, _)| {
            let mut noise = Noise::default();
            noise.add(actual, &test_call.expected[name]);
            self.toolchain
                .report(Event::Log(&format!("{name}: {:.1} dB", noise.db())));
            noise.db()
        };
        let result = run::run(&self.toolchain.without_progress()?, &options)?;
        Ok(result.samples[0].iter().map(snr_db).fold(Noise::EXACT_DB, f64::min))
    }

    pub(super) fn verify(&self, state: &State) -> Result<Option<LlmVerification>> {
        let Some(score) = &state.states.score else {
            return Ok(None);
        };
        let simulation = SimulationCheck {
            tokens: score.tokens,
            same_top: score.same_top,
            snr_db: score.snr_db(),
            perplexity: score.perplexity(),
            float_perplexity: score.float_perplexity(),
        };
        let mut verification = LlmVerification {
            passed: true,
            min_snr_db: self.options.min_snr_db.unwrap_or(default_min_snr_db(precision(state))),
            simulation,
            genie: None,
            parts_snr_db: state.parts.iter().filter_map(|part| part.snr_db).collect(),
            not_checked: self.not_checked(),
        };
        if self.outline.emulation == Emulation::InGenie {
            verification.genie = Some(self.run_in_genie(state, score)?);
        }
        verification.passed = verification.findings().is_empty();
        Ok(Some(verification))
    }

    fn not_checked(&self) -> Vec<String> {
        let outline = &self.outline;
        let mut gaps = Vec::new();
        if outline.emulation != Emulation::InGenie {
            gaps.push("the parts together in Genie".to_owned());
            if outline.shapes.len() > 1 {
                gaps.push("the compiled prompt graphs".to_owned());
            }
        }
        if outline.contexts().len() > 1 {
            let run = if outline.emulation == Emulation::InGenie {
                "shortest"
            } else {
                "longest"
            };
            gaps.push(format!("the compiled graphs of any context but the {run}"));
        }
        let window = outline.corpus.evaluation[0].len();
        if window < outline.context() {
            gaps.push(format!("positions beyond {window}"));
        }
        if outline.shares_weights {
            gaps.push("the files with shared weights, which only a device can load".to_owned());
        }
        gaps.push("any device".to_owned());
        gaps
    }

    /// Teacher forcing: the evaluation set is fed back in place of the model's own tokens, so that every step can be compared.
    fn run_in_genie(&self, state: &State, score: &Score) -> Result<GenieCheck> {
        const PROMPT: usize = 11;
        const STEPS: usize = 4;
        let is_unshared = self.outline.shares_weights;
        let folder = if is_unshared {
            self.workspace.unshared()
        } else {
            self.workspace.bundle()
        };
        if is_unshared {
            self.write_settings(&folder, state, false)?;
            if state.table.is_some() {
                fs_err::os::unix::fs::symlink(
                    self.workspace.bundle().join(EMBEDDING_TABLE),
                    folder.join(EMBEDDING_TABLE),
                )?;
            }
        }
        let mut config: Value =
            serde_json::from_slice(&fs_err::read(folder.join(GENIE_CONFIG))?).map_err(std::io::Error::from)?;
        let (prompt, forced) = self.outline.corpus.evaluation[0][..PROMPT + STEPS].split_at(PROMPT);
        // The text has its BOS token already, and none of its tokens may end it. Genie pads with the EOS token.
        config["dialog"]["context"]["bos-token"] = json!(-1);
        config["dialog"]["context"]["eos-token"] = json!((0..).find(|token| !forced.contains(token)));
        self.toolchain.report(Event::Stage("Running Genie on the emulator"));
        let mut done = 0;
        let logits = dialog::forced_logits(self.toolchain, &folder, config, prompt, forced, &mut || {
            done += 1;
            self.toolchain.report(Event::Progress {
                done,
                total: STEPS as u64,
            });
        })?;
        let expected = &score.first_logits[PROMPT - 1..];
        if logits.len() < STEPS || logits.iter().any(|row| row.len() != expected[0].float.len()) {
            return Err(Error::internal(format!(
                "Genie did not give {STEPS} whole sets of logits"
            )));
        }
        let mean_snr_db = |reference: fn(&LogitPair) -> &[f32]| {
            let steps = logits[..STEPS].iter().zip(expected);
            steps
                .map(|(actual, pair)| logit_snr_db(actual, reference(pair)))
                .sum::<f64>()
                / STEPS as f64
        };
        let of_simulation = |pair: &LogitPair| logit_snr_db(&pair.simulated, &pair.float);
        Ok(GenieCheck {
            prompt_tokens: PROMPT,
            steps: STEPS,
            snr_db: mean_snr_db(|pair| &pair.float),
            expected_snr_db: expected[..STEPS].iter().map(of_simulation).sum::<f64>() / STEPS as f64,
            simulation_snr_db: mean_snr_db(|pair| &pair.simulated),
            unshared_twin: is_unshared,
        })
    }
}

impl LlmVerification {
    /// An error for each signal-to-noise ratio that is below its limit.
    pub(super) fn findings(&self) -> Vec<Finding> {
        const TOO_COARSE: &str =
            "Use --precision w8a16, or more text like the model's own with --calibration. --min-snr changes the limit.";
        const MISCOMPILED: &str = "Try another SDK with --sdk. If that fails too, please report it.";
        let mut findings = Vec::new();
        let mut check = |what: &str, db: f64, limit: f64, fix: &str| {
            if db.is_nan() || db < limit {
                let message = format!("{what} have {db:.1} dB, below the limit of {limit} dB");
                findings.push(Finding::error(Code::VerificationFailed, message, fix));
            }
        };
        check(
            "the simulated logits against the float model's",
            self.simulation.snr_db,
            self.min_snr_db,
            TOO_COARSE,
        );
        if let Some(genie) = &self.genie {
            check(
                "Genie's logits against the float model's",
                genie.snr_db,
                self.min_snr_db,
                TOO_COARSE,
            );
            check(
                "Genie's logits against the simulation's",
                genie.simulation_snr_db,
                MIN_AGREEMENT_DB,
                MISCOMPILED,
            );
        }
        for (part, &db) in (1..).zip(&self.parts_snr_db) {
            check(
                &format!("the outputs of part {part} against the simulation's"),
                db,
                MIN_AGREEMENT_DB,
                MISCOMPILED,
            );
        }
        findings
    }
}

/// The default limit on the logits' signal-to-noise ratio, which is taken over the whole vocabulary and about zero.
fn default_min_snr_db(precision: Precision) -> f64 {
    match precision {
        Precision::W4A8 | Precision::W4A16 => 6.0,
        Precision::W8A8 => 12.0,
        _ => 18.0,
    }
}
