//! Loads the graph, and runs each sample.

use std::{
    error::Error,
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
    time::Duration,
};

use hexlift_qnn::{Backend, GraphInfo, LogLevel, System, TensorInfo};

use crate::{Arguments, Report, loaded};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub(crate) fn run(arguments: &Arguments, report: &mut Report) -> Result<()> {
    let (libraries, binary) = (Path::new(&arguments.libs), read_binary(arguments)?);
    let mut backend = Backend::load(&libraries.join("libQnnHtp.so"), LogLevel::Warning, log_line)?;
    let info = System::open(&libraries.join("libQnnSystem.so"))?.read_binary(&binary)?;
    let graph = info.graphs.iter().find(|graph| arguments.graph.as_ref().is_none_or(|name| *name == graph.name));
    let graph = graph.ok_or("the binary has no such graph")?;
    let samples = read_samples(arguments.inputs.as_deref(), graph)?;

    let is_emulated = cfg!(target_arch = "x86_64");
    report.hardware = if is_emulated { None } else { backend.hardware().ok() };
    backend.connect(Some(info.soc_model).filter(|&model| is_emulated && model != 0))?;
    let context = backend.load_context(&binary)?;
    drop(binary);
    let burst = if is_emulated { None } else { backend.burst().ok() };
    report.burst = burst.is_some();

    let mut outputs = Vec::new();
    let mut times = vec![Duration::ZERO; usize::from(arguments.warmup) + usize::from(arguments.repeats)];
    for (index, sample) in samples.into_iter().enumerate() {
        let buffers =
            if index == 0 { context.execute_timed(graph, sample, &mut times) } else { context.execute(graph, sample) };
        outputs.extend(buffers?.concat());
    }
    report.times_us = times[arguments.warmup.into()..].iter().map(|time| time.as_micros() as u64).collect();
    loaded::note_libraries();
    Ok(arguments.outputs.iter().try_for_each(|path| fs_err::write(path, &outputs))?)
}

fn read_binary(arguments: &Arguments) -> io::Result<Vec<u8>> {
    let (mut file, mut binary) = (fs_err::File::open(&arguments.context)?, Vec::new());
    file.seek(SeekFrom::Start(arguments.offset))?;
    file.take(arguments.length.unwrap_or(u64::MAX)).read_to_end(&mut binary).map(|_| binary)
}

/// A buffer for each input of each sample.
fn read_samples(path: Option<&Path>, graph: &GraphInfo) -> Result<Vec<Vec<Vec<u8>>>> {
    let sizes = graph.inputs.iter().map(TensorInfo::bytes).collect::<hexlift_qnn::Result<Vec<_>>>()?;
    let total: usize = sizes.iter().sum();
    let bytes = path.map_or_else(|| Ok(vec![0; total]), fs_err::read)?;
    if bytes.is_empty() || !bytes.len().is_multiple_of(total) {
        return Err(format!("the inputs have {} bytes, and each sample takes {total}", bytes.len()).into());
    }
    let split = |mut rest: &[u8]| sizes.iter().filter_map(|&size| rest.split_off(..size).map(<[u8]>::to_vec)).collect();
    Ok(bytes.chunks(total).map(split).collect())
}

fn log_line(level: LogLevel, line: &str) {
    // A Stub of the wrong build is unloaded as soon as it has been reported.
    if level == LogLevel::Error {
        loaded::note_libraries();
    }
    let _ = writeln!(io::stderr(), "{line}");
}
