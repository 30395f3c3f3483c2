//! Talks to Genie on a device, through a runner that keeps the bundle loaded.

use std::{io, ops::ControlFlow, path::Path};

use hexlift_device::{Conversation, assignments, quote};
use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::Query;
use hexlift_runner::{REPORT_MARK, TOKEN_MARK};
use serde_json::Value;

use super::{GRACE, Remote};
use crate::{deploy, runner::RunnerKind};

impl Remote<'_> {
    /// `file` is the bundle's configuration on the host, and `config` what Genie is to get in its place.
    pub fn start_dialog(&self, file: &Path, config: &Value) -> Result<Conversation> {
        if self.runner != RunnerKind::Own {
            let message = format!("{} cannot run a Genie bundle", self.runner.name());
            return Err(Error::bad_input(
                Code::Usage,
                message,
                "Use hexlift's runner: leave out --runner.",
            ));
        }
        let copy = self
            .bundle
            .copy_of(file)
            .ok_or_else(|| Error::internal("the configuration is not deployed"))?;
        deploy::send(self.toolchain, &self.bundle, self.connection())?;
        let script = format!(
            "{}sh \"$folder/run.sh\" {} \"${{config%/*}}\" --libs=\"$folder/lib\" --dialog --timeout={}",
            assignments(&[
                ("folder", &self.folder),
                ("config", &format!("{}/{}", self.folder, copy.path))
            ]),
            quote(self.runner.name()),
            self.options.timeout.as_secs()
        );
        let patience = self.options.timeout.saturating_add(GRACE);
        let mut runner = self.connection().device.converse(&script, patience)?;
        runner.send(format!("{config}\n").into_bytes());
        Ok(runner)
    }

    /// Returns whether the context ran out, unless `on_token` broke off. Then the runner has to be dropped.
    pub fn ask(
        &mut self,
        runner: &mut Conversation,
        query: &Query,
        on_token: &mut dyn FnMut(u32) -> ControlFlow<()>,
    ) -> Result<Option<bool>> {
        runner.send((serde_json::to_string(query).map_err(io::Error::from)? + "\n").into_bytes());
        let line = loop {
            let line = runner.line_from(&[TOKEN_MARK, REPORT_MARK])?.unwrap_or_default();
            match line.strip_prefix(TOKEN_MARK).and_then(|token| token.parse().ok()) {
                Some(token) if on_token(token).is_break() => return Ok(None),
                Some(_) => {}
                None => break line,
            }
        };
        let report = self.report_in(&line, runner)?;
        let ran_out = report.context_ran_out;
        self.reports.push(report);
        Ok(Some(ran_out))
    }
}
