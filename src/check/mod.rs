//! `check`: will this artifact load there, with these libraries?

mod chip;
mod contexts;
mod device;
mod libraries;
mod package;

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
use hexlift_target::{Os, SdkVersion};
use serde::Serialize;

use crate::{
    bundle::{Bundle, Subject},
    libraries::{LibraryFile, LibrarySet, default_libraries, given_libraries},
    target::{self, Build, Target, TargetReport},
    toolchain::{Toolchain, sdk::BACKEND},
};

pub(crate) use self::device::fastrpc;

/// Whether an artifact will load.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// Whether no finding is an error. A warning says what could not be known.
    pub passed: bool,
    /// The artifact.
    pub path: PathBuf,
    /// Where it is to run.
    pub target: TargetReport,
    /// The libraries that it would be loaded with.
    pub libraries: Vec<LibraryFile>,
    /// Errors first.
    pub findings: Vec<Finding>,
}

pub(crate) fn check(toolchain: &Toolchain, artifact: &Path, target: &Target) -> Result<CheckReport> {
    let site = target::reach(toolchain, target)?;
    let subject = Subject::open(artifact, &site)?;
    let (set, mut findings) = match libraries_for(toolchain, &subject, None) {
        Err(Error { mut findings, .. })
            if matches!(findings[0].code, Code::LibrariesMissing | Code::SdkNotInstalled) =>
        {
            findings[0].message += ", so only the version of the SDK in use was checked, and no library";
            findings[0].severity = Severity::Warning;
            (None, findings)
        }
        set => (Some(set?), Vec::new()),
    };
    findings.extend(subject.failed_builds()?);
    findings.extend(misfits(toolchain, &subject, set.as_ref())?);
    if let (Some(set), Some(live)) = (&set, &site.live)
        && let Ok(bundle) = Bundle::assemble(toolchain, &subject, set)
    {
        findings.extend(bundle.lack_of_space(live, &bundle.changed_on(live)?));
    }
    findings.sort_by_key(|finding| finding.severity);
    let used = |set: &LibrarySet| subject.library_names(set).iter().filter_map(|it| set.get(it).cloned()).collect();
    Ok(CheckReport {
        passed: !findings.iter().any(Finding::is_error),
        path: artifact.to_owned(),
        target: site.report(),
        libraries: set.as_ref().map(used).unwrap_or_default(),
        findings,
    })
}

/// Where the system is not known, Android's libraries are taken if there are any, and else those for `otherwise`.
pub(crate) fn libraries_for(toolchain: &Toolchain, subject: &Subject, otherwise: Option<Os>) -> Result<LibrarySet> {
    let Subject { site, item, needs } = subject;
    if let Some(given) = given_libraries(toolchain, site, item, &[needs.clone(), subject.stub_and_skel()].concat())? {
        return Ok(given);
    }
    let found = default_libraries(toolchain, site, site.build().unwrap_or(Build::Device(Os::Android)));
    match (found, otherwise.filter(|_| site.build().is_none())) {
        (Err(error), Some(os)) if error.kind == ErrorKind::Refused => {
            default_libraries(toolchain, site, Build::Device(os))
        }
        (found, _) => found,
    }
}

/// Everything that stands in the way but a lack of space, in the order in which it would be met.
pub(crate) fn misfits(toolchain: &Toolchain, subject: &Subject, set: Option<&LibrarySet>) -> Result<Vec<Finding>> {
    let runtime = match set {
        Some(set) => set.get(BACKEND).and_then(|it| Some((it.library.sdk_version?, it.fact()))),
        None => toolchain.sdk_version().ok().map(|version| {
            let build = toolchain.sdk().map_or_else(|_| version.to_string(), |sdk| sdk.build_id.clone());
            (version, format!("the SDK in use: {build}"))
        }),
    };
    let mut findings = subject.item.findings.clone();
    findings.extend(contexts::context_misfits(toolchain, subject, runtime.as_ref())?);
    findings.extend(package::misfits(subject));
    if let Some(set) = set {
        findings.extend(libraries::misfits(subject, set)?);
    }
    let site = subject.site;
    findings.extend(site.live.iter().flat_map(|live| fastrpc(&live.probe)));
    if site.soc.is_none() {
        let message = site.unknown_chip() + ", so nothing was checked against it";
        findings.push(Finding::warning(Code::NotChecked, message, "Name the chip with --soc."));
    }
    let mut distinct = Vec::new();
    findings.into_iter().for_each(|it| distinct.extend((!distinct.contains(&it)).then_some(it)));
    Ok(distinct)
}

/// The version of the libraries that will load a context, and the evidence for it.
type Runtime = (SdkVersion, String);
