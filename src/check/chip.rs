//! Whether a context binary fits a chip.

use hexlift_diag::{Code, Finding, Severity};
use hexlift_explain::Cause;
use hexlift_target::Soc;
use hexlift_tensor::DType;

use crate::artifact::ContextReport;

/// `is_fp16` is what the manifest or the wrapping states.
pub(super) fn problems(context: &ContextReport, is_fp16: Option<bool>, soc: &Soc) -> Vec<Finding> {
    if context.soc_model == soc.model && context.htp_arch.is_none_or(|arch| arch == soc.htp_arch) {
        return vtcm(context, soc).filter(Finding::is_error).into_iter().collect();
    }
    [
        architecture(context, soc),
        vtcm(context, soc),
        fp16(context, is_fp16, soc),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn recompile(soc: &Soc) -> String {
    format!("Compile it for this chip, with --soc {}.", soc.part)
}

fn architecture(context: &ContextReport, soc: &Soc) -> Option<Finding> {
    const FIRST_WITH_NEW_CODE: u32 = 73;
    let path = context.path.display();
    let theirs = soc.htp_arch;
    let Some(ours) = context.htp_arch else {
        return Some(Cause::warning(
            Code::NotChecked,
            format!("`{path}` does not say which architecture it is for"),
        ));
    };
    let (severity, verdict) = match ours {
        _ if ours == theirs => return None,
        _ if ours > theirs => (Severity::Error, "which cannot run a newer architecture's binary"),
        _ if (ours + 1..=theirs).contains(&FIRST_WITH_NEW_CODE) => (Severity::Error, "which cannot run V68's or V69's"),
        _ => (
            Severity::Warning,
            "and whether that runs an older architecture's binary is not known",
        ),
    };
    let made_for = context.soc.as_deref().unwrap_or("no particular chip");
    let message = format!(
        "`{path}` is for {made_for} (HTP V{ours}), but the target is {} (V{theirs}), {verdict}",
        soc.part
    );
    let evidence = [
        format!("{path}: soc_model {}, V{ours}", context.soc_model),
        format!("{soc}: soc_model {}, V{theirs}", soc.model),
    ];
    Some(
        Finding::error(Code::WrongSocTarget, message, recompile(soc))
            .with_severity(severity)
            .with_evidence(evidence),
    )
}

fn vtcm(context: &ContextReport, soc: &Soc) -> Option<Finding> {
    let graph = context.graphs.iter().max_by_key(|graph| graph.vtcm_bytes)?;
    let path = context.path.display();
    let Some((bytes, has)) = graph.vtcm_bytes.zip(soc.vtcm_mb) else {
        return Some(Cause::warning(
            Code::NotChecked,
            format!("the VTCM of `{path}` or of {} is not known", soc.part),
        ));
    };
    (bytes > has << 20).then(|| {
        let message = format!(
            "`{path}` asks for {} MB of VTCM, and {} has {has} MB",
            bytes.div_ceil(1 << 20),
            soc.part
        );
        let evidence = format!("graph `{}`: {bytes} bytes", graph.name);
        Finding::error(Code::VtcmTooLarge, message, recompile(soc)).with_evidence([evidence])
    })
}

fn fp16(context: &ContextReport, is_fp16: Option<bool>, soc: &Soc) -> Option<Finding> {
    if soc.fp16 || Soc::from_model(context.soc_model).is_some_and(|made_for| !made_for.fp16) {
        return None;
    }
    let tensors = || {
        context
            .graphs
            .iter()
            .flat_map(|graph| graph.inputs.iter().chain(&graph.outputs))
    };
    let of_type = |dtype| {
        tensors()
            .find(|tensor| tensor.dtype == dtype)
            .map(|tensor| format!("`{}` is {dtype}", tensor.name))
    };
    let stated = (is_fp16 == Some(true)).then(|| "its manifest or its compile settings say fp16".to_owned());
    let (severity, verb, evidence) = match stated.or_else(|| of_type(DType::Float16)) {
        Some(evidence) => (Severity::Error, "computes", evidence),
        None if is_fp16 == Some(false) => return None,
        // A quantized graph can have float inputs too, and a binary does not tell what lies between.
        None => (Severity::Warning, "may compute", of_type(DType::Float32)?),
    };
    let message = format!(
        "`{}` {verb} in fp16, which {} does not have",
        context.path.display(),
        soc.part
    );
    Some(
        Cause::error(Code::Fp16Unsupported, message)
            .with_severity(severity)
            .with_evidence([evidence]),
    )
}
