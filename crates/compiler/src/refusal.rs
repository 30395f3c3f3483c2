//! Why a node cannot be compiled.

use hexlift_diag::{Code, Finding};

use crate::graph::Origin;

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

/// A reason and a suggestion, before it is known which node they are about.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    code: Code,
    reason: String,
    advice: &'static str,
}

impl Refusal {
    pub fn new(code: Code, reason: impl Into<String>, advice: &'static str) -> Self {
        Self { code, reason: reason.into(), advice }
    }

    /// The node is valid ONNX, but hexlift cannot run it rightly on the NPU.
    pub fn unsupported(reason: impl Into<String>, advice: &'static str) -> Self {
        Self::new(Code::OpUnsupported, reason, advice)
    }

    /// The node breaks ONNX's rules, at least with the input shapes that were chosen.
    pub fn invalid(reason: impl Into<String>) -> Self {
        let advice = "Check any --shape and --dim, and whether onnx.checker.check_model(full_check=True) passes.";
        Self::new(Code::NodeInvalid, reason, advice)
    }

    /// The same refusal, for the node whose subgraph holds this one.
    pub fn inside(self, origin: &Origin) -> Self {
        Self { reason: format!("within it, {origin}: {}", self.reason), ..self }
    }

    pub fn into_reason(self) -> String {
        self.reason
    }

    pub fn about(self, origin: &Origin) -> Finding {
        origin.blame(Finding::error(self.code, self.reason, self.advice))
    }
}

/// Returns [`Refusal::invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::refusal::Refusal::invalid(format!($($reason)+)));
        }
    }};
}
pub(crate) use ensure;

/// Advice for a step that the NPU cannot take in any form.
pub(crate) const MOVE_OUT: &str =
    "Express this step with other operators, move it into the app, or leave it to the CPU with --allow-cpu.";
