//! Finds a file that a model names.

use std::path::{Component, Path, PathBuf};

/// Why a file that a model names cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// It does not exist.
    Missing,
    /// It is not in the model's folder or below it.
    Outside,
}

/// The file at `location` from the model's folder. A stranger's model must not reach the user's other files.
pub fn find_beside(model: &Path, location: &str) -> Result<PathBuf, Unreachable> {
    if !Path::new(location)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    {
        return Err(Unreachable::Outside);
    }
    let resolve = |path: &Path| path.canonicalize().map_err(|_| Unreachable::Missing);
    let folder = model.with_file_name(".");
    let resolved = resolve(&folder.join(location))?;
    // Hugging Face's cache links a model and its weights into one other folder, so that one counts as well.
    let inside = resolved.starts_with(resolve(&folder)?) || resolved.parent() == resolve(model)?.parent();
    if inside {
        Ok(resolved)
    } else {
        Err(Unreachable::Outside)
    }
}
