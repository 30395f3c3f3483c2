//! The operators that call subgraphs. Each call is inlined, and a loop is unrolled.

use hexlift_ir::{MOVE_OUT, NodeError, Origin, Result, Value, ensure, nn::IndexMode};

use super::{
    import::{Importer, Scope, needed_operators},
    node::{Node, Operand},
    operators::{Family, Import::Control},
};

pub(super) const OPERATORS: Family = &[
    ("IF", Control(branch)),
    ("STABLEHLO_COMPOSITE", Control(composite)),
    ("WHILE", Control(repeat)),
];

/// It is a function with a name, which some accelerators have a kernel for.
fn composite(importer: &mut Importer, node: &Node) -> Result<Vec<Value>> {
    node.ignore("name");
    call(
        importer,
        node.size("decomposition_subgraph_index")?,
        &node.all_inputs()?,
    )
}

/// If the condition depends on the data, both branches run.
fn branch(importer: &mut Importer, node: &Node) -> Result<Vec<Value>> {
    let inputs = node.all_inputs()?;
    let condition = importer.graph.reshape(inputs[0], &[])?;
    let [then, otherwise] = [node.size("then_subgraph_index")?, node.size("else_subgraph_index")?];
    if let Some(flag) = importer.graph.uniform(condition) {
        return call(importer, if flag != 0.0 { then } else { otherwise }, &inputs[1..]);
    }
    let outer = std::mem::replace(&mut importer.index_mode, IndexMode::Clamped);
    let both = call(importer, then, &inputs[1..]).and_then(|then| Ok((then, call(importer, otherwise, &inputs[1..])?)));
    importer.index_mode = outer;
    let (then, otherwise) = both?;
    let g = &mut importer.graph;
    if !then.iter().map(|&it| g.ty(it)).eq(otherwise.iter().map(|&it| g.ty(it))) {
        return Err(NodeError::unsupported("its branches give different shapes", MOVE_OUT));
    }
    let pairs = then.into_iter().zip(otherwise);
    pairs
        .map(|(then, otherwise)| g.select(condition, then, otherwise))
        .collect()
}

fn repeat(importer: &mut Importer, node: &Node) -> Result<Vec<Value>> {
    let [condition, body] = [node.size("cond_subgraph_index")?, node.size("body_subgraph_index")?];
    let mut state = node.all_inputs()?;
    for steps in 1.. {
        let goes_on = call(importer, condition, &state)?;
        match goes_on.first().and_then(|&flag| importer.graph.uniform(flag)) {
            None => {
                return Err(NodeError::unsupported(
                    "the number of its steps depends on the data",
                    MOVE_OUT,
                ));
            }
            Some(0.0) => break,
            Some(_) => importer.graph.workload.check_steps(steps)?,
        };
        state = call(importer, body, &state)?;
    }
    Ok(state)
}

fn call(importer: &mut Importer, position: usize, inputs: &[Value]) -> Result<Vec<Value>> {
    const DEEPEST: usize = 16;
    ensure!(
        importer.depth < DEEPEST,
        "its subgraphs are nested {DEEPEST} deep, as when they call each other in a cycle"
    );
    importer.depth += 1;
    let results = inline(importer, position, inputs);
    importer.depth -= 1;
    results
}

fn inline(importer: &mut Importer, position: usize, inputs: &[Value]) -> Result<Vec<Value>> {
    let subgraph = importer
        .model
        .subgraphs
        .get(position)
        .filter(|it| it.inputs.len() == inputs.len());
    let subgraph = subgraph.ok_or_else(|| NodeError::invalid(format!("no subgraph {position} takes its inputs")))?;
    let size = subgraph.operators.len().max(subgraph.tensors.len() / 4);
    importer.graph.workload.add_subgraph(size.max(1))?;
    let mut scope = Scope::new(importer.model, position);
    for (&tensor, &value) in subgraph.inputs.iter().zip(inputs) {
        scope.bind(tensor, Operand::Value(value));
    }
    for operator in needed_operators(subgraph, &subgraph.outputs).map_err(NodeError::invalid)? {
        let origin = || Origin::new(&subgraph.tensors[operator.outputs[0]].name, &operator.name);
        // A cycle would name the same operators again and again.
        let is_outermost = importer.depth == 1;
        let located = |refusal: NodeError| {
            if is_outermost {
                refusal.inside(&origin())
            } else {
                refusal
            }
        };
        importer.operator(&mut scope, operator).map_err(located)?;
    }
    let result = |&tensor: &usize| match importer.read(&scope, tensor)? {
        Operand::Value(value) => Ok(value),
        _ => Err(NodeError::unsupported(
            "one of its results is complex, or a variable",
            MOVE_OUT,
        )),
    };
    subgraph.outputs.iter().map(result).collect()
}
