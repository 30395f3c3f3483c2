//! A linear layer of the checkpoint, while it is being transformed.

use hexlift_diag::Result;
use hexlift_tensor::Tensor;
use ndarray::{Array1, Array2, Axis, aview1};

use super::{
    Decoder,
    parameters::{Layer, Parameters, Weights},
    rotation::Rotation,
};

pub(super) struct Linear {
    /// The matrix `[outputs, inputs]`, in row-major order.
    pub weights: Array2<f32>,
    pub bias: Array1<f32>,
}

/// The names and shapes of a layer's tensors.
pub(super) fn tensors(name: String, outputs: usize, inputs: usize, has_bias: bool) -> Vec<(String, Vec<usize>)> {
    let mut tensors = vec![(format!("{name}.weight"), vec![outputs, inputs])];
    if has_bias {
        tensors.push((format!("{name}.bias"), vec![outputs]));
    }
    tensors
}

impl Decoder {
    pub(super) fn linear(&self, name: &str) -> Result<Linear> {
        self.linear_rows(name, 0, self.checkpoint.shape(&format!("{name}.weight"))[0])
    }

    pub(super) fn linear_rows(&self, name: &str, first: usize, count: usize) -> Result<Linear> {
        let values = self.checkpoint.rows(&format!("{name}.weight"), first, count)?;
        let bias = format!("{name}.bias");
        let bias = if self.checkpoint.contains(&bias) {
            self.checkpoint.rows(&bias, first, count)?
        } else {
            vec![0.0; count]
        };
        let weights = Array2::from_shape_vec((count, values.len() / count), values).expect("the rows are whole");
        Ok(Linear {
            weights,
            bias: bias.into(),
        })
    }

    pub(super) fn norm_weights(&self, name: &str) -> Result<Vec<f32>> {
        let stored = self.checkpoint.floats(name)?;
        Ok(stored.iter().map(|weight| weight + self.config.norm_offset).collect())
    }

    /// Folds the weights of the norm before a layer into it, and the rotation too if it is transformed.
    pub(super) fn fold_norm(&self, mut layer: Linear, norm_weights: &str, is_transformed: bool) -> Result<Linear> {
        layer.weights *= &aview1(&self.norm_weights(norm_weights)?);
        if is_transformed {
            layer.rotate_inputs(&self.rotation);
        }
        Ok(layer)
    }

    /// The hidden states of the first `count` tokens of a window, after an RMSNorm without weights.
    /// RMSNorm without weights, in place.
    pub(super) fn normalized_tokens(&self, window: &Tensor, count: usize) -> Array2<f32> {
        let count = count.min(window.shape()[1]);
        let values = window.slice(1, 0, 1, count).to_f32();
        let mut tokens = Array2::from_shape_vec((count, window.shape()[2]), values).expect("it is one window");
        for token in tokens.rows_mut() {
            normalize(token.into_slice().expect("it is packed"), self.config.epsilon);
        }
        tokens
    }
}

/// RMSNorm without weights, in place.
pub(super) fn normalize(values: &mut [f32], epsilon: f32) {
    let factor = (aview1(values).dot(&aview1(values)) / values.len() as f32 + epsilon)
        .sqrt()
        .recip();
    values.iter_mut().for_each(|x| *x *= factor);
}

impl Linear {
    pub fn apply(&self, tokens: &Array2<f32>) -> Array2<f32> {
        tokens.dot(&self.weights.t()) + &self.bias
    }

    pub fn scale(&mut self, factor: f32) {
        if factor != 1.0 {
            self.scale_outputs(&vec![factor; self.bias.len()]);
        }
    }

    pub fn scale_outputs(&mut self, factors: &[f32]) {
        self.weights *= &aview1(factors).insert_axis(Axis(1));
        self.bias *= &aview1(factors);
    }

    /// With a rotation of fewer channels, each group of that many is rotated alone.
    pub fn rotate_inputs(&mut self, rotation: &Rotation) {
        rotation.apply(self.weights.as_slice_mut().expect("it is in row-major order"));
    }

    pub fn rotate_outputs(&mut self, rotation: &Rotation) {
        let mut columns = transposed(std::mem::take(&mut self.weights));
        rotation.apply(columns.as_slice_mut().expect("it is in row-major order"));
        self.weights = transposed(columns);
        rotation.apply(self.bias.as_slice_mut().expect("it is packed"));
    }

    pub fn store(self, parameters: &mut Parameters, name: &str, bits: u8) {
        let (outputs, inputs) = self.weights.dim();
        let values = into_tensor(self.weights)
            .permute(&[1, 0])
            .packed()
            .reshape(&[1, 1, inputs, outputs]);
        let bias = Tensor::from_vec(&[outputs], self.bias.to_vec());
        parameters.layers.insert(
            name.to_owned(),
            Layer {
                weights: Weights::Float { values, bits },
                bias,
            },
        );
    }
}

fn into_tensor(matrix: Array2<f32>) -> Tensor {
    let shape = matrix.shape().to_vec();
    let packed = if matrix.is_standard_layout() {
        matrix
    } else {
        matrix.as_standard_layout().into_owned()
    };
    Tensor::from_vec(&shape, packed.into_raw_vec_and_offset().0)
}

/// A tensor transposes within the cache, which makes it several times faster at that than an array.
fn transposed(matrix: Array2<f32>) -> Array2<f32> {
    let shape = (matrix.ncols(), matrix.nrows());
    Array2::from_shape_vec(shape, into_tensor(matrix).permute(&[1, 0]).to_f32()).expect("the size is kept")
}
