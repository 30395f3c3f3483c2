//! Branches that no sample takes. The NPU computes both sides of an If or a Where, and verification sees only one.

use std::collections::{HashMap, HashSet};

use hexlift_ir::{
    Graph, Source, Value,
    ops::{Op, Unary},
};
use hexlift_tensor::Tensor;

use super::{Context, Hazard};

/// One side of a Select.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Branch {
    select: Value,
    /// The condition under which it is taken.
    when: bool,
}

impl Branch {
    fn result(self, g: &Graph) -> Value {
        g.operands(self.select)[if self.when { 1 } else { 2 }]
    }
}

pub(super) struct Branches {
    /// The live values, in order.
    values: Vec<Value>,
    /// The branches that a sample has yet to take, in order.
    open: Vec<Branch>,
}

/// Whether a value is a Select that the model itself has, with a condition that depends on its data.
pub(super) fn is_branch(g: &Graph, value: Value) -> bool {
    matches!(g.op(value), Some(Op::Select(_)))
        && matches!(g.origin(value).op_type.as_str(), "If" | "Where")
        && g.tensor(g.operands(value)[0]).is_none()
}

/// Whether a branch computes floats of its own. A constant, an input or what the condition compares is only copied.
fn computes(g: &Graph, branch: Branch) -> bool {
    let condition = g.operands(branch.select)[0];
    let result = g.selected_from(branch.result(g));
    let is_compared = g
        .operands(g.selected_from(condition))
        .iter()
        .any(|&side| g.selected_from(side) == result);
    g.dtype(result).is_float() && g.op(result).is_some() && !is_compared
}

impl Branches {
    pub fn of(context: &Context) -> Self {
        let g = context.g;
        let mut open = Vec::new();
        for &select in context.values.iter().filter(|&&value| is_branch(g, value)) {
            // The NaN check after a Softmax is rewritten, and following it would run the whole model.
            if g.op(g.operands(select)[0]) != Some(&Unary::IsNan.into()) {
                let sides = [true, false].map(|when| Branch { select, when });
                open.extend(sides.into_iter().filter(|&branch| computes(g, branch)));
            }
        }
        Self {
            values: context.values.clone(),
            open,
        }
    }

    pub fn untaken(&self) -> Vec<Hazard> {
        let hazard = |branch: &Branch| Hazard {
            node: branch.select,
            reason: format!("no sample takes the branch where its condition is {}", branch.when),
        };
        self.open.iter().map(hazard).collect()
    }

    /// Closes the branches that a sample takes, and tells whether there were any.
    pub fn follow(&mut self, g: &Graph, inputs: &[Tensor]) -> bool {
        let before = self.open.len();
        if before == 0 {
            return false;
        }
        let selects: HashSet<Value> = self.open.iter().map(|branch| branch.select).collect();
        let enclosing = self.enclosing(g, &selects);
        let conditions = self.compute(
            g,
            inputs,
            enclosing.iter().map(|&select| g.operands(select)[0]).collect(),
        );

        // A branch counts only if its result reaches an output, which it does not from inside one that is not taken.
        let mut reached: HashSet<Value> = g.outputs().iter().map(|(_, output)| *output).collect();
        let mut taken = HashSet::new();
        for &value in self.values.iter().rev() {
            if !reached.contains(&value) {
                continue;
            }
            if !enclosing.contains(&value) {
                reached.extend(g.operands(value));
                continue;
            }
            let condition = g.operands(value)[0];
            reached.insert(condition);
            let flags = conditions.get(&condition).map(Tensor::to_i64).unwrap_or_default();
            for when in [true, false].into_iter().filter(|&when| flags.contains(&when.into())) {
                let branch = Branch { select: value, when };
                reached.insert(branch.result(g));
                taken.insert(branch);
            }
        }
        self.open.retain(|branch| !taken.contains(branch));
        self.open.len() < before
    }

    /// These Selects, and the later ones that can discard their results.
    fn enclosing(&self, g: &Graph, selects: &HashSet<Value>) -> HashSet<Value> {
        let mut enclosing = selects.clone();
        let mut dependent = selects.clone();
        for &value in &self.values {
            if g.operands(value).iter().any(|operand| dependent.contains(operand)) {
                dependent.insert(value);
                if is_branch(g, value) && g.op(g.operands(value)[0]) != Some(&Unary::IsNan.into()) {
                    enclosing.insert(value);
                }
            }
        }
        enclosing
    }

    /// Runs as much of the graph as the wanted values need. Those that cannot be computed are left out.
    fn compute(&self, g: &Graph, inputs: &[Tensor], wanted: HashSet<Value>) -> HashMap<Value, Tensor> {
        let mut users: HashMap<Value, usize> = wanted.into_iter().map(|value| (value, 1)).collect();
        for value in self.values.iter().rev() {
            if users.contains_key(value) {
                g.operands(*value)
                    .iter()
                    .for_each(|&operand| *users.entry(operand).or_default() += 1);
            }
        }
        let mut tensors: HashMap<Value, Tensor> = g
            .inputs()
            .iter()
            .map(|(_, input)| *input)
            .zip(inputs.to_vec())
            .collect();
        for &value in &self.values {
            let tensor = match g.source(value) {
                _ if !users.contains_key(&value) => None,
                Source::Input => None,
                Source::Constant(tensor) => Some(tensor.clone()),
                Source::Op(_, operands) => {
                    let given: Option<Vec<Tensor>> =
                        operands.iter().map(|operand| tensors.get(operand).cloned()).collect();
                    for operand in operands {
                        let left = users.entry(*operand).or_insert(1);
                        *left -= 1;
                        if *left == 0 {
                            tensors.remove(operand);
                        }
                    }
                    given.and_then(|given| g.compute(value, &given).ok())
                }
            };
            if let Some(tensor) = tensor {
                tensors.insert(value, tensor);
            }
        }
        tensors
    }
}
