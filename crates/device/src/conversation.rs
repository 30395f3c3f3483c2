//! A script on a device that stays running, and answers its input piece by piece.

use std::{
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use hexlift_diag::{Error, Result};

use crate::{
    Output,
    device::{before_end_mark, no_answer},
    transport::cannot_start,
};

/// How much of the end of the log is kept.
const KEPT_LOG_BYTES: usize = 1 << 20;

/// A running script. Dropping this closes the link, and with it the script's input.
pub struct Conversation {
    device: String,
    link: Child,
    patience: Duration,
    requests: Option<Sender<Vec<u8>>>,
    pieces: Receiver<Vec<u8>>,
    unread: Vec<u8>,
    log: Arc<Mutex<Vec<u8>>>,
    log_reader: Option<JoinHandle<()>>,
}

impl Conversation {
    /// Each pipe has a thread, so that a link that hangs can hold up no call for longer than `patience`.
    pub(crate) fn start(device: String, command: &mut Command, patience: Duration) -> Result<Self> {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut link = command.spawn().map_err(|error| cannot_start(command, &error))?;
        let (Some(mut stdin), Some(stdout), Some(stderr)) = (link.stdin.take(), link.stdout.take(), link.stderr.take())
        else {
            unreachable!("all three were piped")
        };
        let (requests, to_send) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || to_send.iter().try_for_each(|request| stdin.write_all(&request)));
        let (received, pieces) = mpsc::channel();
        thread::spawn(move || for_each_piece(stdout, |piece| drop(received.send(piece.to_vec()))));
        let log = Arc::new(Mutex::new(Vec::new()));
        let shared_log = log.clone();
        let log_reader = thread::spawn(move || {
            for_each_piece(stderr, |piece| {
                let mut log = shared_log.lock().unwrap_or_else(PoisonError::into_inner);
                log.extend_from_slice(piece);
                let excess = log.len().saturating_sub(KEPT_LOG_BYTES);
                log.drain(..excess);
            });
        });
        Ok(Self {
            device,
            link,
            patience,
            requests: Some(requests),
            pieces,
            unread: Vec::new(),
            log,
            log_reader: Some(log_reader),
        })
    }

    /// Adds to the script's input. If the script has ended, the next read tells.
    pub fn send(&mut self, bytes: Vec<u8>) {
        if let Some(requests) = &self.requests {
            let _ = requests.send(bytes);
        }
    }

    /// Skips to the next line that begins with one of `marks`, and returns it. `None` if the output ends first.
    pub fn line_from(&mut self, marks: &[&str]) -> Result<Option<String>> {
        loop {
            while let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=end).collect();
                if marks.iter().any(|mark| line.starts_with(mark.as_bytes())) {
                    return Ok(Some(String::from_utf8_lossy(&line[..end]).into_owned()));
                }
            }
            if !self.receive()? {
                return Ok(None);
            }
        }
    }

    /// The next bytes of the output. The script must go on running after them.
    pub fn read(&mut self, count: usize) -> Result<Vec<u8>> {
        while self.unread.len() < count {
            if !self.receive()? {
                return Err(self.no_answer(None));
            }
        }
        // The mark of a script that died in the middle of its answer must not pass for the answer's end.
        if before_end_mark(&self.unread).is_some() {
            return Err(self.no_answer(None));
        }
        Ok(self.unread.drain(..count).collect())
    }

    /// Closes the script's input, and waits for its end. The output is what was not read yet.
    pub fn finish(&mut self) -> Result<Output> {
        self.requests = None;
        while self.receive()? {}
        self.link.wait()?;
        let _ = self.log_reader.take().map(JoinHandle::join);
        let (stdout, status) = before_end_mark(&self.unread).ok_or_else(|| self.no_answer(None))?;
        Ok(Output {
            status,
            stdout: stdout.to_vec(),
            stderr: self.log(),
        })
    }

    /// Waits for more output, and returns whether there was any.
    fn receive(&mut self) -> Result<bool> {
        match self.pieces.recv_timeout(self.patience) {
            Ok(piece) => self.unread.extend(piece),
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
            Err(RecvTimeoutError::Timeout) => return Err(self.no_answer(Some(self.patience))),
        }
        Ok(true)
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&self.log.lock().unwrap_or_else(PoisonError::into_inner)).into_owned()
    }

    fn no_answer(&self, silence: Option<Duration>) -> Error {
        no_answer(&self.device, silence, &self.log())
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        let _ = (self.link.kill(), self.link.wait());
    }
}

fn for_each_piece(mut pipe: impl Read, mut take: impl FnMut(&[u8])) {
    let mut piece = vec![0; 1 << 16];
    while let io::Result::Ok(count @ 1..) = pipe.read(&mut piece) {
        take(&piece[..count]);
    }
}
