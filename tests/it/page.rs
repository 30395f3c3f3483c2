//! Reads the commands of a page in `docs/how-to`, and holds what they print against what the page shows.

use std::{env, path::Path, process::Command};

use crate::support::{Folder, Outcome, PROGRAM};

/// A line that begins with `$` in a `console` block, and the lines below it.
pub struct Step {
    pub command: String,
    shown: Vec<String>,
}

/// Also writes the page's `text` block, if it has one, to `failure.log`.
pub fn steps(folder: &Folder, name: &str) -> Vec<Step> {
    let page = fs_err::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/how-to").join(name)).unwrap();
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("text", log) => folder.write("failure.log", log),
            ("console", session) => {
                for line in session.trim().lines().map(str::trim) {
                    match line.strip_prefix("$ ") {
                        Some(command) => steps.push(Step {
                            command: command.to_owned(),
                            shown: Vec::new(),
                        }),
                        None => steps.last_mut().unwrap().shown.push(line.to_owned()),
                    }
                }
            }
            (language, _) => panic!("no test would run this `{language}` block of {name}"),
        }
    }
    assert!(!steps.is_empty());
    steps
}

pub fn follow(folder: &Folder, name: &str) {
    steps(folder, name).iter().for_each(|step| step.run(folder));
}

impl Step {
    /// A shell that becomes the command. A device's clients, in the folder's `bin`, come first on the `PATH`.
    pub fn shell(&self, folder: &Folder) -> Command {
        let ours = [folder.path("bin"), Path::new(PROGRAM).parent().unwrap().to_owned()];
        let path = env::join_paths(ours.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap()))).unwrap();
        let mut shell = folder.program("sh");
        shell
            .arg("-c")
            .arg(format!("exec env {}", self.command))
            .env("PATH", path)
            .env_remove("ANDROID_SERIAL");
        shell
    }

    pub fn run(&self, folder: &Folder) {
        self.assert_printed(&folder.execute(&mut self.shell(folder)));
    }

    /// The command must fail exactly if the page shows an error.
    pub fn assert_printed(&self, outcome: &Outcome) {
        let (command, printed) = (&self.command, outcome.to_string());
        let shows_error = self.shown.iter().any(|line| line.starts_with("error["));
        assert_eq!(outcome.status != Some(0), shows_error, "$ {command}\n{printed}");
        for shown in &self.shown {
            assert!(
                printed.lines().any(|line| fits(shown, line.trim())),
                "$ {command}\n{printed}lacks: {shown}"
            );
        }
    }
}

/// `…` stands for any text.
fn fits(shown: &str, line: &str) -> bool {
    let Some((start, rest)) = shown.split_once('…') else {
        return shown == line;
    };
    let fits_an_end = |line: &str| {
        (0..=line.len())
            .filter_map(|at| line.get(at..))
            .any(|end| fits(rest, end))
    };
    line.strip_prefix(start).is_some_and(fits_an_end)
}
