//! Damaged and hostile artifacts get a clear error.

use hexlift::ErrorKind;
use hexlift_artifact::Item;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use zip::CompressionMethod::{Deflated, Stored};

use crate::{
    fixtures::{genie_config, naming_binary, one_of_each, zip},
    models::product,
    support::{Folder, session},
};

#[test]
fn a_truncated_or_padded_file_is_an_error() {
    let (folder, _) = one_of_each();
    let fails = |what: String, bytes: &[u8]| {
        folder.write("bad", bytes);
        assert_eq!(
            session().inspect(&folder.path("bad")).err().map(|it| it.kind),
            Some(ErrorKind::BadInput),
            "{what}"
        );
    };
    for name in ["model.bin", "net.pte", "net.onnx", "net.dlc", "app.apk", "model.onnx"] {
        let whole = folder.read(name);
        for length in [0, 7, 39, whole.len() / 2, whole.len() - 1] {
            fails(format!("{name} cut to {length}"), &whole[..length]);
        }
    }
    for name in ["model.bin", "net.pte", "net.onnx"] {
        fails(format!("{name} padded"), &[folder.read(name), vec![0; 100]].concat());
    }
}

/// Structure lies at the ends of these files, and weights in between.
fn mutate(bytes: &mut [u8], rng: &mut ChaCha8Rng) {
    for _ in 0..rng.random_range(1..4) {
        let reach = (bytes.len() - 4).min([64, 1200, 6000][rng.random_range(0..3)]);
        let distance = rng.random_range(0..reach);
        let at = if rng.random_bool(0.7) {
            distance
        } else {
            bytes.len() - 4 - distance
        };
        match rng.random_range(0..3) {
            0 => bytes[at] ^= 1 << rng.random_range(0..8),
            1 => bytes[at] = rng.random(),
            _ => {
                bytes[at..][..4].copy_from_slice(&[0, u32::MAX, 1 << 31, 1 << 28][rng.random_range(0..4)].to_le_bytes())
            }
        }
    }
}

#[test]
fn a_mutated_file_is_read_or_called_bad_input() {
    let (folder, names) = one_of_each();
    let (mut rng, path) = (ChaCha8Rng::seed_from_u64(0), folder.path("mutant"));
    for name in names {
        let (whole, mut errors) = (folder.read(name), 0);
        for round in 0..600 {
            let mut bytes = whole.clone();
            mutate(&mut bytes, &mut rng);
            folder.write("mutant", bytes);
            // Qualcomm's reader takes a process, so it sees only some of them.
            let error = if round % 20 == 0 {
                session().inspect(&path).err()
            } else {
                Item::open(&path).err()
            };
            assert!(
                error.as_ref().is_none_or(|it| it.kind != ErrorKind::Crash),
                "{name}, round {round}: {error:?}"
            );
            errors += usize::from(error.is_some());
        }
        assert!(errors > 0, "{name}");
    }
}

#[test]
fn a_file_may_name_only_files_in_its_own_folder() {
    let folder = Folder::with_binary(&product(0.5));
    let absolute = folder.path("model.bin").display().to_string();
    folder.write("inner/keep", "");
    std::os::unix::fs::symlink(&absolute, folder.path("inner/link.bin")).unwrap();
    let cases = [
        ("../model.bin", "path-outside-folder"),
        (&absolute, "path-outside-folder"),
        ("link.bin", "path-outside-folder"),
    ];
    for (location, code) in cases.into_iter().chain([("absent.bin", "artifact-incomplete")]) {
        for contents in [naming_binary(location), genie_config(&[location]).into_bytes()] {
            folder.write("inner/file", contents);
            folder.hexlift("inspect inner/file --json").fails(2, code);
        }
    }
    let members = [
        ("a/net.onnx", &naming_binary("../model.bin")[..]),
        ("model.bin", &folder.read("model.bin")),
    ];
    folder.write("both.zip", zip(Stored, &members));
    folder
        .hexlift("inspect both.zip --json")
        .fails(1, "path-outside-folder");
}

#[test]
fn an_archive_that_expands_without_bound_is_refused() {
    let folder = Folder::with_binary(&product(0.5));
    let binary = folder.read("model.bin");
    let nested = (0..6).fold(binary.clone(), |inner, _| zip(Stored, &[("inner", &inner)]));
    folder.write("nested.zip", nested);
    folder
        .hexlift("inspect nested.zip --json")
        .fails(2, "archive-too-large");

    // The size in the archive's directory, which is what a reader plans by.
    let stating = |size: u32| {
        let mut archive = zip(Deflated, &[("model.bin", &binary)]);
        let entry = archive.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap();
        archive[entry + 24..][..4].copy_from_slice(&size.to_le_bytes());
        folder.write("stated.zip", archive);
        folder.hexlift("inspect stated.zip --json")
    };
    stating(4_000_000_000).fails(2, "archive-too-large");
    stating(100).fails(2, "artifact-unreadable");
}
