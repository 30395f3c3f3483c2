//! What a node computes. A definition never changes, so a rebuilt graph shares it, along with its hash.

use std::{
    hash::BuildHasher,
    sync::{Arc, LazyLock, OnceLock},
};

use hashbrown::DefaultHashBuilder;
use hexlift_tensor::Tensor;

use crate::{ops::Op, value::Value};

/// Constants up to this size are shared by content, larger ones by address.
const SMALL_CONSTANT: usize = 64;

/// All graphs use one seed, since hashes pass from graph to graph. They only find nodes, and never order them.
static HASHER: LazyLock<DefaultHashBuilder> = LazyLock::new(DefaultHashBuilder::default);

/// Where a value comes from.
#[derive(Clone)]
pub enum Source {
    /// The caller feeds it.
    Input,
    /// It is known at compile time.
    Constant(Tensor),
    /// An operator computes it from these operands.
    Op(Op, Vec<Value>),
}

pub(super) struct Definition {
    pub source: Source,
    pub hash: u64,
    uniform: OnceLock<Option<f64>>,
}

impl Definition {
    pub fn new(source: Source) -> Arc<Self> {
        let hash = match &source {
            Source::Input => 0,
            Source::Constant(tensor) if is_small(tensor) => HASHER.hash_one((tensor.ty(), tensor.to_bytes())),
            Source::Constant(tensor) => HASHER.hash_one(tensor.view_key()),
            Source::Op(op, operands) => hash_op(op, operands),
        };
        Arc::new(Self {
            source,
            hash,
            uniform: OnceLock::new(),
        })
    }

    pub fn constant(&self) -> Option<&Tensor> {
        if let Source::Constant(tensor) = &self.source {
            Some(tensor)
        } else {
            None
        }
    }

    /// Whether one node can stand for both definitions.
    pub fn is_same(&self, other: &Self) -> bool {
        if self.hash != other.hash {
            return false;
        }
        match (&self.source, &other.source) {
            (Source::Constant(a), Source::Constant(b)) if is_small(a) => a == b,
            (Source::Constant(a), Source::Constant(b)) => a.view_key() == b.view_key(),
            (_, Source::Op(op, operands)) => self.is_op(op, operands),
            _ => false,
        }
    }

    pub fn is_op(&self, op: &Op, operands: &[Value]) -> bool {
        matches!(&self.source, Source::Op(own_op, own_operands) if own_operands == operands && own_op == op)
    }

    /// The one number that fills the constant. Every pass asks for it, so it is worked out once.
    pub fn uniform(&self) -> Option<f64> {
        let tensor = self.constant()?;
        *self.uniform.get_or_init(|| only_number(tensor))
    }
}

pub(super) fn hash_op(op: &Op, operands: &[Value]) -> u64 {
    HASHER.hash_one((op, operands))
}

fn is_small(tensor: &Tensor) -> bool {
    tensor.ty().elements() <= SMALL_CONSTANT
}

fn only_number(tensor: &Tensor) -> Option<f64> {
    if tensor.ty().elements() == 0 {
        return None;
    }
    let distinct = tensor.without_repeats();
    // Nearly every weight differs within its first row, which spares reading the rest.
    let outer_axes = 0..distinct.ty().rank().saturating_sub(1);
    let first_row = outer_axes
        .fold(distinct.clone(), |row, axis| row.slice(axis, 0, 1, 1))
        .to_f64();
    let first = first_row[0];
    let all_equal = |numbers: &[f64]| numbers.iter().all(|&number| number == first);
    (all_equal(&first_row) && all_equal(&distinct.to_f64())).then_some(first)
}
