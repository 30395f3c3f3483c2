//! Prints the signal-to-noise ratio that each way of quantizing gives the benchmark models, simulated on the CPU.
//!
//! The arguments are the folder that `export_models.py` and `make_samples.py` wrote, a precision, and the models' names.

#![expect(clippy::print_stdout, reason = "the table is the result")]

use std::{env, error::Error, path::PathBuf};

use hexlift::{Data, InputShapes, QuantizeSettings, RangeMethod, Session, Soc, Tensor};
use hexlift_compiler::{Noise, Program, Quantizer};
use hexlift_onnx::Model;

const TEST_SAMPLES: usize = 16;

type Change = fn(&mut QuantizeSettings);

const METHODS: [(&str, Change); 6] = [
    ("defaults", |_| {}),
    ("min-max", |it| it.ranges = RangeMethod::MinMax),
    ("percentile", |it| it.ranges = RangeMethod::Percentile(99.999)),
    ("mse", |it| it.ranges = RangeMethod::LeastError),
    ("equalize", |it| it.equalize = true),
    ("no bias correction", |it| it.correct_bias = false),
];

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, precision, names @ ..] = &arguments[..] else { return Err("give FOLDER PRECISION NAME...".into()) };
    let (session, soc) = (Session::builder().build()?, Soc::find("SM8650")?);
    println!("| Model | {} |", METHODS.map(|(name, _)| name).join(" | "));
    for name in names {
        let path = |suffix: &str| PathBuf::from(folder).join(format!("{name}.{suffix}"));
        let program = Program::import(&Model::load(&path("onnx"))?, &InputShapes::default())?;
        let inputs: Vec<_> = program.inputs().into_iter().map(|port| (port.name, port.ty)).collect();
        let read = |suffix: &str| -> hexlift::Result<Vec<Vec<Tensor>>> {
            let samples = session.read_data(&Data::Path(path(suffix)), &inputs)?;
            Ok(samples.into_iter().map(|sample| sample.into_iter().map(|(_, tensor)| tensor).collect()).collect())
        };
        let (calibration, tests) = (read("calibration")?, read("test")?);
        let run = |program: &Program| {
            tests.iter().take(TEST_SAMPLES).map(|it| program.simulate(it)).collect::<Result<Vec<_>, _>>()
        };
        let expected = run(&program.clone().optimize())?;
        print!("| {name}, {precision} |");
        for (_, change) in METHODS {
            let mut settings = QuantizeSettings::default();
            settings.precision = Some(precision.parse()?);
            change(&mut settings);
            let mut quantizer = Quantizer::new(program.clone(), &settings, true)?;
            quantizer.calibrate(calibration.len(), |index| Ok((index.to_string(), calibration[index].clone())))?;
            print!(" {:.1} |", Noise::of_worst_output(quantizer.output_parts(), &run(&quantizer.quantize(soc)?.program)?, &expected).db());
        }
        println!();
    }
    Ok(())
}
