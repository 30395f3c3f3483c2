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
    /// It was killed for its silence.
    pub hung: bool,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    pub fn last_lines(&self) -> Vec<String> {
        last_lines(&self.stderr)
    }
}

pub(crate) fn last_lines(log: &str) -> Vec<String> {
    let lines: Vec<_> = log.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();
    lines[lines.len().saturating_sub(5)..].to_vec()
}

/// Kills it once no input or output has passed for `patience`. `progress` gets the bytes of `input` sent so far.
pub(crate) fn run(command: &mut Command, input: &[u8], patience: Duration, progress: &dyn Fn(u64)) -> Result<Finished> {
    run_heard(command, input, patience, progress, &mut |_| {})
}

/// The same, with each piece of the output given to `hear` as it comes.
pub(crate) fn run_heard(
    command: &mut Command,
    input: &[u8],
    patience: Duration,
    progress: &dyn Fn(u64),
    hear: &mut (dyn FnMut(&[u8]) + Send),
) -> Result<Finished> {
    const PIECE: usize = 1 << 16;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| cannot_start(command, &error))?;
    let (Some(mut stdin), Some(mut stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three were piped")
    };
    let (sent, received) = (&AtomicU64::new(0), &AtomicU64::new(0));
    thread::scope(|scope| {
        // A program that stops reading has failed, and says why itself.
        let mut send = move |piece: &[u8]| {
            sent.fetch_add(piece.len() as u64, Relaxed);
            stdin.write_all(piece)
        };
        scope.spawn(move || input.chunks(PIECE).try_for_each(&mut send));
        let output = scope.spawn(move || {
            let (mut bytes, mut piece) = (Vec::new(), vec![0; PIECE]);
            while let count @ 1.. = stdout.read(&mut piece)? {
                hear(&piece[..count]);
                bytes.extend_from_slice(&piece[..count]);
                received.store(bytes.len() as u64, Relaxed);
            }
            io::Result::Ok(bytes)
        });
        let log = scope.spawn(move || {
            let mut bytes = Vec::new();
            stderr.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
        });

        let (mut passed, mut since, mut hung) = (0, Instant::now(), false);
        while child.try_wait()?.is_none() {
            let now_passed = sent.load(Relaxed) + received.load(Relaxed);
            if now_passed != passed {
                (passed, since) = (now_passed, Instant::now());
                progress(sent.load(Relaxed));
            } else if since.elapsed() > patience {
                hung = true;
                child.kill()?;
            }
            thread::sleep(Duration::from_millis(5));
        }
        let (stdout, stderr) = (output.join().expect("reading does not panic")?, log.join().expect("nor here")?);
        Ok(Finished { succeeded: child.wait()?.success(), hung, stdout, stderr })
    })
}
