//! Runs a model in LiteRT and in hexlift's interpreter, in this process.

use std::{io::Cursor, path::Path, sync::LazyLock};

use hexlift::{Error, NamedTensors, Result};
use hexlift_frontend::{CpuRun, Frontend, InferTypes, InputShapes, LiteRtRun, Runtimes};
use hexlift_ir::Imported;
use hexlift_litert::LiteRt;
use hexlift_target::Wheel;
use hexlift_tensor::{DType, Tensor};
use hexlift_tflite::Model;
use zip::ZipArchive;

use super::builder::Builder;
use crate::support::{Folder, home};

pub fn folder_with(model: &Model) -> Folder {
    let folder = Folder::new();
    folder.write("model.tflite", model.to_bytes());
    folder
}

/// The library, which the first compile of a `.tflite` installs.
fn litert() -> LiteRt {
    static INSTALLED: LazyLock<()> = LazyLock::new(|| {
        let folder = folder_with(&Builder::of(["ABS x:4"]).model());
        folder.hexlift("compile model.tflite --soc SM8650").ok();
    });
    LazyLock::force(&INSTALLED);
    let entry = home().join("litert").join(&Wheel::litert().version);
    LiteRt::open(&entry.join("ai_edge_litert/libLiteRt.so")).unwrap()
}

/// Runs a file as it is, with nothing of hexlift's in between.
pub fn run_file(path: &Path, inputs: &[Tensor], outputs: &[DType]) -> Vec<Tensor> {
    litert().load(path).unwrap().run(inputs, outputs).unwrap()
}

struct InProcess;

impl Runtimes for InProcess {
    fn load(&self, _: &Path, _: &[String]) -> Result<CpuRun> {
        unreachable!("a .tflite needs no ONNX Runtime")
    }

    fn type_inference(&self) -> Result<InferTypes> {
        unreachable!("a .tflite needs no ONNX Runtime")
    }

    fn load_litert(&self, model: &Path, outputs: Vec<DType>) -> Result<LiteRtRun> {
        let path = model.to_owned();
        litert()
            .load(&path)
            .map_err(|error| Error::internal(error.to_string()))?;
        Ok(Box::new(move |inputs| Ok(run_file(&path, inputs, &outputs))))
    }
}

/// The model's first signature, and its graph.
pub fn import(folder: &Folder) -> Result<(Box<dyn Frontend>, Imported)> {
    let frontend = hexlift_frontend::open(&folder.path("model.tflite"))?.remove(0);
    let imported = frontend.import(&InputShapes::default(), &Default::default())?;
    imported.check_whole()?;
    Ok((frontend, imported))
}

pub fn tensors(sample: &NamedTensors) -> Vec<Tensor> {
    sample.iter().map(|(_, tensor)| tensor.clone()).collect()
}

/// The outputs in which the imported graph differs from LiteRT, by more than this share of their largest element.
pub fn differences(model: &Model, sample: &NamedTensors, tolerance: f64) -> Vec<String> {
    let folder = folder_with(model);
    let (frontend, imported) = import(&folder).unwrap_or_else(|error| panic!("{error}"));
    let expected = match frontend.cpu_model(&imported).load(&InProcess, &[]) {
        Ok(mut run) => run(sample).unwrap(),
        Err(error) => return vec![error.to_string()],
    };
    let actual = imported.run(&tensors(sample)).unwrap();
    assert_eq!(actual.len(), expected.len());
    let differs = |(actual, (name, expected)): (Tensor, (String, Tensor))| {
        (!is_close(&actual, &expected, tolerance)).then(|| format!("{name}: {actual:?}, not {expected:?}"))
    };
    actual.into_iter().zip(expected).filter_map(differs).collect()
}

pub fn is_close(actual: &Tensor, expected: &Tensor, tolerance: f64) -> bool {
    let limit = tolerance * f64::from(expected.largest_magnitude());
    let mut pairs = actual.to_f64().into_iter().zip(expected.to_f64());
    actual.ty() == expected.ty() && pairs.all(|(actual, expected)| (actual - expected).abs() <= limit)
}

/// The arrays are float32 or int8.
pub fn read_npz(folder: &Folder, name: &str) -> NamedTensors {
    let mut archive = ZipArchive::new(Cursor::new(folder.read(name))).unwrap();
    let count = archive.len();
    let array = |index: usize| {
        let mut member = archive.by_index(index).unwrap();
        let name = member.name().unwrap().replace(".npy", "");
        let file = npyz::NpyFile::new(&mut member).unwrap();
        let shape = Vec::from_iter(file.shape().iter().map(|&size| size as usize));
        let tensor = match file.try_data::<f32>() {
            Ok(floats) => Tensor::from_f32(&shape, floats.map(Result::unwrap)),
            Err(file) => Tensor::from_integers(
                DType::Int8,
                &shape,
                file.into_vec::<i8>().unwrap().into_iter().map(i64::from),
            ),
        };
        (name, tensor)
    };
    (0..count).map(array).collect()
}
