//! Checks that Genie, which orders parts by the names of their graphs, will run them in the model's order.

use hexlift_diag::{Code, Finding, Severity};
use hexlift_llm::is_hidden_state;
use hexlift_target::SdkVersion;

use crate::artifact::GraphReport;

/// From this version on Genie orders `_2_of_12` and `_10_of_12` by their numbers. Earlier ones compare them as text.
const SORTS_NUMBERS: SdkVersion = SdkVersion::new(2, 50, 0);

/// A graph's name that ends as in `_2_of_3`.
pub(super) struct PartName<'a> {
    /// What comes before the number. The graphs that run one after another share it.
    prefix: &'a str,
    pub number: usize,
    pub count: usize,
}

impl<'a> PartName<'a> {
    pub fn of(graph: &'a GraphReport) -> Option<Self> {
        let (rest, count) = graph.name.rsplit_once("_of_")?;
        let prefix = rest.trim_end_matches(|c: char| c.is_ascii_digit());
        Some(Self {
            prefix,
            number: rest[prefix.len()..].parse().ok()?,
            count: count.parse().ok()?,
        })
    }
}

/// `genie` is the oldest version that may run the graphs, if that is known.
pub(super) fn problem(graphs: &[&GraphReport], genie: Option<SdkVersion>) -> Option<Finding> {
    let mut unpadded = None;
    for &later in graphs {
        let writers = writers_for(later, graphs);
        let is_reached = |writer: &&GraphReport| writer.name < later.name || is_numbered_before(writer, later);
        if !writers.is_empty() && !writers.iter().any(is_reached) {
            let message = format!(
                "Genie orders parts by name, and would run `{}` before `{}`, whose output it reads",
                later.name, writers[0].name
            );
            let fix = "End the graphs' names in the model's order, as in `_01_of_12`, and build again.";
            return Some(Finding::error(Code::ArtifactInconsistent, message, fix));
        }
        if let Some(earlier) = graphs
            .iter()
            .find(|other| is_numbered_before(other, later) && other.name > later.name)
        {
            unpadded.get_or_insert_with(|| unpadded_number(earlier, later, genie));
        }
    }
    unpadded
}

fn unpadded_number(earlier: &GraphReport, later: &GraphReport, genie: Option<SdkVersion>) -> Finding {
    let message = format!(
        "Genie before {SORTS_NUMBERS} sorts names as text, and so runs the parts in the wrong order: `{}` before `{}`",
        later.name, earlier.name
    );
    let fix = "Pad the numbers in the graphs' names with zeros, as in `_01_of_12`. `hexlift llm build` does.";
    let is_safe = genie.is_some_and(|version| version >= SORTS_NUMBERS);
    let severity = if is_safe { Severity::Warning } else { Severity::Error };
    Finding::error(Code::ArtifactInconsistent, message, fix).with_severity(severity)
}

fn is_numbered_before(first: &GraphReport, second: &GraphReport) -> bool {
    let (Some(first), Some(second)) = (PartName::of(first), PartName::of(second)) else {
        return false;
    };
    first.prefix == second.prefix && first.number < second.number
}

/// The graphs that give the hidden state which `reader` takes: one for each length of context.
fn writers_for<'a>(reader: &GraphReport, graphs: &[&'a GraphReport]) -> Vec<&'a GraphReport> {
    let mut writers = Vec::new();
    for input in reader.inputs.iter().filter(|input| is_hidden_state(&input.name)) {
        for &graph in graphs {
            if graph
                .outputs
                .iter()
                .any(|output| output.name == input.name && output.shape == input.shape)
            {
                writers.push(graph);
            }
        }
    }
    writers
}
