//! Sends plans to Qualcomm's compiler in a worker, and takes the binary from it.

use std::{path::Path, time::Instant};

use hexlift_artifact::PendingFile;
use hexlift_compiler::Plan;
use hexlift_diag::{Error, ErrorKind, Finding, Result};
use hexlift_target::Soc;
use hexlift_tensor::{DType, Tensor};

use super::{
    BuildError, NamedPlan, Recipe,
    trace::{explain_refusal, trace_failure},
};
use crate::toolchain::{
    Toolchain,
    worker::{
        Worker,
        protocol::{BuildSettings, Figures, GraphSpec, Job, RefusedNode, Reply},
    },
};

/// A worker that loads Qualcomm's compiler, and then waits for plans.
pub(crate) struct Builder {
    worker: Worker,
    /// The processor time that the worker may have used by the end of the plans so far, if there is a limit.
    cpu_seconds: Option<u64>,
}

impl Builder {
    /// At `deadline` the worker ends, whatever it is doing.
    pub fn start(toolchain: &Toolchain, soc: &Soc, recipe: &Recipe, deadline: Option<Instant>) -> Result<Self> {
        let settings = BuildSettings {
            vtcm_mb: soc.vtcm_mb,
            share_weights: recipe.share_weights,
            optimization_level: recipe.choices.optimization_level,
            time_limit: deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        };
        let backend = toolchain.sdk()?.backend_library().into();
        toolchain
            .start_worker(&Job::Build {
                backend,
                soc_model: soc.model,
                settings,
            })
            .map(|worker| Self {
                worker,
                cpu_seconds: None,
            })
    }

    /// Ends the worker if it computes for far longer than the size of its plans explains.
    pub fn stopping_hangs(self) -> Self {
        const LEAST_SECONDS: u64 = 10;
        Self {
            cpu_seconds: Some(LEAST_SECONDS),
            ..self
        }
    }

    /// Compiles plans into one context, and returns what the compiler says of each. Once a node is refused the rest are
    /// only validated, so that the user hears of all refusals at once.
    pub fn compile(&mut self, plans: Vec<NamedPlan>) -> Result<Vec<Figures>, BuildError> {
        let mut validate_only = plans.iter().any(|named| !named.plan.refusals.is_empty());
        let mut figures = Vec::new();
        let mut faults = Vec::new();
        for NamedPlan { name, model, mut plan } in plans {
            self.submit(name, &mut plan, validate_only);
            match self
                .worker
                .receive()
                .map_err(|failure| BuildError::of_model(model, trace_failure(failure, &plan)))?
            {
                Reply::Finalized(of_graph) => figures.push(of_graph),
                Reply::Refused(nodes) => {
                    validate_only = true;
                    let refused = Error::new(ErrorKind::Refused, all_refusals(&nodes, &plan));
                    faults.extend(BuildError::of_model(model, refused).faults);
                }
                other => return Err(other.unexpected().into()),
            }
        }
        if validate_only {
            Err(BuildError {
                kind: ErrorKind::Refused,
                soc: None,
                faults,
            })
        } else {
            Ok(figures)
        }
    }

    /// Writes the context binary.
    pub fn save(mut self, destination: &Path) -> Result<()> {
        self.worker.send(&None::<GraphSpec>);
        let reply = self.worker.receive()?;
        let Reply::Built { bytes } = reply else {
            return Err(reply.unexpected());
        };
        let mut file = PendingFile::create(destination)?;
        self.worker.copy_bytes(bytes, &mut file)?;
        Ok(file.commit()?)
    }

    /// Each constant is converted as it is sent, and then dropped. With the last one goes the map of the model's file,
    /// before the worker's own memory peaks.
    fn submit(&mut self, name: String, plan: &mut Plan, validate_only: bool) {
        if let Some(seconds) = &mut self.cpu_seconds {
            *seconds += ample_seconds(plan);
        }
        self.worker.send(&Some(GraphSpec {
            name,
            tensors: plan.tensors.clone(),
            nodes: plan.nodes.clone(),
            validate_only,
            cpu_seconds: self.cpu_seconds,
        }));
        for &input in plan.nodes.iter().flat_map(|node| &node.inputs) {
            let tensor = &mut plan.tensors[input];
            if tensor
                .data
                .take()
                .is_some_and(|data| !send_constant(&mut self.worker, &data, tensor.ty.dtype))
            {
                break;
            }
        }
    }
}

/// Many times the processor time that Qualcomm's compiler takes for a plan, which grows with its nodes, with its
/// elements, and steeply with a long axis.
fn ample_seconds(plan: &Plan) -> u64 {
    let mut seconds = plan.nodes.len() as f64 / 4.0;
    for tensor in &plan.tensors {
        seconds += tensor.ty.elements() as f64 / 1e6;
        seconds += tensor.ty.shape.iter().copied().max().unwrap_or(0) as f64 / 200.0;
    }
    seconds as u64
}

/// Compiles named plans into one context binary, and returns what the compiler says of each.
pub(crate) fn build_context(
    toolchain: &Toolchain,
    soc: &Soc,
    share_weights: bool,
    plans: Vec<(String, Plan)>,
    destination: &Path,
) -> Result<Vec<Figures>> {
    let mut builder = Builder::start(
        toolchain,
        soc,
        &Recipe {
            share_weights,
            ..Recipe::default()
        },
        None,
    )?;
    let plans = plans
        .into_iter()
        .map(|(name, plan)| NamedPlan { name, model: 0, plan })
        .collect();
    let figures = builder.compile(plans).map_err(BuildError::unlocated)?;
    builder.save(destination)?;
    Ok(figures)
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
    let slices = (0..size)
        .step_by(step)
        .map(|start| convert(&data.slice(axis, start, 1, step.min(size - start))));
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
