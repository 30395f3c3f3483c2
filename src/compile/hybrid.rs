//! `--allow-cpu`: compiles the partitions of a model into one context, and writes the rest around them.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use hexlift_artifact::{
    FileDigest, Manifest, PendingFile, SourceRecord,
    epcontext::{self, Binary},
};
use hexlift_diag::{Code, Error, ErrorKind, Result};
use hexlift_frontend::onnx::{InputShapes, Split};
use hexlift_onnx::{Model, proto};
use hexlift_runtime::TensorSpec;
use hexlift_tensor::map_file;

use super::{
    Choices, CompileOptions, CompiledFile,
    holdout::Holdout,
    output::{Destination, Format, file_name},
    package::Package,
    staged::{Staged, say_where_kept},
};
use crate::{
    data::{Data, Dataset, write_npz},
    event::Event,
    source::Source,
    toolchain::{
        Reference, Toolchain,
        worker::protocol::{Job, Reply},
    },
    verify::{self, PlanCheck, Tolerance, VerifyOptions},
};

/// How many calibration samples are verified on.
const MOST_VERIFIED: usize = 4;

/// Whether an error is about nodes, which the CPU could take.
pub(super) fn may_help(error: &Error) -> bool {
    let is_about_verifying = |code: Code| matches!(code, Code::ModelRandom | Code::VerificationNeedsData);
    error.kind == ErrorKind::Refused
        && error.findings.iter().any(|finding| finding.node.is_some() && !is_about_verifying(finding.code))
}

/// The nodes that an error is about, with the reason. For an input or output, those that read or write it.
fn blamed(error: &Error, split: &Split) -> Vec<(String, String)> {
    let nodes = || split.partitions.iter().flat_map(|partition| &partition.graph.nodes);
    let mut blamed = Vec::new();
    for finding in error.findings.iter().filter(|_| may_help(error)) {
        let Some(name) = &finding.node else { continue };
        let is_node = nodes().any(|node| node.label() == name);
        let touches = |node: &proto::Node| node.reads().contains(&&**name) || node.outputs.contains(name);
        let at_fault = nodes().filter(|node| if is_node { node.label() == name } else { touches(node) });
        blamed.extend(at_fault.map(|node| (node.label().to_owned(), finding.reason().to_owned())));
    }
    blamed
}

fn check_settings(options: &CompileOptions, source: &Source) -> Result<()> {
    let settings = &options.quantize;
    let names_layers = source.encodings.is_some() || !options.encodings.is_empty() || !settings.layers.is_empty();
    if names_layers || settings.quantized_io || options.target_snr_db.is_some() {
        return Err(Error::bad_input(
            Code::Usage,
            "a model that needs the CPU cannot take encodings, --layer-precision, --target-snr or --quantized-io",
            "Quantize it with --precision and --calibration alone, or cut it before the nodes that need the CPU.",
        ));
    }
    Ok(())
}

pub(super) fn compile_hybrid(toolchain: &Toolchain, options: &CompileOptions) -> Result<Staged> {
    let source = Source::of(&options.models[0])?;
    check_settings(options, &source)?;
    let model = Model::load(&source.onnx)?;
    let mut forced = HashMap::new();
    let mut split = split_model(toolchain, &model, &options.shapes, &forced)?;
    let ports = inputs_of(&split.frame);
    let calibration = options.calibration.first().map(|data| data.open(&toolchain.events, &ports)).transpose()?;
    let holdout = calibration.map(|dataset| Holdout::of(&dataset, MOST_VERIFIED, options));
    let data = match (options.data.first(), &holdout) {
        _ if !options.verify => None,
        (Some(data), _) => Some(Data::Samples(data.load(&toolchain.events, &ports)?)),
        (None, Some(holdout)) => Some(Data::Samples(holdout.verification.all()?)),
        (None, None) => None,
    };
    let verified_on = data.as_ref().map(|data| data.open(&toolchain.events, &ports)).transpose()?;
    let datasets = [holdout.as_ref().map(|it| &it.calibration), verified_on.as_ref()];

    // What lowering or Qualcomm's compiler refuses is only found out by trying.
    let scratch = tempfile::tempdir()?;
    let Staged { folder: _contexts, mut compiled } = loop {
        let counts = (split.partitions.len(), split.cpu_nodes.len());
        toolchain.report(Event::Stage(&format!(
            "Compiling {} partition(s), with {} node(s) on the CPU",
            counts.0, counts.1
        )));
        match compile_partitions(toolchain, &split, &source.onnx, options, datasets, scratch.path()) {
            Ok(staged) => break staged,
            Err(error) => {
                let before = forced.len();
                forced.extend(blamed(&error, &split));
                if forced.len() == before {
                    return Err(error);
                }
                split = split_model(toolchain, &model, &options.shapes, &forced)?;
            }
        }
    };

    let folder = Staged::new_folder()?;
    let requested = Destination::plan(options, Format::EpContext, &[String::new()]);
    let destinations: Vec<_> = requested.iter().map(|destination| destination.within(folder.path())).collect();
    let whole = SourceRecord { file: file_name(&source.onnx), digest: FileDigest::of_file(&source.onnx)? };
    let wrap = |(context, to)| package(&split.frame, context, to, &whole, options.embed);
    let packages = compiled.outputs.drain(..).zip(&destinations).map(wrap).collect::<Result<Vec<_>>>()?;
    compiled.outputs = packages.into_iter().map(Package::commit).collect::<Result<Vec<_>>>()?.concat();
    compiled.cpu_nodes = split.cpu_nodes;
    // What was found of the partitions names files that are gone.
    let plan = compiled.verification.take().map(|partitions| partitions.plan).unwrap_or_default();
    compiled.findings.retain(|finding| !finding.is_error());

    for (file, to) in compiled.outputs.iter().zip(&destinations).filter(|_| options.verify) {
        let asked = VerifyOptions::new(&file.path, &source.onnx);
        let mut verification =
            verify::verify(toolchain, &VerifyOptions { data: data.clone(), tolerance: options.tolerance, ..asked })?;
        verification.calibration_inputs = options.data.is_empty() && holdout.as_ref().is_some_and(|it| it.overlaps);
        let is_of_chip = |check: &&PlanCheck| check.soc == verification.outputs[0].soc;
        verification.add_plan_checks(plan.iter().filter(is_of_chip).cloned().collect());
        let failed = Error::new(ErrorKind::Refused, verification.findings.clone());
        compiled.findings.extend(options.blame_soc(to.soc, failed).findings);
        compiled.verification =
            compiled.verification.take().into_iter().chain([verification]).reduce(|all, chip| all.merge(chip, true));
    }
    say_where_kept(&mut compiled.findings, requested.iter().map(|chip| chip.file_of(0)));
    compiled.findings.sort_by_key(|finding| finding.severity);
    Ok(Staged { folder, compiled })
}

fn split_model(
    toolchain: &Toolchain,
    model: &Model,
    shapes: &InputShapes,
    forced: &HashMap<String, String>,
) -> Result<Split> {
    let mut worker = toolchain.start_worker(&Job::Infer { library: toolchain.reference_library()?.into() })?;
    let split = Split::of(model, shapes, forced, |alone| {
        worker.send(&bytes::Bytes::from(alone.to_bytes()));
        match worker.receive()? {
            Reply::Types(types) => Ok(types.map(|all| {
                all.into_iter().map(|(name, dtype, shape)| proto::ValueInfo::tensor(&name, dtype, shape)).collect()
            })),
            other => Err(other.unexpected()),
        }
    })?;
    if split.partitions.is_empty() {
        let reasons = split.cpu_nodes.iter().map(|it| format!("`{}` ({}): {}", it.name, it.op_type, it.reason));
        let mut error = Error::refused(
            Code::OpUnsupported,
            "no part of the model can run on the NPU",
            "Run it on the CPU as it is.",
        );
        error.findings[0].evidence.extend(reasons.take(10));
        return Err(error);
    }
    Ok(split)
}

fn compile_partitions(
    toolchain: &Toolchain,
    split: &Split,
    whole: &Path,
    options: &CompileOptions,
    [calibration, verified_on]: [Option<&Dataset>; 2],
    scratch: &Path,
) -> Result<Staged> {
    // ONNX Runtime wants the names of the graphs in one process to differ.
    let stem = whole.file_stem().unwrap_or_default().to_string_lossy();
    let models: Vec<_> = (1..=split.partitions.len()).map(|at| scratch.join(format!("{stem}_part{at}.onnx"))).collect();
    models.iter().zip(&split.partitions).try_for_each(|(path, partition)| fs_err::write(path, partition.to_bytes()))?;
    let data_of = |dataset: Option<&Dataset>| match dataset {
        Some(dataset) => partition_data(toolchain, split, whole, dataset, scratch),
        None => Ok(Vec::new()),
    };
    let calibration = data_of(calibration)?;
    let inner = CompileOptions {
        models,
        output: Some("context.bin".into()),
        embed: true,
        shapes: InputShapes::default(),
        // With data of its own, a compile holds no more samples out.
        data: if verified_on.is_some() { data_of(verified_on)? } else { calibration.clone() },
        calibration,
        // Each partition is held to its plan. Only the whole model has to be close to the CPU's.
        verify: verified_on.is_some(),
        tolerance: Tolerance { error: Some(f64::INFINITY), mismatches: Some(1.0), ..Tolerance::default() },
        ..options.clone()
    };
    super::compile_whole(&toolchain.without_progress()?, &inner)
}

/// For each partition, a folder with the inputs that it gets when the CPU runs the whole model on these samples.
fn partition_data(
    toolchain: &Toolchain,
    split: &Split,
    whole: &Path,
    dataset: &Dataset,
    scratch: &Path,
) -> Result<Vec<Data>> {
    let frame = &split.frame.graph;
    let is_inner = |name: &&String| frame.inputs.iter().chain(&frame.outputs).all(|it| it.name != **name);
    let inner = frame.value_infos.iter().map(|it| &it.name).filter(is_inner).cloned().collect();
    let mut reference = Reference::start(toolchain, whole, inner)?;
    let folder = |_| Ok(tempfile::tempdir_in(scratch)?.keep());
    let folders = split.partitions.iter().map(folder).collect::<Result<Vec<PathBuf>>>()?;
    for index in 0..dataset.count() {
        let sample = dataset.get(index)?;
        let values: HashMap<_, _> = reference.run(&sample)?.into_iter().chain(sample).collect();
        for (partition, folder) in split.partitions.iter().zip(&folders) {
            let inputs = partition.graph.inputs.iter().map(|it| (it.name.clone(), values[&it.name].clone()));
            write_npz(&folder.join(format!("sample {index}.npz")), &[inputs.collect()])?;
        }
    }
    Ok(folders.into_iter().map(Data::Path).collect())
}

fn inputs_of(frame: &Model) -> Vec<TensorSpec> {
    let port = |it: &proto::ValueInfo| Some(TensorSpec::new(it.name.clone(), it.fixed_type()?));
    frame.graph.inputs.iter().filter_map(port).collect()
}

/// Puts calls of a context's graphs in the places of the frame's partitions.
fn package(
    frame: &Model,
    context: CompiledFile,
    to: &Destination,
    whole: &SourceRecord,
    embed: bool,
) -> Result<Package> {
    let mut manifest =
        Manifest::read_beside(&context.path)?.ok_or_else(|| Error::internal("a context has no manifest"))?;
    manifest.encodings.clear();
    let (binary, own_bytes) = (map_file(&context.path)?, frame.to_bytes().len() as u64);
    if own_bytes > epcontext::MAX_EMBEDDED_BYTES {
        let message = "the weights that stay on the CPU are over ONNX's limit of 2 GiB";
        return Err(Error::refused(Code::TensorTooLarge, message, "Cut the model before the nodes that read them."));
    }
    let mut files = Vec::new();
    let mut binary = Some(if embed && own_bytes + context.bytes <= epcontext::MAX_EMBEDDED_BYTES {
        Binary::Embedded(binary)
    } else {
        files.push(PendingFile::with_contents(&to.binary, &binary)?);
        manifest.binary = Some(SourceRecord { file: file_name(&to.binary), digest: manifest.artifact.clone() });
        Binary::Beside(file_name(&to.binary))
    });

    let mut model = frame.clone();
    let calls = model.graph.nodes.iter_mut().filter(|node| node.op_type == Split::PARTITION);
    for (call, graph) in calls.zip(&mut manifest.graphs) {
        let [inputs, outputs] =
            [&call.inputs, &call.outputs].map(|names| Vec::from_iter(names.iter().map(String::as_str)));
        *call = epcontext::node(&graph.name, [&inputs, &outputs], binary.take(), &manifest.sdk.build_id);
        graph.source = whole.clone();
        if model.opsets.iter().all(|opset| opset.domain != call.domain) {
            model.opsets.push(proto::Opset { domain: call.domain.clone(), version: 1 });
        }
    }
    // Before version 4, weights had to be listed as inputs too.
    model.ir_version = model.ir_version.max(4);
    let (path, file) = (to.files[0].clone(), PendingFile::with_contents(&to.files[0], &model.to_bytes())?);
    manifest.artifact = FileDigest::of_file(file.temporary_path())?;
    files.push(file);
    let choices = context.choices.as_ref().map(|_| Choices::path_for(&path));
    for (from, to) in context.choices.iter().zip(&choices) {
        files.push(PendingFile::with_contents(to, &map_file(from)?)?);
    }
    files.push(manifest.stage_beside(&path)?);
    let report = CompiledFile {
        binary: manifest.binary.map(|_| to.binary.clone()),
        manifest: Manifest::path_for(&path),
        path,
        encodings: Vec::new(),
        choices,
        bytes: manifest.artifact.bytes,
        sha256: manifest.artifact.sha256,
        ..context
    };
    Ok(Package { files, reports: vec![report] })
}
