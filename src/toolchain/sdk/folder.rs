//! Finds Qualcomm's libraries in a folder.

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, Result};
use hexlift_target::BuildId;
use hexlift_tensor::map_file;

use super::{BACKEND, SYSTEM, Sdk};

pub(super) const IN_QAIRT: &str = "lib/x86_64-linux-clang";
pub(super) const IN_WHEEL: &str = "onnxruntime_qnn";

/// Where a QAIRT folder, an unpacked wheel and a plain folder of libraries have those for this host.
pub(crate) fn library_folders(root: &Path) -> [PathBuf; 3] {
    [root.join(IN_QAIRT), root.join(IN_WHEEL), root.to_owned()]
}

/// Opens a QAIRT folder, an unpacked wheel, or the folder of libraries itself.
pub(super) fn open(root: &Path) -> Result<Sdk> {
    let unusable = |why: String| {
        let fix = format!("Give a version such as 2.51, or a QAIRT folder that holds {IN_QAIRT}.");
        Error::bad_input(
            Code::BackendLibNotLoadable,
            format!("`{}` is not a usable SDK: {why}", root.display()),
            fix,
        )
    };
    if !root.is_dir() {
        return Err(unusable("there is no such folder".to_owned()));
    }
    let mut folders = library_folders(root).into_iter();
    let path = folders.find(|folder| [BACKEND, SYSTEM].iter().all(|library| folder.join(library).is_file()));
    let path =
        fs_err::canonicalize(path.ok_or_else(|| unusable(format!("it does not have both {BACKEND} and {SYSTEM}")))?)?;
    let library = map_file(&path.join(BACKEND))?;
    if !is_x86_64_elf(&library) {
        return Err(unusable(format!("its {BACKEND} is not a library for x86-64 Linux")));
    }
    let BuildId { text, version, .. } =
        BuildId::find(&library).ok_or_else(|| unusable(format!("its {BACKEND} has no build id")))?;
    Ok(Sdk {
        version,
        build_id: text,
        path,
        reason: None,
    })
}

fn is_x86_64_elf(file: &[u8]) -> bool {
    const MACHINE_X86_64: [u8; 2] = 62_u16.to_le_bytes();
    file.starts_with(b"\x7fELF") && file.get(18..20) == Some(&MACHINE_X86_64)
}
