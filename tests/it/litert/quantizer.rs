//! Quantizes a test's model by LiteRT's rules, inputs and outputs included.

use hexlift_tensor::{DType, Encoding, Range, Tensor};
use hexlift_tflite::{Model, Quantization, TensorInfo};

use super::{
    builder::Builder,
    reference::{folder_with, import, tensors},
};

/// Their results keep the scale of their input.
const KEEP_SCALE: &str = "AVERAGE_POOL_2D DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D PAD REDUCE_MAX RESHAPE \
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT STRIDED_SLICE TRANSPOSE";

/// int8 has a zero point, and int16 has none.
fn covering(tensor: &Tensor, dtype: DType) -> Encoding {
    let range = Range::of_tensor(tensor);
    if dtype == DType::Int16 {
        return Encoding::of_type(dtype, tensor.largest_magnitude() / 32767.0, 0);
    }
    let unsigned = Encoding::covering(range, 8);
    Encoding::of_type(dtype, unsigned.scale, unsigned.zero_point - 128)
}

fn encode(info: &mut TensorInfo, encoding: Encoding) {
    let mut ty = info.ty().unwrap();
    let floats = info.contents().ok();
    ty.dtype = encoding.dtype();
    *info = TensorInfo::new(&info.name, &ty, Some(encoding));
    if let Some(floats) = floats {
        info.data = encoding.quantize(&floats, ty.dtype).to_bytes();
    }
}

/// Rounds a constant with a scale for each position of an axis.
pub fn encode_channels(info: &mut TensorInfo, dtype: DType, axis: usize, scales: &[f32]) {
    let inner: usize = info.shape[axis + 1..].iter().product();
    let floats = info.contents().unwrap().to_f32().into_iter().enumerate();
    let integers = floats.map(|(at, real)| (real / scales[at / inner % scales.len()]).round() as i64);
    info.data = Tensor::from_integers(dtype, &info.shape, integers).to_bytes();
    info.element = dtype.into();
    info.quantization = Some(Quantization::Linear {
        scales: Tensor::from_f32(&[scales.len()], scales.iter().copied()),
        zero_points: Tensor::from_integers(DType::Int64, &[scales.len()], vec![0; scales.len()]),
        axis,
    });
}

/// They differ, and each covers the builder's weights.
pub fn weight_scales(channels: usize) -> Vec<f32> {
    (0..channels)
        .map(|channel| (0.5 + 0.05 * channel as f32) / 127.0)
        .collect()
}

/// The activations get `dtype`, with the ranges that they have on the builder's sample.
pub fn quantized(builder: &Builder, dtype: DType) -> Model {
    let mut model = builder.model();
    let subgraph = &mut model.subgraphs[0];
    let mut all = builder.model();
    all.subgraphs[0].outputs = subgraph.operators.iter().flat_map(|it| it.outputs.clone()).collect();
    let results = import(&folder_with(&all))
        .unwrap()
        .1
        .run(&tensors(&builder.sample))
        .unwrap();
    let inputs = subgraph.inputs.iter().zip(tensors(&builder.sample));
    for (&tensor, values) in inputs.chain(all.subgraphs[0].outputs.iter().zip(results)) {
        subgraph.tensors[tensor].shape = values.shape().to_vec();
        if values.dtype().is_float() {
            encode(&mut subgraph.tensors[tensor], covering(&values, dtype));
        }
    }

    let levels = (8.0 * dtype.size() as f32).exp2();
    for operator in &subgraph.operators {
        let infos = &mut subgraph.tensors;
        let inputs = Vec::from_iter(operator.inputs.iter().flatten().copied());
        let input = inputs.iter().find_map(|&input| infos[input].encoding()).unwrap();
        let fixed = match &*operator.name {
            "LOGISTIC" | "SOFTMAX" if dtype == DType::Int8 => Some(Encoding::of_type(dtype, 1.0 / levels, -128)),
            "LOGISTIC" | "SOFTMAX" | "TANH" => Some(Encoding::of_type(dtype, 2.0 / levels, 0)),
            name => KEEP_SCALE.split(' ').any(|known| known == name).then_some(input),
        };
        for (&output, encoding) in operator.outputs.iter().zip(fixed.into_iter().cycle()) {
            encode(&mut infos[output], encoding);
        }
        let floats = Vec::from_iter(
            inputs
                .into_iter()
                .filter(|&input| infos[input].element == DType::Float32.into()),
        );
        if !operator.name.contains("CON") {
            for constant in floats {
                let encoding = covering(&infos[constant].contents().unwrap(), dtype);
                encode(&mut infos[constant], encoding);
            }
            continue;
        }
        let axis = if operator.name.starts_with("DEPTHWISE") { 3 } else { 0 };
        let scales = weight_scales(infos[floats[0]].shape[axis]);
        encode_channels(&mut infos[floats[0]], DType::Int8, axis, &scales);
        if let Some(&bias) = floats.get(1) {
            let wide = if dtype == DType::Int8 {
                DType::Int32
            } else {
                DType::Int64
            };
            encode_channels(
                &mut infos[bias],
                wide,
                0,
                &Vec::from_iter(scales.iter().map(|it| it * input.scale)),
            );
        }
    }
    model
}
