//! Keeps graphs loaded on a device: each in a runner of its own, which waits for samples on its standard input.

use std::collections::HashMap;

use bytes::Bytes;
use hexlift_device::Conversation;
use hexlift_diag::{Code, Error, Result};
use hexlift_runner::{REPORT_MARK, Report};

use super::{GRACE, Remote};
use crate::{
    artifact::{Call, GraphKey, Interface},
    deploy,
    event::Event,
    runner::RunnerKind,
};

impl Remote<'_> {
    pub fn keep_loaded(&mut self, interface: &Interface) -> Result<()> {
        if self.runner != RunnerKind::Own {
            let message = format!("{} cannot keep a graph loaded", self.runner.name());
            let fix = "Use hexlift's own runner, which `hexlift runner build` makes.";
            return Err(Error::refused(Code::RunnerMissing, message, fix));
        }
        if self.options.warmup.or(self.options.repeats).is_some() {
            let message = "a model that is kept loaded runs each sample once, with no warm-up and no repeats";
            return Err(Error::bad_input(Code::Usage, message, "Call it as often as you need."));
        }
        self.warmup = 0;
        deploy::send(self.toolchain, &self.bundle, self.connection())?;
        self.toolchain.report(Event::Stage("Loading on the device"));
        for call in &interface.calls {
            let runner = self.take_resident(call)?;
            self.put_back(call, runner);
        }
        Ok(())
    }

    /// A runner that fails has ended, so it is not put back, and the next run starts another.
    pub(super) fn run_resident(&mut self, call: &Call, samples: &[Vec<Bytes>]) -> Result<Vec<Vec<Bytes>>> {
        let mut runner = self.take_resident(call)?;
        let sizes = call.output_sizes()?;
        let mut outputs = Vec::new();
        let mut of_all_samples = Report::default();
        for sample in samples {
            runner.send(sample.concat());
            let mut report = self.next_report(&mut runner)?;
            let mut bytes = Bytes::from(runner.read(sizes.iter().sum())?);
            outputs.push(sizes.iter().map(|&size| bytes.split_to(size)).collect());
            report.times_us.splice(..0, of_all_samples.times_us);
            of_all_samples = report;
        }
        self.reports.push(of_all_samples);
        self.put_back(call, runner);
        Ok(outputs)
    }

    fn put_back(&mut self, call: &Call, runner: Conversation) {
        let residents = self.residents.get_or_insert_with(HashMap::new);
        residents.insert(GraphKey::of(call), runner);
    }

    fn take_resident(&mut self, call: &Call) -> Result<Conversation> {
        if let Some(runner) = self.residents.as_mut().and_then(|all| all.remove(&GraphKey::of(call))) {
            return Ok(runner);
        }
        // The runner reads the open file whose hash was checked, so a later deployment cannot come between the two.
        let script = format!(
            r#"{}exec 3< "$model" && model=/proc/self/fd/3 || exit
            case $(sha256sum < "$model") in
                "$sha256"*) sh "$folder/run.sh" {} --serve ;;
                *) echo "ERROR: another deployment replaced the model" >&2; exit 1 ;;
            esac"#,
            self.locate(call.context.blob.extent().file())?,
            self.own_command(call)
        );
        let patience = self.options.timeout.saturating_add(GRACE);
        let mut runner = self.connection().device.converse(&script, patience)?;
        self.next_report(&mut runner)?;
        Ok(runner)
    }

    fn next_report(&self, runner: &mut Conversation) -> Result<Report> {
        let line = runner.line_from(&[REPORT_MARK])?.unwrap_or_default();
        self.report_in(&line, runner)
    }

    /// A line that is no report of success means that the runner is ending.
    pub(super) fn report_in(&self, line: &str, runner: &mut Conversation) -> Result<Report> {
        let report = serde_json::from_str::<Report>(line).ok();
        if let Some(report) = report.filter(|report| report.error.is_none()) {
            return Ok(report);
        }
        let ending = runner.finish()?;
        Err(self.failure(ending.status, line, ending.stderr))
    }
}
