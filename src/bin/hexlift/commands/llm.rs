//! `llm` and its subcommands.

use std::io::{self, IsTerminal, Write};

use hexlift::{Code, Finding, Result, Session, Turn};
use serde_json::json;

use super::{Report, to_json};
use crate::{
    args::{Chat, LlmCommand},
    render,
};

pub fn run(session: &Session, command: &LlmCommand) -> Result<Report> {
    match command {
        LlmCommand::Build(args) => {
            let built = session.build_llm(&args.options()?)?;
            Ok(Report::new(render::bundle(&built), to_json(&built)?).with_findings(built.findings))
        }
        LlmCommand::Chat(args) => chat(session, args),
    }
}

/// The text has been shown piece by piece, so the report has none.
fn chat(session: &Session, args: &Chat) -> Result<Report> {
    let options = args.options()?;
    let (mut chat, mut answers) = (session.chat(&options)?, Vec::new());
    let mut turns = Vec::from_iter(args.system.iter().map(|text| Turn::new("system", text)));
    if args.prompt.is_none() && io::stdin().is_terminal() {
        writeln!(io::stderr(), "Type a message on each line. Ctrl-D ends the conversation.")?;
    }
    let typed = args.prompt.is_none().then(|| io::stdin().lines()).into_iter().flatten();
    let typed = typed.map(|line| line.map(|it| it.trim_start_matches('\u{feff}').trim().to_owned()));
    for line in
        args.prompt.clone().map(Ok).into_iter().chain(typed.filter(|line| !line.as_ref().is_ok_and(String::is_empty)))
    {
        turns.push(Turn::new("user", &line?));
        let answer = chat.answer(&turns, args.max_tokens)?;
        turns.push(Turn::new("assistant", &answer.text));
        answers.push(answer);
    }
    let mut findings = chat.finish();
    findings.extend(answers.iter().rfind(|answer| !answer.is_complete).map(|answer| {
        let message = format!("an answer was cut off after {}", render::count(answer.tokens.len(), "token"));
        Finding::note(
            Code::Usage,
            message,
            "Allow more with --max-tokens, or build the bundle with a longer --context.",
        )
    }));
    Ok(Report::new(String::new(), json!({ "answers": answers })).with_findings(findings))
}
