//! What a `.tflite` holds besides operators, and the commands that take one.

use hexlift_flatbuffer::Buffer;
use hexlift_ir::ops::Op;
use hexlift_tensor::{DType, Tensor};
use hexlift_tflite::{Blocks, ElementType, Model, Quantization};
use serde_json::json;

use super::{
    builder::Builder,
    quantizer::{encode_channels, quantized, weight_scales},
    reference::{differences, folder_with, import, is_close, run_file, tensors},
};

fn classifier() -> Builder {
    Builder::of([
        "CONV_2D x:1,8,8,3 w:8,3,3,3 w:8 stride_h=2 stride_w=2 fused=1 -> f32:1,4,4,8 | \
        MEAN $ [1,2] -> f32:1,8 | FULLY_CONNECTED $ w:5,8 w:5 -> f32:1,5",
    ])
}

#[test]
fn a_model_is_quantized_profiled_and_compared_by_layer_in_every_format() {
    let builder = classifier();
    let folder = folder_with(&builder.model());
    hexlift::write_npz(&folder.path("x.npz"), &[builder.sample]).unwrap();
    let compile = |flags: &str| {
        folder
            .hexlift(&format!("compile model.tflite --soc SM8650 --input x.npz {flags}"))
            .ok()
    };
    compile("-o npu.pte");
    compile("-o npu.onnx --precision w8a16 --calibration x.npz");
    compile("-o npu.tflite --precision w8a8 --calibration x.npz --quantized-io");
    compile("-o again.bin --encodings npu.tflite.encodings");
    let layers = folder
        .hexlift("verify npu.onnx --against model.tflite --input x.npz --layers")
        .ok();
    assert!(layers.stdout.contains("CONV_2D_3"), "{layers}");
    let profile = folder.hexlift("profile model.tflite --soc SM8650 --json").ok();
    assert!(profile.stdout.contains("CONV_2D_3"), "{profile}");

    // Without signatures in the model there are none in the artifact. Its integers say what they stand for.
    let written = Model::decode(&folder.read("npu.tflite").into()).unwrap();
    assert!(written.signatures.is_empty());
    let ports = written.subgraphs[0]
        .tensors
        .iter()
        .map(|it| (&*it.name, it.encoding().unwrap().dtype()));
    assert_eq!(
        Vec::from_iter(ports),
        [("x_0", DType::Uint8), ("FULLY_CONNECTED_8", DType::Uint8)]
    );

    let report = folder.hexlift("inspect model.tflite --json").ok().json();
    assert_eq!(
        report["model"]["operators"],
        json!({"CONV_2D": 1, "FULLY_CONNECTED": 1, "MEAN": 1})
    );
    assert_eq!(
        (&report["kind"], &report["model"]["checked"]),
        (&json!("tflite"), &json!("everything"))
    );
    folder.write("other.tflite", folder.read("model.tflite"));
    let over = |output: &str| folder.hexlift(&format!("compile model.tflite --soc SM8650 -o {output} --json"));
    over("model.tflite").fails(2, "output-would-overwrite");
    over("other.tflite").fails(2, "output-would-overwrite");
}

#[test]
fn an_open_batch_has_its_stored_size_and_any_other_axis_needs_one() {
    let mut model = classifier().model();
    model.subgraphs[0].tensors[0].open_axes = vec![0];
    let folder = folder_with(&model);
    let output_shapes = |flags: &str| {
        folder
            .hexlift(&format!("compile model.tflite --soc SM8650 -o npu.tflite {flags}"))
            .ok();
        let written = Model::decode(&folder.read("npu.tflite").into()).unwrap();
        Vec::from_iter(
            written
                .subgraphs
                .iter()
                .map(|it| it.tensors[it.outputs[0]].shape.clone()),
        )
    };
    assert_eq!(output_shapes("--no-verify"), [[1, 5]]);
    assert_eq!(output_shapes("--dim batch=2,3"), [[2, 5], [3, 5]]);

    model.subgraphs[0].tensors[0].open_axes = vec![1, 2];
    folder.write("model.tflite", model.to_bytes());
    folder
        .hexlift("compile model.tflite --soc SM8650 --json")
        .fails(2, "dynamic-shape");
    assert_eq!(
        output_shapes("--shape x_0=1,12,10,3 --stop-at CONV_2D_3"),
        [[1, 6, 5, 8]]
    );
}

#[test]
fn scales_are_kept_exactly() {
    let model = quantized(&classifier(), DType::Int8);
    let (_, imported) = import(&folder_with(&model)).unwrap();
    let infos = &model.subgraphs[0].tensors;
    let stated = infos.iter().filter_map(|info| info.encoding());
    let stated = Vec::from_iter(stated.map(|it| (it.scale, it.zero_point + 128)));
    let kept = imported.activation_encodings().into_iter();
    assert_eq!(Vec::from_iter(kept.map(|it| (it.scale, it.zero_point))), stated);

    let g = &imported.graph;
    let (conv, _) = g
        .live()
        .into_iter()
        .find(|&(value, _)| matches!(g.op(value), Some(Op::Conv(_))))
        .unwrap();
    assert_eq!(
        g.quant_params(g.operands(conv)[1])
            .unwrap()
            .scales
            .without_repeats()
            .to_f32(),
        weight_scales(8)
    );
}

#[test]
fn weights_of_8_and_4_bits_beside_floats_have_their_values() {
    let builder = Builder::of(["FULLY_CONNECTED x:2,64 w:4,64 w:4 -> f32:2,4"]);
    let mut by_channel = builder.model();
    encode_channels(
        &mut by_channel.subgraphs[0].tensors[1],
        DType::Int8,
        0,
        &weight_scales(4),
    );

    let mut narrow = builder.model();
    let weights = &mut narrow.subgraphs[0].tensors[1];
    encode_channels(weights, DType::Int8, 0, &[0.07, 0.08, 0.09, 0.1]);
    weights.data = weights.data.chunks(2).map(|pair| pair[0] & 15 | pair[1] << 4).collect();
    weights.element = ElementType::INT4;

    let mut in_blocks = Builder::new();
    in_blocks.subgraph = narrow.subgraphs[0].clone();
    let scales = (1..=8).map(|block| 0.02 * f64::from(block));
    let scales = in_blocks.constant(&Tensor::from_reals(DType::Float16, &[4, 2], scales));
    in_blocks.subgraph.tensors[1].quantization = Some(Quantization::Blocks(Blocks {
        scales,
        zero_points: None,
        size: 32,
    }));

    for model in [by_channel, narrow, in_blocks.model()] {
        // LiteRT itself rounds the input to 8 bits. The reference does not.
        let folder = folder_with(&model);
        let inputs = tensors(&builder.sample);
        let own = run_file(&folder.path("model.tflite"), &inputs, &[DType::Float32]);
        let ours = import(&folder).unwrap().1.run(&inputs).unwrap();
        assert!(is_close(&ours[0], &own[0], 0.02), "{ours:?}, not {own:?}");
        assert_eq!(differences(&model, &builder.sample, 1e-5), [""; 0]);
    }
}

/// The file with each buffer moved behind the FlatBuffer, as in models of over 2 GiB.
fn with_weights_behind(model: &Model) -> Vec<u8> {
    use hexlift_flatbuffer::{Field, finish};
    let mut file = model.to_bytes();
    let original = file.clone();
    let flat = Buffer::new(&original);
    let root = flat.root().unwrap();
    let (list, _) = root.vector(4, 4).unwrap();
    let mut behind = Vec::<u8>::new();
    const START: usize = 1 << 14;
    for (index, buffer) in root.tables(4).unwrap().into_iter().enumerate().skip(1) {
        let (start, data) = buffer.vector(0, 1).unwrap();
        let table = finish(
            &[
                (1, Field::U64((START + behind.len()) as u64)),
                (2, Field::U64(data.len() as u64)),
            ],
            None,
        );
        behind.extend(data);
        behind.resize(behind.len().next_multiple_of(16), 0);
        file[start..][..data.len()].fill(0);
        file.resize(file.len().next_multiple_of(16), 0);
        let offset = file.len() + usize::from(table[0]) - (list + 4 * index);
        file[list + 4 * index..][..4].copy_from_slice(&(offset as u32).to_le_bytes());
        file.extend(table);
    }
    file.resize(START, 0);
    [file, behind].concat()
}

#[test]
fn weights_may_lie_after_the_flatbuffer() {
    let builder = classifier();
    let folder = folder_with(&builder.model());
    let results = || import(&folder).unwrap().1.run(&tensors(&builder.sample)).unwrap();
    let expected = results();
    let file = with_weights_behind(&builder.model());
    folder.write("model.tflite", &file);
    assert_eq!(results(), expected);
    folder.hexlift("compile model.tflite --soc SM8650").ok();
    folder.write("model.tflite", &file[..file.len() - 20]);
    assert!(import(&folder).err().unwrap().to_string().contains("past its end"));
}
