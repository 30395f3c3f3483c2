//! Replaces each call of a function that the model defines with the function's nodes.

use std::collections::{HashMap, HashSet};

use crate::proto;

const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 1_000_000;

/// Returns the names that it made up for the functions' inner values. The error completes "a model with".
pub(crate) fn inline_functions(
    graph: &mut proto::Graph,
    functions: &[proto::Function],
) -> Result<HashSet<String>, String> {
    let mut inliner = Inliner {
        functions: functions.iter().map(|it| ([&*it.domain, &*it.name, &*it.overload], it)).collect(),
        made_up: HashSet::new(),
        calls: 0,
        nodes: 0,
    };
    if !functions.is_empty() {
        graph.nodes = inliner.expand(std::mem::take(&mut graph.nodes), 0)?;
    }
    Ok(inliner.made_up)
}

struct Inliner<'a> {
    functions: HashMap<[&'a str; 3], &'a proto::Function>,
    made_up: HashSet<String>,
    calls: usize,
    nodes: usize,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: Vec<proto::Node>, depth: usize) -> Result<Vec<proto::Node>, String> {
        self.nodes += nodes.len();
        if depth > MAX_DEPTH || self.nodes > MAX_NODES {
            return Err(format!("functions that nest over {MAX_DEPTH} deep, or make over {MAX_NODES} nodes"));
        }
        let mut expanded = Vec::new();
        for mut node in nodes {
            let Some(&function) = self.functions.get(&[&*node.domain, &*node.op_type, &*node.overload]) else {
                for graph in node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()) {
                    graph.nodes = self.expand(std::mem::take(&mut graph.nodes), depth + 1)?;
                }
                expanded.push(node);
                continue;
            };
            let body = self.body_for(&node, function)?;
            expanded.extend(self.expand(body, depth + 1)?);
        }
        Ok(expanded)
    }

    fn body_for(&mut self, node: &proto::Node, function: &proto::Function) -> Result<Vec<proto::Node>, String> {
        let is_declared = |name: &String| {
            function.attribute_names.contains(name) || function.default_attributes.iter().any(|it| it.name == *name)
        };
        let has_extras = node.inputs.len() > function.inputs.len() || node.outputs.len() > function.outputs.len();
        if has_extras || !node.attributes.iter().all(|attribute| is_declared(&attribute.name)) {
            return Err(format!(
                "a node `{}` whose arguments do not fit the function `{}`",
                node.label(),
                function.name
            ));
        }
        self.calls += 1;
        let inputs = function.inputs.iter().zip(node.inputs.iter().map(String::as_str).chain(std::iter::repeat("")));
        let mut call = Call {
            node,
            function,
            // The number tells apart calls that have one name.
            prefix: format!("{}#{}/", node.label(), self.calls),
            arguments: inputs.map(|(formal, actual)| (formal.as_str(), actual)).collect(),
            made_up: &mut self.made_up,
        };
        let mut body = function.nodes.clone();
        let mut copies = Vec::new();
        for (formal, actual) in function.outputs.iter().zip(&node.outputs).filter(|(_, actual)| !actual.is_empty()) {
            // A function may return an argument, or one value twice.
            let source = *call.arguments.entry(formal).or_insert(actual);
            let (inputs, outputs, op_type) = (vec![source.to_owned()], vec![actual.clone()], "Identity".to_owned());
            copies.extend((source != actual).then(|| proto::Node { inputs, outputs, op_type, ..Default::default() }));
        }
        body.iter_mut().for_each(|inner| call.adopt(inner));
        Ok([body, copies].concat())
    }
}

struct Call<'a> {
    node: &'a proto::Node,
    function: &'a proto::Function,
    prefix: String,
    /// The caller's name for each input and output.
    arguments: HashMap<&'a str, &'a str>,
    made_up: &'a mut HashSet<String>,
}

impl Call<'_> {
    fn rename(&mut self, name: &mut String) {
        if let Some(actual) = self.arguments.get(name.as_str()) {
            *name = (*actual).to_owned();
        } else if !name.is_empty() {
            name.insert_str(0, &self.prefix);
            self.made_up.insert(name.clone());
        }
    }

    /// Gives a node of the function the caller's names and attributes.
    fn adopt(&mut self, inner: &mut proto::Node) {
        inner.name = format!("{}{}", self.prefix, inner.label());
        inner.inputs.iter_mut().chain(&mut inner.outputs).for_each(|name| self.rename(name));
        inner.attributes.retain_mut(|attribute| {
            if let Some(graph) = &mut attribute.graph {
                let infos = graph.inputs.iter_mut().chain(&mut graph.outputs).chain(&mut graph.value_infos);
                let weights = graph.initializers.iter_mut().map(|it| &mut it.name);
                infos.map(|it| &mut it.name).chain(weights).for_each(|name| self.rename(name));
                graph.nodes.iter_mut().for_each(|node| self.adopt(node));
            }
            if attribute.refers_to.is_empty() {
                return true;
            }
            let mut known = self.node.attributes.iter().chain(&self.function.default_attributes);
            let given = known.find(|it| it.name == attribute.refers_to);
            given
                .inspect(|&given| *attribute = proto::Attribute { name: attribute.name.clone(), ..given.clone() })
                .is_some()
        });
    }
}
