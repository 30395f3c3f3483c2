//! Each operator against LiteRT: on the CPU, and then on the emulator in fp16 and in fixed point.

use hexlift::{CompileOptions, Data, NamedTensors, Soc};
use hexlift_frontend::tflite::supported_operators;
use hexlift_tensor::{DType, Tensor};
use hexlift_tflite::{Level, Model, Sparsity};

use super::{
    builder::Builder,
    quantizer::quantized,
    reference::{differences, folder_with, import, is_close, read_npz, tensors},
};
use crate::{stock::python, support::session};

/// The cases that are also quantized to at least this many bits.
pub fn cases(bits: u32) -> impl Iterator<Item = &'static str> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/litert/cases.txt");
    let lines = fs_err::read_to_string(path).unwrap().leak().lines();
    lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .filter_map(move |line| {
            let marked = line
                .split_once(' ')
                .and_then(|(mark, rest)| Some((mark.parse().ok()?, rest)));
            let (most_bits, case) = marked.unwrap_or((0, line));
            (most_bits >= bits).then_some(case)
        })
}

/// The operators that call subgraphs, and sparse weights, which no line of text describes.
pub fn beyond_the_cases() -> (Model, NamedTensors) {
    let mut main = Builder::of([
        "STABLEHLO_COMPOSITE x:2,3 name=odml.test decomposition_subgraph_index=1 -> f32:2,3",
        "IF b:1 x:2,3 then_subgraph_index=1 else_subgraph_index=2 -> f32:2,3",
        "WHILE 0 x:2,3 cond_subgraph_index=3 body_subgraph_index=4 -> i32 f32:2,3",
        "DENSIFY w:3,4 | FULLY_CONNECTED x:2,8 $ _",
    ]);
    // The counter is a constant.
    main.subgraph.outputs.remove(2);
    // Three blocks of 2 by 2, in a matrix of 4 by 8.
    let sparse = main.subgraph.operators[3].inputs[0].unwrap();
    let positions = |numbers: &[i64]| Tensor::from_integers(DType::Int32, &[numbers.len()], numbers.to_vec());
    let rows = Level::Compressed {
        segments: positions(&[0, 2, 3]),
        indices: positions(&[0, 3, 1]),
    };
    main.subgraph.tensors[sparse].shape = vec![4, 8];
    main.subgraph.tensors[sparse].sparsity = Some(Sparsity {
        order: vec![0, 1, 2, 3],
        blocked_axes: vec![0, 1],
        levels: vec![Level::Dense(2), rows, Level::Dense(2), Level::Dense(2)],
    });

    let mut condition = Builder::of(["LESS i: 3 -> bool"]);
    condition.line("ABS x:2,3");
    let callees = [
        Builder::of(["TANH x:2,3 | MUL $ w:3"]),
        Builder::of(["SQUARE x:2,3"]),
        condition,
        Builder::of(["ADD i: 1 -> i32", "SIN x:2,3 | ADD $ w:3"]),
    ];
    let mut model = main.model();
    model.subgraphs.extend(callees.map(|callee| callee.subgraph));
    (model, main.sample)
}

/// LiteRT's C interface does not load these.
pub fn recurrent_layers() -> Builder {
    let lstm = |shape: &str, batch: usize, options: &str| {
        let weights = "w:4,5 w:4,5 w:4,5 w:4,5 w:4,4 w:4,4 w:4,4 w:4,4 _ _ _ w:4 w:4 w:4 w:4 _ _";
        format!("UNIDIRECTIONAL_SEQUENCE_LSTM x:{shape} {weights} state:{batch},4 state:{batch},4 _ _ _ _ {options}")
    };
    let cases = [
        lstm("2,3,5", 2, "fused=4 cell_clip=10.0"),
        lstm("3,1,5", 1, "fused=4 cell_clip=0.2 time_major=1"),
    ];
    Builder::of(cases.iter().map(String::as_str))
}

#[test]
fn an_lstm_is_imported_as_litert_computes_it_from_zeros() {
    let builder = recurrent_layers();
    let folder = folder_with(&builder.model());
    hexlift::write_npz(&folder.path("x.npz"), std::slice::from_ref(&builder.sample)).unwrap();
    folder
        .execute(python(&folder, "interpret_litert.py").args(["model.tflite", "x.npz", "y.npz"]))
        .ok();
    let results = import(&folder).unwrap().1.run(&tensors(&builder.sample)).unwrap();
    for (actual, (_, expected)) in results.iter().zip(read_npz(&folder, "y.npz")) {
        assert!(is_close(actual, &expected, 1e-4), "{actual:?}, not {expected:?}");
    }
    let compiled = folder.hexlift("compile model.tflite --soc SM8650 --json").ok();
    assert_eq!(compiled.codes(), ["warning state-invalid"]);
}

#[test]
fn every_operator_has_a_case() {
    let mut counts = Builder::of(cases(0)).model().operator_counts();
    counts.extend(beyond_the_cases().0.operator_counts());
    counts.extend(recurrent_layers().model().operator_counts());
    assert_eq!(Vec::from_iter(counts.keys()), supported_operators());
    assert!(counts.len() > 110, "{}", counts.len());
}

#[test]
fn each_operator_is_imported_as_litert_computes_it() {
    let of_case = |case| {
        let builder = Builder::of([case]);
        let found = differences(&builder.model(), &builder.sample, 1e-4);
        found.into_iter().map(move |found| format!("{case}\n  {found}"))
    };
    let mut wrong = Vec::from_iter(cases(0).flat_map(of_case));
    let (model, mut sample) = beyond_the_cases();
    for flag in [0, 1] {
        sample[1].1 = Tensor::from_integers(DType::Bool, &[1], [flag]);
        wrong.extend(differences(&model, &sample, 1e-4));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn each_quantized_operator_is_within_two_steps_of_litert() {
    // LiteRT's kernels for 16 bits take some functions from tables.
    for (bits, dtype, tolerance) in [(8, DType::Int8, 2.0 / 127.0), (16, DType::Int16, 1e-3)] {
        let builder = Builder::of(cases(bits));
        let wrong = differences(&quantized(&builder, dtype), &builder.sample, tolerance);
        assert!(wrong.is_empty(), "{dtype}: {}", wrong.join("\n"));
    }
}

/// Compiles to a `.tflite`, with no repair to hide a fault.
#[track_caller]
fn assert_verifies(model: &Model, sample: &NamedTensors, soc: &str) {
    let folder = folder_with(model);
    let mut options: CompileOptions = folder.options_without_repair(Soc::find(soc).unwrap());
    options.models = vec![folder.path("model.tflite")];
    options.output = Some(folder.path("npu.tflite"));
    options.data = vec![Data::Samples(vec![sample.clone()])];
    let compiled = session().compile(&options).unwrap_or_else(|error| panic!("{error}"));
    let verification = compiled.verification.unwrap();
    assert_eq!(verification.outputs.len(), model.subgraphs[0].outputs.len());
    let failed = Vec::from_iter(verification.outputs.iter().filter(|check| !check.passed));
    assert!(failed.is_empty(), "{failed:#?}");
    assert!(
        verification.plan.iter().all(|check| check.passed),
        "{:?}",
        verification.plan
    );
}

#[test]
fn each_operator_verifies_in_fp16() {
    let builder = Builder::of(cases(0));
    assert_verifies(&builder.model(), &builder.sample, "SM8650");
    let (model, sample) = beyond_the_cases();
    assert_verifies(&model, &sample, "SM8650");
}

#[test]
fn each_quantized_operator_verifies_with_integer_ports() {
    // The second chip has no fp16 to fall back on.
    for (bits, dtype, soc) in [(8, DType::Int8, "QCS6490"), (16, DType::Int16, "SM8650")] {
        let builder = Builder::of(cases(bits));
        assert_verifies(&quantized(&builder, dtype), &builder.sample, soc);
    }
}
