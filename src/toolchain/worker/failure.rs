//! Turns the end of a worker into a finding.

use std::process::ExitStatus;

use hexlift_diag::{Code, Error, ErrorKind, Finding};
use hexlift_explain::{is_harmless, named_cause};

use super::{
    protocol::Stage,
    system::{ran_out_of_time, was_killed},
};

/// A job that a worker did not finish.
pub(crate) struct Failure {
    pub stage: Stage,
    pub(super) ending: Ending,
    pub log: Vec<String>,
}

pub(super) enum Ending {
    /// A library returned an error.
    Reported(String),
    Died(Option<ExitStatus>),
}

fn tail(log: &[String]) -> Vec<String> {
    const LINES: usize = 8;
    let telling: Vec<_> = log.iter().filter(|line| !is_harmless(line)).cloned().collect();
    telling[telling.len().saturating_sub(LINES)..].to_vec()
}

impl Failure {
    /// The end of the log.
    pub fn evidence(&self) -> Vec<String> {
        tail(&self.log)
    }
}

impl From<Failure> for Error {
    fn from(Failure { stage, ending, mut log }: Failure) -> Self {
        match ending {
            Ending::Died(status) => Self::new(ErrorKind::Crash, [death(stage, status, &log).with_evidence(tail(&log))]),
            Ending::Reported(message) => {
                let (kind, code, what, fix) = meaning(stage);
                let unexplained = Finding::error(code, format!("{what}: {message}"), fix).with_evidence(tail(&log));
                log.push(message);
                Self::new(kind, [named_cause(&log).unwrap_or(unexplained)])
            }
        }
    }
}

fn death(stage: Stage, status: Option<ExitStatus>, log: &[String]) -> Finding {
    let activity = stage.activity();
    let no_memory = named_cause(log).filter(|finding| finding.code == Code::HostOom);
    if status.is_some_and(was_killed) || no_memory.is_some() {
        let how = no_memory.map_or(
            "was killed (SIGKILL), most likely by the out-of-memory killer,",
            |_| "ran out of memory",
        );
        let fix = "Free memory or add swap: Qualcomm's compiler needs about four times the fp16 weights. `dmesg` shows a kill.";
        return Finding::error(Code::HostOom, format!("the worker {how} while {activity}"), fix);
    }
    if stage == Stage::Finalize && status.is_some_and(ran_out_of_time) {
        let message = "Qualcomm's compiler was stopped, since it took far longer than a graph of this size needs";
        let fix = "Try another SDK with --sdk, and please report it. With --no-verify it is not stopped.";
        return Finding::error(Code::CompilerHung, message, fix);
    }
    let how = status.map_or_else(String::new, |status| format!(" ({status})"));
    let fix = "Try another SDK with --sdk. If that fails too, please report it, with the output of -v.";
    Finding::error(
        Code::WorkerCrashed,
        format!("the worker crashed{how} while {activity}"),
        fix,
    )
}

/// What an error at each stage means, if the log does not say more.
fn meaning(stage: Stage) -> (ErrorKind, Code, &'static str, &'static str) {
    use ErrorKind::{BadInput, Refused};
    match stage {
        Stage::LoadLibrary => (
            BadInput,
            Code::BackendLibNotLoadable,
            "a library cannot be loaded",
            "Install it again with `hexlift sdk remove` and `hexlift sdk install`, or check the folder given to --sdk.",
        ),
        Stage::SelectChip => (
            Refused,
            Code::SocUnsupported,
            "this SDK does not know the chip",
            "Use a newer SDK with --sdk.",
        ),
        Stage::AddNodes => (
            Refused,
            Code::OpValidationFailed,
            "Qualcomm's compiler refused the graph",
            "Run again with -v for its whole log.",
        ),
        Stage::Finalize => (
            Refused,
            Code::OpPrepareFailed,
            "Qualcomm's compiler could not compile the graph",
            "Run again with -v for its whole log, or try another SDK with --sdk.",
        ),
        Stage::SaveBinary => (
            Refused,
            Code::ContextSerializeFailed,
            "the context binary could not be saved",
            "Try another SDK with --sdk.",
        ),
        Stage::ReadBinary => (
            BadInput,
            Code::ContextUnreadable,
            "the file is a truncated or damaged context binary",
            "Copy or compile it again, and compare the sizes.",
        ),
        Stage::LoadBinary => (
            Refused,
            Code::ContextUnreadable,
            "the emulator cannot load the binary",
            "It may be damaged: copy or compile it again. One that shares weights between graphs loads only on a device.",
        ),
        Stage::Execute => (
            Refused,
            Code::GraphExecuteFailed,
            "the graph failed on the emulator",
            "Check that indices in the input, such as token ids, are in range.",
        ),
        Stage::LoadBundle => (
            Refused,
            Code::GenieConfigInvalid,
            "Genie cannot load the bundle",
            "Run `hexlift check` on it, or run again with -v for Genie's whole log.",
        ),
        Stage::Generate => (
            Refused,
            Code::GraphExecuteFailed,
            "Genie failed",
            "Run again with -v for its whole log.",
        ),
        Stage::LoadModel => (
            Refused,
            Code::ReferenceFailed,
            "ONNX Runtime, the CPU reference, cannot load the model",
            "Mend the model, or compile without checking it with --no-verify.",
        ),
        Stage::LoadLiteRt => (
            Refused,
            Code::ReferenceFailed,
            "LiteRT, the CPU reference, cannot load the model",
            "Mend the model, or compile without checking it with --no-verify.",
        ),
        Stage::RunLiteRt => (
            BadInput,
            Code::ReferenceFailed,
            "LiteRT, the CPU reference, failed on these inputs",
            "Pass data that is valid for the model with --input.",
        ),
        Stage::RunModel => (
            BadInput,
            Code::ReferenceFailed,
            "ONNX Runtime, the CPU reference, failed on these inputs",
            "Pass data that is valid for the model with --input.",
        ),
    }
}
