//! Finds the layers that are given a precision by name.

use hexlift_diag::{Code, Error, Hint, Result};
use hexlift_ir::{Value, ops::Op};
use wildmatch::WildMatch;

use super::quantizer::{Overrides, Quantizer};

impl Quantizer {
    pub(super) fn overrides_by_name(&self) -> Result<Overrides> {
        let g = self.graph();
        let mut overrides = Overrides::default();
        for (pattern, precision) in &self.setup.settings.layers {
            let bits = precision.bits();
            for value in self.matching(pattern)? {
                let representative = self.groups.representative(value).expect("it has a name");
                if self.is_imported(representative) {
                    let message = format!("a precision is set for `{pattern}`, whose encoding is given, and is kept");
                    let fix = "Change it in the encodings file, or quantize the float model.";
                    return Err(Error::bad_input(Code::Usage, message, fix));
                }
                overrides
                    .activations
                    .insert(representative, bits.map(|bits| bits.activations));
                let Some(bits) = bits else { continue };
                overrides.weights.insert(value, bits.weights);
                // A layer computes in the most bits that it reads or writes, so with fewer its input has to follow.
                if g.op(value).is_some_and(Op::has_weights)
                    && let Some(input) = self.groups.representative(g.operands(value)[0])
                    && self.activation_bits(input).is_none_or(|usual| usual > bits.activations)
                {
                    overrides.activations.entry(input).or_insert(Some(bits.activations));
                }
            }
        }
        Ok(overrides)
    }

    /// The activations whose name, or whose node's name, fits a pattern. There is at least one.
    fn matching(&self, pattern: &str) -> Result<Vec<Value>> {
        let wildcards = WildMatch::new(pattern);
        let mut values = Vec::new();
        for (name, value) in &self.groups.names {
            if wildcards.matches(name) || wildcards.matches(&self.graph().origin(*value).name) {
                values.push(*value);
            }
        }
        if values.is_empty() {
            let message = format!("a precision is set for `{pattern}`, which is no layer of the compiled graph");
            return Err(Error::bad_input(Code::Usage, message, Hint::ListLayers));
        }
        Ok(values)
    }
}
