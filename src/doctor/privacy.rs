//! Keeps what identifies a person or a device out of a report.

use std::{
    cmp::Reverse,
    sync::{Arc, Mutex, PoisonError},
};

use super::Diagnosis;
use crate::{
    event::{Event, Events},
    toolchain::Toolchain,
};

/// Each text, and what stands for it.
#[derive(Clone, Default)]
pub(super) struct Secrets(Arc<Mutex<Vec<(String, &'static str)>>>);

impl Secrets {
    pub fn of_host(toolchain: &Toolchain) -> Self {
        let secrets = Self::default();
        for (path, label) in [
            (Some(toolchain.settings.home.clone()), "$HEXLIFT_HOME"),
            (std::env::home_dir(), "~"),
        ] {
            let resolved = path.as_ref().and_then(|path| path.canonicalize().ok());
            path.into_iter()
                .chain(resolved)
                .for_each(|path| secrets.add(&path.to_string_lossy(), label));
        }
        secrets
    }

    pub fn add(&self, text: &str, label: &'static str) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let text = text.trim_end_matches('/');
        if !text.is_empty() {
            all.push((text.to_owned(), label));
        }
        all.sort_by_key(|(text, _)| Reverse(text.len()));
    }

    fn hide(&self, text: &str) -> String {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter()
            .fold(text.to_owned(), |text, (secret, label)| text.replace(secret, label))
    }

    pub fn hide_in(&self, diagnosis: &mut Diagnosis) {
        let details = diagnosis
            .checks
            .iter_mut()
            .flat_map(|check| [&mut check.name, &mut check.detail]);
        let findings = diagnosis.findings.iter_mut().flat_map(|finding| {
            [&mut finding.message, &mut finding.fix]
                .into_iter()
                .chain(&mut finding.evidence)
        });
        details.chain(findings).for_each(|text| *text = self.hide(text));
    }

    /// Progress is pasted along with the report.
    pub fn guard(&self, events: Events) -> Events {
        let secrets = self.clone();
        Events::new(move |event| match event {
            Event::Notice(text) => events.report(Event::Notice(&secrets.hide(text))),
            Event::Stage(text) => events.report(Event::Stage(&secrets.hide(text))),
            Event::Log(text) => events.report(Event::Log(&secrets.hide(text))),
            progress => events.report(progress),
        })
    }
}
