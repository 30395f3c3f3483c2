//! Puts the files of a finished build in place. Nothing else in a compile changes the output's folder.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use hexlift_artifact::{BuildVerdict, FileDigest, FileKind, Manifest, PendingFile, check_is_not_read};
use hexlift_diag::{Code, Error, Result};

use super::{CompiledFile, finish::Finished, output::failed_path, request::Request};
use crate::stages::Choices;

pub(super) fn publish(finished: &Finished, request: &Request) -> Result<()> {
    write(finished, request).map_err(|mut error| {
        // Why a build failed matters even if it cannot be kept.
        let causes = finished.compiled.findings.iter().filter(|finding| finding.is_error());
        error.findings.extend(causes.cloned());
        error
    })
}

/// Every file is whole on its disk before the first is renamed, so that a full disk replaces none.
fn write(Finished { compiled, files, .. }: &Finished, request: &Request) -> Result<()> {
    let outputs = &compiled.outputs;
    let passed = compiled.passed();
    let read = &request.files_read();
    let mut manifests = Vec::new();
    let mut others = Vec::new();
    for (path, contents) in files {
        let is_manifest = outputs.iter().any(|output| output.manifest == *path);
        let pending = PendingFile::with_contents(path, contents)?;
        if is_manifest {
            manifests.push(pending)
        } else {
            others.push(pending)
        }
    }

    let _turn = lock_folder_of(&outputs[0].path)?;
    for output in outputs {
        check_kinds(output, request.format.kind())?;
        if !passed {
            check_is_no_good_build(&output.path)?;
        }
    }
    if !passed {
        outputs
            .iter()
            .try_for_each(|output| remove_failed_build(&output.path, read))?;
        // The manifests go first, so that a kill leaves no failed artifact that does not say so.
        return Ok(manifests.into_iter().chain(others).try_for_each(PendingFile::commit)?);
    }
    // A kill between these renames leaves an artifact with no manifest, which runs, and never one with another's.
    for output in outputs {
        remove_if_there(&output.manifest)?;
    }
    others.into_iter().chain(manifests).try_for_each(PendingFile::commit)?;
    for output in outputs {
        // The new build is in place, and a leftover that cannot be removed does not make it a failure.
        let _ = remove_failed_build(&failed_path(&output.path), read);
    }
    Ok(())
}

/// Builds to one folder take turns, so that the files of two are never mixed. The lock ends with the handle.
fn lock_folder_of(file: &Path) -> io::Result<fs_err::File> {
    let absolute = std::path::absolute(file)?;
    let folder = fs_err::File::open(absolute.parent().unwrap_or(&absolute))?;
    folder.file().lock()?;
    Ok(folder)
}

fn check_kinds(output: &CompiledFile, kind: FileKind) -> Result<()> {
    kind.check_replaceable(&output.path)?;
    if let Some(binary) = &output.binary {
        FileKind::ContextBinary.check_replaceable(binary)?;
    }
    for path in output.encodings.iter().chain(&output.choices).chain([&output.manifest]) {
        FileKind::OwnJson.check_replaceable(path)?;
    }
    Ok(())
}

/// The manifest beside an artifact, if it says that its build failed.
fn failed_manifest(artifact: &Path) -> Option<Manifest> {
    let manifest = Manifest::read_beside(artifact).ok()??;
    (manifest.verdict == Some(BuildVerdict::Failed)).then_some(manifest)
}

/// The user may have given a good artifact the very name that a failed one gets.
fn check_is_no_good_build(path: &Path) -> Result<()> {
    if !path.exists() || failed_manifest(path).is_some() {
        return Ok(());
    }
    let message = format!(
        "the build failed, and `{}`, where it would be kept, is no failed build",
        path.display()
    );
    Err(Error::bad_input(
        Code::OutputWouldOverwrite,
        message,
        "Choose another name with -o, or move that file.",
    ))
}

/// Removes only what is still as the failed build wrote it, and what the new build did not read.
fn remove_failed_build(artifact: &Path, read: &[&PathBuf]) -> io::Result<()> {
    let Some(manifest) = failed_manifest(artifact) else {
        return Ok(());
    };
    let mut written = vec![(artifact.to_owned(), &manifest.artifact)];
    for record in manifest.binary.iter().chain(&manifest.encodings) {
        written.push((record.path_beside(artifact), &record.digest));
    }
    for (path, digest) in written {
        if FileDigest::of_file(&path).is_ok_and(|found| found == *digest) && check_is_not_read(&path, read).is_ok() {
            fs_err::remove_file(path)?;
        }
    }
    remove_if_there(&Choices::path_for(artifact))?;
    remove_if_there(&Manifest::path_for(artifact))
}

fn remove_if_there(path: &Path) -> io::Result<()> {
    match fs_err::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
