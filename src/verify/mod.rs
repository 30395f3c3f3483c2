//! `verify`: compares an artifact on the emulator or a device with its model on the CPU.

mod compare;
mod generate;
mod judge;
mod labels;
mod layers;
mod metrics;
mod pairing;
mod partitions;
mod plan;
mod random;
mod reference;
mod replay;
mod samples;
mod scoring;
mod test_set;
mod tolerance;
mod verification;

use std::path::PathBuf;

use hexlift_diag::{Error, Result};
use hexlift_frontend::Frontend;

use self::replay::Replay;
use crate::{
    artifact::{Artifact, Interface},
    data::{Data, Sizes, Takes},
    event::Events,
    executor::Executor,
    remote::OnDevice,
    signatures,
    source::Source,
    stages::{EncodingsFile, ImageInput, ImportRequest, ImportedModel, Steps, specs_of},
    toolchain::Toolchain,
};

pub use self::{
    compare::{Metric, OutputCheck},
    layers::LayerCheck,
    metrics::{Confirmation, MetricCheck, ScoredOn},
    plan::PlanCheck,
    tolerance::Tolerance,
    verification::Verification,
};
pub(crate) use self::{
    generate::usual_sample,
    judge::Judge,
    layers::DebugBuild,
    metrics::shown_beside,
    plan::Plans,
    random::check_not_random,
    reference::Reference,
    samples::Samples,
    test_set::{Goal, TestSet, task_of, too_few},
};

/// What to compare.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// A context binary, `.pte`, EPContext model or DLC, made by any tool.
    pub artifact: PathBuf,
    /// The model that it should agree with, or its `.aimet` folder.
    pub model: PathBuf,
    /// The inputs to compare on. By default they are generated.
    pub data: Option<Data>,
    /// The graph or method to run, if the artifact has several. The default is `forward`.
    pub graph: Option<String>,
    /// How close the results must be.
    pub tolerance: Tolerance,
    /// The metrics that decide whether the outputs that they measure are close enough.
    pub metrics: Vec<hexlift_compiler::Metric>,
    /// A file with the true class of each sample.
    pub labels: Option<PathBuf>,
    /// The device to run on, in place of the emulator.
    pub device: Option<OnDevice>,
    /// Whether to compare the inner tensors too. The artifact must be hexlift's, and the model the one that it was made of.
    pub layers: bool,
}

impl VerifyOptions {
    /// Compares on generated inputs, with the default tolerance.
    pub fn new(artifact: impl Into<PathBuf>, model: impl Into<PathBuf>) -> Self {
        Self {
            artifact: artifact.into(),
            model: model.into(),
            data: None,
            graph: None,
            tolerance: Tolerance::default(),
            metrics: Vec::new(),
            labels: None,
            device: None,
            layers: false,
        }
    }
}

pub(crate) fn verify(toolchain: &Toolchain, options: &VerifyOptions) -> Result<Verification> {
    let source = Source::of(&options.model)?;
    // What is wrong with the model is told before anything slow is done.
    hexlift_frontend::open(&source.model)?;
    let choose = || Executor::choose(toolchain, &options.artifact, options.device.as_ref());
    let executor = choose()?;
    let artifact = Artifact::open(toolchain, &options.artifact)?;
    let graphs = executor.interfaces(&artifact, options.graph.as_deref())?;
    let subject = |own: usize| Subject {
        source: &source,
        artifact: &artifact,
        interface: &graphs[own],
        sizes: Interface::sizes(&graphs, own),
    };

    let frontend = |own: usize| signatures::open_for_graph(&source.model, graphs[own].name);
    let mut all = Vec::from_iter(verify_graph(toolchain, options, subject(0), frontend(0)?, executor)?);
    for own in 1..graphs.len() {
        all.extend(verify_graph(
            toolchain,
            options,
            subject(own),
            frontend(own)?,
            choose()?,
        )?);
    }
    Ok(all
        .into_iter()
        .reduce(Verification::with_model)
        .expect("each sample has a size"))
}

/// One method, or one size of it.
struct Subject<'a> {
    source: &'a Source,
    artifact: &'a Artifact,
    interface: &'a Interface<'a>,
    sizes: Option<Sizes>,
}

/// `None` if the data has no sample of its size.
fn verify_graph(
    toolchain: &Toolchain,
    options: &VerifyOptions,
    Subject {
        source,
        artifact,
        interface,
        sizes,
    }: Subject,
    mut frontend: Box<dyn Frontend>,
    executor: Executor,
) -> Result<Option<Verification>> {
    if let Some(edited) = replay::edited(toolchain, artifact, interface, source, &*frontend)? {
        frontend = edited;
    }

    let goal = Goal {
        metrics: &options.metrics,
        labels: options.labels.as_deref(),
    };

    // Only `--layers` cannot do without the plan. Otherwise the check against it is left out.
    let unless_needed = |error: Error| if options.layers { Err(error) } else { Ok(()) };
    let mut replayed = None;
    if options.layers || goal.is_set() || interface.host_graph.is_none() {
        let with_model = |replay: Replay| {
            let model = import(
                &*frontend,
                artifact,
                interface,
                &replay.model_name,
                replay.encodings.clone(),
            )?;
            Ok((replay, model))
        };
        match Replay::of(artifact, interface, source).and_then(with_model) {
            Ok(replay_and_model) => replayed = Some(replay_and_model),
            Err(error) => unless_needed(error)?,
        }
    }
    let (replay, mut model) = match replayed {
        Some((replay, model)) => (Some(replay), model),
        None => (
            None,
            import(&*frontend, artifact, interface, interface.name, Vec::new())?,
        ),
    };
    check_not_random(&*frontend, &model.whole, true)?;

    let data = options
        .data
        .as_ref()
        .map(|data| data.with_tokenizer_beside(&options.model));
    let data = data.as_ref().map(|data| artifact.data_for(toolchain, interface, data));
    model.keep_state(artifact.feeds(interface).state)?;
    model.sizes = sizes;
    // A metric needs its samples at every size, and labels go by their positions.
    let takes = if goal.is_set() { Takes::All } else { Takes::Own };
    let mut data = data
        .as_ref()
        .map(|data| model.data_for(toolchain, data, takes))
        .transpose()?;
    if let Some(data) = data.as_ref().filter(|_| model.sizes.is_some())
        && data.open(&Events::silent(), &specs_of(model.whole.inputs()))?.count() == 0
    {
        return Ok(None);
    }
    let mut steps = None;
    if let Some(data) = data.as_mut().filter(|_| !model.feeds.state.is_empty()) {
        let Steps { samples, sequence } = Steps::of(toolchain, &model, data)?;
        (*data, steps) = (Data::Samples(samples), Some(sequence));
    }
    let mut samples = Samples::new(toolchain, &model, data.as_ref(), goal)?;
    samples.steps = steps.unwrap_or(samples.steps);
    let ports = pairing::inputs(&samples.inputs[0], &interface.inputs)?.ports;
    let mut samples = samples.within(ports.into_iter().map(|port| interface.inputs[port].range));

    let mut graphs = Vec::new();
    if let Some(replay) = &replay {
        match replay.graphs(toolchain, &*frontend, &model, &mut samples) {
            Ok(replayed) => graphs = replayed,
            Err(error) => unless_needed(error)?,
        }
    }
    let cpu = model.cpu.clone();
    drop((frontend, model));

    let reference = Reference::compute(toolchain, &cpu, samples)?;
    let is_whole = replay.as_ref().is_some_and(Replay::is_whole);
    let program = if is_whole {
        graphs.first().map(|graph| &graph.program)
    } else {
        None
    };
    let judge = Judge {
        toolchain,
        interface,
        reference: &reference,
    };
    let plans = match program {
        Some(program) => Plans::Whole(program),
        None if goal.is_set() && options.device.is_none() => partitions::plans(&judge, &graphs)?,
        None => Plans::Unknown,
    };
    let mut verification = judge.verdict(executor, &plans, options.tolerance, artifact.precision(interface))?;

    if options.layers
        && let Some(replay) = &replay
    {
        let builds = graphs.iter().map(|graph| DebugBuild {
            toolchain,
            cpu: &cpu,
            samples: &graph.samples,
            program: &graph.program,
            soc: replay.soc,
            optimization_level: replay.recipe.choices.optimization_level,
            device: options.device.as_ref(),
        });
        layers::compare(builds.collect(), options.tolerance, &mut verification)?;
    } else if program.is_some() {
        verification.point_to_layers(&options.artifact, &options.model);
    }
    Ok(Some(verification))
}

/// Imports a model with the shapes and the forms of images that an artifact takes.
fn import(
    frontend: &dyn Frontend,
    artifact: &Artifact,
    interface: &Interface,
    name: &str,
    encodings: Vec<EncodingsFile>,
) -> Result<ImportedModel> {
    let allows_cpu = interface.host_graph.is_some();
    let forms = artifact.images(interface);
    let shapes = pairing::dynamic_shapes(&frontend.inputs(), &interface.inputs, &forms);
    let images: Vec<_> = forms
        .into_iter()
        .map(|(input, form)| ImageInput {
            input: Some(input),
            form,
        })
        .collect();
    ImportedModel::new(
        frontend,
        ImportRequest {
            name,
            shapes,
            images: &images,
            encodings,
            allows_cpu,
        },
    )
}
