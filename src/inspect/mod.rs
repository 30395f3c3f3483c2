//! `inspect`: what a file or folder is, and what it was made with and for.

mod method;
mod model;

use std::path::{Path, PathBuf};

use hexlift_artifact::{BundleManifest, Content, GenieConfig, Item, Library, Manifest};
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
use hexlift_frontend::onnx::InputShapes;
use hexlift_target::PteLayout;
use serde::Serialize;

use crate::{
    artifact::{self, ContextReport, Description},
    genie::{self, check_is_finished},
    toolchain::Toolchain,
};

pub use self::{
    method::{Dimension, MethodReport, PartitionReport, ValueReport},
    model::{Checked, ModelReport},
};

/// What a file or folder holds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// Where it is. A member of an archive is `archive!/member`.
    pub path: PathBuf,
    /// `context_binary`, `pte`, `epcontext`, `litert`, `dlc`, `genie_bundle`, `onnx`, `tflite`, `library`, `folder`, `apk`, `aar` or `zip`.
    pub kind: &'static str,
    /// Its size; for a folder, that of what was found in it.
    pub bytes: u64,
    /// The QNN contexts in it, and then those of its members.
    pub contexts: Vec<ContextReport>,
    /// What a runtime can call in a `.pte`, a `.tflite` or an EPContext model.
    pub methods: Vec<MethodReport>,
    /// For a `.pte` with QNN partitions: the ExecuTorch releases that read it.
    pub executorch: Option<PteLayout>,
    /// For a DLC.
    pub dlc: Option<DlcReport>,
    /// For a Genie bundle.
    pub genie: Option<GenieConfig>,
    /// For a Genie bundle that hexlift built.
    pub bundle_manifest: Option<BundleManifest>,
    /// For an ONNX or LiteRT model that is not compiled.
    pub model: Option<ModelReport>,
    /// For one of Qualcomm's libraries.
    pub library: Option<Library>,
    /// What a folder or archive holds, at any depth.
    pub members: Vec<Self>,
    /// The manifest beside it, if there is one that fits.
    pub manifest: Option<Manifest>,
    /// An error for each member that is damaged, and warnings. A member's are in its holder's.
    pub findings: Vec<Finding>,
}

/// What a DLC container holds besides contexts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DlcReport {
    /// Whether it holds a graph that a device can compile.
    pub has_graph: bool,
    /// The version of the tool that converted that graph.
    pub converter_version: Option<String>,
}

pub(crate) fn inspect(toolchain: &Toolchain, path: &Path) -> Result<Inspection> {
    inspect_with_shapes(toolchain, path, &InputShapes::default())
}

pub(crate) fn inspect_with_shapes(toolchain: &Toolchain, path: &Path, shapes: &InputShapes) -> Result<Inspection> {
    check_is_finished(path)?;
    let item = Item::open(path)?;
    let contexts: Vec<_> = item.flattened().flat_map(|item| item.contexts.clone()).collect();
    let mut descriptions = artifact::describe(toolchain, &contexts)?.into_iter();
    let mut inspection = Inspection::new(&item, &mut descriptions)?;
    for member in &item.members {
        match Inspection::new(member, &mut descriptions) {
            Ok(mut member) => {
                inspection.findings.append(&mut member.findings);
                inspection.contexts.extend(member.contexts.iter().cloned());
                inspection.members.push(member);
            }
            Err(error) => inspection.findings.extend(error.findings),
        }
    }
    match &mut inspection.model {
        Some(model) => inspection.findings.extend(model.check_fully(path, shapes)?),
        None if *shapes != InputShapes::default() => {
            let message = "--shape and --dim apply only to a model that is not compiled";
            return Err(Error::bad_input(Code::Usage, message, "Leave them out."));
        }
        None => match fitting_manifest(path, item.bytes) {
            Ok(manifest) => {
                let failure = manifest.as_ref().and_then(|manifest| manifest.failure(path));
                inspection
                    .findings
                    .extend(failure.map(|failure| failure.with_severity(Severity::Warning)));
                inspection.manifest = manifest;
            }
            Err(error) => inspection.findings.extend(
                error
                    .findings
                    .into_iter()
                    .map(|finding| finding.with_severity(Severity::Warning)),
            ),
        },
    }
    inspection.findings.dedup();
    inspection.findings.sort_by_key(|finding| !finding.is_error());
    Ok(inspection)
}

impl Inspection {
    /// The report on an item without its members. It takes a description for each of the item's contexts.
    fn new(item: &Item, descriptions: &mut impl Iterator<Item = Description>) -> Result<Self> {
        let mut report = Self {
            path: item.path.clone(),
            kind: item.content.kind(),
            bytes: item.bytes,
            methods: item.methods.iter().map(MethodReport::new).collect(),
            findings: item.findings.clone(),
            ..Self::default()
        };
        let mut damage = Vec::new();
        for (context, description) in item
            .contexts
            .iter()
            .zip(descriptions.take(item.contexts.len()).collect::<Vec<_>>())
        {
            match description {
                Description::Read(info) => report.contexts.push(ContextReport::new(context, Some(&info))?),
                Description::Unread(why) => {
                    report.contexts.push(ContextReport::new(context, None)?);
                    report.findings.push(why);
                }
                Description::Damaged(error) => damage.extend(error.findings),
            }
        }
        match item.content.clone() {
            Content::Pte { layout } => report.executorch = layout,
            Content::Dlc {
                has_graph,
                converter_version,
            } => {
                report.dlc = Some(DlcReport {
                    has_graph,
                    converter_version,
                })
            }
            Content::GenieBundle(config) => {
                let manifest = BundleManifest::read_in(genie::folder_of(item));
                let read = manifest.as_ref().map(Option::as_ref).map_err(Error::clone);
                report.findings.extend(genie::problems(item, &report.contexts, read));
                // A manifest that cannot be read is among the findings.
                report.bundle_manifest = manifest.unwrap_or(None);
                report.genie = Some(*config);
            }
            Content::Onnx(model) => report.model = Some(ModelReport::new(&model)),
            Content::Tflite(model) => {
                report.model = Some(ModelReport::of_tflite(&model));
                report
                    .methods
                    .extend(model.signatures.iter().map(|it| MethodReport::of_signature(&model, it)));
            }
            Content::Library(library) => report.library = Some(library),
            _ => {}
        }
        if damage.is_empty() {
            Ok(report)
        } else {
            Err(Error::new(ErrorKind::BadInput, damage))
        }
    }
}

/// Only the size is compared, because hashing would read the whole file.
fn fitting_manifest(path: &Path, bytes: u64) -> Result<Option<Manifest>> {
    let manifest = Manifest::read_beside(path)?;
    manifest
        .iter()
        .filter(|manifest| manifest.artifact.bytes != bytes)
        .try_for_each(|manifest| manifest.check(path))?;
    Ok(manifest)
}
