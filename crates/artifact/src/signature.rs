//! Tells a file's format from its first bytes.

/// How many bytes are looked at.
pub(crate) const HEAD_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signature {
    Context,
    Pte,
    Tflite,
    Zip,
    Elf,
    Onnx,
    Json,
}

impl Signature {
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        Some(match bytes {
            // Two small big-endian numbers, the version of the format.
            [0, 0, 0, 1..=9, 0, 0, 0, ..] => Self::Context,
            [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => Self::Pte,
            _ if hexlift_tflite::is_tflite(bytes) => Self::Tflite,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [0x7f, b'E', b'L', b'F', ..] => Self::Elf,
            // The IR version, then the tag of another of the model's fields.
            [0x08, 1..=0x7f, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => Self::Onnx,
            _ if text[..text.len().min(HEAD_BYTES)].trim_ascii_start().starts_with(b"{") => Self::Json,
            _ => return None,
        })
    }
}
