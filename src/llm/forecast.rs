//! Estimates the memory, disk and time of a build, by factors that were measured on real ones.

use std::{fmt, num::NonZero, path::Path, thread};

use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_llm::{Cut, Model};
use hexlift_target::{Soc, size};
use serde::Serialize;
use sysinfo::System;
use walkdir::WalkDir;

use super::{
    DecodeForecast,
    outline::{Emulation, Outline},
    speed,
};
use crate::parallel::free_memory;

/// Files stay under 2 GB, with room for what a part has besides weights.
const MAX_PART_BYTES: u64 = 1_800_000_000;
const BASE_MEMORY: u64 = 500_000_000;

/// What a build is expected to take.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The number of context binaries.
    pub parts: usize,
    /// The peak memory of all processes together on this computer.
    pub memory_bytes: u64,
    /// The most that is written at any time.
    pub disk_bytes: u64,
    /// The time, on an idle computer.
    pub seconds: u64,
    /// What the weights and a full KV cache take on the device.
    pub device_memory_bytes: u64,
    /// All the memory that the device has, if one was named and tells.
    pub device_has_bytes: Option<u64>,
    /// The speed of decoding at each context length.
    pub decoding: Vec<DecodeForecast>,
}

/// How many times a part's weights are stored.
fn copies(outline: &Outline) -> u64 {
    if outline.shares_weights {
        1
    } else {
        outline.shapes.len() as u64
    }
}

fn tokens(windows: &[Vec<u32>]) -> u64 {
    windows.iter().map(Vec::len).sum::<usize>() as u64
}

/// The peak memory while a part is quantized, or while it is compiled.
fn memory(model: &Model, outline: &Outline, cut: &Cut) -> u64 {
    let corpus = &outline.corpus;
    let blocks = model.blocks(outline.bits);
    let states = 16 * model.config.hidden as u64 * (tokens(&corpus.calibration) + 2 * tokens(&corpus.evaluation));
    let inside = blocks.iter().filter(|block| cut.blocks.contains(&block.blocks.start));
    let largest = inside.map(|block| block.weights).max().unwrap_or(0);
    let quantizing = match model.exported_shapes() {
        Some(_) => 14 * cut.unpacked_bytes,
        None => cut.unpacked_bytes + 12 * largest,
    };
    let compiling = 9 * cut.unpacked_bytes + 2 * cut.weights;
    BASE_MEMORY + states + quantizing.max(compiling)
}

/// The parts depend on the computer's memory, and not on how much is free, so that a build can be resumed.
pub(super) fn cut(model: &Model, outline: &Outline, max_memory: Option<u64>) -> Result<Vec<Cut>> {
    let blocks = model
        .blocks(outline.bits)
        .split_off(usize::from(outline.table_bytes > 0));
    let budget = max_memory.unwrap_or_else(|| {
        let mut system = System::new();
        system.refresh_memory();
        let total = system
            .cgroup_limits()
            .map_or(u64::MAX, |limits| limits.total_memory)
            .min(system.total_memory());
        blocks
            .iter()
            .map(|block| memory(model, outline, block))
            .fold(total / 2, u64::max)
            .min(total)
    });
    let fits_a_file = |cut: &Cut| cut.bytes * copies(outline) <= MAX_PART_BYTES;
    Cut::group(&blocks, |cut| fits_a_file(cut) && memory(model, outline, cut) <= budget).map_err(|block| {
        if !fits_a_file(&block) {
            let message = format!(
                "a piece of the model that cannot be cut takes {}, too much for one file",
                size(block.bytes * copies(outline))
            );
            return Error::refused(
                Code::LlmUnsupported,
                message,
                "Leave out --no-share, or use a smaller model.",
            );
        }
        let needed = memory(model, outline, &block);
        let message = format!(
            "the smallest possible parts need {} of memory, and the limit is {}",
            size(needed),
            size(budget)
        );
        Error::refused(
            Code::HostOom,
            message,
            format!(
                "Pass --max-memory {}MB or more, on a computer that has it.",
                needed.div_ceil(1_000_000)
            ),
        )
    })
}

impl Forecast {
    pub(super) fn new(model: &Model, outline: &Outline, soc: &Soc) -> Self {
        /// Multiply-accumulates for each core.
        const MACS_PER_SECOND: f64 = 1.6e10;
        /// GPTQ takes as long for a weight as running this many tokens through it.
        const GPTQ_COST_IN_TOKENS: u64 = 6000;
        const WEIGHTS_COMPILED_PER_SECOND: f64 = 1.6e7;
        const WEIGHTS_EMULATED_PER_SECOND: f64 = 2e7;
        let cuts = &outline.cuts;
        let graphs = outline.shapes.len() as u64;
        let weights: u64 = cuts.iter().map(|cut| cut.weights).sum();
        let bytes: u64 = cuts.iter().map(|cut| cut.bytes).sum();

        let mut compiled_graphs = graphs;
        let stored = copies(outline) * bytes;
        let mut written = stored;
        // The emulator needs an unshared build of what it runs. Part by part, only one exists at a time.
        match outline.emulation {
            Emulation::ByPart if outline.shares_weights => {
                compiled_graphs += 1;
                written += cuts.iter().map(|cut| cut.bytes).max().unwrap_or(0);
            }
            Emulation::InGenie if outline.shares_weights => {
                compiled_graphs += graphs;
                written += graphs * bytes;
            }
            _ => {}
        }
        let emulated_tokens = match outline.emulation {
            Emulation::Off => 0.0,
            // Loading a part takes nearly as long as its one call.
            Emulation::ByPart => 1.7,
            Emulation::InGenie => 8.0,
        };

        let cores = thread::available_parallelism().map_or(1, NonZero::get).min(8) as f64;
        let cpu_tokens = tokens(&outline.corpus.calibration) + 2 * tokens(&outline.corpus.evaluation);
        let rounding_tokens = if outline.bits < 8 { GPTQ_COST_IN_TOKENS } else { 0 };
        let seconds_per_weight = (cpu_tokens + rounding_tokens) as f64 / MACS_PER_SECOND / cores
            + compiled_graphs as f64 / WEIGHTS_COMPILED_PER_SECOND
            + emulated_tokens / WEIGHTS_EMULATED_PER_SECOND;
        let with_overhead = |bytes: u64| bytes / 10 * 11;
        Self {
            parts: cuts.len(),
            memory_bytes: cuts.iter().map(|cut| memory(model, outline, cut)).max().unwrap_or(0),
            disk_bytes: with_overhead(written) + outline.table_bytes + 8 * model.config.hidden as u64 * cpu_tokens,
            seconds: (weights as f64 * seconds_per_weight).ceil() as u64,
            device_memory_bytes: with_overhead(stored)
                + outline.table_bytes
                + 2 * model.config.cache_bytes(outline.context()),
            device_has_bytes: None,
            decoding: speed::forecast(model, outline, soc),
        }
    }

    /// A warning if the bundle would take so much of the device that its system is likely to end the app.
    pub(super) fn lack_of_device_memory(&self) -> Option<Finding> {
        let has = self
            .device_has_bytes
            .filter(|&has| self.device_memory_bytes > has / 2)?;
        let [needs, has] = [self.device_memory_bytes, has].map(size);
        Some(Finding::warning(
            Code::DeviceMemoryExhausted,
            format!("the bundle needs {needs} of memory, which is over half of the device's {has}"),
            "Use --precision w4a16, a shorter --context, or a smaller model.",
        ))
    }

    /// Refuses a build for which this computer has no room now. What an earlier run left in the folder is used or removed.
    pub(super) fn check_room(&self, folder: &Path) -> Result<()> {
        let free = free_memory();
        if self.memory_bytes > free {
            let message = format!(
                "the build needs {} of memory, and {} are free",
                size(self.memory_bytes),
                size(free)
            );
            let fix = format!(
                "Close other programs, or pass --max-memory {}MB for smaller parts.",
                free / 1_100_000
            );
            return Err(Error::refused(Code::HostOom, message, fix));
        }
        let written = WalkDir::new(folder)
            .into_iter()
            .flatten()
            .filter_map(|entry| Some(entry.metadata().ok()?.len()))
            .sum();
        let needed = self.disk_bytes.saturating_sub(written);
        let free = fs4::available_space(folder)?;
        if needed > free {
            let message = format!(
                "`{}` needs {} more, and {} are free",
                folder.display(),
                size(needed),
                size(free)
            );
            return Err(Error::refused(
                Code::DiskFull,
                message,
                "Free some space, or choose another disk with -o.",
            ));
        }
        Ok(())
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [memory, disk, device] = [self.memory_bytes, self.disk_bytes, self.device_memory_bytes].map(size);
        let minutes = self.seconds.div_ceil(60);
        write!(
            f,
            "Expect {memory} of memory, {disk} of disk and about {minutes} min here, and {device} of memory on the device"
        )?;
        match self.device_has_bytes {
            Some(has) => write!(f, ", which has {}", size(has)),
            None => Ok(()),
        }
    }
}
