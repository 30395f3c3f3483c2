//! The worker's side: sets the process up, and does its job.

use std::{
    env,
    fs::File,
    io::{self, Write},
    path::Path,
    sync::{Mutex, PoisonError},
};

use hexlift_artifact::Extent;
use hexlift_qnn::{Backend, LogLevel, System};
use serde::de::DeserializeOwned;

use super::{
    build, dialog, emulate, litert,
    protocol::{self, Job, Reply, Stage},
    reference, system,
    traffic::Traffic,
};

/// In a worker an error is only ever sent on as text.
pub(super) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// If this process was started as a worker, does the work and exits. Otherwise it returns at once.
///
/// Call it first in `main` to let your own program be its [`worker_program`](crate::SessionBuilder::worker_program).
pub fn serve_if_worker() {
    let mut arguments = env::args_os();
    // An x86-64 device gets a copy of the worker program under this name.
    if arguments
        .next()
        .is_some_and(|program| Path::new(&program).ends_with(hexlift_runner::NAME))
    {
        std::process::exit(hexlift_runner::main().into());
    }
    if arguments.next().is_none_or(|argument| argument != protocol::ARGUMENT) {
        return;
    }
    let parent = arguments.next().and_then(|pid| pid.to_str()?.parse().ok());
    let outcome = Channel::open(parent).and_then(|mut channel| match serve(&mut channel) {
        Ok(()) => Ok(()),
        Err(error) => channel.reply(&Reply::Failed(error.to_string())),
    });
    std::process::exit(outcome.is_err().into());
}

/// The pipes to the parent.
pub(super) struct Channel {
    requests: File,
    replies: File,
}

impl Channel {
    fn open(parent: Option<i32>) -> Outcome<Self> {
        let (requests, replies) = system::attach_to(parent)?;
        Ok(Self { requests, replies })
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> Outcome<T> {
        Ok(protocol::read_message(&mut self.requests)?)
    }

    pub fn read_bytes(&mut self) -> Outcome<Vec<u8>> {
        Ok(protocol::read_bytes(&mut self.requests)?)
    }

    pub fn reply(&mut self, reply: &Reply) -> Outcome {
        Ok(protocol::write_message(&mut self.replies, reply)?)
    }

    pub fn write_raw(&mut self, bytes: &[u8]) -> Outcome {
        Ok(self.replies.write_all(bytes)?)
    }

    pub fn reach(&mut self, stage: Stage) -> Outcome {
        self.reply(&Reply::Reached(stage))
    }
}

fn serve(channel: &mut Channel) -> Outcome {
    match channel.read()? {
        Job::Build {
            backend,
            soc_model,
            settings,
        } => {
            // The memory traffic is logged only at this level.
            let backend = Backend::load(backend.as_ref(), LogLevel::Info, log_line)?;
            channel.reach(Stage::SelectChip)?;
            backend.connect(Some(soc_model))?;
            build::build(channel, &backend, settings)
        }
        Job::Describe { system } => describe(channel, &System::open(system.as_ref())?),
        Job::Execute {
            libraries,
            binary,
            soc_model,
            graph,
        } => emulate::serve(channel, libraries.as_ref(), &binary, soc_model, &graph),
        Job::Reference { library, model, inner } => reference::serve(channel, library.as_ref(), model.as_ref(), &inner),
        Job::Infer { library } => reference::infer(channel, library.as_ref()),
        Job::LiteRt {
            library,
            model,
            outputs,
        } => litert::serve(channel, library.as_ref(), model.as_ref(), &outputs),
        Job::Dialog {
            libraries,
            folder,
            config,
            forced,
        } => dialog::serve(channel, libraries.as_ref(), folder.as_ref(), &config, forced),
    }
}

fn describe(channel: &mut Channel, system: &System) -> Outcome {
    // Qualcomm's reader trusts the sizes and counts in a binary. Real metadata needs far less than this.
    system::limit_to(512 << 20, 5)?;
    channel.reach(Stage::ReadBinary)?;
    loop {
        let binary = channel.read::<Extent>()?.map()?;
        channel.reply(&Reply::Described(system.read_binary(&binary)?))?;
    }
}

static RECENT_ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());

static TRAFFIC: Mutex<Option<Traffic>> = Mutex::new(None);

/// The memory traffic of the last graph, unless the SDK does not log it.
pub(super) fn take_traffic() -> Option<Traffic> {
    TRAFFIC.lock().unwrap_or_else(PoisonError::into_inner).take()
}

/// Each warning and error goes to the parent at once, so that it survives a crash.
pub(super) fn log_line(level: LogLevel, line: &str) {
    if level == LogLevel::Info {
        Traffic::note(&mut TRAFFIC.lock().unwrap_or_else(PoisonError::into_inner), line);
        return;
    }
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
    if level == LogLevel::Error {
        RECENT_ERRORS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(line.split_whitespace().collect::<Vec<_>>().join(" "));
    }
}

/// The errors that the backend has logged since the last call.
pub(super) fn take_logged_errors() -> Vec<String> {
    std::mem::take(&mut RECENT_ERRORS.lock().unwrap_or_else(PoisonError::into_inner))
}
