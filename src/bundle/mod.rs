//! The files of a deployment: `lib/`, `models/`, `bin/` and `run.sh`, in a folder named for the SDK's build.

mod deployment;

use std::path::{Path, PathBuf};

use bytes::Bytes;
use hexlift_artifact::{Blob, Content, Extent, FileDigest, FileKind, Item, Manifest, Platform};
use hexlift_device::quote;
use hexlift_diag::{Code, Error, ErrorKind, Finding, Result};
use hexlift_explain::Cause;
use hexlift_target::{LiteRt, Os, SdkVersion};

use crate::{
    libraries::LibrarySet,
    runner::{self, RunnerKind},
    target::Connection,
    toolchain::{Toolchain, sdk::BACKEND},
};

pub(crate) use self::deployment::{Deployment, compiles_on_device};

const UNKNOWN_BUILD: &str = "unknown-build";

pub(crate) struct Bundle {
    /// The build id.
    pub name: String,
    pub os: Os,
    pub files: Vec<File>,
    /// The release of Qualcomm's libraries, if it has them.
    pub library_version: Option<SdkVersion>,
    /// The runner in `bin/`, or why there is none.
    pub runner: Result<RunnerKind>,
    /// The folder on the host that `models/` stands for.
    base: PathBuf,
    first_context: Option<Extent>,
}

#[derive(Clone)]
pub(crate) struct File {
    pub path: String,
    pub bytes: Bytes,
    pub digest: FileDigest,
    pub executable: bool,
    /// What it is, if it is a compiled artifact.
    pub kind: Option<FileKind>,
}

impl File {
    pub fn new(path: String, bytes: Bytes) -> Self {
        let executable = path.starts_with("bin/") || path == "run.sh";
        Self {
            path,
            digest: FileDigest::of_bytes(&bytes),
            bytes,
            executable,
            kind: None,
        }
    }

    fn library(blob: &Blob) -> Self {
        Self::new(
            format!("lib/{}", blob.path().file_name().unwrap_or_default().display()),
            blob.bytes(),
        )
    }
}

pub(crate) fn check_is_deployable(item: &Item) -> Result<()> {
    let (what, fix) = match item.content {
        Content::Apk { .. } => (
            "an app",
            "Install it with `adb install`. `hexlift check` can test it first.",
        ),
        Content::Aar | Content::Zip => ("an archive", "Unpack it, and pass the model in it."),
        Content::Onnx(_) | Content::Tflite(_) => (
            "a model that is not compiled",
            "Compile it first, with `hexlift compile`.",
        ),
        Content::Library(_) => ("a library", "Pass the model, and the folder of libraries with --libs."),
        Content::GenieBundle(_) if !item.path.is_dir() => {
            ("only a bundle's configuration", "Pass the bundle's folder.")
        }
        _ => return Ok(()),
    };
    Err(Error::bad_input(
        Code::ArtifactNotRunnable,
        format!("`{}` is {what}", item.path.display()),
        fix,
    ))
}

/// The files that make up an artifact, and the folder that they are named from.
fn artifact_files(item: &Item) -> Result<(PathBuf, Vec<PathBuf>)> {
    let parent = |path: &Path| path.parent().unwrap_or(path).to_owned();
    if item.blob.is_none() {
        let folder = fs_err::canonicalize(&item.path)?;
        let is_shown =
            |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
        let entries = walkdir::WalkDir::new(&folder)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_shown);
        let paths = entries.map(|entry| entry.map(walkdir::DirEntry::into_path).map_err(std::io::Error::from));
        return Ok((parent(&folder), paths.collect::<Result<_, _>>()?));
    }
    let beside = item.contexts.iter().map(|context| context.blob.path().to_owned());
    let mut paths: Vec<_> = [item.path.clone(), Manifest::path_for(&item.path)]
        .into_iter()
        .chain(beside)
        .collect();
    paths.sort();
    paths.dedup();
    Ok((parent(&item.path), paths))
}

impl Bundle {
    pub fn assemble(toolchain: &Toolchain, deployment: &Deployment, libraries: &LibrarySet) -> Result<Self> {
        check_is_deployable(&deployment.item)?;
        let no_backend = Cause::error(
            Code::BackendLibNotLoadable,
            format!("{} has no {BACKEND}", libraries.origin),
        );
        let backend = libraries
            .get(BACKEND)
            .ok_or(Error::new(ErrorKind::Refused, [no_backend]))?;
        let is_android = backend.library.platform == Platform::Android;
        let os = deployment
            .target
            .os
            .unwrap_or(if is_android { Os::Android } else { Os::Linux });

        let mut names = deployment.library_names(libraries);
        names.extend(deployment.is_for_litert().then(|| LiteRt::DISPATCH_LIBRARY.to_owned()));
        let needed = names
            .iter()
            .filter_map(|name| libraries.get(name))
            .map(|file| &file.blob);
        let mut files: Vec<_> = needed.chain(&libraries.support).map(File::library).collect();
        let runner = match runner::find_runner(toolchain, deployment.target, os, libraries) {
            Err(error) if error.code() != Code::RunnerMissing => return Err(error),
            found => found.map(|runner| {
                files.extend(runner.library.iter().map(File::library));
                files.push(File::new(format!("bin/{}", runner.kind.name()), runner.program.bytes()));
                runner.kind
            }),
        };
        let script = include_str!("run.sh").replace("@DSP_FOLDERS@", os.dsp_folders());
        files.push(File::new("run.sh".to_owned(), script.into()));

        let mut bundle = Self::of_artifact(deployment, os, runner)?;
        bundle.name = backend.library.build_id.as_deref().unwrap_or(UNKNOWN_BUILD).to_owned();
        bundle.library_version = backend.library.sdk_version;
        bundle.files.splice(..0, files);
        Ok(bundle)
    }

    /// Only `models/`, under the name of the build that made them.
    pub fn of_artifact(deployment: &Deployment, os: Os, runner: Result<RunnerKind>) -> Result<Self> {
        let (base, paths) = artifact_files(&deployment.item)?;
        let name = deployment
            .newest_build()
            .map_or_else(|| UNKNOWN_BUILD.to_owned(), |build| build.text);
        let first_context = deployment
            .item
            .contexts
            .first()
            .map(|context| context.blob.extent().clone());
        let mut bundle = Self {
            name,
            os,
            files: Vec::new(),
            library_version: None,
            runner,
            base,
            first_context,
        };
        for path in paths.iter().filter(|path| path.is_file()) {
            if let Some(inside) = bundle.path_in_bundle(path) {
                let blob = Blob::open(path)?;
                bundle.files.push(File {
                    kind: FileKind::of_artifact(&blob),
                    ..File::new(inside, blob.bytes())
                });
            }
        }
        Ok(bundle)
    }

    fn path_in_bundle(&self, path: &Path) -> Option<String> {
        Some(format!("models/{}", path.strip_prefix(&self.base).ok()?.display()))
    }

    /// The bundle's copy of a file of the artifact.
    pub fn copy_of(&self, path: &Path) -> Option<&File> {
        let inside = self.path_in_bundle(path)?;
        self.files.iter().find(|file| file.path == inside)
    }

    /// The words after `run.sh` that run the first graph.
    pub fn example(&self, folder: &str) -> Option<String> {
        if self.runner != Ok(RunnerKind::Own) {
            return None;
        }
        let extent = self.first_context.as_ref()?;
        let file = self.copy_of(extent.file())?;
        let range = extent.range();
        let part = format!(" --offset {} --length {}", range.start, range.len());
        let part = if range.len() == file.bytes.len() { "" } else { &part };
        Some(format!(
            "{} {}{part}",
            RunnerKind::Own.name(),
            quote(&format!("{folder}/{}", file.path))
        ))
    }

    pub fn folder_on(&self, connection: &Connection) -> String {
        format!("{}/{}", connection.info.root, self.name)
    }

    /// The files that the device lacks, or has with other contents.
    pub fn changed_on(&self, connection: &Connection) -> Result<Vec<&File>> {
        let folder = self.folder_on(connection);
        let hashes = connection.device.hashes(&Vec::from_iter(
            self.files.iter().map(|file| format!("{folder}/{}", file.path)),
        ))?;
        let mut changed = Vec::new();
        for (index, file) in self.files.iter().enumerate() {
            if hashes.get(index).and_then(Option::as_ref) != Some(&file.digest.sha256) {
                changed.push(file);
            }
        }
        Ok(changed)
    }

    pub fn lack_of_space(&self, connection: &Connection, changed: &[&File]) -> Option<Finding> {
        let needed = changed.iter().map(|file| file.digest.bytes).sum::<u64>();
        let folder = self.folder_on(connection);
        let free = connection.info.free_bytes.filter(|&free| free < needed)?;
        let megabytes = |bytes| bytes as f64 / 1e6;
        let message = format!(
            "`{folder}` needs {:.1} MB more, and {:.1} MB are free",
            megabytes(needed),
            megabytes(free)
        );
        let sizes: Vec<_> = changed
            .iter()
            .map(|file| format!("{}: {} bytes", file.path, file.digest.bytes))
            .collect();
        let fix = "Free some space on the device, or choose another --device-dir.";
        Some(Finding::error(Code::DiskFull, message, fix).with_evidence(sizes))
    }
}
