//! Where a method's graphs are run: on Qualcomm's emulator, or on a device.

use std::path::Path;

use bytes::Bytes;
use hexlift_diag::{Code, Error, Finding, Result};
use hexlift_target::SdkVersion;

use crate::{
    artifact::{Artifact, Call, Interface},
    data::NamedTensors,
    event::Event,
    remote::{DeviceRun, OnDevice, Remote},
    toolchain::{
        Toolchain,
        worker::{
            Worker,
            protocol::{Job, Reply},
        },
    },
};

/// Runs the graphs of a method.
pub(crate) enum Executor<'a> {
    Emulator(&'a Toolchain),
    Device(Box<Remote<'a>>),
}

impl<'a> Executor<'a> {
    pub fn choose(toolchain: &'a Toolchain, artifact: &Path, device: Option<&'a OnDevice>) -> Result<Self> {
        let Some(options) = device else {
            return Ok(Self::Emulator(toolchain));
        };
        // The SDK reads the artifact even for a device, and the device's libraries are not worth fetching without it.
        toolchain.sdk()?;
        Ok(Self::Device(Remote::prepare(toolchain, artifact, options)?.into()))
    }

    /// The method, if it can be run here.
    pub fn interface<'b>(&self, artifact: &'b Artifact, graph: Option<&str>) -> Result<Interface<'b>> {
        match self {
            Self::Emulator(_) => {
                let interface = artifact.interface_with_cpu(graph)?;
                interface.check_emulable()?;
                Ok(interface)
            }
            Self::Device(remote) => remote.interface(artifact, graph),
        }
    }

    /// Each sample has a tensor for each input, in order, with its number of elements.
    pub fn execute(&mut self, interface: &Interface, samples: &[NamedTensors]) -> Result<Vec<NamedTensors>> {
        match self {
            Self::Emulator(toolchain) => {
                let run = |index, call: &Call, inputs: Vec<_>| {
                    emulate(
                        toolchain,
                        call,
                        &inputs,
                        &numbered("partition", index, interface.calls.len()),
                    )
                };
                match &interface.host_graph {
                    Some(host_graph) => host_graph.execute(toolchain, interface, samples, run),
                    None => interface.execute(samples, run),
                }
            }
            Self::Device(remote) => remote.execute(interface, samples),
        }
    }

    /// What a device has to add to the results.
    pub fn finish(self) -> (Option<DeviceRun>, Vec<Finding>) {
        let Self::Device(remote) = self else {
            return Default::default();
        };
        let (run, findings) = remote.finish();
        (Some(run), findings)
    }
}

pub(crate) fn emulate(
    toolchain: &Toolchain,
    call: &Call,
    samples: &[Vec<Bytes>],
    partition: &str,
) -> Result<Vec<Vec<Bytes>>> {
    let mut worker = load_graph(toolchain, call)?;
    let run_sample = |(index, inputs)| {
        let sample = numbered("sample", index, samples.len());
        toolchain.report(Event::Stage(&format!("Running on the emulator{partition}{sample}")));
        worker.send(inputs);
        match worker.receive()? {
            Reply::Buffers(buffers) => Ok(buffers),
            other => Err(other.unexpected()),
        }
    };
    samples.iter().enumerate().map(run_sample).collect()
}

fn load_graph(toolchain: &Toolchain, call: &Call) -> Result<Worker> {
    let sdk = toolchain.sdk()?;
    if let Some(maker) = call
        .info
        .build_id
        .parse()
        .ok()
        .filter(|maker: &SdkVersion| *maker > sdk.version)
    {
        let path = call.context.blob.path().display();
        let message = format!(
            "`{path}` was made by QAIRT {maker}, and the older {} cannot load it",
            sdk.version
        );
        let fix = format!("Pass --sdk {maker}, or a newer one.");
        return Err(Error::refused(Code::ContextNewerThanRuntime, message, fix));
    }
    let job = Job::Execute {
        libraries: sdk.path.clone().into(),
        binary: call.context.blob.extent().clone(),
        soc_model: call.soc().map(|soc| soc.model),
        graph: call.graph.clone(),
    };
    toolchain.start_worker(&job)
}

/// As in " (sample 2 of 5)", for a count above one.
fn numbered(noun: &str, index: usize, count: usize) -> String {
    if count > 1 {
        format!(" ({noun} {} of {count})", index + 1)
    } else {
        String::new()
    }
}
