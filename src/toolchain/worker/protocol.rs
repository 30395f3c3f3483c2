//! What passes between hexlift and a worker, over the worker's standard input and output.
//!
//! A worker does one [`Job`] and exits. Each message is a length and that many bytes.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    time::Duration,
};

use hexlift_artifact::Extent;
use hexlift_compiler::plan::{PlanNode, PlanTensor};
use hexlift_qnn::{BinaryInfo, Estimate, GraphInfo};
use hexlift_tensor::DType;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Traffic;
use crate::data::NamedTensors;

/// A name, an element type and, if the rank is known, the sizes that are.
pub(crate) type Inferred = (String, DType, Option<Vec<Option<usize>>>);

/// Makes a program a worker. The protocol belongs to one version of hexlift, so that is part of it.
pub(super) const ARGUMENT: &str = concat!("__worker-", env!("CARGO_PKG_VERSION"));

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
    /// Followed by graphs, each `Some` [`GraphSpec`] and then the bytes of each constant, in the order in which the nodes
    /// first read them, and answered by `Refused` or `Finalized`. `None` is answered by `Built` and the binary's bytes.
    Build {
        backend: OsString,
        soc_model: u32,
        settings: BuildSettings,
    },
    /// Followed by any number of binaries, each an [`Extent`] and answered by `Described`.
    Describe { system: OsString },
    /// Followed by any number of samples, each a buffer for each input and answered by `Buffers`.
    Execute {
        libraries: OsString,
        binary: Extent,
        soc_model: Option<u32>,
        graph: GraphInfo,
    },
    /// Followed by any number of samples, each a set of named tensors and answered by `Tensors`: the model's outputs,
    /// and the `inner` tensors.
    Reference {
        library: OsString,
        model: OsString,
        inner: Vec<String>,
    },
    /// Followed by any number of models, each the bytes of a file and answered by `Types`.
    Infer { library: OsString },
    /// Followed by any number of samples, each a list of tensors and answered by `Tensors` that have no names.
    LiteRt {
        library: OsString,
        model: OsString,
        outputs: Vec<DType>,
    },
    /// Followed by any number of queries, each answered by a `Token` for each that Genie generates, and then by `Answered`.
    Dialog {
        libraries: OsString,
        folder: OsString,
        config: String,
        /// The tokens to feed back in place of the model's own, if the configuration names hexlift's sampler.
        forced: Vec<u32>,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct BuildSettings {
    pub vtcm_mb: Option<u32>,
    pub share_weights: bool,
    pub optimization_level: Option<u8>,
    /// After this long the worker ends, whatever it is doing.
    pub time_limit: Option<Duration>,
}

/// What Qualcomm's compiler says of a graph.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Figures {
    pub estimate: Option<Estimate>,
    pub traffic: Option<Traffic>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Answered {
    /// The logits of each step that was forced.
    pub logits: Vec<Vec<f32>>,
    pub context_ran_out: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GraphSpec {
    pub name: String,
    pub tensors: Vec<PlanTensor>,
    pub nodes: Vec<PlanNode>,
    /// The nodes are only to be validated: the answer is `Refused`, even if none is.
    pub validate_only: bool,
    /// The worker ends if it has used this much processor time in all, and is still finalizing.
    pub cpu_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// May come at any time.
    Reached(Stage),
    /// May come at any time, and is the last.
    Failed(String),
    Refused(Vec<RefusedNode>),
    Finalized(Figures),
    Built {
        bytes: u64,
    },
    Described(BinaryInfo),
    /// The emulator has loaded the graph.
    Loaded,
    Buffers(Vec<bytes::Bytes>),
    Tensors(NamedTensors),
    /// The types of the outputs that are tensors, unless the model cannot be loaded.
    Types(Option<Vec<Inferred>>),
    Token(u32),
    Answered(Answered),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RefusedNode {
    pub index: usize,
    pub error: String,
    /// What the library logged meanwhile.
    pub log: Vec<String>,
}

/// What a worker is doing, which is what a crash is blamed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    LoadLibrary,
    SelectChip,
    AddNodes,
    Finalize,
    SaveBinary,
    ReadBinary,
    LoadBinary,
    Execute,
    LoadModel,
    RunModel,
    LoadLiteRt,
    RunLiteRt,
    LoadBundle,
    Generate,
}

impl Stage {
    pub fn activity(self) -> &'static str {
        match self {
            Self::LoadLibrary => "loading its library",
            Self::SelectChip => "setting up Qualcomm's backend",
            Self::AddNodes => "validating the graph",
            Self::Finalize => "compiling the graph (finalize)",
            Self::SaveBinary => "saving the context binary",
            Self::ReadBinary => "reading the context binary",
            Self::LoadBinary => "loading the context binary into the emulator",
            Self::Execute => "running the graph on the emulator",
            Self::LoadModel => "loading the model into ONNX Runtime",
            Self::RunModel => "running the model in ONNX Runtime",
            Self::LoadLiteRt => "loading the model into LiteRT",
            Self::RunLiteRt => "running the model in LiteRT",
            Self::LoadBundle => "loading the bundle into Genie",
            Self::Generate => "generating tokens with Genie",
        }
    }
}

pub(super) fn write_pieces(
    pipe: &mut impl Write,
    length: usize,
    pieces: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> io::Result<()> {
    pipe.write_all(&(length as u64).to_le_bytes())?;
    pieces.into_iter().try_for_each(|piece| pipe.write_all(piece.as_ref()))
}

pub(super) fn read_bytes(pipe: &mut impl Read) -> io::Result<Vec<u8>> {
    /// Above any tensor. A larger number means that the program at the other end is not a worker.
    const MAX_LENGTH: u64 = 1 << 36;
    let mut length = [0; 8];
    pipe.read_exact(&mut length)?;
    let length = Some(u64::from_le_bytes(length))
        .filter(|&length| length <= MAX_LENGTH)
        .ok_or(io::ErrorKind::InvalidData)?;
    let mut bytes = vec![0; length as usize];
    pipe.read_exact(&mut bytes).map(|()| bytes)
}

pub(super) fn write_message(pipe: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    write_pieces(pipe, bytes.len(), [bytes])
}

pub(super) fn read_message<T: DeserializeOwned>(pipe: &mut impl Read) -> io::Result<T> {
    postcard::from_bytes(&read_bytes(pipe)?).map_err(io::Error::other)
}
