//! A builder of models that makes random choices.

use std::ops::{Deref, DerefMut, Range, RangeInclusive};

use hexlift_compiler::{ForcedChoices, Optimized, PassOptions, optimize};
use hexlift_frontend::onnx;
use hexlift_ir::{Imported, Port};
use hexlift_onnx::{GraphBuilder, Model};
use hexlift_tensor::{DType, Tensor};
use rand::{Rng, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

/// Inputs and outputs of several types, named so that no sorting gives their order.
pub fn mixed_types() -> GraphBuilder {
    let mut g = GraphBuilder::new(20);
    let ids = g.typed_input("z_ids", DType::Int64, &[1, 4]);
    let (x, gain) = (g.input("a/x:0", &[1, 4, 3]), g.input("gain", &[]));
    let keep = g.typed_input("keep", DType::Bool, &[1, 4, 1]);
    let offset = g.typed_input("b_offset", DType::Int32, &[1, 4]);
    let table = g.random(&[10, 3]);
    let rows = g.op("Gather", [&table, &ids]);
    let scaled = g.op("Mul", [&x, &gain]);
    let chosen = g.op("Where", [&keep, &rows, &scaled]);
    let wide = g.node("Cast", [&offset]).attr("to", 7).finish();
    let (moved, dropped) = (g.op("Add", [&ids, &wide]), g.op("Not", [&keep]));
    let total = g.node("ReduceSum", [&chosen]).attr("keepdims", 0).finish();
    g.output("y_moved", &moved);
    g.output("final_output_0", &chosen);
    g.output("dropped", &dropped);
    g.output("a_total", &total);
    g
}

pub fn try_import(model: &Model) -> hexlift_diag::Result<Imported> {
    onnx::import(model, &Default::default(), &Default::default())
}

/// Optimized for fp16.
pub fn optimized(model: &GraphBuilder) -> Optimized {
    optimized_with(model, &ForcedChoices::new())
}

pub fn optimized_with(model: &GraphBuilder, choices: &ForcedChoices) -> Optimized {
    optimize(
        &import(model),
        &PassOptions {
            choices: choices.clone(),
            ..PassOptions::default()
        },
    )
}

pub fn import(model: &GraphBuilder) -> Imported {
    try_import(&model.model()).unwrap()
}

pub fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

/// The seeds to try, unless `HEXLIFT_SEEDS` names others, as in `0..500`.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let asked = |text: String| {
        text.split_once("..")
            .map(|(a, b)| a.parse().unwrap()..b.parse().unwrap())
            .unwrap()
    };
    std::env::var("HEXLIFT_SEEDS").map_or(usual, asked)
}

/// A graph builder with dice.
pub struct Seeded {
    graph: GraphBuilder,
    rng: ChaCha8Rng,
}

impl Seeded {
    pub fn new(seed: u64) -> Self {
        Self::with_opset(seed, 21)
    }

    pub fn with_opset(seed: u64, opset: i64) -> Self {
        Self {
            graph: GraphBuilder::new(opset),
            rng: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.random_range(range)
    }

    pub fn number(&mut self, range: RangeInclusive<f32>) -> f32 {
        self.rng.random_range(range)
    }

    pub fn coin(&mut self) -> bool {
        self.rng.random()
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.size(0..=options.len() - 1)]
    }

    pub fn shape(&mut self, ranks: RangeInclusive<usize>) -> Vec<usize> {
        (0..self.size(ranks)).map(|_| self.size(1..=5)).collect()
    }

    /// `shape` with some of its axes cut to size 1.
    pub fn broadcastable(&mut self, shape: &[usize]) -> Vec<usize> {
        shape.iter().map(|&size| if self.coin() { size } else { 1 }).collect()
    }

    pub fn permutation(&mut self, rank: usize) -> Vec<usize> {
        let mut axes: Vec<usize> = (0..rank).collect();
        axes.shuffle(&mut self.rng);
        axes
    }

    /// A new float input.
    pub fn live(&mut self, shape: &[usize]) -> String {
        self.live_as(DType::Float32, shape)
    }

    pub fn live_as(&mut self, dtype: DType, shape: &[usize]) -> String {
        let name = format!("x{}", self.graph.graph.inputs.len());
        self.typed_input(&name, dtype, shape)
    }

    /// An operator that commutes, with its operands in either order.
    pub fn either(&mut self, op: &str, a: &str, b: &str) -> String {
        let operands = if self.coin() { [a, b] } else { [b, a] };
        self.op(op, operands)
    }

    /// `x op number`.
    pub fn with(&mut self, op: &str, x: &str, number: f32) -> String {
        let number = self.scalar(number);
        if matches!(op, "Add" | "Mul") {
            self.either(op, x, &number)
        } else {
            self.op(op, [x, &number])
        }
    }

    /// An operator whose further inputs are lists of integers.
    pub fn with_lists(&mut self, op: &str, x: &str, lists: &[&[i64]]) -> String {
        let lists: Vec<_> = lists.iter().map(|list| self.ints(list)).collect();
        self.op(op, [x.to_owned()].into_iter().chain(lists))
    }

    pub fn reshape(&mut self, x: &str, shape: &[usize]) -> String {
        self.with_lists("Reshape", x, &[&signed(shape)])
    }

    pub fn transpose(&mut self, x: &str, perm: &[usize]) -> String {
        self.node("Transpose", [x]).attr("perm", signed(perm)).finish()
    }

    pub fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.node("Cast", [x])
            .attr("to", i64::from(hexlift_onnx::dtype_to_code(dtype)))
            .finish()
    }

    /// The shape of a value, by hexlift's own inference.
    pub fn shape_of(&self, value: &str) -> Vec<usize> {
        let mut model = self.model();
        model.graph.outputs = vec![hexlift_onnx::proto::ValueInfo {
            name: value.to_owned(),
            ty: None,
        }];
        let program = try_import(&model).unwrap();
        assert_eq!(program.refusals, []);
        program.outputs().remove(0).ty.shape
    }

    /// Values for the inputs: small integers, and floats between -2 and 2 that fp16 holds exactly.
    pub fn sample(&mut self) -> Vec<(String, Tensor)> {
        let inputs = import(self).inputs();
        let values = |Port { name, ty }| {
            let values = (0..ty.elements()).map(|_| match ty.dtype {
                DType::Bool => self.rng.random_range(0..=1).into(),
                dtype if dtype.is_float() => f64::from(self.rng.random_range(-1024..=1024)) / 512.0,
                _ => self.rng.random_range(-2..=1).into(),
            });
            (name, Tensor::from_reals(ty.dtype, &ty.shape, values))
        };
        inputs.into_iter().map(values).collect()
    }
}

impl Deref for Seeded {
    type Target = GraphBuilder;

    fn deref(&self) -> &GraphBuilder {
        &self.graph
    }
}

impl DerefMut for Seeded {
    fn deref_mut(&mut self) -> &mut GraphBuilder {
        &mut self.graph
    }
}
