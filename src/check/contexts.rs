//! Checks each context binary of an artifact.

use hexlift_artifact::{BundleManifest, Content, Context, Manifest};
use hexlift_diag::{Code, Finding, Result, Severity};
use hexlift_explain::Cause;
use hexlift_target::Soc;

use super::{Runtime, chip};
use crate::{
    artifact::{self, ContextReport, Description},
    bundle::Subject,
    genie,
    toolchain::Toolchain,
};

struct Checked {
    report: ContextReport,
    chip_findings: Vec<Finding>,
}

pub(super) fn context_misfits(
    toolchain: &Toolchain,
    subject: &Subject,
    runtime: Option<&Runtime>,
) -> Result<Vec<Finding>> {
    let (mut findings, mut all) = (Vec::new(), Vec::new());
    for (index, item) in subject.item.flattened().enumerate() {
        let manifest = Manifest::read_beside(&item.path)?;
        // The artifact's own hash was checked as it was opened.
        let damage = manifest.iter().filter(|_| index > 0).filter_map(|it| it.check(&item.path).err());
        findings.extend(damage.flat_map(|error| error.findings));
        let (mut stated, mut bundle) = (manifest.map(|manifest| manifest.target), None);
        if matches!(item.content, Content::GenieBundle(_)) {
            bundle = BundleManifest::read_in(genie::folder_of(item))?;
            findings.extend(bundle.iter().flat_map(|manifest| genie::damage(genie::folder_of(item), manifest)));
            stated = bundle.as_ref().map(|manifest| manifest.target.clone());
        }
        let (first, stated_soc) = (all.len(), stated.as_ref().and_then(|target| Soc::find(&target.soc).ok()));
        for (context, description) in item.contexts.iter().zip(artifact::describe(toolchain, &item.contexts)?) {
            let Some(report) = read(context, description, stated_soc, &mut findings)? else { continue };
            findings.extend(version_misfit(&report, runtime));
            let is_fp16 = stated.as_ref().map(|target| target.uses_fp16()).or(context.stated_fp16);
            let chip_findings = subject.site.soc.map(|soc| chip::misfits(&report, is_fp16, soc)).unwrap_or_default();
            all.push(Checked { report, chip_findings });
        }
        let reports = Vec::from_iter(all[first..].iter().map(|it| it.report.clone()));
        findings.extend(genie::misfits(item, &reports, Ok(bundle.as_ref())));
    }
    // An app or a DLC may hold the same graphs for several chips, and loads those that fit.
    let used = all.iter().filter(|context| !all.iter().any(|other| other.is_better_variant_of(context)));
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

fn version_misfit(context: &ContextReport, runtime: Option<&Runtime>) -> Option<Finding> {
    let path = context.path.display();
    let (Some(maker), Some((loader, evidence))) = (context.sdk_version, runtime) else {
        return Some(Cause::warning(
            Code::NotChecked,
            format!("the version of `{path}` or of its libraries is not known"),
        ));
    };
    (maker > *loader).then(|| {
        let (severity, verb) = match maker.is_same_series(*loader) {
            true => (Severity::Warning, "may not"),
            false => (Severity::Error, "cannot"),
        };
        let message = format!("`{path}` was made by QAIRT {maker}, and the libraries of {loader} {verb} load it");
        let fix = format!("Use the libraries of QAIRT {maker} or newer, or compile it again with --sdk {loader}.");
        let made_by = format!("{path}: {}", context.build_id.as_deref().unwrap_or_default());
        let finding = Finding::error(Code::ContextNewerThanRuntime, message, fix);
        finding.with_severity(severity).with_evidence([made_by, evidence.clone()])
    })
}

impl Checked {
    fn is_better_variant_of(&self, other: &Self) -> bool {
        let gravest =
            |it: &Self| it.chip_findings.iter().map(|finding| finding.severity).min().unwrap_or(Severity::Note);
        let interface = |it: &Self| {
            let tensors = it.report.graphs.iter().flat_map(|graph| graph.inputs.iter().chain(&graph.outputs));
            tensors.map(|tensor| (tensor.name.clone(), tensor.shape.clone())).collect::<Vec<_>>()
        };
        gravest(self) > gravest(other) && !interface(self).is_empty() && interface(self) == interface(other)
    }
}
