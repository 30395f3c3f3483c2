//! hexlift's side of a worker process.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, Stdio},
    thread::{self, JoinHandle},
};

use hexlift_diag::{Code, Error, Result};
use serde::Serialize;

use super::{
    failure::{Ending, Failure},
    protocol::{self, Job, Reply, Stage},
};
use crate::event::{Event, Events};

/// A running worker. It is killed when this is dropped, and by the system if the thread that started it ends.
pub(crate) struct Worker {
    child: Child,
    requests: ChildStdin,
    replies: ChildStdout,
    log: Option<JoinHandle<Vec<String>>>,
    stage: Stage,
}

impl Worker {
    pub fn start(program: &Path, events: Events, job: &Job) -> Result<Self> {
        let mut command = Command::new(program);
        command.arg(protocol::ARGUMENT).arg(std::process::id().to_string());
        command
            .env("ORT_DISABLE_TELEMETRY", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|error| {
            let message = format!("cannot start the worker `{}`: {error}", program.display());
            Error::bad_input(
                Code::WorkerMissing,
                message,
                "Put `hexlift` on the PATH, or name it with `worker_program`.",
            )
        })?;
        let (Some(requests), Some(replies), Some(log)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped")
        };
        super::system::widen(&requests, &replies);
        let log = Some(thread::spawn(move || collect_log(log, &events)));
        let mut worker = Self {
            child,
            requests,
            replies,
            log,
            stage: Stage::LoadLibrary,
        };
        worker.send(job);
        Ok(worker)
    }

    /// A worker that cannot be written to has ended, which the next [`Self::receive`] reports with the reason.
    pub fn send(&mut self, message: &impl Serialize) {
        let _ = protocol::write_message(&mut self.requests, message);
    }

    /// Sends `length` bytes that come in pieces. Returns whether the worker is still listening.
    pub fn send_pieces(&mut self, length: usize, pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> bool {
        protocol::write_pieces(&mut self.requests, length, pieces).is_ok()
    }

    /// The next reply that answers something.
    pub fn receive(&mut self) -> Result<Reply, Failure> {
        loop {
            match protocol::read_message(&mut self.replies) {
                Ok(Reply::Reached(stage)) => self.stage = stage,
                Ok(Reply::Failed(message)) => return Err(self.failure(Some(message))),
                Ok(reply) => return Ok(reply),
                Err(_) => return Err(self.failure(None)),
            }
        }
    }

    /// Copies the raw bytes that follow a reply.
    pub fn copy_bytes(&mut self, count: u64, target: &mut impl Write) -> Result<()> {
        let copied = io::copy(
            &mut BufReader::with_capacity(1 << 18, (&mut self.replies).take(count)),
            target,
        )?;
        if copied == count {
            Ok(())
        } else {
            Err(self.failure(None).into())
        }
    }

    fn failure(&mut self, message: Option<String>) -> Failure {
        // A worker closes its pipe only by ending, so this waits for no longer than that takes.
        let ending = match (message, self.child.wait()) {
            (Some(message), _) => Ending::Reported(message),
            (None, status) => Ending::Died(status.ok()),
        };
        Failure {
            stage: self.stage,
            ending,
            log: self.log.take().and_then(|log| log.join().ok()).unwrap_or_default(),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (
            self.child.kill(),
            self.child.wait(),
            self.log.take().map(JoinHandle::join),
        );
    }
}

/// Passes each line on as it comes, and returns the last ones.
fn collect_log(pipe: ChildStderr, events: &Events) -> Vec<String> {
    const KEPT_LINES: usize = 10_000;
    let mut lines = VecDeque::new();
    for line in BufReader::new(pipe).split(b'\n').map_while(io::Result::ok) {
        let line = String::from_utf8_lossy(&line).trim().to_owned();
        if !line.is_empty() {
            events.report(Event::Log(&line));
            lines.push_back(line);
            lines.drain(..lines.len().saturating_sub(KEPT_LINES));
        }
    }
    lines.into()
}

impl Reply {
    /// The error for a reply that does not answer the question.
    pub(crate) fn unexpected(&self) -> Error {
        Error::internal("the worker answered out of turn")
    }
}
