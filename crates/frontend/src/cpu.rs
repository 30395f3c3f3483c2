//! The CPU reference: a model as its own format runs it.

use std::{collections::HashMap, path::Path};

use hexlift_diag::{Error, Result};
use hexlift_ir::Imported;
use hexlift_onnx::{Model, proto};
use hexlift_tensor::{DType, Tensor};

/// Runs a loaded model on one sample. Inputs and results have their names in the model.
pub type CpuRun = Box<dyn FnMut(&[(String, Tensor)]) -> Result<Vec<(String, Tensor)>>>;

/// Gives the types of a small model's outputs, or `None` if it does not know an operator.
pub type InferTypes = Box<dyn FnMut(&Model) -> Result<Option<Vec<proto::ValueInfo>>>>;

/// Runs a model that LiteRT has loaded, on inputs in its own order and types.
pub type LiteRtRun = Box<dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>>>;

/// The formats' own runtimes, as a service of the caller, which runs each in another process.
pub trait Runtimes {
    /// Loads a file into ONNX Runtime. Its results are the model's outputs, and then the `inner` tensors.
    fn load(&self, model: &Path, inner: &[String]) -> Result<CpuRun>;

    /// Starts ONNX Runtime's shape inference.
    fn type_inference(&self) -> Result<InferTypes>;

    /// Loads a file into LiteRT, given the element type of each output.
    fn load_litert(&self, model: &Path, outputs: Vec<DType>) -> Result<LiteRtRun>;
}

/// A model that can be run on the CPU. It outlives its [`Frontend`](crate::Frontend), and should hold little.
pub trait CpuModel: Send + Sync {
    /// Its results are the model's outputs, and then the `inner` tensors.
    fn load(&self, runtime: &dyn Runtimes, inner: &[String]) -> Result<CpuRun>;
}

/// Runs an imported graph in hexlift's own interpreter.
pub struct Interpreted(pub Imported);

impl CpuModel for Interpreted {
    fn load(&self, _: &dyn Runtimes, inner: &[String]) -> Result<CpuRun> {
        let mut model = self.0.clone();
        let mut labelled = HashMap::new();
        for (value, _) in model.graph.live() {
            for label in model.graph.labels(value) {
                labelled.insert(label.name.clone(), (value, label.clone()));
            }
        }
        // A label lies behind any reshapes and transposes of its tensor, and knows the way back.
        let mut labels = vec![None; model.outputs().len()];
        for name in inner {
            let missing = || Error::internal(format!("the model has no tensor `{name}`"));
            let (value, label) = labelled.get(name).ok_or_else(missing)?;
            model.graph.add_output(name, *value);
            labels.push(Some(label.clone()));
        }

        Ok(Box::new(move |sample| {
            let inputs: Vec<Tensor> = sample.iter().map(|(_, tensor)| tensor.clone()).collect();
            let mut results = Vec::new();
            for ((port, tensor), label) in model.outputs().into_iter().zip(model.run(&inputs)?).zip(&labels) {
                results.push((
                    port.name,
                    label
                        .as_ref()
                        .map_or_else(|| tensor.clone(), |label| label.view_of(&tensor)),
                ));
            }
            Ok(results)
        }))
    }
}

#[cfg(test)]
mod tests {
    use hexlift_ir::{Graph, encodings::NamedEncodings};
    use hexlift_tensor::TensorType;

    use super::*;
    use crate::{DeclaredInput, Dim, Frontend, InputShapes};

    /// A front end with only the required methods. Its model adds a matrix to its transpose.
    struct Minimal;

    impl Frontend for Minimal {
        fn inputs(&self) -> Vec<DeclaredInput> {
            vec![DeclaredInput::new("x", Some(vec![Dim::Fixed(2); 2]))]
        }

        fn outputs(&self) -> Vec<String> {
            vec!["y".to_owned()]
        }

        fn import(&self, _: &InputShapes, _: &NamedEncodings) -> Result<Imported> {
            let mut g = Graph::default();
            let x = g.add_model_input("x", TensorType::new(DType::Float32, [2, 2]))?;
            let transposed = g.transpose(x, &[1, 0])?;
            g.label(transposed, "transposed");
            let y = g.add(x, transposed)?;
            g.add_output("y", y);
            Ok(g.into())
        }
    }

    struct NoRuntime;

    impl Runtimes for NoRuntime {
        fn load(&self, _: &Path, _: &[String]) -> Result<CpuRun> {
            unreachable!()
        }

        fn type_inference(&self) -> Result<InferTypes> {
            unreachable!()
        }

        fn load_litert(&self, _: &Path, _: Vec<DType>) -> Result<LiteRtRun> {
            unreachable!()
        }
    }

    #[test]
    fn the_default_reference_gives_outputs_and_inner_tensors() {
        let imported = Minimal
            .import(&InputShapes::default(), &NamedEncodings::default())
            .unwrap();
        let mut run = Minimal
            .cpu_model(&imported)
            .load(&NoRuntime, &["transposed".to_owned()])
            .unwrap();
        let named = |name: &str, elements: [f32; 4]| (name.to_owned(), Tensor::from_f32(&[2, 2], elements));
        let results = run(&[named("x", [1.0, 2.0, 3.0, 4.0])]).unwrap();
        assert_eq!(
            results,
            [
                named("y", [2.0, 5.0, 5.0, 8.0]),
                named("transposed", [1.0, 3.0, 2.0, 4.0])
            ]
        );
    }
}
