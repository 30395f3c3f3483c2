//! The NPU of the machine that this runs on: what it is, and how fast it is clocked.

use std::{ptr, rc::Rc};

use serde::{Deserialize, Serialize};

use crate::{
    Backend, Error, Result,
    abi::{HtpSetting, Status},
};

/// The NPU, as the library detects it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hardware {
    /// QNN's number for the chip.
    pub soc_model: u32,
    /// The HTP architecture, such as 75.
    pub htp_arch: u32,
    /// The on-chip memory.
    pub vtcm_mb: u64,
}

/// Keeps the NPU at its highest clocks until it is dropped.
pub struct Burst {
    id: u32,
    free: unsafe extern "C" fn(u32) -> Status,
    _backend: Rc<Backend>,
}

impl Backend {
    /// The first NPU. This works before [`Self::connect`].
    pub fn hardware(&self) -> Result<Hardware> {
        let mut info = ptr::null();
        // SAFETY: the library's pointers are null or valid until `info` is freed, and the numbers are copied before.
        unsafe {
            Error::check("reading the platform", (self.api.platform_info)(self.logger, &mut info))?;
            let htp = info
                .as_ref()
                .and_then(|info| info.devices.items().first()?.htp.as_ref());
            let found = htp.map(|htp| Hardware {
                soc_model: htp.soc_model,
                htp_arch: htp.htp_arch,
                vtcm_mb: htp.vtcm_mb,
            });
            (self.api.platform_info_free)(self.logger, info);
            found.ok_or(Error::Missing("an NPU"))
        }
    }

    /// Votes for the highest clocks and the shortest wake-up time.
    pub fn burst(self: &Rc<Self>) -> Result<Burst> {
        const SET: u32 = 1;
        const PERFORMANCE: u32 = 0x10;
        const TOP: u32 = 0xA0;
        const WAKE_UP_US: u32 = 40;
        let mut table = ptr::null();
        let mut id = 0;
        // SAFETY: the table belongs to the library, which stays loaded. Each list ends in null and outlives its call.
        unsafe {
            Error::check("finding the power controls", (self.api.infrastructure)(&mut table))?;
            let functions = table
                .as_ref()
                .filter(|table| table.kind == 0)
                .and_then(|table| Some((table.vote_create?, table.vote_set?, table.vote_free?)));
            let (create, set, free) = functions.ok_or(Error::Missing("power controls"))?;
            Error::check("creating a power vote", create(0, 0, &mut id))?;
            let vote = Burst {
                id,
                free,
                _backend: self.clone(),
            };
            let apply = |words: &[u32]| set(id, [ptr::from_ref(&HtpSetting::new(words)), ptr::null()].as_ptr());
            // Option 1: scaling off, the mode, the wake-up time, sleep left alone, then the bus's and the core's voltages.
            let clocks = [
                1,
                id,
                SET,
                0,
                PERFORMANCE,
                SET,
                WAKE_UP_US,
                0,
                0,
                SET,
                TOP,
                TOP,
                TOP,
                SET,
                TOP,
                TOP,
                TOP,
            ];
            Error::check("setting the clocks", apply(&clocks))?;
            // The latency of a call, and polling for its end, in microseconds. V68 refuses to poll, which does no harm.
            apply(&[2, 100]);
            apply(&[3, 9999]);
            Ok(vote)
        }
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        // SAFETY: the vote is live, and so is its backend.
        unsafe { (self.free)(self.id) };
    }
}
