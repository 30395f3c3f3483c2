//! What a file or folder is, going by its content.

use std::path::{Path, PathBuf};

use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_onnx::Model;
use hexlift_target::PteLayout;

use crate::{
    Blob, Context, GenieConfig, Library, Method,
    archive::Archive,
    collection, dlc, epcontext, genie, litert, pte,
    signature::Signature,
    tree::{Entry, Tree},
};

pub(crate) const READS_COLLECTIONS: bool = cfg!(feature = "collections");

/// A file or folder that hexlift knows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Item {
    /// Where it is. A member of an archive is `archive!/member`.
    pub path: PathBuf,
    /// Its size; for a folder, that of what was found in it.
    pub bytes: u64,
    /// Its bytes, unless it is a folder.
    pub blob: Option<Blob>,
    /// Its kind, with what only that kind has.
    pub content: Content,
    /// The context binaries that it holds or names, without those of its members.
    pub contexts: Vec<Context>,
    /// What a runtime can call. A bare context has none: its graphs are called directly.
    pub methods: Vec<Method>,
    /// What a folder or archive holds, at any depth.
    pub members: Vec<Self>,
    /// An error for each member that is damaged.
    pub findings: Vec<Finding>,
    /// Those of the findings that are about Qualcomm's libraries.
    pub damaged_libraries: Vec<Finding>,
}

/// The kinds of [`Item`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Content {
    /// A QNN context binary.
    ContextBinary,
    /// An ExecuTorch program.
    Pte {
        /// The form of its QNN partitions, if it has any.
        layout: Option<PteLayout>,
    },
    /// An ONNX model with EPContext nodes.
    EpContext,
    /// A `.tflite` with compiled partitions.
    LiteRt,
    /// A DLC container.
    Dlc {
        /// Whether it holds a graph that a device can compile.
        has_graph: bool,
        /// The version of the tool that converted that graph.
        converter_version: Option<String>,
    },
    /// A Genie configuration, with the binaries that it names.
    GenieBundle(Box<GenieConfig>),
    /// An ONNX model that is not compiled. Its external weights are not attached.
    Onnx(Box<Model>),
    /// A `.tflite` that is not compiled.
    Tflite(Box<hexlift_tflite::Model>),
    /// One of Qualcomm's libraries.
    Library(Library),
    /// A folder.
    Folder,
    /// An Android app.
    Apk {
        /// Whether its manifest names `libcdsprpc.so`.
        declares_fastrpc: bool,
    },
    /// An Android library.
    Aar,
    /// Any other zip archive.
    Zip,
}

impl Content {
    /// The kind's stable name.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::ContextBinary => "context_binary",
            Self::Pte { .. } => "pte",
            Self::EpContext => "epcontext",
            Self::LiteRt => "litert",
            Self::Tflite(_) => "tflite",
            Self::Dlc { .. } => "dlc",
            Self::GenieBundle(_) => "genie_bundle",
            Self::Onnx(_) => "onnx",
            Self::Library(_) => "library",
            Self::Folder => "folder",
            Self::Apk { .. } => "apk",
            Self::Aar => "aar",
            Self::Zip => "zip",
        }
    }
}

impl Item {
    /// Reads the structure of a file or folder made by any tool. Only compressed members are read whole.
    pub fn open(path: &Path) -> Result<Self> {
        if fs_err::metadata(path)?.is_dir() {
            if !READS_COLLECTIONS {
                return Err(not_read(path, "a folder"));
            }
            return collection::read_folder(path)?.unless_empty();
        }
        let tree = Tree::Folder(PathBuf::new());
        let entry = Entry {
            tree: &tree,
            name: path,
        };
        match Self::read(entry)? {
            Some(item) => item.unless_empty(),
            None => Err(unknown(&entry.open()?)),
        }
    }

    /// This item, then its members.
    pub fn flattened(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.members)
    }

    pub(crate) fn new(blob: &Blob, content: Content) -> Self {
        Self {
            blob: Some(blob.clone()),
            ..Self::at(blob.path(), blob.len() as u64, content)
        }
    }

    pub(crate) fn at(path: &Path, bytes: u64, content: Content) -> Self {
        Self {
            path: path.to_owned(),
            bytes,
            blob: None,
            content,
            contexts: Vec::new(),
            methods: Vec::new(),
            members: Vec::new(),
            findings: Vec::new(),
            damaged_libraries: Vec::new(),
        }
    }

    /// Returns `None` for a file of no kind that hexlift knows.
    pub(crate) fn read(entry: Entry) -> Result<Option<Self>> {
        let Some(signature) = Signature::of(&entry.head()?) else {
            return Ok(None);
        };
        let blob = entry.open()?;
        match signature {
            Signature::Context => {
                let context = Context::new(blob.clone());
                let is_context = context.is_plausible();
                Ok(is_context.then(|| Self {
                    contexts: vec![context],
                    ..Self::new(&blob, Content::ContextBinary)
                }))
            }
            Signature::Pte => pte::read(&blob).map(Some),
            Signature::Tflite => litert::read(&blob).map(Some),
            Signature::Elf => Ok(Library::read(&blob)?.map(|library| Self::new(&blob, Content::Library(library)))),
            Signature::Json if !READS_COLLECTIONS => Err(not_read(blob.path(), "a JSON file")),
            Signature::Json => genie::read(entry, &blob),
            Signature::Onnx => {
                let model = Model::decode(blob.bytes(), &blob.path().display().to_string())?;
                if epcontext::is_compiled(&model) {
                    epcontext::read(entry, &blob, &model).map(Some)
                } else {
                    Ok(Some(Self::new(&blob, Content::Onnx(Box::new(model)))))
                }
            }
            Signature::Zip => {
                let archive = Archive::open(blob)?;
                match dlc::metadata_name(&archive) {
                    Some(name) => dlc::read(&archive, name).map(Some),
                    None if !READS_COLLECTIONS => Err(not_read(archive.blob.path(), "an archive")),
                    None => collection::read_archive(archive).map(Some),
                }
            }
        }
    }

    /// Whether it is a folder or an archive of other things.
    pub fn is_collection(&self) -> bool {
        matches!(
            self.content,
            Content::Folder | Content::Apk { .. } | Content::Aar | Content::Zip
        )
    }

    fn unless_empty(self) -> Result<Self> {
        if !self.is_collection() || !self.members.is_empty() {
            Ok(self)
        } else if self.findings.is_empty() {
            Err(not_known(&self.path, "holds nothing that hexlift knows"))
        } else {
            Err(Error::new(hexlift_diag::ErrorKind::BadInput, self.findings))
        }
    }
}

fn unknown(blob: &Blob) -> Error {
    let what = match hexlift_onnx::other_format(blob) {
        Some((what, _)) => what,
        None if Signature::of(blob) == Some(Signature::Elf) => "a program or library, but not one of Qualcomm's",
        None => "of no kind that hexlift knows",
    };
    not_known(blob.path(), &format!("is {what}"))
}

fn not_read(path: &Path, what: &str) -> Error {
    let fix = "Pass a context binary, a .pte, a compiled .tflite or an EPContext model, unpacked.";
    Error::bad_input(
        Code::ArtifactNotRunnable,
        format!("`{}` is {what}", path.display()),
        fix,
    )
}

fn not_known(path: &Path, why: &str) -> Error {
    let fix = "Pass a context binary, a .pte, a .tflite, an ONNX model, a DLC, a Genie bundle or a QNN library, or a folder, APK or AAR that holds one.";
    Error::bad_input(Code::ArtifactUnknown, format!("`{}` {why}", path.display()), fix)
}
