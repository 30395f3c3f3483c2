//! A safe API over Qualcomm's QNN libraries for the HTP backend, through their public C interface.
//!
//! All of hexlift's calls into them are here. The libraries are loaded at run time and stay loaded. They print, keep state between
//! builds and can crash on a graph that they accepted, so give each job a process of its own.
//!
//! To compile: [`Backend::open`], [`Backend::create_context`], [`Context::create_graph`], [`GraphBuilder::finalize`],
//! [`Context::to_binary`]. To run: [`System::read_binary`], [`Backend::load_context`], [`Execution::bind`],
//! [`Execution::execute`].

#![expect(unsafe_code, reason = "this crate is the fence around it")]

mod abi;
mod backend;
mod context;
mod error;
mod execution;
mod genie;
mod graph;
mod hardware;
mod loader;
mod log;
mod profile;
mod system;
mod tensor;

pub use backend::Backend;
pub use context::Context;
pub use error::{Error, Result};
pub use execution::{BufferId, Execution};
pub use genie::{Dialog, Genie, Query, SAMPLER, Sampler};
pub use graph::{GraphBuilder, GraphOptions, Node, Param, TensorId};
pub use hardware::{Hardware, Performance, Vote};
pub use loader::{load_library, set_search_path};
pub use log::{LogLevel, LogSink};
pub use profile::{Estimate, NodeCycles};
pub use system::{BinaryInfo, GraphInfo, System};
pub use tensor::{DataType, TensorInfo, TensorRole};
