//! An error of a build that knows which model and chip it is about.

use hexlift_diag::{Error, ErrorKind, Finding};
use hexlift_target::Soc;

/// Policies act on the models that it names. Messages name them only where there are several.
#[derive(Debug)]
pub(crate) struct BuildError {
    pub kind: ErrorKind,
    pub soc: Option<&'static Soc>,
    pub faults: Vec<Fault>,
}

#[derive(Debug)]
pub(crate) struct Fault {
    /// The position of the model among those of the build.
    pub model: Option<usize>,
    pub finding: Finding,
}

impl BuildError {
    pub fn in_model(mut self, model: usize) -> Self {
        for fault in &mut self.faults {
            fault.model = Some(model);
        }
        self
    }

    pub fn of_model(model: usize, error: Error) -> Self {
        Self::from(error).in_model(model)
    }

    pub fn on_chip(self, soc: &'static Soc) -> Self {
        Self { soc: Some(soc), ..self }
    }

    /// The likeliest cause.
    pub fn cause(&self) -> &Finding {
        &self.faults[0].finding
    }

    /// Converts it without naming the model or the chip, for a build that has one of each.
    pub fn unlocated(self) -> Error {
        Error::new(self.kind, self.faults.into_iter().map(|fault| fault.finding))
    }
}

impl<E: Into<Error>> From<E> for BuildError {
    fn from(error: E) -> Self {
        let Error { kind, findings, .. } = error.into();
        Self {
            kind,
            soc: None,
            faults: findings
                .into_iter()
                .map(|finding| Fault { model: None, finding })
                .collect(),
        }
    }
}
