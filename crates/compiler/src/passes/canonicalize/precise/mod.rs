//! Computes exactly what fp16 or int32 could not hold on the way.

mod angle;
mod hash;
mod phase;

pub(crate) use self::{
    angle::embedded_timestep,
    hash::reduce_hash,
    phase::{look_up_angle, look_up_float16_timestep, look_up_timestep},
};

/// How many nodes a rule may visit behind the one that it rewrites. This keeps the pass linear in the graph's size.
const MAX_VISITS: usize = 96;
