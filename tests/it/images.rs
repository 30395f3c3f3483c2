//! `--image-input`.

use hexlift::{DType, Tensor};
use hexlift_onnx::GraphBuilder;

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
    let floats =
        levels.to_f32().into_iter().enumerate().map(|(at, level)| (level / 255.0 - mean[at / 64]) / deviation[at / 64]);
    let floats = Tensor::from_f32(&[1, 3, 8, 8], floats);
    let expected = session().run_on_cpu(&folder.path("model.onnx"), &[named(&[("image", floats.clone())])]).unwrap();
    let expected = &expected[0][0].1;

    let last = |image: &Tensor| image.permute(&[0, 2, 3, 1]);
    for (form, passed) in [("nhwc", last(&floats)), ("image=NHWC_uint8", last(&levels)), ("nchw-uint8", levels.clone())]
    {
        folder.write_npz("x.npz", &[("image", passed)]);
        folder.hexlift(&format!("compile model.onnx --soc SM8650 --image-input {form} {STATISTICS}")).ok();
        folder.hexlift("verify model.bin --against model.onnx --layers --input x.npz").ok();
        let actual = folder.run("x.npz").remove(0).remove(0).1.to_f32();
        let limit = 0.01 * expected.largest_magnitude();
        assert!(actual.iter().zip(expected.to_f32()).all(|(a, b)| (a - b).abs() < limit), "{form}: {actual:?}");
    }
}

#[test]
fn a_quantized_graph_is_calibrated_on_the_levels_of_photographs() {
    let folder = Folder::with_model(&tower());
    fs_err::create_dir(folder.path("photos")).unwrap();
    for index in 1..5 {
        let pixel = |x: u32, y: u32| image::Rgb([x * 21, y * 21, (x * y * index) % 256].map(|level| level as u8));
        image::RgbImage::from_fn(12, 12, pixel).save(folder.path(&format!("photos/{index}.png"))).unwrap();
    }
    let flags = format!("--precision w8a16 --calibration photos --image-input nhwc-uint8 {STATISTICS} --min-snr 30");
    folder.hexlift(&format!("compile model.onnx --soc QCS6490 -o model.pte {flags}")).ok();
    folder.hexlift("verify model.pte --against model.onnx --input photos --layers").ok();
    folder.hexlift("run model.pte --input photos/1.png -o y.npz").ok();

    // The graph applies the statistics, so naming the same again changes nothing, and others are a mistake.
    folder.hexlift(&format!("run model.pte --input photos/1.png -o same.npz {STATISTICS}")).ok();
    assert!(folder.read("same.npz") == folder.read("y.npz"));
    folder.hexlift("run model.pte --input photos/1.png -o y.npz --mean 0.5 --json").fails(2, "input-mismatch");
    assert!(folder.hexlift("inspect model.pte").ok().stdout.contains("image: channels last, as levels"));

    let again = "compile model.onnx --soc QCS6490 -o again.pte --encodings model.pte.encodings --no-verify --json";
    folder.hexlift(again).ok();
    assert!(folder.read("again.pte") == folder.read("model.pte"));
    folder.hexlift(&format!("{again} --image-input nhwc-uint8")).fails(2, "usage");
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
        assert!(refused.fails(2, "usage")["message"].as_str().unwrap().contains(reason), "{refused}");
    }
}

#[test]
fn a_model_that_takes_the_channels_last_keeps_its_axes() {
    let mut g = GraphBuilder::new(20);
    let image = g.input("image", &[1, 6, 8, 3]);
    let y = g.op("Neg", [&image]);
    g.output("y", &y);
    let (folder, levels) = (Folder::with_model(&g), Tensor::from_integers(DType::Uint8, &[1, 6, 8, 3], 0..144));
    for (form, passed) in [("nhwc-uint8", levels.clone()), ("nchw-uint8", levels.permute(&[0, 3, 1, 2]))] {
        folder.write_npz("x.npz", &[("image", passed)]);
        folder.hexlift(&format!("compile model.onnx --soc SM8650 --image-input {form} --mean 0,100,200")).ok();
        let actual = folder.run("x.npz").remove(0).remove(0).1.to_f32();
        assert!(actual.iter().zip(0..).all(|(y, at)| y.round() as i32 == at % 3 * 100 - at), "{form}: {actual:?}");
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
        let levels = Tensor::from_integers(DType::Uint8, &[2, 3, 5, width], (0..).map(|at| at % 251).take(30 * width));
        folder.write_npz("x.npz", &[("image", levels.permute(&[0, 2, 3, 1]))]);
        folder.hexlift("compile model.onnx --soc SM8650 --image-input nhwc-uint8 --mean 0,100,200").ok();
        let actual = folder.run("x.npz").remove(0).remove(0).1.to_f32();
        let expected = (0..30 * width).map(|at| (at / (5 * width) % 3 * 100) as f32 - (at % 251) as f32);
        assert!(actual.iter().map(|y| y.round()).eq(expected), "width {width}: {actual:?}");
    }
}

#[test]
fn of_several_inputs_that_look_like_images_each_must_be_named() {
    let mut g = GraphBuilder::new(20);
    let (image, depth) = (g.input("image", &[1, 3, 8, 8]), g.input("depth", &[1, 1, 8, 8]));
    let y = g.op("Mul", [&image, &depth]);
    g.output("y", &y);
    let folder = Folder::with_model(&g);
    folder.hexlift("compile model.onnx --soc SM8650 --image-input nhwc-uint8 --json").fails(2, "usage");
    let named = folder.hexlift("compile model.onnx --soc SM8650 --image-input image=nhwc-uint8").ok();
    assert!(named.stderr.contains("passes `image` channels last") && !named.stderr.contains("`depth`"), "{named}");
}
