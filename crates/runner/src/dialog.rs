//! Keeps a bundle loaded in Genie, answers each query as it arrives, and prints each token as it comes.

use std::{env, io, process};

use hexlift_qnn::{Genie, Query};

use crate::{Arguments, Report, Result, TOKEN_MARK, deadline::Deadline, output};

pub(crate) fn run(arguments: &Arguments, deadline: &Deadline, report: &mut Report) -> Result<()> {
    output::reserve()?;
    let mut lines = io::stdin().lines();
    let config = lines.next().ok_or("the input has no configuration")??;
    env::set_current_dir(&arguments.context)?;
    let mut dialog = Genie::open(arguments.libs.as_ref())?.dialog(&config)?;
    while let Some(line) = deadline.suspended(|| lines.next()) {
        let query: Query = serde_json::from_str(&line?)?;
        report.context_ran_out = dialog.answer(&query, &mut |token| {
            // The device's shell may have left a line open. The host hangs up on an answer of which it wants no more.
            if output::write(format!("\n{TOKEN_MARK}{token}\n").as_bytes()).is_err() {
                process::exit(1);
            }
        })?;
        output::reply(report, [])?;
    }
    Ok(())
}
