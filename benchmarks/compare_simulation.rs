//! Prints the CPU time that simulating a sample takes, as a multiple of ONNX Runtime's time for the float model.
//!
//! The arguments are the folder that `export_tasks.py` wrote, the path of `libonnxruntime.so`, and the models' names.
//! ONNX Runtime has all its optimizations and one thread, which is where it needs the least CPU time. The simulation
//! has a sample on each core. The exit status is 1 if the target is missed.

#![expect(clippy::print_stdout, reason = "the table is the result")]

#[expect(dead_code, reason = "the other benchmarks use the rest")]
mod common;

use std::{env, error::Error, path::Path};

use hexlift::{QuantizeSettings, Tensor};
use hexlift_compiler::Program;
use ort::{session::Session, value::DynValue};
use rayon::prelude::*;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use self::common::Benchmark;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PRECISIONS: [&str; 2] = ["w8a16", "w8a8"];
const CALIBRATION_SAMPLES: usize = 2;
const ROUNDS: usize = 3;
/// A round has enough samples for this many multiplications, so that the clock's step of 10 ms matters little.
const ROUND_WORK: u64 = 30_000_000_000;
const TARGET: (&str, f64) = ("resnet18", 3.0);

fn main() -> Outcome {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [folder, library, names @ ..] = &arguments[..] else {
        return Err("give FOLDER LIBRARY NAME...".into());
    };
    let environment = ort::init_from(library)?.with_telemetry(false).build()?;
    println!("| Model | ONNX Runtime, ms | float | {} |", PRECISIONS.join(" | "));
    let mut is_met = true;
    for name in names {
        let builder = Session::builder(&environment)?.with_intra_threads(1);
        let mut builder = builder.map_err(|error| error.to_string())?;
        let mut peer = builder.commit_from_file(Path::new(folder).join(format!("{name}.onnx")))?;
        let ratios = compare(Benchmark::load(folder, name)?, name, &mut peer)?;
        is_met &= name != TARGET.0 || ratios.iter().all(|&ratio| ratio <= TARGET.1);
    }
    if !is_met {
        return Err(format!("{} takes over {} times ONNX Runtime's time", TARGET.0, TARGET.1).into());
    }
    Ok(())
}

/// Prints a model's row, and returns its ratios.
fn compare(mut benchmark: Benchmark, name: &str, peer: &mut Session) -> Outcome<Vec<f64>> {
    benchmark.calibration.truncate(CALIBRATION_SAMPLES);
    let mut float = benchmark.float_program();
    float.pack_weights();
    let mut programs = vec![float];
    for precision in PRECISIONS {
        let mut settings = QuantizeSettings::default();
        settings.precision = Some(precision.parse()?);
        programs.push(benchmark.quantized_program(&settings)?);
    }
    let count = ROUND_WORK.div_ceil(programs[0].graph().multiplications()) as usize;
    let samples = &benchmark.tests[..count.min(benchmark.tests.len())];
    let ports = benchmark.model.inputs();

    let mut peer_ms = f64::INFINITY;
    let mut our_ms = vec![f64::INFINITY; programs.len()];
    for _ in 0..ROUNDS {
        peer_ms = peer_ms.min(cpu_ms(|| {
            for sample in samples {
                let inputs = ports
                    .iter()
                    .zip(sample)
                    .map(|(port, tensor)| Ok((&*port.name, to_ort(tensor)?)));
                peer.run(inputs.collect::<Outcome<Vec<_>>>()?)?;
            }
            Ok(())
        })?);
        for (best, program) in our_ms.iter_mut().zip(&programs) {
            *best = best.min(cpu_ms(|| simulate(program, samples))?);
        }
    }
    let ratios: Vec<f64> = our_ms.iter().map(|ms| ms / peer_ms).collect();
    let cells: Vec<String> = ratios.iter().map(|ratio| format!("{ratio:.2}")).collect();
    println!(
        "| {name} | {:.0} | {} |",
        peer_ms / samples.len() as f64,
        cells.join(" | ")
    );
    Ok(ratios)
}

fn simulate(program: &Program, samples: &[Vec<Tensor>]) -> Outcome {
    Ok(samples
        .par_iter()
        .try_for_each(|sample| program.simulate(sample).map(drop))?)
}

fn to_ort(tensor: &Tensor) -> Outcome<DynValue> {
    let shape = tensor.shape().to_vec();
    Ok(if tensor.dtype().is_float() {
        ort::value::Tensor::from_array((shape, tensor.floats().to_vec()))?.into_dyn()
    } else {
        ort::value::Tensor::from_array((shape, tensor.to_i64()))?.into_dyn()
    })
}

/// The CPU time of all threads while `work` runs.
fn cpu_ms(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let so_far = || -> Outcome<u64> {
        let own = sysinfo::get_current_pid()?;
        let mut system = System::new();
        let kind = ProcessRefreshKind::nothing().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, kind);
        Ok(system.process(own).ok_or("no CPU time")?.accumulated_cpu_time())
    };
    let before = so_far()?;
    work()?;
    Ok((so_far()? - before) as f64)
}
