//! Writes what the HTP lacks, or cannot hold, in what it has. What it has and gets wrong is in `errata`.

pub(crate) mod exact;
pub(crate) mod formulas;
pub(crate) mod functions;
pub(crate) mod integer;
pub(crate) mod length;
pub(crate) mod pad;
pub(crate) mod rank;
pub(crate) mod residual;
pub(crate) mod wide;
pub(crate) mod window;
