//! Sends plans to Qualcomm's compiler in a worker, and takes the binary from it.

use std::{path::Path, time::Instant};

use hexlift_artifact::PendingFile;
use hexlift_compiler::Plan;
use hexlift_diag::{Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;
use hexlift_tensor::{DType, Tensor};

use super::{
    graph::{Arithmetic, Graph},
    trace::{explain_refusal, trace_failure},
};
use crate::toolchain::{
    Toolchain,
    worker::{
        Worker,
        protocol::{BuildSettings, Figures, GraphSpec, Job, RefusedNode, Reply},
    },
};

/// A worker that waits for graphs.
pub(super) struct Builder(Worker);

pub(super) struct Built {
    pub file: PendingFile,
    /// One for each graph.
    pub figures: Vec<Figures>,
    /// One for each graph.
    pub arithmetic: Vec<Arithmetic>,
}

impl Builder {
    pub fn start(
        toolchain: &Toolchain,
        soc: &Soc,
        share_weights: bool,
        optimization_level: Option<u8>,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        let backend = toolchain.sdk()?.backend_library().into();
        let time_limit = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let settings = BuildSettings { vtcm_mb: soc.vtcm_mb, share_weights, optimization_level, time_limit };
        toolchain.start_worker(&Job::Build { backend, soc_model: soc.model, settings }).map(Self)
    }

    /// Once a node is refused the rest are only validated, so that the user hears of all refusals at once.
    /// `blame` says which graph an error is about.
    pub fn build(
        mut self,
        graphs: Vec<Graph>,
        destination: &Path,
        blame: impl Fn(usize, Error) -> Error,
    ) -> Result<Built> {
        let mut validate_only = graphs.iter().any(|graph| !graph.plan.refusals.is_empty());
        let (mut figures, mut refusals) = (Vec::new(), Vec::new());
        let arithmetic = graphs.iter().map(|graph| graph.arithmetic.clone()).collect();
        for (index, Graph { name, mut plan, .. }) in graphs.into_iter().enumerate() {
            self.submit(name, &mut plan, validate_only);
            match self.0.receive().map_err(|failure| blame(index, trace_failure(failure, &plan)))? {
                Reply::Finalized(of_graph) => figures.push(of_graph),
                Reply::Refused(nodes) => {
                    validate_only = true;
                    let refused = Error::new(ErrorKind::Refused, all_refusals(&nodes, &plan));
                    refusals.extend(blame(index, refused).findings);
                }
                other => return Err(other.unexpected()),
            }
        }
        if validate_only {
            return Err(Error::new(ErrorKind::Refused, refusals));
        }
        self.0.send(&None::<GraphSpec>);
        let reply = self.0.receive()?;
        let Reply::Built { bytes } = reply else { return Err(reply.unexpected()) };
        let mut file = PendingFile::create(destination)?;
        self.0.copy_bytes(bytes, &mut file)?;
        Ok(Built { file, figures, arithmetic })
    }

    /// Each constant is converted as it is sent, and then dropped. With the last one goes the map of the model's file,
    /// before the worker's own memory peaks.
    fn submit(&mut self, name: String, plan: &mut Plan, validate_only: bool) {
        self.0.send(&Some(GraphSpec { name, tensors: plan.tensors.clone(), nodes: plan.nodes.clone(), validate_only }));
        for &input in plan.nodes.iter().flat_map(|node| &node.inputs) {
            let tensor = &mut plan.tensors[input];
            if tensor.data.take().is_some_and(|data| !send_constant(&mut self.0, &data, tensor.ty.dtype)) {
                break;
            }
        }
    }
}

/// Compiles named plans into one context binary.
pub(crate) fn build_context(
    toolchain: &Toolchain,
    soc: &Soc,
    share_weights: bool,
    plans: Vec<(String, Plan)>,
    destination: &Path,
) -> Result<()> {
    let graphs = plans.into_iter().map(|(name, plan)| Graph::of_plan(name, plan)).collect();
    Ok(Builder::start(toolchain, soc, share_weights, None, None)?
        .build(graphs, destination, |_, error| error)?
        .file
        .commit()?)
}

/// A large constant goes in slices, so that its converted copy is never whole.
fn send_constant(worker: &mut Worker, data: &Tensor, dtype: DType) -> bool {
    const SLICE_BYTES: usize = 8 << 20;
    let length = data.ty().elements() * dtype.size();
    let convert = |part: &Tensor| part.cast(dtype).to_bytes();
    let Some(axis) = data.shape().iter().position(|&size| size > 1) else {
        return worker.send_pieces(length, [convert(data)]);
    };
    let size = data.shape()[axis];
    let step = size.div_ceil(length.div_ceil(SLICE_BYTES));
    let slices = (0..size).step_by(step).map(|start| convert(&data.slice(axis, start, 1, step.min(size - start))));
    worker.send_pieces(length, slices)
}

/// hexlift's refusals and Qualcomm's, with each node named once for each cause.
fn all_refusals(nodes: &[RefusedNode], plan: &Plan) -> Vec<Finding> {
    let mut findings = plan.refusals.clone();
    findings.extend(nodes.iter().map(|refused| explain_refusal(refused, plan)));
    findings.dedup_by(|later, earlier| {
        later.node.is_some() && (&later.node, &later.code) == (&earlier.node, &earlier.code)
    });
    findings.sort_by_key(|finding| finding.node.is_none());
    findings
}
