//! The generators of the compiler's tests, which show that each rule matches their graphs. Here the rewritten graph must
//! give ONNX Runtime's result for the original: closely on the CPU, and within fp16's error on the emulator.
//!
//! `HEXLIFT_SEEDS=0..20` tries more graphs than every run does.

use std::collections::HashSet;

use hexlift::{Data, NamedTensors, Precision, Soc};
use hexlift_compiler::{ForcedChoices, Plan};

use crate::{
    models::{Seeded, import, optimized_with, seeds, signed},
    support::{Folder, assert_agrees, session},
};

/// The graphs for each rewrite. They are the outputs of one model, so that the libraries start only once.
const CASES: usize = 12;

/// Fails unless the graph gives ONNX Runtime's results, as it was imported, after all rewrites, and in the fast kernels.
#[track_caller]
pub fn assert_rewrites_keep_result(g: &Seeded, sample: &NamedTensors) {
    assert_choices_keep_result(g, sample, &ForcedChoices::new());
}

#[track_caller]
fn assert_choices_keep_result(g: &Seeded, sample: &NamedTensors, choices: &ForcedChoices) {
    let folder = Folder::with_model(g);
    let expected = session()
        .run_on_cpu(&folder.path("model.onnx"), std::slice::from_ref(sample))
        .unwrap()
        .remove(0);
    let inputs: Vec<_> = sample.iter().map(|(_, tensor)| tensor.clone()).collect();
    let imported = import(g);
    let rewritten = optimized_with(g, choices);
    let stages = [
        ("imported", imported.evaluate(&inputs)),
        ("rewritten", rewritten.graph().evaluate(&inputs)),
        ("simulated", rewritten.in_fp16().simulate(&inputs)),
    ];
    for (stage, outputs) in stages {
        for ((name, expected), actual) in expected.iter().zip(outputs.unwrap()) {
            assert_eq!(actual.ty(), expected.ty(), "{stage}: {name}");
            // Erf is decomposed to within 0.0004.
            let limit = 5e-4 * f64::from(expected.largest_magnitude()).max(1.0);
            let close = actual
                .to_f64()
                .into_iter()
                .zip(expected.to_f64())
                .all(|(a, b)| (a - b).abs() <= limit);
            assert!(close, "{stage}: {name}\n{:?}\n{:?}", actual.to_f32(), expected.to_f32());
        }
    }
}

/// Runs the cases of a rewrite on the CPU, and on the emulator in fp16 and in fixed point.
fn check(generate: fn(&mut Seeded) -> String, choices: &ForcedChoices) {
    let mut failures = Vec::new();
    for seed in seeds(1..2) {
        let mut g = Seeded::new(seed);
        for case in 0..CASES {
            let value = generate(&mut g);
            g.output(&format!("y{case}"), &value);
        }
        let rewritten = optimized_with(&g, choices);
        let sample = g.sample();
        let folder = Folder::with_model(&g);
        assert_choices_keep_result(&g, &sample, choices);

        let in_fp16 = ["SM8550", "SM8650", "SM8750", "SM8450", "SM8850"][seed as usize % 5];
        for (soc, precision) in [(in_fp16, Precision::Fp16), ("QCS6490", Precision::W8A16)] {
            let mut options = folder.options_without_repair(Soc::find(soc).unwrap());
            (options.output, options.choices.rewrites) = (Some(folder.path("model.bin")), choices.clone());
            let data = vec![Data::Samples(vec![sample.clone()])];
            if precision == Precision::Fp16 {
                (options.data, options.tolerance.error) = (data, Some(0.01));
            } else {
                (options.calibration, options.quantize.precision) = (data, Some(precision));
                options.tolerance.snr_db = Some(20.0);
            }
            let place = format!("seed {seed}, {soc}, {precision}");
            let checks = match session().compile(&options) {
                Ok(compiled) => {
                    let verification = compiled.verification.unwrap();
                    let miscompiled = verification.plan.iter().filter(|check| !check.passed);
                    failures.extend(miscompiled.map(|check| format!("{place}: {check:?}")));
                    verification.outputs
                }
                Err(error) => {
                    failures.push(format!("{place}: {error}"));
                    continue;
                }
            };
            assert_eq!(checks.len(), CASES);
            let failed = checks.iter().filter(|check| !check.passed);
            failures.extend(failed.map(|check| {
                format!(
                    "{place}: {} is {} off\n{}",
                    check.name,
                    check.error,
                    plan_behind(rewritten.clone().in_fp16().lower(), &check.name)
                )
            }));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// The part of a plan that one output depends on.
fn plan_behind(mut plan: Plan, output: &str) -> Plan {
    let mut needed: HashSet<usize> = plan
        .outputs
        .iter()
        .filter(|(port, _)| port.name == output)
        .map(|&(_, tensor)| tensor)
        .collect();
    for node in plan.nodes.iter().rev() {
        if needed.contains(&node.outputs[0]) {
            needed.extend(&node.inputs);
        }
    }
    plan.nodes.retain(|node| needed.contains(&node.outputs[0]));
    plan.inputs.retain(|(_, tensor)| needed.contains(tensor));
    plan
}

macro_rules! properties {
    ($($name:ident $(| $other:ident)*: $generate:expr;)*) => {
        $(#[test]
        fn $name() {
            super::check($generate, &Default::default());
        })*
    };
}

macro_rules! choices {
    ($($name:ident, $choice:ident: $generate:expr;)*) => {
        $(#[test]
        fn $name() {
            super::check($generate, &[(hexlift::Choice::$choice, true)].into());
        })*
    };
}

// These come after the macros, which they use.
#[path = "../../../crates/compiler/tests/passes/rules/choices.rs"]
mod choices;
#[path = "../../../crates/compiler/tests/passes/rules/generators.rs"]
mod generators;
#[path = "../../../crates/compiler/tests/passes/rules/parts.rs"]
mod parts;

#[test]
fn the_zero_paddings_that_the_npu_gets_wrong_come_out_right() {
    let mut g = Seeded::new(0);
    let shapes: [&[usize]; 3] = [&[8, 8], &[1, 16, 16, 256], &[1, 16, 28, 256]];
    let pads: [&[i64]; 3] = [&[0, 0, 4, 4], &[0, 12, 12, 0, 0, 0, 0, 0], &[0, 12, 0, 0, 0, 0, 0, 0]];
    let [trailing, corner, top] = [0, 1, 2].map(|case| {
        let x = g.live(shapes[case]);
        g.with_lists("Pad", &x, &[pads[case]])
    });
    let sum = g.op("Add", [&corner, &top]);
    g.output("trailing", &trailing);
    g.output("sum", &sum);
    assert_agrees(&g, "SM8650", None);
}

#[test]
fn the_kernels_for_wide_convolutions_are_right() {
    let mut g = Seeded::new(0);
    for case in 0..CASES {
        let dilations = [g.size(1..=3), g.size(1..=3)];
        let pads = [0; 4].map(|_| g.size(0..=3));
        // The last cases have more taps in the padding than on the image.
        let (dilations, pads) = if case < 9 {
            (dilations, pads)
        } else {
            ([case - 3; 2], [case - 3; 4])
        };
        let shape = [g.size(1..=2), 64, g.size(7..=9), g.size(7..=9)];
        let x = g.live(&shape);
        let weights = g.random(&[65, 64, 3, 3]);
        let bias = g.random(&[65]);
        let conv = g
            .node("Conv", [&x, &weights, &bias])
            .attr("dilations", signed(&dilations));
        let y = conv.attr("pads", signed(&pads)).finish();
        g.output(&format!("y{case}"), &y);
    }
    let sample = g.sample();
    assert_rewrites_keep_result(&g, &sample);
}

#[test]
fn the_reshapes_that_the_compiler_misreads_come_out_right() {
    let mut g = Seeded::new(0);
    let column = g.live(&[2, 3, 1, 4, 1]);
    let row = g.live(&[1, 1, 8]);
    let weights = g.random(&[1, 9]);
    let squeezed = g.reshape(&column, &[2, 3, 4, 1]);
    let rows = g.reshape(&row, &[8, 1, 1]);
    let product = g.op("MatMul", [&rows, &weights]);
    let flat = g.reshape(&product, &[72]);
    g.output("squeezed", &squeezed);
    g.output("flat", &flat);
    assert_agrees(&g, "SM8650", None);
}
