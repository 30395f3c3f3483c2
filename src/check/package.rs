//! Checks the file around the contexts: a `.pte` against its runtime, and an app's packaging.

use hexlift_artifact::{Content, Item, Role};
use hexlift_diag::{Code, Finding};
use hexlift_explain::Cause;

use crate::bundle::{Deployment, compiles_on_device};

pub(super) fn problems(deployment: &Deployment) -> Vec<Finding> {
    let item = &deployment.item;
    let mut findings: Vec<_> = item.flattened().filter_map(|item| layout(item, deployment)).collect();
    if let Content::Apk { declares_fastrpc } = item.content {
        if !declares_fastrpc {
            let message = "the app's manifest does not declare libcdsprpc.so, which is hidden from apps that target Android 12 or later";
            let evidence = format!("{}!/AndroidManifest.xml", item.path.display());
            findings.push(Cause::error(Code::CdsprpcNotVisible, message).with_evidence([evidence]));
        }
        findings.extend(unextracted_skel(item));
    }
    let uncompiled = item.flattened().filter(|item| compiles_on_device(item)).map(|item| {
        let message = format!(
            "`{}` is compiled on the device, so its fit to the chip is not known",
            item.path.display()
        );
        Finding::warning(
            Code::NotChecked,
            message,
            "Compile it ahead of time, with `hexlift compile`.",
        )
    });
    findings.extend(uncompiled);
    if item
        .flattened()
        .all(|item| item.contexts.is_empty() && !compiles_on_device(item))
    {
        let message = format!(
            "`{}` holds no graph compiled for the NPU, so only libraries were checked",
            item.path.display()
        );
        findings.push(Finding::warning(
            Code::NotChecked,
            message,
            "Compile the model with `hexlift compile`, and check that.",
        ));
    }
    findings
}

fn layout(item: &Item, deployment: &Deployment) -> Option<Finding> {
    let Content::Pte { layout: Some(layout) } = item.content else {
        return None;
    };
    let path = item.path.display();
    let Some(release) = deployment.target.requested.executorch else {
        let message = format!("`{path}` loads only in ExecuTorch {layout}");
        return Some(Finding::note(
            Code::NotChecked,
            message,
            "Pass --executorch with the app's release to check that.",
        ));
    };
    (release.layout() != layout).then(|| {
        let message = format!("`{path}` is laid out for ExecuTorch {layout}, and {release} cannot read that");
        let fix = format!("Compile it again with --executorch {release}, or move the app to ExecuTorch {layout}.");
        let evidence = format!("ExecuTorch {release} reads the layout of {}", release.layout());
        Finding::error(Code::FrameworkVersionMismatch, message, fix).with_evidence([evidence])
    })
}

/// Gradle stores libraries uncompressed exactly when the installer is to leave them in the APK.
fn unextracted_skel(apk: &Item) -> Option<Finding> {
    let is_skel = |item: &&Item| matches!(&item.content, Content::Library(library) if library.role == Role::Skel);
    let is_stored = |item: &&Item| item.blob.as_ref().is_some_and(|blob| blob.extent().file() == apk.path);
    let skel = apk
        .members
        .iter()
        .filter(is_skel)
        .filter(|member| member.path.to_string_lossy().contains("!/lib/"))
        .find(is_stored)?;
    let message = "the Skel is not compressed, so it probably stays inside the APK, where the DSP cannot open it";
    Some(Cause::warning(Code::SkelNotFound, message).with_evidence([skel.path.display().to_string()]))
}
