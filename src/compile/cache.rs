//! Keeps the results of compiles, by everything that they depend on.

use std::{
    collections::BTreeMap,
    env, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use blake3::{Hash, Hasher};
use bytes::Bytes;
use hexlift_compiler::ExactForm;
use hexlift_diag::{Finding, Result};
use hexlift_frontend::onnx::CpuNode;
use hexlift_tensor::map_file;
use serde::{Deserialize, Serialize};

use super::{CompileOptions, Compiled, CompiledFile, Tuning, output::requested_path, publish::Finished};
use crate::{
    cache::{Cache, hash},
    data::Data,
    event::Event,
    toolchain::Toolchain,
    verify::Verification,
};

/// The first part of an entry. The others are the files, in the order of [`CompiledFile::paths`].
#[derive(Serialize, Deserialize)]
struct Record {
    outputs: Vec<CompiledFile>,
    verification: Option<Verification>,
    rewrites: BTreeMap<String, usize>,
    exact: Vec<ExactForm>,
    cpu_nodes: Vec<CpuNode>,
    findings: Vec<Finding>,
    tuning: Option<Tuning>,
}

/// Tells that a file was changed or replaced, without reading it.
fn stamp(path: &Path) -> io::Result<(u64, SystemTime)> {
    fs_err::metadata(path).and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

fn stamps(files: &[Vec<PathBuf>]) -> Vec<Option<(u64, SystemTime)>> {
    files.iter().flatten().map(|file| stamp(file).ok()).collect()
}

/// Of the programs that make a build. Two builds of one version of hexlift can give different results.
pub(crate) fn program_stamps(toolchain: &Toolchain) -> Result<[(u64, SystemTime); 3]> {
    let worker = which::which(&toolchain.settings.worker_program).map_err(io::Error::other)?;
    Ok([stamp(&env::current_exe()?)?, stamp(&worker)?, stamp(&toolchain.sdk()?.backend_library())?])
}

/// A cache that fails only costs time. What is wrong with the request is left for the compile to say.
pub(super) fn through_cache(
    toolchain: &Toolchain,
    options: &CompileOptions,
    model_files: &[PathBuf],
    compile: impl FnOnce() -> Result<Finished>,
) -> Result<Finished> {
    let Ok(files) = files_read(options, model_files) else { return compile() };
    let before = stamps(&files);
    let Ok(key) = key_of(toolchain, options, &files) else { return compile() };
    if let Some(finished) = Cache::in_home(&toolchain.settings.home)
        .get(key)
        .and_then(|parts| restore(toolchain, options, &parts).transpose())
    {
        return finished;
    }
    let finished = compile()?;
    // A failure's advice names paths, and a file that changed meanwhile is not the one in the key.
    let is_unchanged = || stamps(&files) == before || key_of(toolchain, options, &files).is_ok_and(|now| now == key);
    let is_keepable = finished.compiled.passed() && is_unchanged();
    if is_keepable && let Err(error) = keep(toolchain, key, &finished, options.cache_bytes) {
        toolchain.report(Event::Log(&format!("The result is not cached: {error}")));
    }
    Ok(finished)
}

/// The files of the models, and then those of each set of data.
fn files_read(options: &CompileOptions, model_files: &[PathBuf]) -> Result<Vec<Vec<PathBuf>>> {
    let of_data = options.calibration.iter().chain(&options.data).map(Data::files);
    [Ok(model_files.to_vec())].into_iter().chain(of_data).collect()
}

fn key_of(toolchain: &Toolchain, options: &CompileOptions, files: &[Vec<PathBuf>]) -> Result<Hash> {
    // All but the folders of the output and the data, so that an option that is added cannot be forgotten.
    let output = requested_path(options).file_name().map(PathBuf::from);
    let mut options = CompileOptions { output, cache_bytes: 0, ..options.clone() };
    let mut hasher = Hasher::new();
    for data in options.calibration.iter_mut().chain(&mut options.data) {
        match data {
            Data::Path(path) | Data::Overriding(path, _) | Data::Images(path, _) => path.clear(),
            Data::Samples(samples) => {
                samples.iter().flatten().for_each(|(_, it)| _ = hasher.update(hash(&it.to_bytes()).as_bytes()));
            }
        }
    }
    if let [only] = &mut options.models[..] {
        // Messages name the models' paths only if there are several.
        *only = only.file_name().unwrap_or_default().into();
    }
    let (sdk, programs) = (toolchain.sdk()?, program_stamps(toolchain)?);
    let names: Vec<_> = files.iter().map(|set| Vec::from_iter(set.iter().map(|file| file.file_name()))).collect();
    hasher.update(
        format!("{:?}", (&options, &sdk.build_id, programs, names, &toolchain.settings.disabled_workarounds))
            .as_bytes(),
    );
    for file in files.iter().flatten() {
        hasher.update(hash(&map_file(file)?).as_bytes());
    }
    Ok(hasher.finalize())
}

fn keep(toolchain: &Toolchain, key: Hash, finished: &Finished, most_bytes: u64) -> io::Result<()> {
    let Compiled { mut outputs, verification, rewrites, exact, cpu_nodes, findings, tuning, .. } =
        finished.compiled.clone();
    let mut parts = vec![Bytes::new()];
    for output in &mut outputs {
        parts.extend(output.paths().map(|path| finished.files[path].clone()));
    }
    let rewrites = rewrites.into_iter().map(|(name, count)| (name.to_owned(), count)).collect();
    let (record, mut encoded) =
        (Record { outputs, verification, rewrites, exact, cpu_nodes, findings, tuning }, Vec::new());
    ciborium::into_writer(&record, &mut encoded).map_err(io::Error::other)?;
    parts[0] = encoded.into();
    Cache::in_home(&toolchain.settings.home).put(key, &parts, most_bytes)
}

fn restore(toolchain: &Toolchain, options: &CompileOptions, parts: &[Bytes]) -> Result<Option<Finished>> {
    let record = parts.first().and_then(|first| ciborium::from_reader(&first[..]).ok());
    let Some(Record { mut outputs, verification, rewrites, exact, cpu_nodes, findings, tuning }) = record else {
        return Ok(None);
    };
    let (requested, mut files) = (requested_path(options), BTreeMap::new());
    for (path, contents) in outputs.iter_mut().flat_map(CompiledFile::paths).zip(&parts[1..]) {
        *path = requested.with_file_name(path.file_name().unwrap_or_default());
        files.insert(path.clone(), contents.clone());
    }
    toolchain.report(Event::Notice("Nothing has changed, so the result is taken from the cache"));
    let names = hexlift_compiler::rewrite_names().into_iter();
    let rewrites = names.filter_map(|name| Some((name, *rewrites.get(name)?))).collect();
    let (sdk, surveys) = (toolchain.sdk()?.clone(), Vec::new());
    let compiled = Compiled {
        outputs,
        verification,
        sdk,
        rewrites,
        exact,
        cpu_nodes,
        findings,
        tuning,
        report: None,
        cached: true,
        surveys,
    };
    Ok(Some(Finished { compiled, files }))
}
