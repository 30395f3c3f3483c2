//! Brings the many ways in which exporters write a thing into one form.

pub(crate) mod algebra;
pub(crate) mod fuse;
pub(crate) mod mask;
pub(crate) mod precise;
