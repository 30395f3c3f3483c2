//! Qualcomm's libraries in this process, and the loading of artifacts into them.

use std::{cell::OnceCell, collections::HashMap, path::Path, rc::Rc};

use hexlift_artifact::Manifest;
use hexlift_diag::{Code, Error, Result};
use hexlift_qnn::{Backend, BinaryInfo, Burst, Context, GraphInfo, Hardware, LogLevel, LogSink, System};
use hexlift_target::Soc;

use crate::{artifact::Artifact, loaded::LoadedMethod};

/// On x86-64 the backend holds Qualcomm's emulator in place of a link to the NPU.
const IS_EMULATED: bool = cfg!(target_arch = "x86_64");

/// The HTP backend, and the reader of context binaries. Open one in a process.
pub struct Runtime {
    backend: Rc<Backend>,
    system: System,
    /// Set once the backend is connected, with the number of the chip that is emulated, if one was named.
    connected: OnceCell<Option<u32>>,
}

impl Runtime {
    /// Loads the libraries from a folder, or with an empty path from the loader's search path.
    ///
    /// `log` gets QNN's warnings and errors, which say more than its error codes do.
    pub fn open(libraries: &Path, log: LogSink) -> Result<Self> {
        let not_loadable = |error: hexlift_qnn::Error| {
            let fix = "Pass the folder that holds libQnnHtp.so and libQnnSystem.so for this system.";
            Error::bad_input(Code::BackendLibNotLoadable, error.to_string(), fix)
        };
        let backend = Backend::load(&libraries.join("libQnnHtp.so"), LogLevel::Warning, log).map_err(not_loadable)?;
        let system = System::open(&libraries.join("libQnnSystem.so")).map_err(not_loadable)?;
        Ok(Self {
            backend,
            system,
            connected: OnceCell::new(),
        })
    }

    /// The NPU, if there is one.
    pub fn hardware(&self) -> Option<Hardware> {
        if IS_EMULATED {
            None
        } else {
            self.backend.hardware().ok()
        }
    }

    /// Holds the NPU at its highest clocks until the result is dropped, if it allows that. Load a method first.
    pub fn burst(&self) -> Option<Burst> {
        if IS_EMULATED { None } else { self.backend.burst().ok() }
    }

    /// Reads an artifact's structure. Damage can give wrong numbers and no error, so a manifest's hash must match.
    pub fn open_artifact(&self, path: &Path) -> Result<Artifact> {
        let manifest = Manifest::read_beside(path)?;
        if let Some(manifest) = &manifest {
            manifest.check(path)?;
        }
        let describe = |context: &hexlift_artifact::Context| {
            // Qualcomm's reader trusts the sizes in a binary.
            let size = context.blob.len() as u64;
            match context.stated_size() {
                Some(stated) if stated != size => Err(unreadable(format!(
                    "the context binary has {size} bytes, and says that it has {stated}"
                ))),
                _ => self.describe(&context.blob),
            }
        };
        let records = manifest.as_ref().map(|manifest| &manifest.graphs[..]);
        Artifact::read(path, records, |contexts| contexts.iter().map(describe).collect())
    }

    /// The graphs and tensors of a context binary.
    pub fn describe(&self, binary: &[u8]) -> Result<BinaryInfo> {
        self.system.read_binary(binary).map_err(unreadable)
    }

    /// Loads the method with this name, or by default the only one or else `forward`, and binds its buffers.
    pub fn load(&self, artifact: &Artifact, name: Option<&str>) -> Result<LoadedMethod> {
        let soc = self.hardware().and_then(|hardware| Soc::from_model(hardware.soc_model));
        let method = artifact.resolve(name, soc)?;
        if IS_EMULATED {
            method.check_emulable()?;
        }
        // Several calls may be graphs of one binary.
        let mut loaded = HashMap::new();
        let mut contexts = Vec::new();
        for call in &method.calls {
            let blob = &call.context.blob;
            if !loaded.contains_key(blob.extent()) {
                self.connect(call.soc().map(|soc| soc.model))?;
                loaded.insert(blob.extent(), self.load_context(blob)?);
            }
            contexts.push(loaded[blob.extent()].clone());
        }
        LoadedMethod::bind(method, &contexts)
    }

    /// Loads one graph of a context binary, whose inputs and outputs are not converted.
    ///
    /// On the emulator, name its chip with [`Self::connect`] first.
    pub fn load_graph(&self, binary: &[u8], graph: &GraphInfo) -> Result<LoadedMethod> {
        if self.connected.get().is_none() {
            self.connect(None)?;
        }
        LoadedMethod::bind_graph(graph, &self.load_context(binary)?)
    }

    /// Reaches for the NPU, unless that was done. The emulator needs QNN's number for the chip, and keeps the first.
    pub fn connect(&self, soc_model: Option<u32>) -> Result<()> {
        let emulated = if IS_EMULATED { soc_model } else { None };
        let connected = match self.connected.get() {
            Some(connected) => connected,
            None => {
                self.backend.connect(emulated).map_err(|error| {
                    let code = if IS_EMULATED {
                        Code::SocUnsupported
                    } else {
                        Code::DspSessionFailed
                    };
                    Error::refused(code, error.to_string(), "Look for the cause in QNN's log.")
                })?;
                self.connected.get_or_init(|| emulated)
            }
        };
        if *connected != emulated {
            let message = "the emulator is set up for another chip than this binary's";
            return Err(Error::refused(
                Code::WrongSocTarget,
                message,
                "Emulate each chip in a process of its own.",
            ));
        }
        Ok(())
    }

    fn load_context(&self, binary: &[u8]) -> Result<Rc<Context>> {
        self.backend.load_context(binary).map(Rc::new).map_err(unreadable)
    }
}

fn unreadable(reason: impl ToString) -> Error {
    let fix = "Copy or compile it again, for this chip and with an SDK that is no newer than these libraries.";
    Error::bad_input(Code::ContextUnreadable, reason.to_string(), fix)
}
