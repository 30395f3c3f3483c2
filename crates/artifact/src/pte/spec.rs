//! The QNN delegate's settings. In 1.1 a field was dropped from the root table and from the HTP's, with no marker.

use hexlift_flatbuffer::{Buffer, Field, Malformed, finish};
use hexlift_target::{PteLayout, Soc};

use super::payload::Wrapping;

const CHIP: u16 = 0;
const BACKEND: u16 = 1;
/// This slot exists up to 1.0. The slots after it are numbered here as in 1.1, and were one higher.
const GRAPH_NAMES: u16 = 2;
const LIBRARY_PATH: u16 = 2;
const LOG_LEVEL: u16 = 3;
const COMPILE_ON_DEVICE: u16 = 4;
const FOREIGN_BINARY: u16 = 8;
const SAVER_FOLDER: u16 = 10;
const OP_PACKAGES: u16 = 11;

const HTP_SETTINGS: u16 = 1;
const PRECISION: u16 = 2;

/// What a reader needs of the settings.
pub(super) struct Spec {
    pub soc_model: Option<u32>,
    pub is_fp16: Option<bool>,
    pub compiles_on_device: bool,
    /// The binary was made by another tool, so its tensors do not have ExecuTorch's names.
    pub has_foreign_binary: bool,
    pub layout: PteLayout,
}

pub(super) fn read(bytes: &[u8], wrapping: Wrapping) -> Result<Spec, Malformed> {
    const HIGHEST_LOG_LEVEL: u32 = 5;
    let buffer = Buffer::new(bytes);
    let root = buffer.root()?;
    // Slot 3 holds a log level, or in the old form the offset of a string. Only 4 can be either.
    let names = root.bytes(GRAPH_NAMES)?;
    let is_old = match root.u32(LOG_LEVEL)? {
        4 => !names.is_empty() && !names.ends_with(b".so"),
        level => level > HIGHEST_LOG_LEVEL,
    };
    // From 0.7 the names are a list, whose first bytes are offsets and not letters.
    let has_one_name = !names.is_empty() && names.iter().all(u8::is_ascii_graphic);
    let layout = match wrapping {
        Wrapping::None if is_old => PteLayout::V0_3,
        Wrapping::Flatbuffer if is_old => PteLayout::V0_5,
        Wrapping::ShortHeader if is_old && has_one_name => PteLayout::V0_6,
        Wrapping::ShortHeader if is_old => PteLayout::V0_7,
        Wrapping::ShortHeader => PteLayout::V1_1,
        _ => PteLayout::V1_2,
    };
    let flag = |slot: u16| root.u8(slot + u16::from(is_old)).map(|flag| flag != 0);
    let htp = root
        .optional_table(BACKEND)?
        .map(|backend| backend.optional_table(HTP_SETTINGS))
        .transpose()?
        .flatten();
    Ok(Spec {
        soc_model: root
            .optional_table(CHIP)?
            .map(|chip| chip.u32(0))
            .transpose()?
            .filter(|&model| model != 0),
        is_fp16: htp
            .map(|htp| htp.u32(PRECISION))
            .transpose()?
            .map(|precision| precision == 1),
        compiles_on_device: flag(COMPILE_ON_DEVICE)?,
        has_foreign_binary: flag(FOREIGN_BINARY)?,
        layout,
    })
}

/// The runtime reads this without checking it, and crashes if a table or string that it expects is absent.
pub(super) fn write(
    soc: &Soc,
    graph_names: Vec<String>,
    shares_weights: bool,
    uses_fp16: bool,
    layout: PteLayout,
) -> Vec<u8> {
    use Field::{Table, Tables, Text, Texts, U8, U32};
    const HTP: u32 = 2;
    const BURST_MODE: (u16, Field) = (1, U32(2));
    const OLD_SKEL_FOLDER: u16 = 4;
    const CONVOLVE_ON_HMX: u16 = 4;
    const FOLD_RELU: u16 = 6;
    const SHARE_WEIGHTS: u16 = 8;
    const LOG_ERRORS: u32 = 1;

    let is_old = layout < PteLayout::V1_1;
    let shift = u16::from(is_old);
    let empty = || Text(String::new());
    let mut htp = vec![
        BURST_MODE,
        (PRECISION, U32(uses_fp16.into())),
        (CONVOLVE_ON_HMX + shift, U8(1)),
        (FOLD_RELU + shift, U8(1)),
        (SHARE_WEIGHTS + shift, U8(shares_weights.into())),
    ];
    if is_old {
        htp.push((OLD_SKEL_FOLDER, empty()));
    }
    let npu = vec![(0, U32(soc.htp_arch)), (1, U32(soc.vtcm_mb.unwrap_or(0)))];
    let mut root = vec![
        (CHIP, Table(vec![(0, U32(soc.model)), (1, Table(npu))])),
        (BACKEND, Table(vec![(0, U32(HTP)), (HTP_SETTINGS, Table(htp))])),
        (LIBRARY_PATH + shift, empty()),
        (LOG_LEVEL + shift, U32(LOG_ERRORS)),
        (SAVER_FOLDER + shift, empty()),
        (OP_PACKAGES + shift, Table(vec![(0, Tables(Vec::new()))])),
    ];
    if is_old {
        root.push((GRAPH_NAMES, Texts(graph_names)));
    }
    finish(&root, None)
}
