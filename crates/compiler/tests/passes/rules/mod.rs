//! Each rule has a generator of graphs that it matches. It must be applied to them, keep their results on the CPU's
//! evaluator, and stay away when it is switched off.
//!
//! `HEXLIFT_SEEDS=0..20` tries more graphs than every run does. The root crate's tests take the same generators to
//! ONNX Runtime and the emulator.

use hexlift_compiler::{Choice, Optimized, PassOptions, optimize, rewrite_names};
use hexlift_ir::Imported;

use crate::{
    encodings::assert_heuristic_keeps_imported_encodings,
    models::{Seeded, import, optimized, optimized_with, seeds},
};

type Generator = fn(&mut Seeded) -> String;

/// How many graphs a generator makes. They are the outputs of one model.
const CASES: usize = 12;

fn model_of(generate: Generator, seed: u64, cases: usize) -> Seeded {
    let mut g = Seeded::new(seed);
    for case in 0..cases {
        let value = generate(&mut g);
        g.output(&format!("y{case}"), &value);
    }
    g
}

fn assert_same_results(model: &mut Seeded, imported: &Imported, rewritten: &Optimized) {
    let inputs = Vec::from_iter(model.sample().into_iter().map(|(_, tensor)| tensor));
    let expected = imported.evaluate(&inputs).unwrap();
    let actual = rewritten.graph().evaluate(&inputs).unwrap();
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        assert_eq!(actual.ty(), expected.ty(), "y{index}");
        // Erf is decomposed to within 0.0004.
        let limit = if expected.dtype().is_float() {
            5e-4 * f64::from(expected.largest_magnitude()).max(1.0)
        } else {
            0.0
        };
        for (at, (actual, expected)) in actual.to_f64().into_iter().zip(expected.to_f64()).enumerate() {
            assert!(
                (actual - expected).abs() <= limit,
                "y{index}[{at}] is {actual}, not {expected}"
            );
        }
    }
}

/// `rules` share the generator, and each has to be applied.
fn check(rules: &[String], generate: Generator, options: &PassOptions, cases: usize) {
    for seed in seeds(1..2) {
        let mut model = model_of(generate, seed, cases);
        let imported = import(&model);
        let rewritten = optimize(&imported, options);
        assert_eq!(rewritten.refusals(), []);
        // Some transposes are moved to and fro until the rounds run out, which costs only time.
        let skipped = Vec::from_iter(
            rewritten
                .skipped_rules()
                .iter()
                .filter(|skipped| skipped.rule != "sink-transpose"),
        );
        assert!(skipped.is_empty(), "{skipped:?}");
        let counts = Vec::from_iter(
            rules
                .iter()
                .map(|rule| rewritten.rewrites().get(rule.as_str()).copied().unwrap_or(0)),
        );
        assert!(
            !counts.contains(&0) && counts.iter().sum::<usize>() >= cases / 3,
            "{rules:?} were applied {counts:?} times"
        );
        assert_same_results(&mut model, &imported, &rewritten);

        let without = optimize(
            &imported,
            &PassOptions {
                disabled: rules.iter().cloned().collect(),
                ..options.clone()
            },
        );
        assert!(rules.iter().all(|rule| !without.rewrites().contains_key(rule.as_str())));
    }
}

fn check_choice(choice: Choice, generate: Generator) {
    let forced = PassOptions {
        choices: [(choice, true)].into(),
        ..PassOptions::default()
    };
    check(&[choice.to_string()], generate, &forced, CASES);
    let forbidden = optimized_with(&model_of(generate, 1, CASES), &[(choice, false)].into());
    assert!(!forbidden.rewrites().contains_key(choice.name()) && forbidden.decisions().contains_key(&(choice, false)));
    assert_heuristic_keeps_imported_encodings(choice, &model_of(generate, 1, CASES));
}

fn rule_names(identifiers: &[&str]) -> Vec<String> {
    identifiers
        .iter()
        .map(|identifier| identifier.replace('_', "-"))
        .collect()
}

macro_rules! properties {
    ($($name:ident $(| $other:ident)*: $generate:expr;)*) => {
        pub const TESTED: &[&str] = &[$(stringify!($name), $(stringify!($other),)*)*];

        $(#[test]
        fn $name() {
            let rules = super::rule_names(&[stringify!($name), $(stringify!($other)),*]);
            super::check(&rules, $generate, &Default::default(), super::CASES);
        })*
    };
}

macro_rules! choices {
    ($($name:ident, $choice:ident: $generate:expr;)*) => {
        pub const TESTED: &[hexlift_compiler::Choice] = &[$(hexlift_compiler::Choice::$choice),*];

        $(#[test]
        fn $name() {
            super::check_choice(hexlift_compiler::Choice::$choice, $generate);
        })*
    };
}

macro_rules! examples {
    ($($name:ident, $options:expr => $generate:expr;)*) => {
        pub const TESTED: &[&str] = &[$(stringify!($name)),*];

        $(#[test]
        fn $name() {
            super::check(&super::rule_names(&[stringify!($name)]), $generate, &$options, 1);
        })*
    };
}

// These come after the macros, which they use.
mod choices;
mod examples;
mod generators;
mod parts;

#[test]
fn every_rule_has_a_property() {
    let mut tested = rule_names(&[generators::TESTED, examples::TESTED].concat());
    tested.extend(choices::TESTED.iter().map(Choice::to_string));
    tested.sort();
    assert_eq!(rewrite_names(), tested);
}

#[test]
fn an_input_that_may_hold_infinities_meets_no_weights_of_zero() {
    for is_computed in [false, true] {
        let mut g = Seeded::new(0);
        let input = g.live(&[1, 4, 4, 4]);
        let part = if is_computed { g.op("Sigmoid", [&input]) } else { input };
        let x = g.node("Concat", [&part, &part]).attr("axis", 1).finish();
        let split = g.reshape(&x, &[1, 2, 4, 4, 4]);
        let moved = g.transpose(&split, &[0, 2, 1, 3, 4]);
        let shuffled = g.reshape(&moved, &[1, 8, 4, 4]);
        g.output("y", &shuffled);
        assert_eq!(optimized(&g).rewrites().contains_key("shuffle-by-conv"), is_computed);
    }
}
