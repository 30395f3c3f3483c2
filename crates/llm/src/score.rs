//! How close a quantized model's predictions are to the float model's.

use hexlift_compiler::Noise;
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

/// Metrics of the quantized model against the float one, summed over the positions of a text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The number of tokens that were predicted.
    pub tokens: usize,
    /// How often both models had the same top-1 token.
    pub same_top: usize,
    /// The float model's cross-entropy, in nats.
    float_loss: f64,
    quantized_loss: f64,
    snr_db_sum: f64,
    /// The logits at the first positions.
    pub first_logits: Vec<LogitPair>,
}

/// Both models' logits at one position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogitPair {
    /// The float model's logits.
    pub float: Vec<f32>,
    /// The quantized model's logits, simulated on the CPU.
    pub simulated: Vec<f32>,
}

impl Score {
    /// Enough positions for a prompt and some decode steps after it.
    const KEPT_POSITIONS: usize = 20;

    /// Scores the logits of one window.
    pub(crate) fn of(tokens: &[u32], [float, simulated]: [&Tensor; 2]) -> Self {
        let vocabulary = float.shape()[2];
        let (float, simulated) = (float.floats(), simulated.floats());
        let positions = float.chunks(vocabulary).zip(simulated.chunks(vocabulary));
        let mut score = Self::default();
        for ((float, simulated), &next) in positions.zip(&tokens[1..]) {
            score.tokens += 1;
            score.same_top += usize::from(argmax(float) == argmax(simulated));
            score.float_loss += cross_entropy(float, next as usize);
            score.quantized_loss += cross_entropy(simulated, next as usize);
            score.snr_db_sum += logit_snr_db(simulated, float);
            if score.tokens <= Self::KEPT_POSITIONS {
                score.first_logits.push(LogitPair {
                    float: float.to_vec(),
                    simulated: simulated.to_vec(),
                });
            }
        }
        score
    }

    pub(crate) fn plus(mut self, later: Self) -> Self {
        self.tokens += later.tokens;
        self.same_top += later.same_top;
        self.float_loss += later.float_loss;
        self.quantized_loss += later.quantized_loss;
        self.snr_db_sum += later.snr_db_sum;
        self
    }

    /// The float model's perplexity.
    pub fn float_perplexity(&self) -> f64 {
        (self.float_loss / self.tokens as f64).exp()
    }

    /// The quantized model's perplexity.
    pub fn perplexity(&self) -> f64 {
        (self.quantized_loss / self.tokens as f64).exp()
    }

    /// The mean of [`logit_snr_db`].
    pub fn snr_db(&self) -> f64 {
        self.snr_db_sum / self.tokens as f64
    }
}

/// The signal-to-noise ratio of one position's logits, in decibels. Their mean changes no probability, and is left out.
pub fn logit_snr_db(actual: &[f32], expected: &[f32]) -> f64 {
    let centred = |logits: &[f32]| {
        let mean = logits.iter().map(|&x| f64::from(x)).sum::<f64>() / logits.len() as f64;
        Tensor::from_f32(&[logits.len()], logits.iter().map(|x| x - mean as f32))
    };
    let mut noise = Noise::default();
    noise.add(&centred(actual), &centred(expected));
    noise.db()
}

fn argmax(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |best, at| if logits[at] > logits[best] { at } else { best })
}

fn cross_entropy(logits: &[f32], token: usize) -> f64 {
    let largest = logits[argmax(logits)];
    logits.iter().map(|x| f64::from((x - largest).exp())).sum::<f64>().ln() + f64::from(largest - logits[token])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn perplexity_is_that_of_the_next_tokens() {
        let even = Tensor::from_f32(&[1, 3, 2], [5.0; 6]);
        let skewed = Tensor::from_f32(&[1, 3, 2], [0.0, 3_f32.ln(), 0.0, 3_f32.ln(), 99.0, 0.0]);
        let score = Score::of(&[0, 1, 1], [&even, &skewed]);
        assert_eq!((score.tokens, score.same_top), (2, 0));
        assert_eq!(
            [score.float_perplexity(), score.perplexity()].map(|perplexity| (perplexity * 3000.0).round()),
            [6000.0, 4000.0]
        );
    }
}
