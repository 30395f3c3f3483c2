//! Attention masks on the emulator, with a row that is wholly masked.

use hexlift::{DType, Tensor};

use crate::{
    models::{Seeded, optimized},
    support::assert_agrees,
};

/// One for each architecture that has fp16.
const CHIPS: [&str; 5] = ["SM8450", "SM8550", "SM8650", "SM8750", "SM8850"];
const KEPT: [bool; 12] = [
    true, true, false, true, false, false, false, false, false, false, true, false,
];

/// Checks `softmax(scores + mask)`, with or without the NaN check that PyTorch exports.
fn check_attention(mut g: Seeded, mask: &str, checks_for_nan: bool, given: Tensor) {
    let queries = g.live(&[1, 2, 3, 8]);
    let keys = g.random(&[1, 2, 8, 4]);
    let scores = g.op("MatMul", [&queries, &keys]);
    let masked = g.op("Add", [&scores, mask]);
    let mut probabilities = g.op("Softmax", [&masked]);
    if checks_for_nan {
        let is_nan = g.op("IsNaN", [&probabilities]);
        let zero = g.scalar(0.0);
        probabilities = g.op("Where", [&is_nan, &zero, &probabilities]);
    }
    g.output("y", &probabilities);
    assert_eq!(optimized(&g).in_fp16().lower().refusals, []);
    let mut sample = g.sample();
    sample[0].1 = given;
    CHIPS
        .iter()
        .for_each(|soc| assert_agrees(&g, soc, Some(sample.clone())));
}

fn check_built_mask(fill: f32, checks_for_nan: bool) {
    let mut g = Seeded::new(0);
    let keep = g.live_as(DType::Bool, &[1, 1, 3, 4]);
    let zero = g.scalar(0.0);
    let fill = g.scalar(fill);
    let mask = g.op("Where", [&keep, &zero, &fill]);
    check_attention(
        g,
        &mask,
        checks_for_nan,
        Tensor::from_integers(DType::Bool, &[1, 1, 3, 4], KEPT.map(i64::from)),
    );
}

#[test]
fn a_row_of_minus_infinity_gives_zeros() {
    check_built_mask(f32::NEG_INFINITY, true);
}

#[test]
fn a_row_of_the_lowest_float_gives_equal_probabilities() {
    check_built_mask(f32::MIN, true);
    check_built_mask(f32::MIN, false);
}

#[test]
fn a_row_of_a_moderate_mask_keeps_its_scores() {
    check_built_mask(-10_000.0, false);
}

#[test]
fn the_app_may_pass_minus_infinity_in() {
    let mut g = Seeded::new(0);
    let mask = g.live(&[1, 1, 3, 4]);
    let given = KEPT.map(|is_kept| if is_kept { 0.0 } else { f32::NEG_INFINITY });
    check_attention(g, &mask, true, Tensor::from_f32(&[1, 1, 3, 4], given));
}
