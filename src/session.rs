//! The settings that all jobs share.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Instant,
};

use etcetera::BaseStrategy;
use hexlift_diag::{Code, Error, Result};

use crate::Sdk;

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

pub(crate) type Listener = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// Runs jobs with one SDK, which is chosen, and installed if need be, when it is first used.
pub struct Session {
    pub(crate) home: PathBuf,
    pub(crate) requested_sdk: Option<OsString>,
    pub(crate) offline: bool,
    pub(crate) worker_program: PathBuf,
    pub(crate) listener: Listener,
    pub(crate) chosen_sdk: OnceLock<Sdk>,
    /// When Qualcomm's compiler is stopped, for a job that is only a trial.
    pub(crate) deadline: Option<Instant>,
    /// The errata whose workarounds are left out, as `HEXLIFT_NO_WORKAROUNDS` lists them.
    pub(crate) no_workarounds: Vec<String>,
}

/// Sets up a [`Session`].
#[derive(Default)]
#[must_use]
pub struct SessionBuilder {
    home: Option<PathBuf>,
    sdk: Option<OsString>,
    offline: bool,
    worker_program: Option<PathBuf>,
    listener: Option<Listener>,
}

impl SessionBuilder {
    /// Where SDKs and the cache are kept. The default is `HEXLIFT_HOME`, or else `hexlift` in the user's data folder.
    pub fn home(self, folder: impl Into<PathBuf>) -> Self {
        Self { home: Some(folder.into()), ..self }
    }

    /// A QAIRT version or folder. The default is `QNN_SDK_ROOT`, or else the pinned release.
    pub fn sdk(self, version_or_folder: impl Into<OsString>) -> Self {
        Self { sdk: Some(version_or_folder.into()), ..self }
    }

    /// Forbids downloads.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// The program to start as a worker: `hexlift` of this version, or any that calls [`crate::serve_if_worker`].
    pub fn worker_program(self, program: impl Into<PathBuf>) -> Self {
        Self { worker_program: Some(program.into()), ..self }
    }

    /// Receives each [`Event`], on any thread. Without a listener, a session is silent.
    pub fn on_event(self, listener: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// The session. Nothing is read or installed yet.
    pub fn build(self) -> Result<Session> {
        let data_folder = || Some(etcetera::choose_base_strategy().ok()?.data_dir().join("hexlift"));
        let home = self.home.or_else(|| path_from_env("HEXLIFT_HOME")).or_else(data_folder);
        let home =
            home.ok_or_else(|| Error::bad_input(Code::FileAccess, "there is no home folder", "Set HEXLIFT_HOME."))?;
        Ok(Session {
            home: std::path::absolute(home)?,
            requested_sdk: self.sdk,
            offline: self.offline,
            worker_program: self.worker_program.unwrap_or_else(|| "hexlift".into()),
            listener: self.listener.unwrap_or_else(|| Arc::new(|_| {})),
            chosen_sdk: OnceLock::new(),
            deadline: None,
            no_workarounds: errata_from_env()?,
        })
    }
}

fn errata_from_env() -> Result<Vec<String>> {
    let listed = env::var("HEXLIFT_NO_WORKAROUNDS").unwrap_or_default();
    let names: Vec<_> =
        listed.split(',').map(|name| name.trim().to_lowercase()).filter(|name| !name.is_empty()).collect();
    let known: Vec<_> = hexlift_compiler::errata().map(|erratum| erratum.name).collect();
    match names.iter().find(|name| !known.contains(&name.as_str())) {
        None => Ok(names),
        Some(unknown) => Err(Error::bad_input(
            Code::Usage,
            format!("HEXLIFT_NO_WORKAROUNDS names `{unknown}`, which is no erratum"),
            format!("Name some of: {}.", known.join(", ")),
        )),
    }
}

/// A variable that is set to nothing counts as unset.
pub(crate) fn path_from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Session {
    /// Begins to set up a session.
    pub fn builder() -> SessionBuilder {
        SessionBuilder::default()
    }

    /// The folder in which SDKs are kept.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// The same settings, with another choice of SDK.
    pub(crate) fn with_sdk(&self, requested_sdk: Option<OsString>) -> Self {
        let (home, worker_program, listener) = (self.home.clone(), self.worker_program.clone(), self.listener.clone());
        Self {
            home,
            requested_sdk,
            offline: self.offline,
            worker_program,
            listener,
            chosen_sdk: OnceLock::new(),
            deadline: self.deadline,
            no_workarounds: self.no_workarounds.clone(),
        }
    }

    pub(crate) fn silenced(self) -> Self {
        Self { listener: Arc::new(|_| {}), ..self }
    }

    /// The same SDK, for a job inside a job: only its log is passed on.
    pub(crate) fn without_progress(&self) -> Result<Self> {
        let (outer, chosen_sdk) = (self.listener.clone(), self.sdk()?.clone().into());
        let listener = Arc::new(move |event: Event<'_>| {
            if let Event::Log(_) = event {
                outer(event);
            }
        });
        Ok(Self { listener, chosen_sdk, ..self.with_sdk(self.requested_sdk.clone()) })
    }

    pub(crate) fn report(&self, event: Event<'_>) {
        (self.listener)(event);
    }
}
