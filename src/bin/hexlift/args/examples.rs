//! The examples at the end of each command's help.

use clap::Command;

/// Each is shown in the help of its command, and the first of each subcommand in that of the command above.
const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "compile",
        &[
            "hexlift compile model.onnx --soc \"8 Gen 3\" --dim batch=1",
            "hexlift compile model.onnx --soc SM8550,SM8650 -o model.pte",
            "hexlift compile model.onnx --soc QCS6490 --precision w8a16 --calibration samples/",
            "hexlift compile model.onnx --soc SM8750 --image-input nhwc --tune --report model.html",
        ],
    ),
    (
        "profile",
        &[
            "hexlift profile model.onnx --soc \"8 Gen 3\"",
            "hexlift profile model.onnx --soc QCS6490 --precision w8a16 --calibration samples/ --report model.html",
            "hexlift profile model.onnx --device adb",
        ],
    ),
    (
        "run",
        &[
            "hexlift run model.bin --input input.npz -o output.npz",
            "hexlift run model.pte --input photo.jpg -o scores.npz --device ssh:board",
        ],
    ),
    (
        "verify",
        &[
            "hexlift verify model.bin --against model.onnx --input samples/",
            "hexlift verify model.bin --against model.onnx --input samples/ --metric top1 --labels labels.txt",
            "hexlift verify model.bin --against model.onnx --layers",
        ],
    ),
    (
        "inspect",
        &["hexlift inspect model.pte", "hexlift inspect model.onnx --dim batch=1"],
    ),
    (
        "check",
        &[
            "hexlift check app.apk --device adb",
            "hexlift check model.pte --soc SM8550 --libs jniLibs/ --executorch 1.2",
        ],
    ),
    (
        "deploy",
        &[
            "hexlift deploy model.bin --device ssh:board",
            "hexlift deploy model.pte --soc SM8650 --os android --to app",
        ],
    ),
    (
        "llm build",
        &[
            "hexlift llm build meta-llama/Llama-3.2-1B-Instruct --soc SM8750 -o llama",
            "hexlift llm build Qwen3-4B-Q4_0.gguf --soc SM8750 -o qwen",
            "hexlift llm build Llama-2-7b-chat-hf --soc SM8650 -o llama2 --context 1024 --max-memory 8GB",
        ],
    ),
    (
        "llm chat",
        &["hexlift llm chat llama --device adb --prompt \"Why is the sea salty?\""],
    ),
    (
        "explain",
        &[
            "adb logcat -d | hexlift explain",
            "hexlift explain run.log",
            "hexlift explain 30010",
        ],
    ),
    ("doctor", &["hexlift doctor", "hexlift doctor --device adb"]),
    (
        "selftest",
        &[
            "hexlift selftest --device adb",
            "hexlift selftest conv pool --soc SM8750 --junit results.xml",
        ],
    ),
    ("runner build", &["hexlift runner build aarch64-android"]),
    ("runner list", &["hexlift runner list"]),
    ("sdk install", &["hexlift sdk install", "hexlift sdk install 2.48"]),
    (
        "sdk add",
        &[
            "hexlift sdk add /opt/qairt/2.40.0",
            "hexlift sdk add qnn-runtime-2.51.0.aar",
        ],
    ),
    ("sdk list", &["hexlift sdk list"]),
    ("sdk remove", &["hexlift sdk remove 2.48"]),
    ("cache show", &["hexlift cache show"]),
    ("cache clear", &["hexlift cache clear"]),
    ("socs", &["hexlift socs"]),
    (
        "completions",
        &[
            "hexlift completions bash > ~/.local/share/bash-completion/completions/hexlift",
            "hexlift completions zsh > ~/.zfunc/_hexlift",
            "hexlift completions fish > ~/.config/fish/completions/hexlift.fish",
        ],
    ),
];

/// Ends the help of a command and of all below it with examples. `path` is the words that lead to it.
pub fn with_examples(command: Command, path: &[&str]) -> Command {
    let shown = EXAMPLES
        .iter()
        .flat_map(|&(name, examples)| match Vec::from_iter(name.split(' ')) {
            words if words == path => examples,
            words if words.starts_with(path) => &examples[..1],
            _ => &[],
        });
    let lines: String = shown.map(|example| format!("\n  {example}")).collect();
    let closing = command
        .get_after_help()
        .map(|text| format!("\n\n{text}"))
        .unwrap_or_default();
    command
        .after_help(format!("Examples:{lines}{closing}"))
        .mut_subcommands(|inner| {
            let name = inner.get_name().to_owned();
            with_examples(inner, &[path, &[&name]].concat())
        })
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;
    use crate::args::Cli;

    /// Returns the examples of this command and of all below it.
    fn check(command: Command, path: &[&str]) -> Vec<String> {
        let help = command.clone().term_width(0).render_long_help().to_string();
        let section = help
            .split_once("Examples:\n")
            .map(|(_, rest)| rest.lines().take_while(|line| !line.is_empty()));
        let mut examples: Vec<_> = section
            .into_iter()
            .flatten()
            .map(|line| line.trim().to_owned())
            .collect();
        assert!(!examples.is_empty(), "{path:?} needs an entry in EXAMPLES");
        for example in &examples {
            let words = shlex::split(example).unwrap();
            let words = words
                .split(|word| word == "|" || word == ">")
                .find(|part| part[0] == "hexlift")
                .unwrap();
            let matches = Cli::with_examples()
                .try_get_matches_from(words)
                .unwrap_or_else(|error| panic!("{example}: {error}"));
            let used = successors(matches.subcommand(), |(_, inner)| inner.subcommand()).map(|(name, _)| name);
            assert!(
                Vec::from_iter(used).starts_with(path),
                "{example} is no example of {path:?}"
            );
        }
        for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
            examples.extend(check(inner.clone(), &[path, &[inner.get_name()]].concat()));
        }
        examples
    }

    #[test]
    fn every_command_shows_examples_that_parse() {
        let mut cli = Cli::with_examples().disable_help_subcommand(true);
        // That hands the global flags down to each command.
        cli.build();
        let shown = check(cli, &[]);
        let mut all = EXAMPLES.iter().flat_map(|(_, examples)| *examples);
        assert_eq!(all.find(|example| !shown.iter().any(|line| line == *example)), None);
    }
}
