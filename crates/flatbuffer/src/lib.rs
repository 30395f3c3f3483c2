//! FlatBuffers by slot number, so that no schema or generated code is needed.

#![forbid(unsafe_code)]

pub mod flex;
mod read;
mod write;

pub use self::{
    read::{Buffer, Malformed, Table},
    write::{Field, finish},
};
