//! Gathers what matters in a log, in memory that does not grow with it.

use hexlift_diag::Finding;

use crate::{
    Cause, level,
    lines::{Line, printable},
    signature::{self, Signature, Weight},
};

const KEPT_LINES: usize = 12;

/// The first line that has a signature.
pub(crate) struct Hit {
    pub signature: &'static Signature,
    pub line: Line,
    pub message: String,
    pub node: Option<String>,
    /// The errors that came after it.
    pub later: Errors,
}

/// The first few of some error lines.
#[derive(Default)]
pub(crate) struct Errors {
    pub first: Vec<Line>,
    pub count: u64,
}

pub(crate) struct Scan {
    /// The hits, in the order of their lines.
    pub hits: Vec<Hit>,
    pub errors: Errors,
    /// The errors of other programs, in a system's log.
    pub others_errors: Errors,
    pub is_about_qnn: bool,
    pub is_empty: bool,
    pub lines: u64,
}

impl Default for Scan {
    fn default() -> Self {
        Self {
            hits: Vec::new(),
            errors: Errors::default(),
            others_errors: Errors::default(),
            is_about_qnn: false,
            is_empty: true,
            lines: 0,
        }
    }
}

impl Scan {
    pub fn add(&mut self, number: u64, line: &[u8]) {
        self.lines = number;
        if line.is_empty() {
            return;
        }
        self.is_empty = false;
        self.is_about_qnn = self.is_about_qnn || level::is_about_qnn(line);
        let (harmless, significant): (Vec<_>, Vec<_>) =
            signature::matching(line).partition(|signature| signature.weight == Weight::Harmless);
        let Some(first_harmless) = harmless.first() else {
            self.add_error(
                number,
                line,
                significant.iter().any(|signature| signature.weight <= Weight::Likely),
            );
            for signature in significant {
                self.add_hit(signature, number, line);
            }
            return;
        };
        self.add_hit(first_harmless, number, line);
        if !significant.is_empty() {
            // A log that lost its line breaks can hold a failure beside harmless text.
            let hide = |rest: Vec<u8>, signature: &Signature| signature.regex().replace_all(&rest, b" ").into_owned();
            let rest = harmless.into_iter().fold(line.to_vec(), hide);
            for signature in signature::matching(&rest) {
                self.add_hit(signature, number, &rest);
            }
        }
    }

    fn add_error(&mut self, number: u64, line: &[u8], is_known: bool) {
        let is_others = !is_known && level::is_others(line);
        // Most of a system's log is other programs', and a sample of their errors is enough.
        if is_others && self.others_errors.first.len() == KEPT_LINES {
            return;
        }
        let Some(sign) = level::error_sign(line) else { return };
        let quote = || Line::new(number, line, sign.clone());
        if is_others {
            self.others_errors.add(quote);
            return;
        }
        self.errors.add(quote);
        for hit in self.hits.iter_mut().filter(|hit| hit.signature.weight < Weight::Detail) {
            hit.later.add(quote);
        }
    }

    fn add_hit(&mut self, signature: &'static Signature, number: u64, line: &[u8]) {
        if self.hits.iter().any(|hit| std::ptr::eq(hit.signature, signature)) {
            return;
        }
        let Some(groups) = signature.regex().captures(line) else {
            return;
        };
        let text = |name| groups.name(name).map(|group| printable(group.as_bytes()));
        let size = |name| text(name)?.parse::<u64>().ok();
        if size("part")
            .zip(size("whole"))
            .is_some_and(|(part, whole)| part <= whole / 2)
        {
            return;
        }
        self.hits.push(Hit {
            signature,
            line: Line::new(number, line, groups.get_match().range()),
            message: printable(&signature.describe(&groups)),
            node: text("node"),
            later: Errors::default(),
        });
    }

    /// The earliest of the lines that prove most.
    pub fn strongest(&self) -> Option<&Hit> {
        let has_failure = self.errors.count > 0 || self.hits.iter().any(|hit| hit.signature.weight == Weight::Likely);
        let rank = |hit: &Hit| match hit.signature.weight {
            Weight::Suspect => has_failure.then_some(Weight::Likely),
            Weight::Detail | Weight::Harmless => None,
            weight => Some(weight),
        };
        self.hits
            .iter()
            .filter(|hit| rank(hit).is_some())
            .min_by_key(|hit| rank(hit))
    }
}

impl Errors {
    fn add(&mut self, line: impl Fn() -> Line) {
        self.count += 1;
        if self.first.len() < KEPT_LINES {
            self.first.push(line());
        }
    }
}

impl Hit {
    /// An error for the likeliest cause.
    pub fn finding(&self) -> Finding {
        let mut finding = Cause::error(self.signature.causes[0], &self.message);
        finding.fix = self.signature.fix.clone().unwrap_or(finding.fix);
        finding
    }
}
