//! Shows a job's progress on standard error: a spinner on a terminal that takes styles, and else plain lines.

use std::{
    io::{self, IsTerminal, Write},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anstream::{AutoStream, ColorChoice};
use hexlift::Event;
use indicatif::{ProgressBar, ProgressStyle};

use crate::{args::Global, render::printable};

/// Without a spinner, a long step repeats its line this often.
const REMINDER: Duration = Duration::from_secs(10);

enum Update {
    Line(String),
    Stage(String),
    Percent(u64),
    /// A piece of an answer, which goes to standard output.
    Text(String),
    End,
}

/// Owns the thread that draws. Dropping it leaves the terminal ready for the result.
pub struct Progress {
    updates: Sender<Update>,
    painter: Option<JoinHandle<()>>,
    verbose: bool,
    quiet: bool,
    json: bool,
}

impl Progress {
    pub fn new(options: &Global) -> Self {
        let (updates, received) = mpsc::channel();
        let painter = Some(thread::spawn(move || paint(&received)));
        Self { updates, painter, verbose: options.verbose, quiet: options.quiet, json: options.json }
    }

    pub fn listener(&self) -> impl Fn(Event<'_>) + use<> {
        let (updates, verbose, quiet, json) = (self.updates.clone(), self.verbose, self.quiet, self.json);
        move |event| {
            let update = match event {
                Event::Text(piece) if !json => {
                    Update::Text(piece.split('\t').map(printable).collect::<Vec<_>>().join("\t"))
                }
                Event::TextEnd if !json => Update::Text("\n".to_owned()),
                _ if quiet => return,
                Event::Notice(line) => Update::Line(printable(line)),
                Event::Log(line) if verbose => Update::Line(printable(line.trim_end())),
                Event::Stage(name) => Update::Stage(printable(name)),
                Event::Progress { done, total } => Update::Percent(100 * done / total.max(1)),
                _ => return,
            };
            // The painter is gone only when the job is over.
            let _ = updates.send(update);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let _ = (self.updates.send(Update::End), self.painter.take().map(JoinHandle::join));
    }
}

fn paint(updates: &Receiver<Update>) {
    let style = ProgressStyle::with_template("{spinner} {wide_msg}").expect("the template is valid");
    // `NO_COLOR` and `TERM=dumb` ask for no escape codes, without which a line cannot be drawn again.
    let can_redraw = io::stderr().is_terminal() && AutoStream::choice(&io::stderr()) != ColorChoice::Never;
    let spinner = can_redraw.then(|| ProgressBar::new_spinner().with_style(style));
    let print = |line: &str| {
        let write = || drop(writeln!(io::stderr(), "{line}"));
        spinner.as_ref().map_or_else(write, |spinner| spinner.suspend(write));
    };
    let (mut stage, mut percent, mut began, mut reminders) = (String::new(), String::new(), Instant::now(), 0);
    loop {
        match updates.recv_timeout(Duration::from_millis(100)) {
            Ok(Update::End) | Err(RecvTimeoutError::Disconnected) => break,
            Ok(Update::Line(line)) => print(&line),
            Ok(Update::Percent(done)) => percent = format!(" {done}%"),
            Ok(Update::Text(piece)) => {
                // Nothing may be drawn over it.
                spinner.iter().filter(|_| !stage.is_empty()).for_each(ProgressBar::finish_and_clear);
                stage.clear();
                let _ = write!(io::stdout(), "{piece}").and_then(|()| io::stdout().flush());
            }
            Ok(Update::Stage(name)) => {
                (stage, percent, began, reminders) = (name, String::new(), Instant::now(), 0);
                spinner.as_ref().map_or_else(|| print(&stage), ProgressBar::reset);
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        let status = || format!("{stage}{percent} ({} s)", began.elapsed().as_secs());
        match &spinner {
            _ if stage.is_empty() => {}
            Some(spinner) => spinner.set_message(status()),
            None if began.elapsed() >= REMINDER * (reminders + 1) => {
                reminders += 1;
                print(&status());
            }
            None => {}
        }
        spinner.iter().filter(|_| !stage.is_empty()).for_each(ProgressBar::tick);
    }
    spinner.iter().for_each(ProgressBar::finish_and_clear);
}
