//! The flags that choose how a language model picks its tokens.

use clap::{Args, value_parser};
use hexlift::Decoding;

#[derive(Args)]
#[command(next_help_heading = "Decoding, by default as the model's generation_config.json has it")]
pub struct DecodingFlags {
    /// Always take the likeliest token, with no penalty
    #[arg(long, conflicts_with_all = ["temperature", "top_k", "top_p", "repetition_penalty"])]
    greedy: bool,
    /// Divide the logits by this before drawing a token. 0 takes the likeliest
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw only from the K likeliest tokens. 0 is all
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(..=i64::from(i32::MAX)))]
    top_k: Option<u32>,
    /// Draw only from the likeliest tokens that have this probability together
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Make tokens that were generated before less likely. 1 is no penalty
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// The seed of the draws, which is otherwise the same in every run
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(i32::MAX)))]
    seed: Option<u32>,
    /// Guess tokens ahead and check them in one call. The answer is that of --greedy
    #[arg(long)]
    lookahead: bool,
}

impl DecodingFlags {
    pub fn decoding(&self) -> Decoding {
        let mut decoding = Decoding::greedy();
        if !self.greedy {
            (decoding.temperature, decoding.repetition_penalty) = (self.temperature, self.repetition_penalty);
        }
        (decoding.top_k, decoding.top_p) = (self.top_k, self.top_p);
        (decoding.seed, decoding.lookahead) = (self.seed, self.lookahead);
        decoding
    }
}
