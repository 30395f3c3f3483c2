//! `llm chat`.

use std::{
    io::{self, IsTerminal, Write},
    iter,
};

use hexlift::{Code, Finding, Result, Session, Turn};
use serde_json::json;

use super::Report;
use crate::{args::Chat, render};

/// The prompt, or else each line of standard input that is not blank.
fn messages(args: &Chat) -> Box<dyn Iterator<Item = io::Result<String>>> {
    if let Some(prompt) = &args.prompt {
        return Box::new(iter::once(Ok(prompt.clone())));
    }
    let trimmed = |line: String| line.trim_start_matches('\u{feff}').trim().to_owned();
    let lines = io::stdin().lines().map(move |line| line.map(trimmed));
    Box::new(lines.filter(|line| !line.as_ref().is_ok_and(String::is_empty)))
}

/// The text has been shown piece by piece, so the report has none.
pub fn run(session: &Session, args: &Chat) -> Result<Report> {
    let options = args.options()?;
    let mut chat = session.chat(&options)?;
    let mut answers = Vec::new();
    let mut turns = Vec::from_iter(args.system.iter().map(|text| Turn::new("system", text)));
    if args.prompt.is_none() && io::stdin().is_terminal() {
        writeln!(
            io::stderr(),
            "Type a message on each line. Ctrl-D ends the conversation."
        )?;
    }
    for message in messages(args) {
        turns.push(Turn::new("user", &message?));
        let answer = chat.answer(&turns, args.max_tokens)?;
        turns.push(Turn::new("assistant", &answer.text));
        answers.push(answer);
    }
    let mut findings = chat.finish();
    if let Some(answer) = answers.iter().rfind(|answer| !answer.is_complete) {
        let message = format!(
            "an answer was cut off after {}",
            render::count(answer.tokens.len(), "token")
        );
        let fix = "Allow more with --max-tokens, or build the bundle with a longer --context.";
        findings.push(Finding::note(Code::Usage, message, fix));
    }
    Ok(Report::new(String::new(), json!({ "answers": answers })).with_findings(findings))
}
