//! After a failed verification, looks for the fewest and cheapest exact forms that pass.

use std::path::Path;

use super::lanes;
use crate::{CompileOptions, Compiled, Event, ExactForm, Finding, Result, Session, Soc};

/// Forms that do not pass are still used if they leave at most this share of the error.
const WORTHWHILE: f64 = 0.8;
/// A chip for which Qualcomm's compiler simulates the time.
const TIMED_CHIP: &str = "QCS9100";

/// The error of the worst output, as a multiple of its limit, and as it is.
fn worst(compiled: &Compiled) -> (f64, f64) {
    let failed = compiled.verification.iter().flat_map(|it| &it.outputs);
    let errors = failed.map(|check| (check.error / check.threshold.max(f64::EPSILON), check.error));
    errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default()
}

fn subsets(forms: &[ExactForm], size: usize) -> Vec<Vec<ExactForm>> {
    let subset = |bits: usize| (0..forms.len()).filter(|at| bits >> at & 1 == 1).map(|at| forms[at]).collect();
    (0..1_usize << forms.len()).filter(|bits| bits.count_ones() as usize == size).map(subset).collect()
}

fn listed(forms: &[ExactForm]) -> String {
    forms.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

/// Compiles that leave no file and report no progress.
struct Trials<'a> {
    session: Session,
    options: &'a CompileOptions,
    lanes: usize,
}

impl Trials<'_> {
    /// A compile that fails is no cure, and must not hide the result that there already is.
    fn each(
        &self,
        choices: &[Vec<ExactForm>],
        adjust: impl Fn(&mut CompileOptions) + Sync,
    ) -> Result<Vec<Option<Compiled>>> {
        lanes::run(choices.to_vec(), self.lanes, |exact| {
            let folder = tempfile::tempdir()?;
            let name = self.options.output.as_deref().and_then(Path::file_name).unwrap_or("trial.bin".as_ref());
            let mut options =
                CompileOptions { exact: Some(exact), output: Some(folder.path().join(name)), ..self.options.clone() };
            adjust(&mut options);
            Ok(self.session.compile_as_asked(&options).ok())
        })
    }

    fn microseconds(&self, choices: &[Vec<ExactForm>]) -> Result<Vec<Option<u64>>> {
        let soc = Soc::find(TIMED_CHIP)?;
        let timed = self.each(choices, |options| (options.socs, options.verify) = (vec![soc], false))?;
        Ok(timed.into_iter().map(|compiled| compiled?.outputs.iter().map(|file| file.estimated_us).sum()).collect())
    }

    /// The smallest sets that pass, given that the whole does.
    fn fewest(&self, all: Vec<ExactForm>) -> Result<Vec<Vec<ExactForm>>> {
        for size in 1..all.len() {
            let mut choices = subsets(&all, size);
            let mut results = self.each(&choices, |_| {})?.into_iter();
            choices.retain(|_| results.next().flatten().is_some_and(|compiled| compiled.passed()));
            if !choices.is_empty() {
                return Ok(choices);
            }
        }
        Ok(vec![all])
    }
}

impl Session {
    pub(super) fn cure(&self, options: &CompileOptions, failed: Compiled) -> Result<Compiled> {
        let all = Vec::from_iter(failed.approximated.iter().copied());
        if all.is_empty() {
            return Ok(failed);
        }
        // The CPU reference holds the weights too, in float32.
        let lanes = lanes::count(2 * failed.outputs.iter().map(|file| file.bytes).sum::<u64>());
        let trials = Trials { session: self.without_progress()?, options, lanes };
        self.report(Event::Stage(&format!("Verification failed; trying the exact forms of {}", listed(&all))));
        let choices = match trials.each(std::slice::from_ref(&all), |_| {})?.remove(0) {
            Some(best) if best.passed() => {
                self.report(Event::Stage("Looking for the fewest exact forms that pass"));
                trials.fewest(all)?
            }
            Some(best) if worst(&best).0 < WORTHWHILE * worst(&failed).0 => vec![all],
            _ => return Ok(failed),
        };

        self.report(Event::Stage("Measuring what they cost"));
        let mut times = trials.microseconds(&[&choices[..], &[Vec::new()]].concat())?;
        let before = times.pop().flatten();
        let (exact, after) = choices.into_iter().zip(times).min_by_key(|&(_, time)| time).expect("there is a choice");
        let cost = before.zip(after).map_or_else(
            || "Their cost could not be simulated".to_owned(),
            |(before, after)| {
                let ratio = after as f64 / before.max(1) as f64;
                format!("The simulated NPU time on {TIMED_CHIP} goes from {before} to {after} µs ({ratio:.2} times)")
            },
        );
        let forms = listed(&exact);
        let mut compiled = self.compile_as_asked(&CompileOptions { exact: Some(exact), ..options.clone() })?;
        let [from, to] = [&failed, &compiled].map(|it| 100.0 * worst(it).1);
        let message =
            format!("this model needs exact forms ({forms}): they take its error from {from:.2}% to {to:.2}%. {cost}");
        let fix = format!("Pass --exact {forms} to skip this search, or --exact none to keep the faster forms.");
        compiled.findings.push(Finding::note("exact-forms-used", message, fix));
        Ok(compiled)
    }
}
