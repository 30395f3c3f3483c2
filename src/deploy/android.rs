//! What an Android app needs besides the model.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::bundle::{Bundle, File};

/// The libraries in an app's layout, and the lines that make them load.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AndroidApp {
    /// The folder to copy to `app/src/main/jniLibs`.
    pub jni_libs: PathBuf,
    /// For `AndroidManifest.xml`, inside `<application>`.
    pub manifest: &'static str,
    /// For `build.gradle` or `build.gradle.kts`. The DSP can open only a library that was extracted.
    pub gradle: &'static str,
    /// Kotlin to run before the model is loaded.
    pub startup: &'static str,
}

pub(super) fn add_app_layout(bundle: &mut Bundle, folder: &Path) -> AndroidApp {
    let copy = |file: &File| {
        Some(File {
            path: format!("jniLibs/arm64-v8a/{}", file.path.strip_prefix("lib/")?),
            ..file.clone()
        })
    };
    let copies: Vec<_> = bundle.files.iter().filter_map(copy).collect();
    bundle.files.extend(copies);
    AndroidApp {
        jni_libs: folder.join("jniLibs"),
        manifest: r#"<uses-native-library android:name="libcdsprpc.so" android:required="false"/>"#,
        gradle: "android { packaging { jniLibs { useLegacyPackaging = true } } }",
        startup: r#"android.system.Os.setenv("ADSP_LIBRARY_PATH", applicationInfo.nativeLibraryDir, true)"#,
    }
}
