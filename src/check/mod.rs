//! `check`: will this artifact load there, with these libraries?

mod contexts;
mod device;
mod libraries;
mod litert;
mod package;
mod system;

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
use hexlift_runtime::fit::Loader;
use hexlift_target::{Os, QnnRuntime};
use serde::Serialize;

use crate::{
    bundle::{Bundle, Deployment},
    libraries::{Download, LibraryFile, LibrarySet, default_libraries, given_libraries},
    target::{self, Abi, Target, TargetReport},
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

pub(crate) fn check(toolchain: &Toolchain, artifact: &Path, requested: &Target) -> Result<CheckReport> {
    let target = target::resolve(toolchain, requested)?;
    let deployment = Deployment::open(artifact, &target)?;
    let (set, mut findings) = match libraries_for(toolchain, &deployment, None, Download::Never) {
        Err(Error { mut findings, .. })
            if matches!(findings[0].code, Code::LibrariesMissing | Code::SdkNotInstalled) =>
        {
            findings[0].message += ", so only the version of the SDK in use was checked, and no library";
            findings[0].severity = Severity::Warning;
            (None, findings)
        }
        set => (Some(set?), Vec::new()),
    };
    findings.extend(deployment.failed_builds()?);
    findings.extend(problems(toolchain, &deployment, set.as_ref())?);
    if let (Some(set), Some(connection)) = (&set, &target.connection)
        && let Ok(bundle) = Bundle::assemble(toolchain, &deployment, set)
    {
        findings.extend(bundle.lack_of_space(connection, &bundle.changed_on(connection)?));
    }
    findings.sort_by_key(|finding| finding.severity);
    let used = |set: &LibrarySet| {
        deployment
            .library_names(set)
            .iter()
            .filter_map(|name| set.get(name).cloned())
            .collect()
    };
    Ok(CheckReport {
        passed: !findings.iter().any(Finding::is_error),
        path: artifact.to_owned(),
        target: target.report(),
        libraries: set.as_ref().map(used).unwrap_or_default(),
        findings,
    })
}

/// Where the system is not known, Android's libraries are taken if there are any, and else those for `otherwise`.
pub(crate) fn libraries_for(
    toolchain: &Toolchain,
    deployment: &Deployment,
    otherwise: Option<Os>,
    download: Download,
) -> Result<LibrarySet> {
    let Deployment { target, item, .. } = deployment;
    let wanted = deployment.wanted();
    if let Some(given) = given_libraries(toolchain, target, item, &wanted.names)? {
        return Ok(given);
    }
    let defaults = |abi| default_libraries(toolchain, target, abi, &wanted, download);
    match (defaults(target.abi().unwrap_or(Abi::Device(Os::Android))), otherwise) {
        (Err(error), Some(os)) if target.abi().is_none() && error.kind == ErrorKind::Refused => {
            defaults(Abi::Device(os))
        }
        (found, _) => found,
    }
}

/// Everything that stands in the way but a lack of space, in the order in which it would be met.
pub(crate) fn problems(
    toolchain: &Toolchain,
    deployment: &Deployment,
    set: Option<&LibrarySet>,
) -> Result<Vec<Finding>> {
    let loader = match set {
        Some(set) => set.get(BACKEND).and_then(|backend| {
            Some(Loader {
                version: backend.library.sdk_version?,
                evidence: backend.describe(),
            })
        }),
        None => toolchain.sdk_version().ok().map(|version| {
            let build = toolchain
                .sdk()
                .map_or_else(|_| version.to_string(), |sdk| sdk.build_id.clone());
            Loader {
                version,
                evidence: format!("the SDK in use: {build}"),
            }
        }),
    };
    problems_with(toolchain, deployment, set, loader)
}

/// The same for an app that is to get its libraries from Maven, or from the SDK of that version.
pub(crate) fn problems_in_app(toolchain: &Toolchain, deployment: &Deployment) -> Result<Vec<Finding>> {
    let version = deployment.wanted().maven_version(None);
    let evidence = QnnRuntime::coordinates(version);
    problems_with(toolchain, deployment, None, Some(Loader { version, evidence }))
}

fn problems_with(
    toolchain: &Toolchain,
    deployment: &Deployment,
    set: Option<&LibrarySet>,
    loader: Option<Loader>,
) -> Result<Vec<Finding>> {
    let mut findings = deployment.item.findings.clone();
    findings.extend(contexts::context_problems(toolchain, deployment, loader.as_ref())?);
    findings.extend(package::problems(deployment));
    findings.extend(litert::problems(deployment, set, loader.as_ref()));
    if let Some(set) = set {
        findings.extend(libraries::problems(deployment, set)?);
        findings.extend(system::problems(deployment, set));
    }
    let target = deployment.target;
    findings.extend(
        target
            .connection
            .iter()
            .flat_map(|connection| fastrpc(&connection.info)),
    );
    if target.soc.is_none() {
        let message = target.unknown_chip() + ", so nothing was checked against it";
        findings.push(Finding::warning(Code::NotChecked, message, "Name the chip with --soc."));
    }
    let mut distinct = Vec::new();
    for finding in findings {
        if !distinct.contains(&finding) {
            distinct.push(finding);
        }
    }
    Ok(distinct)
}
