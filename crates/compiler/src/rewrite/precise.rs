//! Computes exactly what fp16 or int32 could not hold on the way.

use super::Rule;

pub(super) const RULES: &[Rule] = &[];
