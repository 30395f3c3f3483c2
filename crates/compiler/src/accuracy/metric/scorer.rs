//! Scores samples one at a time.

use hexlift_diag::{Code, Error, Result};
use hexlift_tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::{
    FunctionSample, Metric, MetricFunction, MetricKind, Task,
    boxes::{CONFIDENCE, Layout},
    classes::{Classes, agreement, overlap},
    outputs::Output,
    signals::{Peak, cosine},
    tally::{Share, Tally},
};

/// Agreement on fewer top classes than this says next to nothing.
const FEWEST_CLASSES: f64 = 10.0;

/// One sample, with the tensors in the model's order.
#[derive(Clone, Copy)]
pub struct ScoredSample<'a> {
    /// The inputs, which tell what is padding.
    pub inputs: &'a [Tensor],
    /// The float model's outputs.
    pub expected: &'a [Tensor],
    /// The build's outputs.
    pub actual: &'a [Tensor],
    /// The true classes, [`Scorer::labels_per_sample`] of them. A negative one does not count.
    pub labels: Option<&'a [i64]>,
}

/// The value of a metric over the samples so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    /// The metric's name.
    pub name: String,
    /// What it measures.
    pub kind: MetricKind,
    /// The output that it measures, or the first of them.
    pub output: String,
    /// All outputs that it measures.
    pub outputs: Vec<String>,
    /// The value. More is better.
    pub value: f64,
    /// The least value that passes.
    pub limit: f64,
    /// The number of samples.
    pub samples: usize,
    /// Whether the value reaches the limit, on enough samples to tell.
    pub passed: bool,
    /// The range that holds the value over all such data, with a confidence of 95%. One sample may give none.
    pub interval: Option<[f64; 2]>,
    /// How many top classes or detections were compared, if the value is a share of those.
    pub compared: Option<f64>,
    /// The same measure against the labels, if there are any.
    pub accuracy: Option<LabelledScore>,
}

/// How well both sides agree with the labels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LabelledScore {
    /// The float model's score.
    pub before: f64,
    /// The build's score.
    pub after: f64,
}

impl Score {
    /// Why the samples are too few to tell anything, if they are.
    pub fn lack(&self) -> Option<String> {
        let Self {
            name, output, samples, ..
        } = self;
        let compared = self.compared.unwrap_or(*samples as f64);
        let reason = match self.kind {
            MetricKind::Top1 if compared < FEWEST_CLASSES => {
                format!("{samples} sample(s) give {compared} top class(es), and it needs at least {FEWEST_CLASSES}")
            }
            MetricKind::Boxes if compared == 0.0 => {
                format!("in {samples} sample(s), nothing is detected with a score of {CONFIDENCE} or more")
            }
            _ if *samples == 0 => "there are none".to_owned(),
            _ => return None,
        };
        Some(format!("too few samples to tell {name} of `{output}`: {reason}"))
    }

    /// Whether the whole interval lies on one side of the limit.
    pub fn is_certain(&self) -> bool {
        self.interval
            .is_some_and(|[low, high]| low >= self.limit || high < self.limit)
    }

    /// The error as a multiple of what the limit allows, so at most 1 if the value reaches it. It grows about as the
    /// amplitude of the noise does, which lets a search compare metrics and interpolate.
    pub fn over_limit(&self) -> f64 {
        let of_perfect = (1.0 - self.value).max(0.0) / (1.0 - self.limit).max(f64::EPSILON);
        match self.kind {
            MetricKind::Psnr => 10_f64.powf((self.limit - self.value) / 20.0),
            MetricKind::Cosine => of_perfect.sqrt(),
            MetricKind::Custom => ((self.limit - self.value) / self.limit.abs().max(1e-9)).min(50.0).exp(),
            _ => of_perfect,
        }
    }
}

/// How a metric reads the outputs. The number is the position of its output.
#[derive(Clone, Debug)]
pub(super) enum Measure {
    TopClass(usize, Classes),
    Masks(usize, Classes),
    /// The embeddings have this length.
    Cosine(usize, usize),
    Psnr(usize, Peak),
    Boxes(Layout),
    Function(MetricFunction),
}

/// A metric with its outputs and its sums.
#[derive(Clone, Debug)]
struct Bound {
    metric: Metric,
    measure: Measure,
    tally: Tally,
    /// Of the detections that count only if no sample has a confident one.
    faint: Tally,
    /// Against the labels.
    before: Tally,
    after: Tally,
}

/// The running scores of some metrics, in constant memory. Clone an empty one for each build.
#[derive(Clone, Debug)]
pub struct Scorer {
    task: Task,
    bound: Vec<Bound>,
    samples: usize,
}

impl Scorer {
    pub(super) fn new(task: Task) -> Self {
        Self {
            task,
            bound: Vec::new(),
            samples: 0,
        }
    }

    pub(super) fn bind(&mut self, metric: &Metric, measure: Measure) {
        self.bound.push(Bound {
            metric: metric.clone(),
            measure,
            tally: Tally::default(),
            faint: Tally::default(),
            before: Tally::default(),
            after: Tally::default(),
        });
    }

    /// How many labels a sample takes: one for each class that the first metric of classes compares. `None` if there
    /// is no such metric.
    pub fn labels_per_sample(&self) -> Option<usize> {
        let (output, classes) = self.bound.iter().find_map(Bound::classes)?;
        Some(classes.places(&self.task.outputs[output]))
    }

    /// How many classes the labels are of, if the output says.
    pub fn class_count(&self) -> Option<usize> {
        self.bound.iter().find_map(Bound::classes)?.1.count()
    }

    /// What [`Score::lack`] will say after this many samples, as far as their number alone tells.
    pub fn lack_with(&self, samples: usize) -> Option<String> {
        self.bound.iter().find_map(|bound| {
            let mut score = bound.score(&self.task.outputs, samples);
            let places = bound
                .classes()
                .map(|(output, classes)| classes.places(&self.task.outputs[output]));
            score.compared = places.map(|places| (places * samples) as f64);
            score.lack()
        })
    }

    /// Adds a sample. It fails if the float model's values show that a metric does not fit, or if a function fails.
    pub fn add(&mut self, sample: ScoredSample) -> Result<()> {
        let outputs = &self.task.outputs;
        if sample.expected.len() != outputs.len() || sample.actual.len() != outputs.len() {
            return Err(Error::internal("a sample to score has other outputs than the model"));
        }
        let mut expected = Vec::new();
        let mut actual = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let float = output.dequantized(&sample.expected[index]);
            let own = output.dequantized(&sample.actual[index]);
            // A binary has only ranks 1 to 5.
            let is_same_size = own.ty().elements() == float.ty().elements();
            actual.push(if is_same_size { own.reshape(float.shape()) } else { own });
            expected.push(float);
        }
        let mut sample = ScoredSample {
            expected: &expected,
            actual: &actual,
            ..sample
        };
        for bound in &mut self.bound {
            bound.add(&self.task, sample)?;
            // The labels are those of the first output that has classes.
            if bound.classes().is_some() {
                sample.labels = None;
            }
        }
        self.samples += 1;
        Ok(())
    }

    /// One for each metric and each output that it applies to.
    pub fn scores(&self) -> Vec<Score> {
        self.bound
            .iter()
            .map(|bound| bound.score(&self.task.outputs, self.samples))
            .collect()
    }

    /// Whether all scores pass.
    pub fn passes(&self) -> bool {
        self.scores().iter().all(|score| score.passed)
    }
}

impl Bound {
    fn classes(&self) -> Option<(usize, Classes)> {
        match self.measure {
            Measure::TopClass(output, classes) | Measure::Masks(output, classes) => Some((output, classes)),
            _ => None,
        }
    }

    fn outputs(&self, count: usize) -> Vec<usize> {
        match &self.measure {
            Measure::TopClass(output, _)
            | Measure::Masks(output, _)
            | Measure::Cosine(output, _)
            | Measure::Psnr(output, _) => vec![*output],
            Measure::Boxes(layout) => layout.outputs(),
            Measure::Function(_) => (0..count).collect(),
        }
    }

    fn add(&mut self, task: &Task, sample: ScoredSample) -> Result<()> {
        let index = self.outputs(task.outputs.len())[0];
        let output = &task.outputs[index];
        let actual = &sample.actual[index];
        let expected = &sample.expected[index];
        let misfit = |reason: &str| {
            let message = format!(
                "the metric {} does not fit `{}`: {reason}",
                self.metric.name(),
                output.name
            );
            Error::bad_input(
                Code::MetricMismatch,
                message,
                "Choose another metric, or name another output.",
            )
        };
        let counted = output.padding.counted(sample.inputs);
        let counted = counted.as_deref();
        let share = match &mut self.measure {
            Measure::Boxes(layout) => {
                let matches = layout.score(sample.actual, sample.expected).map_err(misfit)?;
                self.faint.add(matches.faint);
                matches.confident
            }
            Measure::Function(function) => call(function, task, sample)?,
            _ if actual.shape() != output.shape || expected.shape() != output.shape => {
                return Err(misfit("its size depends on the data"));
            }
            Measure::Cosine(_, length) => cosine(&actual.floats(), &expected.floats(), *length, counted),
            Measure::Psnr(_, peak) => peak.add(&actual.floats(), &expected.floats(), counted),
            Measure::TopClass(_, classes) | Measure::Masks(_, classes) => {
                let compare = if self.metric.kind == MetricKind::Top1 {
                    agreement
                } else {
                    overlap
                };
                let [actual, expected] = [actual, expected].map(|result| classes.read(result, expected, counted));
                if let Some(labels) = sample.labels {
                    let labels: Vec<_> = labels.iter().map(|&label| (label >= 0).then_some(label)).collect();
                    self.before.add(compare(&expected, &labels));
                    self.after.add(compare(&actual, &labels));
                }
                compare(&actual, &expected)
            }
        };
        self.tally.add(share);
        Ok(())
    }

    fn score(&self, outputs: &[Output], samples: usize) -> Score {
        let tally = if self.tally.weight() > 0.0 {
            &self.tally
        } else {
            &self.faint
        };
        let is_share = matches!(self.measure, Measure::TopClass(..) | Measure::Boxes(_));
        let (value, interval) = match &self.measure {
            _ if is_share => (tally.mean(), tally.interval_of_share()),
            Measure::Psnr(_, peak) => (
                peak.decibels(tally.mean()),
                tally
                    .interval()
                    .map(|[least, most]| [peak.decibels(most), peak.decibels(least)]),
            ),
            Measure::Function(_) => (tally.mean(), tally.interval()),
            _ => (
                tally.mean(),
                tally.interval().map(|ends| ends.map(|end| end.clamp(-1.0, 1.0))),
            ),
        };
        let names: Vec<String> = self
            .outputs(outputs.len())
            .into_iter()
            .map(|index| outputs[index].name.clone())
            .collect();
        let mut score = Score {
            name: self.metric.name().to_owned(),
            kind: self.metric.kind,
            output: names[0].clone(),
            outputs: names,
            value,
            limit: self.metric.least(),
            samples,
            passed: false,
            interval,
            compared: is_share.then(|| tally.weight()),
            accuracy: (self.before.weight() > 0.0).then(|| LabelledScore {
                before: self.before.mean(),
                after: self.after.mean(),
            }),
        };
        score.passed = value >= score.limit && score.lack().is_none();
        score
    }
}

fn call(function: &MetricFunction, task: &Task, sample: ScoredSample) -> Result<Share> {
    let named_outputs = |tensors: &[Tensor]| {
        let names = task.outputs.iter().map(|output| output.name.clone());
        names.zip(tensors.iter().cloned()).collect()
    };
    let value = function.call(&FunctionSample {
        inputs: task.inputs.iter().cloned().zip(sample.inputs.iter().cloned()).collect(),
        expected: named_outputs(sample.expected),
        actual: named_outputs(sample.actual),
    })?;
    if !value.is_finite() {
        let message = format!("the metric `{}` gave {value} for a sample", function.name());
        return Err(Error::bad_input(
            Code::MetricFailed,
            message,
            "Make it return a finite number.",
        ));
    }
    Ok(Share::one(value))
}
