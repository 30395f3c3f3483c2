//! Qualcomm's DLC container: a zip archive with a graph, contexts compiled from it, or both.

use hexlift_diag::Result;

use crate::{Content, Context, Item, archive::Archive, signature::Signature};

/// The name of the metadata ends in its version, in newer files.
pub(crate) fn metadata_name(archive: &Archive) -> Option<&String> {
    archive.names.iter().find(|name| name.starts_with("dlc.metadata"))
}

pub(crate) fn contexts(archive: &Archive) -> Result<Vec<Context>> {
    let mut contexts = Vec::new();
    for name in archive.names.iter().filter(|name| !name.starts_with("model")) {
        if Signature::of(&archive.head(name)?) == Some(Signature::Context) {
            contexts.push(Context::new(archive.member(name)?));
        }
    }
    Ok(contexts)
}

pub(crate) fn read(archive: &Archive, metadata_name: &str) -> Result<Item> {
    let converter_version = converter_version(&archive.member(metadata_name)?);
    let content = Content::Dlc {
        has_graph: archive.has("model"),
        converter_version,
    };
    Ok(Item {
        contexts: contexts(archive)?,
        ..Item::new(&archive.blob, content)
    })
}

/// Older metadata has lines of `key=value`, and newer is JSON.
fn converter_version(metadata: &[u8]) -> Option<String> {
    let after = |key: &str| Some(&metadata[memchr::memmem::find(metadata, key.as_bytes())? + key.len()..]);
    let value = after("converter-version=").or_else(|| after("\"converterVersion\""))?;
    let value = value.iter().take(80).skip_while(|byte| b": \"".contains(byte));
    let version: String = value
        .take_while(|byte| byte.is_ascii_digit() || b"._".contains(byte))
        .map(|&byte| char::from(byte))
        .collect();
    Some(version).filter(|version| !version.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_converter_is_found_in_both_forms_of_metadata() {
        assert_eq!(
            converter_version(b"a=b\nconverter-version=1.56.2.3050\nc=d").unwrap(),
            "1.56.2.3050"
        );
        assert_eq!(
            converter_version(br#"{"converterVersion": "2.37.0.25_1"}"#).unwrap(),
            "2.37.0.25_1"
        );
        assert_eq!(converter_version(br#"{"converterVersion": ""}"#), None);
    }
}
