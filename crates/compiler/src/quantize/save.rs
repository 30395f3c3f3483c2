//! Records a quantization as the encodings file that repeats it.

use std::collections::HashSet;

use hexlift_ir::{Value, encodings::EncodingRecord};

use super::{assemble::Assignment, layer::WeightSource, lpbq, quantizer::Quantizer};
use crate::{
    encodings::{Adjustments, Encodings, Fingerprints, Lock, Saved},
    rewrite::record_choices,
};

impl Quantizer {
    pub(super) fn record(&self, assignment: &Assignment) -> Encodings {
        let g = self.graph();
        let fingerprints = Fingerprints::of(g);
        let mut tensors = Vec::new();
        let mut lock = Lock {
            model: self.setup.model.clone(),
            choices: record_choices(self.optimized.decisions()),
            ..Lock::default()
        };

        // What had no range is left out, so that it is derived again for another chip.
        let without_range: HashSet<Value> = assignment.without_range.iter().copied().collect();
        for (name, value) in self.groups.representatives() {
            if self.is_imported(value) || without_range.contains(&value) {
                continue;
            }
            let encoding = assignment
                .scheme
                .encodings
                .get(&value)
                .or(assignment.unless_fp16.get(&value));
            let entry = Saved {
                name: g.model_name(value).unwrap_or(name).to_owned(),
                encoding: encoding.map(|&encoding| encoding.into()),
                prefers_fp16: self.joins.in_fp16.contains(&value),
                ..Saved::default()
            };
            if g.model_name(value).is_some() {
                tensors.push(entry);
            } else {
                lock.tensors.push(Saved {
                    fingerprint: Some(fingerprints.get(value).clone()),
                    ..entry
                });
            }
        }

        for (name, value) in self.groups.activations() {
            let Some(layer) = assignment.layers.get(&value) else {
                continue;
            };
            let record = EncodingRecord {
                bias_correction: layer.bias_correction.clone(),
                ..lpbq::record(&layer.weights)
            };
            let adjustments = match layer.source {
                WeightSource::Imported | WeightSource::Requantized => continue,
                WeightSource::Nearest => None,
                WeightSource::Adjusted => {
                    let floats = g.tensor(g.operands(value)[1]).expect("it was quantized");
                    let nearest = lpbq::nearest_as_recorded(floats, &record);
                    Some(Adjustments::between(&nearest, &layer.weights))
                }
            };
            lock.weights.push(Saved {
                name: name.to_owned(),
                fingerprint: Some(fingerprints.get(value).clone()),
                encoding: Some(record),
                prefers_fp16: false,
                adjustments,
            });
        }

        let settings = &self.setup.settings;
        let file = &self.setup.file;
        Encodings {
            precision: settings.precision,
            choices: self.optimized.options().choices.clone(),
            images: file.images.clone(),
            equalized: settings.equalize,
            smoothed: self.smoothings.clone(),
            quantized_io: settings.quantized_io,
            given: file.given.clone(),
            tensors,
            lock,
            file: file.file.clone(),
        }
    }
}
