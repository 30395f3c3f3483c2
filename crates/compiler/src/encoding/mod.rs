//! Encodings: how real numbers are held as integers, wherever that was decided.
//!
//! Steps are always counted from the lowest, so a zero point is never negative, and that of a signed, symmetric
//! encoding is half the number of steps. A live tensor has a [`Fixed`], and a constant a [`Grid`].

mod aimet;
mod entry;
mod file;
mod fixed;
mod grid;

pub use self::file::Encodings;
pub(crate) use self::{
    entry::{Entry, Layout, Numbers},
    file::mismatch,
    fixed::{Fixed, Range, nearest},
    grid::{Grid, spread},
};
