//! The names of models on the Hugging Face hub.

use std::{fmt, path::Path};

/// `OWNER/NAME`, then maybe `@REVISION`, then maybe `/FILE.gguf`. Or the address of such a page.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct HubId {
    pub repository: String,
    pub(super) revision: String,
    pub(super) gguf: Option<String>,
}

/// What the files of models end in, so that `models/net.onnx` is taken for a mistyped path.
const EXTENSIONS: [&str; 11] = [
    "aimet",
    "bin",
    "gguf",
    "onnx",
    "ort",
    "pt",
    "pt2",
    "pte",
    "pth",
    "safetensors",
    "tflite",
];

fn is_name(part: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    part.starts_with(|first: char| first.is_ascii_alphanumeric()) && part.chars().all(is_allowed)
}

fn extension(name: &str) -> String {
    name.rsplit_once('.').unwrap_or_default().1.to_lowercase()
}

impl HubId {
    /// A path is a hub id if it has that form, and its first folder does not exist.
    pub fn of(path: &Path) -> Option<Self> {
        let text = path.to_str()?.trim().trim_end_matches('/');
        let mut prefixes = ["https://huggingface.co/", "https://hf.co/", "hf.co/", "hf://"].into_iter();
        match prefixes.find_map(|prefix| text.strip_prefix(prefix)) {
            Some(address) => Self::parse(address.split('?').next()?),
            None if Path::new(path.iter().next()?).exists() => None,
            None => Self::parse(text),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let parts = Vec::from_iter(text.split('/'));
        let (owner, name, revision, file) = match &parts[..] {
            [owner, name, "tree" | "blob" | "resolve", revision, file @ ..] => (*owner, *name, *revision, file),
            [owner, name, file @ ..] => {
                let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
                (*owner, name, revision, file)
            }
            _ => return None,
        };
        let is_file = EXTENSIONS.contains(&&*extension(name)) && file.is_empty();
        let is_valid = [owner, name, revision].iter().chain(file).all(|part| is_name(part));
        let is_model = file.last().is_none_or(|last| extension(last) == "gguf");
        (is_valid && is_model && !is_file).then(|| Self {
            repository: format!("{owner}/{name}"),
            revision: revision.to_owned(),
            gguf: (!file.is_empty()).then(|| file.join("/")),
        })
    }
}

/// Without the file.
impl fmt::Display for HubId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => write!(f, "{}", self.repository),
            revision => write!(f, "{}@{revision}", self.repository),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_told_from_paths() {
        let cases = [
            ("Qwen/Qwen2.5-0.5B", Some(("Qwen/Qwen2.5-0.5B", None))),
            (" a/b@v1/ ", Some(("a/b@v1", None))),
            ("a/b/q4/m.GGUF", Some(("a/b", Some("q4/m.GGUF")))),
            ("https://huggingface.co/a/b/tree/main", Some(("a/b", None))),
            (
                "https://huggingface.co/a/b/resolve/v1/m.gguf?download=true",
                Some(("a/b@v1", Some("m.gguf"))),
            ),
            ("models/net.onnx", None),
            ("models/m.gguf", None),
            ("a/b/c", None),
            ("a/b/../m.gguf", None),
            ("./a/b", None),
            ("/a/b", None),
            ("src/missing", None),
            ("gpt2", None),
        ];
        for (text, expected) in cases {
            let found = HubId::of(text.as_ref()).map(|id| (id.to_string(), id.gguf));
            let expected = expected.map(|(id, file)| (id.to_owned(), file.map(str::to_owned)));
            assert_eq!(found, expected, "{text}");
        }
    }
}
