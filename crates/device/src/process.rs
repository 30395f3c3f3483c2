//! Runs a local program that may hang.

use std::{
    io::{self, Read, Write},
    process::{Command, Stdio},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use hexlift_diag::Result;

use crate::transport::cannot_start;

pub(crate) struct Finished {
    pub succeeded: bool,
    /// Whether the program was killed for being idle.
    pub timed_out: bool,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    pub fn last_lines(&self) -> Vec<String> {
        last_lines(&self.stderr)
    }
}

pub(crate) fn last_lines(log: &str) -> Vec<String> {
    let lines: Vec<_> = log
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(str::to_owned)
        .collect();
    lines[lines.len().saturating_sub(5)..].to_vec()
}

/// Kills the program once no input or output has passed for `idle_timeout`. `progress` gets the bytes of `input` sent so far.
pub(crate) fn run(
    command: &mut Command,
    input: &[u8],
    idle_timeout: Duration,
    progress: &dyn Fn(u64),
) -> Result<Finished> {
    run_streaming(command, input, idle_timeout, progress, &mut |_| {})
}

/// As [`run`], and streams the output to `on_output`.
pub(crate) fn run_streaming(
    command: &mut Command,
    input: &[u8],
    idle_timeout: Duration,
    progress: &dyn Fn(u64),
    on_output: &mut (dyn FnMut(&[u8]) + Send),
) -> Result<Finished> {
    const PIECE: usize = 1 << 16;
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| cannot_start(command, &error))?;
    let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three were piped")
    };
    let sent = &AtomicU64::new(0);
    let received = &AtomicU64::new(0);
    thread::scope(|scope| {
        // A program that stops reading has failed, and says why itself.
        let mut send = move |piece: &[u8]| {
            sent.fetch_add(piece.len() as u64, Relaxed);
            stdin.write_all(piece)
        };
        scope.spawn(move || input.chunks(PIECE).try_for_each(&mut send));
        let output = scope.spawn(move || {
            let mut bytes = Vec::new();
            let mut piece = vec![0; PIECE];
            while let count @ 1.. = stdout.read(&mut piece)? {
                on_output(&piece[..count]);
                bytes.extend_from_slice(&piece[..count]);
                received.store(bytes.len() as u64, Relaxed);
            }
            io::Result::Ok(bytes)
        });
        let log = scope.spawn(move || {
            let mut bytes = Vec::new();
            stderr
                .read_to_end(&mut bytes)
                .map(|_| String::from_utf8_lossy(&bytes).into_owned())
        });

        let mut passed = 0;
        let mut idle_since = Instant::now();
        let mut timed_out = false;
        while child.try_wait()?.is_none() {
            let now_passed = sent.load(Relaxed) + received.load(Relaxed);
            if now_passed != passed {
                passed = now_passed;
                idle_since = Instant::now();
                progress(sent.load(Relaxed));
            } else if idle_since.elapsed() > idle_timeout {
                timed_out = true;
                child.kill()?;
            }
            thread::sleep(Duration::from_millis(5));
        }
        let stdout = output.join().expect("reading does not panic")?;
        let stderr = log.join().expect("reading does not panic")?;
        Ok(Finished {
            succeeded: child.wait()?.success(),
            timed_out,
            stdout,
            stderr,
        })
    })
}
