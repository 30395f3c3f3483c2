//! How close a quantized model's predictions are to the float model's.

use hexlift_compiler::Noise;
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

/// Sums over the positions of a text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The tokens that were predicted.
    pub tokens: usize,
    /// How often both models found the same token the likeliest.
    pub same_top: usize,
    /// Of the float model and of the quantized one, in nats.
    losses: [f64; 2],
    decibels: f64,
    /// The logits of the float model and of the quantized one at the first positions.
    pub first_logits: Vec<[Vec<f32>; 2]>,
}

impl Score {
    /// Enough for a prompt and some steps after it.
    const KEPT_ROWS: usize = 16;

    /// Of the logits of one window.
    pub(crate) fn of(tokens: &[u32], logits: [&Tensor; 2]) -> Self {
        let ([floats, simulated], mut score) = (logits.map(Tensor::floats), Self::default());
        let width = logits[0].shape()[2];
        for ((float, simulated), &next) in floats.chunks(width).zip(simulated.chunks(width)).zip(&tokens[1..]) {
            score.tokens += 1;
            score.same_top += usize::from(top(float) == top(simulated));
            score.losses.iter_mut().zip([float, simulated]).for_each(|(sum, row)| *sum += loss(row, next as usize));
            score.decibels += logit_noise(simulated, float);
            score.first_logits.extend((score.tokens <= Self::KEPT_ROWS).then(|| [float.to_vec(), simulated.to_vec()]));
        }
        score
    }

    pub(crate) fn plus(mut self, later: Self) -> Self {
        (self.tokens, self.same_top) = (self.tokens + later.tokens, self.same_top + later.same_top);
        self.losses = [0, 1].map(|model| self.losses[model] + later.losses[model]);
        self.decibels += later.decibels;
        self
    }

    /// Of the float model and of the quantized one.
    pub fn perplexities(&self) -> [f64; 2] {
        self.losses.map(|loss| (loss / self.tokens as f64).exp())
    }

    /// The mean of [`logit_noise`].
    pub fn snr_db(&self) -> f64 {
        self.decibels / self.tokens as f64
    }
}

/// The ratio of signal to noise of one position's logits, in decibels. Their mean changes no probability, and is left out.
pub fn logit_noise(actual: &[f32], expected: &[f32]) -> f64 {
    let centred = |row: &[f32]| {
        let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / row.len() as f64;
        Tensor::from_f32(&[row.len()], row.iter().map(|x| x - mean as f32))
    };
    let mut noise = Noise::default();
    noise.add(&centred(actual), &centred(expected));
    noise.db()
}

fn top(row: &[f32]) -> usize {
    (0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best })
}

fn loss(row: &[f32], token: usize) -> f64 {
    let largest = row[top(row)];
    row.iter().map(|x| f64::from((x - largest).exp())).sum::<f64>().ln() + f64::from(largest - row[token])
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
        assert_eq!(score.perplexities().map(|it| (it * 3000.0).round()), [6000.0, 4000.0]);
    }
}
