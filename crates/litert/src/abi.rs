//! The layouts and functions of LiteRT's C interface that are used, as the pinned release has them.

use std::{
    ffi::{c_char, c_int, c_void},
    path::Path,
};

use hexlift_tensor::{DType, TensorType};
use libloading::Library;

pub type Handle = *mut c_void;
pub type Status = c_int;
pub type Destroy = unsafe extern "C" fn(Handle);

pub const CPU: c_int = 1;
pub const HOST_MEMORY: c_int = 1;
pub const READ_AND_WRITE: c_int = 2;
const MOST_AXES: usize = 8;

/// An option of the environment whose value is an integer.
#[repr(C)]
pub struct IntegerOption {
    tag: c_int,
    value: TaggedInteger,
}

#[repr(C)]
struct TaggedInteger {
    kind: c_int,
    number: i64,
}

/// The accelerators that register themselves. The others would be searched for, and their absence logged.
pub const ONLY_THE_CPU: IntegerOption = IntegerOption {
    tag: 24,
    value: TaggedInteger {
        kind: 2,
        number: CPU as i64,
    },
};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// The rank is in the low seven bits. The next says whether there are strides.
    rank_and_flag: u32,
    sizes: [i32; MOST_AXES],
    strides: [u32; MOST_AXES],
}

impl Layout {
    pub fn shape(&self) -> Vec<usize> {
        let sizes = self.sizes.iter().take(self.rank_and_flag as usize & 0x7f);
        sizes.map(|&size| size.max(0) as usize).collect()
    }
}

#[repr(C)]
pub struct RankedType {
    element: c_int,
    layout: Layout,
}

impl RankedType {
    pub fn of(ty: &TensorType) -> Option<Self> {
        let mut layout = Layout {
            rank_and_flag: ty.rank() as u32,
            ..Layout::default()
        };
        for (size, &given) in layout.sizes.get_mut(..ty.rank())?.iter_mut().zip(&ty.shape) {
            *size = given.try_into().ok()?;
        }
        // These are not the numbers of the file format.
        let element = match ty.dtype {
            DType::Float32 => 1,
            DType::Int32 => 2,
            DType::Uint8 => 3,
            DType::Int64 => 4,
            DType::Bool => 6,
            DType::Int16 => 7,
            DType::Int8 => 9,
            DType::Float16 => 10,
            DType::Float64 => 11,
            DType::Uint64 => 13,
            DType::Uint32 => 16,
            DType::Uint16 => 17,
            DType::Bfloat16 => 19,
            _ => return None,
        };
        Some(Self { element, layout })
    }
}

macro_rules! api {
    ($($field:ident = $symbol:literal: $ty:ty;)*) => {
        pub struct Api {
            $(pub $field: $ty,)*
        }

        impl Api {
            /// The library stays loaded for good, since its threads may outlive any owner.
            pub fn load(path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the file is LiteRT's library, whose functions have these types.
                unsafe {
                    let library: &Library = Box::leak(Box::new(Library::new(path)?));
                    Ok(Self { $($field: *library.get($symbol)?,)* })
                }
            }
        }
    };
}

api! {
    create_environment = "LiteRtCreateEnvironment": unsafe extern "C" fn(c_int, *const IntegerOption, *mut Handle) -> Status;
    create_model = "LiteRtCreateModelFromFile": unsafe extern "C" fn(Handle, *const c_char, *mut Handle) -> Status;
    create_options = "LiteRtCreateOptions": unsafe extern "C" fn(*mut Handle) -> Status;
    set_accelerators = "LiteRtSetOptionsHardwareAccelerators": unsafe extern "C" fn(Handle, c_int) -> Status;
    create_compiled = "LiteRtCreateCompiledModel": unsafe extern "C" fn(Handle, Handle, Handle, *mut Handle) -> Status;
    output_layouts = "LiteRtGetCompiledModelOutputTensorLayouts":
        unsafe extern "C" fn(Handle, usize, usize, *mut Layout, bool) -> Status;
    create_buffer = "LiteRtCreateManagedTensorBuffer":
        unsafe extern "C" fn(Handle, c_int, *const RankedType, usize, *mut Handle) -> Status;
    lock_buffer = "LiteRtLockTensorBuffer": unsafe extern "C" fn(Handle, *mut *mut c_void, c_int) -> Status;
    unlock_buffer = "LiteRtUnlockTensorBuffer": unsafe extern "C" fn(Handle) -> Status;
    run = "LiteRtRunCompiledModel": unsafe extern "C" fn(Handle, usize, usize, *mut Handle, usize, *mut Handle) -> Status;
    destroy_environment = "LiteRtDestroyEnvironment": Destroy;
    destroy_model = "LiteRtDestroyModel": Destroy;
    destroy_options = "LiteRtDestroyOptions": Destroy;
    destroy_compiled = "LiteRtDestroyCompiledModel": Destroy;
    destroy_buffer = "LiteRtDestroyTensorBuffer": Destroy;
}
