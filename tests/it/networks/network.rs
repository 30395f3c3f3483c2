//! A network that is being drawn, and the single layers that its blocks are made of.

use hexlift::{DType, NamedTensors, Tensor};

use crate::models::{Seeded, signed};

/// These keep a graph to about a second of compiling and emulating.
pub const MOST_ELEMENTS: usize = 40_000;
const MOST_MULTIPLICATIONS: usize = 12_000_000;

/// A value with its shape. Images are channels-first, with one to three spatial axes.
#[derive(Clone)]
pub struct Flow {
    pub name: String,
    pub shape: Vec<usize>,
}

impl Flow {
    pub fn channels(&self) -> usize {
        self.shape[1]
    }

    pub fn sides(&self) -> &[usize] {
        &self.shape[2..]
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The most channels that an image of this size may get.
    pub fn most_channels(&self) -> usize {
        (MOST_ELEMENTS * self.channels() / self.elements()).max(1)
    }

    pub fn renamed(&self, name: String) -> Self {
        Self {
            name,
            shape: self.shape.clone(),
        }
    }
}

pub struct Network {
    pub g: Seeded,
    /// The values of the inputs that hold indices.
    indices: NamedTensors,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self {
            g: Seeded::with_opset(seed, 24),
            indices: Vec::new(),
        }
    }

    pub fn sample(&mut self) -> NamedTensors {
        let mut sample = self.g.sample();
        for (name, values) in &self.indices {
            sample
                .iter_mut()
                .filter(|(own, _)| own == name)
                .for_each(|(_, own)| *own = values.clone());
        }
        sample
    }

    pub fn flow(&self, name: String) -> Flow {
        Flow {
            shape: self.g.shape_of(&name),
            name,
        }
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.g.size(1..=count) == 1
    }

    /// An input, or at times a constant, with these indices.
    pub fn indices(&mut self, shape: &[usize], values: &[usize]) -> String {
        if self.one_in(3) {
            return self
                .g
                .constant(Tensor::from_integers(DType::Int64, shape, signed(values)));
        }
        self.live_indices(shape, values)
    }

    pub fn live_indices(&mut self, shape: &[usize], values: &[usize]) -> String {
        let name = self.g.live_as(DType::Int64, shape);
        self.indices
            .push((name.clone(), Tensor::from_integers(DType::Int64, shape, signed(values))));
        name
    }

    /// Rows of a table, the last and the first among them.
    pub fn rows(&mut self, size: usize, count: usize) -> Vec<usize> {
        let mut rows: Vec<_> = (0..count).map(|_| self.g.size(0..=size - 1)).collect();
        for end in [0, size - 1] {
            rows[self.g.size(0..=count - 1)] = end;
        }
        rows
    }

    pub fn channel_count(&mut self, most: usize) -> usize {
        self.g
            .pick(&[
                1, 2, 3, 3, 4, 5, 7, 8, 8, 12, 16, 16, 17, 24, 31, 32, 32, 33, 48, 63, 64, 65, 96, 128,
            ])
            .min(most)
    }

    /// Weights that keep the size of what they multiply.
    pub fn weights(&mut self, shape: &[usize], terms: usize) -> String {
        let bound = (4.0 / terms as f32).sqrt();
        self.g.random_between(shape, -bound, bound)
    }

    /// A constant with a value for each channel.
    pub fn per_channel(&mut self, x: &Flow, low: f32, high: f32) -> String {
        self.g
            .random_between(&[vec![x.channels()], vec![1; x.sides().len()]].concat(), low, high)
    }

    pub fn activation(&mut self, x: &Flow) -> Flow {
        let (g, name) = (&mut self.g, &x.name);
        let result = match g.size(0..=15) {
            0..=3 => g.op("Relu", [name]),
            4..=6 => {
                // The steeper one is CLIP's QuickGelu.
                let argument = if g.size(1..=5) == 1 {
                    g.with("Mul", name, 1.702)
                } else {
                    name.clone()
                };
                let gate = g.op("Sigmoid", [&argument]);
                g.either("Mul", name, &gate)
            }
            7 | 8 => {
                let bounds = g.pick(&[
                    [0.0, 6.0],
                    [0.0, 6.0],
                    [0.0, 1.0],
                    [-1.0, 1.0],
                    [0.2, 1.5],
                    [-1.5, -0.1],
                ]);
                let [low, high] = bounds.map(|bound| g.scalar(bound));
                g.op("Clip", [name, &low, &high])
            }
            9 => {
                let slope = g.pick(&[0.01, 0.1, 0.2]);
                g.node("LeakyRelu", [name]).attr("alpha", slope).finish()
            }
            10 if x.shape.len() > 2 => {
                let slopes = self.per_channel(x, 0.0, 0.5);
                self.g.op("PRelu", [name, &slopes])
            }
            _ => {
                let op = g.pick(&[
                    "HardSwish",
                    "Gelu",
                    "Gelu",
                    "Tanh",
                    "Sigmoid",
                    "HardSigmoid",
                    "Elu",
                    "Mish",
                    "Softplus",
                ]);
                g.op(op, [name])
            }
        };
        x.renamed(result)
    }

    /// A convolution with a drawn kernel, dilation and groups. With `keeps_size` it has no stride, and pads fully.
    pub fn conv(&mut self, x: &Flow, outputs: usize, keeps_size: bool) -> Flow {
        let axes = x.sides().len();
        let divisors =
            Vec::from_iter((1..=outputs).filter(|&it| outputs.is_multiple_of(it) && x.channels().is_multiple_of(it)));
        let groups = match self.g.size(0..=3) {
            0 => divisors[divisors.len() - 1],
            1 => self.g.pick(&divisors),
            _ => 1,
        };
        let sizes: &[usize] = match axes {
            1 => &[1, 2, 3, 3, 4, 5, 7, 7, 9, 11, 15, 31],
            2 => &[1, 1, 1, 2, 3, 3, 3, 3, 4, 5, 5, 7, 9, 11],
            _ => &[1, 1, 2, 3, 3, 5],
        };
        let mut kernel = vec![self.g.pick(sizes); axes];
        if self.one_in(5) {
            kernel[self.g.size(0..=axes - 1)] = self.g.pick(sizes);
        }
        let work = x.elements() * outputs / groups;
        while work * kernel.iter().product::<usize>() > MOST_MULTIPLICATIONS && kernel.iter().any(|&it| it > 1) {
            kernel.iter_mut().for_each(|size| *size = size.div_ceil(2));
        }
        let dilations: &[usize] = if axes == 1 {
            &[2, 3, 4, 5, 8, 12, 16, 27]
        } else {
            &[2, 2, 3, 4, 6, 12]
        };
        let dilation = if self.one_in(4) { self.g.pick(dilations) } else { 1 };
        // The taps of an even kernel could all fall beside a small image.
        let misses = kernel
            .iter()
            .zip(x.sides())
            .any(|(size, side)| size % 2 == 0 && dilation > *side);
        let dilation = if misses { 1 } else { dilation };
        let stride = if keeps_size || self.g.coin() {
            1
        } else {
            self.g.pick(&[2, 2, 2, 3, 4])
        };
        let (style, mut before, mut after) = (self.g.size(0..=5), Vec::new(), Vec::new());
        for (size, side) in kernel.iter().zip(x.sides()) {
            let overhang = (size - 1) * dilation;
            let [first, last] = match style {
                0 if !keeps_size && overhang < *side => [0, 0],
                1 if axes == 1 => [overhang, 0],
                _ => [overhang / 2, overhang.div_ceil(2)],
            };
            before.push(first);
            after.push(last);
        }
        let terms = x.channels() / groups
            * kernel
                .iter()
                .zip(x.sides())
                .map(|(size, side)| side.div_ceil(dilation).min(*size))
                .product::<usize>();
        let mut operands = vec![
            x.name.clone(),
            self.weights(&[vec![outputs, x.channels() / groups], kernel].concat(), terms),
        ];
        if self.g.coin() {
            operands.push(self.g.random(&[outputs]));
        }
        let conv = self
            .g
            .node("Conv", operands)
            .attr("group", groups as i64)
            .attr("pads", signed(&[before, after].concat()));
        let name = conv
            .attr("strides", signed(&vec![stride; axes]))
            .attr("dilations", signed(&vec![dilation; axes]))
            .finish();
        self.flow(name)
    }

    /// A convolution, at times a norm, and mostly an activation.
    pub fn layer(&mut self, x: &Flow, outputs: usize, keeps_size: bool) -> Flow {
        let mut y = self.conv(x, outputs, keeps_size);
        if self.one_in(4) {
            y = self.norm(&y);
        }
        if self.one_in(5) { y } else { self.activation(&y) }
    }

    pub fn norm(&mut self, x: &Flow) -> Flow {
        let (channels, pixels) = (x.channels(), x.sides().iter().product::<usize>());
        let (gain, bias) = (self.g.random_between(&[channels], 0.5, 1.5), self.g.random(&[channels]));
        let operands = [&x.name, &gain, &bias];
        // With a tiny epsilon, a channel that barely varies would make its rounding all that is normalized.
        x.renamed(match self.g.size(0..=3) {
            0 if pixels >= 16 => self
                .g
                .node("InstanceNormalization", operands)
                .attr("epsilon", 0.01)
                .finish(),
            1 if pixels >= 16 => {
                let groups = self.g.pick(&Vec::from_iter(
                    (1..=channels).filter(|&it| channels.is_multiple_of(it)),
                ));
                self.g
                    .node("GroupNormalization", operands)
                    .attr("num_groups", groups as i64)
                    .attr("epsilon", 0.01)
                    .finish()
            }
            _ => {
                let (mean, variance) = (self.g.random(&[channels]), self.g.random_between(&[channels], 0.5, 2.0));
                self.g
                    .op("BatchNormalization", [&x.name, &gain, &bias, &mean, &variance])
            }
        })
    }

    pub fn pool(&mut self, x: &Flow, keeps_size: bool) -> Flow {
        let (axes, op) = (x.sides().len(), self.g.pick(&["MaxPool", "AveragePool"]));
        let mut size = self.g.pick(if axes == 3 {
            &[2, 3, 3]
        } else {
            &[2, 2, 3, 3, 3, 4, 5, 7, 9, 13]
        });
        let is_padded = keeps_size || self.g.coin() || x.sides().iter().any(|&side| side < size);
        size |= usize::from(keeps_size);
        let stride = if keeps_size { 1 } else { self.g.pick(&[1, 2, 2, size]) };
        let (rounds_up, counts_padding) = (!is_padded && self.one_in(4), self.g.coin());
        let mut pool = self
            .g
            .node(op, [&x.name])
            .attr("kernel_shape", signed(&vec![size; axes]));
        pool = pool.attr("pads", signed(&vec![if is_padded { size / 2 } else { 0 }; 2 * axes]));
        pool = pool
            .attr("strides", signed(&vec![stride; axes]))
            .attr("ceil_mode", i64::from(rounds_up));
        if op == "AveragePool" {
            pool = pool.attr("count_include_pad", i64::from(counts_padding && !rounds_up));
        }
        let name = pool.finish();
        self.flow(name)
    }

    pub fn resize(&mut self, x: &Flow, sides: &[usize]) -> Flow {
        let shape = [&x.shape[..2], sides].concat();
        let modes = [
            ("nearest", "asymmetric"),
            ("linear", "half_pixel"),
            ("linear", "align_corners"),
        ];
        let ((mode, coordinates), sizes) = (self.g.pick(&modes), self.g.ints(&signed(&shape)));
        // At other ratios, float32 decides which pixel is nearest.
        let is_whole = sides.iter().zip(x.sides()).all(|(to, from)| to.is_multiple_of(*from));
        let mode = if is_whole { mode } else { "linear" };
        let resize = self
            .g
            .node("Resize", [&x.name, "", "", &sizes])
            .attr("mode", mode)
            .attr("nearest_mode", "floor");
        Flow {
            name: resize.attr("coordinate_transformation_mode", coordinates).finish(),
            shape,
        }
    }

    pub fn concat(&mut self, parts: &[Flow], axis: usize) -> Flow {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        Flow {
            name: self
                .g
                .node("Concat", parts.iter().map(|part| &part.name))
                .attr("axis", axis as i64)
                .finish(),
            shape,
        }
    }

    pub fn slice(&mut self, x: &Flow, axis: usize, start: usize, end: usize, step: usize) -> Flow {
        let mut shape = x.shape.clone();
        shape[axis] = (end - start).div_ceil(step);
        let lists = [start, end, axis, step].map(|it| [it as i64]);
        Flow {
            name: self.g.with_lists("Slice", &x.name, &lists.each_ref().map(|it| &it[..])),
            shape,
        }
    }

    pub fn reshape(&mut self, x: &Flow, shape: &[usize]) -> Flow {
        Flow {
            name: self.g.reshape(&x.name, shape),
            shape: shape.to_vec(),
        }
    }

    pub fn transpose(&mut self, x: &Flow, perm: &[usize]) -> Flow {
        Flow {
            name: self.g.transpose(&x.name, perm),
            shape: perm.iter().map(|&axis| x.shape[axis]).collect(),
        }
    }

    /// A fully connected layer along the last axis.
    pub fn linear(&mut self, x: &Flow, outputs: usize) -> Flow {
        let (&inputs, leading) = x.shape.split_last().unwrap();
        let (weights, bias) = (self.weights(&[inputs, outputs], inputs), self.g.random(&[outputs]));
        let product = self.g.op("MatMul", [&x.name, &weights]);
        Flow {
            name: self.g.either("Add", &product, &bias),
            shape: [leading, &[outputs]].concat(),
        }
    }
}
