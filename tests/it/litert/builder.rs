//! Builds `.tflite` models from lines of text. `cases.txt` describes their form.

use hexlift_tensor::{DType, Tensor, TensorType};
use hexlift_tflite::{ElementType, Model, Operator, OptionValue, Signature, Subgraph, TensorInfo};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub struct Builder {
    pub subgraph: Subgraph,
    /// A value for each input.
    pub sample: Vec<(String, Tensor)>,
    rng: ChaCha8Rng,
}

fn numbers<T: std::str::FromStr<Err: std::fmt::Debug>>(list: &str) -> Vec<T> {
    let items = list.trim_matches(['[', ']']).split(',').filter(|item| !item.is_empty());
    items.map(|item| item.parse().unwrap()).collect()
}

fn element(name: &str) -> ElementType {
    match name {
        "f32" => DType::Float32.into(),
        "i32" => DType::Int32.into(),
        "i64" => DType::Int64.into(),
        "bool" => DType::Bool.into(),
        "complex" => ElementType::COMPLEX64,
        _ => panic!("{name} is no type"),
    }
}

impl Builder {
    pub fn new() -> Self {
        Self {
            subgraph: Subgraph::default(),
            sample: Vec::new(),
            rng: ChaCha8Rng::seed_from_u64(0),
        }
    }

    /// The results of each line are outputs.
    pub fn of<'a>(lines: impl IntoIterator<Item = &'a str>) -> Self {
        let mut builder = Self::new();
        for line in lines {
            let results = builder.line(line);
            builder.subgraph.outputs.extend(results);
        }
        builder
    }

    pub fn add(&mut self, mut info: TensorInfo) -> usize {
        info.name += &format!("_{}", self.subgraph.tensors.len());
        self.subgraph.tensors.push(info);
        self.subgraph.tensors.len() - 1
    }

    pub fn constant(&mut self, tensor: &Tensor) -> usize {
        let mut info = TensorInfo::new("constant", tensor.ty(), None);
        info.data = tensor.to_bytes();
        self.add(info)
    }

    fn random(&mut self, dtype: DType, shape: &str, range: std::ops::Range<f64>) -> Tensor {
        let shape: Vec<usize> = numbers(shape);
        let draw = |_| self.rng.random_range(range.clone());
        let values = (0..shape.iter().product()).map(draw);
        let whole = |value: f64| if dtype.is_float() { value } else { value.floor() };
        Tensor::from_reals(dtype, &shape, Vec::from_iter(values.map(whole)))
    }

    fn operand(&mut self, word: &str, previous: &[usize]) -> Option<usize> {
        let (kind, shape) = word.split_once(':').unwrap_or((word, ""));
        let (is_input, tensor) = match kind {
            "_" => return None,
            "$" => return Some(previous[0]),
            "@" => return Some(shape.parse().unwrap()),
            "state" => {
                let mut info = TensorInfo::new("state", &TensorType::new(DType::Float32, numbers(shape)), None);
                info.is_variable = true;
                return Some(self.add(info));
            }
            "x" => (true, self.random(DType::Float32, shape, -2.0..2.0)),
            "p" => (true, self.random(DType::Float32, shape, 0.5..2.0)),
            "i" => (true, self.random(DType::Int32, shape, 0.0..3.0)),
            "b" => (true, self.random(DType::Bool, shape, 0.0..2.0)),
            "w" => (false, self.random(DType::Float32, shape, -0.5..0.5)),
            "h" => (false, self.random(DType::Float16, shape, -0.5..0.5)),
            literal => {
                let values: Vec<f64> = numbers(literal);
                let dtype = if literal.contains('.') {
                    DType::Float32
                } else {
                    DType::Int32
                };
                let mut shape = numbers(shape);
                if shape.is_empty() && literal.starts_with('[') {
                    shape.push(values.len());
                }
                (false, Tensor::from_reals(dtype, &shape, values))
            }
        };
        if !is_input {
            return Some(self.constant(&tensor));
        }
        let input = self.add(TensorInfo::new(kind, tensor.ty(), None));
        self.subgraph.inputs.push(input);
        self.sample.push((self.subgraph.tensors[input].name.clone(), tensor));
        Some(input)
    }

    /// Adds the steps of a line, and gives the results of its last.
    pub fn line(&mut self, line: &str) -> Vec<usize> {
        let steps = line.split(" | ");
        steps.fold(Vec::new(), |previous, step| self.step(step, &previous))
    }

    fn step(&mut self, step: &str, previous: &[usize]) -> Vec<usize> {
        let (call, results) = step.split_once(" -> ").unwrap_or((step, "f32"));
        let mut words = call.split_whitespace();
        let name = words.next().unwrap();
        let mut operator = Operator {
            name: name.into(),
            is_custom: name.contains(char::is_lowercase),
            ..Operator::default()
        };
        for word in words {
            let Some((option, value)) = word.split_once('=') else {
                operator.inputs.push(self.operand(word, previous));
                continue;
            };
            let value = match value {
                _ if operator.is_custom => {
                    operator.custom_options = numbers(value).into_iter().flat_map(i32::to_le_bytes).collect();
                    continue;
                }
                _ if option == "name" => OptionValue::Text(value.to_owned()),
                _ if value.starts_with('[') => OptionValue::Ints(numbers(value)),
                _ if value.contains('.') => OptionValue::Float(value.parse().unwrap()),
                _ => OptionValue::Int(value.parse().unwrap()),
            };
            let option = if option == "fused" {
                "fused_activation_function"
            } else {
                option
            };
            operator.options.push((option.to_owned().leak(), value));
        }
        for result in results.split_whitespace() {
            let (ty, shape) = result.split_once(':').unwrap_or((result, ""));
            operator.outputs.push(self.add(TensorInfo {
                name: name.to_owned(),
                element: element(ty),
                shape: numbers(shape),
                ..TensorInfo::default()
            }));
        }
        self.subgraph.operators.push(operator.clone());
        operator.outputs
    }

    pub fn model(&self) -> Model {
        Model {
            subgraphs: vec![self.subgraph.clone()],
            ..Model::default()
        }
    }
}

/// The signature of a model's subgraph, with these names for its inputs and its outputs.
pub fn signature(model: &Model, key: &str, subgraph: usize, inputs: &[&str], outputs: &[&str]) -> Signature {
    let named = |names: &[&str], tensors: &[usize]| {
        assert_eq!(names.len(), tensors.len());
        names
            .iter()
            .map(|&name| name.to_owned())
            .zip(tensors.iter().copied())
            .collect()
    };
    Signature {
        key: key.to_owned(),
        subgraph,
        inputs: named(inputs, &model.subgraphs[subgraph].inputs),
        outputs: named(outputs, &model.subgraphs[subgraph].outputs),
    }
}
