//! Colours, progress and completions.

use crate::{
    models::product,
    support::{Folder, PROGRAM},
};

const ESCAPE: char = '\x1b';
/// Progress, a finding, clap's help and clap's error.
const COMMANDS: [&str; 4] = [
    "compile model.onnx --soc SM8650",
    "explain 30010",
    "sdk --help",
    "compile --nonsense",
];

/// What a terminal receives.
fn on_terminal(folder: &Folder, arguments: &str, variables: &[(&str, &str)]) -> String {
    let mut script = folder.program("script");
    script.args([
        "--quiet",
        "--command",
        &format!("stty cols 100 rows 30; \"$PROGRAM\" {arguments}"),
        "/dev/null",
    ]);
    script
        .env("PROGRAM", PROGRAM)
        .env("SHELL", "/bin/sh")
        .env("TERM", "xterm");
    for name in ["NO_COLOR", "CLICOLOR", "CLICOLOR_FORCE", "CI"] {
        script.env_remove(name);
    }
    folder.execute(script.envs(variables.iter().copied())).stdout
}

#[test]
fn a_terminal_gets_escape_codes_unless_it_asks_for_none() {
    let folder = Folder::with_model(&product(0.5));
    for arguments in COMMANDS {
        assert!(on_terminal(&folder, arguments, &[]).contains(ESCAPE), "{arguments}");
        for variable in [("NO_COLOR", "1"), ("TERM", "dumb")] {
            let shown = on_terminal(&folder, arguments, &[variable]);
            assert!(
                shown.lines().count() > 2 && !shown.contains(ESCAPE),
                "{variable:?} {arguments}: {shown:?}"
            );
            assert_eq!(
                shown.contains("Compiling for SM8650\r\n"),
                arguments == COMMANDS[0],
                "{shown:?}"
            );
        }
    }
}

#[test]
fn a_pipe_gets_plain_lines_and_no_progress_when_quiet() {
    let folder = Folder::with_model(&product(0.5));
    for arguments in COMMANDS {
        let mut command = folder.command(arguments);
        let outcome = folder.execute(
            command
                .env_remove("NO_COLOR")
                .env_remove("CLICOLOR_FORCE")
                .env("TERM", "xterm"),
        );
        assert!(!outcome.to_string().contains([ESCAPE, '\r']), "{outcome}");
    }
    assert_eq!(folder.hexlift(&format!("{} -q", COMMANDS[0])).ok().stderr, "");
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let folder = Folder::new();
    folder.write("hexlift.bash", folder.hexlift("completions bash").ok().stdout);
    let complete = |line: &str| {
        let script = r#"source hexlift.bash; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _hexlift "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
        folder
            .execute(folder.program("bash").args(["-c", script, "-"]).args(line.split(' ')))
            .ok()
            .stdout
    };
    assert_eq!(complete("hexlift comp"), "compile completions\n");
    assert_eq!(complete("hexlift llm build --max"), "--max-memory\n");
    assert_eq!(complete("hexlift runner build aarch64-l"), "aarch64-linux\n");
}

#[test]
fn every_shell_gets_its_script_unaltered() {
    let folder = Folder::new();
    for shell in ["bash", "zsh", "fish", "elvish", "PowerShell"] {
        let script = folder.hexlift(&format!("completions {shell}")).ok().stdout;
        assert!(script.contains("max-memory"), "{shell}");
        assert_eq!(
            folder.hexlift(&format!("completions {shell} --json")).ok().json()["script"],
            script
        );
    }
    folder.hexlift("completions csh --json").fails(2, "usage");
}
