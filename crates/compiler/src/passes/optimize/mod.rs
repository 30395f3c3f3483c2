//! Makes the graph faster on the NPU.

pub(crate) mod attention;
pub(crate) mod branches;
pub(crate) mod diagonals;
pub(crate) mod dilation;
pub(crate) mod fold;
pub(crate) mod kernels;
pub(crate) mod layout;
pub(crate) mod movement;
pub(crate) mod pad;
pub(crate) mod rows;
pub(crate) mod selection;
pub(crate) mod sequence;
pub(crate) mod shuffle;
pub(crate) mod slices;
pub(crate) mod stride;
pub(crate) mod upsampling;
