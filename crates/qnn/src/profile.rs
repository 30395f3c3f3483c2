//! Reads QNN's profiles: the compiler's simulation of a graph, and the cycles that each node took in a run.

use std::ptr;

use serde::{Deserialize, Serialize};

use crate::{
    Backend, Error, Result,
    abi::{self, Handle, Status},
};

/// The kinds of event.
const NODE: u32 = 404;
const SIMULATED_CYCLES: u32 = 2006;
const UNCOSTED_OPS: u32 = 2017;
const SIMULATED_MICROSECONDS: u32 = 2019;

const UNIT_CYCLES: u32 = 3;

/// What Qualcomm's compiler expects of a graph. It is a simulation, not a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The time of one inference on the NPU.
    pub microseconds: u64,
    /// The same in cycles, which are finer.
    pub cycles: u64,
    /// Internal operators that the simulator has no cost for, and so left out.
    pub uncosted_ops: u64,
}

/// What one node took in a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeCycles {
    /// QNN's label, which begins with the node's name, as in `conv:OpId_17 (cycles)`.
    pub label: String,
    /// The NPU's cycles.
    pub cycles: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Level {
    Basic = 1,
    /// A run also has an event for each node.
    Detailed = 2,
}

pub(crate) struct Profile<'a> {
    backend: &'a Backend,
    pub handle: Handle,
}

struct Event {
    kind: u32,
    unit: u32,
    value: u64,
    name: String,
}

impl<'a> Profile<'a> {
    pub fn create(backend: &'a Backend, level: Level) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the backend is live.
        let status = unsafe { (backend.api.profile_create)(backend.handle, level as u32, &mut handle) };
        Error::check("creating a profile", status).map(|()| Self { backend, handle })
    }

    pub fn estimate(&self) -> Result<Option<Estimate>> {
        let events = self.events()?;
        let value = |kind| events.iter().find(|event| event.kind == kind).map(|event| event.value);
        let (Some(microseconds), Some(cycles)) = (value(SIMULATED_MICROSECONDS), value(SIMULATED_CYCLES)) else {
            return Ok(None);
        };
        Ok(Some(Estimate {
            microseconds,
            cycles,
            uncosted_ops: value(UNCOSTED_OPS).unwrap_or(0),
        }))
    }

    pub fn node_cycles(&self) -> Result<Vec<NodeCycles>> {
        let events = self.events()?.into_iter();
        let of_nodes = events.filter(|event| event.kind == NODE && event.unit == UNIT_CYCLES);
        Ok(of_nodes
            .map(|event| NodeCycles {
                label: event.name,
                cycles: event.value,
            })
            .collect())
    }

    /// The events at every depth.
    fn events(&self) -> Result<Vec<Event>> {
        let api = &self.backend.api;
        // SAFETY: the profile is live.
        let mut pending = event_ids(|ids, count| unsafe { (api.profile_events)(self.handle, ids, count) })?;
        let mut events = Vec::new();
        while let Some(id) = pending.pop() {
            let mut event = abi::ProfileEvent {
                kind: 0,
                unit: 0,
                value: 0,
                name: ptr::null(),
            };
            // SAFETY: the id is one of this profile's events.
            Error::check("reading the profile", unsafe { (api.profile_event)(id, &mut event) })?;
            events.push(Event {
                kind: event.kind,
                unit: event.unit,
                value: event.value,
                // SAFETY: the name is null, or a string that lives as long as the profile.
                name: unsafe { abi::string(event.name) },
            });
            // SAFETY: the id is one of this profile's events.
            let children = event_ids(|ids, count| unsafe { (api.profile_sub_events)(id, ids, count) })?;
            pending.extend(children);
        }
        Ok(events)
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
