//! Binds the entries of a saved file to the tensors of the optimized graph.

use std::collections::{BTreeMap, HashMap, VecDeque};

use hexlift_diag::{Code, Finding, Hint, Result};
use hexlift_ir::{Graph, Value, encodings::EncodingRecord, ops::Op};
use hexlift_tensor::Tensor;

use super::{assemble::SHOWN, groups::Groups, lpbq, quantizer::Quantizer, weights::channel_scales};
use crate::encodings::{Encodings, Fingerprint, Fingerprints, Saved};

#[derive(Default)]
struct Bindings<'a> {
    bound: Vec<(Value, &'a Saved)>,
    /// The entries that had to be found by name, and were not.
    unmatched: Vec<&'a str>,
    /// The entries whose fingerprints the graph does not have, because the passes now differ.
    stale: Vec<&'a Saved>,
}

impl Quantizer {
    pub(super) fn restore(&mut self) -> Result<()> {
        let file = self.setup.file.clone();
        self.keep_imported_floats(&file);
        if !file.repeats_a_build() {
            return Ok(());
        }
        // With other weights or shapes every fingerprint differs, and only names are left to go by.
        let is_same_model = file.lock.model.is_some() && file.lock.model == self.setup.model;
        let fingerprints = is_same_model.then(|| Fingerprints::of(self.graph()));

        let mut activations = self.bind_activations(&file, fingerprints.as_ref());
        let in_fp16 = activations
            .bound
            .iter()
            .filter(|(_, entry)| entry.prefers_fp16)
            .map(|(value, _)| *value);
        self.joins.in_fp16 = in_fp16.collect();
        if !self.joins.in_fp16.is_empty() {
            self.groups = Groups::of(self.graph(), &self.joins.in_fp16, &self.setup.settings.state);
            activations = self.bind_activations(&file, fingerprints.as_ref());
        }
        for &(representative, entry) in &activations.bound {
            let encoding = entry.encoding.as_ref().map(EncodingRecord::encoding).transpose();
            let encoding = encoding.map_err(|why| file.imported().misfit(&entry.name, &why))?;
            if encoding.is_some_and(|encoding| !encoding.bits.is_multiple_of(8)) {
                return Err(file.imported().misfit(&entry.name, "has neither 8 nor 16 bits"));
            }
            self.presets.activations.insert(representative, encoding);
        }

        let weights = self.bind_weights(&file, fingerprints.as_ref());
        for &(layer, entry) in &weights.bound {
            self.check_weights(&file, layer, entry)?;
            self.presets.weights.insert(layer, entry.clone());
        }
        if !is_same_model {
            self.warn_of_clipped_weights(&file, &weights.bound);
        }
        self.warn_of_stale_weights(&file, &weights.stale);

        let unknown = self.setup.unknown_names.iter().map(String::as_str);
        let unmatched: Vec<&str> = unknown.chain(activations.unmatched).chain(weights.unmatched).collect();
        let total = file.activations().count() + file.lock.weights.len();
        self.warnings
            .extend(file.imported().report_unmatched(&unmatched, total)?);
        Ok(())
    }

    /// An imported entry with no encoding keeps its tensor in fp16, if the tensor is there and has none already.
    fn keep_imported_floats(&mut self, file: &Encodings) {
        let named = self.values_by_name();
        let mut floats = Vec::new();
        let mut ignored = Vec::new();
        for entry in file.given.iter().filter(|entry| entry.encoding.is_none()) {
            match named
                .get(entry.name.as_str())
                .and_then(|&value| self.groups.representative(value))
            {
                Some(representative) if !self.is_imported(representative) => floats.push((representative, None)),
                _ => ignored.push(entry.name.clone()),
            }
        }
        self.presets.activations.extend(floats);
        if !ignored.is_empty() && self.setup.default_bits.is_some() {
            let message = format!(
                "{} tensor(s) that `{}` leaves as floats are constants or lie inside a layer, and have that layer's precision",
                ignored.len(),
                file.file
            );
            let fix = "To keep a layer in fp16, give its result a float encoding.";
            self.warnings
                .push(Finding::warning(Code::EncodingsChanged, message, fix).with_evidence(ignored));
        }
    }

    /// The activations that the model names.
    fn values_by_name(&self) -> HashMap<&str, Value> {
        let named = self
            .groups
            .names
            .iter()
            .filter(|(_, value)| !self.graph().labels(*value).is_empty());
        named.map(|(name, value)| (name.as_str(), *value)).collect()
    }

    fn bind_activations<'a>(&self, file: &'a Encodings, fingerprints: Option<&Fingerprints>) -> Bindings<'a> {
        let g = self.graph();
        let named = self.values_by_name();
        let representatives = self.groups.representatives().map(|(_, value)| value);
        let candidates: Vec<Value> = representatives.filter(|&value| !self.is_imported(value)).collect();
        let locked = self.bind_lock(&file.lock.tensors, &candidates, fingerprints);

        let mut bound = locked.bound;
        for entry in &file.tensors {
            let Some(&value) = named.get(entry.name.as_str()) else {
                continue;
            };
            if g.labels(value)
                .iter()
                .any(|label| label.name == entry.name && !label.is_rescaled())
            {
                bound.push((value, entry));
            }
        }
        // The entry of a group's member serves the group only if it covers all of it, and its representative has none.
        let mut by_group = BTreeMap::new();
        for (value, entry) in bound {
            let representative = self.groups.representative(value).expect("it is an activation");
            if value == representative {
                by_group.insert(representative, entry);
            } else if covers_group(g, value, representative) {
                by_group.entry(representative).or_insert(entry);
            }
        }
        Bindings {
            bound: by_group.into_iter().collect(),
            ..locked
        }
    }

    fn bind_weights<'a>(&self, file: &'a Encodings, fingerprints: Option<&Fingerprints>) -> Bindings<'a> {
        let g = self.graph();
        let is_layer = |value: &Value| g.op(*value).is_some_and(Op::has_weights);
        let layers = self.groups.activations().map(|(_, value)| value).filter(is_layer);
        let candidates: Vec<Value> = layers
            .filter(|&layer| g.quant_params(g.operands(layer)[1]).is_none())
            .collect();
        let mut bindings = self.bind_lock(&file.lock.weights, &candidates, fingerprints);
        // With other passes, the name of a layer's result can be that of a sum of several layers.
        bindings.bound.retain(|(value, _)| is_layer(value));
        bindings
    }

    /// Binds entries by their fingerprints where those can be compared, and otherwise by their names.
    fn bind_lock<'a>(
        &self,
        entries: &'a [Saved],
        candidates: &[Value],
        fingerprints: Option<&Fingerprints>,
    ) -> Bindings<'a> {
        let mut bindings = Bindings::default();
        let mut by_fingerprint = HashMap::<&Fingerprint, VecDeque<&Saved>>::new();
        let mut by_node = BTreeMap::<&str, Vec<&Saved>>::new();
        let named = self.values_by_name();
        for entry in entries {
            if let (Some(fingerprint), Some(_)) = (&entry.fingerprint, fingerprints) {
                by_fingerprint.entry(fingerprint).or_default().push_back(entry);
            } else if let Some(&value) = named.get(entry.name.as_str()) {
                bindings.bound.push((value, entry));
            } else if let Some((node, _)) = entry.name.rsplit_once('#') {
                by_node.entry(node).or_default().push(entry);
            } else {
                bindings.unmatched.push(&entry.name);
            }
        }

        let mut unnamed = HashMap::<&str, Vec<Value>>::new();
        for &value in candidates {
            let entry = fingerprints.and_then(|all| by_fingerprint.get_mut(all.get(value))?.pop_front());
            match entry {
                Some(entry) => bindings.bound.push((value, entry)),
                None if self.graph().labels(value).is_empty() => {
                    unnamed.entry(&self.graph().origin(value).name).or_default().push(value);
                }
                None => {}
            }
        }
        bindings.stale = by_fingerprint.into_values().flatten().collect();
        // A node's entries are in the order of its tensors. If their numbers differ, it is not decomposed as it was.
        for (node, entries) in by_node {
            match unnamed.get(node) {
                Some(values) if values.len() == entries.len() => {
                    bindings.bound.extend(values.iter().copied().zip(entries))
                }
                _ => bindings
                    .unmatched
                    .extend(entries.iter().map(|entry| entry.name.as_str())),
            }
        }
        bindings
    }

    fn check_weights(&self, file: &Encodings, layer: Value, entry: &Saved) -> Result<()> {
        let g = self.graph();
        let channels = g.ty(g.operands(layer)[2]).elements();
        let is_valid = entry.encoding.as_ref().is_some_and(|record| {
            let has_scales = match record.block_size {
                Some(_) => lpbq::recorded_multiples(record, &g.shape(g.operands(layer)[1])).is_some(),
                None => [1, channels].contains(&record.scales.len()),
            };
            has_scales
                && [0, channels].contains(&record.bias_correction.len())
                && [4, 8, 16].contains(&record.bits)
                && record.zero_points == [1 << (record.bits - 1)]
        });
        if is_valid {
            return Ok(());
        }
        let why = format!(
            "has weights that are not symmetric in 4, 8 or 16 bits, with scales for {channels} channels or LPBQ's for their blocks"
        );
        Err(file.imported().misfit(&entry.name, &why))
    }

    /// New scales are as good as the saved ones, but GPTQ's rounding and a layer's own width are lost with its entry.
    fn warn_of_stale_weights(&mut self, file: &Encodings, stale: &[&Saved]) {
        let default_bits = self.setup.default_bits.map_or(8, |bits| bits.weights);
        let is_lost = |entry: &&&Saved| {
            entry.adjustments.is_some()
                || entry
                    .encoding
                    .as_ref()
                    .is_some_and(|record| record.bits != default_bits || record.block_size.is_some())
        };
        let mut names: Vec<String> = stale.iter().filter(is_lost).map(|entry| entry.name.clone()).collect();
        if names.is_empty() {
            return;
        }
        let message = format!(
            "the rewrites have changed {} layer(s) since `{}` was saved, so its rounding and widths for them are not used",
            names.len(),
            file.file
        );
        names.sort();
        names.truncate(SHOWN);
        let warning = Finding::warning(Code::EncodingsChanged, message, Hint::CalibrateAgain);
        self.warnings.push(warning.with_evidence(names));
    }

    fn warn_of_clipped_weights(&mut self, file: &Encodings, bound: &[(Value, &Saved)]) {
        let g = self.graph();
        let mut clipped = Vec::new();
        for &(layer, entry) in bound {
            let weights = g.operands(layer)[1];
            if let (Some(tensor), None, Some(record)) = (g.tensor(weights), g.quant_params(weights), &entry.encoding)
                && outgrows(tensor, record)
            {
                clipped.push(g.origin(layer).to_string());
            }
        }
        if clipped.is_empty() {
            return;
        }
        let message = format!(
            "`{}` clips the weights of {} layer(s), so it was probably made for other weights",
            file.file,
            clipped.len()
        );
        clipped.truncate(SHOWN);
        let warning = Finding::warning(Code::EncodingsMismatch, message, Hint::CalibrateAgain);
        self.warnings.push(warning.with_evidence(clipped));
    }
}

/// Whether the range of a group's member holds that of its representative: one is computed from the other alone, and
/// keeps all of its elements.
fn covers_group(g: &Graph, member: Value, representative: Value) -> bool {
    let earlier = member.min(representative);
    let mut later = member.max(representative);
    while later > earlier && !matches!(g.op(later), None | Some(Op::Concat(_) | Op::Select(_))) {
        later = g.operands(later)[0];
    }
    later == earlier && g.ty(member).elements() == g.ty(representative).elements()
}

/// Whether some channel would now be given a larger scale than the one that was saved for it.
fn outgrows(weights: &Tensor, saved: &EncodingRecord) -> bool {
    let (scales, saved) = match saved.block_size {
        Some(_) => (lpbq::base_scales(&weights.packed()), &saved.base_scales),
        None => (channel_scales(&weights.packed(), saved.bits), &saved.scales),
    };
    scales
        .iter()
        .zip(saved.iter().cycle())
        .any(|(now, then)| *now > 1.02 * then)
}
