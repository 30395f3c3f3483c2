//! The wrapping around a context binary in a `.pte`. It changed in 0.5, 0.6 and 1.2.

use hexlift_flatbuffer::{Buffer, Malformed};
use hexlift_target::PteLayout;
use xxhash_rust::xxh3::xxh3_64;

use crate::signature::Signature;

const COMPILED: [u8; 4] = 0x5678_ABCD_u32.to_le_bytes();
const UNCOMPILED: [u8; 4] = 0x1234_ABCD_u32.to_le_bytes();
const SHORT_HEADER: usize = 20;
const LONG_HEADER: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wrapping {
    None,
    Flatbuffer,
    ShortHeader,
    LongHeader,
}

/// The runtime caches contexts by the eight bytes after the magic number. Were they the same in two files, the second
/// would run the first one's network, so they come from the binary's hash.
pub(super) fn header(binary: &[u8], layout: PteLayout) -> Vec<u8> {
    let mut header = [
        &COMPILED[..],
        &xxh3_64(binary).to_le_bytes(),
        &(binary.len() as u64).to_le_bytes(),
    ]
    .concat();
    header.resize(
        if layout >= PteLayout::V1_2 {
            LONG_HEADER
        } else {
            SHORT_HEADER
        },
        0,
    );
    header
}

/// The body of a payload, and what was around it.
pub(super) fn unwrap(payload: &[u8]) -> Result<(&[u8], Wrapping), Malformed> {
    if payload.starts_with(&COMPILED) || payload.starts_with(&UNCOMPILED) {
        let size = payload
            .get(12..)
            .and_then(<[u8]>::first_chunk)
            .map(|&size| u64::from_le_bytes(size) as usize);
        return match size.and_then(|size| payload.len().checked_sub(size)) {
            Some(SHORT_HEADER) => Ok((&payload[SHORT_HEADER..], Wrapping::ShortHeader)),
            Some(LONG_HEADER) => Ok((&payload[LONG_HEADER..], Wrapping::LongHeader)),
            _ => Err(Malformed(
                "a QNN partition does not have the size that its header states",
            )),
        };
    }
    let is_bare = matches!(Signature::of(payload), Some(Signature::Context | Signature::Zip));
    let buffer = Buffer::new(payload);
    // The body follows a signature.
    match buffer.root().and_then(|root| root.bytes(1)) {
        Ok(body) if !is_bare && !body.is_empty() => Ok((body, Wrapping::Flatbuffer)),
        _ => Ok((payload, Wrapping::None)),
    }
}
