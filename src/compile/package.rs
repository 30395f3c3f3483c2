//! Wraps a context binary for its runtime, and writes its files in the folder where a build is staged.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    path::Path,
};

use hexlift_artifact::{
    FileDigest, GraphRecord, Hasher, Manifest, PendingFile, SdkRecord, SourceRecord, TargetRecord,
    epcontext::{self, Binary},
    pte,
};
use hexlift_diag::Result;
use hexlift_qnn::Estimate;
use hexlift_tensor::map_file;

use super::{
    Choices, CompileOptions, CompiledFile,
    build::Built,
    output::{Destination, Format, file_name},
};
use crate::toolchain::sdk::Sdk;

/// One chip's files, whole but not yet in place.
pub(super) struct Package {
    pub files: Vec<PendingFile>,
    pub reports: Vec<CompiledFile>,
}

impl Package {
    pub fn stage(
        built: Built,
        to: &Destination,
        graphs: &[GraphRecord],
        sdk: &Sdk,
        options: &CompileOptions,
    ) -> Result<Self> {
        let (binary, graphs_per_file) = (map_file(built.file.temporary_path())?, graphs.len() / to.files.len());
        let fits_inside = options.embed && graphs.len() == 1 && binary.len() as u64 <= epcontext::MAX_EMBEDDED_BYTES;
        let mut package = Self { files: Vec::new(), reports: Vec::new() };
        let mut kept = None;
        if to.format == Format::Binary || (to.format == Format::EpContext && !fits_inside) {
            kept = Some(SourceRecord {
                file: file_name(&to.binary),
                digest: FileDigest::of_file(built.file.temporary_path())?,
            });
            package.files.push(built.file);
        }
        let beside = kept.clone().filter(|_| to.format == Format::EpContext);
        let parts = graphs.chunks(graphs_per_file).zip(built.figures.chunks(graphs_per_file));
        for ((path, (graphs, figures)), arithmetic) in
            to.files.iter().zip(parts).zip(built.arithmetic.chunks(graphs_per_file))
        {
            let precisions: BTreeSet<_> = arithmetic.iter().flat_map(|it| &it.precisions).collect();
            let precision = precisions.iter().map(ToString::to_string).collect::<Vec<_>>().join("+");
            let target =
                TargetRecord { soc: to.soc.part.clone(), htp_arch: to.soc.htp_arch, precision: precision.clone() };
            let (mut encodings, mut recorded) = (Vec::new(), Vec::new());
            for (graph, arithmetic) in graphs.iter().zip(arithmetic) {
                let Some(contents) = &arithmetic.encodings else { continue };
                let beside = Manifest::encodings_path(path, graphs, graph);
                let file = PendingFile::with_contents(&beside, contents.to_json().as_bytes())?;
                recorded.push(SourceRecord {
                    file: file_name(&beside),
                    digest: FileDigest::of_file(file.temporary_path())?,
                });
                package.files.push(file);
                encodings.push(beside);
            }
            let digest = match to.format {
                Format::Binary => kept.clone().expect("the binary is the artifact").digest,
                Format::Pte(release) => {
                    let (shares_weights, uses_fp16, layout) =
                        (options.share_weights, target.uses_fp16(), release.layout());
                    let program =
                        pte::Program { binary: &binary, graphs, soc: to.soc, shares_weights, uses_fp16, layout };
                    package.write(path, |file| pte::write(file, program))?
                }
                Format::EpContext => {
                    let binary =
                        beside.as_ref().map_or(Binary::Embedded(binary.clone()), |it| Binary::Beside(it.file.clone()));
                    package.write(path, |file| file.write_all(&epcontext::write(&graphs[0], binary, &sdk.build_id)))?
                }
            };
            let mut manifest = Manifest::new(
                digest.clone(),
                SdkRecord { version: sdk.version, build_id: sdk.build_id.clone() },
                target,
                graphs.to_vec(),
            );
            (manifest.binary, manifest.encodings) = (beside.clone(), recorded);
            manifest.exact.extend(options.exact.iter().flatten().map(ToString::to_string));
            manifest.choices.extend(options.choices.rewrites.iter().map(|(choice, &on)| (choice.to_string(), on)));
            manifest.optimization_level = options.choices.optimization_level;
            let images = graphs.iter().zip(arithmetic).filter(|(_, it)| !it.images.is_empty());
            manifest.images.extend(images.map(|(graph, it)| (graph.name.clone(), it.images.clone())));
            let choices = options.tune.is_some().then(|| Choices::path_for(path));
            if let Some(beside) = &choices {
                package.files.push(PendingFile::with_contents(beside, options.choices.to_json().as_bytes())?);
            }
            package.files.push(manifest.stage_beside(path)?);
            let total = |figure: fn(Estimate) -> u64| figures.iter().map(|it| it.estimate.map(figure)).sum();
            package.reports.push(CompiledFile {
                path: path.clone(),
                binary: beside.is_some().then(|| to.binary.clone()),
                manifest: Manifest::path_for(path),
                soc: to.soc.part.clone(),
                precision,
                encodings,
                raised: arithmetic.iter().flat_map(|it| it.raised.clone()).collect(),
                graphs: graphs.iter().map(|graph| graph.name.clone()).collect(),
                bytes: digest.bytes,
                sha256: digest.sha256,
                estimated_us: total(|estimate| estimate.microseconds),
                uncosted_ops: total(|estimate| estimate.uncosted_ops),
                traffic: figures.iter().map(|it| it.traffic).sum(),
                choices,
            });
        }
        Ok(package)
    }

    fn write(
        &mut self,
        path: &Path,
        fill: impl FnOnce(&mut Hasher<&mut PendingFile>) -> io::Result<()>,
    ) -> io::Result<FileDigest> {
        let mut file = PendingFile::create(path)?;
        let mut hasher = Hasher::new(&mut file);
        fill(&mut hasher)?;
        let digest = hasher.finish();
        self.files.push(file);
        Ok(digest)
    }

    pub fn commit(self) -> Result<Vec<CompiledFile>> {
        self.files.into_iter().try_for_each(PendingFile::commit)?;
        Ok(self.reports)
    }
}
