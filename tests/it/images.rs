//! Image files, their preprocessing, and `--image-input`.

use hexlift::{Code, DType, Data, Preprocessing, Resize, Tensor, TensorType};
use hexlift_onnx::GraphBuilder;
use image::{ImageBuffer, ImageFormat, Luma, Rgb, RgbImage, Rgba, RgbaImage};

use crate::{
    models::{classifier, product, tower},
    support::{Folder, named, session},
};

const STATISTICS: &str = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225";

#[test]
fn each_form_gives_what_the_model_gives_for_the_normalized_image() {
    let folder = Folder::with_model(&classifier());
    let levels = Tensor::from_integers(DType::Uint8, &[1, 3, 8, 8], (0..192).map(|at| at * 37 % 256));
    let (mean, deviation) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
    let floats = levels
        .to_f32()
        .into_iter()
        .enumerate()
        .map(|(at, level)| (level / 255.0 - mean[at / 64]) / deviation[at / 64]);
    let floats = Tensor::from_f32(&[1, 3, 8, 8], floats);
    let expected = session()
        .run_on_cpu(&folder.path("model.onnx"), &[named(&[("image", floats.clone())])])
        .unwrap();
    let expected = &expected[0][0].1;

    let last = |image: &Tensor| image.permute(&[0, 2, 3, 1]);
    for (form, passed) in [
        ("nhwc", last(&floats)),
        ("image=NHWC_uint8", last(&levels)),
        ("nchw-uint8", levels.clone()),
    ] {
        folder.write_npz("x.npz", &[("image", passed)]);
        folder
            .hexlift(&format!(
                "compile model.onnx --soc SM8650 --image-input {form} {STATISTICS}"
            ))
            .ok();
        folder
            .hexlift("verify model.bin --against model.onnx --layers --input x.npz")
            .ok();
        let actual = folder.run("x.npz").remove(0).remove(0).1.to_f32();
        let limit = 0.01 * expected.largest_magnitude();
        assert!(
            actual.iter().zip(expected.to_f32()).all(|(a, b)| (a - b).abs() < limit),
            "{form}: {actual:?}"
        );
    }
}

#[test]
fn a_quantized_graph_is_calibrated_on_the_pixels_of_photographs() {
    let folder = Folder::with_model(&tower());
    fs_err::create_dir(folder.path("photos")).unwrap();
    for index in 1..5 {
        let pixel = |x: u32, y: u32| Rgb([x * 21, y * 21, (x * y * index) % 256].map(|level| level as u8));
        RgbImage::from_fn(12, 12, pixel)
            .save(folder.path(&format!("photos/{index}.png")))
            .unwrap();
    }
    let flags = format!("--precision w8a16 --calibration photos --image-input nhwc-uint8 {STATISTICS} --min-snr 30");
    folder
        .hexlift(&format!("compile model.onnx --soc QCS6490 -o model.pte {flags}"))
        .ok();
    folder
        .hexlift("verify model.pte --against model.onnx --input photos --layers")
        .ok();
    folder.hexlift("run model.pte --input photos/1.png -o y.npz").ok();

    // The graph applies the statistics, so naming the same again changes nothing, and others are a mistake.
    folder
        .hexlift(&format!("run model.pte --input photos/1.png -o same.npz {STATISTICS}"))
        .ok();
    assert!(folder.read("same.npz") == folder.read("y.npz"));
    folder
        .hexlift("run model.pte --input photos/1.png -o y.npz --mean 0.5 --json")
        .fails(2, "input-mismatch");
    assert!(
        folder
            .hexlift("inspect model.pte")
            .ok()
            .stdout
            .contains("image: channels last, as uint8 pixel values")
    );

    let again = "compile model.onnx --soc QCS6490 -o again.pte --encodings model.pte.encodings --no-verify --json";
    folder.hexlift(again).ok();
    assert!(folder.read("again.pte") == folder.read("model.pte"));
    folder
        .hexlift(&format!("{again} --image-input nhwc-uint8"))
        .fails(2, "usage");
}

#[test]
fn what_is_no_image_is_refused() {
    let folder = Folder::with_model(&product(1.0));
    for (flags, reason) in [
        ("nhwc", "finds no float input"),
        ("x=nhwc", "is not an image"),
        ("y=nhwc", "is no input"),
        ("nhwc --image-input nchw-uint8", "two values"),
        ("hwc", "write nhwc"),
    ] {
        let refused = folder.hexlift(&format!("compile model.onnx --soc SM8650 --json --image-input {flags}"));
        assert!(
            refused.fails(2, "usage")["message"].as_str().unwrap().contains(reason),
            "{refused}"
        );
    }
}

#[test]
fn a_model_that_takes_the_channels_last_keeps_its_axes() {
    let mut g = GraphBuilder::new(20);
    let image = g.input("image", &[1, 6, 8, 3]);
    let y = g.op("Neg", [&image]);
    g.output("y", &y);
    let (folder, levels) = (
        Folder::with_model(&g),
        Tensor::from_integers(DType::Uint8, &[1, 6, 8, 3], 0..144),
    );
    for (form, passed) in [
        ("nhwc-uint8", levels.clone()),
        ("nchw-uint8", levels.permute(&[0, 3, 1, 2])),
    ] {
        folder.write_npz("x.npz", &[("image", passed)]);
        folder
            .hexlift(&format!(
                "compile model.onnx --soc SM8650 --image-input {form} --mean 0,100,200"
            ))
            .ok();
        let actual = folder.run("x.npz").remove(0).remove(0).1.to_f32();
        assert!(
            actual
                .iter()
                .zip(0..)
                .all(|(y, at)| y.round() as i32 == at % 3 * 100 - at),
            "{form}: {actual:?}"
        );
    }
}

#[test]
fn each_channel_keeps_its_own_mean_at_any_width() {
    for width in [1, 7, 12, 96] {
        let mut g = GraphBuilder::new(20);
        let image = g.input("image", &[2, 3, 5, width]);
        let y = g.op("Neg", [&image]);
        g.output("y", &y);
        let folder = Folder::with_model(&g);
        let levels = Tensor::from_integers(
            DType::Uint8,
            &[2, 3, 5, width],
            (0..).map(|at| at % 251).take(30 * width),
        );
        folder.write_npz("x.npz", &[("image", levels.permute(&[0, 2, 3, 1]))]);
        folder
            .hexlift("compile model.onnx --soc SM8650 --image-input nhwc-uint8 --mean 0,100,200")
            .ok();
        let actual = folder.run("x.npz").remove(0).remove(0).1.to_f32();
        let expected = (0..30 * width).map(|at| (at / (5 * width) % 3 * 100) as f32 - (at % 251) as f32);
        assert!(
            actual.iter().map(|y| y.round()).eq(expected),
            "width {width}: {actual:?}"
        );
    }
}

#[test]
fn of_several_inputs_that_look_like_images_each_must_be_named() {
    let mut g = GraphBuilder::new(20);
    let (image, depth) = (g.input("image", &[1, 3, 8, 8]), g.input("depth", &[1, 1, 8, 8]));
    let y = g.op("Mul", [&image, &depth]);
    g.output("y", &y);
    let folder = Folder::with_model(&g);
    folder
        .hexlift("compile model.onnx --soc SM8650 --image-input nhwc-uint8 --json")
        .fails(2, "usage");
    let named = folder
        .hexlift("compile model.onnx --soc SM8650 --image-input image=nhwc-uint8")
        .ok();
    assert!(
        named.stderr.contains("passes `image` channels last") && !named.stderr.contains("`depth`"),
        "{named}"
    );
}

fn pixels(
    folder: &Folder,
    file: &str,
    how: Preprocessing,
    dtype: DType,
    shape: [usize; 4],
) -> hexlift::Result<Vec<f32>> {
    let inputs = [("x".to_owned(), TensorType::new(dtype, shape))];
    Ok(
        session().read_data(&Data::Images(folder.path(file), how), &inputs)?[0][0]
            .1
            .to_f32(),
    )
}

#[test]
fn each_format_gives_the_same_pixels_and_none_may_be_truncated() {
    let folder = Folder::new();
    let image = RgbImage::from_fn(64, 64, |x, y| Rgb([4 * x, 4 * y, 2 * (x + y)].map(|level| level as u8)));
    let read = |name| pixels(&folder, name, Preprocessing::default(), DType::Uint8, [1, 64, 64, 3]);
    for (name, format, error) in [
        ("a.png", ImageFormat::Png, 0.0),
        ("a.webp", ImageFormat::WebP, 0.0),
        ("a.BMP", ImageFormat::Bmp, 0.0),
        ("a.tif", ImageFormat::Tiff, 0.0),
        ("a.jfif", ImageFormat::Jpeg, 12.0),
    ] {
        image.save_with_format(folder.path(name), format).unwrap();
        let levels = read(name).unwrap();
        assert!(
            levels
                .iter()
                .zip(image.iter())
                .all(|(&a, &b)| (a - f32::from(b)).abs() <= error),
            "{name}"
        );
        let whole = folder.read(name);
        for length in [0, whole.len() / 2, whole.len() * 9 / 10] {
            folder.write(name, &whole[..length]);
            assert_eq!(
                read(name).unwrap_err().findings[0].code,
                Code::InputUnreadable,
                "{name}, {length} bytes"
            );
        }
    }
}

#[test]
fn transparency_goes_over_white_and_16_bits_are_kept() {
    let folder = Folder::new();
    let read = |name, dtype, shape| pixels(&folder, name, Preprocessing::default(), dtype, shape).unwrap();
    let alphas = [0, 51, 255];
    RgbaImage::from_fn(3, 1, |x, _| Rgba([0, 255, 0, alphas[x as usize]]))
        .save(folder.path("clear.png"))
        .unwrap();
    assert_eq!(read("clear.png", DType::Uint8, [1, 3, 1, 3])[..3], [255.0, 204.0, 0.0]);

    for name in ["deep.png", "deep.tiff"] {
        let levels = [1_u16, 1000, 65535];
        ImageBuffer::from_fn(3, 1, |x, _| Luma([levels[x as usize]]))
            .save(folder.path(name))
            .unwrap();
        assert_eq!(
            read(name, DType::Float32, [1, 1, 1, 3]),
            levels.map(|level| f32::from(level) / 65535.0)
        );
        assert_eq!(read(name, DType::Int32, [1, 1, 1, 3]), levels.map(f32::from));
        assert_eq!(read(name, DType::Uint8, [1, 1, 1, 3]), [0.0, 4.0, 255.0]);
    }
}

#[test]
fn letterboxing_keeps_the_proportions_and_bgr_comes_before_the_mean() {
    let folder = Folder::new();
    RgbImage::from_pixel(20, 5, Rgb([200, 100, 0]))
        .save(folder.path("wide.png"))
        .unwrap();
    let mut how = Preprocessing::default();
    how.resize = Resize::LETTERBOX;
    how.bgr = true;
    how.mean = vec![10.0, 0.0, 0.0];
    let values = pixels(&folder, "wide.png", how, DType::Float32, [1, 3, 4, 4]).unwrap();
    let rows = [
        [104.0, -10.0, 104.0, 104.0],
        [114.0, 100.0, 114.0, 114.0],
        [114.0, 200.0, 114.0, 114.0],
    ];
    assert_eq!(
        values,
        Vec::from_iter(rows.as_flattened().iter().flat_map(|&level| [level; 4]))
    );
}

#[test]
fn run_and_verify_prepare_images_as_the_build_did() {
    let folder = Folder::with_model(&classifier());
    RgbImage::from_fn(16, 8, |x, y| Rgb([15 * x as u8, 30 * y as u8, 40]))
        .save(folder.path("a.png"))
        .unwrap();
    let flags = format!("--resize letterbox=0 --bgr {STATISTICS}");
    let run = |artifact: &str, flags: &str| {
        folder
            .hexlift(&format!("run {artifact} --input a.png -o y.npz {flags}"))
            .ok();
        folder.read("y.npz")
    };
    for (artifact, source) in [
        ("q.pte", format!("--precision w8a16 --calibration a.png {flags}")),
        ("again.bin", "--encodings q.pte.encodings --input a.png".to_owned()),
        ("fp16.onnx", format!("--input a.png {flags}")),
        ("levels.bin", format!("--image-input nhwc-uint8 {flags}")),
    ] {
        folder
            .hexlift(&format!("compile model.onnx --soc SM8650 -o {artifact} {source}"))
            .ok();
        let expected = run(artifact, &flags);
        assert!(run(artifact, "") == expected, "{artifact}");
        assert!(run(artifact, "--rgb") != expected, "{artifact}");
        let said = folder
            .hexlift(&format!("verify {artifact} --against model.onnx --input a.png"))
            .ok()
            .stderr;
        assert!(
            said.contains("from its manifest") && said.contains("bars of grey 0, in BGR order"),
            "{said}"
        );
    }
    let one_step_changed = run("fp16.onnx", "--resize crop");
    folder.remove("fp16.onnx.manifest.json");
    assert!(run("fp16.onnx", &format!("--resize crop --bgr {STATISTICS}")) == one_step_changed);
}
