//! The samples on which metrics are scored. They are read a batch at a time, so their number takes no memory.

use std::{path::Path, sync::Arc};

use hexlift_compiler::{Metric, MetricKind, ScoredSample, Scorer, Task};
use hexlift_diag::{Code, Error, Result};
use hexlift_ir::Port;
use hexlift_runtime::TensorSpec;
use hexlift_tensor::Tensor;

use super::labels::Labels;
use crate::{
    data::{Data, Dataset, NamedTensors},
    event::{Event, Events},
    stages::{CpuReference, ImportedModel, specs_of, tensors},
    toolchain::Toolchain,
};

/// A batch ends at this many samples, or once its inputs and outputs have this many bytes.
const MOST_IN_BATCH: usize = 16;
const BATCH_BYTES: usize = 64 << 20;

/// What the user asked to be scored.
#[derive(Clone, Copy)]
pub(crate) struct Goal<'a> {
    pub metrics: &'a [Metric],
    pub labels: Option<&'a Path>,
}

impl Goal<'_> {
    pub fn is_set(self) -> bool {
        !self.metrics.is_empty() || self.labels.is_some()
    }
}

/// The outputs of a build for each sample of a batch, or `None` if they cannot be told.
pub(crate) type BatchOutputs = Option<Vec<Vec<Tensor>>>;

/// Some samples of some data, with the metrics that are bound to the model's outputs. A clone is cheap.
#[derive(Clone)]
pub(crate) struct TestSet {
    /// It has no samples yet.
    pub scorer: Scorer,
    /// Whether the user named the metrics. If not, they only serve the labels.
    pub decides: bool,
    /// The positions in the data of the samples that are scored.
    pub scored: Vec<usize>,
    /// The positions of those that are run on the NPU or its emulator.
    pub confirmed: Vec<usize>,
    data: Arc<Data>,
    specs: Arc<[TensorSpec]>,
    cpu: CpuReference,
    labels: Option<Labels>,
}

pub(crate) fn too_few(message: String) -> Error {
    let fix = "Pass more samples, of the kind that the model is for, with --input.";
    Error::bad_input(Code::TooFewSamples, message, fix)
}

/// The types that the outputs had on one sample.
pub(super) fn ports_of(outputs: &NamedTensors) -> Vec<Port> {
    let port = |(name, tensor): &(String, Tensor)| Port {
        name: name.clone(),
        ty: tensor.ty().clone(),
    };
    outputs.iter().map(port).collect()
}

/// What the model's outputs are. Only a run on a sample tells what the nodes on the CPU give.
pub(crate) fn task_of(toolchain: &Toolchain, model: &ImportedModel, dataset: &Dataset) -> Result<Task> {
    let task = Task::of(&model.whole);
    if model.whole.refusals.is_empty() {
        return Ok(task);
    }
    let values = model.cpu.load(toolchain, Vec::new())?(&dataset.get(0)?)?;
    Ok(task.with_outputs(ports_of(&values.outputs)))
}

impl TestSet {
    /// All samples of the data. It refuses metrics that do not fit the model, and labels that do not fit the data.
    pub fn new(toolchain: &Toolchain, model: &ImportedModel, data: Data, goal: Goal) -> Result<Self> {
        let specs = specs_of(model.whole.inputs());
        let dataset = data.open(&Events::silent(), &specs)?;
        let count = dataset.count();
        let task = task_of(toolchain, model, &dataset)?;
        drop(dataset);

        let decides = !goal.metrics.is_empty();
        let scorer = task.scorer(&if decides {
            goal.metrics.to_vec()
        } else {
            metric_for_labels(&task)
        })?;
        let set = Self {
            labels: goal.labels.map(|path| Labels::read(path, count, &scorer)).transpose()?,
            scorer,
            decides,
            scored: (0..count).collect(),
            confirmed: Vec::new(),
            data: Arc::new(data),
            specs: specs.into(),
            cpu: model.cpu.clone(),
        };
        set.check_count()?;
        Ok(set)
    }

    /// Fails if the samples are too few, whatever they hold.
    pub fn check_count(&self) -> Result<()> {
        match self.scorer.lack_with(self.scored.len()) {
            Some(message) if self.decides => Err(too_few(message)),
            _ => Ok(()),
        }
    }

    /// Picks at most `most` samples to confirm, evenly spaced, and reads them.
    pub fn confirm(&mut self, events: &Events, most: usize) -> Result<Vec<NamedTensors>> {
        let total = self.scored.len();
        let count = most.min(total);
        self.confirmed = (0..count)
            .map(|at| self.scored[(2 * at + 1) * total / (2 * count)])
            .collect();
        self.data
            .open(events, &self.specs)?
            .subset(self.confirmed.clone())
            .all()
    }

    /// The labels of the sample at this position in the data.
    pub(super) fn labels_of(&self, sample: usize) -> Option<Vec<i64>> {
        self.labels.as_ref().map(|labels| labels.of(sample))
    }

    /// Hands each sample that is scored to `keep`, with the outputs of the model on the CPU.
    pub fn run_float_model(
        &self,
        toolchain: &Toolchain,
        mut keep: impl FnMut(Vec<Tensor>, Vec<Tensor>) -> Result<()>,
    ) -> Result<()> {
        let dataset = self.data.open(&Events::silent(), &self.specs)?;
        let mut run_on_cpu = self.cpu.load(toolchain, Vec::new())?;
        for (done, &index) in self.scored.iter().enumerate() {
            toolchain.report(Event::Progress {
                done: done as u64,
                total: self.scored.len() as u64,
            });
            let sample = dataset.get(index)?;
            let expected = run_on_cpu(&sample)?.outputs;
            keep(tensors(sample), tensors(expected))?;
        }
        Ok(())
    }

    /// Scores what `run` gives for all samples against the model on the CPU. `None` if it gives up on any.
    pub fn score(
        &self,
        toolchain: &Toolchain,
        stage: &str,
        mut run: impl FnMut(&[NamedTensors]) -> Result<BatchOutputs>,
    ) -> Result<Option<Scorer>> {
        let dataset = self.data.open(&Events::silent(), &self.specs)?;
        let mut run_on_cpu = self.cpu.load(toolchain, Vec::new())?;
        let mut scorer = self.scorer.clone();
        let mut done = 0;
        toolchain.report(Event::Stage(stage));
        while done < self.scored.len() {
            toolchain.report(Event::Progress {
                done: done as u64,
                total: self.scored.len() as u64,
            });
            let mut inputs = Vec::new();
            let mut expected = Vec::new();
            let mut bytes = 0;
            for &index in self.scored[done..].iter().take(MOST_IN_BATCH) {
                let sample = dataset.get(index)?;
                let outputs = run_on_cpu(&sample)?.outputs;
                let sizes = sample
                    .iter()
                    .chain(&outputs)
                    .filter_map(|(_, tensor)| tensor.ty().bytes());
                bytes += sizes.sum::<usize>();
                inputs.push(sample);
                expected.push(tensors(outputs));
                if bytes >= BATCH_BYTES {
                    break;
                }
            }
            let Some(actual) = run(&inputs)? else { return Ok(None) };
            for (at, sample) in inputs.into_iter().enumerate() {
                scorer.add(ScoredSample {
                    inputs: &tensors(sample),
                    expected: &expected[at],
                    actual: &actual[at],
                    labels: self.labels_of(self.scored[done]).as_deref(),
                })?;
                done += 1;
            }
        }
        Ok(Some(scorer))
    }
}

/// Labels without a named metric are for the output that plainly has classes, or else for the top class.
fn metric_for_labels(task: &Task) -> Vec<Metric> {
    let has_classes = |metric: &Metric| matches!(metric.kind, MetricKind::Top1 | MetricKind::Masks);
    let plain = task.plain_metrics().into_iter().find(has_classes);
    vec![plain.unwrap_or_else(|| Metric::new(MetricKind::Top1))]
}
