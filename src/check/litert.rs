//! Checks what LiteRT needs to reach the NPU: Qualcomm's dispatch library, and QNN libraries that it accepts.

use hexlift_artifact::Content;
use hexlift_diag::{Code, Finding, Severity};
use hexlift_runtime::fit::Loader;
use hexlift_target::LiteRt;

use crate::{bundle::Deployment, libraries::LibrarySet, toolchain::sdk::BACKEND};

pub(super) fn problems(deployment: &Deployment, set: Option<&LibrarySet>, loader: Option<&Loader>) -> Vec<Finding> {
    if !deployment.is_for_litert() {
        return Vec::new();
    }
    let version = loader.and_then(|loader| version_problem(deployment.target.requested.litert, loader));
    Vec::from_iter(dispatch_problem(deployment, set).into_iter().chain(version))
}

/// An app is whole, so there its absence is sure to matter. hexlift's own runner does without it.
fn dispatch_problem(deployment: &Deployment, set: Option<&LibrarySet>) -> Option<Finding> {
    let name = LiteRt::DISPATCH_LIBRARY;
    let fix = format!("Take {name} from the NPU libraries of the app's LiteRT release, and put it beside {BACKEND}.");
    let Some((set, library)) = set.and_then(|set| Some((set, set.get(name)?))) else {
        let is_app = matches!(deployment.item.content, Content::Apk { .. });
        let message = format!("LiteRT reaches the NPU only through {name}, which is not among the libraries");
        let severity = if is_app { Severity::Error } else { Severity::Warning };
        return Some(Finding::error(Code::LibrariesMissing, message, fix).with_severity(severity));
    };
    let backend = set
        .get(BACKEND)
        .filter(|backend| backend.runs_on() != library.runs_on())?;
    let message = format!("{name} is built for another system than {BACKEND}");
    Some(
        Finding::error(Code::BackendLibNotLoadable, message, fix)
            .with_evidence([library.path.clone(), backend.describe()]),
    )
}

/// The dispatch library refuses QNN libraries that are older than those it was built with. It does not state those.
fn version_problem(release: Option<LiteRt>, loader: &Loader) -> Option<Finding> {
    let libraries = loader.version;
    let newest = LiteRt::newest_for(libraries);
    let finding = match release.map(|release| (release, release.oldest_sdk())) {
        Some((release, Some(needed))) if libraries < needed => {
            let message =
                format!("the dispatch library of LiteRT {release} needs QAIRT {needed} or newer, and gets {libraries}");
            let older = newest
                .map(|newest| format!(", or use LiteRT {newest}"))
                .unwrap_or_default();
            Finding::error(
                Code::FrameworkVersionMismatch,
                message,
                format!("Ship newer QNN libraries{older}."),
            )
        }
        Some((_, Some(_))) => return None,
        Some((release, None)) => Finding::warning(
            Code::NotChecked,
            format!("hexlift does not know which QAIRT the dispatch library of LiteRT {release} needs"),
            "Ship QNN libraries no older than those that come with that release.",
        ),
        None => {
            let served = newest.map_or("no LiteRT that hexlift knows".to_owned(), |newest| {
                format!("LiteRT up to {newest}")
            });
            let message =
                format!("the libraries of QAIRT {libraries} are new enough for the dispatch library of {served}");
            Finding::note(
                Code::NotChecked,
                message,
                "Pass --litert with the app's release to check that.",
            )
        }
    };
    Some(finding.with_evidence([loader.evidence.clone()]))
}
