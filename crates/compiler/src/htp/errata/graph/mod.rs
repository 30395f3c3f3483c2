//! The errata whose workarounds change the graph. The pipeline says when each runs.

pub(crate) mod functions;
pub(crate) mod integers;
pub(crate) mod shapes;
pub(crate) mod unconfirmed;
pub(crate) mod windows;

use super::Erratum;

pub(super) const ERRATA: &[&[Erratum]] = &[functions::ERRATA, integers::ERRATA, shapes::ERRATA, windows::ERRATA];
