//! A self-test's results as JUnit XML.

use std::{path::Path, time::Duration};

use hexlift_artifact::{FileKind, PendingFile};
use hexlift_diag::{Error, Result};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::{CaseReport, CaseStatus, Selftest};

fn test_case(case: &CaseReport, suite: &str) -> TestCase {
    let mut status = match case.status {
        CaseStatus::Passed => TestCaseStatus::success(),
        CaseStatus::Unsupported => TestCaseStatus::skipped(),
        CaseStatus::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
    };
    if let Some(finding) = &case.finding {
        status
            .set_type(finding.code.as_str())
            .set_message(&finding.message)
            .set_description(&case.command);
    }
    let mut test = TestCase::new(&case.name, status);
    test.set_classname(suite)
        .set_time(Duration::from_secs_f64(case.seconds));
    test
}

impl Selftest {
    /// Writes the results as JUnit XML, in which an unsupported case is a skipped one.
    pub fn write_junit(&self, path: &Path) -> Result<()> {
        let name = format!("{}.{}", self.soc, self.precision);
        write(path, &name, self.cases.iter().map(|case| test_case(case, &name)))
    }

    /// Writes JUnit XML with one case, for the error that kept the others from running.
    pub fn write_junit_error(path: &Path, error: &Error) -> Result<()> {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        if let Some(finding) = error.findings.first() {
            status
                .set_type(finding.code.as_str())
                .set_message(&finding.message)
                .set_description(&finding.fix);
        }
        write(path, "setup", [TestCase::new("setup", status)])
    }
}

fn write(path: &Path, name: &str, cases: impl IntoIterator<Item = TestCase>) -> Result<()> {
    FileKind::Junit.check_replaceable(path)?;
    let mut report = Report::new("hexlift selftest");
    let mut suite = TestSuite::new(name);
    suite.add_test_cases(cases);
    let text = report
        .add_test_suite(suite)
        .to_string()
        .map_err(|error| Error::internal(error.to_string()))?;
    Ok(PendingFile::with_contents(path, text.as_bytes())?.commit()?)
}
