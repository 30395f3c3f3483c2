//! Reads a context binary's metadata.

use std::{
    ffi::{c_char, c_void},
    path::Path,
    ptr,
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result, TensorInfo,
    abi::{self, Array, SystemApi},
};

#[repr(C)]
struct Provider {
    _backend_id: u32,
    _name: *const c_char,
    version: [u32; 3],
    table: [*const c_void; 0],
}

/// What a context binary says about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BinaryInfo {
    /// The build of the SDK that made it.
    pub build_id: String,
    /// QNN's number for the chip; 0 if none was chosen.
    pub soc_model: u32,
    /// The HTP architecture, such as 75.
    pub htp_arch: Option<u32>,
    /// The graphs in it.
    pub graphs: Vec<GraphInfo>,
}

/// One graph of a context binary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GraphInfo {
    /// The name by which it is retrieved.
    pub name: String,
    /// Its inputs, in order.
    pub inputs: Vec<TensorInfo>,
    /// Its outputs, in order.
    pub outputs: Vec<TensorInfo>,
    /// The on-chip memory that it asks for.
    pub vtcm_bytes: Option<u32>,
    /// The main memory that it needs for tensors that do not fit on the chip.
    pub spill_fill_bytes: Option<u64>,
    /// The compiler's optimization level; 0 if none was chosen.
    pub optimization_level: Option<u32>,
    /// The weights that it has in common with other graphs.
    pub shared_weights_bytes: Option<u64>,
}

/// `libQnnSystem.so`, which reads binaries without loading them.
pub struct System {
    api: SystemApi,
}

impl System {
    /// Loads the library.
    pub fn open(library: &Path) -> Result<Self> {
        let provider = abi::first_provider::<Provider>(library, "QnnSystemInterface_getProviders")?;
        // SAFETY: the table follows the provider's header, and keeps its order within a major version.
        unsafe {
            if (*provider).version[0] != 1 {
                return Err(Error::Missing("version 1 of the system interface"));
            }
            Ok(Self {
                api: SystemApi::read((&raw const (*provider).table).cast())?,
            })
        }
    }

    /// Reads the metadata. Damage to the rest of the binary goes unnoticed.
    pub fn read_binary(&self, binary: &[u8]) -> Result<BinaryInfo> {
        let mut handle = ptr::null_mut();
        let mut raw = ptr::null();
        let mut size = 0;
        // SAFETY: the library only reads the buffer. `raw` belongs to `handle`, and is copied before that is freed.
        unsafe {
            Error::check("creating a system context", (self.api.create)(&mut handle))?;
            let status = (self.api.binary_info)(handle, binary.as_ptr(), binary.len() as u64, &mut raw, &mut size);
            let info = Error::check("reading the binary", status).and_then(|()| copy_binary_info(raw));
            (self.api.free)(handle);
            info
        }
    }
}

/// # Safety
/// `raw` must be null or live metadata from the library, which begins with its version.
unsafe fn copy_binary_info(raw: *const u32) -> Result<BinaryInfo> {
    // SAFETY: the caller's promise. A field is read only after the version that has it was checked.
    unsafe {
        let graphs = |array: &Array<abi::GraphInfo>| array.items().iter().map(|graph| copy_graph_info(graph)).collect();
        match raw.as_ref() {
            Some(1 | 2) => {
                let raw = &*raw.cast::<abi::OldBinaryInfo>();
                let mut graphs: Vec<GraphInfo> = graphs(&raw.graphs);
                for htp in abi::slice(raw.htp, raw.htp_bytes / size_of::<abi::OldHtpGraphInfo>() as u32) {
                    if let Some(graph) = graphs.get_mut(htp.graph as usize) {
                        graph.spill_fill_bytes = Some(htp.spill_fill_bytes);
                    }
                }
                Ok(BinaryInfo {
                    build_id: abi::string(raw.build_id),
                    soc_model: 0,
                    htp_arch: None,
                    graphs,
                })
            }
            Some(3) => {
                let raw = &*raw.cast::<abi::BinaryInfo>();
                Ok(BinaryInfo {
                    build_id: abi::string(raw.build_id),
                    soc_model: raw.soc_model,
                    htp_arch: raw.metadata.as_ref().map(|&[_, arch]| arch),
                    graphs: graphs(&raw.graphs),
                })
            }
            _ => Err(Error::Missing("a version of this binary's metadata that hexlift knows")),
        }
    }
}

/// # Safety
/// `raw` must be part of live metadata from the library.
unsafe fn copy_graph_info(raw: &abi::GraphInfo) -> GraphInfo {
    // SAFETY: the caller's promise. The HTP's part is read only as far as its stated size.
    unsafe {
        let tensors = |array: &Array<abi::Tensor>| {
            array
                .items()
                .iter()
                .map(|tensor| TensorInfo::from_raw(tensor))
                .collect()
        };
        let has = |bytes: usize| raw.version == 3 && raw.htp_bytes as usize >= bytes;
        let htp = if has(size_of::<abi::HtpGraphInfo>()) {
            raw.htp.as_ref()
        } else {
            None
        };
        let sizes = has(size_of::<abi::HtpGraphSizes>()).then(|| raw.htp.cast::<abi::HtpGraphSizes>().as_ref());
        GraphInfo {
            name: abi::string(raw.name),
            inputs: tensors(&raw.inputs),
            outputs: tensors(&raw.outputs),
            vtcm_bytes: htp.map(|htp| htp.vtcm_bytes),
            spill_fill_bytes: htp.map(|htp| htp.spill_fill_bytes),
            optimization_level: htp.map(|htp| htp.optimization_level),
            shared_weights_bytes: sizes
                .flatten()
                .filter(|sizes| sizes.version == 2)
                .map(|sizes| sizes.shared_weights_bytes),
        }
    }
}
