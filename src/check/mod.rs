//! `check`: will this artifact load there, with these libraries?

mod chip;
mod contexts;
mod device;
pub(crate) mod genie;
mod libraries;
mod package;

use std::path::{Path, PathBuf};

use hexlift_artifact::{Content, Item, QNN};
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
use serde::Serialize;

use crate::{
    LibraryFile, Manifest, Os, SdkVersion, Session, Target, TargetReport,
    deploy::Bundle,
    libraries::{BACKEND, LibrarySet, SYSTEM, skel_name, stub_name},
    llm::check_is_finished,
    site::{Build, Site},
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

/// An artifact at a site.
pub(crate) struct Subject<'a> {
    pub site: &'a Site<'a>,
    pub item: Item,
    /// The file names of the libraries that it loads, besides the Stub and the Skel.
    pub needs: Vec<String>,
}

impl<'a> Subject<'a> {
    /// Damage can make a file unreadable, so its manifest is asked first.
    pub fn open(path: &Path, site: &'a Site<'a>) -> Result<Self> {
        check_is_finished(path)?;
        Manifest::read_beside(path)?.iter().try_for_each(|manifest| manifest.check(path))?;
        let item = Item::open(path)?;
        let mut needs = vec![BACKEND, SYSTEM];
        if item.flattened().any(|item| matches!(item.content, Content::GenieBundle(_))) {
            needs.extend(["libGenie.so", "libQnnHtpNetRunExtensions.so"]);
        }
        if item.flattened().any(compiles_on_device) && site.build() != Some(Build::Emulator) {
            needs.push("libQnnHtpPrepare.so");
        }
        Ok(Self { site, item, needs: needs.into_iter().map(str::to_owned).collect() })
    }

    /// An error for the artifact, or each artifact in the folder, whose build failed.
    pub fn failed_builds(&self) -> Result<Vec<Finding>> {
        let mut failures = Vec::new();
        for item in self.item.flattened() {
            failures.extend(Manifest::read_beside(&item.path)?.and_then(|manifest| manifest.failure(&item.path)));
        }
        Ok(failures)
    }

    /// The device picks these by its own architecture, whatever the artifact's is.
    fn stub_and_skel(&self) -> Vec<String> {
        self.site.soc.iter().flat_map(|soc| [stub_name(soc.htp_arch), skel_name(soc.htp_arch)]).collect()
    }

    pub fn library_names(&self, set: &LibrarySet) -> Vec<String> {
        [self.needs.clone(), if set.is_emulator() { Vec::new() } else { self.stub_and_skel() }].concat()
    }
}

fn compiles_on_device(item: &Item) -> bool {
    let mut partitions = item.methods.iter().flat_map(|method| &method.partitions);
    matches!(item.content, Content::Dlc { .. } if item.contexts.is_empty())
        || partitions.any(|partition| partition.backend == QNN && partition.contexts.is_empty())
}

impl Session {
    /// Tells whether an artifact will load on a target, without running it or the target's libraries.
    ///
    /// A misfit is not an error: see [`CheckReport::passed`].
    pub fn check(&self, artifact: &Path, target: &Target) -> Result<CheckReport> {
        let site = self.reach(target)?;
        let subject = Subject::open(artifact, &site)?;
        let (set, mut findings) = match self.libraries_for(&subject, None) {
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
        findings.extend(self.misfits(&subject, set.as_ref())?);
        if let (Some(set), Some(live)) = (&set, &site.live)
            && let Ok(bundle) = Bundle::assemble(self, &subject, set)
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
    pub(crate) fn libraries_for(&self, subject: &Subject, otherwise: Option<Os>) -> Result<LibrarySet> {
        let Subject { site, item, needs } = subject;
        if let Some(given) = self.given_libraries(site, item, &[needs.clone(), subject.stub_and_skel()].concat())? {
            return Ok(given);
        }
        let found = self.default_libraries(site, site.build().unwrap_or(Build::Device(Os::Android)));
        match (found, otherwise.filter(|_| site.build().is_none())) {
            (Err(error), Some(os)) if error.kind == ErrorKind::Refused => {
                self.default_libraries(site, Build::Device(os))
            }
            (found, _) => found,
        }
    }

    /// Everything that stands in the way but a lack of space, in the order in which it would be met.
    pub(crate) fn misfits(&self, subject: &Subject, set: Option<&LibrarySet>) -> Result<Vec<Finding>> {
        let runtime = match set {
            Some(set) => set.get(BACKEND).and_then(|it| Some((it.library.sdk_version?, it.fact()))),
            None => self.sdk_version().ok().map(|version| {
                let build = self.sdk().map_or_else(|_| version.to_string(), |sdk| sdk.build_id.clone());
                (version, format!("the SDK in use: {build}"))
            }),
        };
        let mut findings = subject.item.findings.clone();
        findings.extend(self.context_misfits(subject, runtime.as_ref())?);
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
}

/// The version of the libraries that will load a context, and the evidence for it.
type Runtime = (SdkVersion, String);
