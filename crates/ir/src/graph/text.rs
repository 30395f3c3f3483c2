//! Prints a graph.

use std::fmt;

use super::{Graph, Source, Value};

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |&value: &Value| {
            self.tensor(value)
                .map_or_else(|| format!("%{}", value.0), |tensor| format!("{tensor:?}"))
        };
        for (value, _) in self.live() {
            let definition = match self.source(value) {
                Source::Constant(_) => continue,
                Source::Input => self.origin(value).to_string(),
                Source::Op(op, operands) => {
                    format!("{op:?} {}", operands.iter().map(name).collect::<Vec<_>>().join(", "))
                }
            };
            writeln!(f, "{}: {} = {definition}", name(&value), self.ty(value))?;
        }
        self.outputs
            .iter()
            .try_for_each(|(output, value)| writeln!(f, "output `{output}` = {}", name(value)))
    }
}
