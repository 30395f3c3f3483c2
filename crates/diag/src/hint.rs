//! The fixes that name an option of the command line, for the crates that know nothing of it.

use std::fmt;

/// A fix that involves an option. It becomes a sentence where a [`Finding`](crate::Finding) is made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hint {
    /// The node can run on the CPU. The text is another remedy, as a sentence without its full stop.
    OrRunOnCpu(&'static str),
    /// The model cannot be partitioned, but it can end before the node.
    StopBefore,
    /// A node is invalid, perhaps because of the shapes that were chosen.
    CheckShapes,
    /// These `SYMBOL=SIZE` assignments would fix an input's dynamic dimensions.
    SetDimensions(Vec<String>),
    /// This `INPUT=SIZES` assignment would fix an input's shape.
    SetShape(String),
    /// Sizes were given for a model that has nothing dynamic.
    OmitShapes,
    /// One symbol was given two sizes.
    OneSizePerSymbol,
    /// Quantization needs ranges.
    SupplyCalibration,
    /// Some tensors have no encoding.
    CalibrateTheRest,
    /// Saved encodings do not suit this build.
    CalibrateAgain,
    /// The precision contradicts saved encodings.
    OmitPrecision,
    /// The model computes its scales at run time.
    QuantizeTheFloatModel,
    /// A node cannot run in fixed point.
    KeepLayerInFp16,
    /// A pattern matches no layer.
    ListLayers,
    /// An output is quantized and has no encoding.
    DequantizeOutput,
    /// Generated inputs cannot verify a node.
    SupplyInputs,
    /// The graph transposes an image that the app may hold channels-last.
    PassChannelsLast,
    /// A convolution has narrow groups.
    TuneGroups,
    /// A language model's adapter was given in place of the model.
    PassAsAdapter,
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sentence = match self {
            Self::OrRunOnCpu(remedy) => return write!(f, "{remedy}, or leave it to the CPU with --allow-cpu."),
            Self::SetDimensions(assignments) => {
                let flags: Vec<_> = assignments
                    .iter()
                    .map(|text| format!("--dim {}", quoted(text)))
                    .collect();
                return write!(f, "Add {}, with the size you will use.", flags.join(" "));
            }
            Self::SetShape(assignment) => {
                return write!(f, "Add --shape {}, with the size you will use.", quoted(assignment));
            }
            Self::CheckShapes => {
                "Check any --shape and --dim, and whether the model's own runtime, such as ONNX Runtime or LiteRT, runs it."
            }
            Self::StopBefore => {
                "End the model before this step with --stop-at and take it in the app, or express it with other operators."
            }
            Self::PassAsAdapter => "Pass the model that it was trained on, and the adapter's PEFT folder to --adapter.",
            Self::OmitShapes => "Leave out --shape and --dim.",
            Self::OneSizePerSymbol => "Give each symbol one size in --shape and --dim.",
            Self::SupplyCalibration => {
                "Pass some dozens of typical inputs with --calibration: .npz or .npy files, images, or an \
                 input_list.txt. Or pass AIMET's encodings with --encodings."
            }
            Self::CalibrateTheRest => "To quantize them like the rest, add --calibration.",
            Self::CalibrateAgain => "Calibrate again with --calibration, without --encodings.",
            Self::OmitPrecision => "Leave out --precision, or calibrate again without --encodings.",
            Self::QuantizeTheFloatModel => {
                "The NPU needs fixed scales. Compile the float model with --precision and --calibration."
            }
            Self::KeepLayerInFp16 => {
                "Keep this node in fp16 with --layer-precision, or move it out of the model into the app."
            }
            Self::ListLayers => "Use a name that `hexlift verify --layers` shows. `*` matches anything.",
            Self::DequantizeOutput => {
                "End the model with DequantizeLinear. --quantized-io then returns the quantized values."
            }
            Self::SupplyInputs => {
                "Pass real inputs with --input, the most extreme among them. Or move this step into the app."
            }
            Self::PassChannelsLast => "If the app has it channels-last, say so with --image-input nhwc or nhwc-uint8.",
            Self::TuneGroups => "Use groups of 32 channels, or let --tune try it as a dense one.",
        };
        f.write_str(sentence)
    }
}

impl From<Hint> for String {
    fn from(hint: Hint) -> Self {
        hint.to_string()
    }
}

/// A `NAME=SIZES` assignment that can be pasted into a shell. Only the name comes from the model.
fn quoted(assignment: &str) -> String {
    let (name, sizes) = assignment.rsplit_once('=').unwrap_or((assignment, ""));
    let name = shlex::Quoter::new()
        .allow_nul(true)
        .quote(name)
        .expect("only NUL can be refused");
    format!("{name}={sizes}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_from_the_model_stays_one_word_in_a_shell() {
        let hint = Hint::SetDimensions(vec!["batch=1".to_owned(), "it's $(x) = y=N".to_owned()]).to_string();
        let flags = hint.strip_prefix("Add ").unwrap().split_once(", with").unwrap().0;
        assert_eq!(
            shlex::split(flags).unwrap(),
            ["--dim", "batch=1", "--dim", "it's $(x) = y=N"]
        );
    }
}
