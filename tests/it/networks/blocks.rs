//! Draws networks from the blocks that real ones are made of.

use super::{
    network::{Flow, MOST_ELEMENTS, Network},
    odd_steps,
};
use crate::models::signed;

pub fn generate(seed: u64) -> Network {
    let mut net = Network::new(seed);
    let mut trunk = vec![net.stem()];
    for _ in 0..net.g.size(1..=5) {
        let next = net.block(&trunk);
        trunk.push(next);
    }
    for index in 0..net.g.pick(&[1, 1, 2, 3]) {
        let from = if index == 0 {
            trunk.len() - 1
        } else {
            net.g.size(1..=trunk.len() - 1)
        };
        let head = net.head(&trunk[from]);
        net.g.output(&format!("y{index}"), &head);
    }
    net
}

impl Network {
    fn stem(&mut self) -> Flow {
        let batch = self.g.pick(&[1, 1, 1, 1, 2, 3, 4, 5]);
        let mut sides = match self.g.pick(&[1, 1, 2, 2, 2, 2, 3]) {
            1 if self.g.coin() => vec![self.g.size(4..=1000)],
            1 => vec![self.g.pick(&[16, 32, 64, 128, 200, 256, 512, 800, 1000])],
            2 if self.g.coin() => vec![self.g.size(1..=96), self.g.size(1..=96)],
            2 => vec![self.g.pick(&[4, 7, 8, 14, 16, 20, 28, 32, 40, 56, 64, 96]); 2],
            _ => vec![self.g.size(1..=12), self.g.size(2..=14), self.g.size(2..=14)],
        };
        while batch * sides.iter().product::<usize>() > MOST_ELEMENTS / 3 {
            sides[0] = sides[0].div_ceil(2);
        }
        let channels = self.channel_count(MOST_ELEMENTS / batch / sides.iter().product::<usize>());
        if sides.len() == 1 && self.one_in(3) {
            let size = self.g.pick(&[2, 16, 17, 50, 100, 256]);
            let (table, rows) = (
                self.g.random_between(&[size, channels], -2.0, 2.0),
                self.rows(size, batch * sides[0]),
            );
            let ids = self.live_indices(&[batch, sides[0]], &rows);
            let embedded = Flow {
                name: self.g.op("Gather", [&table, &ids]),
                shape: vec![batch, sides[0], channels],
            };
            return self.transpose(&embedded, &[0, 2, 1]);
        }
        let shape = [vec![batch, channels], sides].concat();
        Flow {
            name: self.g.live(&shape),
            shape,
        }
    }

    fn block(&mut self, trunk: &[Flow]) -> Flow {
        let x = &trunk[trunk.len() - 1];
        let outputs = self.channel_count(x.most_channels());
        let has_room = x.elements() <= MOST_ELEMENTS;
        match self.g.size(0..=19) {
            0 | 1 => self.residual(x),
            2 | 3 if has_room => self.branches(x),
            4 if has_room && x.channels() > 1 => self.split_and_rejoin(x),
            5 if x.sides().iter().all(|&side| side > 1) => self.interleaved_slices(x),
            6 => self.gate(x),
            7 | 8 => self.pool(x, false),
            9 | 10 if x.elements() << x.sides().len() <= 2 * MOST_ELEMENTS => self.upsample(x),
            11 if trunk.len() > 1 => {
                let earlier = self.g.size(0..=trunk.len() - 2);
                self.skip(x, &trunk[earlier])
            }
            12 | 13 => self.over_tokens(x),
            14 => self.lookup(x),
            15 if x.elements() <= MOST_ELEMENTS / 4 => self.scatter(x),
            16 => self.rearrange(x),
            17 => self.activation(x),
            _ => self.layer(x, outputs, false),
        }
    }

    fn residual(&mut self, x: &Flow) -> Flow {
        let width = self.channel_count(x.most_channels());
        let inner = if self.g.coin() {
            self.layer(x, width, true)
        } else {
            x.clone()
        };
        let branch = self.layer(&inner, x.channels(), true);
        let sum = x.renamed(self.g.either("Add", &x.name, &branch.name));
        if self.g.coin() { self.activation(&sum) } else { sum }
    }

    /// As in Inception, DenseNet and YOLO's pooling pyramid.
    fn branches(&mut self, x: &Flow) -> Flow {
        let mut parts: Vec<Flow> = Vec::new();
        for _ in 0..self.g.size(2..=4) {
            let source = parts.last().filter(|_| self.g.coin()).unwrap_or(x).clone();
            let width = self.channel_count(x.most_channels().div_ceil(3));
            parts.push(match self.g.size(0..=4) {
                0 => x.clone(),
                1 => self.pool(&source, true),
                _ => self.layer(&source, width, true),
            });
        }
        self.concat(&parts, 1)
    }

    /// As in YOLOv8 and ShuffleNet.
    fn split_and_rejoin(&mut self, x: &Flow) -> Flow {
        let middle = if self.g.coin() {
            x.channels() / 2
        } else {
            self.g.size(1..=x.channels() - 1)
        };
        let mut parts = vec![
            self.slice(x, 1, 0, middle, 1),
            self.slice(x, 1, middle, x.channels(), 1),
        ];
        let last = parts[1].clone();
        let computed = if self.g.coin() {
            self.residual(&last)
        } else {
            self.layer(&last, last.channels(), true)
        };
        parts.truncate(self.g.size(1..=2));
        parts.push(computed);
        self.concat(&parts, 1)
    }

    /// As in YOLOv5's Focus and Swin's patch merging.
    fn interleaved_slices(&mut self, x: &Flow) -> Flow {
        let mut parts = Vec::new();
        for phase in self
            .g
            .permutation(1 << x.sides().len())
            .into_iter()
            .take(self.g.pick(&[2, 4]))
        {
            let mut part = x.clone();
            for (axis, side) in x.sides().iter().enumerate() {
                part = self.slice(&part, axis + 2, phase >> axis & 1, side / 2 * 2, 2);
            }
            parts.push(part);
        }
        self.concat(&parts, 1)
    }

    /// Squeeze and excitation.
    fn gate(&mut self, x: &Flow) -> Flow {
        let pooled = self.global_pool(x);
        let excited = self.conv(&pooled, x.channels(), true);
        let function = self.g.pick(&["Sigmoid", "HardSigmoid"]);
        let gate = self.g.op(function, [&excited.name]);
        x.renamed(self.g.either("Mul", &x.name, &gate))
    }

    fn global_pool(&mut self, x: &Flow) -> Flow {
        let op = self
            .g
            .pick(&["GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"]);
        Flow {
            name: self.g.op(op, [&x.name]),
            shape: [&x.shape[..2], &vec![1; x.sides().len()]].concat(),
        }
    }

    fn upsample(&mut self, x: &Flow) -> Flow {
        let axes = x.sides().len();
        let factor = if x.elements() << (2 * axes) <= MOST_ELEMENTS {
            self.g.pick(&[2, 2, 3, 4])
        } else {
            2
        };
        let name = match self.g.size(0..=3) {
            0 => {
                let (size, outputs) = (
                    self.g.pick(&[factor, factor + 1, 2 * factor]),
                    self.channel_count(x.channels()),
                );
                let weights = self.weights(
                    &[vec![x.channels(), outputs], vec![size; axes]].concat(),
                    x.channels() << axes,
                );
                let (pad, extra) = ((size - factor).div_ceil(2), (size - factor) % 2);
                let conv = self
                    .g
                    .node("ConvTranspose", [&x.name, &weights])
                    .attr("strides", signed(&vec![factor; axes]));
                conv.attr("pads", signed(&vec![pad; 2 * axes]))
                    .attr("output_padding", signed(&vec![extra; axes]))
                    .finish()
            }
            1 if axes == 2 => {
                let (blocks, mode) = (
                    self.layer(x, factor * factor * x.channels().min(3), true),
                    self.g.pick(&["DCR", "CRD"]),
                );
                self.g
                    .node("DepthToSpace", [&blocks.name])
                    .attr("blocksize", factor as i64)
                    .attr("mode", mode)
                    .finish()
            }
            _ => return self.resize(x, &Vec::from_iter(x.sides().iter().map(|side| side * factor))),
        };
        self.flow(name)
    }

    /// As in a U-Net or a feature pyramid.
    fn skip(&mut self, x: &Flow, earlier: &Flow) -> Flow {
        let width = x.channels().min(earlier.most_channels());
        let mut x = if width < x.channels() {
            self.layer(x, width, true)
        } else {
            x.clone()
        };
        if x.sides() != earlier.sides() {
            x = self.resize(&x, earlier.sides());
        }
        if self.g.coin() {
            return self.concat(&[x, earlier.clone()], 1);
        }
        let lateral = self.conv(earlier, width, true);
        let op = self.g.pick(&["Add", "Add", "Sub", "Mul", "Max"]);
        x.renamed(self.g.op(op, [&x.name, &lateral.name]))
    }

    /// A transformer's block, on the pixels as tokens.
    fn over_tokens(&mut self, x: &Flow) -> Flow {
        let (batch, width, count) = (x.shape[0], x.channels(), x.sides().iter().product());
        let flat = self.reshape(x, &[batch, width, count]);
        let tokens = self.transpose(&flat, &[0, 2, 1]);
        let mut normed = tokens.clone();
        if width >= 8 {
            let (gain, op) = (
                self.g.random_between(&[width], 0.5, 1.5),
                self.g.pick(&["LayerNormalization", "RMSNormalization"]),
            );
            normed.name = self.g.node(op, [&tokens.name, &gain]).attr("epsilon", 0.01).finish();
        }
        let heads = self.g.pick(&[1, 2, 4]);
        let mixed = if batch * heads * count * count <= 2 * MOST_ELEMENTS {
            self.attention(&normed, heads)
        } else {
            let hidden = self.channel_count(x.most_channels());
            let (hidden, function) = (self.linear(&normed, hidden), self.g.pick(&["Gelu", "Relu", "Swish"]));
            hidden.renamed(self.g.op(function, [&hidden.name]))
        };
        let projected = self.linear(&mixed, width);
        let sum = tokens.renamed(self.g.either("Add", &tokens.name, &projected.name));
        let flat = self.transpose(&sum, &[0, 2, 1]);
        self.reshape(&flat, &x.shape)
    }

    fn attention(&mut self, tokens: &Flow, heads: usize) -> Flow {
        let (batch, count, depth) = (tokens.shape[0], tokens.shape[1], self.g.pick(&[4, 8, 16, 20, 32]));
        let [queries, keys, values] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|perm| {
            let projected = self.linear(tokens, heads * depth);
            let split = self.reshape(&projected, &[batch, count, heads, depth]);
            self.transpose(&split, &perm)
        });
        let scores = self.g.op("MatMul", [&queries.name, &keys.name]);
        let scaled = self.g.with("Div", &scores, (depth as f32).sqrt());
        let weights = self.g.op("Softmax", [&scaled]);
        let mixed = values.renamed(self.g.op("MatMul", [&weights, &values.name]));
        let merged = self.transpose(&mixed, &[0, 2, 1, 3]);
        self.reshape(&merged, &[batch, count, heads * depth])
    }

    fn lookup(&mut self, x: &Flow) -> Flow {
        let axis = self.g.size(1..=x.shape.len() - 1);
        let mut shape = x.shape.clone();
        shape[axis] = self
            .g
            .pick(&[1, 2, 5, 16, 32, 50, 64, 100])
            .min((MOST_ELEMENTS * shape[axis] / x.elements()).max(1));
        let rows = self.rows(x.shape[axis], shape[axis]);
        let indices = self.indices(&[rows.len()], &rows);
        Flow {
            name: self
                .g
                .node("Gather", [&x.name, &indices])
                .attr("axis", axis as i64)
                .finish(),
            shape,
        }
    }

    /// Writes the first or the last positions of an axis, as the update of a cache does.
    fn scatter(&mut self, x: &Flow) -> Flow {
        let axis = self.g.size(1..=x.shape.len() - 1);
        let (size, mut shape) = (x.shape[axis], x.shape.clone());
        shape[axis] = self.g.size(1..=size.min(3));
        let (update, start) = (self.g.live(&shape), self.g.pick(&[0, size - shape[axis]]));
        let positions = Vec::from_iter(start..start + shape[axis]);
        x.renamed(match self.g.size(0..=2) {
            0 if axis + 1 < shape.len() => {
                let starts = self.indices(&shape[..1], &vec![start; shape[0]]);
                self.g
                    .node("TensorScatter", [&x.name, &update, &starts])
                    .attr("axis", axis as i64)
                    .finish()
            }
            1 if axis == 1 => {
                let places = (0..shape[0]).flat_map(|sample| positions.iter().flat_map(move |&at| [sample, at]));
                let indices = self.indices(&[shape[0], shape[1], 2], &Vec::from_iter(places));
                self.g.op("ScatterND", [&x.name, &indices, &update])
            }
            _ => {
                let run: usize = shape[axis + 1..].iter().product();
                let places = (0..shape.iter().product()).map(|at: usize| positions[at / run % shape[axis]]);
                let (indices, reduction) = (
                    self.indices(&shape, &Vec::from_iter(places)),
                    self.g.pick(&["none", "add"]),
                );
                let scatter = self
                    .g
                    .node("ScatterElements", [&x.name, &indices, &update])
                    .attr("axis", axis as i64);
                scatter.attr("reduction", reduction).finish()
            }
        })
    }

    /// A shuffle of channels, a border, a cyclic shift or a crop.
    fn rearrange(&mut self, x: &Flow) -> Flow {
        let axis = self.g.size(2..=x.shape.len() - 1);
        let (size, groups) = (x.shape[axis], self.g.pick(&[2, 3, 4]));
        let cut = self.g.size(1..=size.saturating_sub(1).max(1));
        match self.g.size(0..=3) {
            0 if x.channels().is_multiple_of(groups) => {
                let grouped = self.reshape(x, &[&[x.shape[0], groups, x.channels() / groups], x.sides()].concat());
                let swapped = self.transpose(&grouped, &[vec![0, 2, 1], (3..=x.shape.len()).collect()].concat());
                self.reshape(&swapped, &x.shape)
            }
            1 if size > 1 => {
                let parts = [self.slice(x, axis, cut, size, 1), self.slice(x, axis, 0, cut, 1)];
                self.concat(&parts, axis)
            }
            2 if size > 1 => self.slice(x, axis, cut / 2, cut / 2 + size.div_ceil(2), 1),
            _ => {
                let (width, narrowest) = (self.g.size(1..=3), x.sides().iter().min().unwrap());
                let mode = self.g.pick(&[
                    "constant",
                    "edge",
                    if *narrowest > width { "reflect" } else { "constant" },
                ]);
                let pads = self
                    .g
                    .ints(&signed(&[vec![0, 0], vec![width; x.sides().len()]].concat().repeat(2)));
                let name = self.g.node("Pad", [&x.name, &pads]).attr("mode", mode).finish();
                self.flow(name)
            }
        }
    }

    fn head(&mut self, x: &Flow) -> String {
        let (batch, pixels) = (x.shape[0], x.sides().iter().product());
        match self.g.size(0..=7) {
            0 | 1 => {
                let pooled = if x.elements() / batch > 4096 || self.g.coin() {
                    self.global_pool(x)
                } else {
                    x.clone()
                };
                let (flat, classes) = (
                    self.reshape(&pooled, &[batch, pooled.elements() / batch]),
                    self.g.pick(&[2, 10, 33, 100]),
                );
                let logits = self.linear(&flat, classes);
                if self.one_in(3) {
                    self.g.op("Softmax", [&logits.name])
                } else {
                    logits.name
                }
            }
            2 if x.most_channels() >= 8 => {
                let [boxes, scores] = [4, self.g.pick(&[1, 3, 8])].map(|count| {
                    let logits = self.conv(x, count, true);
                    let flat = self.reshape(&logits, &[batch, count, pixels]);
                    flat.renamed(self.g.op("Sigmoid", [&flat.name]))
                });
                let boxes = boxes.renamed(self.g.with("Mul", &boxes.name, 96.0));
                self.concat(&[boxes, scores], 1).name
            }
            3 if x.elements() <= MOST_ELEMENTS / 4 => {
                (0..self.g.size(1..=3)).fold(x.name.clone(), |name, _| odd_steps::step(&mut self.g, &name))
            }
            _ => x.name.clone(),
        }
    }
}
