//! Why a node cannot be compiled.

use hexlift_diag::{Code, Error, ErrorKind, Finding, Hint};

use crate::origin::Origin;

/// The result of adding nodes to a graph.
pub type Result<T> = std::result::Result<T, NodeError>;

/// A reason and a suggestion, before it is known which node they are about.
#[derive(Clone, Debug)]
pub struct NodeError {
    code: Code,
    reason: String,
    advice: String,
}

/// For a graph that is written in code, where no model's node is to blame.
impl From<NodeError> for Error {
    fn from(error: NodeError) -> Self {
        Self::new(
            ErrorKind::Refused,
            [Finding::error(error.code, error.reason, error.advice)],
        )
    }
}

impl NodeError {
    /// An error with any code. `reason` follows the name of the node, and `advice` is a whole sentence.
    pub fn new(code: Code, reason: impl Into<String>, advice: impl Into<String>) -> Self {
        Self {
            code,
            reason: reason.into(),
            advice: advice.into(),
        }
    }

    /// The node is valid, but hexlift cannot run it rightly on the NPU.
    pub fn unsupported(reason: impl Into<String>, advice: impl Into<String>) -> Self {
        Self::new(Code::OpUnsupported, reason, advice)
    }

    /// The node breaks its format's rules, at least with the input shapes that were chosen.
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::new(Code::NodeInvalid, reason, Hint::CheckShapes)
    }

    /// The same error, for the node whose subgraph holds the node `origin`.
    pub fn inside(self, origin: &Origin) -> Self {
        Self {
            reason: format!("within it, {origin}: {}", self.reason),
            ..self
        }
    }

    /// The reason alone, without the advice.
    pub fn into_reason(self) -> String {
        self.reason
    }

    /// The finding that blames this node.
    pub fn about(self, origin: &Origin) -> Finding {
        origin.blame(Finding::error(self.code, self.reason, self.advice))
    }
}

/// Returns [`NodeError::invalid`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::NodeError::invalid(format!($($reason)+)));
        }
    }};
}

/// Advice for a step that the NPU cannot take in any form.
pub const MOVE_OUT: Hint = Hint::OrRunOnCpu("Express this step with other operators, move it into the app");
