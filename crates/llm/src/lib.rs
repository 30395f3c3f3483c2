//! Turns a language model into the quantized graphs that Qualcomm's Genie runs. It runs no vendor code.
//!
//! A [`Model`] is cut into parts, which are made one at a time. All that passes from one to the next is [`Streams`]:
//! the activations of some text at the cut. So memory depends on the size of a part, and a build can be resumed.

#![forbid(unsafe_code)]

mod checkpoint;
mod config;
mod contract;
mod corpus;
mod cut;
mod decoder;
mod export;
mod files;
mod genie;
mod model;
mod rope;
mod score;
mod streams;
mod text;

pub use crate::{
    config::Config,
    contract::{COS, LOGITS, MASK, Shape, TOKENS, Tensors, is_cache, is_stream},
    corpus::Corpus,
    cut::Cut,
    genie::{GENIE_CONFIG, settings_files},
    model::{Model, Part, Recipe},
    rope::Rope,
    score::{Score, logit_noise},
    streams::{Probe, Streams},
    text::{Language, Turn},
};
