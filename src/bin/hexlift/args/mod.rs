//! The command line.

mod chat;
mod decoding;
mod device;
mod examples;
mod llm;
mod quantize;
mod reshape;
mod runner;
mod tune;
mod values;

use std::{ffi::OsString, path::PathBuf};

use clap::{Arg, Args, CommandFactory, Id, Parser, Subcommand, builder::Resettable};
use clap_complete::Shell;
use hexlift::{ExactForm, ExecuTorch, TaskMetric, Tolerance};

pub use self::device::{Check, Deploy, Doctor, Remote, Selftest};
use self::quantize::{Images, Quantize, TextAndAudio};
use self::reshape::Reshape;
pub use self::runner::RunnerCommand;
use self::tune::Tune;
pub use self::values::parse_bytes;
use self::values::{
    Passed, parse_decibels, parse_dim, parse_exact, parse_image_input, parse_named_limit, parse_percent, parse_shape,
};
pub use self::{chat::Chat, llm::LlmCommand};

/// Compile ONNX, LiteRT and language models for the Snapdragon NPU, and verify them before they reach a device.
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUSES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

impl Cli {
    pub fn with_examples() -> clap::Command {
        examples::with_examples(Self::command(), &[])
    }
}

const EXIT_STATUSES: &str = "Exit status: 0 fine; 1 the answer is no; 2 wrong usage or unreadable input; 3 a crash.";

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Print the result, or the failure, as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The version or folder of QAIRT, Qualcomm's SDK, to use [default: $QNN_SDK_ROOT, or else the pinned version]
    #[arg(long, global = true, value_name = "VERSION|PATH")]
    pub sdk: Option<OsString>,
    /// Never download anything
    #[arg(long, global = true)]
    pub offline: bool,
    /// Show the graph as Qualcomm's compiler gets it, and the log of Qualcomm's libraries
    #[arg(short, long, global = true, overrides_with_all = ["quiet", "verbose"])]
    pub verbose: bool,
    /// Show no progress
    #[arg(short, long, global = true, overrides_with_all = ["quiet", "verbose"])]
    pub quiet: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Compile ONNX or LiteRT models for the NPU, and verify the result on the emulator
    Compile(Box<Compile>),
    /// Forecast a model's latency on a chip, and show the time of each layer
    #[command(mut_args = for_profile)]
    Profile(Box<Compile>),
    /// Run an artifact (a compiled model) on Qualcomm's emulator of the NPU, or on a device
    Run(Run),
    /// Keep an artifact loaded, and run it for the Python module
    #[command(hide = true)]
    Serve(Load),
    /// Compare an artifact on the emulator or a device with its model on the CPU
    Verify(Verify),
    /// Show what a file is, which SDK and chip it is for, and its inputs and outputs
    Inspect {
        /// A context binary, .pte, .tflite, ONNX model, DLC, Genie bundle or QNN library, or a folder, APK or AAR with any of them
        path: PathBuf,
        #[command(flatten)]
        sizes: Sizes,
    },
    /// Tell whether an artifact will load on a device or a chip, with given libraries
    Check(Check),
    /// Check an artifact, and put it on a device or in a folder with its libraries and a runner
    Deploy(Deploy),
    /// Build a language model for Genie, Qualcomm's runtime for them, and talk to it
    #[command(subcommand)]
    Llm(LlmCommand),
    /// Find the cause of a failure in any tool's log, or look up a code
    Explain {
        /// A log file, a QNN status code or its name, or the code of a finding [default: standard input]
        #[arg(value_name = "LOG|CODE")]
        log: Option<PathBuf>,
    },
    /// Test this computer, and a device, by using them
    Doctor(Doctor),
    /// Test every operator for a chip, to tell a broken setup from a bug
    Selftest(Selftest),
    /// Build the program that runs graphs on a device, and the library for apps
    #[command(subcommand)]
    Runner(RunnerCommand),
    /// Install, add, list and remove Qualcomm's SDKs
    #[command(subcommand)]
    Sdk(SdkCommand),
    /// Show or clear the cache of compiles
    #[command(subcommand)]
    Cache(CacheCommand),
    /// List the chips
    Socs,
    /// Print a script with which a shell completes hexlift's commands and flags
    Completions {
        /// The shell that is to load it
        #[arg(value_enum, ignore_case = true)]
        shell: Shell,
    },
}

#[derive(Args)]
pub struct Compile {
    /// The ONNX or .tflite models, or folders from the quantizer AIMET. Several become the graphs of one file
    #[arg(required = true, value_name = "MODEL")]
    pub models: Vec<PathBuf>,
    /// The chips, by part number or name: SM8650, "8 Gen 3". Each gets its own artifact
    #[arg(
        long,
        required_unless_present = "device",
        value_delimiter = ',',
        value_name = "SOC[,SOC...]"
    )]
    pub soc: Vec<String>,
    /// Take the chip from a device: adb, adb:SERIAL or ssh:HOST
    #[arg(long, conflicts_with = "soc")]
    pub device: Option<String>,
    /// The file to write: .bin for a context binary (the NPU's own format), .pte for ExecuTorch, .tflite for LiteRT, .onnx for ONNX Runtime [default: MODEL.bin, in the current folder]
    #[arg(short, long, value_name = "OUT")]
    pub output: Option<PathBuf>,
    /// The ExecuTorch release that is to load the .pte, from 1.0 on [default: the newest]
    #[arg(long, value_name = "VERSION")]
    pub executorch: Option<ExecuTorch>,
    /// Store weights that the models, or the sizes of one, have in common once
    #[arg(long)]
    pub share_weights: bool,
    /// Put the compiled graphs in a file beside the .onnx file, even if they fit inside
    #[arg(long)]
    pub no_embed: bool,
    #[command(flatten)]
    pub sizes: Sizes,
    /// The inputs to verify on: .npz, .npy, an image, a WAV file, a folder of those, or a .txt with lines of text or an input list. Give it once, or once for each model [default: some of the calibration data, or else generated]
    #[arg(long, value_name = "DATA")]
    pub input: Vec<PathBuf>,
    #[command(flatten)]
    pub comparison: Comparison,
    /// Compute these more exactly and slowly in every layer: any of silu,sigmoid,gelu,softmax; all; or none [default: only in the layers where verification needs it]
    #[arg(long, value_name = "FUNCTIONS", value_parser = parse_exact)]
    pub exact: Option<Box<[ExactForm]>>,
    /// In an .onnx output, leave to the CPU the nodes that the NPU cannot run
    #[arg(long)]
    pub allow_cpu: bool,
    /// Do not compare the result with the CPU's
    #[arg(long)]
    pub no_verify: bool,
    /// Compile from scratch, and keep nothing in the cache
    #[arg(long)]
    pub no_cache: bool,
    /// Write a page on the result: errors by layer, the forecast, the time by layer, memory traffic, advice
    #[arg(long, value_name = "FILE.html")]
    pub report: Option<PathBuf>,
    /// Let the app pass images as nhwc, nhwc-uint8 or nchw-uint8. In 8 bits the graph applies --mean and --std
    #[arg(long, value_name = "[NAME=]FORM", value_parser = parse_image_input)]
    pub image_input: Vec<(Option<String>, Passed)>,
    #[command(flatten)]
    pub reshape: Reshape,
    #[command(flatten)]
    pub tune: Tune,
    #[command(flatten)]
    pub quantize: Quantize,
    #[command(flatten)]
    pub images: Images,
    #[command(flatten)]
    pub text_and_audio: TextAndAudio,
    #[command(flatten)]
    pub debugging: Debugging,
}

/// `profile` takes the flags of `compile`, of which a few mean something else to it.
fn for_profile(arg: Arg) -> Arg {
    let for_device = |arg: Arg| {
        arg.requires(Resettable::<Id>::Reset)
            .requires("device")
            .help_heading(None)
    };
    match arg.get_id().as_str() {
        "models" => arg.help("The ONNX or .tflite model, or an .aimet folder"),
        "soc" => arg
            .value_name("SOC")
            .help("The chip, by part number or name: SM8650, \"8 Gen 3\""),
        "device" => arg
            .conflicts_with(Resettable::<Id>::Reset)
            .help("Measure the latency and the layers on a device: adb, adb:SERIAL or ssh:HOST"),
        "output" => arg.help("Keep the artifact, as `compile` writes it [default: it is not kept]"),
        "libs" => for_device(arg).help("For --device: Qualcomm's libraries, as `run` takes them"),
        "runner" => for_device(arg).help("For --device: hexlift's runner"),
        _ => arg,
    }
}

#[derive(Args)]
#[command(next_help_heading = "Debugging the compiler")]
pub struct Debugging {
    /// Print the graph after this pass, on standard error; may be repeated
    #[arg(long, value_name = "PASS", value_delimiter = ',')]
    pub dump_after: Vec<String>,
    /// Switch off a rewrite rule, the workaround of an erratum (a fault of Qualcomm's compiler), or `repair`; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub disable_rule: Vec<String>,
}

#[derive(Args)]
pub struct Sizes {
    /// Fix the shape of an input; may be repeated
    #[arg(long, value_name = "NAME=1,3,224,224", value_parser = parse_shape)]
    pub shape: Vec<(String, Vec<usize>)>,
    /// Fix a dynamic dimension in every input. With several sizes, compile makes a graph for each; may be repeated
    #[arg(long, value_name = "SYMBOL=16[,64...]", value_parser = parse_dim)]
    pub dim: Vec<(String, Vec<usize>)>,
}

#[derive(Args)]
pub struct Comparison {
    /// Judge the task, against the float model: top1, cosine, boxes, masks or psnr. OUTPUT:NAME picks an output; may be repeated [default limits: 0.97, 0.99, 0.9, 0.9, 30]
    #[arg(long, value_name = "NAME[=LIMIT]")]
    pub metric: Vec<TaskMetric>,
    /// A metric that the calling program computes, over standard output and input
    #[arg(long, value_name = "NAME=LIMIT", value_parser = parse_named_limit, requires = "json", hide = true)]
    pub metric_pipe: Vec<(String, f64)>,
    /// The true class of each sample, as lines of text or an .npy, to give the accuracy before and after
    #[arg(long, value_name = "FILE")]
    pub labels: Option<PathBuf>,
    /// The largest error that passes, as a percentage of the range of each part of an output [default: 2 in fp16]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    tolerance: Option<f64>,
    /// The least signal-to-noise ratio that passes [default: 18 for w8a16, 12 for w8a8 and 4 bits]
    #[arg(long, value_name = "DB", value_parser = parse_decibels, allow_negative_numbers = true)]
    min_snr: Option<f64>,
    /// The percentage of an integer or boolean output that may differ [default: 0 in fp16, 1 to 10 in fixed point]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    allow_mismatches: Option<f64>,
}

impl Comparison {
    pub fn tolerance(&self) -> Tolerance {
        let mut tolerance = Tolerance::default();
        tolerance.error = self.tolerance;
        tolerance.snr_db = self.min_snr;
        tolerance.mismatches = self.allow_mismatches;
        tolerance
    }
}

#[derive(Args)]
pub struct Run {
    /// The inputs: .npz keyed by input name, .npy, an image, a WAV file, a folder of those, or a .txt with lines of text or an input list
    #[arg(long, value_name = "DATA")]
    pub input: PathBuf,
    /// The file for the outputs. Several samples are stacked along a new first axis
    #[arg(short, long, value_name = "OUT.npz")]
    pub output: PathBuf,
    #[command(flatten)]
    pub load: Load,
}

// What `run` shares with `serve`, and so with `hexlift.load` in Python.
#[derive(Args)]
pub struct Load {
    /// A compiled model from any tool: a context binary (.bin), a .pte, an .onnx with EPContext nodes, or a DLC
    pub artifact: PathBuf,
    /// The graph or method to run, if there are several [default: forward]
    #[arg(long, value_name = "NAME")]
    pub graph: Option<String>,
    #[command(flatten)]
    pub remote: Remote,
    #[command(flatten)]
    pub images: Images,
    #[command(flatten)]
    pub text_and_audio: TextAndAudio,
}

#[derive(Args)]
pub struct Verify {
    /// A compiled model from any tool: a context binary (.bin), a .pte, an .onnx with EPContext nodes, or a DLC
    pub artifact: PathBuf,
    /// The ONNX or .tflite model that it should agree with
    #[arg(long, value_name = "MODEL")]
    pub against: PathBuf,
    /// The inputs to verify on: .npz, .npy, an image, a WAV file, a folder of those, or a .txt with lines of text or an input list [default: generated]
    #[arg(long, value_name = "DATA")]
    pub input: Option<PathBuf>,
    #[command(flatten)]
    pub comparison: Comparison,
    /// Compare the inner tensors too, and name the first layer whose error is over the limit
    #[arg(long)]
    pub layers: bool,
    /// The least signal-to-noise ratio of a layer, by its own error alone [default: 35 in fp16, 10 to 30 in fixed point]
    #[arg(long, value_name = "DB", value_parser = parse_decibels, requires = "layers")]
    pub min_layer_snr: Option<f64>,
    /// The graph or method to run, if there are several [default: forward]
    #[arg(long, value_name = "NAME")]
    pub graph: Option<String>,
    #[command(flatten)]
    pub remote: Remote,
    #[command(flatten)]
    pub images: Images,
    #[command(flatten)]
    pub text_and_audio: TextAndAudio,
}

#[derive(Subcommand)]
pub enum SdkCommand {
    /// Download a QAIRT version, and ONNX Runtime as the CPU reference
    Install {
        /// Such as 2.48 [default: the one that other commands would use]
        #[arg(value_name = "VERSION")]
        release: Option<String>,
    },
    /// Make your own QAIRT folder known by its version, or install a pinned wheel or Android's qnn-runtime AAR
    Add {
        /// The folder, or the .whl or .aar file
        path: PathBuf,
    },
    /// List the SDKs that are installed, and those that can be
    List,
    /// Delete an installed SDK, or forget an added folder
    Remove {
        /// Such as 2.48
        #[arg(value_name = "VERSION")]
        release: String,
    },
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Show where it is and how much it holds. HEXLIFT_CACHE_SIZE bounds it [default: 5GB]
    Show,
    /// Remove all that it holds
    Clear,
}
