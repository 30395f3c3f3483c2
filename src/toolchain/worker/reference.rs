//! In a worker: runs a model on the CPU with ONNX Runtime.

use std::{collections::HashSet, path::Path};

use half::f16;
use hexlift_onnx::proto;
use hexlift_tensor::{DType, Tensor, TensorType};
use ort::{
    session::{Session, builder::GraphOptimizationLevel},
    value::{DynValue, TensorElementType},
};

use super::{
    protocol::{Inferred, Reply, Stage},
    serve::{Channel, Outcome},
};
use crate::data::NamedTensors;

pub(super) fn serve(channel: &mut Channel, library: &Path, model: &Path, inner: &[String]) -> Outcome {
    let environment = ort::init_from(library)?.with_telemetry(false).build()?;
    channel.reach(Stage::LoadModel)?;
    // The reference is the model as it is written, not as another compiler would rewrite it.
    let builder = Session::builder(&environment)?.with_optimization_level(GraphOptimizationLevel::Disable);
    let mut builder = builder.map_err(|error| error.to_string())?;
    // Without VNNI its products of 8-bit integers saturate. The remedy is one of its optimizations.
    if multiplies_unsigned(&hexlift_onnx::Model::load(model)?.graph) {
        builder = builder
            .with_optimization_level(GraphOptimizationLevel::Level2)
            .map_err(|error| error.to_string())?;
        builder = builder
            .with_config_entry("session.x64quantprecision", "1")
            .map_err(|error| error.to_string())?;
    }
    let mut session = if inner.is_empty() {
        builder.commit_from_file(model)?
    } else {
        let folder = std::path::absolute(model)?.with_file_name("");
        let builder = builder.with_config_entry(
            "session.model_external_initializers_file_folder_path",
            folder.to_string_lossy(),
        );
        let contents = hexlift_onnx::with_outputs(&hexlift_tensor::map_file(model)?, inner);
        builder
            .map_err(|error| error.to_string())?
            .commit_from_memory(&contents)?
    };
    channel.reach(Stage::RunModel)?;
    loop {
        let inputs = channel
            .read::<NamedTensors>()?
            .into_iter()
            .map(|(name, tensor)| Ok((name, to_ort(&tensor)?)));
        // The inputs are only lent, because an output that is also an input shares its memory.
        let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
        let outputs = session.run(
            inputs
                .iter()
                .map(|(name, value)| (name.as_str(), value.view()))
                .collect::<Vec<_>>(),
        )?;
        let outputs = outputs
            .iter()
            .map(|(name, value)| Ok((name.to_owned(), from_ort(&value)?)));
        channel.reply(&Reply::Tensors(outputs.collect::<Outcome<_>>()?))?;
    }
}

/// Whether a product of integers takes uint8 activations. With int8 ones the remedy leaves ONNX Runtime without a kernel.
fn multiplies_unsigned(graph: &proto::Graph) -> bool {
    let signed = graph
        .initializers
        .iter()
        .filter(|constant| constant.data_type == hexlift_onnx::dtype_to_code(DType::Int8));
    let signed: HashSet<_> = signed.map(|constant| &constant.name).collect();
    let mut products = graph
        .nodes
        .iter()
        .filter(|node| ["QGemm", "QLinearConv", "QLinearMatMul"].contains(&&*node.op_type));
    products.any(|node| {
        node.inputs
            .get(2)
            .is_some_and(|zero_point| !signed.contains(zero_point))
    })
}

pub(super) fn infer(channel: &mut Channel, library: &Path) -> Outcome {
    let environment = ort::init_from(library)?.with_telemetry(false).build()?;
    channel.reach(Stage::LoadModel)?;
    loop {
        let mut model = hexlift_onnx::Model::decode(channel.read()?, "a node")?;
        // A scalar and a tensor of unknown rank both get no sizes. The length of the shape tells them apart.
        for output in model.graph.outputs.clone() {
            let inputs = vec![output.name.clone()];
            let outputs = vec![format!("{}#shape", output.name)];
            model.graph.outputs.push(proto::ValueInfo::untyped(&outputs[0]));
            model.graph.nodes.push(proto::Node {
                op_type: "Shape".to_owned(),
                inputs,
                outputs,
                ..Default::default()
            });
        }
        let builder = Session::builder(&environment)?.with_optimization_level(GraphOptimizationLevel::Disable);
        let session = builder
            .map_err(|error| error.to_string())?
            .commit_from_memory(&model.to_bytes());
        channel.reply(&Reply::Types(session.ok().map(|session| output_types(&session))))?;
    }
}

fn output_types(session: &Session) -> Vec<Inferred> {
    let (outputs, shapes) = session.outputs().split_at(session.outputs().len() / 2);
    let inferred = outputs.iter().zip(shapes).filter_map(|(output, shape)| {
        let sizes: Vec<_> = output
            .dtype()
            .tensor_shape()?
            .iter()
            .map(|&size| usize::try_from(size).ok())
            .collect();
        let has_rank = shape.dtype().tensor_shape()?[..] == [sizes.len() as i64];
        Some((
            output.name().to_owned(),
            our_dtype(output.dtype().tensor_type()?)?,
            has_rank.then_some(sizes),
        ))
    });
    inferred.collect()
}

/// Defines both conversions from one list of our type, ONNX Runtime's, Rust's, and how Rust's is read and written.
macro_rules! conversions {
    ($($ours:ident $theirs:ident $rust:ty: $read:expr, $write:expr;)*) => {
        fn our_dtype(theirs: TensorElementType) -> Option<DType> {
            match theirs {
                $(TensorElementType::$theirs => Some(DType::$ours),)*
                _ => None,
            }
        }

        fn to_ort(tensor: &Tensor) -> Outcome<DynValue> {
            let shape = tensor.shape().to_vec();
            let bytes = tensor.to_bytes();
            match tensor.dtype() {
                $(DType::$ours => {
                    let elements: Vec<$rust> = bytes.as_chunks().0.iter().copied().map($read).collect();
                    Ok(ort::value::Tensor::from_array((shape, elements))?.into_dyn())
                })*
                other => Err(format!("{other} is not supported as an input").into()),
            }
        }

        fn from_ort(value: &DynValue) -> Outcome<Tensor> {
            match value.dtype().tensor_type() {
                $(Some(TensorElementType::$theirs) => {
                    let (shape, elements) = value.try_extract_tensor::<$rust>()?;
                    let ty = TensorType::new(DType::$ours, shape.iter().map(|&size| size as usize).collect::<Vec<_>>());
                    let bytes: Vec<u8> = elements.iter().copied().flat_map($write).collect();
                    Ok(Tensor::from_bytes(ty, bytes).ok_or("an output does not fit its shape")?)
                })*
                _ => Err(format!("{} is not supported as an output", value.dtype()).into()),
            }
        }
    };
}

conversions! {
    Bool Bool bool: |[byte]: [u8; 1]| byte != 0, |flag| [u8::from(flag)];
    Int8 Int8 i8: i8::from_le_bytes, i8::to_le_bytes;
    Int16 Int16 i16: i16::from_le_bytes, i16::to_le_bytes;
    Int32 Int32 i32: i32::from_le_bytes, i32::to_le_bytes;
    Int64 Int64 i64: i64::from_le_bytes, i64::to_le_bytes;
    Uint8 Uint8 u8: u8::from_le_bytes, u8::to_le_bytes;
    Uint16 Uint16 u16: u16::from_le_bytes, u16::to_le_bytes;
    Uint32 Uint32 u32: u32::from_le_bytes, u32::to_le_bytes;
    Float16 Float16 f16: f16::from_le_bytes, f16::to_le_bytes;
    Float32 Float32 f32: f32::from_le_bytes, f32::to_le_bytes;
    Float64 Float64 f64: f64::from_le_bytes, f64::to_le_bytes;
}
