//! Binds metrics to a model's outputs.

use std::sync::Arc;

use hexlift_diag::{Code, Error, Result};
use hexlift_ir::{Imported, Port};
use hexlift_tensor::Tensor;

use super::{
    Metric, MetricKind, Scorer,
    boxes::Layout,
    classes::Classes,
    outputs::Output,
    scorer::Measure,
    signals::{Peak, embedding_length},
};

/// What a model's graph says of its outputs. A clone is cheap, and holds no weights.
#[derive(Clone, Debug)]
pub struct Task {
    pub(super) inputs: Arc<[String]>,
    pub(super) outputs: Arc<[Output]>,
    takes_image: bool,
}

impl Task {
    /// If nodes were refused, the graph's outputs are not the model's, and [`Self::with_outputs`] has to follow.
    pub fn of(model: &Imported) -> Self {
        let inputs = model.inputs();
        Self {
            takes_image: inputs.iter().any(|port| port.ty.rank() == 4),
            inputs: inputs.into_iter().map(|port| port.name).collect(),
            outputs: Output::all_of(model).into(),
        }
    }

    /// The same task with the outputs that a run of the model gave, some of which the graph may not know.
    #[must_use]
    pub fn with_outputs(&self, ports: Vec<Port>) -> Self {
        let describe = |port: Port| {
            let is_same = |known: &&Output| known.name == port.name && known.shape == port.ty.shape;
            let known = self.outputs.iter().find(is_same).cloned();
            known.unwrap_or_else(|| Output::unknown(port))
        };
        Self {
            outputs: ports.into_iter().map(describe).collect(),
            ..self.clone()
        }
    }

    /// For each element of an output, whether it counts on this sample. `None` if none is at a padded position.
    pub fn counted(&self, output: &str, inputs: &[Tensor]) -> Option<Vec<bool>> {
        self.outputs
            .iter()
            .find(|known| known.name == output)?
            .padding
            .counted(inputs)
    }

    /// The metrics that the outputs plainly call for, each with its output and its default limit.
    pub fn plain_metrics(&self) -> Vec<Metric> {
        let metric = |kind, output: &Output| Metric {
            output: Some(output.name.clone()),
            ..Metric::new(kind)
        };
        let mut metrics = Vec::new();
        let mut taken = Vec::new();
        if let Some(layout) = Layout::find(&self.outputs, None)
            && (layout.is_plain(&self.outputs) || (self.takes_image && layout.is_list(&self.outputs)))
        {
            taken = layout.outputs();
            metrics.push(metric(MetricKind::Boxes, &self.outputs[taken[0]]));
        }
        for (index, output) in self.outputs.iter().enumerate() {
            if !taken.contains(&index)
                && let Some(kind) = output.plain_kind(self.takes_image)
                && self.measure(kind, index).is_some()
            {
                metrics.push(metric(kind, output));
            }
        }
        metrics
    }

    /// A scorer with no samples yet. It refuses a metric that fits no output.
    pub fn scorer(&self, metrics: &[Metric]) -> Result<Scorer> {
        let mut scorer = Scorer::new(self.clone());
        for metric in metrics {
            let measures = self.measures(metric)?;
            if measures.is_empty() {
                return Err(self.misfit(metric));
            }
            for measure in measures {
                scorer.bind(metric, measure);
            }
        }
        Ok(scorer)
    }

    /// A metric applies to the output that it names, or else to those that are plainly of its kind, or else to all
    /// that it fits.
    fn measures(&self, metric: &Metric) -> Result<Vec<Measure>> {
        if let Some(function) = &metric.function {
            return Ok(vec![Measure::Function(function.clone())]);
        }
        if let Some(name) = &metric.output {
            let Some(index) = self.outputs.iter().position(|output| output.name == *name) else {
                let message = format!("the metric {} names `{name}`, which is no output", metric.name());
                let fix = format!("Name one of: {}.", describe(self.outputs.iter()));
                return Err(Error::bad_input(Code::MetricMismatch, message, fix));
            };
            return Ok(Vec::from_iter(self.measure(metric.kind, index)));
        }
        if metric.kind == MetricKind::Boxes {
            return Ok(Vec::from_iter(Layout::find(&self.outputs, None).map(Measure::Boxes)));
        }
        let mut fitting: Vec<usize> = (0..self.outputs.len()).collect();
        fitting.retain(|&index| self.measure(metric.kind, index).is_some());
        let is_plain = |index: &usize| self.outputs[*index].plain_kind(self.takes_image) == Some(metric.kind);
        if fitting.iter().any(is_plain) {
            fitting.retain(is_plain);
        }
        Ok(fitting
            .into_iter()
            .filter_map(|index| self.measure(metric.kind, index))
            .collect())
    }

    fn measure(&self, kind: MetricKind, index: usize) -> Option<Measure> {
        let output = &self.outputs[index];
        Some(match kind {
            MetricKind::Top1 => Measure::TopClass(index, Classes::of_top_class(output)?),
            MetricKind::Masks => Measure::Masks(index, Classes::of_pixels(output)?),
            MetricKind::Cosine => Measure::Cosine(index, embedding_length(output)?),
            MetricKind::Psnr if output.is_float || output.rank() >= 3 => Measure::Psnr(index, Peak::default()),
            MetricKind::Boxes => Measure::Boxes(Layout::find(&self.outputs, Some(index))?),
            MetricKind::Psnr | MetricKind::Custom => return None,
        })
    }

    fn misfit(&self, metric: &Metric) -> Error {
        let needs = match metric.kind {
            MetricKind::Top1 => "scores of two or more classes along the last of up to three axes, or integer classes",
            MetricKind::Cosine => "float vectors of two or more numbers",
            MetricKind::Boxes => "boxes of four coordinates with their scores, in one output or in several",
            MetricKind::Masks => "scores or classes for each pixel, in three or four axes",
            MetricKind::Psnr => "floats, or an image",
            MetricKind::Custom => "its function",
        };
        let tried = self
            .outputs
            .iter()
            .filter(|output| metric.output.as_ref().is_none_or(|name| *name == output.name));
        let message = format!(
            "the metric {} does not fit {}: it needs {needs}",
            metric.name(),
            describe(tried)
        );
        let mut kinds: Vec<_> = self.plain_metrics().iter().map(|metric| metric.kind).collect();
        kinds.dedup();
        if kinds.is_empty() {
            kinds = MetricKind::BUILT_IN.to_vec();
            kinds.retain(|&kind| (0..self.outputs.len()).any(|index| self.measure(kind, index).is_some()));
        }
        let fix = match Vec::from_iter(kinds.into_iter().map(MetricKind::name)).join(" or ") {
            names if names.is_empty() => "Name no metric for this model.".to_owned(),
            names => format!("Choose {names}."),
        };
        Error::bad_input(Code::MetricMismatch, message, fix)
    }
}

fn describe<'a>(outputs: impl Iterator<Item = &'a Output>) -> String {
    Vec::from_iter(outputs.map(|output| format!("`{}` {:?}", output.name, output.shape))).join(", ")
}
