//! Turns a language model into the quantized graphs that Qualcomm's Genie runs. It runs no vendor code.
//!
//! A [`Model`] is cut into parts, which are made one at a time. All that passes from one to the next is [`HiddenStates`]:
//! the hidden states of the calibration and evaluation sets at the cut. So memory depends on the size of a part, and a build can be resumed.

#![forbid(unsafe_code)]

mod checkpoint;
mod config;
mod contract;
mod corpus;
mod cut;
mod decoder;
mod decoding;
mod export;
mod families;
mod files;
mod genie;
mod gguf;
mod model;
mod rope;
mod score;
mod settings;
mod states;
mod template;
mod text;

pub use crate::{
    checkpoint::{Adapter, shard_names},
    config::{Config, ContextLimit},
    contract::{COS, EMBEDDINGS, LOGITS, MASK, SIN, Shape, TOKENS, Tensors, is_cache, is_hidden_state},
    corpus::Corpus,
    cut::Cut,
    decoding::Decoding,
    genie::{BundleLayout, EMBEDDING_TABLE, GENIE_CONFIG, embedding_setting, settings_files},
    gguf::gguf_shards,
    model::{Description, Model, Part, PartOptions},
    rope::Rope,
    score::{LogitPair, Score, logit_snr_db},
    states::{HiddenStates, TestCall},
    text::{Tokenizer, Turn},
};
