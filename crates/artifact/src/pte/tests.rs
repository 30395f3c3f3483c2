//! The layouts that hexlift reads and does not write, built from their parts.

use hexlift_diag::{Code, Result};
use hexlift_flatbuffer::{
    Field::{self, Bytes, Table, Tables, Text, Texts, U8, U32, U32s, U64},
    finish,
};
use hexlift_target::PteLayout;

use super::{
    slots::*,
    write::{qnn_delegate, tagged, with_header},
};
use crate::{Content, Item};

const BINARY: &[u8] = b"\0\0\0\x02\0\0\0\x02 v2.26.0.240827110523_99241\0";
const SM8550: u32 = 43;

/// The settings up to 1.0, with the names of the graphs before the library's path.
fn old_spec(names: Field) -> Vec<u8> {
    finish(
        &[
            (0, Table(vec![(0, U32(SM8550))])),
            (2, names),
            (3, Text(String::new())),
            (4, U32(2)),
        ],
        None,
    )
}

fn short_header(binary: &[u8]) -> Vec<u8> {
    [
        &0x5678_ABCD_u32.to_le_bytes()[..],
        &[7; 8],
        &(binary.len() as u64).to_le_bytes(),
        binary,
    ]
    .concat()
}

/// `forward` calls QNN, a CPU operator and another backend. Without `segment`, the payload is inline.
fn program(payload: &[u8], spec: &[u8], segment: Option<(u64, u64)>) -> Vec<u8> {
    let value = tagged(
        TENSOR_VALUE,
        vec![(tensor::DTYPE, U8(6)), (tensor::SIZES, U32s(vec![1, 4]))],
    );
    let call = |tag, callee| {
        tagged(
            tag,
            vec![(call::CALLEE, U32(callee)), (call::ARGUMENTS, U32s(vec![0, 1]))],
        )
    };
    let calls = vec![call(DELEGATE_CALL, 0), call(KERNEL_CALL, 0), call(DELEGATE_CALL, 1)];
    let qnn = qnn_delegate(vec![(reference::LOCATION, U8(segment.is_some().into()))], spec);
    let method = vec![
        (method::NAME, Text("forward".into())),
        (method::VALUES, Tables(vec![value; 2])),
        (method::INPUTS, U32s(vec![0])),
        (method::OUTPUTS, U32s(vec![1])),
        (method::CHAINS, Tables(vec![vec![(chain::INSTRUCTIONS, Tables(calls))]])),
        (
            method::OPERATORS,
            Tables(vec![vec![
                (operator::NAME, Text("aten::sin".into())),
                (operator::OVERLOAD, Text("out".into())),
            ]]),
        ),
        (
            method::DELEGATES,
            Tables(vec![qnn, vec![(delegate::ID, Text("XnnpackBackend".into()))]]),
        ),
    ];
    let methods = (program::METHODS, Tables(vec![method]));
    let Some((offset, size)) = segment else {
        let inline = Tables(vec![vec![(inline_payload::BYTES, Bytes(payload.to_vec()))]]);
        return finish(&[methods, (program::INLINE_PAYLOADS, inline)], Some("ET12"));
    };
    let segments = Tables(vec![vec![(segment::OFFSET, U64(offset)), (segment::SIZE, U64(size))]]);
    [
        &with_header(&[methods, (program::SEGMENTS, segments)], payload.len() as u64),
        payload,
    ]
    .concat()
}

fn read(bytes: &[u8]) -> Result<Item> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs_err::write(file.path(), bytes).unwrap();
    Item::open(file.path())
}

#[test]
fn every_old_layout_yields_its_binary_and_its_operators() {
    let one_name = old_spec(Text("executorch".into()));
    let listed = old_spec(Texts(vec!["forward".into()]));
    let in_flatbuffer = finish(&[(0, Text("signature".into())), (1, Bytes(BINARY.to_vec()))], None);
    let cases = [
        (PteLayout::V0_3, BINARY.to_vec(), &one_name),
        (PteLayout::V0_5, in_flatbuffer, &one_name),
        (PteLayout::V0_6, short_header(BINARY), &one_name),
        (PteLayout::V0_7, short_header(BINARY), &listed),
    ];
    for (expected, payload, spec) in cases {
        for segment in [None, Some((0, payload.len() as u64))] {
            let item = read(&program(&payload, spec, segment)).unwrap();
            assert!(
                matches!(item.content, Content::Pte { layout } if layout == Some(expected)),
                "{expected}: {item:?}"
            );
            let context = &item.contexts[0];
            let method = &item.methods[0];
            assert_eq!((&*context.blob, context.stated_soc), (BINARY, Some(SM8550)));
            assert_eq!(context.build_id().unwrap().version.to_string(), "2.26.0");
            assert_eq!(
                Vec::from_iter(method.partitions.iter().map(|partition| &partition.backend)),
                ["QNN", "XnnpackBackend"]
            );
            assert_eq!(method.cpu_operators, [("aten::sin.out".to_owned(), 1)].into());
        }
    }
}

#[test]
fn a_segment_outside_the_file_is_an_error() {
    let spec = old_spec(Text("executorch".into()));
    for segment in [(0, u64::MAX), (u64::MAX, 8), (1, BINARY.len() as u64), (1 << 40, 0)] {
        let error = read(&program(BINARY, &spec, Some(segment))).unwrap_err();
        assert_eq!(error.code(), Code::ArtifactUnreadable, "{segment:?}");
    }
}
