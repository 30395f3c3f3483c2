//! The numbers of the fields and types that hexlift uses in an ExecuTorch program.

use hexlift_tensor::DType;

macro_rules! slots {
    ($($table:ident { $($name:ident = $slot:literal),* })*) => {$(
        pub(super) mod $table {
            $(pub const $name: u16 = $slot;)*
        }
    )*};
}

slots! {
    program { METHODS = 1, INLINE_PAYLOADS = 3, SEGMENTS = 4, CONSTANTS = 5 }
    segment { OFFSET = 0, SIZE = 1 }
    constants { SEGMENT = 0, OFFSETS = 1 }
    method { NAME = 0, VALUES = 2, INPUTS = 3, OUTPUTS = 4, CHAINS = 5, OPERATORS = 6, DELEGATES = 7, ARENA_SIZES = 8 }
    variant { TAG = 0, VALUE = 1 }
    tensor { DTYPE = 0, SIZES = 2, AXIS_ORDER = 3, ALLOCATION = 6, EXTRA = 9 }
    allocation { ARENA = 0, OFFSET_LOW = 1, OFFSET_HIGH = 2 }
    extra { NAME = 1 }
    chain { INPUTS = 0, OUTPUTS = 1, INSTRUCTIONS = 2 }
    call { CALLEE = 0, ARGUMENTS = 1 }
    operator { NAME = 0, OVERLOAD = 1 }
    delegate { ID = 0, PAYLOAD = 1, SPECS = 2 }
    reference { LOCATION = 0, INDEX = 1 }
    inline_payload { BYTES = 0 }
    setting { KEY = 0, VALUE = 1 }
}

pub(super) const TENSOR_VALUE: u8 = 5;
pub(super) const KERNEL_CALL: u8 = 1;
pub(super) const DELEGATE_CALL: u8 = 2;
pub(super) const FREE_CALL: u8 = 5;
pub(super) const IN_SEGMENT: u8 = 1;

pub(super) const DTYPES: [(u8, DType); 14] = [
    (0, DType::Uint8),
    (1, DType::Int8),
    (2, DType::Int16),
    (3, DType::Int32),
    (4, DType::Int64),
    (5, DType::Float16),
    (6, DType::Float32),
    (7, DType::Float64),
    (11, DType::Bool),
    (15, DType::Bfloat16),
    (27, DType::Uint16),
    (28, DType::Uint32),
    (29, DType::Uint64),
    // Sixteen plain bits, which ExecuTorch used for uint16 before it had that type.
    (22, DType::Uint16),
];
