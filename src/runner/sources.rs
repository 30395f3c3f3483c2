//! The sources of the runner and of `libhexlift`, which hexlift carries, as a Cargo workspace of their own.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use include_dir::{Dir, DirEntry, include_dir};
use walkdir::WalkDir;

/// Those two, and every crate of hexlift's that they depend on.
static CRATES: [(&str, Dir); 13] = [
    ("artifact", include_dir!("$CARGO_MANIFEST_DIR/crates/artifact")),
    ("capi", include_dir!("$CARGO_MANIFEST_DIR/crates/capi")),
    ("crt", include_dir!("$CARGO_MANIFEST_DIR/crates/crt")),
    ("diag", include_dir!("$CARGO_MANIFEST_DIR/crates/diag")),
    ("explain", include_dir!("$CARGO_MANIFEST_DIR/crates/explain")),
    ("flatbuffer", include_dir!("$CARGO_MANIFEST_DIR/crates/flatbuffer")),
    ("onnx", include_dir!("$CARGO_MANIFEST_DIR/crates/onnx")),
    ("qnn", include_dir!("$CARGO_MANIFEST_DIR/crates/qnn")),
    ("runner", include_dir!("$CARGO_MANIFEST_DIR/crates/runner")),
    ("runtime", include_dir!("$CARGO_MANIFEST_DIR/crates/runtime")),
    ("target", include_dir!("$CARGO_MANIFEST_DIR/crates/target")),
    ("tensor", include_dir!("$CARGO_MANIFEST_DIR/crates/tensor")),
    ("tflite", include_dir!("$CARGO_MANIFEST_DIR/crates/tflite")),
];

/// The library ships in apps, so all is optimized for size but the loops over tensors and files. Link-time optimization
/// vectorizes only if the library's own crate is optimized for speed.
const PROFILE: &str = r#"
[profile.release]
opt-level = "z"
lto = true
codegen-units = 1
strip = true

[profile.release.package]
half.opt-level = 2
# A package's table does not inherit `strip`.
hexlift-capi = { opt-level = 2, strip = true }
hexlift-runtime.opt-level = 2
hexlift-tensor.opt-level = 2
memchr.opt-level = 2
sha2.opt-level = 2
xxhash-rust.opt-level = 2
"#;

/// What is cut from a crate's manifest, to make the library smaller.
const CUTS: [(&str, &str); 3] = [
    // An app loads one file, and needs no reader of folders and archives.
    ("crates/artifact/Cargo.toml", r#"default = ["collections"]"#),
    // Cargo does no link-time optimization for a crate that is an rlib too.
    ("crates/capi/Cargo.toml", r#", "rlib""#),
    // The library reads a few lines of log after a failure, and does without regex's faster engines.
    ("crates/explain/Cargo.toml", r#", "perf""#),
];

type Files = BTreeMap<PathBuf, Cow<'static, [u8]>>;

/// Makes `folder` hold them. A file that is right already is left alone, so that Cargo reuses what it built of it.
pub(super) fn write(folder: &Path) -> io::Result<()> {
    let files = files();
    for (name, contents) in &files {
        let path = folder.join(name);
        if !fs_err::read(&path).is_ok_and(|present| present == **contents) {
            fs_err::create_dir_all(path.parent().expect("it is in the folder"))?;
            fs_err::write(path, contents)?;
        }
    }
    for entry in WalkDir::new(folder.join("crates")) {
        let path = entry?.into_path();
        if path.is_file() && !path.strip_prefix(folder).is_ok_and(|name| files.contains_key(name)) {
            fs_err::remove_file(path)?;
        }
    }
    Ok(())
}

fn files() -> Files {
    let mut files = Files::new();
    for (name, sources) in &CRATES {
        add(&mut files, &Path::new("crates").join(name), sources);
    }
    for (manifest, cut) in CUTS {
        let text = String::from_utf8_lossy(&files[Path::new(manifest)]).replace(cut, "");
        files.insert(manifest.into(), text.into_bytes().into());
    }
    files.insert("Cargo.toml".into(), workspace_manifest().into_bytes().into());
    // It keeps the versions that were tested.
    files.insert("Cargo.lock".into(), include_bytes!("../../Cargo.lock").into());
    files
}

fn add(files: &mut Files, root: &Path, folder: &'static Dir) {
    for entry in folder.entries() {
        match entry {
            DirEntry::Dir(inner) => add(files, root, inner),
            DirEntry::File(file) => drop(files.insert(root.join(file.path()), file.contents().into())),
        }
    }
}

/// What the crates inherit from hexlift's workspace, between other members and another profile.
fn workspace_manifest() -> String {
    let manifest = include_str!("../../Cargo.toml");
    let [start, end] =
        ["[workspace.package]", "[profile."].map(|table| manifest.find(table).expect("it has that table"));
    let members = Vec::from_iter(CRATES.iter().map(|(name, _)| format!("crates/{name}")));
    let inherited = &manifest[start..end];
    format!("[workspace]\nmembers = {members:?}\nresolver = \"3\"\n{inherited}{PROFILE}")
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    /// Cargo needs each path dependency to be there, even one that only tests use.
    #[test]
    fn the_carried_crates_depend_on_no_other_of_hexlifts() {
        for (name, sources) in &CRATES {
            let manifest = sources.get_file("Cargo.toml").unwrap().contents_utf8().unwrap();
            for line in manifest.lines().filter_map(|line| line.strip_prefix("hexlift-")) {
                let dependency = line.split(['.', ' ']).next().unwrap();
                assert!(
                    CRATES.iter().any(|(carried, _)| *carried == dependency),
                    "{name} needs {dependency}"
                );
            }
        }
    }

    #[test]
    fn each_cut_is_found_once() {
        for (manifest, cut) in CUTS {
            let text = fs_err::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(manifest)).unwrap();
            assert_eq!(text.matches(cut).count(), 1, "{manifest}");
        }
    }

    #[test]
    fn a_kept_folder_is_changed_only_where_it_differs() {
        let folder = tempfile::tempdir().unwrap();
        let [same, changed, stray] =
            ["src/lib.rs", "src/main.rs", "build.rs"].map(|name| folder.path().join("crates/runner").join(name));
        write(folder.path()).unwrap();
        let original = fs_err::read(&changed).unwrap();
        fs_err::write(&changed, "of another version").unwrap();
        fs_err::write(&stray, "of another version").unwrap();
        let file = fs_err::File::options().write(true).open(&same).unwrap();
        file.file().set_modified(SystemTime::UNIX_EPOCH).unwrap();

        write(folder.path()).unwrap();
        assert_eq!(fs_err::read(changed).unwrap(), original);
        assert!(!stray.exists());
        assert_eq!(same.metadata().unwrap().modified().unwrap(), SystemTime::UNIX_EPOCH);
    }
}
