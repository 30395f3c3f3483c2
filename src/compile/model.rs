//! A model that is imported and checked, with its data. Every build of it starts from here.

use std::sync::{Arc, Mutex, PoisonError};

use hexlift_artifact::Feeds;
use hexlift_compiler::{Precision, Rounding};
use hexlift_diag::{Code, Error, Result};
use hexlift_frontend::{Frontend, Split};

use super::{
    auto::Material,
    driver::Driver,
    edits,
    holdout::Holdout,
    quantize::{Calibration, Graph, check_has_fp16},
    share::Division,
    sizes, state,
};
use crate::{
    data::{Data, Dataset, Takes},
    event::Event,
    stages::{
        BuildError, CpuReference, EncodingsFile, ImportRequest, ImportedGraph, ImportedModel, Recipe, Steps, specs_of,
    },
    toolchain::Toolchain,
    verify::{Reference, Samples, check_not_random},
};

/// How many calibration samples a model of several partitions or sizes is verified on.
const MOST_HELD_OUT: usize = 4;

/// A clone of a model is cheap, and keeps the weights in memory.
#[derive(Clone)]
pub(super) struct Model {
    /// The whole model, or its partitions.
    pub graphs: Vec<Graph>,
    pub split: Option<Arc<Split>>,
    /// `None` if no build of it will be verified.
    pub references: Option<Arc<References>>,
    pub division: Arc<Division>,
    pub feeds: Feeds,
}

/// Runs a model on the CPU once for each set of samples, however many builds are judged on it.
pub(super) struct References {
    pub cpu: CpuReference,
    /// The samples have no inputs yet if those are held out of the calibration data, which a later stage does.
    pub samples: Samples,
    computed: Mutex<Vec<Arc<Reference>>>,
}

impl References {
    pub fn get(&self, toolchain: &Toolchain, samples: Samples) -> Result<Arc<Reference>> {
        let mut computed = self.computed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = computed.iter().find(|known| known.samples.inputs == samples.inputs) {
            return Ok(known.clone());
        }
        let reference = Arc::new(Reference::compute(toolchain, &self.cpu, samples)?);
        computed.push(reference.clone());
        Ok(reference)
    }
}

fn usage(message: impl Into<String>, fix: &str) -> Error {
    Error::bad_input(Code::Usage, message, fix)
}

/// The front end of a model that is edited is replaced.
pub(super) fn import_all(
    driver: Driver,
    frontends: &mut [Box<dyn Frontend>],
    recipe: &Recipe,
) -> Result<Vec<ImportedModel>, BuildError> {
    let options = &driver.request.options;
    let all_inputs: Vec<_> = frontends.iter().flat_map(|frontend| frontend.inputs()).collect();
    let shapes = |name: &str, frontend: &dyn Frontend| recipe.shapes_for(name, &frontend.inputs(), &all_inputs);
    for (index, (frontend, requested)) in frontends.iter_mut().zip(&driver.request.models).enumerate() {
        if let Some(edits) = recipe.edits.get(&requested.name) {
            *frontend = edits::apply(driver, requested, edits, &shapes(&requested.name, &**frontend))
                .map_err(|error| BuildError::of_model(index, error))?;
        }
    }

    let inputs = frontends.iter().flat_map(|frontend| frontend.inputs());
    let names: Vec<_> = inputs.map(|input| input.name).collect();
    let mut named_images = recipe.images.iter().filter_map(|image| image.input.as_ref());
    if let Some(name) = named_images.find(|name| !names.contains(name)) {
        let fix = format!("Name one of: {}.", names.join(", "));
        return Err(usage(format!("--image-input names `{name}`, which is no input"), &fix).into());
    }

    let mut models = Vec::new();
    for (index, (frontend, requested)) in frontends.iter().zip(&driver.request.models).enumerate() {
        let import = || {
            let request = ImportRequest {
                name: &requested.name,
                shapes: shapes(&requested.name, &**frontend),
                images: &recipe.images,
                encodings: requested
                    .encodings
                    .iter()
                    .map(|path| EncodingsFile::load(path))
                    .collect::<Result<_>>()?,
                allows_cpu: options.allow_cpu,
            };
            let mut model = ImportedModel::new(&**frontend, request)?;
            if let Some(edits) = recipe.edits.get(&requested.name) {
                model.feeds.counts = edits::count_limits(edits);
                edits::announce(driver, edits, &**frontend, &model);
            }
            if options.verify || !options.allow_cpu {
                check_not_random(&**frontend, &model.whole, options.allow_cpu)?;
            }
            check_settings(&model, recipe, requested.calibration.is_some())?;
            Ok(model)
        };
        models.push(import().map_err(|error| BuildError::of_model(index, error))?);
    }

    state::link(&recipe.state, frontends, &mut models)?;
    sizes::introduce(driver.request, &mut models)?;

    if !recipe.images.is_empty() && models.iter().all(|model| model.image_forms().is_empty()) {
        let message = "--image-input finds no float input with four axes and up to four channels";
        return Err(usage(
            message,
            "Name the input, as in --image-input pixels=nhwc, or leave it out.",
        )
        .into());
    }
    // Without a precision for all layers, a partition that has no quantized layer stays in fp16.
    let may_keep_fp16 = options.allow_cpu && recipe.quantize.precision.is_none_or(|all| all == Precision::Fp16);
    if !recipe.exact.is_empty() && !may_keep_fp16 && models.iter().all(|model| is_quantized(model, recipe)) {
        let message = "--exact applies only in fp16, since fixed point takes these functions from tables";
        return Err(usage(message, "Leave it out. In fixed point, --target-snr adds bits.").into());
    }
    for (name, form) in models.iter().flat_map(ImportedModel::image_forms) {
        driver
            .toolchain
            .report(Event::Notice(&format!("The app passes `{name}` {form}")));
    }
    Ok(models)
}

fn is_quantized(model: &ImportedModel, recipe: &Recipe) -> bool {
    model.has_encodings() || ImportedGraph::asks_for_fixed_point(&recipe.quantize)
}

/// Refuses the settings that contradict each other, or the model.
fn check_settings(model: &ImportedModel, recipe: &Recipe, has_calibration: bool) -> Result<()> {
    let settings = &recipe.quantize;
    let has_encodings = model.has_encodings();
    let has_target = recipe.target_snr_db.is_some();
    let tunes_quantization =
        has_calibration || has_target || settings.quantized_io || settings.rounding != Rounding::Nearest;
    if has_encodings && settings.precision == Some(Precision::Fp16) {
        let message = "the model comes with encodings, so it cannot be compiled in fp16";
        return Err(usage(message, "Leave out --precision, or pass the float model alone."));
    }
    if tunes_quantization && !is_quantized(model, recipe) {
        let message = "--calibration, --target-snr, --rounding and --quantized-io apply only to a quantized model";
        return Err(usage(message, "Add --precision w8a8, w8a16 or w4a16."));
    }
    if has_encodings && has_target {
        let message = "--target-snr chooses encodings, and those that are given are kept";
        return Err(usage(
            message,
            "Pass the float model alone, with --precision and --calibration.",
        ));
    }
    if settings.equalize && (has_encodings || !has_calibration) {
        let message = "--equalize changes weights and ranges, so it needs a float model and --calibration";
        return Err(usage(
            message,
            "Leave it out. A file that hexlift saved repeats it by itself.",
        ));
    }
    if has_target && !has_calibration {
        let message = "--target-snr needs data to measure the ratio on";
        return Err(Error::bad_input(
            Code::CalibrationMissing,
            message,
            "Add --calibration.",
        ));
    }
    Ok(())
}

impl Model {
    /// Reads or generates the samples, so that what is wrong with them is known before any slow step.
    pub fn new(driver: Driver, index: usize, model: &ImportedModel, recipe: &Recipe) -> Result<Self> {
        let toolchain = driver.toolchain;
        let requested = &driver.request.models[index];
        let goal = driver.request.options.goal();
        let auto = driver.request.options.auto.as_ref();
        // A metric needs its samples at every size, and labels go by their positions.
        let takes = if goal.is_set() || auto.is_some() {
            Takes::All
        } else {
            Takes::OwnOrOthers
        };
        let mut calibration = requested
            .calibration
            .as_ref()
            .map(|data| model.data_for(toolchain, data, Takes::Calibration))
            .transpose()?;
        let mut data = requested
            .data
            .as_ref()
            .map(|data| model.data_for(toolchain, data, takes))
            .transpose()?;
        let mut steps = None;
        if !model.feeds.state.is_empty() {
            for (data, calibrates) in [(&mut calibration, true), (&mut data, false)] {
                let Some(given) = data else { continue };
                let rolled_out = Steps::of(toolchain, model, given)?;
                let adds_steps = calibrates && goal.labels.is_none();
                *given = Data::Samples(if adds_steps {
                    rolled_out.for_calibration()
                } else {
                    rolled_out.samples
                });
                steps = Some(rolled_out.sequence);
            }
        }
        let division = Division::of(toolchain, model, data.as_ref().or(calibration.as_ref()));
        if model.split.is_some() && recipe.quantize.quantized_io {
            let message = "--quantized-io cannot apply to a model that needs the CPU, whose nodes take and give floats";
            return Err(usage(
                message,
                "Leave it out, or cut the model before the nodes that need the CPU.",
            ));
        }
        if model.split.is_some() && recipe.target_snr_db.is_some() && !driver.verifies {
            let message =
                "--target-snr needs verification on a model that needs the CPU, since only that runs it whole";
            return Err(usage(message, "Leave out --no-verify."));
        }
        let check_chips_have_fp16 = || {
            let fix = "Quantize it, with --precision w8a16 and --calibration.";
            driver
                .destinations
                .iter()
                .try_for_each(|destination| check_has_fp16(destination.soc, fix))
        };
        if !is_quantized(model, recipe) {
            check_chips_have_fp16()?;
        }

        let can_be_built = model.split.is_some() || model.whole.refusals.is_empty();
        let keeps_back = data.is_none() && auto.is_none();
        let mut samples = if !(driver.request.needs_samples() && can_be_built) {
            None
        } else if let (Some(options), Some(all)) = (auto, &calibration) {
            let material = Material::new(driver, options, model, all, data.as_ref())?;
            calibration = Some(material.calibration);
            Some(material.samples)
        } else if keeps_back && let Some(calibration) = &calibration {
            Some(Samples::to_hold_out(toolchain, model, calibration, goal)?)
        } else {
            Some(Samples::new(toolchain, model, data.as_ref(), goal)?)
        };

        if let Some((samples, steps)) = samples.as_mut().zip(steps) {
            samples.steps = steps;
        }

        let graphs = model.graphs(&recipe.quantize, calibration.is_some())?;
        if graphs.iter().any(|graph| graph.setup.is_none()) {
            check_chips_have_fp16()?;
        }
        let calibrations = match (calibration, &model.split) {
            (None, _) => vec![None; graphs.len()],
            (Some(data), None) if model.sizes.is_none() => {
                let gives_samples = keeps_back && samples.is_some();
                vec![Some(Calibration {
                    data: Arc::new(data),
                    keeps_back,
                    gives_samples,
                    most_kept_back: None,
                })]
            }
            // All partitions, and all sizes, have to keep back the same samples.
            (Some(data), split) => {
                let specs = specs_of(model.whole.inputs());
                let holdout = Holdout::of(
                    &data.open(&toolchain.events, &specs)?,
                    MOST_HELD_OUT,
                    keeps_back,
                    goal.is_set(),
                );
                if keeps_back && let Some(samples) = &mut samples {
                    holdout.read()?.put_in(samples);
                }
                if split.is_some() {
                    calibration_of_partitions(toolchain, &model.cpu, &graphs, &holdout.calibration)?
                } else {
                    vec![Some(Calibration {
                        data: Arc::new(data.clone()),
                        keeps_back,
                        gives_samples: false,
                        most_kept_back: Some(MOST_HELD_OUT),
                    })]
                }
            }
        };
        if model.split.is_some() {
            samples = samples.map(|samples| samples.with_partitions(&graphs));
        }

        let references = |samples| References {
            cpu: model.cpu.clone(),
            samples,
            computed: Mutex::default(),
        };
        Ok(Self {
            graphs: graphs
                .into_iter()
                .zip(calibrations)
                .map(|(graph, data)| Graph::new(graph, data))
                .collect(),
            split: model.split.clone(),
            division: Arc::new(division),
            feeds: model.feeds.clone(),
            references: samples.map(references).map(Arc::new),
        })
    }
}

/// For each partition, the inputs that it gets when the CPU runs the whole model on these samples.
fn calibration_of_partitions(
    toolchain: &Toolchain,
    cpu: &CpuReference,
    partitions: &[ImportedGraph],
    dataset: &Dataset,
) -> Result<Vec<Option<Calibration>>> {
    let names = |graph: &ImportedGraph| Vec::from_iter(graph.imported.inputs().into_iter().map(|port| port.name));
    let input_names: Vec<_> = partitions.iter().map(names).collect();
    let mut run = cpu.load(toolchain, input_names.concat())?;
    let mut by_partition = vec![Vec::new(); partitions.len()];
    for index in 0..dataset.count() {
        let values = run(&dataset.get(index)?)?;
        for (samples, names) in by_partition.iter_mut().zip(&input_names) {
            samples.push(values.pick_inputs(names));
        }
    }
    // Samples were held out of the whole model's data already.
    let calibration = |samples| {
        Some(Calibration {
            data: Arc::new(Data::Samples(samples)),
            keeps_back: false,
            gives_samples: false,
            most_kept_back: None,
        })
    };
    Ok(by_partition.into_iter().map(calibration).collect())
}
