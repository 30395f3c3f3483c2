//! What a compile reads and where it writes, checked before any slow step.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use hexlift_artifact::{FileKind, Manifest, Preprocessing, check_is_not_read, sized_name};
use hexlift_compiler::{PassOptions, Precision, Target};
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_frontend::{Frontend, Signature};
use hexlift_target::Soc;

use super::{
    CompileOptions, auto,
    cache::Stamp,
    earlier, edits,
    format::{self, OutputFormat},
    output::{self, Destination, Unnamed},
    repair, sizes,
};
use crate::{
    data::Data,
    signatures,
    source::{Source, file_name},
    stages::{BuildError, EncodingsFile, ImageInput, Recipe},
    toolchain::Toolchain,
};

pub(super) struct Request {
    /// The options, with every step of preprocessing named in them and in their data.
    pub options: CompileOptions,
    /// The recipe that the policies start from.
    pub recipe: Recipe,
    pub format: &'static dyn OutputFormat,
    pub models: Vec<RequestedModel>,
    pub destinations: Vec<Destination>,
}

#[derive(Clone)]
pub(super) struct RequestedModel {
    /// The name of its graph.
    pub name: String,
    /// What the user called it.
    pub path: PathBuf,
    /// The positions of all of its sizes among the request's models, the smallest first. Most have only their own.
    pub sizes: Range<usize>,
    pub source: Arc<Source>,
    /// What its file says of how an app calls it.
    pub signature: Option<Signature>,
    /// The state of its files when they were opened, which is before the cache hashes them.
    pub stamps: BTreeMap<PathBuf, Stamp>,
    /// One file for the model, or one for each of its partitions.
    pub encodings: Vec<PathBuf>,
    /// The files that its front end reads besides its own.
    pub other_files: Vec<PathBuf>,
    pub calibration: Option<Data>,
    pub data: Option<Data>,
}

/// One of a file's models, as it was parsed.
struct OpenedModel<'a> {
    path: &'a PathBuf,
    source: Arc<Source>,
    stamps: BTreeMap<PathBuf, Stamp>,
    frontend: Box<dyn Frontend>,
    /// Its position among the file's models, and their number.
    position: usize,
    count: usize,
}

impl<'a> OpenedModel<'a> {
    fn all(paths: &'a [PathBuf]) -> Result<Vec<Self>> {
        let stamped = |path: &PathBuf| Some((path.clone(), Stamp::of(path).ok()?));
        let mut all = Vec::new();
        for path in paths {
            let source = Arc::new(Source::of(path)?);
            let own_stamp = stamped(&source.model);
            let frontends = hexlift_frontend::open(&source.model)?;
            let count = frontends.len();
            for (position, frontend) in frontends.into_iter().enumerate() {
                let stamps = frontend
                    .other_files()
                    .iter()
                    .filter_map(stamped)
                    .chain(own_stamp.clone())
                    .collect();
                let source = source.clone();
                all.push(Self {
                    path,
                    source,
                    stamps,
                    frontend,
                    position,
                    count,
                });
            }
        }
        Ok(all)
    }

    fn unnamed(&self) -> Unnamed<'a> {
        Unnamed {
            path: self.path,
            key: signatures::key_of(&*self.frontend),
            has_siblings: self.count > 1,
        }
    }
}

fn usage<T>(message: impl Into<String>, fix: &str) -> Result<T> {
    Err(Error::bad_input(Code::Usage, message, fix))
}

impl Request {
    /// Also returns the parsed models. They hold the weights, so they are apart from the request, which outlives them.
    pub fn open(toolchain: &Toolchain, options: &CompileOptions) -> Result<(Self, Vec<Box<dyn Frontend>>)> {
        check_options(options)?;
        let options = earlier::with_preprocessing(options)?;
        let format = format::choose(&output::requested_path(&options), &options)?;
        let opened = OpenedModel::all(&options.models)?;
        let data = for_each_model("--input", &options.data, opened.len())?;
        let calibration = for_each_model("--calibration", &options.calibration, opened.len())?;
        let names = output::model_names(&Vec::from_iter(opened.iter().map(OpenedModel::unnamed)), format);

        let mut recipe = first_recipe(toolchain, &options)?;
        let mut models = Vec::new();
        let mut frontends = Vec::new();
        for (index, (name, opened)) in names.iter().zip(opened).enumerate() {
            let OpenedModel {
                path,
                source,
                stamps,
                frontend,
                position,
                ..
            } = opened;
            let (inputs, other_files, signature) = (frontend.inputs(), frontend.other_files(), frontend.signature());
            frontends.push(frontend);

            let sizes = sizes::combinations(&options, &inputs)?;
            let with_tokenizer = |data: &Data| data.with_tokenizer_beside(path);
            let model = RequestedModel {
                name: name.clone(),
                path: path.clone(),
                sizes: models.len()..models.len() + sizes.len(),
                encodings: Vec::from_iter(source.encodings.clone()),
                source,
                signature,
                stamps,
                other_files,
                calibration: calibration[index].as_ref().map(with_tokenizer),
                data: data[index].as_ref().map(with_tokenizer),
            };
            let from_data = |data| sizes::from_data(toolchain, &options, &inputs, data);
            let found = model.data.as_ref().map(from_data).transpose()?.unwrap_or_default();
            recipe.shapes.extend(found.shapes);
            for mut dims in sizes {
                let name = if model.sizes.len() > 1 {
                    sized_name(name, &dims)
                } else {
                    name.clone()
                };
                dims.extend(found.dims.clone());
                if !dims.is_empty() {
                    recipe.dims_of_models.insert(name.clone(), dims);
                }
                models.push(RequestedModel { name, ..model.clone() });
            }
            while frontends.len() < models.len() {
                frontends.push(hexlift_frontend::open(&model.source.model)?.swap_remove(position));
            }
        }
        // A symbol that no model has is left for the import to report.
        for (symbol, sizes) in &options.sizes {
            if recipe.dims_of_models.values().all(|dims| !dims.contains_key(symbol)) {
                recipe.dims.extend(sizes.first().map(|&size| (symbol.clone(), size)));
            }
        }
        assign_encodings(&options, &mut models, &mut recipe)?;
        recipe.edits = edits::by_model(&options, &models)?;

        let names: Vec<_> = models.iter().map(|model| model.name.clone()).collect();
        let destinations = Destination::all(&options, format, &names);
        let request = Self {
            options,
            recipe,
            format,
            models,
            destinations,
        };
        request.check_outputs()?;
        Ok((request, frontends))
    }

    /// The files of the models and of their encodings.
    pub fn files_read(&self) -> Vec<&PathBuf> {
        let mut files = Vec::new();
        for model in &self.models {
            files.push(&model.source.model);
            files.extend(model.other_files.iter().chain(&model.encodings));
        }
        files
    }

    /// Whether any build will be judged: the final one, those that a search weighs, or the trials on a device.
    pub fn needs_samples(&self) -> bool {
        self.options.verify || self.options.auto.is_some() || self.options.tunes_on_device()
    }

    /// How a model's images are prepared for calibration, or else for verification, or else were asked to be.
    pub fn preprocessing_of(&self, model: usize) -> Option<Preprocessing> {
        let RequestedModel { calibration, data, .. } = &self.models[model];
        let asked = &self.options.preprocessing;
        match calibration.iter().chain(data).find(|data| data.has_images()) {
            Some(data) => Some(data.preprocessing_over(Preprocessing::default())),
            None if asked.is_empty() => None,
            None => Some(asked.applied_to(Preprocessing::default())),
        }
    }

    /// With several models or chips, says which one a finding is about.
    pub fn located(&self, mut finding: Finding, model: Option<usize>, soc: Option<&Soc>) -> Finding {
        if let Some(model) = model
            && self.models.len() > 1
        {
            let RequestedModel { name, path, sizes, .. } = &self.models[model];
            finding = finding.at(if sizes.len() > 1 {
                format!("`{name}`")
            } else {
                format!("`{}`", path.display())
            });
        }
        if let Some(soc) = soc
            && self.options.socs.len() > 1
        {
            finding = finding.at(&soc.part);
        }
        finding
    }

    pub fn locate(&self, BuildError { kind, soc, faults }: BuildError) -> Error {
        Error::new(
            kind,
            faults
                .into_iter()
                .map(|fault| self.located(fault.finding, fault.model, soc)),
        )
    }

    /// Fails unless the outputs can be written without harm. What only the build decides is checked as it is published.
    fn check_outputs(&self) -> Result<()> {
        let read = self.files_read();
        for Destination { files, binary, .. } in &self.destinations {
            for file in files {
                check_is_not_read(&file.path, &read)?;
                self.format.kind().check_replaceable(&file.path)?;
                FileKind::OwnJson.check_replaceable(&Manifest::path_for(&file.path))?;
            }
            if !self.format.embeds(&self.options, 0) {
                FileKind::ContextBinary.check_replaceable(binary)?;
            }
        }
        self.options
            .report
            .iter()
            .try_for_each(|page| FileKind::Html.check_replaceable(page))
    }
}

fn check_options(options: &CompileOptions) -> Result<()> {
    let is_page = |path: &Path| {
        let extension = path.extension().unwrap_or(OsStr::new(""));
        extension.eq_ignore_ascii_case("html") || extension.eq_ignore_ascii_case("htm")
    };
    if options.models.is_empty() || options.socs.is_empty() {
        return usage("no model or no chip is named", "Name one or more of each.");
    }
    if let Some(report) = options.report.as_deref().filter(|path| !is_page(path)) {
        return usage(
            format!("the report `{}` is a web page", report.display()),
            "End its name in .html.",
        );
    }
    if options.auto.is_some() {
        auto::check_options(options)?;
    }
    let settings = &options.quantize;
    let mut precisions = settings
        .precision
        .iter()
        .chain(settings.layers.iter().map(|(_, own)| own));
    if settings.block_size.is_some() && !precisions.any(|precision| *precision == Precision::W4A16) {
        return usage(
            "--block-size applies only to w4a16",
            "Ask for that with --precision or --layer-precision, or leave it out.",
        );
    }
    if !options.keep_on_cpu.is_empty() && !options.allow_cpu {
        return usage(
            "--keep-on-cpu needs --allow-cpu",
            "Add it, and name the output as in -o model_npu.onnx.",
        );
    }
    if options.share_weights && !options.has_several_graphs() {
        return usage(
            "--share-weights needs two or more models",
            "Name the models together, or leave it out.",
        );
    }
    if options
        .choices
        .optimization_level
        .is_some_and(|level| !(1..=3).contains(&level))
    {
        return usage(
            "the optimization level is not 1, 2 or 3",
            "Correct it in the file of choices.",
        );
    }
    Ok(())
}

/// Spreads the values of a flag that is given once for all models, or once for each.
fn for_each_model<T: Clone>(flag: &str, values: &[T], models: usize) -> Result<Vec<Option<T>>> {
    if values.len() > 1 && values.len() != models {
        let message = format!(
            "{flag} is given {} times, and the number of models is {models}",
            values.len()
        );
        return usage(message, "Give it once for all models, or once for each in their order.");
    }
    Ok((0..models)
        .map(|model| values.get(model).or(values.first()).cloned())
        .collect())
}

/// Gives each model its files of encodings, and takes over from their builds what they depend on.
fn assign_encodings(options: &CompileOptions, models: &mut [RequestedModel], recipe: &mut Recipe) -> Result<()> {
    // The files that a build of several sizes saved have their graphs' names.
    let saved_for = |model: &RequestedModel| {
        let is_own = |file: &&PathBuf| {
            [".", "_part"]
                .iter()
                .any(|end| file_name(file).contains(&format!("{}{end}", model.name)))
        };
        Vec::from_iter(options.encodings.iter().filter(is_own).cloned())
    };
    let has_sizes = models.len() > options.models.len();
    let given: Vec<_> = if has_sizes && models.iter().all(|model| !saved_for(model).is_empty()) {
        models.iter().map(|model| Some(saved_for(model))).collect()
    } else {
        let by_file = for_each_model("--encodings", &encodings_by_model(options), options.models.len())?;
        let families = models.chunk_by(|first, second| first.sizes == second.sizes);
        families
            .zip(by_file)
            .flat_map(|(family, files)| vec![files; family.len()])
            .collect()
    };
    for (model, given) in models.iter_mut().zip(given) {
        if let Some(files) = given {
            model.encodings = files;
        }
        if options.allow_cpu
            && let Some(placement) = model.encodings.first().and_then(|file| earlier::placement(file))
        {
            recipe.partitioned.insert(model.name.clone(), placement);
        }
        for (remedy, nodes) in model
            .encodings
            .iter()
            .filter_map(|file| earlier::repairs(file))
            .flatten()
        {
            recipe.choices.repairs.entry(remedy).or_default().extend(nodes);
        }
    }
    Ok(())
}

/// Groups the files that were saved for the partitions of one model.
fn encodings_by_model(options: &CompileOptions) -> Vec<Vec<PathBuf>> {
    let is_same_model = |first: &PathBuf, second: &PathBuf| {
        options.allow_cpu && (options.models.len() == 1 || EncodingsFile::are_of_one_model(first, second))
    };
    options.encodings.chunk_by(is_same_model).map(<[_]>::to_vec).collect()
}

fn first_recipe(toolchain: &Toolchain, options: &CompileOptions) -> Result<Recipe> {
    let images = options.images.iter().map(|(input, form)| ImageInput {
        input: input.clone(),
        form: form.clone(),
    });
    let mut recipe = Recipe {
        shapes: options.shapes.shapes.clone(),
        dims: options.shapes.dims.clone(),
        dims_of_models: BTreeMap::new(),
        state: options.state.clone(),
        edits: BTreeMap::new(),
        images: images.collect(),
        partitioned: BTreeMap::new(),
        quantize: options.quantize.clone(),
        target_snr_db: options.target_snr_db,
        exact: options.exact.clone().unwrap_or_default(),
        choices: options.choices.clone(),
        disabled: toolchain
            .settings
            .disabled_workarounds
            .iter()
            .chain(options.disabled_rules.iter().filter(|name| *name != repair::RULE_NAME))
            .cloned()
            .collect(),
        share_weights: options.share_weights,
    };
    if options.auto.is_some() {
        // The search begins there.
        recipe.quantize.precision = Some(Precision::W8A16);
    }
    let dump_after = options.dump_after.iter().cloned().collect();
    PassOptions {
        dump_after,
        ..recipe.pass_options(Target::default())
    }
    .check_names()?;
    Ok(recipe)
}
