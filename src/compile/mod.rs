//! `compile`: from ONNX files to verified artifacts.

mod build;
mod cache;
mod choices;
mod cure;
mod graph;
mod hybrid;
mod images;
pub(crate) mod lanes;
mod options;
mod output;
mod package;
mod prepare;
mod request;
mod trace;
mod trial;
mod tune;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    thread,
};

use hexlift_artifact::{FileDigest, GraphRecord};
use tempfile::TempDir;

use self::{
    build::{Builder, Built},
    graph::{Graph, GraphInterface},
    output::{Destination, Format},
    package::Package,
    request::{Request, check_options},
};
pub use self::{
    choices::Choices,
    options::{CompileOptions, Compiled, CompiledFile},
    tune::{TuneOptions, Tuning, TuningTrial},
};
pub(crate) use self::{
    options::{Survey, prefixed},
    output::file_name,
};
use crate::{
    Error, ErrorKind, Event, Finding, Precision, Result, Session, Verification, artifact::Artifact, place::Place,
    source::Source, verify::Expected,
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

impl Session {
    /// Compiles models with Qualcomm's compiler, and by default verifies the result on the emulator.
    ///
    /// Whatever can be checked is checked before the slow steps. No output is replaced until all are built.
    pub fn compile(&self, options: &CompileOptions) -> Result<Compiled> {
        check_options(options)?;
        let compile = || match &options.tune {
            Some(tune) => self.compile_tuned(options, tune),
            None => self.compile_cured(options),
        };
        match &options.report {
            Some(path) => self.write_report(path, options, compile()?),
            // A device's latencies are no part of the key.
            None if options.cache_bytes == 0 || options.tune.as_ref().is_some_and(|it| it.device.is_some()) => {
                compile()
            }
            None => self.through_cache(options, compile),
        }
    }

    fn compile_cured(&self, options: &CompileOptions) -> Result<Compiled> {
        let compiled = self.compile_as_asked(options)?;
        if compiled.passed() || options.exact.is_some() { Ok(compiled) } else { self.cure(options, compiled) }
    }

    /// A variant of a compile, into a folder that lasts as long as the first result does.
    fn compile_aside(
        &self,
        options: &CompileOptions,
        adjust: impl FnOnce(&mut CompileOptions),
    ) -> Result<(TempDir, Compiled)> {
        let folder = tempfile::tempdir()?;
        let name = options.output.as_deref().and_then(Path::file_name).unwrap_or("trial.bin".as_ref());
        let mut options = CompileOptions { output: Some(folder.path().join(name)), ..options.clone() };
        adjust(&mut options);
        self.compile_as_asked(&options).map(|compiled| (folder, compiled))
    }

    fn compile_as_asked(&self, options: &CompileOptions) -> Result<Compiled> {
        match self.compile_whole(options) {
            Err(error) if options.allow_cpu && hybrid::may_help(&error) => self.compile_hybrid(options),
            outcome => outcome,
        }
    }

    fn compile_whole(&self, options: &CompileOptions) -> Result<Compiled> {
        let request = Request::open(options)?;
        let imported = request.import(self, options)?;
        let Request { format, sources, models, graph_names: names, destinations } = request;
        drop(models);

        // The first worker loads Qualcomm's compiler while the graphs are rewritten.
        let (sdk, first) = (
            self.sdk()?,
            Builder::start(self, destinations[0].soc, options.share_weights, options.choices.optimization_level)?,
        );
        let mut graphs = vec![Vec::new(); destinations.len()];
        let (mut samples, mut rewrites, mut notes) = (Vec::new(), BTreeMap::new(), Vec::new());
        let mut surveys = Vec::new();
        for (index, (imported, name)) in imported.into_iter().zip(names).enumerate() {
            let prepared = imported
                .prepare(self, options, name, format, &destinations)
                .map_err(|error| options.blame_model(index, error))?;
            graphs.iter_mut().zip(prepared.graphs).for_each(|(of_chip, graph)| of_chip.push(graph));
            prepared.rewrites.into_iter().for_each(|(rewrite, count)| *rewrites.entry(rewrite).or_default() += count);
            notes.extend(options.blame_model(index, Error::new(ErrorKind::Refused, prepared.findings)).findings);
            samples.push(prepared.samples);
            surveys.push(prepared.survey);
        }
        let is_whole = graphs.iter().flatten().all(|graph: &Graph| graph.plan.refusals.is_empty());
        let reference = |(samples, source): (Option<_>, &Source)| Some(self.run_reference(&source.onnx, samples?));
        let expected = samples.into_iter().zip(&sources).filter(|_| is_whole).filter_map(reference);
        let expected = expected.collect::<Result<Vec<_>>>()?;

        let lanes = lanes::count(graphs[0].iter().map(Graph::weight_bytes).sum());
        let precisions: Vec<Vec<_>> =
            graphs.iter().map(|all| all.iter().map(|it| it.arithmetic.precisions[0]).collect()).collect();
        let interfaces: Vec<Vec<_>> = graphs.iter().map(|all| all.iter().map(Graph::interface).collect()).collect();
        let (built, digests) = thread::scope(|scope| {
            let digests = scope.spawn(|| {
                sources.iter().map(|it| Ok((FileDigest::of_file(&it.onnx)?, &it.onnx))).collect::<Result<Vec<_>>>()
            });
            let built = self.build_all(options, destinations.iter().zip(graphs).collect(), first, lanes);
            (built, digests.join().expect("hashing does not panic"))
        });
        let (mut built, digests) = (built?, digests?);
        let record = |(interface, (digest, path)): (GraphInterface, &(FileDigest, &PathBuf))| {
            interface.record(path, digest.clone())
        };
        let records: Vec<Vec<_>> =
            interfaces.into_iter().map(|all| all.into_iter().zip(&digests).map(record).collect()).collect();
        let twins = built.split_off(destinations.len());
        let package =
            |((built, destination), records): (_, &Vec<_>)| Package::stage(built, destination, records, sdk, options);
        let packages = built.into_iter().zip(&destinations).zip(&records).map(package).collect::<Result<Vec<_>>>()?;
        let outputs = packages.into_iter().map(Package::commit).collect::<Result<Vec<_>>>()?.concat();

        let verify_chip = |(index, destination): (usize, _)| {
            self.verify_built(destination, twins.get(index), (&records[index], &precisions[index]), &expected, options)
        };
        let verified = destinations.iter().enumerate().filter(|_| options.verify).collect();
        let verification =
            lanes::run(verified, lanes, verify_chip)?.into_iter().reduce(|all, chip| all.merge(chip, true));
        let mut findings = verification.as_ref().map(|it| it.findings.clone()).unwrap_or_default();
        findings.extend(notes.into_iter().chain(self.older_runtime_warning(format)?));
        findings.sort_by_key(|finding| finding.severity);
        let (sdk, exact) = (sdk.clone(), options.exact.clone().unwrap_or_default());
        Ok(Compiled {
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
        })
    }

    /// A binary for each destination, followed by an unshared twin of each if verification needs those.
    fn build_all(
        &self,
        options: &CompileOptions,
        chips: Vec<(&Destination, Vec<Graph>)>,
        first: Builder,
        lanes: usize,
    ) -> Result<Vec<Built>> {
        let twins = if options.share_weights && options.verify { chips.clone() } else { Vec::new() };
        let wanted =
            chips.into_iter().map(|it| (it, options.share_weights)).chain(twins.into_iter().map(|it| (it, false)));
        let mut first = Some(first);
        let job =
            |((destination, graphs), share_weights)| Job { destination, share_weights, graphs, started: first.take() };
        let jobs: Vec<Job> = wanted.map(job).collect();
        let build = |Job { destination, share_weights, graphs, started }| {
            let twin = if share_weights == options.share_weights { "" } else { "an unshared twin " };
            self.report(Event::Stage(&format!("Compiling {twin}for {}", destination.soc.part)));
            let builder = started.map_or_else(
                || Builder::start(self, destination.soc, share_weights, options.choices.optimization_level),
                Ok,
            )?;
            builder
                .build(graphs, &destination.binary, |index, error| options.blame_model(index, error))
                .map_err(|error| options.blame_soc(destination.soc, error))
        };
        lanes::run(jobs, lanes, build)
    }

    /// Runs each graph from the file that was written, so that the wrapping is checked too.
    fn verify_built(
        &self,
        destination: &Destination,
        twin: Option<&Built>,
        (records, precisions): (&[GraphRecord], &[Precision]),
        expected: &[Expected],
        options: &CompileOptions,
    ) -> Result<Verification> {
        let verify_graph = |(index, (record, expected)): (usize, (&GraphRecord, _))| {
            let path = twin.map_or(destination.file_of(index), |twin| twin.file.temporary_path());
            let artifact = Artifact::read(self, path, Some(records))?;
            let place = Place::Emulator(self);
            let interface = place.interface(&artifact, Some(&record.name))?;
            let mut verification = self.compare(place, &interface, expected, options.tolerance, precisions[index])?;
            verification.point_to_layers(destination.file_of(index), &options.models[index]);
            verification.unshared_twin = twin.is_some();
            let failed = Error::new(ErrorKind::Refused, verification.findings);
            verification.findings = options.blame_soc(destination.soc, options.blame_model(index, failed)).findings;
            Ok(verification)
        };
        let all = records.iter().zip(expected).enumerate().map(verify_graph).collect::<Result<Vec<_>>>()?;
        Ok(all.into_iter().reduce(|all, graph| all.merge(graph, false)).expect("there is a model"))
    }

    fn older_runtime_warning(&self, format: Format) -> Result<Option<Finding>> {
        let (Format::Pte(release), ours) = (format, self.sdk()?.version) else { return Ok(None) };
        Ok(release.usual_sdk().filter(|&usual| usual < ours).map(|usual| {
            let message = format!(
                "ExecuTorch {release} usually comes with QAIRT {usual}, which cannot load a context made by {ours}"
            );
            let fix =
                format!("Ship the libraries of QAIRT {ours} or newer in the app, or pass the app's SDK with --sdk.");
            Finding::warning("context-newer-than-runtime", message, fix)
        }))
    }
}
