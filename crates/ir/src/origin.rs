//! Where in the source model a node came from.

use std::fmt;

use hexlift_diag::Finding;

/// The source model's node, input or output that a value was made for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The node's name or, if it has none, that of its first output.
    pub name: String,
    /// The operator's name in the model's format, or `input` or `output`.
    pub op_type: String,
}

impl Origin {
    /// The origin with this name and operator.
    pub fn new(name: &str, op_type: &str) -> Self {
        Self {
            name: name.to_owned(),
            op_type: op_type.to_owned(),
        }
    }

    /// Makes a finding about this node, by naming it before the message.
    pub fn blame(&self, finding: Finding) -> Finding {
        finding.at(self).with_node(&self.name)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.op_type.as_str() {
            "input" | "output" => write!(f, "{} `{}`", self.op_type, self.name),
            op_type => write!(f, "node `{}` ({op_type})", self.name),
        }
    }
}
