//! The files that carry QNN contexts: reading anyone's, and writing hexlift's own. It runs no vendor code.
//!
//! [`Item::open`] tells what a file or folder is by its content, and finds the context binaries in it without reading
//! them. [`pte::write`], [`epcontext::write`] and [`litert::write`] wrap a binary for a runtime, and a [`Manifest`] describes the result.

#![forbid(unsafe_code)]

mod archive;
mod blob;
mod bundle_manifest;
mod collection;
mod context;
mod digest;
mod dlc;
pub mod epcontext;
mod feeds;
mod genie;
mod item;
mod kind;
mod library;
pub mod litert;
mod manifest;
mod method;
mod pending;
mod preprocessing;
pub mod pte;
mod scratch;
mod signature;
mod sizes;
mod tree;

pub use blob::{Blob, Extent};
pub use bundle_manifest::{BundleManifest, ModelRecord};
pub use context::Context;
pub use digest::{FileDigest, Hasher};
pub use feeds::{CountLimit, Feeds, Noise, StateLink};
pub use genie::{GenieConfig, name_in_bundle};
pub use item::{Content, Item};
pub use kind::{FileKind, check_is_not_read};
pub use library::{Library, Platform, Role};
pub use manifest::{BuildVerdict, GraphRecord, Manifest, Port, SdkRecord, SourceRecord, TargetRecord};
pub use method::{Bound, Method, Partition, QNN, Value};
pub use pending::PendingFile;
pub use preprocessing::{Preprocessing, PreprocessingOverrides, Resize};
pub use sizes::{parse_sized_name, sized_name};
