//! Finds the live part of a graph, and copies it. Every pass is one such copy, with some values replaced.

use std::sync::Arc;

use hashbrown::HashTable;
use hexlift_tensor::TensorType;

use super::{Definition, Graph, Node, Source};
use crate::value::Value;

impl Graph {
    /// The inputs and all values that an output depends on, in order, each with its number of users.
    pub fn live(&self) -> Vec<(Value, u32)> {
        let mut users = vec![0; self.nodes.len()];
        for (_, output) in &self.outputs {
            users[output.index()] += 1;
        }
        let mut live = Vec::with_capacity(self.nodes.len());
        for value in (0..self.nodes.len() as u32).rev().map(Value) {
            if users[value.index()] > 0 || matches!(self.source(value), Source::Input) {
                for operand in self.operands(value) {
                    users[operand.index()] += 1;
                }
                live.push((value, users[value.index()]));
            }
        }
        live.reverse();
        live
    }

    /// Copies the live part of the graph. `replace` sees each copied value, and returns it or an equal one.
    pub fn rebuild(&self, replace: impl FnMut(&mut Self, Value) -> Value) -> Self {
        self.rebuild_from(
            |new, name, ty| new.add_input(name, ty.clone()).expect("it was added before"),
            replace,
        )
    }

    /// Like [`Self::rebuild`], where `feed` adds each input, and returns a value of the type that the input had.
    pub fn rebuild_from(
        &self,
        mut feed: impl FnMut(&mut Self, &str, &TensorType) -> Value,
        mut replace: impl FnMut(&mut Self, Value) -> Value,
    ) -> Self {
        let live = self.live();
        let mut new = Self {
            nodes: Vec::with_capacity(live.len()),
            known: HashTable::with_capacity(live.len()),
            ..Self::default()
        };
        let mut copies = vec![Value(0); self.nodes.len()];
        for (name, input) in &self.inputs {
            new.current_origin = self.origin(*input).clone();
            copies[input.index()] = feed(&mut new, name, self.ty(*input));
        }
        let mut operands = Vec::new();
        for (value, users) in live {
            let node = &self.nodes[value.index()];
            if !Arc::ptr_eq(&new.current_origin, &node.origin) {
                new.current_origin = node.origin.clone();
            }
            operands.clear();
            operands.extend(self.operands(value).iter().map(|operand| copies[operand.index()]));
            let copy = new.copy(node, &operands).unwrap_or(copies[value.index()]);
            let copy = replace(&mut new, copy);
            assert_eq!(
                new.nodes[copy.index()].ty,
                node.ty,
                "a rewrite changed the type of {}",
                node.origin
            );
            new.nodes[copy.index()].users += users;
            for label in &node.labels {
                new.attach(copy, label.clone());
            }
            copies[value.index()] = copy;
        }
        for (name, output) in &self.outputs {
            new.add_output(name, copies[output.index()]);
        }
        new
    }

    /// Adds another graph's node, unless it is an input. The operands kept their types, so nothing is inferred again.
    fn copy(&mut self, node: &Node, operands: &[Value]) -> Option<Value> {
        let definition = match &node.definition.source {
            Source::Input => return None,
            Source::Constant(_) => node.definition.clone(),
            Source::Op(op, old_operands) => {
                if let Some(simpler) = self
                    .simplify(op, operands, &node.ty)
                    .expect("the operands kept their types")
                {
                    return Some(simpler);
                }
                if old_operands == operands {
                    node.definition.clone()
                } else {
                    Definition::new(Source::Op(op.clone(), operands.to_vec()))
                }
            }
        };
        let value = self
            .find(&definition)
            .unwrap_or_else(|| self.push_shared(definition, node.ty.clone()));
        if let Some(params) = &node.params {
            self.nodes[value.index()].params = Some(params.clone());
        }
        Some(value)
    }
}
