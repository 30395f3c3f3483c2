//! The files that hexlift saves: they repeat a build, outlive changes to the passes, and never misplace a range.

use std::path::Path;

use hexlift::{Choice, Code, Encodings, Precision, QuantizeSettings, Soc, Tensor};
use hexlift_compiler::{ForcedChoices, Noise, PassOptions, QuantizeSetup, Quantized, Quantizer, Sample, optimize};
use hexlift_ir::Imported;
use hexlift_onnx::Model;
use serde_json::Value;

use crate::models::{Seeded, import, try_import};

/// One quantization, without the SDK.
pub struct Build<'a> {
    pub model: &'a Imported,
    pub settings: QuantizeSettings,
    pub file: Encodings,
    pub choices: ForcedChoices,
    pub samples: &'a [Vec<Tensor>],
}

impl<'a> Build<'a> {
    pub fn calibrated(model: &'a Imported, precision: Precision, samples: &'a [Vec<Tensor>]) -> Self {
        let mut settings = QuantizeSettings::default();
        settings.precision = Some(precision);
        Self {
            model,
            settings,
            file: Encodings::default(),
            choices: ForcedChoices::new(),
            samples,
        }
    }

    pub fn from_file(model: &'a Imported, text: &str) -> Self {
        let file = Encodings::parse(text.as_bytes(), "saved").unwrap();
        Self {
            model,
            settings: QuantizeSettings::default(),
            file,
            choices: ForcedChoices::new(),
            samples: &[],
        }
    }

    fn choosing(self, choice: Choice, is_forced: bool) -> Self {
        Self {
            choices: [(choice, is_forced)].into(),
            ..self
        }
    }

    pub fn run(self) -> hexlift::Result<Quantized> {
        let setup = QuantizeSetup::new(self.model, &self.settings, self.file, !self.samples.is_empty())?;
        let options = setup.pass_options(PassOptions {
            choices: self.choices,
            ..PassOptions::default()
        });
        let mut quantizer = Quantizer::new(optimize(self.model, &options), &setup)?;
        if !self.samples.is_empty() {
            let load = |index: usize| {
                Ok(Sample {
                    name: index.to_string(),
                    inputs: self.samples[index].clone(),
                })
            };
            quantizer.calibrate(self.samples.len(), load)?;
        }
        quantizer.quantize(Soc::find("SM8650")?)
    }
}

/// The build's file, having checked that a build from it computes the same and saves the same.
pub fn file_that_repeats(model: &Imported, built: &Quantized, sample: &[Tensor]) -> String {
    let file = built.encodings.to_json();
    let again = Build::from_file(model, &file).run().unwrap();
    assert_eq!(
        again.program.simulate(sample).unwrap(),
        built.program.simulate(sample).unwrap()
    );
    assert_eq!(again.encodings.to_json(), file);
    file
}

pub fn samples(g: &mut Seeded, count: usize) -> Vec<Vec<Tensor>> {
    (0..count)
        .map(|_| g.sample().into_iter().map(|(_, tensor)| tensor).collect())
        .collect()
}

/// The signal-to-noise ratio of the first output against the float model.
pub fn snr_db(model: &Imported, quantized: &Quantized, samples: &[Vec<Tensor>]) -> f64 {
    let mut noise = Noise::default();
    for inputs in samples {
        noise.add(
            &quantized.program.simulate(inputs).unwrap()[0],
            &model.run(inputs).unwrap()[0],
        );
    }
    noise.db()
}

fn json(quantized: &Quantized) -> Value {
    serde_json::from_str(&quantized.encodings.to_json()).unwrap()
}

fn plan(quantized: &Quantized) -> String {
    quantized.program.lower().to_string()
}

/// A dilated convolution that can be computed tap by tap, in partial sums that the model does not name. Its taps differ
/// a hundredfold in size, so that a range on the wrong one would show.
fn dilated(gain: f32) -> Seeded {
    let mut g = Seeded::new(0);
    let x = g.live(&[1, 32, 16, 16]);
    let weight = |at: usize| gain * ((at * at) as f32).sin() * 0.56_f32.powi((at % 9) as i32);
    let kernel = g.constant(Tensor::from_f32(&[8, 32, 3, 3], (0..8 * 32 * 9).map(weight)));
    let y = g
        .node("Conv", [&x, &kernel])
        .named("conv")
        .attr("dilations", [6, 6])
        .attr("pads", [6; 4])
        .finish();
    g.output("y", &y);
    g
}

const SPLIT: Choice = Choice::SplitDilatedConv;

#[test]
fn the_files_of_every_version_give_each_tensor_and_layer_what_they_hold() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/encodings");
    let model = try_import(&Model::load(&folder.join("stored.onnx")).unwrap()).unwrap();
    let read = |name| fs_err::read_to_string(folder.join(name)).unwrap();
    let records = |entries: &[&Value]| {
        let all = entries.iter().flat_map(|list| list.as_array().unwrap());
        let mut records: Vec<_> = all.map(|entry| entry["encoding"].to_string()).collect();
        records.sort();
        records
    };
    let released: Value = serde_json::from_str(&read("version_1.encodings")).unwrap();
    let mut plans = Vec::new();
    for name in ["version_1.encodings", "version_3.encodings"] {
        let quantized = Build::from_file(&model, &read(name)).run().unwrap();
        assert_eq!(quantized.findings, [], "{name}");
        let saved = json(&quantized);
        let used = records(&[&saved["tensors"], &saved["lock"]["tensors"], &saved["lock"]["weights"]]);
        assert_eq!(used, records(&[&released["chosen"]]), "{name}");
        assert_eq!(quantized.encodings.to_json(), read("version_3.encodings"), "{name}");
        plans.push(plan(&quantized));
    }
    assert_eq!(plans[0], plans[1]);
}

#[test]
fn a_tensor_that_the_passes_made_is_found_by_its_fingerprint_and_not_by_its_name_or_place() {
    let mut g = dilated(1.0);
    let (model, samples) = (import(&g), samples(&mut g, 2));
    let first = Build::calibrated(&model, Precision::W8A8, &samples)
        .choosing(SPLIT, true)
        .run()
        .unwrap();
    let mut file = json(&first);
    for list in ["tensors", "weights"] {
        let entries = file["lock"][list].as_array_mut().unwrap();
        assert!(entries.len() >= 3, "{list}");
        entries.reverse();
        for (place, entry) in entries.iter_mut().enumerate() {
            entry["name"] = format!("conv#{}", place + 1).into();
        }
    }
    let again = Build::from_file(&model, &file.to_string()).run().unwrap();
    assert_eq!(
        (plan(&again), again.encodings.to_json()),
        (plan(&first), first.encodings.to_json())
    );
}

#[test]
fn with_other_rewrites_the_models_tensors_keep_their_ranges_and_new_ones_need_data() {
    let mut g = dilated(1.0);
    let (model, all) = (import(&g), samples(&mut g, 4));
    let (seen, other) = all.split_at(2);
    let whole = Build::calibrated(&model, Precision::W8A8, seen)
        .choosing(SPLIT, false)
        .run()
        .unwrap();
    let file = whole.encodings.to_json();

    let error = Build::from_file(&model, &file)
        .choosing(SPLIT, true)
        .run()
        .err()
        .unwrap();
    assert_eq!(
        (error.code(), error.findings[0].node.as_deref()),
        (Code::CalibrationMissing, Some("conv"))
    );

    let split = Build {
        samples: other,
        ..Build::from_file(&model, &file)
    }
    .choosing(SPLIT, true)
    .run()
    .unwrap();
    assert_eq!(json(&split)["tensors"], json(&whole)["tensors"]);
    assert!(snr_db(&model, &split, seen) > 27.0);

    // The way back needs no range that the file lacks, and takes no tap's scales for the whole kernel's.
    let back = Build::from_file(&model, &split.encodings.to_json())
        .choosing(SPLIT, false)
        .run()
        .unwrap();
    assert_eq!((plan(&back), back.findings), (plan(&whole), Vec::new()));
}

#[test]
fn the_recorded_choices_stand_whatever_the_heuristics_now_say() {
    let mut g = dilated(1.0);
    let (model, samples) = (import(&g), samples(&mut g, 2));
    for is_taken in [false, true] {
        let first = Build::calibrated(&model, Precision::W8A8, &samples)
            .choosing(SPLIT, is_taken)
            .run()
            .unwrap();
        // It now reads as if a heuristic had decided, and one of the two ways is not today's.
        let mut file = json(&first);
        file["choices"] = serde_json::json!({});
        assert_eq!(
            plan(&Build::from_file(&model, &file.to_string()).run().unwrap()),
            plan(&first)
        );
    }
}

#[test]
fn a_model_that_was_trained_further_takes_the_ranges_by_name() {
    let mut g = dilated(1.0);
    let samples = samples(&mut g, 2);
    let first = Build::calibrated(&import(&g), Precision::W8A8, &samples)
        .choosing(SPLIT, true)
        .run()
        .unwrap();
    let model = import(&dilated(0.9));
    let again = Build::from_file(&model, &first.encodings.to_json()).run().unwrap();
    assert_eq!(again.findings, []);
    assert!(snr_db(&model, &again, &samples) > 27.0);

    // With an entry gone, no other may move into its place.
    let mut file = json(&first);
    file["lock"]["tensors"].as_array_mut().unwrap().remove(0);
    assert!(Build::from_file(&model, &file.to_string()).run().is_err());
}
