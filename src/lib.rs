//! Compiles ONNX models for the Snapdragon NPU with Qualcomm's compiler, checks them on its emulator, and deploys them.
//!
//! Each command of the `hexlift` program is a method of [`Session`], but for [`explain_log`], which needs none.
//!
//! ```no_run
//! use hexlift::{CompileOptions, Session, Soc};
//!
//! let session = Session::builder().build()?;
//! let compiled = session.compile(&CompileOptions::new("model.onnx", Soc::find("8 Gen 3")?))?;
//! for output in compiled.verification.iter().flat_map(|verification| &verification.outputs) {
//!     println!("{}: {:.2}% from the CPU's result", output.name, 100.0 * output.error);
//! }
//! # Ok::<(), hexlift::Error>(())
//! ```
//!
//! Qualcomm's libraries and ONNX Runtime run in worker processes, never in yours. A worker is the `hexlift` program on
//! the `PATH`. To do without it, call [`serve_if_worker`] first in your own `main`, and name your own program in
//! [`SessionBuilder::worker_program`].
//!
//! Every failure is an [`Error`] made of [`Finding`]s, each with a stable code, the cause and the fix.

#![forbid(unsafe_code)]

mod artifact;
mod bundle;
mod cache;
mod check;
mod compile;
mod data;
mod deploy;
mod doctor;
mod event;
mod executor;
mod genie;
mod hub;
mod inspect;
mod libraries;
mod llm;
mod parallel;
mod profile;
mod remote;
mod run;
mod runner;
mod selftest;
mod session;
mod signatures;
mod source;
mod stages;
mod target;
mod toolchain;
mod verify;

pub use hexlift_artifact::{
    BuildVerdict, BundleManifest, GenieConfig, Library, Manifest, Platform, Preprocessing, PreprocessingOverrides,
    Resize, Role, StateLink,
};
pub use hexlift_compiler::{
    BlockSize, Choice, Drift, Encodings, ExactForm, FunctionSample, LabelledScore, Metric as TaskMetric,
    MetricFunction, MetricKind, Precision, QuantizeSettings, RangeMethod, Remedy, Rounding,
};
pub use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
pub use hexlift_explain::{Cause, Explanation, Verdict, explain_code, explain_log};
pub use hexlift_frontend::{CpuNode, Edits, InputShapes};
pub use hexlift_llm::{Decoding, Turn};
pub use hexlift_target::{ExecuTorch, LiteRt, Os, PteLayout, Release, SdkVersion, Soc};
pub use hexlift_tensor::{DType, Encoding, ImageForm, PixelNormalization, Tensor, TensorType};

pub use crate::{
    artifact::{ContextReport, GraphReport, TensorReport},
    cache::CacheUsage,
    check::CheckReport,
    compile::{
        AutoOptions, CompileOptions, Compiled, CompiledFile, Crossings, PrecisionSearch, Profile, ProfileOptions,
        Repair, TuneOptions, Tuning, TuningTrial, WeighedBuild, WeighedMetric,
    },
    data::{AudioOptions, Data, NamedTensors, write_npz},
    deploy::{AndroidApp, DeployOptions, Deployed, DeployedFile},
    doctor::{Diagnosis, Observation},
    event::Event,
    inspect::{Checked, Dimension, DlcReport, Inspection, MethodReport, ModelReport, PartitionReport, ValueReport},
    libraries::LibraryFile,
    llm::{
        Answer, BuiltBundle, Chat, ChatOptions, DecodeForecast, Forecast, GenieCheck, GraphTime, LlmOptions,
        LlmVerification, SimulationCheck,
    },
    profile::{Bound, ForecastRange, LayerTime, Timing},
    remote::{DeviceRun, Latency, OnDevice},
    run::{Description, LoadOptions, Loaded, Port as LoadedPort, Ran, RunOptions},
    runner::{RunnerFiles, RunnerSystem},
    selftest::{CaseReport, CaseStatus, Selftest, SelftestOptions},
    session::{Session, SessionBuilder},
    stages::Choices,
    target::{Target, TargetReport},
    toolchain::{
        sdk::{Added, DeviceLibraries, Sdk, SdkReason},
        worker::{Traffic, serve_if_worker},
    },
    verify::{
        Confirmation, LayerCheck, Metric, MetricCheck, OutputCheck, PlanCheck, ScoredOn, Tolerance, Verification,
        VerifyOptions,
    },
};
