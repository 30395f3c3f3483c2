//! Optimizes, quantizes and lowers hexlift's graph for the Snapdragon NPU. It is plain Rust, and runs no vendor code.
//!
//! Each stage is a type. [`optimize`] runs the passes over an [`Imported`](hexlift_ir::Imported) model. The
//! [`Optimized`] graph becomes a [`Program`] once each tensor has a number format: fp16 throughout, or what a
//! [`Quantizer`] chooses. A program lowers to a [`Plan`], the calls to make to Qualcomm's compiler.
//!
//! ```
//! use hexlift_compiler::{PassOptions, optimize};
//! use hexlift_ir::Graph;
//! use hexlift_tensor::{DType, TensorType};
//!
//! let mut g = Graph::default();
//! let x = g.add_model_input("x", TensorType::new(DType::Float32, [1, 8]))?;
//! let weights = g.table(DType::Float32, &[8, 4], |at| at as f64 / 32.0)?;
//! let bias = g.table(DType::Float32, &[4], |at| at as f64)?;
//! let product = g.matmul(x, weights)?;
//! let y = g.add(product, bias)?;
//! g.add_output("y", y);
//!
//! let plan = optimize(&g.into(), &PassOptions::default()).in_fp16().lower();
//! let operators: Vec<_> = plan.nodes.iter().map(|node| node.op_type.as_str()).collect();
//! assert_eq!(operators, ["Cast", "FullyConnected", "Cast"]);
//! # Ok::<(), hexlift_diag::Error>(())
//! ```

#![forbid(unsafe_code)]

mod accuracy;
mod encodings;
mod excerpt;
mod hazards;
mod htp;
mod images;
mod passes;
mod pipeline;
mod precision;
mod probe;
mod program;
mod quantize;
mod rewrite;
mod scheme;
mod simulation;
mod survey;

pub use crate::{
    accuracy::{
        Closeness, Deviation, Noise, Padding, PartSummary, Parts,
        metric::{
            FunctionSample, LabelledScore, Metric, MetricFunction, MetricKind, Score, ScoredSample, Scorer, Task,
        },
    },
    encodings::Encodings,
    excerpt::{Excerpt, ExcerptNode},
    hazards::Hazards,
    htp::{
        errata::{Erratum, errata},
        plan::{self, Plan},
    },
    images::with_image_inputs,
    pipeline::{PASSES, Pass, Phase, rewrite_names},
    precision::Precision,
    probe::{Drift, LayerError, Probe},
    program::{Optimized, Program, optimize},
    quantize::{BlockSize, QuantizeSettings, QuantizeSetup, Quantized, Quantizer, RangeMethod, Rounding, Rung, Sample},
    rewrite::{
        Affected, Choice, Decisions, Dump, ExactForm, ForcedChoices, Numerics, PassOptions, RecordedChoices, Remedy,
        Repairs, SkippedRule, Target,
    },
    survey::Advice,
};
