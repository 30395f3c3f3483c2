//! `selftest`: a small model for every operator, compiled and run as a user's would be.

mod case;
mod junit;

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use hexlift_compiler::Precision;
use hexlift_device::quote;
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;
use serde::Serialize;

use self::case::Case;
use crate::{
    compile::{self, CompileOptions},
    data::Data,
    doctor::SmokeTest,
    event::Event,
    parallel,
    remote::OnDevice,
    toolchain::Toolchain,
    verify::{self, Verification, VerifyOptions},
};

/// One operator alone has to do better than a whole model.
const FP16_ERROR: f64 = 0.01;

/// One fault is that the compiler never ends. It is stopped this much later than the run with the workaround suggests.
const HANG: Duration = Duration::from_secs(3);

/// Which cases to run, and for what.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelftestOptions {
    /// The chip.
    pub soc: &'static Soc,
    /// By default fp16, or w8a16 on a chip that has none.
    pub precision: Option<Precision>,
    /// Whole names of cases, or else parts of names, in any letter case. With none, all cases run.
    pub filters: Vec<String>,
    /// The device to run on, in place of the emulator.
    pub device: Option<OnDevice>,
}

impl SelftestOptions {
    /// Every case, on the emulator.
    pub fn new(soc: &'static Soc) -> Self {
        Self {
            soc,
            precision: None,
            filters: Vec::new(),
            device: None,
        }
    }
}

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CaseStatus {
    /// It gave the CPU's result.
    Passed,
    /// It was refused for this chip and precision, as a model with it would be.
    Unsupported,
    /// It gave another result, or something crashed.
    Failed,
}

/// One case.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseReport {
    /// The operator and a variant, as in `Conv/depthwise`. `ms.` marks those of `com.microsoft`.
    pub name: String,
    /// The arithmetic that it ran in. An `erratum/` case runs in the one that shows its fault.
    pub precision: Precision,
    /// How it ended.
    pub status: CaseStatus,
    /// Why it did not pass.
    pub finding: Option<Finding>,
    /// For an `erratum/` case that passed: whether it goes wrong here without hexlift's workaround.
    pub has_fault: Option<bool>,
    /// The command that runs it alone.
    pub command: String,
    /// How long it took.
    pub seconds: f64,
}

/// The results of a self-test whose setup worked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Selftest {
    /// Whether no case failed.
    pub passed: bool,
    /// The chip's part number.
    pub soc: String,
    /// The arithmetic that all the cases ran in, or if they differ, the one that was asked for.
    pub precision: Precision,
    /// The device that ran the cases, unless the emulator did.
    pub device: Option<String>,
    /// In order of name.
    pub cases: Vec<CaseReport>,
    /// An error for each case that failed.
    pub findings: Vec<Finding>,
}

impl Selftest {
    /// How many cases ended this way.
    pub fn count(&self, status: CaseStatus) -> usize {
        self.cases.iter().filter(|case| case.status == status).count()
    }
}

/// A second run of an erratum's case, without its workaround.
#[derive(Clone, Copy)]
struct Reproduction {
    erratum: &'static str,
    deadline: Instant,
}

fn chosen(filters: &[String]) -> Result<Vec<Case>> {
    let mut cases = case::all();
    let names: Vec<String> = cases.iter().map(|case| case.name.to_lowercase()).collect();
    let filters: Vec<String> = filters.iter().map(|filter| filter.trim().to_lowercase()).collect();
    let takes = |filter: &String, name: &String| {
        if names.contains(filter) {
            name == filter
        } else {
            name.contains(filter)
        }
    };
    if let Some(filter) = filters
        .iter()
        .find(|filter| !names.iter().any(|name| takes(filter, name)))
    {
        let fix = "Name an ONNX operator that docs/operators.md lists, or a part of one, such as conv.";
        return Err(Error::bad_input(
            Code::Usage,
            format!("no case has `{filter}` in its name"),
            fix,
        ));
    }
    cases.retain(|case| filters.is_empty() || filters.iter().any(|filter| takes(filter, &case.name.to_lowercase())));
    Ok(cases)
}

pub(crate) fn selftest(toolchain: &Toolchain, options: &SelftestOptions) -> Result<Selftest> {
    let mut cases = chosen(&options.filters)?;
    let soc = options.soc;
    cases.retain(|case| soc.fp16 || case.erratum.is_none_or(|erratum| erratum.precision != Precision::Fp16));
    let precision = options
        .precision
        .unwrap_or(if soc.fp16 { Precision::Fp16 } else { Precision::W8A16 });
    check_setup(toolchain, options, precision).map_err(|mut error| {
        error.findings.truncate(1);
        error.findings[0]
            .message
            .insert_str(0, "no case was run, because the setup does not work: ");
        if error.code() == Code::Fp16Unsupported && !soc.fp16 {
            // `compile`'s advice names a flag that `selftest` lacks.
            error.findings[0].fix = "Leave out --precision, to test it in w8a16.".to_owned();
        }
        error
    })?;

    let precision_of = |case: &Case| case.erratum.map_or(precision, |erratum| erratum.precision);
    let mut precisions: Vec<_> = cases.iter().map(precision_of).collect();
    precisions.dedup();
    let shared = if let [only] = precisions[..] { only } else { precision };
    toolchain.report(Event::Stage(&format!(
        "Running {} case(s) in {shared} for {}",
        cases.len(),
        soc.part
    )));
    let quiet = toolchain.without_progress()?;
    let done = AtomicU64::new(0);
    let total = cases.len() as u64;
    let repeat = repeat_command(toolchain, options, precision);
    let run = |case: Case| {
        let began = Instant::now();
        let precision = precision_of(&case);
        let (status, finding) = judge(&quiet, &case, options, precision, None);
        let mut has_fault = None;
        if let (Some(erratum), CaseStatus::Passed) = (case.erratum, status) {
            let reproduction = Reproduction {
                erratum: erratum.name,
                deadline: Instant::now() + HANG + 2 * began.elapsed(),
            };
            has_fault = Some(judge(&quiet, &case, options, precision, Some(reproduction)).0 != CaseStatus::Passed);
        }
        toolchain.report(Event::Progress {
            done: done.fetch_add(1, Ordering::Relaxed) + 1,
            total,
        });
        let command = format!("hexlift selftest {} {repeat}", case.name);
        let seconds = began.elapsed().as_secs_f64();
        Ok::<_, Error>(CaseReport {
            name: case.name,
            precision,
            status,
            finding,
            has_fault,
            command,
            seconds,
        })
    };
    let cases = parallel::run(
        cases,
        if options.device.is_some() {
            1
        } else {
            parallel::count(0)
        },
        run,
    )?;

    let failure = |case: &CaseReport| {
        if case.status != CaseStatus::Failed {
            return None;
        }
        let cause = case.finding.as_ref()?;
        let fix = format!(
            "The setup works, so this is a fault in hexlift or QNN. Please report `{} -v`.",
            case.command
        );
        let finding = Finding::error(Code::SelftestFailed, format!("{}: {}", case.name, cause.message), fix);
        Some(finding.with_evidence(cause.evidence.clone()))
    };
    let findings: Vec<_> = cases.iter().filter_map(failure).collect();
    let device = options.device.as_ref().and_then(|device| device.target.device.clone());
    Ok(Selftest {
        passed: findings.is_empty(),
        soc: soc.part.clone(),
        precision: shared,
        device,
        cases,
        findings,
    })
}

fn check_setup(toolchain: &Toolchain, options: &SelftestOptions, precision: Precision) -> Result<()> {
    toolchain.sdk()?;
    toolchain.reference_library()?;
    toolchain.report(Event::Stage("Checking the setup"));
    let smoke_test = SmokeTest::new()?;
    let quiet = toolchain.without_progress()?;
    smoke_test.on_cpu(&quiet)?;
    smoke_test.on_npu_in(precision, &quiet, options.soc, options.device.clone())
}

/// The flags that give the same setup again.
fn repeat_command(toolchain: &Toolchain, options: &SelftestOptions, precision: Precision) -> String {
    let target = options
        .device
        .as_ref()
        .map(|device| device.target.clone())
        .unwrap_or_default();
    let flags = [
        ("--device", target.device),
        ("--libs", target.libs.map(|path| path.display().to_string())),
        ("--runner", target.runner.map(|path| path.display().to_string())),
        ("--device-dir", target.folder),
        (
            "--sdk",
            toolchain
                .settings
                .requested_sdk
                .as_ref()
                .map(|sdk| sdk.display().to_string()),
        ),
    ];
    let given = flags
        .into_iter()
        .filter_map(|(flag, value)| Some(format!(" {flag} {}", quote(&value?))));
    format!(
        "--soc {} --precision {precision}{}",
        options.soc.part,
        given.collect::<String>()
    )
}

fn judge(
    toolchain: &Toolchain,
    case: &Case,
    options: &SelftestOptions,
    precision: Precision,
    reproduction: Option<Reproduction>,
) -> (CaseStatus, Option<Finding>) {
    const REFUSALS: [Code; 3] = [Code::OpUnsupported, Code::OpValidationFailed, Code::Fp16Unsupported];
    match run_case(toolchain, case, options, precision, reproduction) {
        Ok(verification) if verification.passed => (CaseStatus::Passed, None),
        Ok(verification) => (CaseStatus::Failed, verification.findings.into_iter().next()),
        Err(Error { kind, findings, .. }) => {
            let is_refusal = kind == ErrorKind::Refused && REFUSALS.contains(&findings[0].code);
            (
                if is_refusal {
                    CaseStatus::Unsupported
                } else {
                    CaseStatus::Failed
                },
                findings.into_iter().next(),
            )
        }
    }
}

fn run_case(
    toolchain: &Toolchain,
    case: &Case,
    options: &SelftestOptions,
    precision: Precision,
    reproduction: Option<Reproduction>,
) -> Result<Verification> {
    let folder = tempfile::tempdir()?;
    let (model, inputs) = case.build();
    let [source, binary] = ["selftest.onnx", "selftest.bin"].map(|name| folder.path().join(name));
    fs_err::write(&source, model.to_bytes())?;
    let data = Data::Samples(vec![inputs]);
    let mut compile = CompileOptions::new(&source, options.soc);
    compile.output = Some(binary.clone());
    compile.verify = false;
    if precision != Precision::Fp16 {
        compile.quantize.precision = Some(precision);
        compile.calibration = vec![data.clone()];
    }
    if let Some(Reproduction { erratum, deadline }) = reproduction {
        compile.disabled_rules.push(erratum.to_owned());
        compile.deadline = Some(deadline);
    }
    let compiled = compile::compile(toolchain, &compile)?;
    fs_err::write(&source, case.reference().to_bytes())?;
    let mut verify = VerifyOptions {
        data: Some(data),
        device: options.device.clone(),
        ..VerifyOptions::new(binary, source)
    };
    verify.tolerance.error = (compiled.outputs[0].precision == "fp16").then_some(FP16_ERROR);
    verify::verify(toolchain, &verify)
}
