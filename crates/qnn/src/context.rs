//! A context: a set of graphs that is saved and loaded as one binary.

use std::{ptr, rc::Rc};

use crate::{Backend, Error, Result, abi::Handle};

/// A set of graphs, being built or loaded from a binary.
pub struct Context {
    pub(crate) backend: Rc<Backend>,
    pub(crate) handle: Handle,
}

impl Context {
    /// The context binary that holds the finalized graphs.
    pub fn to_binary(&self) -> Result<Vec<u8>> {
        let api = &self.backend.api;
        let mut size = 0;
        let mut written = 0;
        // SAFETY: the handle is live.
        Error::check("sizing the binary", unsafe {
            (api.binary_size)(self.handle, &mut size)
        })?;
        let mut binary = vec![0; size as usize];
        // SAFETY: the buffer has the size that is passed with it.
        Error::check("saving the binary", unsafe {
            (api.binary)(self.handle, binary.as_mut_ptr(), size, &mut written)
        })?;
        binary.truncate(written as usize);
        Ok(binary)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and the graph builders and executions that used it are gone.
        unsafe { (self.backend.api.context_free)(self.handle, ptr::null_mut()) };
    }
}
