//! Wraps a context binary in the output's format, in a temporary folder.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hexlift_artifact::{
    FileDigest, GraphRecord, Manifest, SdkRecord, SourceRecord, TargetRecord, epcontext::unique_name,
};
use hexlift_compiler::Precision;
use hexlift_diag::Result;
use hexlift_tensor::map_file;
use tempfile::TempDir;

use super::{
    driver::Driver,
    format::{Contents, GraphSource, OutputFile, OutputFormat},
    output::Destination,
    plan::{Outline, PlannedGraph},
};
use crate::{
    source::file_name,
    stages::{BuildError, Builder, NamedPlan, Recipe},
    toolchain::worker::protocol::Figures,
};

/// What Qualcomm's compiler made of one chip's graphs.
pub(super) struct ContextBinary {
    folder: TempDir,
    digest: OnceLock<Result<FileDigest>>,
    /// What the names of its graphs end in, if they have to differ from those of other contexts.
    fingerprint: Option<u64>,
    pub shares_weights: bool,
    /// One for each graph.
    pub figures: Vec<Figures>,
    pub compiler_time: Duration,
}

/// A context binary, and the files that wrap it.
pub(super) struct Package {
    pub binary: ContextBinary,
    /// One for each of the destination's files.
    pub artifacts: Vec<Packaged>,
}

#[derive(Clone)]
pub(super) struct Packaged {
    /// Where it lies until it is published, under the name that it will have.
    pub path: PathBuf,
    /// The manifest still lacks the verdict, and the names of the encodings, which depend on it.
    pub manifest: Manifest,
}

impl ContextBinary {
    /// No output has this name, since it has no extension.
    const FILE: &str = "context";

    pub fn compile(
        mut builder: Builder,
        mut plans: Vec<NamedPlan>,
        recipe: &Recipe,
        format: &dyn OutputFormat,
    ) -> Result<Self, BuildError> {
        let fingerprint = format.needs_unique_names().then(|| NamedPlan::fingerprint(&plans));
        if let Some(fingerprint) = fingerprint {
            for plan in &mut plans {
                plan.name = unique_name(&plan.name, fingerprint);
            }
        }
        let folder = TempDir::with_prefix("hexlift-")?;
        let began = Instant::now();
        let figures = builder.compile(plans)?;
        builder.save(&folder.path().join(Self::FILE))?;
        let compiler_time = began.elapsed();
        Ok(Self {
            folder,
            digest: OnceLock::new(),
            fingerprint,
            shares_weights: recipe.share_weights,
            figures,
            compiler_time,
        })
    }

    /// The name that a graph has in it.
    pub fn name_of(&self, graph: &str) -> String {
        self.fingerprint
            .map_or_else(|| graph.to_owned(), |fingerprint| unique_name(graph, fingerprint))
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join(Self::FILE)
    }

    pub fn bytes(&self) -> Result<Bytes> {
        Ok(map_file(&self.path())?)
    }

    /// Makes it a file at another path too, if possible without a copy.
    pub fn place_at(&self, path: &Path) -> Result<FileDigest> {
        if !path.exists() && fs_err::hard_link(self.path(), path).is_err() {
            fs_err::copy(self.path(), path)?;
        }
        self.digest.get_or_init(|| Ok(FileDigest::of_file(path)?)).clone()
    }
}

/// Packages one chip's graphs, whether they are whole models or partitions.
pub(super) struct Packager<'a> {
    pub driver: Driver<'a>,
    pub outline: &'a Outline,
    pub destination: &'a Destination,
    pub graphs: &'a [PlannedGraph],
}

/// The precisions of some graphs, the coarsest first.
pub(super) fn precisions<'a>(graphs: impl IntoIterator<Item = &'a PlannedGraph>) -> BTreeSet<Precision> {
    graphs
        .into_iter()
        .flat_map(|graph| graph.arithmetic.precisions.iter().copied())
        .collect()
}

impl Packager<'_> {
    pub fn package(&self, binary: ContextBinary) -> Result<Package> {
        let Destination {
            files, binary: beside, ..
        } = self.destination;
        let artifacts = files
            .iter()
            .map(|file| self.write(&binary, file, beside))
            .collect::<Result<_>>()?;
        Ok(Package { binary, artifacts })
    }

    /// Writes one file, and the binary under the name of `beside` unless the file embeds it.
    pub fn write(&self, binary: &ContextBinary, file: &OutputFile, beside: &Path) -> Result<Packaged> {
        let request = self.driver.request;
        let sdk = self.driver.toolchain.sdk()?;
        let soc = self.destination.soc;
        let in_folder = |path: &Path| binary.folder.path().join(path.file_name().unwrap_or_default());
        let graphs: Vec<_> = self
            .graphs
            .iter()
            .filter(|graph| file.models.contains(&graph.model))
            .collect();
        let record = |graph: &&PlannedGraph| Ok(graph.signature.record(request.models[graph.model].source.record()?));
        let records: Vec<GraphRecord> = graphs.iter().map(record).collect::<Result<_>>()?;
        let precisions: Vec<_> = precisions(graphs.iter().copied())
            .iter()
            .map(ToString::to_string)
            .collect();
        let target = TargetRecord {
            soc: soc.part.clone(),
            htp_arch: soc.htp_arch,
            precision: precisions.join("+"),
        };

        let split = self.outline.models[file.models.start].split.as_deref();
        let embedded_bytes = fs_err::metadata(binary.path())?.len() + split.map_or(0, |split| split.host_bytes());
        let mut binary_record = None;
        if !request.format.embeds(&request.options, embedded_bytes) {
            binary_record = Some(SourceRecord {
                file: file_name(beside),
                digest: binary.place_at(&in_folder(beside))?,
            });
        }
        let sources = graphs.iter().map(|graph| GraphSource {
            signature: request.models[graph.model].signature.as_ref(),
            encodings: &graph.signature.encodings,
        });
        let contents = Contents {
            sources: &Vec::from_iter(sources),
            binary,
            binary_beside: binary_record.as_ref().map(|record| record.file.as_str()),
            graphs: &records,
            split,
            soc,
            sdk,
            uses_fp16: target.uses_fp16(),
            options: &request.options,
        };
        let path = in_folder(&file.path);
        let digest = request.format.write(&contents, &path)?;

        let sdk = SdkRecord {
            version: sdk.version,
            build_id: sdk.build_id.clone(),
        };
        let mut manifest = Manifest::new(digest, sdk, target, records);
        manifest.binary = binary_record;
        self.outline.recipe.record_in(&mut manifest);
        for graph in graphs {
            let name = &graph.signature.name;
            if !graph.images.is_empty() {
                manifest.images.insert(name.clone(), graph.images.clone());
            }
            let feeds = &self.outline.models[graph.model].feeds;
            if !feeds.is_empty() {
                manifest.feeds.insert(name.clone(), feeds.clone());
            }
            if let Some(preprocessing) = request.preprocessing_of(graph.model) {
                manifest.preprocessing.insert(name.clone(), preprocessing);
            }
        }
        Ok(Packaged { path, manifest })
    }
}
