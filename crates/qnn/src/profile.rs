//! Reads the compiler's simulation of a graph from its profile.

use std::ptr;

use serde::{Deserialize, Serialize};

use crate::{
    Backend, Error, Result,
    abi::{self, Handle, Status},
};

const BASIC_LEVEL: u32 = 1;
const ESTIMATE: u32 = 2004;
const UNCOSTED_OPS: u32 = 2017;
const MICROSECONDS: u32 = 2019;

/// What Qualcomm's compiler expects of a graph. It is a simulation, not a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The time of one inference on the NPU.
    pub microseconds: u64,
    /// Internal operators that the simulator has no cost for, and so left out.
    pub uncosted_ops: u64,
}

pub(crate) struct Profile<'a> {
    backend: &'a Backend,
    pub handle: Handle,
}

impl<'a> Profile<'a> {
    pub fn create(backend: &'a Backend) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the backend is live.
        let status = unsafe { (backend.api.profile_create)(backend.handle, BASIC_LEVEL, &mut handle) };
        Error::check("creating a profile", status).map(|()| Self { backend, handle })
    }

    pub fn estimate(&self) -> Result<Option<Estimate>> {
        let api = &self.backend.api;
        let mut microseconds = None;
        let mut uncosted_ops = 0;
        // SAFETY: the profile is live.
        let top = event_ids(|ids, count| unsafe { (api.profile_events)(self.handle, ids, count) })?;
        let mut pending: Vec<_> = top.into_iter().map(|id| (id, false)).collect();
        while let Some((id, in_estimate)) = pending.pop() {
            let mut event = abi::ProfileEvent {
                kind: 0,
                unit: 0,
                value: 0,
                name: ptr::null(),
            };
            // SAFETY: the id is one of this profile's events.
            Error::check("reading the profile", unsafe { (api.profile_event)(id, &mut event) })?;
            match event.kind {
                MICROSECONDS if in_estimate => microseconds = Some(event.value),
                UNCOSTED_OPS if in_estimate => uncosted_ops = event.value,
                _ => {}
            }
            // SAFETY: as above.
            let children = event_ids(|ids, count| unsafe { (api.profile_sub_events)(id, ids, count) })?;
            pending.extend(
                children
                    .into_iter()
                    .map(|child| (child, in_estimate || event.kind == ESTIMATE)),
            );
        }
        Ok(microseconds.map(|microseconds| Estimate {
            microseconds,
            uncosted_ops,
        }))
    }
}

fn event_ids(list: impl FnOnce(*mut *const u64, *mut u32) -> Status) -> Result<Vec<u64>> {
    let mut ids = ptr::null();
    let mut count = 0;
    Error::check("reading the profile", list(&mut ids, &mut count))?;
    // SAFETY: the library returned an array of `count` ids.
    Ok(unsafe { abi::slice(ids, count) }.to_vec())
}

impl Drop for Profile<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.backend.api.profile_free)(self.handle) };
    }
}
