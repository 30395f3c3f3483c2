//! `compile`: from ONNX files to verified artifacts.

mod build;
mod cache;
mod choices;
mod cure;
mod graph;
mod holdout;
mod hybrid;
mod images;
mod options;
mod output;
mod package;
mod prepare;
mod preprocessing;
mod publish;
mod request;
mod staged;
mod trace;
mod trial;
mod tune;

use std::{collections::BTreeMap, path::PathBuf, thread};

use hexlift_artifact::{FileDigest, GraphRecord};
use hexlift_compiler::Precision;
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};

use self::{
    build::{Builder, Built},
    graph::{Graph, GraphInterface},
    output::{Destination, Format, failed_path},
    package::Package,
    request::{Request, check_options},
    staged::{Staged, say_where_kept},
};
use crate::{
    artifact::Artifact,
    event::Event,
    executor::Executor,
    parallel, report,
    source::Source,
    toolchain::Toolchain,
    verify::{self, Expected, Verification},
};

pub(crate) use self::{build::build_context, cache::program_stamps, trial::try_plan};
pub use self::{
    choices::Choices,
    options::{CompileOptions, Compiled, CompiledFile},
    tune::{TuneOptions, Tuning, TuningTrial},
};
pub(crate) use self::{
    options::{Survey, prefixed},
    output::file_name,
};

/// A chip for which Qualcomm's compiler simulates the time.
const TIMED_CHIP: &str = "QCS9100";

/// One run of Qualcomm's compiler.
struct Job<'a> {
    destination: &'a Destination,
    share_weights: bool,
    graphs: Vec<Graph>,
    started: Option<Builder>,
}

/// What was built for one chip, and is to be verified.
struct ChipBuild<'a> {
    staged: &'a Destination,
    requested: &'a Destination,
    /// The same graphs with no weights shared, if the emulator needs that.
    twin: Option<&'a Built>,
    records: &'a [GraphRecord],
    precisions: &'a [Precision],
}

pub(crate) fn compile(toolchain: &Toolchain, options: &CompileOptions) -> Result<Compiled> {
    check_options(options)?;
    let options = &preprocessing::settle(options)?;
    let request = Request::open(options)?;
    request.check_outputs(options)?;
    let model_files: Vec<PathBuf> = request.files().into_iter().chain(&options.encodings).cloned().collect();
    let format = request.format;
    drop(request);
    // A search, or a model that needs the CPU, would come to a mistyped path only after its first builds.
    if options.verify {
        options.data.iter().try_for_each(|data| data.files().map(drop))?;
    }

    let build = || match &options.tune {
        Some(tune) => tune::compile_tuned(toolchain, options, tune),
        None => compile_cured(toolchain, options),
    };
    // A device's latencies are no part of the cache's key.
    let tunes_on_device = options.tune.as_ref().is_some_and(|tune| tune.device.is_some());
    let finished = if let Some(path) = &options.report {
        let staged = build()?;
        let mut finished = staged.finish(options)?;
        let page = report::report_page(toolchain, options, &finished.compiled, &staged.compiled.outputs)?;
        finished.files.insert(path.clone(), page.into());
        finished.compiled.report = Some(path.clone());
        finished
    } else if options.cache_bytes == 0 || tunes_on_device {
        build()?.finish(options)?
    } else {
        cache::through_cache(toolchain, options, &model_files, || build()?.finish(options))?
    };
    finished.publish(format, &model_files)
}

fn compile_cured(toolchain: &Toolchain, options: &CompileOptions) -> Result<Staged> {
    let staged = compile_as_asked(toolchain, options)?;
    if staged.compiled.passed() || options.exact.is_some() {
        Ok(staged)
    } else {
        cure::cure(toolchain, options, staged)
    }
}

fn compile_as_asked(toolchain: &Toolchain, options: &CompileOptions) -> Result<Staged> {
    match compile_whole(toolchain, options) {
        Err(error) if options.allow_cpu && hybrid::may_help(&error) => hybrid::compile_hybrid(toolchain, options),
        outcome => outcome,
    }
}

fn compile_whole(toolchain: &Toolchain, options: &CompileOptions) -> Result<Staged> {
    let request = Request::open(options)?;
    let imported = request.import(toolchain, options)?;
    let Request { format, sources, models, graph_names: names, destinations: requested } = request;
    drop(models);
    let folder = Staged::new_folder()?;
    let destinations: Vec<_> = requested.iter().map(|destination| destination.within(folder.path())).collect();

    // The first worker loads Qualcomm's compiler while the graphs are rewritten.
    let (sdk, first) = (
        toolchain.sdk()?,
        Builder::start(
            toolchain,
            destinations[0].soc,
            options.share_weights,
            options.choices.optimization_level,
            options.deadline,
        )?,
    );
    let mut graphs = vec![Vec::new(); destinations.len()];
    let (mut samples, mut rewrites, mut notes) = (Vec::new(), BTreeMap::new(), Vec::new());
    let mut surveys = Vec::new();
    for (index, (imported, name)) in imported.into_iter().zip(names).enumerate() {
        let mut prepared = imported
            .prepare(toolchain, options, name, format, &destinations)
            .map_err(|error| options.blame_model(index, error))?;
        say_where_kept(&mut prepared.findings, requested.iter().map(|chip| chip.file_of(index)));
        graphs.iter_mut().zip(prepared.graphs).for_each(|(of_chip, graph)| of_chip.push(graph));
        prepared.rewrites.into_iter().for_each(|(rewrite, count)| *rewrites.entry(rewrite).or_default() += count);
        notes.extend(options.blame_model(index, Error::new(ErrorKind::Refused, prepared.findings)).findings);
        samples.push(prepared.samples);
        surveys.push(prepared.survey);
    }
    let is_whole = graphs.iter().flatten().all(|graph: &Graph| graph.plan.refusals.is_empty());
    let reference =
        |(samples, source): (Option<_>, &Source)| Some(verify::run_reference(toolchain, &source.onnx, samples?));
    let expected = samples.into_iter().zip(&sources).filter(|_| is_whole).filter_map(reference);
    let expected = expected.collect::<Result<Vec<_>>>()?;

    let lanes = parallel::count(graphs[0].iter().map(Graph::weight_bytes).sum());
    let precisions: Vec<Vec<_>> =
        graphs.iter().map(|all| all.iter().map(|it| it.arithmetic.precisions[0]).collect()).collect();
    let interfaces: Vec<Vec<_>> = graphs.iter().map(|all| all.iter().map(Graph::interface).collect()).collect();
    let (built, digests) = thread::scope(|scope| {
        let digests = scope.spawn(|| {
            sources.iter().map(|it| Ok((FileDigest::of_file(&it.onnx)?, &it.onnx))).collect::<Result<Vec<_>>>()
        });
        let built = build_all(toolchain, options, destinations.iter().zip(graphs).collect(), first, lanes);
        (built, digests.join().expect("hashing does not panic"))
    });
    let (mut built, digests) = (built?, digests?);
    let record =
        |(interface, (digest, path)): (GraphInterface, &(FileDigest, &PathBuf))| interface.record(path, digest.clone());
    let records: Vec<Vec<_>> =
        interfaces.into_iter().map(|all| all.into_iter().zip(&digests).map(record).collect()).collect();
    let twins = built.split_off(destinations.len());
    let package =
        |((built, destination), records): (_, &Vec<_>)| Package::stage(built, destination, records, sdk, options);
    let packages = built.into_iter().zip(&destinations).zip(&records).map(package).collect::<Result<Vec<_>>>()?;
    let outputs = packages.into_iter().map(Package::commit).collect::<Result<Vec<_>>>()?.concat();

    let verify_chip = |(index, staged): (usize, _)| {
        let chip = ChipBuild {
            staged,
            requested: &requested[index],
            twin: twins.get(index),
            records: &records[index],
            precisions: &precisions[index],
        };
        verify_built(toolchain, &chip, &expected, options)
    };
    let verified = destinations.iter().enumerate().filter(|_| options.verify).collect();
    let verification =
        parallel::run(verified, lanes, verify_chip)?.into_iter().reduce(|all, chip| all.merge(chip, true));
    let mut findings = verification.as_ref().map(|it| it.findings.clone()).unwrap_or_default();
    findings.extend(notes.into_iter().chain(older_runtime_warning(toolchain, format)?));
    findings.sort_by_key(|finding| finding.severity);
    let (sdk, exact) = (sdk.clone(), options.exact.clone().unwrap_or_default());
    let compiled = Compiled {
        outputs,
        verification,
        sdk,
        rewrites,
        exact,
        cpu_nodes: Vec::new(),
        findings,
        tuning: None,
        report: None,
        cached: false,
        surveys,
    };
    Ok(Staged { folder, compiled })
}

/// A binary for each destination, followed by an unshared twin of each if verification needs those.
fn build_all(
    toolchain: &Toolchain,
    options: &CompileOptions,
    chips: Vec<(&Destination, Vec<Graph>)>,
    first: Builder,
    lanes: usize,
) -> Result<Vec<Built>> {
    let twins = if options.share_weights && options.verify { chips.clone() } else { Vec::new() };
    let wanted = chips.into_iter().map(|it| (it, options.share_weights)).chain(twins.into_iter().map(|it| (it, false)));
    let mut first = Some(first);
    let job =
        |((destination, graphs), share_weights)| Job { destination, share_weights, graphs, started: first.take() };
    let jobs: Vec<Job> = wanted.map(job).collect();
    let build = |Job { destination, share_weights, graphs, started }| {
        let twin = if share_weights == options.share_weights { "" } else { "an unshared twin " };
        toolchain.report(Event::Stage(&format!("Compiling {twin}for {}", destination.soc.part)));
        let builder = started.map_or_else(
            || {
                Builder::start(
                    toolchain,
                    destination.soc,
                    share_weights,
                    options.choices.optimization_level,
                    options.deadline,
                )
            },
            Ok,
        )?;
        builder
            .build(graphs, &destination.binary, |index, error| options.blame_model(index, error))
            .map_err(|error| options.blame_soc(destination.soc, error))
    };
    parallel::run(jobs, lanes, build)
}

/// Runs each graph from the file that was written, so that the wrapping is checked too.
fn verify_built(
    toolchain: &Toolchain,
    chip: &ChipBuild,
    expected: &[Expected],
    options: &CompileOptions,
) -> Result<Verification> {
    let &ChipBuild { staged, requested, twin, records, precisions } = chip;
    let verify_graph = |(index, (record, expected)): (usize, (&GraphRecord, _))| {
        let path = twin.map_or(staged.file_of(index), |twin| twin.file.temporary_path());
        let artifact = Artifact::read(toolchain, path, Some(records))?;
        let executor = Executor::Emulator(toolchain);
        let interface = executor.interface(&artifact, Some(&record.name))?;
        let mut verification =
            verify::compare(toolchain, executor, &interface, expected, options.tolerance, precisions[index])?;
        verification.point_to_layers(&failed_path(requested.file_of(index)), &options.models[index]);
        verification.unshared_twin = twin.is_some();
        let failed = Error::new(ErrorKind::Refused, verification.findings);
        verification.findings = options.blame_soc(staged.soc, options.blame_model(index, failed)).findings;
        Ok(verification)
    };
    let all = records.iter().zip(expected).enumerate().map(verify_graph).collect::<Result<Vec<_>>>()?;
    Ok(all.into_iter().reduce(|all, graph| all.merge(graph, false)).expect("there is a model"))
}

fn older_runtime_warning(toolchain: &Toolchain, format: Format) -> Result<Option<Finding>> {
    let (Format::Pte(release), ours) = (format, toolchain.sdk()?.version) else { return Ok(None) };
    Ok(release.usual_sdk().filter(|&usual| usual < ours).map(|usual| {
        let message = format!(
            "ExecuTorch {release} usually comes with QAIRT {usual}, which cannot load a context made by {ours}"
        );
        let fix = format!("Ship the libraries of QAIRT {ours} or newer in the app, or pass the app's SDK with --sdk.");
        Finding::warning(Code::ContextNewerThanRuntime, message, fix)
    }))
}
