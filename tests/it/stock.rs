//! The stock ExecuTorch and ONNX Runtime, installed on first use.

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use hexlift_artifact::FileDigest;

use crate::support::Folder;

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/runtimes").join(name)
}

/// A folder of Python packages, named after the list of them.
static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let (list, scratch) = (script("requirements.txt"), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let folder = scratch.join(format!("runtimes-{}", &FileDigest::of_file(&list).unwrap().sha256[..8]));
    if !folder.exists() {
        let staging = tempfile::tempdir_in(scratch).unwrap();
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--no-deps", "--requirement"])
            .arg(list)
            .arg("--target")
            .arg(staging.path());
        let output = pip.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        // Another test process may have got there first.
        assert!(fs_err::rename(staging.path(), &folder).is_ok() || folder.exists());
    }
    folder
});

/// One of the scripts in `tests/runtimes`, set to run in a folder.
pub fn python(folder: &Folder, name: &str) -> Command {
    let mut python = folder.program("python3");
    python
        .env("PYTHONPATH", &*PACKAGES)
        .env("LD_LIBRARY_PATH", PACKAGES.join("onnxruntime_qnn"))
        .arg(script(name));
    python
}
