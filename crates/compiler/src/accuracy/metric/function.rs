//! A user's own metric.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use hexlift_diag::Result;
use hexlift_tensor::Tensor;

/// One sample, with each tensor under the model's name for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FunctionSample {
    /// The inputs.
    pub inputs: Vec<(String, Tensor)>,
    /// The float model's outputs.
    pub expected: Vec<(String, Tensor)>,
    /// The build's outputs.
    pub actual: Vec<(String, Tensor)>,
}

type Function = dyn Fn(&FunctionSample) -> Result<f64> + Send + Sync;

/// A function that scores one sample. More is better. It may be called from any thread, and again for each build.
#[derive(Clone)]
pub struct MetricFunction {
    name: String,
    function: Arc<Function>,
}

impl MetricFunction {
    /// Reports call it by `name`.
    pub fn new(name: &str, function: impl Fn(&FunctionSample) -> Result<f64> + Send + Sync + 'static) -> Self {
        Self {
            name: name.to_owned(),
            function: Arc::new(function),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn call(&self, sample: &FunctionSample) -> Result<f64> {
        (self.function)(sample)
    }
}

// The options that hold one can cross a `catch_unwind`. Nothing calls a function again after it has panicked.
impl UnwindSafe for MetricFunction {}
impl RefUnwindSafe for MetricFunction {}

impl fmt::Debug for MetricFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for MetricFunction {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.function, &other.function)
    }
}
