//! Prints each precision's signal-to-noise ratio beside the share of samples that keep the float model's top class.
//! Verification's default limit is set from this.
//!
//! The arguments are the folder that `export_models.py` and `make_samples.py` wrote, and the names of classifiers.

#![expect(clippy::print_stdout, reason = "the table is the result")]

mod common;

use std::{env, error::Error};

use hexlift::{Precision, QuantizeSettings, Tensor};
use hexlift_compiler::{Noise, Parts};

use self::common::Benchmark;

const PRECISIONS: [Precision; 4] = [Precision::W8A16, Precision::W8A8, Precision::W4A16, Precision::W4A8];

fn top_class(outputs: &[Tensor]) -> Option<usize> {
    outputs[0]
        .to_f32()
        .into_iter()
        .enumerate()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(class, _)| class)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, names @ ..] = &arguments[..] else {
        return Err("give FOLDER NAME...".into());
    };
    println!(
        "| Model | {} |",
        PRECISIONS.map(|precision| precision.to_string()).join(" | ")
    );
    for name in names {
        let benchmark = Benchmark::load(folder, name)?;
        let (parts, expected) = (Parts::of_outputs(&benchmark.model), benchmark.expected()?);
        print!("| {name} |");
        for precision in PRECISIONS {
            let mut settings = QuantizeSettings::default();
            settings.precision = Some(precision);
            let actual = benchmark.quantized(&settings)?;
            let kept = actual
                .iter()
                .zip(&expected)
                .filter(|(a, b)| top_class(a) == top_class(b))
                .count();
            print!(
                " {:.1} dB, {kept} of {} |",
                Noise::of_worst_output(&parts, &actual, &expected).db(),
                expected.len()
            );
        }
        println!();
    }
    Ok(())
}
