//! What a compile reads and where it writes, checked before any slow step.

use std::{ffi::OsStr, path::PathBuf};

use hexlift_artifact::{FileKind, Manifest, check_is_not_read};
use hexlift_diag::{Code, Error, Result};
use hexlift_onnx::Model;

use super::{
    CompileOptions,
    output::{self, Destination, Format},
    prepare::Imported,
};
use crate::{source::Source, toolchain::Toolchain};

pub(super) struct Request {
    pub format: Format,
    pub sources: Vec<Source>,
    pub models: Vec<Model>,
    pub graph_names: Vec<String>,
    pub destinations: Vec<Destination>,
}

impl Request {
    pub fn open(options: &CompileOptions) -> Result<Self> {
        let format = Format::of(options)?;
        let sources = options.models.iter().map(|path| Source::of(path)).collect::<Result<Vec<_>>>()?;
        let models = sources.iter().map(|source| Model::load(&source.onnx)).collect::<Result<Vec<_>>>()?;
        let graph_names = output::graph_names(&options.models, format);
        let destinations = Destination::plan(options, format, &graph_names);
        Ok(Self { format, sources, models, graph_names, destinations })
    }

    /// Fails unless the outputs can be written without harm. What only the build decides is checked as it is published.
    pub fn check_outputs(&self, options: &CompileOptions) -> Result<()> {
        let read = self.files();
        for Destination { files, binary, .. } in &self.destinations {
            for file in files {
                check_is_not_read(file, &read)?;
                self.format.kind().check_replaceable(file)?;
                FileKind::OwnJson.check_replaceable(&Manifest::path_for(file))?;
            }
            if self.format == Format::EpContext && (!options.embed || files.len() > 1) {
                FileKind::ContextBinary.check_replaceable(binary)?;
            }
        }
        options.report.iter().try_for_each(|page| FileKind::Html.check_replaceable(page))
    }

    /// Those of the models.
    pub fn files(&self) -> Vec<&PathBuf> {
        let own = self.sources.iter().flat_map(|source| [&source.onnx].into_iter().chain(&source.encodings));
        own.chain(self.models.iter().flat_map(|model| &model.weight_files)).collect()
    }

    pub fn import<'a>(&self, toolchain: &Toolchain, options: &'a CompileOptions) -> Result<Vec<Imported<'a>>> {
        let inputs: Vec<_> = self.models.iter().flat_map(|it| it.graph.fed_inputs()).map(|it| &*it.name).collect();
        if let Some(name) = options.images.keys().flatten().find(|name| !inputs.contains(&name.as_str())) {
            let fix = format!("Name one of: {}.", inputs.join(", "));
            return Err(Error::bad_input(Code::Usage, format!("--image-input names `{name}`, which is no input"), fix));
        }
        let import = |(index, (model, source)): (usize, (&Model, &Source))| {
            let shapes = options.shapes.part_for(model, &self.models);
            Imported::new(toolchain, options, index, source, model, &shapes)
                .map_err(|error| options.blame_model(index, error))
        };
        let imported = self.models.iter().zip(&self.sources).enumerate().map(import).collect::<Result<Vec<_>>>()?;
        if !options.images.is_empty() && imported.iter().all(|it| it.images.forms.is_empty()) {
            let message = "--image-input finds no float input with four axes and up to four channels";
            return Err(Error::bad_input(
                Code::Usage,
                message,
                "Name the input, as in --image-input pixels=nhwc, or leave it out.",
            ));
        }
        Ok(imported)
    }
}

pub(super) fn check_options(options: &CompileOptions) -> Result<()> {
    let usage = |message: &str, fix| Err(Error::bad_input(Code::Usage, message, fix));
    let models = options.models.len();
    let lists = [
        ("--input", options.data.len()),
        ("--calibration", options.calibration.len()),
        ("--encodings", options.encodings.len()),
    ];
    if let Some((flag, count)) = lists.into_iter().find(|&(_, count)| count > 1 && count != models) {
        let message = format!("{flag} is given {count} times, and the number of models is {models}");
        return usage(&message, "Give it once for all models, or once for each in their order.");
    }
    let is_page = |it: &OsStr| it.eq_ignore_ascii_case("html") || it.eq_ignore_ascii_case("htm");
    if let Some(report) = options.report.as_ref().filter(|path| !path.extension().is_some_and(is_page)) {
        return usage(&format!("the report `{}` is a web page", report.display()), "End its name in .html.");
    }
    match () {
        () if models == 0 || options.socs.is_empty() => {
            usage("no model or no chip is named", "Name one or more of each.")
        }
        () if options.share_weights && models == 1 => {
            usage("--share-weights needs two or more models", "Name the models together, or leave it out.")
        }
        () if options.allow_cpu && (models > 1 || Format::of(options)? != Format::EpContext) => usage(
            "--allow-cpu applies only to one model that is compiled for ONNX Runtime",
            "Name one model, and the output as in -o model_npu.onnx.",
        ),
        () if options.allow_cpu && !options.images.is_empty() => {
            usage("--image-input applies only to a model that runs on the NPU whole", "Leave it out, or --allow-cpu.")
        }
        () if options.choices.optimization_level.is_some_and(|level| !(1..=3).contains(&level)) => {
            usage("the optimization level is not 1, 2 or 3", "Correct it in the file of choices.")
        }
        () => Ok(()),
    }
}
