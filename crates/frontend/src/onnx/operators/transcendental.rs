//! The functions that the NPU lacks.

use hexlift_ir::nn;

use super::{Family, Import::One};

pub(super) const OPERATORS: Family = &[
    ("Acos", One(|g, n| nn::acos(g, n.input(0)?))),
    ("Acosh", One(|g, n| nn::acosh(g, n.input(0)?))),
    ("Asin", One(|g, n| nn::asin(g, n.input(0)?))),
    ("Asinh", One(|g, n| nn::asinh(g, n.input(0)?))),
    ("Atanh", One(|g, n| nn::atanh(g, n.input(0)?))),
    ("Cosh", One(|g, n| nn::cosh(g, n.input(0)?))),
    ("Sinh", One(|g, n| nn::sinh(g, n.input(0)?))),
    ("Tan", One(|g, n| nn::tan(g, n.input(0)?))),
];
