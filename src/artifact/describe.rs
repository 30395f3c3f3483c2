//! Reads the metadata of context binaries with Qualcomm's library, and tells damage from a difference of versions.

use hexlift_artifact::Context;
use hexlift_diag::{Code, Error, Finding, Result, Severity};
use hexlift_qnn::BinaryInfo;
use hexlift_target::SdkVersion;

use crate::toolchain::{
    Toolchain,
    sdk::{Sdk, is_host_refusal},
    worker::{
        Failure, Worker,
        protocol::{Job, Reply, Stage},
    },
};

/// The oldest release whose binaries the pinned libraries are known to read.
const OLDEST_READ: SdkVersion = SdkVersion::new(2, 22, 0);
/// A worker's processor time is limited, so it gets only this many.
const CONTEXTS_PER_WORKER: usize = 100;

/// What could be learnt of a context binary.
pub(crate) enum Description {
    Read(BinaryInfo),
    /// It may be sound, but the SDK cannot read it. The finding is a warning.
    Unread(Finding),
    Damaged(Error),
}

/// Fails only if the SDK does.
pub(crate) fn describe(toolchain: &Toolchain, contexts: &[Context]) -> Result<Vec<Description>> {
    let mut descriptions = Vec::new();
    for batch in contexts.chunks(CONTEXTS_PER_WORKER) {
        let mut idle = None;
        for context in batch {
            descriptions.push(describe_one(toolchain, context, &mut idle)?);
        }
    }
    Ok(descriptions)
}

fn describe_one(toolchain: &Toolchain, context: &Context, idle: &mut Option<Worker>) -> Result<Description> {
    let size = context.blob.len() as u64;
    if let Some(stated) = context.stated_size().filter(|&stated| stated != size) {
        return Ok(damaged(
            context,
            &format!("it has {size} bytes, and says that it has {stated}"),
            Vec::new(),
        ));
    }
    let sdk = match toolchain.sdk() {
        Err(mut error) if error.code() == Code::SdkNotInstalled || is_host_refusal(&error) => {
            let mut finding = error.findings.remove(0).with_severity(Severity::Warning);
            finding.message = format!("only build ids are shown, because {}", finding.message);
            return Ok(Description::Unread(finding));
        }
        sdk => sdk?,
    };
    let start = || {
        toolchain.start_worker(&Job::Describe {
            system: sdk.system_library().into(),
        })
    };
    let mut worker = idle.take().map_or_else(start, Ok)?;
    worker.send(context.blob.extent());
    match worker.receive() {
        Ok(Reply::Described(info)) => {
            *idle = Some(worker);
            Ok(Description::Read(info))
        }
        Ok(other) => Err(other.unexpected()),
        Err(failure) if failure.stage == Stage::ReadBinary => Ok(explain(context, sdk, failure)),
        Err(failure) => Err(failure.into()),
    }
}

/// Qualcomm's reader gives one code, or crashes, whether a binary is damaged or of another version.
fn explain(context: &Context, sdk: &Sdk, failure: Failure) -> Description {
    let path = context.blob.path().display();
    let (code, maker, fix) = match context.build_id() {
        Some(id) if id.version > sdk.version => {
            let fix = format!("Pass --sdk with QAIRT {} or newer.", id.version);
            (Code::ContextNewerThanRuntime, id, fix)
        }
        Some(id) if id.version < OLDEST_READ => (
            Code::ContextUnreadable,
            id,
            "Compile it again, or pass that release's folder with --sdk.".to_owned(),
        ),
        _ => {
            return damaged(
                context,
                &format!("QAIRT {} cannot read it", sdk.version),
                failure.evidence(),
            );
        }
    };
    let message = format!(
        "`{path}` was made by QAIRT {}, and {} cannot read it",
        maker.version, sdk.version
    );
    Description::Unread(Finding::warning(code, message, fix))
}

fn damaged(context: &Context, why: &str, evidence: Vec<String>) -> Description {
    let maker = context
        .build_id()
        .map(|id| format!(", made by QAIRT {},", id.text))
        .unwrap_or_default();
    let message = format!(
        "the context binary in `{}`{maker} is truncated or damaged: {why}",
        context.blob.path().display()
    );
    let mut error = Error::bad_input(
        Code::ContextUnreadable,
        message,
        "Copy or compile it again, and compare the sizes.",
    );
    error.findings[0].evidence = evidence;
    Description::Damaged(error)
}
