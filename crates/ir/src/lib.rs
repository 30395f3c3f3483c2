//! hexlift's intermediate representation: a typed graph with fixed shapes, over a small set of strict operators.
//!
//! A front end builds a [`Graph`] from the core [`ops`] and the layers in [`nn`], and returns it as [`Imported`]. The
//! compiler rewrites, quantizes and lowers that.
//!
//! ```
//! use hexlift_ir::{Graph, ops::Unary};
//! use hexlift_tensor::{DType, Tensor, TensorType};
//!
//! let mut g = Graph::default();
//! let x = g.add_model_input("x", TensorType::new(DType::Float32, [2]))?;
//! let doubled = g.scale(x, 2.0)?;
//! let y = g.unary(Unary::RELU, doubled)?;
//! g.add_output("y", y);
//!
//! let outputs = g.run(&[Tensor::from_f32(&[2], [-1.0, 3.0])])?;
//! assert_eq!(outputs[0].to_f32(), [0.0, 6.0]);
//! # Ok::<(), hexlift_diag::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod cpu;
pub mod encodings;
mod error;
mod graph;
mod imported;
pub mod nn;
pub mod ops;
mod origin;
pub mod pattern;
pub mod roles;
mod size;
mod value;
pub mod workload;

pub use crate::{
    error::{MOVE_OUT, NodeError, Result},
    graph::{Graph, Label, Port, Source},
    imported::Imported,
    origin::Origin,
    roles::InputRole,
    size::check_size,
    value::Value,
};
