//! Gathers the times of QNN's operators under the model's nodes.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{
    floor::{Bound, Floor},
    operators::OperatorTime,
};
use crate::stages::NamedPlan;

/// The time of what one node of the model became, in microseconds. A node that was folded into another has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerTime {
    /// The node's name, or that of an input or an output that is converted.
    pub node: String,
    /// Its operator in the model, or `input` or `output`.
    pub op_type: String,
    /// Its part of the measured time if a device ran it, and else of the simulated time.
    pub us: f64,
    /// Its part of the simulated time.
    pub simulated_us: f64,
    /// What it added to the slices in which it was simulated, before the layers were scaled to the whole.
    pub slices_us: f64,
    /// The floor that it would have as a graph of its own. It can be faster, since its activations stay on the chip.
    pub floor_us: f64,
    /// Its simulated time over that floor.
    pub over_floor: f64,
    /// What keeps it from being faster, in the simulation.
    pub bound_by: Bound,
    /// The slowest of the QNN operators that it became.
    pub slowest_operator: String,
    /// The names of those operators in the context binary.
    pub qnn_nodes: Vec<String>,
}

/// `times` has one for each node of the plan.
pub(super) fn of_operators(NamedPlan { plan, .. }: &NamedPlan, times: &[OperatorTime]) -> Vec<LayerTime> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut by_origin = HashMap::new();
    for (index, node) in plan.nodes.iter().enumerate() {
        let group = *by_origin
            .entry((&node.origin.name, &node.origin.op_type))
            .or_insert(groups.len());
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        groups[group].push(index);
    }

    let layer = |group: Vec<usize>| {
        let nodes: Vec<_> = group.iter().map(|&index| &plan.nodes[index]).collect();
        let floor = Floor::of_nodes(plan, &nodes);
        let us = group.iter().map(|&index| times[index].us).sum();
        let slowest = group.iter().max_by(|&&a, &&b| times[a].us.total_cmp(&times[b].us));
        LayerTime {
            node: nodes[0].origin.name.clone(),
            op_type: nodes[0].origin.op_type.clone(),
            us,
            simulated_us: us,
            slices_us: group.iter().map(|&index| times[index].sliced_us).sum(),
            floor_us: floor.us(),
            over_floor: us / floor.us(),
            bound_by: floor.bound(us),
            slowest_operator: plan.nodes[*slowest.expect("a group has a node")].op_type.clone(),
            qnn_nodes: nodes.iter().map(|node| node.name.clone()).collect(),
        }
    };
    groups.into_iter().map(layer).collect()
}
