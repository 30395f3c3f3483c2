//! Matches a model's inputs and outputs with an artifact's. Other tools rename them.

use hexlift_diag::{Code, Error, Result};
use hexlift_frontend::{DeclaredInput, InputShapes};
use hexlift_runtime::TensorSpec;
use hexlift_tensor::{ImageForms, port_shape};

use crate::data::NamedTensors;

pub(super) struct Pairing {
    /// For each of the model's tensors, the position of the artifact's.
    pub ports: Vec<usize>,
    pub by_position: bool,
}

/// By name, or else by position if no name says otherwise.
fn pair(names: &[&str], ports: &[TensorSpec]) -> Option<Pairing> {
    let own = |name: &&str| ports.iter().position(|port| port.name == *name);
    let found: Vec<_> = names
        .iter()
        .map(|name| own(name).or_else(|| ports.iter().position(|port| port.position_in(&[name]).is_some())))
        .collect();
    if let Some(ports) = found.iter().copied().collect() {
        return Some(Pairing {
            ports,
            by_position: false,
        });
    }
    let is_in_order = found
        .iter()
        .enumerate()
        .all(|(index, port)| port.is_none_or(|port| port == index));
    (is_in_order && names.len() == ports.len()).then(|| Pairing {
        ports: (0..ports.len()).collect(),
        by_position: true,
    })
}

pub(super) fn inputs(sample: &NamedTensors, ports: &[TensorSpec]) -> Result<Pairing> {
    let fills_each =
        |pairing: &Pairing| sample.len() == ports.len() && (0..ports.len()).all(|port| pairing.ports.contains(&port));
    fitting(sample, ports)
        .filter(fills_each)
        .ok_or_else(|| other_model("inputs", sample, ports))
}

pub(super) fn outputs(sample: &NamedTensors, ports: &[TensorSpec]) -> Result<Pairing> {
    fitting(sample, ports).ok_or_else(|| other_model("outputs", sample, ports))
}

fn fitting(sample: &NamedTensors, ports: &[TensorSpec]) -> Option<Pairing> {
    let pairing = pair(&sample.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>(), ports)?;
    let fits = sample
        .iter()
        .zip(&pairing.ports)
        .all(|((_, tensor), &at)| ports[at].is_dynamic || same_extent(tensor.shape(), &ports[at].ty.shape));
    fits.then_some(pairing)
}

/// Whether a shape in a binary can stand for one in a model. Binaries have only ranks 1 to 5.
pub(super) fn same_extent(a: &[usize], b: &[usize]) -> bool {
    let is_in_range = |shape: &[usize]| (1..=5).contains(&shape.len());
    port_shape(a) == port_shape(b)
        || (!(is_in_range(a) && is_in_range(b)) && a.iter().product::<usize>() == b.iter().product::<usize>())
}

/// The artifact's shapes, for those of the model's inputs that have dynamic dimensions.
pub(super) fn dynamic_shapes(inputs: &[DeclaredInput], ports: &[TensorSpec], images: &ImageForms) -> InputShapes {
    let mut sizes = InputShapes::default();
    let names: Vec<_> = inputs.iter().map(|input| input.name.as_str()).collect();
    let Some(pairing) = pair(&names, ports) else {
        return sizes;
    };
    for (input, port) in inputs
        .iter()
        .zip(pairing.ports)
        .filter(|(input, _)| !input.has_fixed_shape)
    {
        let shape = &ports[port].ty.shape;
        let in_model = images
            .get(&input.name)
            .map_or_else(|| shape.clone(), |form| form.shape_in_model(shape));
        sizes.shapes.insert(input.name.clone(), in_model);
    }
    sizes
}

fn other_model(what: &str, sample: &NamedTensors, ports: &[TensorSpec]) -> Error {
    let artifact: Vec<_> = ports.iter().map(|port| format!("{}: {}", port.name, port.ty)).collect();
    let model: Vec<_> = sample
        .iter()
        .map(|(name, tensor)| format!("{name}: {}", tensor.ty()))
        .collect();
    let message = format!(
        "the artifact's {what} ({}) are not the model's ({})",
        artifact.join(", "),
        model.join(", ")
    );
    Error::refused(
        Code::ModelMismatch,
        message,
        "Pass the model that the artifact was compiled from.",
    )
}
