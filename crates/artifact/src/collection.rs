//! Folders and archives that hold artifacts among other files.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use hexlift_diag::{Code, Error, Result};
use walkdir::WalkDir;

use crate::{
    Content, Item,
    archive::Archive,
    blob::TOO_LARGE,
    signature::Signature,
    tree::{Entry, Tree},
};

const MAX_FILES: usize = 200_000;

pub(crate) fn read_folder(folder: &Path) -> Result<Item> {
    // Links to folders are not followed, so the walk ends. Hidden folders hold histories and caches.
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter();
    let entries =
        entries.filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let entries = entries
        .take(MAX_FILES + 1)
        .collect::<Result<Vec<_>, _>>()
        .map_err(io::Error::from)?;
    if entries.len() > MAX_FILES {
        let message = format!("`{}` holds more than {MAX_FILES} files", folder.display());
        return Err(Error::bad_input(
            TOO_LARGE,
            message,
            "Pass the folder that the model or the libraries are in.",
        ));
    }
    let files = entries
        .iter()
        .map(walkdir::DirEntry::path)
        .filter(|path| path.is_file());
    let names: Vec<_> = files
        .filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_owned()))
        .collect();
    let mut item = gather(
        Item::at(folder, 0, Content::Folder),
        &Tree::Folder(folder.to_owned()),
        &names,
    )?;
    item.bytes = item.members.iter().map(|member| member.bytes).sum();
    Ok(as_bundle(item))
}

pub(crate) fn read_archive(archive: Archive) -> Result<Item> {
    let content = if !archive.has("AndroidManifest.xml") {
        Content::Zip
    } else if archive.has("classes.jar") || archive.names.iter().any(|name| name.starts_with("jni/")) {
        Content::Aar
    } else {
        Content::Apk {
            declares_fastrpc: names_fastrpc(&archive.member("AndroidManifest.xml")?),
        }
    };
    let item = Item::new(&archive.blob, content);
    let names: Vec<_> = archive.names.iter().map(PathBuf::from).collect();
    gather(item, &Tree::Archive(archive), &names)
}

/// A compiled manifest has its strings in UTF-8 or UTF-16.
fn names_fastrpc(manifest: &[u8]) -> bool {
    const NAME: &str = "libcdsprpc.so";
    let wide: Vec<u8> = NAME.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [NAME.as_bytes(), &wide]
        .iter()
        .any(|name| memchr::memmem::find(manifest, name).is_some())
}

/// A damaged member is reported, and does not hide the others.
fn gather(mut collection: Item, tree: &Tree, names: &[PathBuf]) -> Result<Item> {
    for name in names {
        match Item::read(Entry { tree, name }) {
            Ok(None) => {}
            Ok(Some(inner)) if inner.is_collection() => {
                collection.members.extend(inner.members);
                collection.findings.extend(inner.findings);
                collection.damaged_libraries.extend(inner.damaged_libraries);
            }
            Ok(Some(item)) => collection.members.push(item),
            Err(error) if error.code() == TOO_LARGE => return Err(error),
            // Other protobuf files begin as ONNX does.
            Err(error) if error.code() == Code::ModelUnreadable && !is_named_onnx(name) => {}
            Err(error) => {
                if is_elf(&Entry { tree, name }) {
                    collection.damaged_libraries.extend(error.findings.iter().cloned());
                }
                collection.findings.extend(error.findings);
            }
        }
    }
    // A binary that a model or a bundle names is listed as part of that.
    let is_binary = |item: &Item| matches!(item.content, Content::ContextBinary);
    let owners = collection.members.iter().filter(|item| !is_binary(item));
    let named: HashSet<_> = owners
        .flat_map(|item| &item.contexts)
        .map(|context| context.blob.path().to_owned())
        .collect();
    collection
        .members
        .retain(|item| !(is_binary(item) && named.contains(&item.path)));
    Ok(collection)
}

/// Of the ELF files, only Qualcomm's libraries are read far enough to be found damaged.
fn is_elf(entry: &Entry) -> bool {
    entry
        .head()
        .is_ok_and(|head| Signature::of(&head) == Some(Signature::Elf))
}

fn is_named_onnx(name: &Path) -> bool {
    name.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

/// A folder with one Genie configuration at its top is that bundle.
fn as_bundle(mut folder: Item) -> Item {
    let is_bundle = |item: &Item| matches!(item.content, Content::GenieBundle(_));
    let mut bundles = folder.members.iter().enumerate().filter(|(_, item)| is_bundle(item));
    match (bundles.next(), bundles.next()) {
        (Some((index, only)), None) if only.path.parent() == Some(&folder.path) => {
            let Item {
                content,
                contexts,
                findings,
                ..
            } = folder.members.remove(index);
            folder.findings.extend(findings);
            Item {
                content,
                contexts,
                ..folder
            }
        }
        _ => folder,
    }
}
