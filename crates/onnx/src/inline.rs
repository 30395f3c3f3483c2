//! Replaces each call of a function that the model defines with the function's nodes.

use std::collections::{HashMap, HashSet};

use crate::proto;

const MAX_DEPTH: usize = 64;
/// The most nodes that a graph may have.
pub const MAX_NODES: usize = 250_000;

/// Why a model's functions cannot be expanded.
pub(crate) enum NotInlined {
    /// The reason, in words that can follow "a model with".
    Invalid(String),
    /// With the node of this label, the graph would have over [`MAX_NODES`] nodes.
    TooLarge(String),
}

/// The domain, name and overload of a function.
type FunctionId<'a> = [&'a str; 3];

fn id_of(function: &proto::Function) -> FunctionId<'_> {
    [&function.domain, &function.name, &function.overload]
}

/// Returns the names that it generated for the functions' inner values.
pub(crate) fn inline_functions(
    graph: &mut proto::Graph,
    functions: &[proto::Function],
) -> Result<HashSet<String>, NotInlined> {
    if functions.is_empty() {
        return Ok(HashSet::new());
    }
    let mut inliner = Inliner {
        functions: functions.iter().map(|function| (id_of(function), function)).collect(),
        sizes: HashMap::new(),
        generated_names: HashSet::new(),
        calls: 0,
        nodes: 0,
    };
    // Functions that each call the next twice double the count at each level, so it is found before any is copied.
    let mut count = 0_usize;
    for node in &graph.nodes {
        count = count.saturating_add(inliner.expanded_size(node, 0)?);
        if count > MAX_NODES {
            return Err(NotInlined::TooLarge(node.label().to_owned()));
        }
    }
    graph.nodes = inliner.expand(std::mem::take(&mut graph.nodes), 0)?;
    Ok(inliner.generated_names)
}

fn check_depth(depth: usize) -> Result<(), NotInlined> {
    if depth > MAX_DEPTH {
        return Err(NotInlined::Invalid(format!(
            "functions that nest over {MAX_DEPTH} deep"
        )));
    }
    Ok(())
}

struct Inliner<'a> {
    functions: HashMap<FunctionId<'a>, &'a proto::Function>,
    /// How many nodes a call of each function becomes, once that is known.
    sizes: HashMap<FunctionId<'a>, usize>,
    generated_names: HashSet<String>,
    calls: usize,
    nodes: usize,
}

impl<'a> Inliner<'a> {
    /// The node itself, with all that lies in its subgraphs and in the function that it calls.
    fn expanded_size(&mut self, node: &proto::Node, depth: usize) -> Result<usize, NotInlined> {
        check_depth(depth)?;
        let mut size = 1_usize;
        for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
            size = size.saturating_add(self.total_size(&graph.nodes, depth + 1)?);
        }
        let called: Option<&'a proto::Function> = self
            .functions
            .get(&[&*node.domain, &*node.op_type, &*node.overload])
            .copied();
        if let Some(function) = called {
            let id = id_of(function);
            if !self.sizes.contains_key(&id) {
                let body = self.total_size(&function.nodes, depth + 1)?;
                self.sizes.insert(id, body);
            }
            size = size.saturating_add(self.sizes[&id]);
        }
        Ok(size)
    }

    fn total_size(&mut self, nodes: &[proto::Node], depth: usize) -> Result<usize, NotInlined> {
        let mut size = 0_usize;
        for node in nodes {
            size = size.saturating_add(self.expanded_size(node, depth)?);
        }
        Ok(size)
    }

    fn expand(&mut self, nodes: Vec<proto::Node>, depth: usize) -> Result<Vec<proto::Node>, NotInlined> {
        check_depth(depth)?;
        let mut expanded = Vec::new();
        for mut node in nodes {
            // The first count misses the copies of a subgraph that is passed to a function as an attribute.
            self.nodes += 1;
            if self.nodes > MAX_NODES {
                return Err(NotInlined::TooLarge(node.label().to_owned()));
            }
            let Some(&function) = self.functions.get(&[&*node.domain, &*node.op_type, &*node.overload]) else {
                for graph in node
                    .attributes
                    .iter_mut()
                    .filter_map(|attribute| attribute.graph.as_mut())
                {
                    graph.nodes = self.expand(std::mem::take(&mut graph.nodes), depth + 1)?;
                }
                expanded.push(node);
                continue;
            };
            let body = self.body_for(&node, function).map_err(NotInlined::Invalid)?;
            expanded.extend(self.expand(body, depth + 1)?);
        }
        Ok(expanded)
    }

    fn body_for(&mut self, node: &proto::Node, function: &proto::Function) -> Result<Vec<proto::Node>, String> {
        let is_declared = |name: &String| {
            function.attribute_names.contains(name)
                || function.default_attributes.iter().any(|default| default.name == *name)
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
        let inputs = function
            .inputs
            .iter()
            .zip(node.inputs.iter().map(String::as_str).chain(std::iter::repeat("")));
        let mut call = Call {
            node,
            function,
            // The number tells apart calls that have one name.
            prefix: format!("{}#{}/", node.label(), self.calls),
            arguments: inputs.map(|(formal, actual)| (formal.as_str(), actual)).collect(),
            generated_names: &mut self.generated_names,
        };
        let mut body = function.nodes.clone();
        let mut copies = Vec::new();
        for (formal, actual) in function
            .outputs
            .iter()
            .zip(&node.outputs)
            .filter(|(_, actual)| !actual.is_empty())
        {
            // A function may return an argument, or one value twice.
            let source = *call.arguments.entry(formal).or_insert(actual);
            if source != actual {
                copies.push(proto::Node {
                    inputs: vec![source.to_owned()],
                    outputs: vec![actual.clone()],
                    op_type: "Identity".to_owned(),
                    ..Default::default()
                });
            }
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
    generated_names: &'a mut HashSet<String>,
}

impl Call<'_> {
    fn rename(&mut self, name: &mut String) {
        if let Some(actual) = self.arguments.get(name.as_str()) {
            *name = (*actual).to_owned();
        } else if !name.is_empty() {
            name.insert_str(0, &self.prefix);
            self.generated_names.insert(name.clone());
        }
    }

    /// Gives a node of the function the caller's names and attributes.
    fn adopt(&mut self, inner: &mut proto::Node) {
        inner.name = format!("{}{}", self.prefix, inner.label());
        inner
            .inputs
            .iter_mut()
            .chain(&mut inner.outputs)
            .for_each(|name| self.rename(name));
        inner.attributes.retain_mut(|attribute| {
            if let Some(graph) = &mut attribute.graph {
                let infos = graph
                    .inputs
                    .iter_mut()
                    .chain(&mut graph.outputs)
                    .chain(&mut graph.value_infos);
                let weights = graph.initializers.iter_mut().map(|weight| &mut weight.name);
                infos
                    .map(|info| &mut info.name)
                    .chain(weights)
                    .for_each(|name| self.rename(name));
                graph.nodes.iter_mut().for_each(|node| self.adopt(node));
            }
            if attribute.refers_to.is_empty() {
                return true;
            }
            let mut known = self.node.attributes.iter().chain(&self.function.default_attributes);
            let Some(given) = known.find(|given| given.name == attribute.refers_to) else {
                return false;
            };
            *attribute = proto::Attribute {
                name: attribute.name.clone(),
                ..given.clone()
            };
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use hexlift_diag::Code;
    use prost::Message;

    use crate::{GraphBuilder, Model, proto};

    /// A function that calls the one below it twice.
    fn doubling(level: usize) -> proto::Function {
        let callee = if level == 0 {
            "Relu".to_owned()
        } else {
            format!("f{}", level - 1)
        };
        let mut body = GraphBuilder::new(20);
        let once = body.op(&callee, ["x"]);
        body.node(&callee, [&once]).finish_as(&["y"]);
        let (inputs, outputs) = (vec!["x".to_owned()], vec!["y".to_owned()]);
        proto::Function {
            name: format!("f{level}"),
            inputs,
            outputs,
            nodes: body.graph.nodes,
            ..Default::default()
        }
    }

    #[test]
    fn functions_are_counted_before_they_are_expanded() {
        let decode = |levels: usize| {
            let mut main = GraphBuilder::new(20);
            main.op(&format!("f{}", levels - 1), ["x"]);
            let (opsets, functions) = (main.model().opsets, (0..levels).map(doubling).collect());
            let file = proto::Model {
                ir_version: 10,
                graph: Some(main.graph),
                opsets,
                functions,
            };
            Model::decode(file.encode_to_vec().into(), "model")
        };
        assert_eq!(decode(5).unwrap().graph.nodes.len(), 32);
        let finding = decode(60).unwrap_err().findings.remove(0);
        assert_eq!(
            (finding.code, finding.node.as_deref()),
            (Code::WorkTooLarge, Some("f59_0"))
        );
    }
}
