//! A safe API over LiteRT's C interface, which runs a `.tflite` model on the CPU. The library is loaded at run time.

#![expect(unsafe_code, reason = "this is the border with C")]

mod abi;

use std::{ffi::CString, fmt, path::Path, ptr};

use hexlift_tensor::{DType, Tensor, TensorType};

use crate::abi::{Api, Handle, Layout, RankedType};

/// Why a call failed. LiteRT writes its own reason to the standard error.
#[derive(Debug)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

type Result<T> = std::result::Result<T, Error>;

fn check(step: &str, status: abi::Status) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error(format!("{step} failed with status {status}"))),
    }
}

/// An object of LiteRT's, which is destroyed with this.
struct Owned {
    handle: Handle,
    destroy: abi::Destroy,
}

impl Owned {
    /// `create` gets the place for the handle.
    fn new(step: &str, destroy: abi::Destroy, create: impl FnOnce(*mut Handle) -> abi::Status) -> Result<Self> {
        let mut handle = ptr::null_mut();
        check(step, create(&raw mut handle))?;
        Ok(Self { handle, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and `destroy` is the function for its kind.
        unsafe { (self.destroy)(self.handle) }
    }
}

/// The loaded library.
pub struct LiteRt {
    environment: Owned,
    api: Api,
}

/// The first signature of a model, ready to run. Its fields are destroyed in their order.
pub struct Interpreter<'a> {
    compiled: Owned,
    _options: Owned,
    _model: Owned,
    litert: &'a LiteRt,
}

impl LiteRt {
    /// Loads `libLiteRt.so`, with no accelerator but the CPU's.
    pub fn open(library: &Path) -> Result<Self> {
        let api = Api::load(library).map_err(|error| Error(error.to_string()))?;
        let option = abi::ONLY_THE_CPU;
        // SAFETY: there is one option, and a place for the result.
        let create = |out| unsafe { (api.create_environment)(1, &raw const option, out) };
        let environment = Owned::new("starting", api.destroy_environment, create)?;
        Ok(Self { environment, api })
    }

    /// Reads a model, and prepares its kernels.
    pub fn load(&self, model: &Path) -> Result<Interpreter<'_>> {
        let (api, environment) = (&self.api, self.environment.handle);
        let path = CString::new(model.as_os_str().as_encoded_bytes()).map_err(|error| Error(error.to_string()))?;
        // SAFETY: each handle is live and outlives those that are made from it, and the path ends in a zero.
        unsafe {
            let model = Owned::new("reading it", api.destroy_model, |out| {
                (api.create_model)(environment, path.as_ptr(), out)
            })?;
            let options = Owned::new("making options", api.destroy_options, |out| (api.create_options)(out))?;
            check("choosing the CPU", (api.set_accelerators)(options.handle, abi::CPU))?;
            let compiled = Owned::new("preparing it", api.destroy_compiled, |out| {
                (api.create_compiled)(environment, model.handle, options.handle, out)
            })?;
            Ok(Interpreter {
                compiled,
                _options: options,
                _model: model,
                litert: self,
            })
        }
    }

    fn buffer(&self, ty: &TensorType) -> Result<Buffer<'_>> {
        /// XNNPACK may read a little past the end.
        const SPARE_BYTES: usize = 128;
        let unfit = || Error(format!("LiteRT takes no tensor of type {ty}"));
        let (ranked, size) = (RankedType::of(ty).ok_or_else(unfit)?, ty.bytes().ok_or_else(unfit)?);
        let (api, environment) = (&self.api, self.environment.handle);
        // SAFETY: the environment is live, and the type is read during the call only.
        let create = |out| unsafe {
            (api.create_buffer)(
                environment,
                abi::HOST_MEMORY,
                &raw const ranked,
                size + SPARE_BYTES,
                out,
            )
        };
        let owned = Owned::new("allocating a tensor", api.destroy_buffer, create)?;
        Ok(Buffer { owned, size, api })
    }
}

struct Buffer<'a> {
    owned: Owned,
    size: usize,
    api: &'a Api,
}

impl Buffer<'_> {
    fn with_bytes<T>(&mut self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let mut address = ptr::null_mut();
        // SAFETY: the buffer is live and has at least `size` bytes, which nothing else uses while it is locked.
        unsafe {
            let status = (self.api.lock_buffer)(self.owned.handle, &raw mut address, abi::READ_AND_WRITE);
            check("locking a tensor", status)?;
            let result = work(std::slice::from_raw_parts_mut(address.cast(), self.size));
            check("unlocking a tensor", (self.api.unlock_buffer)(self.owned.handle)).map(|()| result)
        }
    }
}

impl Interpreter<'_> {
    /// Takes the inputs and gives the outputs in the subgraph's order. `output_types` has the element type of each.
    pub fn run(&mut self, inputs: &[Tensor], output_types: &[DType]) -> Result<Vec<Tensor>> {
        let (api, compiled) = (&self.litert.api, self.compiled.handle);
        let mut layouts = vec![Layout::default(); output_types.len()];
        // SAFETY: the model is live, and there is room for that many layouts.
        let status = unsafe { (api.output_layouts)(compiled, 0, layouts.len(), layouts.as_mut_ptr(), true) };
        check("inferring its shapes", status)?;
        let types = output_types.iter().zip(&layouts);
        let types = Vec::from_iter(types.map(|(&dtype, layout)| TensorType::new(dtype, layout.shape())));

        let mut buffers = Vec::new();
        for input in inputs {
            let mut buffer = self.litert.buffer(input.ty())?;
            buffer.with_bytes(|bytes| bytes.copy_from_slice(&input.to_bytes()))?;
            buffers.push(buffer);
        }
        for ty in &types {
            let mut buffer = self.litert.buffer(ty)?;
            buffer.with_bytes(|bytes| bytes.fill(0))?;
            buffers.push(buffer);
        }
        let mut handles = Vec::from_iter(buffers.iter().map(|buffer| buffer.owned.handle));
        let (given, taken) = handles.split_at_mut(inputs.len());
        // SAFETY: the model and the buffers are live, and LiteRT checks their number and sizes.
        let status = unsafe {
            (api.run)(
                compiled,
                0,
                given.len(),
                given.as_mut_ptr(),
                taken.len(),
                taken.as_mut_ptr(),
            )
        };
        check("running it", status)?;

        let read = |(buffer, ty): (&mut Buffer, TensorType)| {
            buffer.with_bytes(|bytes| Tensor::from_bytes(ty, bytes.to_vec()).expect("it has the size of its type"))
        };
        buffers[inputs.len()..].iter_mut().zip(types).map(read).collect()
    }
}
