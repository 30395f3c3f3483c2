//! Builds the models and the inputs that `cases.txt` and `errata.txt` describe. A test builds them all, so a mistake there panics.

use hexlift_compiler::Precision;
use hexlift_onnx::{Attribute, GraphBuilder, proto};
use hexlift_tensor::{DType, Tensor};
use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use crate::data::NamedTensors;

const OPSET: i64 = 24;

#[derive(Clone)]
pub(super) struct Case {
    /// As in `Conv/depthwise`.
    pub name: String,
    /// The fault of Qualcomm's compiler that it provokes, if it is such a case.
    pub erratum: Option<Provoked>,
    operator: &'static str,
    nodes: &'static str,
}

#[derive(Clone, Copy)]
pub(super) struct Provoked {
    pub name: &'static str,
    /// The precision in which the fault shows.
    pub precision: Precision,
}

fn lines(text: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_once(": ").expect("a case has nodes"))
}

/// In order of name.
pub(super) fn all() -> Vec<Case> {
    let cases_of = |(head, nodes): (&'static str, &'static str)| {
        let (operators, variant) = head.split_once('/').unwrap_or((head, "basic"));
        operators.split(',').map(move |operator| Case {
            name: format!("{operator}/{variant}"),
            erratum: None,
            operator,
            nodes,
        })
    };
    let mut cases: Vec<_> = lines(include_str!("cases.txt")).flat_map(cases_of).collect();
    for (head, nodes) in lines(include_str!("errata.txt")) {
        let (name, precision) = head.split_once(' ').expect("an erratum has a precision");
        let erratum = Some(Provoked {
            name,
            precision: parsed(precision),
        });
        cases.push(Case {
            name: format!("erratum/{name}"),
            erratum,
            operator: "",
            nodes,
        });
    }
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    cases
}

fn parsed<T: std::str::FromStr>(text: &str) -> T {
    text.parse().unwrap_or_else(|_| panic!("`{text}` is not a number"))
}

fn list<T: std::str::FromStr>(text: &str) -> Vec<T> {
    text.trim_matches(['(', ')'])
        .split_terminator(',')
        .map(parsed)
        .collect()
}

fn dtype(code: &str) -> DType {
    match code {
        "bool" => DType::Bool,
        "f16" => DType::Float16,
        "f32" => DType::Float32,
        "i8" => DType::Int8,
        "i32" => DType::Int32,
        "i64" => DType::Int64,
        "u8" => DType::Uint8,
        "u16" => DType::Uint16,
        _ => panic!("`{code}` is not a type"),
    }
}

struct Builder {
    model: GraphBuilder,
    inputs: NamedTensors,
    rng: ChaCha8Rng,
}

impl Case {
    pub fn build(&self) -> (GraphBuilder, NamedTensors) {
        self.model_of(
            self.nodes
                .split_once(" == ")
                .map_or(self.nodes, |(compiled, _)| compiled),
        )
    }

    /// The model that the CPU runs.
    pub fn reference(&self) -> GraphBuilder {
        self.model_of(
            self.nodes
                .split_once(" == ")
                .map_or(self.nodes, |(_, reference)| reference),
        )
        .0
    }

    fn model_of(&self, nodes: &str) -> (GraphBuilder, NamedTensors) {
        let opset = nodes
            .split(' ')
            .find_map(|word| word.strip_prefix('v')?.parse().ok())
            .unwrap_or(OPSET);
        let mut builder = Builder {
            model: GraphBuilder::new(opset),
            inputs: Vec::new(),
            rng: ChaCha8Rng::seed_from_u64(0),
        };
        let results = nodes
            .split(" | ")
            .zip(1..)
            .map(|(node, number)| builder.node(&node.replace('@', self.operator), number));
        let outputs = results.fold(Vec::new(), |_, results| results);
        builder
            .model
            .graph
            .outputs
            .extend(outputs.iter().map(|name| proto::ValueInfo::untyped(name)));
        (builder.model, builder.inputs)
    }
}

impl Builder {
    fn node(&mut self, text: &str, number: usize) -> Vec<String> {
        let (operator, words) = text.split_once(' ').unwrap_or((text, ""));
        let mut operands = Vec::new();
        let mut attributes = Vec::new();
        let mut results = vec![format!("%{number}")];
        for word in words.split_whitespace() {
            match (word.split_once('='), word.strip_prefix("->")) {
                (Some((name, value)), _) if !name.contains('[') => attributes.push((name, attribute(value))),
                (_, Some(count)) => results.extend((1..parsed(count)).map(|at: usize| format!("%{number}.{at}"))),
                _ if word.starts_with('v') => {}
                _ => operands.push(self.operand(word)),
            }
        }
        let (domain, name) = operator
            .strip_prefix("ms.")
            .map_or(("", operator), |name| ("com.microsoft", name));
        let node = self.model.node(name, operands).in_domain(domain);
        let node = attributes
            .into_iter()
            .fold(node, |node, (name, value)| node.attr(name, value));
        node.finish_as(&Vec::from_iter(results.iter().map(String::as_str)));
        results
    }

    fn operand(&mut self, word: &str) -> String {
        let Some((code, (shape, values))) = word
            .split_once('[')
            .and_then(|(code, rest)| Some((code, rest.split_once(']')?)))
        else {
            return match word {
                "_" => String::new(),
                _ if word.starts_with('%') => word.to_owned(),
                _ if word.starts_with('(') => self.model.ints(&list(word)),
                _ if word.contains('.') => self.model.scalar(parsed(word)),
                _ => self.model.constant(Tensor::scalar(DType::Int64, parsed(word))),
            };
        };
        let dtype = dtype(code.trim_start_matches('$'));
        let shape = list(shape);
        let is_constant = code.starts_with('$');
        if let Some(values) = values.strip_prefix('=') {
            return self
                .model
                .constant(Tensor::from_reals(dtype, &shape, list::<f64>(values)));
        }
        let range = match values.trim_start_matches('~').split_once("..") {
            Some((low, high)) => [parsed(low), parsed(high)],
            None if dtype == DType::Bool => [0.0, 2.0],
            None if dtype.is_integer() => [-8.0, 8.0],
            None if is_constant => [-0.5, 0.5],
            None => [-2.0, 2.0],
        };
        let tensor = self.spread(dtype, &shape, range);
        if is_constant {
            return self.model.constant(tensor);
        }
        let name = self
            .model
            .typed_input(&format!("x{}", self.inputs.len()), dtype, &shape);
        self.inputs.push((name.clone(), tensor));
        name
    }

    /// Evenly spread floats have no near ties, which rounding could turn either way.
    fn spread(&mut self, dtype: DType, shape: &[usize], [low, high]: [f64; 2]) -> Tensor {
        let count: usize = shape.iter().product();
        let mut values: Vec<f64> = (0..count)
            .map(|at| low + (high - low) * (at as f64 + 0.5) / count as f64)
            .collect();
        values.shuffle(&mut self.rng);
        Tensor::from_reals(
            dtype,
            shape,
            values.into_iter().map(|x| if dtype.is_float() { x } else { x.floor() }),
        )
    }
}

fn attribute(text: &str) -> Attribute {
    match (text.parse::<i64>(), text.parse::<f32>()) {
        (Ok(whole), _) => whole.into(),
        (_, Ok(real)) => real.into(),
        _ if text.starts_with('(') => list::<i64>(text).into(),
        _ if text.starts_with('{') => subgraph(text.trim_matches(['{', '}'])).into(),
        _ => text.into(),
    }
}

fn subgraph(text: &str) -> proto::Graph {
    let (types, nodes) = text.split_once(';').expect("a subgraph has outputs");
    let mut body = GraphBuilder::new(OPSET);
    let input = |(at, code): (usize, &str)| {
        proto::ValueInfo::tensor(&at.to_string(), dtype(code), (code != "f32").then(Vec::new))
    };
    body.graph
        .inputs
        .extend(types.split_terminator(',').enumerate().map(input));
    for (operator, operands) in nodes.split(';').filter_map(|node| node.split_once(',')) {
        let result = body.op(operator, operands.split(','));
        body.graph.outputs.push(proto::ValueInfo::untyped(&result));
    }
    body.graph
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use hexlift_frontend::onnx::{InputShapes, Operator, import, supported_operators};

    #[test]
    fn every_operator_has_a_case_that_imports() {
        let mut cases = super::all();
        assert!(cases.is_sorted_by(|a, b| a.name < b.name), "two cases have one name");
        cases.retain(|case| case.erratum.is_none());
        for case in &cases {
            let model = case.build().0.model();
            assert!(
                model
                    .graph
                    .nodes
                    .iter()
                    .any(|node| node.op_type == case.operator.trim_start_matches("ms."))
            );
            assert_eq!(
                import(&model, &InputShapes::default(), &Default::default())
                    .unwrap()
                    .refusals,
                [],
                "{}",
                case.name
            );
        }
        let name = |operator: Operator| {
            format!(
                "{}{}",
                if operator.domain.is_empty() { "" } else { "ms." },
                operator.name
            )
        };
        let supported: BTreeSet<_> = supported_operators().into_iter().map(name).collect();
        let tested: BTreeSet<_> = cases.iter().map(|case| case.operator.to_owned()).collect();
        assert_eq!(Vec::from_iter(supported.symmetric_difference(&tested)), [""; 0]);
    }

    #[test]
    fn every_erratum_has_a_case() {
        let provoked: BTreeSet<_> = super::all()
            .iter()
            .filter_map(|case| Some(case.erratum?.name))
            .collect();
        assert_eq!(
            provoked,
            hexlift_compiler::errata().map(|erratum| erratum.name).collect()
        );
    }
}
