//! The kinds of finding. `crates/explain/data` has the meaning and the usual fix of each.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! codes {
    ($($variant:ident = $name:literal,)*) => {
        /// The stable name of a kind of problem. `hexlift explain CODE` describes each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Code {
            $(#[doc = concat!("`", $name, "`")] #[serde(rename = $name)] $variant,)*
        }

        impl Code {
            /// Every code.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in messages and in JSON, such as `fp16-unsupported`.
            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

codes! {
    // What goes wrong with QNN, in any tool.
    BackendLibNotLoadable = "backend-lib-not-loadable",
    FrameworkVersionMismatch = "framework-version-mismatch",
    SocUnsupported = "soc-unsupported",
    StubMissing = "stub-missing",
    CdsprpcNotVisible = "cdsprpc-not-visible",
    DspPermissionDenied = "dsp-permission-denied",
    DspSessionFailed = "dsp-session-failed",
    SkelNotFound = "skel-not-found",
    DspDependencyMissing = "dsp-dependency-missing",
    DspSignatureRejected = "dsp-signature-rejected",
    StubSkelVersionMismatch = "stub-skel-version-mismatch",
    VendorLibShadowing = "vendor-lib-shadowing",
    GenieConfigInvalid = "genie-config-invalid",
    ContextUnreadable = "context-unreadable",
    ContextNewerThanRuntime = "context-newer-than-runtime",
    WrongSocTarget = "wrong-soc-target",
    VtcmTooLarge = "vtcm-too-large",
    DeviceMemoryExhausted = "device-memory-exhausted",
    GraphExecuteFailed = "graph-execute-failed",
    SilentCpuFallback = "silent-cpu-fallback",
    WrongOutputLayout = "wrong-output-layout",
    WrongOutputFp16Overflow = "wrong-output-fp16-overflow",
    WrongOutputQuantizedIo = "wrong-output-quantized-io",
    DynamicShape = "dynamic-shape",
    Fp16Unsupported = "fp16-unsupported",
    OpNeedsNewerArch = "op-needs-newer-arch",
    OpValidationFailed = "op-validation-failed",
    OpPrepareFailed = "op-prepare-failed",
    OpExceedsTcm = "op-exceeds-tcm",
    GraphTooLarge = "graph-too-large",
    ContextSerializeFailed = "context-serialize-failed",
    HostLibMissing = "host-lib-missing",
    PythonEnvMismatch = "python-env-mismatch",
    HostOom = "host-oom",
    NdkMismatch = "ndk-mismatch",
    // What only hexlift reports.
    Usage = "usage",
    FileNotFound = "file-not-found",
    FileAccess = "file-access",
    DiskFull = "disk-full",
    ToolMissing = "tool-missing",
    InternalError = "internal-error",
    WorkerCrashed = "worker-crashed",
    WorkerMissing = "worker-missing",
    UnknownSoc = "unknown-soc",
    SdkUnknown = "sdk-unknown",
    SdkExists = "sdk-exists",
    SdkNotInstalled = "sdk-not-installed",
    SdkDownloadFailed = "sdk-download-failed",
    SdkDamaged = "sdk-damaged",
    EnvironmentConflict = "environment-conflict",
    ModelUnreadable = "model-unreadable",
    ModelInvalid = "model-invalid",
    ModelMismatch = "model-mismatch",
    WeightsMissing = "weights-missing",
    WeightsOutsideFolder = "weights-outside-folder",
    WeightsUnreadable = "weights-unreadable",
    CalibrationMissing = "calibration-missing",
    CalibrationInvalid = "calibration-invalid",
    EncodingsUnreadable = "encodings-unreadable",
    EncodingsMismatch = "encodings-mismatch",
    EncodingsChanged = "encodings-changed",
    LayerDrift = "layer-drift",
    ExactFormsUsed = "exact-forms-used",
    SelftestFailed = "selftest-failed",
    OpsetUnsupported = "opset-unsupported",
    OpUnsupported = "op-unsupported",
    NodeInvalid = "node-invalid",
    NodesUnchecked = "nodes-unchecked",
    TensorTooLarge = "tensor-too-large",
    TensorUnknown = "tensor-unknown",
    CutInvalid = "cut-invalid",
    StateInvalid = "state-invalid",
    MostlyOnCpu = "mostly-on-cpu",
    ShapeMismatch = "shape-mismatch",
    InputUnreadable = "input-unreadable",
    InputMismatch = "input-mismatch",
    LlmUnsupported = "llm-unsupported",
    ModelDownloadFailed = "model-download-failed",
    AdapterMismatch = "adapter-mismatch",
    WeightsRoundedAgain = "weights-rounded-again",
    TokenizerMismatch = "tokenizer-mismatch",
    ChatTemplateInvalid = "chat-template-invalid",
    ReferenceFailed = "reference-failed",
    VerificationFailed = "verification-failed",
    CompilerFault = "compiler-fault",
    CompilerHung = "compiler-hung",
    Repaired = "repaired",
    VerificationNeedsData = "verification-needs-data",
    MetricMismatch = "metric-mismatch",
    MetricFailed = "metric-failed",
    MetricUncertain = "metric-uncertain",
    TooFewSamples = "too-few-samples",
    LabelsMismatch = "labels-mismatch",
    ModelRandom = "model-random",
    ArtifactFailedVerification = "artifact-failed-verification",
    OutputWouldOverwrite = "output-would-overwrite",
    WorkTooLarge = "work-too-large",
    EmulatorUnsupported = "emulator-unsupported",
    GraphUnknown = "graph-unknown",
    ManifestUnreadable = "manifest-unreadable",
    ArtifactDamaged = "artifact-damaged",
    ArtifactUnknown = "artifact-unknown",
    ArtifactUnreadable = "artifact-unreadable",
    ArtifactIncomplete = "artifact-incomplete",
    ArtifactInconsistent = "artifact-inconsistent",
    ArtifactNeedsRuntime = "artifact-needs-runtime",
    ArtifactNotRunnable = "artifact-not-runnable",
    ArchiveTooLarge = "archive-too-large",
    PathOutsideFolder = "path-outside-folder",
    ChoicesUnreadable = "choices-unreadable",
    Tuning = "tuning",
    SlowLayer = "slow-layer",
    SlowGraph = "slow-graph",
    NoForecast = "no-forecast",
    ProfileUncertain = "profile-uncertain",
    DeviceNotFound = "device-not-found",
    DeviceAmbiguous = "device-ambiguous",
    DeviceUnauthorized = "device-unauthorized",
    DeviceUnreachable = "device-unreachable",
    DeviceLinkLost = "device-link-lost",
    DeviceTimeout = "device-timeout",
    DeviceLog = "device-log",
    LibrariesMissing = "libraries-missing",
    RunnerMissing = "runner-missing",
    RunnerBuildFailed = "runner-build-failed",
    NotChecked = "not-checked",
    UnknownFailure = "unknown-failure",
    LogUndecided = "log-undecided",
    LogEmpty = "log-empty",
    Consequence = "consequence",
    Harmless = "harmless",
    Healthy = "healthy",
    StatusCode = "status-code",
}

impl Code {
    /// The code with this name.
    pub fn find(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.as_str() == name)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
