//! Reads a piece of graph as a formula, whatever order an exporter wrote its factors and terms in.

use crate::{
    graph::Graph,
    ops::{Binary, Op, Unary},
    value::Value,
};

/// Whether a constant is the expected one. Exporters write them with anything from four digits to sixteen.
pub fn close(found: f64, expected: f64) -> bool {
    (found - expected).abs() <= 1e-3 * expected.abs()
}

/// A number times some values, which are sorted.
#[derive(Debug, PartialEq)]
pub struct Product {
    /// The product of the scalar constants.
    pub coefficient: f64,
    /// The other factors, in the order of the graph.
    pub factors: Vec<Value>,
}

impl Product {
    /// Whether it has about this coefficient, and exactly these sorted factors.
    pub fn is(&self, coefficient: f64, factors: &[Value]) -> bool {
        close(self.coefficient, coefficient) && self.factors == factors
    }
}

impl Graph {
    /// `x`, if `value` is `op(x)`.
    pub fn as_unary(&self, value: Value, op: Unary) -> Option<Value> {
        (self.op(value) == Some(&Op::Unary(op))).then(|| self.operands(value)[0])
    }

    /// `[a, b]`, if `value` is `a op b`.
    pub fn as_binary(&self, value: Value, op: Binary) -> Option<[Value; 2]> {
        (self.op(value) == Some(&Op::Binary(op))).then(|| self.operands(value).try_into().ok())?
    }

    /// `x` and `number`, if `value` is `x op number` and has the shape of `x`.
    pub fn as_with_scalar(&self, value: Value, op: Binary) -> Option<(Value, f64)> {
        let [x, number] = self.as_binary(value, op)?;
        (self.ty(x).shape == self.ty(value).shape).then_some((x, self.uniform(number)?))
    }

    /// `x`, if `value` is `x + number`.
    pub fn as_plus(&self, value: Value, number: f64) -> Option<Value> {
        self.as_with_scalar(value, Binary::Add)
            .filter(|&(_, found)| close(found, number))
            .map(|(x, _)| x)
    }

    /// Multiplies out `value`, as far as the results on the way have no other user.
    pub fn as_product(&self, value: Value) -> Product {
        const MAX_STEPS: usize = 8;
        let mut product = Product {
            coefficient: 1.0,
            factors: Vec::new(),
        };
        let mut pending = vec![value];
        let mut steps = 0;
        while let Some(part) = pending.pop() {
            steps += 1;
            let can_expand = steps <= MAX_STEPS && (part == value || self.has_one_user(part));
            let operands = if can_expand {
                self.as_binary(part, Binary::Mul)
            } else {
                None
            };
            match operands {
                None => product.factors.push(part),
                Some([a, b]) => match self.as_with_scalar(part, Binary::Mul) {
                    Some((x, number)) => {
                        product.coefficient *= number;
                        pending.push(x);
                    }
                    None => pending.extend([a, b]),
                },
            }
        }
        product.factors.sort_unstable();
        product
    }
}

/// A pair, and the pair swapped.
pub fn either_order([a, b]: [Value; 2]) -> [[Value; 2]; 2] {
    [[a, b], [b, a]]
}
