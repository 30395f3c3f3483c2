//! The packages on Maven that load an artifact in an app.

use hexlift_artifact::Content;
use hexlift_diag::{Code, Finding};
use hexlift_target::{ExecuTorch, LiteRt, QnnRuntime, Release, SdkVersion, Wheel};

use crate::bundle::Deployment;

/// Earlier releases of the provider look for the NPU in `/dev`, which an app may not list.
const OLDEST_PROVIDER_FOR_APPS: SdkVersion = SdkVersion::new(2, 49, 0);

/// Their coordinates, and a warning for each framework of which no package fits.
/// `libraries` is the release of Qualcomm's libraries that the app gets as files, if it gets any.
pub(super) fn dependencies(deployment: &Deployment, libraries: Option<SdkVersion>) -> (Vec<String>, Vec<Finding>) {
    let wanted = deployment.wanted();
    let runtime = wanted.maven_version(libraries);
    let mut packages = Vec::new();
    let mut findings = Vec::new();
    let mut unfit = |message: String, fix: String| {
        findings.push(Finding::warning(Code::FrameworkVersionMismatch, message, fix));
    };

    let mut layouts: Vec<_> = deployment
        .item
        .flattened()
        .filter_map(|item| match item.content {
            Content::Pte { layout } => layout,
            _ => None,
        })
        .collect();
    layouts.sort();
    layouts.dedup();
    match layouts[..] {
        [] => {}
        [layout] => match layout.android_package(executorch_of(deployment)) {
            Some(package) => packages.push(package),
            None => unfit(
                format!("only ExecuTorch {layout} reads this file, and Maven has no QNN build of that"),
                "Compile the model again with `hexlift compile`, or build that release from source.".to_owned(),
            ),
        },
        [oldest, .., newest] => unfit(
            format!("some files are for ExecuTorch {oldest} and others for {newest}, and no release reads both"),
            "Compile them all with one --executorch.".to_owned(),
        ),
    }

    let mut contents = deployment.item.flattened().map(|item| &item.content);
    if contents.any(|content| matches!(content, Content::EpContext)) {
        let loaded = libraries.unwrap_or(runtime);
        match provider_for(loaded) {
            Some(provider) => packages.extend([
                format!(
                    "com.microsoft.onnxruntime:onnxruntime-android:{}",
                    Wheel::onnx_runtime().version
                ),
                format!("com.qualcomm.qti:onnxruntime-android-qnn:{provider}"),
            ]),
            None => unfit(
                format!("hexlift knows no QNN provider for ONNX Runtime that works in an app with QAIRT {loaded}"),
                format!("Use the libraries of QAIRT {OLDEST_PROVIDER_FOR_APPS} or newer."),
            ),
        }
    }
    if deployment.is_for_litert() {
        let release = deployment
            .target
            .requested
            .litert
            .or(LiteRt::newest_for(libraries.unwrap_or(runtime)));
        packages.extend(release.map(LiteRt::android_package));
    }
    if wanted.not_on_maven().is_empty() {
        packages.push(QnnRuntime::coordinates(runtime));
    }
    (packages, findings)
}

/// The app's release, or a newer one if a `.pte` needs it: a partition for several chips is known to load from 1.6 on.
fn executorch_of(deployment: &Deployment) -> Option<ExecuTorch> {
    let programs = deployment
        .item
        .flattened()
        .filter(|item| matches!(item.content, Content::Pte { .. }));
    let mut partitions = programs
        .flat_map(|item| &item.methods)
        .flat_map(|method| &method.partitions);
    let has_several_chips = partitions.any(|partition| partition.contexts.len() > 1);
    let needed = has_several_chips.then_some(ExecuTorch::OLDEST_FOR_SEVERAL_CHIPS);
    deployment.target.requested.executorch.max(needed)
}

/// The provider refuses libraries of an older series than it was built with. Its versions are the wheels'.
fn provider_for(libraries: SdkVersion) -> Option<&'static str> {
    let fits = |release: &&Release| {
        release.version >= OLDEST_PROVIDER_FOR_APPS
            && (release.version <= libraries || release.version.is_same_series(libraries))
    };
    let newest = Release::all().iter().rfind(fits)?;
    Some(&newest.wheel.version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_provider_is_the_newest_that_takes_the_libraries() {
        let providers =
            ["2.48.0", "2.49.0", "2.50.40", "2.51.0", "2.52.0"].map(|text| provider_for(text.parse().unwrap()));
        assert_eq!(
            providers,
            [None, Some("2.5.0"), Some("2.6.0"), Some("2.7.0"), Some("2.7.0")]
        );
    }
}
