//! A connected device, and the scripts that are run on it.

use std::{borrow::Cow, time::Duration};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};

use crate::{Conversation, Transport, adb::Adb, process, ssh::Ssh};

/// Hashing gigabytes on a slow board takes about this long.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const BEGIN: &str = "hexlift-begin:";
const END: &str = "hexlift-status:";

/// A device that answered.
pub struct Device {
    transport: Box<dyn Transport>,
}

/// How a script ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its exit status, which for a signal is 128 and its number.
    pub status: i32,
    /// What it wrote to standard output.
    pub stdout: Vec<u8>,
    /// What it wrote to standard error.
    pub stderr: String,
}

/// `text` as one word of a shell script. A NUL character, which no argument can hold, is dropped.
pub fn quote(text: &str) -> String {
    shlex::try_quote(&text.replace('\0', ""))
        .map(Cow::into_owned)
        .expect("it has no NUL")
}

/// The lines of a shell script that set these variables.
pub fn assignments(variables: &[(&str, &str)]) -> String {
    variables
        .iter()
        .map(|(name, value)| format!("{name}={}\n", quote(value)))
        .collect()
}

impl Device {
    /// Connects to `adb`, `adb:SERIAL` or `ssh:HOST`.
    pub fn connect(name: &str) -> Result<Self> {
        let (kind, rest) = name.trim().split_once(':').unwrap_or((name.trim(), ""));
        let rest = rest.trim();
        match kind.to_lowercase().as_str() {
            "adb" if rest.is_empty() => Adb::find(None).map(Self::new),
            "adb" => Adb::find(Some(rest)).map(Self::new),
            "ssh" if rest.starts_with("//") => Ssh::connect(&format!("ssh:{rest}")).map(Self::new),
            "ssh" if !rest.is_empty() => Ssh::connect(rest).map(Self::new),
            _ => Err(Error::bad_input(
                Code::Usage,
                format!("`{name}` is not a device"),
                "Write adb, adb:SERIAL or ssh:HOST.",
            )),
        }
    }

    /// The device behind any transport.
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self {
            transport: Box::new(transport),
        }
    }

    /// Its name, as in `adb:SERIAL`.
    pub fn name(&self) -> String {
        self.transport.name()
    }

    /// Runs a script on `input`. It fails if the link is lost, or if no input or output passes for `idle_timeout`.
    pub fn execute(
        &self,
        script: &str,
        input: &[u8],
        idle_timeout: Duration,
        progress: &dyn Fn(u64),
    ) -> Result<Output> {
        self.execute_streaming(script, input, idle_timeout, progress, &mut |_| {})
    }

    /// As [`Self::execute`], and streams the shell's output to `on_output`. That includes what a login prints.
    pub fn execute_streaming(
        &self,
        script: &str,
        input: &[u8],
        idle_timeout: Duration,
        progress: &dyn Fn(u64),
        on_output: &mut (dyn FnMut(&[u8]) + Send),
    ) -> Result<Output> {
        let mut finished = process::run_streaming(
            &mut self.transport.shell(&with_marks(script)),
            input,
            idle_timeout,
            progress,
            on_output,
        )?;
        if let Some((stdout, status)) = between_marks(&finished.stdout) {
            finished.stdout.truncate(stdout.end);
            finished.stdout.drain(..stdout.start);
            return Ok(Output {
                status,
                stdout: finished.stdout,
                stderr: finished.stderr,
            });
        }
        let silence = finished.timed_out.then_some(idle_timeout);
        Err(no_answer(&self.name(), silence, &finished.stderr))
    }

    /// Starts a script that answers its input piece by piece. `patience` bounds each wait for more of its output.
    pub fn converse(&self, script: &str, patience: Duration) -> Result<Conversation> {
        Conversation::start(self.name(), &mut self.transport.shell(&with_marks(script)), patience)
    }

    /// The output of a script that must succeed. `what` is what it does, as in "read the file".
    pub(crate) fn output_of(&self, what: &str, script: &str) -> Result<Vec<u8>> {
        self.succeeded(what, self.execute(script, &[], IDLE_TIMEOUT, &|_| {})?)
    }

    pub(crate) fn succeeded(&self, what: &str, output: Output) -> Result<Vec<u8>> {
        let (code, fix) = match output.status {
            0 => return Ok(output.stdout),
            _ if output.stderr.contains("No space left") => {
                (Code::DiskFull, "Free some space there, or choose another --device-dir.")
            }
            _ => (Code::FileAccess, "Check the path and its permissions on the device."),
        };
        let finding = Finding::error(code, format!("cannot {what} on {}", self.name()), fix);
        Err(Error::new(
            ErrorKind::BadInput,
            [finding.with_evidence(process::last_lines(&output.stderr))],
        ))
    }
}

/// adb exits with 0 when the link dies, and ssh with a status that a script can have too. Login scripts may print.
fn with_marks(script: &str) -> String {
    format!("printf {BEGIN}; (\n{script}\n); printf '{END}%03d' $?")
}

/// The error for a script whose end was not seen: the device was silent for so long, or else the link was lost.
pub(crate) fn no_answer(device: &str, silence: Option<Duration>, log: &str) -> Error {
    let (code, message) = match silence {
        Some(time) => (
            Code::DeviceTimeout,
            format!("{device} gave no answer for {} s", time.as_secs()),
        ),
        None => (
            Code::DeviceLinkLost,
            format!("the link to {device} was lost in the middle of a command"),
        ),
    };
    let fix = "Check the cable or the network, and whether the device restarted. It is safe to repeat the command.";
    let finding = Finding::error(code, message, fix).with_evidence(process::last_lines(log));
    Error::new(ErrorKind::BadInput, [finding])
}

/// What a script wrote last, and its exit status, if its end is marked.
pub(crate) fn before_end_mark(stdout: &[u8]) -> Option<(&[u8], i32)> {
    let (rest, status) = stdout.split_last_chunk::<3>()?;
    Some((
        rest.strip_suffix(END.as_bytes())?,
        str::from_utf8(status).ok()?.parse().ok()?,
    ))
}

/// Where the script's own output lies, and its exit status.
fn between_marks(stdout: &[u8]) -> Option<(std::ops::Range<usize>, i32)> {
    let start = stdout
        .windows(BEGIN.len())
        .position(|window| window == BEGIN.as_bytes())?
        + BEGIN.len();
    let (own, status) = before_end_mark(stdout)?;
    Some((start..own.len(), status))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// This machine's shell, behind a login script that prints.
    struct Local;

    impl Transport for Local {
        fn name(&self) -> String {
            "here".to_owned()
        }

        fn shell(&self, script: &str) -> Command {
            let mut command = Command::new("sh");
            command.args(["-c", &format!("echo Welcome; {script}")]);
            command
        }
    }

    #[test]
    fn bytes_and_any_text_pass_unchanged() {
        let text = "a 'b' \"c\" $(exit 1) `d` \\ ; ! \n é";
        let bytes = Vec::from_iter(0..=255);
        let output = Device::new(Local).execute(
            &format!("printf %s {}; cat; exit 255", quote(text)),
            &bytes,
            IDLE_TIMEOUT,
            &|_| {},
        );
        assert_eq!(
            output.map(|output| (output.status, output.stdout)),
            Ok((255, [text.as_bytes(), &bytes].concat()))
        );
    }

    #[test]
    fn a_conversation_has_answers_before_its_input_ends() {
        let script = "while read -r word; do printf '\\nreply %s\\n\\0\\377' $word; done; echo done >&2; exit 7";
        let mut conversation = Device::new(Local).converse(script, IDLE_TIMEOUT).unwrap();
        for word in ["one", "two"] {
            conversation.send(format!("{word}\n").into());
            assert_eq!(conversation.line_from(&["reply"]), Ok(Some(format!("reply {word}"))));
            assert_eq!(conversation.read(2), Ok(vec![0, 255]));
        }
        let ending = conversation.finish().unwrap();
        assert_eq!((ending.status, ending.stderr.trim()), (7, "done"));
    }

    #[test]
    fn an_answer_that_is_cut_short_is_an_error() {
        let code = |script, patience| {
            let mut conversation = Device::new(Local).converse(script, patience).unwrap();
            let answer = conversation.line_from(&["reply"]).and_then(|_| conversation.read(4));
            answer.unwrap_err().code()
        };
        assert_eq!(
            code("printf '\\nreply\\nab'; kill $$", IDLE_TIMEOUT),
            Code::DeviceLinkLost
        );
        assert_eq!(
            code("printf '\\nreply\\nab'; cat", Duration::from_millis(50)),
            Code::DeviceTimeout
        );
    }

    #[test]
    fn a_shell_that_ends_early_or_never_is_not_a_success() {
        let code = |script, idle_timeout| {
            Device::new(Local)
                .execute(script, &[], idle_timeout, &|_| {})
                .unwrap_err()
                .findings
                .remove(0)
                .code
        };
        assert_eq!(code("kill $$", IDLE_TIMEOUT), Code::DeviceLinkLost);
        assert_eq!(
            code("while kill -0 $$; do sleep 0.1; done", Duration::from_millis(50)),
            Code::DeviceTimeout
        );
    }
}
