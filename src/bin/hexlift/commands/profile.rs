//! `profile`.

use hexlift::{ProfileOptions, Result, Session};

use super::{Report, compile, to_json};
use crate::{args, render};

pub fn run(session: &Session, args: &args::Compile) -> Result<Report> {
    let mut options = ProfileOptions::new(compile::options(session, args)?);
    options.device = args.tune.device(args.device.as_ref());
    let profile = session.profile(&options)?;
    Ok(Report::new(render::profile(&profile), to_json(&profile)?).with_findings(profile.findings))
}
