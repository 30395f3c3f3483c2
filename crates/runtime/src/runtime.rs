//! Qualcomm's libraries in this process, and the loading of artifacts into them.

use std::{cell::OnceCell, collections::HashMap, path::Path, rc::Rc};

use hexlift_diag::{Code, Error, ErrorKind, Finding, Result, Severity};
use hexlift_qnn::{Backend, BinaryInfo, Context, GraphInfo, Hardware, LogLevel, LogSink, Performance, System, Vote};
use hexlift_target::Soc;

use crate::{
    artifact::Artifact,
    bound::Bound,
    fit::{Chip, Loader, Needs},
    libraries::{BACKEND, Installation},
    loaded::LoadedMethod,
};

/// On x86-64 the backend holds Qualcomm's emulator in place of a link to the NPU.
const IS_EMULATED: bool = cfg!(target_arch = "x86_64");

/// The HTP backend, and the reader of context binaries. Open one in a process.
pub struct Runtime {
    backend: Rc<Backend>,
    system: System,
    installation: Installation,
    chip: Option<Chip>,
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
        let backend = Backend::load(&libraries.join(BACKEND), LogLevel::Warning, log).map_err(not_loadable)?;
        let system = System::open(&libraries.join("libQnnSystem.so")).map_err(not_loadable)?;
        let mut runtime = Self {
            backend,
            system,
            installation: Installation::new(libraries),
            chip: None,
            connected: OnceCell::new(),
        };
        runtime.chip = runtime.hardware().map(Chip::from);
        Ok(runtime)
    }

    /// Holds artifacts against this chip on the emulator, which by itself runs any chip's. A device goes by its own.
    pub fn emulate(&mut self, soc: &'static Soc) {
        if IS_EMULATED {
            self.chip = Some(soc.into());
        }
    }

    /// The chip that artifacts are held against, if one is known.
    pub fn chip(&self) -> Option<&Chip> {
        self.chip.as_ref()
    }

    pub(crate) fn loader(&self) -> Option<Loader> {
        let build_id = self.backend.build_id().ok()?;
        Some(Loader {
            version: build_id.parse().ok()?,
            evidence: format!("{}: {build_id}", self.installation.backend_path().display()),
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
    pub fn burst(&self) -> Option<Vote> {
        self.vote(Performance::Burst).ok().flatten()
    }

    /// Holds the NPU at these clocks, or above, until the result is dropped. The emulator has none.
    pub fn vote(&self, performance: Performance) -> Result<Option<Vote>> {
        if IS_EMULATED {
            return Ok(None);
        }
        self.check_and_connect(None)?;
        let refused = |error: hexlift_qnn::Error| {
            Error::refused(
                Code::DspSessionFailed,
                error.to_string(),
                "Go on at the default clocks.",
            )
        };
        self.backend.vote(performance).map(Some).map_err(refused)
    }

    /// The graphs and tensors of a context binary.
    pub fn describe(&self, binary: &[u8]) -> Result<BinaryInfo> {
        self.system.read_binary(binary).map_err(unreadable)
    }

    /// Loads the method with this name, or by default the only one or else `forward`, and binds its buffers. A model
    /// that was compiled for several sizes is loaded with all of them; see [`LoadedMethod::pick_size`].
    ///
    /// Its graphs are held against the chip first, and on a device the Stub and the Skel against the backend. The first
    /// load on a device may set `ADSP_LIBRARY_PATH` and `DSP_LIBRARY_PATH`, so no other thread may call `getenv` meanwhile.
    pub fn load(&self, artifact: &Artifact, name: Option<&str>) -> Result<LoadedMethod> {
        let mut names: Vec<_> = artifact.sizes(name).into_iter().map(Some).collect();
        if names.is_empty() {
            names.push(name);
        }
        let resolve = |name| artifact.resolve(name, self.chip().and_then(|chip| chip.soc));
        let methods: Vec<_> = names.into_iter().map(resolve).collect::<Result<_>>()?;
        if IS_EMULATED {
            methods.iter().try_for_each(|method| method.check_emulable())?;
        }
        let mut warnings = artifact.warnings.clone();
        for call in methods.iter().flat_map(|method| &method.calls) {
            let needs = Needs::new(call.context, Some(call.info), artifact.is_fp16);
            warnings.extend(self.chip().iter().flat_map(|chip| chip.problems(needs)));
        }
        warnings.dedup();
        refuse_errors(&warnings)?;

        // Several calls, and all sizes, may be graphs of one binary.
        let mut loaded = HashMap::new();
        let mut sizes = Vec::new();
        for method in methods {
            let mut contexts = Vec::new();
            for call in &method.calls {
                let blob = &call.context.blob;
                if !loaded.contains_key(blob.extent()) {
                    self.check_and_connect(call.soc().map(|soc| soc.model))?;
                    let context = self.load_context(blob).map_err(|error| blame(&warnings, error))?;
                    loaded.insert(blob.extent(), context);
                }
                contexts.push(loaded[blob.extent()].clone());
            }
            let feeds = artifact.feeds.get(method.name).cloned().unwrap_or_default();
            sizes.push(Bound::of_method(method, &contexts, feeds)?);
        }
        LoadedMethod::new(sizes, warnings)
    }

    fn check_and_connect(&self, soc_model: Option<u32>) -> Result<()> {
        let findings = match self.chip() {
            Some(chip) if !IS_EMULATED && self.connected.get().is_none() => self.installation.prepare(chip),
            _ => Vec::new(),
        };
        refuse_errors(&findings)?;
        self.connect(soc_model).map_err(|error| blame(&findings, error))
    }

    /// Loads one graph of a context binary, whose inputs and outputs are not converted.
    ///
    /// On the emulator, name its chip with [`Self::connect`] first.
    pub fn load_graph(&self, binary: &[u8], graph: &GraphInfo) -> Result<LoadedMethod> {
        if self.connected.get().is_none() {
            self.connect(None)?;
        }
        LoadedMethod::new(vec![Bound::of_graph(graph, &self.load_context(binary)?)?], Vec::new())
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

fn refuse_errors(findings: &[Finding]) -> Result<()> {
    let errors: Vec<_> = findings.iter().filter(|finding| finding.is_error()).cloned().collect();
    if errors.is_empty() {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Refused, errors))
    }
}

/// Once QNN has refused, what was only doubtful is the likeliest cause, and says more than QNN's number.
fn blame(warnings: &[Finding], mut error: Error) -> Error {
    let says_nothing_of_loading = [Code::NotChecked, Code::ArtifactFailedVerification];
    let suspects = warnings
        .iter()
        .filter(|warning| !says_nothing_of_loading.contains(&warning.code));
    error.findings.splice(
        ..0,
        suspects.map(|suspect| suspect.clone().with_severity(Severity::Error)),
    );
    error
}

pub(crate) fn unreadable(reason: impl ToString) -> Error {
    let fix = "Copy or compile it again, for this chip and with an SDK that is no newer than these libraries.";
    Error::bad_input(Code::ContextUnreadable, reason.to_string(), fix)
}
