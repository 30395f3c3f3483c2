//! Finds the tensors and layers that a user, or a saved encodings file, names.

use std::collections::HashMap;

use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_tensor::Tensor;
use wildmatch::WildMatch;

use super::{Overrides, Quantizer, weights::channel_scales, weights_name};
use crate::{
    encoding::{Entry, Numbers, mismatch},
    graph::Value,
    ops::Op,
};

impl Quantizer {
    pub(super) fn overrides_by_name(&self) -> Result<Overrides> {
        let (g, mut overrides) = (&self.program.graph, Overrides::default());
        for (pattern, precision) in &self.settings.layers {
            let usage = |why: &str, fix| {
                Err(Error::bad_input(Code::Usage, format!("--layer-precision names `{pattern}`, {why}"), fix))
            };
            let wildcards = WildMatch::new(pattern);
            let matches =
                |(name, value): &&(String, Value)| wildcards.matches(name) || wildcards.matches(&g.origin(*value).name);
            let values: Vec<Value> = self.ties.names.iter().filter(matches).map(|&(_, value)| value).collect();
            if values.is_empty() {
                return usage(
                    "which is no layer of the compiled graph",
                    "Use a name that `hexlift verify --layers` shows. `*` matches anything.",
                );
            }
            for value in values {
                let leader = self.ties.leader(value).expect("it has a name");
                if matches!(g.op(leader), Some(Op::Quantize(_))) {
                    return usage(
                        "whose encoding is given, and is kept",
                        "Change it in the encodings file, or quantize the float model.",
                    );
                }
                overrides.activations.insert(leader, precision.bits().map(|(_, activations)| activations));
                overrides.weights.extend(precision.bits().map(|(weights, _)| (value, weights)));
                // A layer computes in the most bits that it reads or writes, so with fewer its input has to follow.
                let input =
                    g.op(value).filter(|op| op.has_weights()).and_then(|_| self.ties.leader(g.operands(value)[0]));
                if let Some((input, (_, bits))) = input.zip(precision.bits())
                    && self.activation_bits(input).is_none_or(|usual| usual > bits)
                {
                    overrides.activations.entry(input).or_insert(Some(bits));
                }
            }
        }
        Ok(overrides)
    }

    /// Takes over what a file chose for the rewritten graph, and returns a warning about any names that are not in it.
    pub(super) fn restore(&mut self) -> Result<Option<Finding>> {
        let (g, encodings) = (&self.program.graph, self.program.encodings.clone());
        let tensors: HashMap<&str, Value> =
            self.ties.names.iter().map(|(name, value)| (name.as_str(), *value)).collect();
        let layers = tensors.iter().filter(|(_, value)| g.op(**value).is_some_and(Op::has_weights));
        let layers: HashMap<String, Value> = layers.map(|(name, value)| (weights_name(name), *value)).collect();
        let leader = |name: &str| self.ties.leader(*tensors.get(name)?);

        let floats = encodings.given.iter().filter(|entry| entry.encoding.is_none());
        let is_free = |leader: &Value| !matches!(g.op(*leader), Some(Op::Quantize(_)));
        self.chosen.extend(floats.clone().filter_map(|entry| Some((leader(&entry.name).filter(is_free)?, None))));
        let unheeded =
            Vec::from_iter(floats.filter(|it| leader(&it.name).filter(is_free).is_none()).map(|it| it.name.clone()));
        if !unheeded.is_empty() && self.default_bits.is_some() {
            let message = format!(
                "{} tensor(s) that `{}` leaves as floats are constants or lie inside a layer, and have that layer's precision",
                unheeded.len(),
                encodings.source
            );
            let fix = "To keep a layer in fp16, give its result a float encoding.";
            self.program.warnings.push(Finding::warning(Code::EncodingsChanged, message, fix).with_evidence(unheeded));
        }
        let (mut unmatched, mut clipped) = (Vec::new(), Vec::new());
        for Entry { name, encoding } in &encodings.chosen {
            let misfit = |why: String| mismatch(format!("`{}` says that `{name}` {why}", encodings.source));
            match (leader(name), layers.get(name).zip(encoding.as_ref())) {
                (Some(leader), _) => {
                    let fixed = encoding.as_ref().map(|it| it.as_fixed()).transpose().map_err(misfit)?;
                    if fixed.is_some_and(|it| !it.bits.is_multiple_of(8)) {
                        return Err(misfit("has neither 8 nor 16 bits".to_owned()));
                    }
                    self.chosen.insert(leader, fixed);
                }
                (_, Some((&layer, numbers))) => {
                    let channels = g.ty(g.operands(layer)[2]).elements();
                    let fits = [1, channels].contains(&numbers.scales.len())
                        && [0, channels].contains(&numbers.bias_correction.len());
                    if !fits || ![4, 8, 16].contains(&numbers.bits) || numbers.zero_points != [1 << (numbers.bits - 1)]
                    {
                        return Err(misfit(format!(
                            "is not symmetric in 4, 8 or 16 bits, with scales for {channels} channels"
                        )));
                    }
                    let weights = g.tensor(g.operands(layer)[1]).filter(|_| g.grid(g.operands(layer)[1]).is_none());
                    clipped.extend(weights.filter(|it| outgrows(it, numbers)).map(|_| g.origin(layer).to_string()));
                    self.chosen_weights.insert(layer, numbers.clone());
                }
                _ => unmatched.push(name.as_str()),
            }
        }
        if !clipped.is_empty() {
            let message = format!(
                "`{}` clips the weights of {} layer(s), so it was probably made for other weights",
                encodings.source,
                clipped.len()
            );
            let fix = "If the model was trained again, calibrate it again, without --encodings.";
            self.program.warnings.push(
                Finding::warning(Code::EncodingsMismatch, message, fix)
                    .with_evidence(&clipped[..clipped.len().min(10)]),
            );
        }
        encodings.report_unmatched(&unmatched, encodings.chosen.len())
    }
}

/// Whether some channel would now be given a larger scale than the one that was saved for it.
fn outgrows(weights: &Tensor, saved: &Numbers) -> bool {
    channel_scales(&weights.packed(), saved.bits)
        .iter()
        .zip(saved.scales.iter().cycle())
        .any(|(now, then)| *now > 1.02 * then)
}
