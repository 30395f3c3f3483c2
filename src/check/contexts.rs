//! Checks each context binary of an artifact.

use hexlift_artifact::{BundleManifest, Content, Context, Manifest};
use hexlift_diag::{Code, Finding, Result, Severity};
use hexlift_explain::Cause;
use hexlift_target::Soc;

use super::{Loader, chip};
use crate::{
    artifact::{self, ContextReport, Description},
    bundle::Deployment,
    genie,
    toolchain::Toolchain,
};

struct Checked {
    report: ContextReport,
    chip_findings: Vec<Finding>,
}

pub(super) fn context_problems(
    toolchain: &Toolchain,
    deployment: &Deployment,
    loader: Option<&Loader>,
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    let mut all = Vec::new();
    for (index, item) in deployment.item.flattened().enumerate() {
        let manifest = Manifest::read_beside(&item.path)?;
        // The artifact's own hash was checked as it was opened.
        if index > 0
            && let Some(Err(damage)) = manifest.as_ref().map(|manifest| manifest.check(&item.path))
        {
            findings.extend(damage.findings);
        }
        let mut stated = manifest.map(|manifest| manifest.target);
        let mut bundle = None;
        if matches!(item.content, Content::GenieBundle(_)) {
            bundle = BundleManifest::read_in(genie::folder_of(item))?;
            findings.extend(
                bundle
                    .iter()
                    .flat_map(|manifest| genie::damage(genie::folder_of(item), manifest)),
            );
            stated = bundle.as_ref().map(|manifest| manifest.target.clone());
        }
        let first = all.len();
        let stated_soc = stated.as_ref().and_then(|target| Soc::find(&target.soc).ok());
        for (context, description) in item.contexts.iter().zip(artifact::describe(toolchain, &item.contexts)?) {
            let Some(report) = read(context, description, stated_soc, &mut findings)? else {
                continue;
            };
            findings.extend(version_problem(&report, loader));
            let is_fp16 = stated.as_ref().map(|target| target.uses_fp16()).or(context.stated_fp16);
            let chip_findings = deployment
                .target
                .soc
                .map(|soc| chip::problems(&report, is_fp16, soc))
                .unwrap_or_default();
            all.push(Checked { report, chip_findings });
        }
        let reports = Vec::from_iter(all[first..].iter().map(|context| context.report.clone()));
        findings.extend(genie::problems(item, &reports, Ok(bundle.as_ref())));
    }
    // An app or a DLC may hold the same graphs for several chips, and loads those that fit.
    let used = all
        .iter()
        .filter(|context| !all.iter().any(|other| other.is_better_variant_of(context)));
    findings.extend(used.flat_map(|context| context.chip_findings.clone()));
    Ok(findings)
}

/// The chip that a manifest states serves where the binary cannot be read.
fn read(
    context: &Context,
    description: Description,
    stated_soc: Option<&Soc>,
    findings: &mut Vec<Finding>,
) -> Result<Option<ContextReport>> {
    match description {
        Description::Read(info) => return ContextReport::new(context, Some(&info)).map(Some),
        Description::Unread(why) => {
            let message = format!("not all of the binary's needs were checked: {}", why.message);
            findings.push(Finding::warning(Code::NotChecked, message, why.fix));
            let mut context = context.clone();
            context.stated_soc = context.stated_soc.or(stated_soc.map(|soc| soc.model));
            return ContextReport::new(&context, None).map(Some);
        }
        Description::Damaged(error) => findings.extend(error.findings),
    }
    Ok(None)
}

fn version_problem(context: &ContextReport, loader: Option<&Loader>) -> Option<Finding> {
    let path = context.path.display();
    let (
        Some(maker),
        Some(Loader {
            version: loader,
            evidence,
        }),
    ) = (context.sdk_version, loader)
    else {
        let message = format!("the version of `{path}` or of its libraries is not known");
        return Some(Cause::warning(Code::NotChecked, message));
    };
    if maker <= *loader {
        return None;
    }
    let (severity, verb) = if maker.is_same_series(*loader) {
        (Severity::Warning, "may not")
    } else {
        (Severity::Error, "cannot")
    };
    let message = format!("`{path}` was made by QAIRT {maker}, and the libraries of {loader} {verb} load it");
    let fix = format!("Use the libraries of QAIRT {maker} or newer, or compile it again with --sdk {loader}.");
    let made_by = format!("{path}: {}", context.build_id.as_deref().unwrap_or_default());
    let finding = Finding::error(Code::ContextNewerThanRuntime, message, fix);
    Some(
        finding
            .with_severity(severity)
            .with_evidence([made_by, evidence.clone()]),
    )
}

impl Checked {
    fn is_better_variant_of(&self, other: &Self) -> bool {
        let gravest = |context: &Self| {
            context
                .chip_findings
                .iter()
                .map(|finding| finding.severity)
                .min()
                .unwrap_or(Severity::Note)
        };
        let interface = |context: &Self| {
            let tensors = context
                .report
                .graphs
                .iter()
                .flat_map(|graph| graph.inputs.iter().chain(&graph.outputs));
            tensors
                .map(|tensor| (tensor.name.clone(), tensor.shape.clone()))
                .collect::<Vec<_>>()
        };
        gravest(self) > gravest(other) && !interface(self).is_empty() && interface(self) == interface(other)
    }
}
