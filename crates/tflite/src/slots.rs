//! Where each table of the format has its fields. A union takes two slots: its tag, and then its table.

pub mod model {
    pub const VERSION: u16 = 0;
    pub const OPERATOR_CODES: u16 = 1;
    pub const SUBGRAPHS: u16 = 2;
    pub const BUFFERS: u16 = 4;
    pub const METADATA: u16 = 6;
    pub const SIGNATURES: u16 = 7;
}

pub mod code {
    /// Holds the codes below 127.
    pub const NARROW: u16 = 0;
    pub const CUSTOM_NAME: u16 = 1;
    pub const VERSION: u16 = 2;
    pub const WIDE: u16 = 3;
}

pub mod subgraph {
    pub const TENSORS: u16 = 0;
    pub const INPUTS: u16 = 1;
    pub const OUTPUTS: u16 = 2;
    pub const OPERATORS: u16 = 3;
    pub const NAME: u16 = 4;
}

pub mod tensor {
    pub const SHAPE: u16 = 0;
    pub const TYPE: u16 = 1;
    pub const BUFFER: u16 = 2;
    pub const NAME: u16 = 3;
    pub const QUANTIZATION: u16 = 4;
    pub const IS_VARIABLE: u16 = 5;
    pub const SPARSITY: u16 = 6;
    pub const DECLARED_SHAPE: u16 = 7;
    pub const HAS_RANK: u16 = 8;
    pub const EXTERNAL_BUFFER: u16 = 10;
}

pub mod quantization {
    pub const SCALES: u16 = 2;
    pub const ZERO_POINTS: u16 = 3;
    pub const DETAILS: u16 = 4;
    pub const AXIS: u16 = 6;
    /// The tag of the details for blocks.
    pub const BLOCKWISE: u8 = 2;
}

pub mod blocks {
    pub const SCALES: u16 = 0;
    pub const ZERO_POINTS: u16 = 1;
    pub const SIZE: u16 = 2;
}

pub mod sparsity {
    pub const ORDER: u16 = 0;
    pub const BLOCKED_AXES: u16 = 1;
    pub const LEVELS: u16 = 2;
}

pub mod level {
    pub const IS_COMPRESSED: u16 = 0;
    pub const SIZE: u16 = 1;
    pub const SEGMENTS: u16 = 2;
    pub const INDICES: u16 = 4;
}

pub mod operator {
    pub const CODE: u16 = 0;
    pub const INPUTS: u16 = 1;
    pub const OUTPUTS: u16 = 2;
    pub const OPTIONS: u16 = 3;
    pub const CUSTOM_OPTIONS: u16 = 5;
    /// The offset and then the size of custom options that lie after the FlatBuffer.
    pub const LARGE_CUSTOM_OPTIONS: u16 = 9;
    /// A second union, since the first is full.
    pub const LATER_OPTIONS: u16 = 11;
}

pub mod buffer {
    pub const DATA: u16 = 0;
    /// The offset and then the size of data that lies after the FlatBuffer.
    pub const LARGE_DATA: u16 = 1;
}

/// An entry of the metadata, which names a buffer, or of a signature, which names a tensor.
pub mod entry {
    pub const NAME: u16 = 0;
    pub const INDEX: u16 = 1;
}

pub mod signature {
    pub const INPUTS: u16 = 0;
    pub const OUTPUTS: u16 = 1;
    pub const KEY: u16 = 2;
    pub const SUBGRAPH: u16 = 4;
}
