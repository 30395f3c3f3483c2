//! Encodings that come with a model, or that a build saved, as they pass through the rewrites.

use hexlift_compiler::{
    Choice, Encodings, ForcedChoices, PassOptions, Precision, QuantizeSettings, QuantizeSetup, Quantized, Quantizer,
    Rounding, Sample, optimize,
};
use hexlift_diag::{Code, Result};
use hexlift_frontend::onnx;
use hexlift_ir::Imported;
use hexlift_target::Soc;
use hexlift_tensor::Tensor;
use serde_json::{Value, json};

use crate::models::{Seeded, import};

const IMPORTED_SCALE: f32 = 0.125;

fn quantize(
    model: &Imported,
    settings: &QuantizeSettings,
    file: Encodings,
    choices: ForcedChoices,
    sample: Option<Vec<Tensor>>,
) -> Result<Quantized> {
    let setup = QuantizeSetup::new(model, settings, file, sample.is_some())?;
    let options = setup.pass_options(PassOptions {
        choices,
        ..PassOptions::default()
    });
    let mut quantizer = Quantizer::new(optimize(model, &options), &setup)?;
    if let Some(inputs) = sample {
        quantizer.calibrate(1, |_| {
            Ok(Sample {
                name: "sample".to_owned(),
                inputs: inputs.clone(),
            })
        })?;
    }
    quantizer.quantize(Soc::find("SM8650").unwrap())
}

fn parse(file: &Value) -> Encodings {
    Encodings::parse(file.to_string().as_bytes(), "file").unwrap()
}

/// The file that a calibrated build saves.
fn calibrate(model: &mut Seeded, rounding: Rounding) -> Value {
    let mut settings = QuantizeSettings::default();
    settings.precision = Some(Precision::W8A8);
    settings.rounding = rounding;
    let sample = model.sample().into_iter().map(|(_, tensor)| tensor).collect();
    let built = quantize(
        &import(model),
        &settings,
        Encodings::default(),
        ForcedChoices::new(),
        Some(sample),
    );
    serde_json::from_str(&built.unwrap().encodings.to_json()).unwrap()
}

fn replay(model: &Seeded, file: &Value) -> Result<Quantized> {
    quantize(
        &import(model),
        &QuantizeSettings::default(),
        parse(file),
        ForcedChoices::new(),
        None,
    )
}

/// With AIMET's encodings for every activation and kernel, and no data, the choice's heuristic must leave no more
/// tensors without a range, and no more layers without their scale, than there are if it is forbidden.
pub fn assert_heuristic_keeps_imported_encodings(choice: Choice, model: &Seeded) {
    let model = model.model();
    let graph = &model.graph;
    let kernels = graph
        .initializers
        .iter()
        .filter(|weights| weights.dims.len() > 1)
        .map(|weights| &weights.name);
    let inputs = graph.inputs.iter().map(|input| &input.name);
    let names = inputs
        .chain(kernels)
        .chain(graph.nodes.iter().flat_map(|node| &node.outputs));
    let entries = names.map(|name| json!({"name": name, "output_dtype": "int8", "y_scale": IMPORTED_SCALE}));
    let file = parse(&json!({"version": "2.0.0", "encodings": Vec::from_iter(entries)}));
    let imported = onnx::import(&model, &Default::default(), &file.imported()).unwrap();

    let losses = |choices: ForcedChoices| {
        let program = quantize(&imported, &QuantizeSettings::default(), file.clone(), choices, None)
            .unwrap()
            .program;
        let g = program.graph();
        let is_lost = |&(value, _): &(hexlift_ir::Value, u32)| {
            let is_activation = g.dtype(value).is_float() && g.tensor(value).is_none();
            let scales = program
                .quantized_weights(value)
                .map(|weights| weights.scales())
                .unwrap_or_default();
            (is_activation && program.encoding(value).is_none()) || scales.iter().any(|&scale| scale != IMPORTED_SCALE)
        };
        g.live().into_iter().filter(is_lost).count()
    };
    let by_heuristic = losses(ForcedChoices::new());
    let if_forbidden = losses([(choice, false)].into());
    assert!(
        by_heuristic <= if_forbidden,
        "{choice}: {by_heuristic} against {if_forbidden}"
    );
}

#[test]
fn a_concat_does_not_take_the_range_of_an_operand_of_its_own_size() {
    // A cache that drops its oldest row and appends a new one.
    let mut g = Seeded::new(0);
    let past = g.live(&[4, 8]);
    let row = g.live(&[1, 8]);
    let kept = g.with_lists("Slice", &past, &[&[1], &[4], &[0]]);
    let cache = g.node("Concat", [&kept, &row]).attr("axis", 0).finish();
    g.output("y", &cache);

    let mut file = calibrate(&mut g, Rounding::Nearest);
    let [entry] = &mut file["tensors"].as_array_mut().unwrap()[..] else {
        panic!("the tensors are one group")
    };
    entry["name"] = past.into();
    assert_eq!(
        replay(&g, &file).err().map(|error| error.code()),
        Some(Code::CalibrationMissing)
    );
}

#[test]
fn gptqs_rounding_is_not_dropped_in_silence_when_the_passes_change_the_layer() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 8, 16]);
    let kernel = g.random(&[8, 8, 3]);
    let y = g.node("Conv", [&x, &kernel]).finish();
    g.output("y", &y);

    let file = calibrate(&mut g, Rounding::Gptq);
    assert_eq!(replay(&g, &file).unwrap().findings, []);
    let mut stale = file.clone();
    stale["lock"]["weights"][0]["fingerprint"] = "0000000000000000".into();
    let findings = replay(&g, &stale).unwrap().findings;
    assert_eq!(
        Vec::from_iter(findings.iter().map(|finding| finding.code)),
        [Code::EncodingsChanged]
    );
}

#[test]
fn a_grouped_transposed_convolution_takes_no_scale_for_each_channel_from_a_file() {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 4, 3, 3]);
    let kernel = g.random(&[4, 2, 2, 2]);
    let y = g.node("ConvTranspose", [&x, &kernel]).attr("group", 2).finish();
    g.output("y", &y);

    let mut file = calibrate(&mut g, Rounding::Nearest);
    file["lock"]["weights"][0]["encoding"]["scales"] = json!([0.01, 0.02, 0.03, 0.04]);
    let program = replay(&g, &file).unwrap().program;
    let weights = program
        .graph()
        .live()
        .into_iter()
        .filter_map(|(layer, _)| program.quantized_weights(layer));
    assert_eq!(Vec::from_iter(weights.map(|weights| weights.scales().len())), [1]);
}
