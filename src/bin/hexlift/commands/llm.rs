//! `llm` and its subcommands.

use hexlift::{Result, Session};

use super::{Report, chat, to_json};
use crate::{args::LlmCommand, render};

pub fn run(session: &Session, command: &LlmCommand) -> Result<Report> {
    match command {
        LlmCommand::Build(args) => {
            let built = session.build_llm(&args.options(session)?)?;
            Ok(Report::new(render::bundle(&built), to_json(&built)?).with_findings(built.findings))
        }
        LlmCommand::Chat(args) => chat::run(session, args),
    }
}
