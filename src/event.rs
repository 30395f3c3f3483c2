//! News of jobs in progress, and where it goes.

use std::sync::Arc;

/// News of a job in progress.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that the user should know, such as which SDK is in use.
    Notice(&'a str),
    /// A step has begun, and the one before it has ended.
    Stage(&'a str),
    /// How far the current step is.
    Progress {
        /// The bytes or cases handled so far.
        done: u64,
        /// How many there are in all.
        total: u64,
    },
    /// The next piece of a language model's answer.
    Text(&'a str),
    /// That answer has ended.
    TextEnd,
    /// A line of detail, from hexlift or from a library that it runs.
    Log(&'a str),
}

/// Receives each [`Event`], on any thread.
#[derive(Clone)]
pub(crate) struct Events(Arc<dyn Fn(Event<'_>) + Send + Sync>);

impl Events {
    pub fn new(listener: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self(Arc::new(listener))
    }

    pub fn silent() -> Self {
        Self::new(|_| {})
    }

    /// A sink that passes only [`Event::Log`] on to this one.
    pub fn log_only(&self) -> Self {
        let outer = self.clone();
        Self::new(move |event| {
            if let Event::Log(_) = event {
                outer.report(event);
            }
        })
    }

    pub fn report(&self, event: Event<'_>) {
        (self.0)(event);
    }
}
