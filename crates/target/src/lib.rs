//! What hexlift knows about its targets: chips, operating systems, and the releases of the SDK and of ExecuTorch.
//!
//! The facts are TOML files in `data/`.
//!
//! ```
//! let soc = hexlift_target::Soc::find("8 Gen 3")?;
//! assert_eq!((soc.part.as_str(), soc.htp_arch), ("SM8650", 75));
//! # Ok::<(), hexlift_diag::Error>(())
//! ```

#![forbid(unsafe_code)]

mod executorch;
mod glibc;
mod latency;
mod litert;
mod os;
pub mod rates;
mod release;
mod size;
mod soc;
mod time;
mod version;

pub use executorch::{ExecuTorch, PteLayout};
pub use glibc::{SymbolVersion, SystemLibrary};
pub use latency::LatencyFit;
pub use litert::LiteRt;
pub use os::Os;
pub use release::{QnnRuntime, Release, Wheel};
pub use size::size;
pub use soc::Soc;
pub use time::microseconds;
pub use version::{BuildId, SdkVersion};
