//! Prints the signal-to-noise ratio that each way of quantizing gives the benchmark models, simulated on the CPU.
//!
//! The arguments are the folder that `export_models.py` and `make_samples.py` wrote, a precision, and the models' names.

#![expect(clippy::print_stdout, reason = "the table is the result")]

mod common;

use std::{env, error::Error};

use hexlift::{QuantizeSettings, RangeMethod, Rounding};
use hexlift_compiler::Noise;

use self::common::Benchmark;

const TEST_SAMPLES: usize = 16;

type Change = fn(&mut QuantizeSettings);

const METHODS: [(&str, Change); 7] = [
    ("defaults", |_| {}),
    ("min-max", |it| it.ranges = RangeMethod::MinMax),
    ("percentile", |it| it.ranges = RangeMethod::Percentile(99.999)),
    ("mse", |it| it.ranges = RangeMethod::LeastError),
    ("equalize", |it| it.equalize = true),
    ("gptq", |it| it.rounding = Rounding::Gptq),
    ("no bias correction", |it| it.correct_bias = false),
];

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, precision, names @ ..] = &arguments[..] else {
        return Err("give FOLDER PRECISION NAME...".into());
    };
    println!("| Model | {} |", METHODS.map(|(name, _)| name).join(" | "));
    for name in names {
        let mut benchmark = Benchmark::load(folder, name)?;
        benchmark.tests.truncate(TEST_SAMPLES);
        let expected = benchmark.expected()?;
        print!("| {name}, {precision} |");
        for (_, change) in METHODS {
            let mut settings = QuantizeSettings::default();
            settings.precision = Some(precision.parse()?);
            change(&mut settings);
            let mut noise = Noise::default();
            for (actual, expected) in benchmark.quantized(&settings)?.iter().zip(&expected) {
                noise.add(&actual[0], &expected[0]);
            }
            print!(" {:.1} |", noise.db());
        }
        println!();
    }
    Ok(())
}
