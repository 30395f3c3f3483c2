//! Damaged files, other containers, and what hexlift does not read.

use hexlift::ErrorKind;
use hexlift_artifact::Item;
use hexlift_tensor::DType;
use hexlift_tflite::Model;
use insta::assert_snapshot;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use zip::CompressionMethod::Stored;

use super::{
    builder::{Builder, signature},
    operators::{beyond_the_cases, cases, recurrent_layers},
    quantizer::quantized,
    reference::{folder_with, import},
};
use crate::{fixtures::zip, support::Folder};

fn failure_of(bytes: impl AsRef<[u8]>) -> String {
    let folder = Folder::new();
    folder.write("model.tflite", bytes);
    let outcome = folder.hexlift("compile model.tflite --soc SM8650 --quiet");
    assert_eq!(folder.list(""), ["model.tflite"]);
    outcome.to_string()
}

fn edited(line: &str, edit: impl FnOnce(&mut Model)) -> Vec<u8> {
    let mut model = Builder::of([line]).model();
    edit(&mut model);
    model.to_bytes()
}

#[test]
fn each_kind_of_bad_model_is_named() {
    let whole = edited("ABS x:4", |_| ());
    let files = [
        whole[..whole.len() / 2].to_vec(),
        edited("ABS x:4", |model| model.subgraphs[0].outputs = vec![9]),
        edited("ABS x:4 | NEG $", |model| {
            model.subgraphs[0].operators[0].inputs = vec![Some(2)]
        }),
        edited("STABLEHLO_COMPOSITE x:4 decomposition_subgraph_index=0", |_| ()),
        edited("ADD x:4 w:4", |model| {
            model.subgraphs[0].tensors[1].shape = vec![1 << 30]
        }),
        edited(
            "TFLite_Detection_PostProcess x:4 -> f32:4 | UNIQUE $ -> f32 i32",
            |_| (),
        ),
        edited("ADD x:4 w:4", |model| {
            model.subgraphs[0].operators[0].unknown_option = Some(5)
        }),
        edited("ADD x:4 w:4 fused=4", |_| ()),
        edited("ADD x:4 w:4 w:4", |_| ()),
        edited("RESHAPE x:4 i:2", |_| ()),
        [&[0, 0][..], &zip(Stored, &[("hand_detector.tflite", &whole)])].concat(),
        b"LITERTLM\x01\0\0\0".to_vec(),
    ];
    assert_snapshot!(files.map(failure_of).join("\n"));
}

/// Most numbers in the format are small, and take four bytes.
fn mutate(bytes: &mut [u8], rng: &mut ChaCha8Rng) {
    const WORDS: [u32; 10] = [0, 1, 2, 3, 7, 1 << 16, 1 << 28, i32::MAX as u32, 1 << 31, u32::MAX];
    for _ in 0..rng.random_range(1..3) {
        let at = rng.random_range(2..bytes.len() / 4) * 4;
        match rng.random_range(0..3) {
            0 => bytes[at + rng.random_range(0..4)] ^= 1 << rng.random_range(0..8),
            _ => bytes[at..][..4].copy_from_slice(&WORDS[rng.random_range(0..WORDS.len())].to_le_bytes()),
        }
    }
}

#[test]
fn a_mutated_model_is_imported_or_refused() {
    let rounds: usize = std::env::var("HEXLIFT_MUTATIONS").map_or(25, |count| count.parse().unwrap());
    let mut signed = beyond_the_cases().0;
    signed.signatures = vec![signature(
        &signed,
        "main",
        0,
        &["a", "b", "c", "d", "e"],
        &["v", "w", "x", "y"],
    )];
    let mut models = Vec::from_iter(cases(0).map(|case| Builder::of([case]).model()));
    models.extend(cases(16).map(|case| quantized(&Builder::of([case]), DType::Int8)));
    models.push(recurrent_layers().model());
    models.extend(vec![signed; 20]);
    let (folder, mut rng) = (Folder::new(), ChaCha8Rng::seed_from_u64(0));
    let mut outcomes = [0, 0];
    for whole in models.iter().map(Model::to_bytes) {
        for _ in 0..rounds {
            let mut bytes = whole.clone();
            mutate(&mut bytes, &mut rng);
            folder.write("model.tflite", &bytes);
            let error = import(&folder).err();
            assert!(
                error
                    .iter()
                    .all(|it| matches!(it.kind, ErrorKind::BadInput | ErrorKind::Refused)),
                "{error:?}"
            );
            outcomes[usize::from(error.is_some())] += 1;
        }
    }
    assert!(
        outcomes.iter().all(|&count| count > models.len() * rounds / 10),
        "{outcomes:?}"
    );
}

#[test]
fn a_compiled_file_that_is_cut_or_mutated_is_read_or_called_bad_input() {
    let folder = folder_with(&Builder::of(["ADD x:4 x:4"]).model());
    folder
        .hexlift("compile model.tflite --soc SM8650 --no-verify -o npu.tflite")
        .ok();
    let whole = folder.read("npu.tflite");
    let kind_of_error = |bytes: &[u8]| {
        folder.write("bad.tflite", bytes);
        Item::open(&folder.path("bad.tflite")).err().map(|error| error.kind)
    };
    for length in (0..1000).step_by(7).chain([4096, whole.len() - 1]) {
        assert_eq!(kind_of_error(&whole[..length]), Some(ErrorKind::BadInput), "{length}");
    }
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..1000 {
        let mut bytes = whole.clone();
        mutate(&mut bytes[..1024], &mut rng);
        assert!(kind_of_error(&bytes).is_none_or(|kind| kind == ErrorKind::BadInput));
    }
}
