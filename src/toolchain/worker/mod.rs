//! Worker processes. Qualcomm's libraries print, crash and keep state between builds, so each job gets its own.

mod build;
mod client;
mod dialog;
mod emulate;
mod failure;
mod litert;
pub(crate) mod protocol;
mod reference;
mod serve;
mod system;
mod traffic;

pub use self::serve::serve_if_worker;
pub use self::traffic::Traffic;
pub(crate) use self::{client::Worker, failure::Failure};
