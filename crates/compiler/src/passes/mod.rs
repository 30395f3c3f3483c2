//! The rules that no graph needs in order to run: each makes it simpler, faster or more exact.

pub(crate) mod canonicalize;
pub(crate) mod optimize;
