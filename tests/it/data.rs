//! The forms that input data takes, and what is wrong with it.

use hexlift::{DType, Data, Tensor, TensorType};
use hexlift_onnx::GraphBuilder;
use insta::assert_snapshot;

use crate::{
    models::{classifier, mixed_inputs, mixed_types, ramp},
    support::{Folder, named, session},
};

/// An `.npy` file, as NumPy writes it.
fn npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': {shape}, }}");
    [b"\x93NUMPY\x01\0\x76\0", format!("{header:117}\n").as_bytes(), data].concat()
}

/// The first output for some data. It is rounded to fp16, because the NPU sets the last bit when it widens a float.
fn result(folder: &Folder, data: &str) -> Vec<f32> {
    folder.run(data)[0][0].1.cast(DType::Float16).to_f32()
}

fn negation(shape: &[usize]) -> Folder {
    let mut g = GraphBuilder::new(20);
    let x = g.input("x", shape);
    let y = g.op("Neg", [&x]);
    g.output("y", &y);
    Folder::with_binary(&g)
}

#[test]
fn every_form_of_one_tensor_gives_the_same_result() {
    let folder = negation(&[2, 3]);
    let x = ramp(&[2, 3], 1.0, 6.0);
    let big_endian: Vec<u8> = x.to_f32().iter().flat_map(|value| value.to_be_bytes()).collect();
    folder.write_npz("named.npz", &[("other", ramp(&[1], 0.0, 0.0)), ("x", x.clone())]);
    folder.write_npz("UNNAMED.NPZ", &[("arr_0", x.cast(DType::Float64))]);
    folder.write("plain.npy", npy("<f4", "False", "(2, 3)", &x.to_bytes()));
    folder.write(
        "integers.npy",
        npy("<i8", "False", "(2, 3)", &x.cast(DType::Int64).to_bytes()),
    );
    folder.write(
        "fortran.npy",
        npy("<f4", "True", "(2, 3)", &x.permute(&[1, 0]).to_bytes()),
    );
    folder.write("big.npy", npy(">f4", "False", "(2, 3)", &big_endian));
    folder.write("raw/my x.raw", x.to_bytes());
    folder.write("raw/clean.txt", "x:=my x.raw\n");
    folder.write("raw/windows.txt", "\u{feff}#y\r\n\r\n  my x.raw \r\n\r\n");
    folder.write("raw/mac.txt", "#y\rmy x.raw\r");
    let files =
        "raw/mac.txt named.npz UNNAMED.NPZ plain.npy integers.npy fortran.npy big.npy raw/clean.txt raw/windows.txt";
    for file in files.split(' ') {
        assert_eq!(result(&folder, file), [-1.0, -2.0, -3.0, -4.0, -5.0, -6.0], "{file}");
    }
}

#[test]
fn wider_floats_and_narrower_integers_just_work() {
    let folder = Folder::with_binary(&mixed_types());
    let mut inputs = mixed_inputs();
    folder.write_npz("exact.npz", &inputs);
    (inputs[0].1, inputs[1].1) = (inputs[0].1.cast(DType::Int32), inputs[1].1.cast(DType::Float64));
    inputs.reverse();
    folder.write_npz("loose.npz", &inputs);
    assert_eq!(folder.run("loose.npz"), folder.run("exact.npz"));
}

#[test]
fn a_folder_is_one_sample_for_each_file_in_order() {
    let folder = negation(&[1]);
    for (name, value) in [("b.npz", 2.0), ("a.npz", 1.0), (".hidden.npz", 9.0)] {
        folder.write_npz(&format!("samples/{name}"), &[("x", Tensor::from_f32(&[1], [value]))]);
    }
    folder.write("samples/notes.md", "two samples");
    folder.hexlift("run model.bin --input samples -o out.npz").ok();

    // The stacked result is read back as the input of a model with that shape.
    let mut g = GraphBuilder::new(20);
    let y = g.input("y", &[2, 1]);
    let z = g.op("Abs", [&y]);
    g.output("z", &z);
    let reader = Folder::with_binary(&g);
    reader.write("out.npz", folder.read("out.npz"));
    assert_eq!(result(&reader, "out.npz"), [1.0, 2.0]);
}

#[test]
fn an_image_is_resized_and_scaled_and_that_is_said() {
    let folder = negation(&[1, 3, 1, 2]);
    image::RgbImage::from_pixel(5, 4, image::Rgb([255, 0, 255]))
        .save(folder.path("picture.png"))
        .unwrap();
    assert_eq!(result(&folder, "picture.png"), [-1.0, -1.0, 0.0, 0.0, -1.0, -1.0]);
    assert!(
        folder
            .hexlift("run model.bin --input picture.png -o out.npz")
            .ok()
            .stderr
            .contains("scaled to 0..1")
    );
}

#[test]
fn photographs_are_found_in_class_folders_and_turned_upright() {
    use image::ImageEncoder;
    const UPSIDE_DOWN: &[u8] = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x03\0\0\0\0\0\0";
    let folder = negation(&[1, 1, 1, 2]);
    let mut png = Vec::new();
    let mut encoder = image::codecs::png::PngEncoder::new(&mut png);
    encoder.set_exif_metadata(UPSIDE_DOWN.to_vec()).unwrap();
    encoder
        .write_image(&[255, 0], 2, 1, image::ExtendedColorType::L8)
        .unwrap();
    folder.write("photos/cats/1.png", png);
    folder.write("photos/dogs/2.gif", "");
    assert_eq!(result(&folder, "photos"), [0.0, -1.0]);
    assert!(
        folder
            .hexlift("run model.bin --input photos -o out.npz")
            .ok()
            .stderr
            .contains("1 image(s)")
    );
}

#[test]
fn data_that_does_not_fit_is_explained() {
    let folder = Folder::with_binary(&classifier());
    folder.write_npz(
        "name.npz",
        &[
            ("input", ramp(&[1, 3, 8, 8], 0.0, 1.0)),
            ("label", ramp(&[1], 0.0, 1.0)),
        ],
    );
    folder.write_npz("layout.npz", &[("image", ramp(&[1, 8, 8, 3], 0.0, 1.0))]);
    folder.write_npz("size.npz", &[("image", ramp(&[3, 8, 9], 0.0, 1.0))]);
    folder.write_npz("huge.npz", &[("image", ramp(&[1, 3, 8, 8], 1e6, 1e6))]);
    folder.write("short.npy", npy("<f4", "False", "(1, 3, 8, 8)", &[0; 100]));
    folder.write("text.npy", npy("<U3", "False", "(1, 3, 8, 8)", &[]));
    folder.write("empty.npz", "");
    folder.write("short.raw", [0; 100]);
    folder.write("list.txt", "\nshort.raw\n");
    folder.write("nothing/notes.md", "");
    let earlier = folder.read("name.npz");
    folder.write("out.npz", &earlier);
    let files = "name.npz layout.npz size.npz huge.npz short.npy text.npy empty.npz list.txt short.raw nothing";
    let reports = files
        .split(' ')
        .map(|file| folder.hexlift(&format!("run model.bin -q -o out.npz --input {file}")));
    assert_snapshot!(
        reports
            .map(|outcome| outcome.to_string())
            .collect::<Vec<_>>()
            .join("\n")
    );
    assert_eq!(folder.read("out.npz"), earlier);
}

#[test]
fn values_that_an_integer_input_cannot_hold_are_refused() {
    let folder = Folder::with_binary(&mixed_types());
    for (value, status, code) in [(1.5, 2, "input-mismatch"), (1e10, 1, "wrong-output-fp16-overflow")] {
        let mut inputs = mixed_inputs();
        inputs[0].1 = Tensor::from_reals(DType::Float64, &[1, 4], [value; 4]);
        folder.write_npz("input.npz", &inputs);
        folder
            .hexlift("run model.bin --input input.npz -o out.npz --json")
            .fails(status, code);
    }
}

/// The values of each sample, for inputs of these names and shapes.
fn read(folder: &Folder, file: &str, dtype: DType, inputs: &[(&str, &[usize])]) -> Result<Vec<Vec<f64>>, String> {
    let inputs: Vec<_> = inputs
        .iter()
        .map(|&(name, shape)| (name.to_owned(), TensorType::new(dtype, shape)))
        .collect();
    let samples = session()
        .read_data(&Data::Path(folder.path(file)), &inputs)
        .map_err(|error| error.to_string())?;
    assert!(
        samples
            .iter()
            .flatten()
            .zip(inputs.iter().cycle())
            .all(|(found, wanted)| *found.1.ty() == wanted.1)
    );
    Ok(samples
        .iter()
        .map(|sample| sample.iter().flat_map(|(_, tensor)| tensor.to_f64()).collect())
        .collect())
}

#[test]
fn an_array_may_stack_samples_or_lack_its_batch_axis() {
    let folder = Folder::new();
    let x = ramp(&[3, 2], 1.0, 6.0);
    let plain = npy("<f4", "False", "(3, 2)", &x.to_bytes());
    folder.write("batch.npy", &plain);
    folder.write(
        "fortran.npy",
        npy("<f4", "True", "(3, 2)", &x.permute(&[1, 0]).to_bytes()),
    );
    folder.write(
        "compressed.npz",
        crate::fixtures::zip(zip::CompressionMethod::Deflated, &[("x.npy", &plain)]),
    );
    folder.write_npz("other_key.npz", &[("images", x.cast(DType::Float64))]);
    let rows: Vec<_> = (0..3).map(|row| named(&[("x", x.slice(0, row, 1, 1))])).collect();
    hexlift::write_npz(&folder.path("as_run_writes.npz"), &rows).unwrap();
    folder.write_npz("parts/a.npz", &[("x", x.slice(0, 0, 1, 2))]);
    folder.write_npz("parts/b.npz", &[("x", ramp(&[2], 5.0, 6.0))]);
    for file in [
        "batch.npy",
        "fortran.npy",
        "compressed.npz",
        "other_key.npz",
        "as_run_writes.npz",
        "parts",
    ] {
        let samples = read(&folder, file, DType::Float32, &[("x", &[1, 2])]).unwrap();
        assert_eq!(samples, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], "{file}");
    }

    folder.write_npz(
        "two.npz",
        &[("x", ramp(&[4, 1], 1.0, 4.0)), ("gain", ramp(&[2], 8.0, 9.0))],
    );
    let two = |shape: &[usize]| read(&folder, "two.npz", DType::Float32, &[("x", shape), ("gain", &[])]);
    assert_eq!(two(&[2, 1]).unwrap(), [[1.0, 2.0, 8.0], [3.0, 4.0, 9.0]]);
    assert!(
        two(&[1, 1])
            .unwrap_err()
            .contains("4 sample(s) of `x`, and 2 of `gain`")
    );
    assert!(two(&[3, 1]).unwrap_err().contains("whole number of batches"));
    for (shape, reason) in [
        ("(0, 2)", "holds 0 samples"),
        ("(9, 2)", "not a whole"),
        ("(9999999999, 2)", "Save from 1"),
    ] {
        folder.write("bad.npy", npy("<f4", "False", shape, &x.to_bytes()));
        assert!(
            read(&folder, "bad.npy", DType::Float32, &[("x", &[1, 2])])
                .unwrap_err()
                .contains(reason),
            "{shape}"
        );
    }
    let mut flipped = folder.read("as_run_writes.npz");
    let at = flipped
        .windows(4)
        .position(|bytes| bytes == 6_f32.to_le_bytes())
        .unwrap();
    flipped[at] ^= 1;
    folder.write("flipped.npz", flipped);
    assert!(
        read(&folder, "flipped.npz", DType::Float32, &[("x", &[1, 2])])
            .unwrap_err()
            .contains("not a whole")
    );
}

#[test]
fn what_run_writes_can_be_run_and_how_it_was_read_is_said() {
    let folder = negation(&[1, 2]);
    folder.write_npz("x.npz", &[("x", ramp(&[2, 2], 1.0, 4.0))]);
    folder.hexlift("run model.bin --input x.npz -o y.npz").ok();
    let said = folder.hexlift("run model.bin --input y.npz -o z.npz").ok().stderr;
    assert!(
        said.contains("of 2 samples") && said.contains("`y`, is taken for the only input, `x`"),
        "{said}"
    );
    let samples = read(&folder, "z.npz", DType::Float16, &[("y", &[1, 2])]).unwrap();
    assert_eq!(samples, [[1.0, 2.0], [3.0, 4.0]]);
}

#[test]
fn a_raw_file_of_four_byte_elements_is_told_by_its_values() {
    let folder = Folder::new();
    folder.write("list.txt", "x.raw");
    let read_raw = |written, values: [f64; 3], wanted| {
        folder.write("x.raw", Tensor::from_reals(written, &[3], values).to_bytes());
        read(&folder, "list.txt", wanted, &[("x", &[3])])
    };
    for wanted in [DType::Int32, DType::Int64] {
        for written in [DType::Float32, DType::Int32] {
            for values in [[101.0, -7.0, 0.0], [0.0; 3], [-1.0; 3], [1.0, 2.0, 250_000.0]] {
                assert_eq!(
                    read_raw(written, values, wanted).unwrap(),
                    [values],
                    "{written} for {wanted}"
                );
            }
        }
        assert_eq!(
            read_raw(DType::Int32, [1e9, 2e9, 5.0], wanted).unwrap(),
            [[1e9, 2e9, 5.0]]
        );
        for (written, value) in [(DType::Float32, 1.5), (DType::Float32, 2e7), (DType::Int32, 1.3e9)] {
            assert!(
                read_raw(written, [value; 3], wanted).unwrap_err().contains("ambiguous"),
                "{value}"
            );
        }
    }
    assert!(
        read_raw(DType::Int32, [1.0, 2.0, 0.0], DType::Float32)
            .unwrap_err()
            .contains("seems to hold int32")
    );
}
