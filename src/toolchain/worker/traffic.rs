//! What Qualcomm's compiler logs of a graph's memory traffic.

use serde::{Deserialize, Serialize};

/// The bytes that one inference moves between the NPU and main memory, as the compiler planned them for the chip.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// All that is read: weights, inputs and `fill_bytes`.
    pub read_bytes: u64,
    /// All that is written: outputs and `spill_bytes`.
    pub written_bytes: u64,
    /// The intermediate results that do not fit in on-chip memory.
    pub spill_bytes: u64,
    /// The spilled results that are read back.
    pub fill_bytes: u64,
}

impl Traffic {
    /// The bytes moved in both directions.
    pub fn total_bytes(self) -> u64 {
        self.read_bytes + self.written_bytes
    }

    /// Takes the figure from a line of the summary, and ignores any other line.
    pub(super) fn note(traffic: &mut Option<Self>, line: &str) -> Option<()> {
        let (name, bytes) = line.split_once("_bytes=")?;
        let field: fn(&mut Self) -> &mut u64 = match name {
            "read_total" => |traffic| &mut traffic.read_bytes,
            "write_total" => |traffic| &mut traffic.written_bytes,
            "spill" => |traffic| &mut traffic.spill_bytes,
            "fill" => |traffic| &mut traffic.fill_bytes,
            _ => return None,
        };
        let bytes = bytes.parse().ok()?;
        *field(traffic.get_or_insert_default()) = bytes;
        Some(())
    }
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            read_bytes: a.read_bytes + b.read_bytes,
            written_bytes: a.written_bytes + b.written_bytes,
            spill_bytes: a.spill_bytes + b.spill_bytes,
            fill_bytes: a.fill_bytes + b.fill_bytes,
        })
    }
}
