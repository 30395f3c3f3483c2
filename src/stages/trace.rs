//! Traces what Qualcomm's compiler rejects back to the model's nodes.

use hexlift_compiler::{Plan, plan::PlanNode};
use hexlift_diag::{Code, Error, Finding};
use hexlift_explain::named_cause;

use crate::toolchain::worker::{
    Failure,
    protocol::{RefusedNode, Stage},
};

/// The QNN operator with the types of its operands.
fn signature(node: &PlanNode, plan: &Plan) -> String {
    let types: Vec<_> = node
        .inputs
        .iter()
        .map(|&input| plan.tensors[input].ty.to_string())
        .collect();
    format!("{}({})", node.op_type, types.join(", "))
}

pub(super) fn explain_refusal(refused: &RefusedNode, plan: &Plan) -> Finding {
    let node = &plan.nodes[refused.index];
    node.origin.blame(named_cause(&refused.log).unwrap_or_else(|| {
        let message = format!(
            "Qualcomm's compiler does not take {}: {}",
            signature(node, plan),
            refused.error
        );
        let fix = "Give this step other types or shapes in the model, or express it with other operators.";
        Finding::error(Code::OpValidationFailed, message, fix)
            .with_evidence(Vec::from_iter(refused.log.first().cloned()))
    }))
}

/// Finalize returns the same code for nearly everything, but its log tells which node it could not handle.
pub(super) fn trace_failure(failure: Failure, plan: &Plan) -> Error {
    let culprit = if failure.stage == Stage::Finalize {
        culprit(&failure.log, plan)
    } else {
        None
    };
    let mut error = Error::from(failure);
    if let Some((node, line)) = culprit {
        let mut finding = error.findings.remove(0);
        finding.message = format!("{}: {}", signature(node, plan), finding.message);
        if !finding.evidence.contains(&line) {
            finding.evidence.insert(0, line);
        }
        error.findings.insert(0, node.origin.blame(finding));
    }
    error
}

/// The node at fault, and the line that points to it.
fn culprit<'a>(log: &[String], plan: &'a Plan) -> Option<(&'a PlanNode, String)> {
    let clues = [by_name, by_kernel, by_size, by_row];
    clues
        .into_iter()
        .find_map(|clue| log.iter().find_map(|line| Some((clue(line, plan)?, line.clone()))))
}

/// As in `"n12_conv" generated: could not create op`. A node's name begins with its number.
fn by_name<'a>(line: &str, plan: &'a Plan) -> Option<&'a PlanNode> {
    line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .find_map(|word| {
            let index: usize = word.strip_prefix('n')?.split_once('_')?.0.parse().ok()?;
            plan.nodes.get(index).filter(|node| word.starts_with(&node.name))
        })
}

/// As in `unable to tile 0x4017 q::layernorm_2d_fp16 sufficiently`. A kernel's name begins like its operator's, and of
/// several such nodes the one with the longest axis is the hardest to tile.
fn by_kernel<'a>(line: &str, plan: &'a Plan) -> Option<&'a PlanNode> {
    let (_, about) = line
        .split_once("unable to tile")
        .or_else(|| line.split_once("Operator named"))?;
    let stem = about.split_once("q::")?.1.get(..3)?.to_lowercase();
    let nodes = plan.nodes.iter().rev().filter(|node| {
        node.op_type
            .trim_start_matches("ElementWise")
            .to_lowercase()
            .starts_with(&stem)
    });
    nodes.max_by_key(|node| plan.tensors[node.inputs[0]].ty.shape.iter().max())
}

/// As in `unable to tile ... [1,1,1,3000000]`: the first node that reads a tensor of that size, casts aside.
fn by_size<'a>(line: &str, plan: &'a Plan) -> Option<&'a PlanNode> {
    let sizes = line
        .split_once("unable to tile")?
        .1
        .rsplit_once('[')?
        .1
        .trim_end_matches(']')
        .split(',');
    let elements: usize = sizes
        .map(|size| size.trim().parse::<usize>().ok())
        .product::<Option<_>>()?;
    let reads_it = |node: &&PlanNode| {
        node.inputs
            .iter()
            .any(|&input| plan.tensors[input].ty.elements() == elements)
    };
    plan.nodes.iter().filter(|node| node.op_type != "Cast").find(reads_it)
}

/// As in `not sufficiently tiled to fit in TCM. Requires 12001280 bytes`: the first node, casts aside, that reads a row
/// which takes that much in 16 or 32 bits.
fn by_row<'a>(line: &str, plan: &'a Plan) -> Option<&'a PlanNode> {
    const BLOCK: usize = 2048;
    let bytes: usize = line.split_once("TCM. Requires ")?.1.split_once(' ')?.0.parse().ok()?;
    let fills_it = |row: &usize| [2, 4].iter().any(|size| (row * size).next_multiple_of(BLOCK) == bytes);
    let reads_it = |node: &&PlanNode| {
        node.inputs
            .iter()
            .any(|&input| plan.tensors[input].ty.shape.last().is_some_and(fills_it))
    };
    plan.nodes.iter().filter(|node| node.op_type != "Cast").find(reads_it)
}

#[cfg(test)]
mod tests {
    use hexlift_compiler::{PassOptions, optimize};
    use hexlift_frontend::onnx;
    use hexlift_onnx::GraphBuilder;

    use super::*;

    #[test]
    fn each_kind_of_log_line_finds_its_node() {
        let mut g = GraphBuilder::new(20);
        for (name, width) in [("a", 8), ("b", 900), ("c", 16)] {
            let x = g.input(name, &[1, width]);
            let x = g.op("Tanh", [&x]);
            let y = g.op("Softmax", [&x]);
            g.output(&format!("{name}_out"), &y);
        }
        let imported = onnx::import(&g.model(), &Default::default(), &Default::default()).unwrap();
        let plan = optimize(&imported, &PassOptions::default()).in_fp16().lower();
        let blamed = |line: &str| culprit(&[line.to_owned()], &plan).map(|(node, _)| node.origin.name.as_str());
        assert_eq!(
            blamed("ERROR:\"n8_Softmax_7\" generated: could not create op"),
            Some("Softmax_7")
        );
        assert_eq!(
            blamed("unable to tile 0x4017 q::Softmax sufficiently, min size = 3  [1,1,1,256]"),
            Some("Softmax_4")
        );
        assert_eq!(
            blamed("unable to tile 0x4017 q::*InputSlice sufficiently, min size = 3  [1,1,1,900]"),
            Some("Tanh_3")
        );
        assert_eq!(blamed("graph prepare failed 17"), None);
    }
}
