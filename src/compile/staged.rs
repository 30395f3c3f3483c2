//! A build in a folder of its own, where it is verified. Its verdict then decides the names of its files.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use hexlift_artifact::{BuildVerdict, FileDigest, Manifest, epcontext};
use hexlift_diag::{Error, Finding, Result};
use hexlift_tensor::map_file;
use tempfile::TempDir;

use super::{
    Choices, CompileOptions, Compiled, CompiledFile,
    output::{binary_beside, failed_path, file_name, requested_path},
    preprocessing,
    publish::Finished,
};

/// No other run knows the folder, so what is verified there is this build's own bytes.
pub(super) struct Staged {
    pub folder: TempDir,
    /// Its outputs' paths are in the folder.
    pub compiled: Compiled,
}

impl Staged {
    pub fn new_folder() -> Result<TempDir> {
        Ok(TempDir::with_prefix("hexlift-")?)
    }

    /// Completes the manifests, and gives each file the path that the verdict earns it.
    pub fn finish(&self, options: &CompileOptions) -> Result<Finished> {
        let verdict = self.compiled.verdict();
        let requested = requested_path(options);
        let by_model: Vec<_> = (0..options.models.len()).map(|model| preprocessing::recorded(options, model)).collect();
        // Each chip has a graph for each model in order, or several for the only model.
        let mut of_next_graph = by_model.iter().cycle();

        let (mut outputs, mut files) = (Vec::new(), BTreeMap::new());
        for staged in &self.compiled.outputs {
            let mut manifest =
                Manifest::read_beside(&staged.path)?.ok_or_else(|| Error::internal("a build has no manifest"))?;
            manifest.verdict = Some(verdict);
            for (graph, preprocessing) in manifest.graphs.iter().zip(&mut of_next_graph) {
                if let Some(preprocessing) = preprocessing {
                    manifest.preprocessing.insert(graph.name.clone(), preprocessing.clone());
                }
            }
            let mut output = staged.clone();
            for path in output.paths() {
                *path = requested.with_file_name(path.file_name().unwrap_or_default());
            }
            let mut artifact = map_file(&staged.path)?;
            if verdict == BuildVerdict::Failed {
                artifact = rename_as_failed(&mut output, &mut manifest, artifact)?;
            }
            for (from, to) in side_files(staged).zip(side_files(&output)) {
                files.insert(to.clone(), map_file(from)?);
            }
            files.insert(output.path.clone(), artifact);
            files.insert(output.manifest.clone(), manifest.to_json().into());
            outputs.push(output);
        }
        Ok(Finished { compiled: Compiled { outputs, ..self.compiled.clone() }, files })
    }
}

fn side_files(output: &CompiledFile) -> impl Iterator<Item = &PathBuf> {
    output.binary.iter().chain(&output.encodings).chain(&output.choices)
}

/// Returns the artifact's contents, which change if they name a binary beside it.
fn rename_as_failed(output: &mut CompiledFile, manifest: &mut Manifest, artifact: Bytes) -> Result<Bytes> {
    let path = failed_path(&output.path);
    for (encodings, record) in output.encodings.iter_mut().zip(&mut manifest.encodings) {
        record.file = record.file.replacen(&file_name(&output.path), &file_name(&path), 1);
        encodings.set_file_name(&record.file);
    }
    if let Some(choices) = &mut output.choices {
        *choices = Choices::path_for(&path);
    }
    output.manifest = Manifest::path_for(&path);
    output.path = path;

    let (Some(binary), Some(record)) = (&mut output.binary, &mut manifest.binary) else { return Ok(artifact) };
    // Models that shared a binary get a copy each, so that each can be removed by itself.
    *binary = binary_beside(&output.path);
    record.file = file_name(binary);
    let artifact = epcontext::rename_binary(artifact, &record.file)?;
    manifest.artifact = FileDigest::of_bytes(&artifact);
    output.bytes = manifest.artifact.bytes;
    output.sha256.clone_from(&manifest.artifact.sha256);
    Ok(artifact.into())
}

/// Adds to the fix of each error the names that these outputs get because of it.
pub(super) fn say_where_kept<'a>(findings: &mut [Finding], requested: impl Iterator<Item = &'a Path>) {
    let names: Vec<_> = requested.map(|path| format!("`{}`", failed_path(path).display())).collect();
    for error in findings.iter_mut().filter(|finding| finding.is_error()) {
        error.fix += &format!(" The build is kept as {}.", names.join(" and "));
    }
}
