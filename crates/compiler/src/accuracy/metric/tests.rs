use hexlift_diag::Code;
use hexlift_ir::{
    Graph, Imported, Port, Value,
    ops::{Gather, Softmax, Unary},
};
use hexlift_tensor::{DType, Tensor, TensorType};

use super::*;
use crate::accuracy::{Closeness, Padding, Parts};

fn floats(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Tensor {
    Tensor::from_f32(shape, values)
}

/// A scorer for outputs that have these names and the types of `like`, and no graph behind them.
fn scorer(metric: &str, names: &[&str], like: &[Tensor]) -> hexlift_diag::Result<Scorer> {
    let port = |(name, tensor): (&&str, &Tensor)| Port {
        name: (*name).to_owned(),
        ty: tensor.ty().clone(),
    };
    let task = Task::of(&Imported::default()).with_outputs(names.iter().zip(like).map(port).collect());
    task.scorer(&[metric.parse().unwrap()])
}

fn sample<'a>(actual: &'a [Tensor], expected: &'a [Tensor]) -> ScoredSample<'a> {
    ScoredSample {
        inputs: &[],
        expected,
        actual,
        labels: None,
    }
}

fn score(metric: &str, names: &[&str], actual: &[Tensor], expected: &[Tensor]) -> Score {
    let mut scorer = scorer(metric, names, expected).unwrap();
    scorer.add(sample(actual, expected)).unwrap();
    scorer.scores().remove(0)
}

#[test]
fn a_metric_is_parsed_in_any_case_and_spacing() {
    let parsed = |text: &str| text.parse::<Metric>().map(|metric| metric.to_string());
    assert_eq!(parsed(" Top-1 ").unwrap(), "top1=0.97");
    assert_eq!(parsed("COSINE = 95%").unwrap(), "cosine=0.95");
    assert_eq!(parsed("out:0:psnr=35 dB").unwrap(), "out:0:psnr=35");
    for bad in ["top2", "top1=97", "top1=", "cosine=nan", "psnr=-3", ""] {
        assert!(parsed(bad).is_err(), "{bad}");
    }
}

#[test]
fn top_classes_have_wilsons_interval_and_an_accuracy() {
    let choose = |class: usize| [floats(&[1, 3], (0..3).map(|at| f32::from(at == class)))];
    let mut scorer = scorer("top1=0.9", &["logits"], &choose(0)).unwrap();
    for index in 0..100 {
        assert_eq!(scorer.scores()[0].lack().is_some(), index < 10);
        let labelled = ScoredSample {
            labels: Some(&[i64::from(index >= 80)]),
            ..sample(&[], &[])
        };
        let [actual, expected] = [choose(2 * usize::from(index < 5)), choose(0)];
        scorer
            .add(ScoredSample {
                actual: &actual,
                expected: &expected,
                ..labelled
            })
            .unwrap();
    }
    let score = scorer.scores().remove(0);
    let [low, high] = score.interval.unwrap();
    assert_eq!(
        (score.value, score.samples, score.passed, score.is_certain()),
        (0.95, 100, true, false)
    );
    assert!(
        (low - 0.8882).abs() < 1e-3 && (high - 0.9785).abs() < 1e-3,
        "{low} {high}"
    );
    assert_eq!(
        score.accuracy,
        Some(LabelledScore {
            before: 0.8,
            after: 0.75
        })
    );
}

#[test]
fn cosine_psnr_and_overlap_have_their_usual_values() {
    let one = |metric, shape: &[usize], actual: &[f32], expected: &[f32]| {
        let [actual, expected] = [actual, expected].map(|values| [floats(shape, values.to_vec())]);
        score(metric, &["y"], &actual, &expected).value
    };
    assert!((one("cosine", &[1, 2], &[4.0, 3.0], &[3.0, 4.0]) - 0.96).abs() < 1e-9);
    assert_eq!(one("cosine", &[1, 2], &[f32::NAN, 3.0], &[3.0, 4.0]), 0.0);
    assert!((one("psnr", &[1, 2], &[0.01, 0.99], &[0.0, 1.0]) - 40.0).abs() < 1e-3);
    assert!(one("psnr", &[1, 2], &[f32::NAN, 1.0], &[0.0, 1.0]) < 0.0);

    // The object has 200 pixels of 400, and the build finds half of it.
    let mask = |pixels: usize| Vec::from_iter((0..400).map(|at| if at < pixels { 0.9 } else { 0.1 }));
    let overlap = one("masks", &[1, 1, 20, 20], &mask(100), &mask(200));
    assert!((overlap - (0.5 + 2.0 / 3.0) / 2.0).abs() < 1e-9, "{overlap}");
}

#[test]
fn a_metric_that_fits_no_output_is_refused() {
    let classes = [floats(&[1, 10], [0.0; 10])];
    let image = [floats(&[1, 3, 8, 8], [0.0; 192])];
    for (metric, like) in [
        ("boxes", &classes),
        ("masks", &classes),
        ("top1", &image),
        ("z:top1", &classes),
    ] {
        assert_eq!(
            scorer(metric, &["y"], like).unwrap_err().code(),
            Code::MetricMismatch,
            "{metric}"
        );
    }
    let states = [floats(&[1, 8, 16], (0..128).map(|at| at as f32 - 64.0))];
    let error = scorer("boxes", &["y"], &states)
        .unwrap()
        .add(sample(&states, &states))
        .unwrap_err();
    assert_eq!(error.code(), Code::MetricMismatch);
}

#[derive(Clone, Copy)]
struct Object {
    left: f32,
    class: usize,
    score: f32,
}

/// The same objects in each layout that detectors have. A dense one has 40 anchors and 3 classes.
fn layouts(objects: &[Object]) -> Vec<(Vec<&'static str>, Vec<Tensor>)> {
    let count = objects.len();
    let corners = |object: &Object| [object.left, 50.0, object.left + 20.0, 70.0];
    let nothing = Object {
        left: 500.0,
        class: 0,
        score: 0.01,
    };
    let anchors: Vec<Object> = objects.iter().copied().chain([nothing; 40]).take(40).collect();
    let classes = |object: &Object| [0, 1, 2].map(|class| if class == object.class { object.score } else { 0.0 });
    let yolo_row = |object: &Object| {
        [object.left + 10.0, 60.0, 20.0, 20.0]
            .into_iter()
            .chain(classes(object))
    };
    let with_background = |object: &Object| [1.0 - object.score].into_iter().chain(classes(object));
    let list_row = |object: &Object| corners(object).into_iter().chain([object.score, object.class as f32]);
    let anchor_boxes = floats(&[1, 40, 4], anchors.iter().flat_map(corners));
    let probabilities = floats(&[1, 40, 4], anchors.iter().flat_map(with_background));
    vec![
        (
            vec!["y"],
            vec![floats(&[1, 40, 7], anchors.iter().flat_map(yolo_row)).permute(&[0, 2, 1])],
        ),
        (vec!["y"], vec![floats(&[count, 6], objects.iter().flat_map(list_row))]),
        (
            vec!["scores", "boxes"],
            vec![probabilities.clone(), anchor_boxes.clone()],
        ),
        (
            vec!["logits", "boxes"],
            vec![probabilities.map(|p| (p + 1e-6).ln() + 3.0), anchor_boxes],
        ),
        (
            vec!["a", "b", "c"],
            vec![
                floats(&[count, 4], objects.iter().flat_map(corners)),
                Tensor::from_integers(DType::Int64, &[count], objects.iter().map(|object| object.class as i64)),
                floats(&[count], objects.iter().map(|object| object.score)),
            ],
        ),
    ]
}

#[test]
fn detections_match_in_any_order_and_layout_unless_they_are_spoiled() {
    let object = |at: usize| Object {
        left: 30.0 * at as f32,
        class: at % 3,
        score: 0.9 - 0.05 * at as f32,
    };
    let objects: Vec<Object> = (0..10).map(object).collect();
    let changed = |change: fn(Object) -> Object| Vec::from_iter(objects.iter().rev().copied().map(change));
    let cases = [
        (
            "reordered",
            changed(|o| Object {
                left: o.left + 0.1,
                score: o.score - 0.01,
                ..o
            }),
            1.0,
        ),
        (
            "lower scores",
            changed(|o| Object {
                score: 0.7 * o.score,
                ..o
            }),
            0.0,
        ),
        (
            "other classes",
            changed(|o| Object {
                class: (o.class + 1) % 3,
                ..o
            }),
            0.0,
        ),
        (
            "moved",
            changed(|o| Object {
                left: o.left + 5.0,
                ..o
            }),
            0.0,
        ),
        ("two lost", objects[2..].to_vec(), 8.0 / 9.0),
        ("all lost", Vec::new(), 0.0),
    ];
    for (case, found, value) in cases {
        for ((names, actual), (_, expected)) in layouts(&found).into_iter().zip(layouts(&objects)) {
            let score = score("boxes", &names, &actual, &expected);
            assert_eq!(
                (score.value, score.outputs.len()),
                (value, names.len()),
                "{case}: {names:?}"
            );
        }
    }
    for (names, nothing) in layouts(&[]) {
        let score = score("boxes", &names, &nothing, &nothing);
        assert!(score.lack().is_some() && !score.passed, "{names:?}");
    }
}

#[test]
fn a_detection_at_the_threshold_may_fall_on_either_side() {
    let object = |left, score| Object { left, class: 1, score };
    let [actual, expected] = [vec![object(0.0, 0.79)], vec![object(0.0, 0.8), object(40.0, 0.255)]]
        .map(|objects| layouts(&objects).remove(1).1);
    assert_eq!(score("boxes", &["y"], &actual, &expected).value, 1.0);
}

#[test]
fn a_list_with_no_confident_detection_is_judged_by_its_best() {
    let list = |gain: f32| {
        let objects = [(0.0, 0.02), (40.0, 0.015), (80.0, 0.001)].map(|(left, score)| Object {
            left,
            class: 1,
            score: gain * score,
        });
        layouts(&objects).remove(1).1
    };
    let [close, spoiled] = [0.98, 0.5].map(|gain| score("boxes", &["y"], &list(gain), &list(1.0)));
    assert_eq!((close.value, close.compared, spoiled.value), (1.0, Some(2.0), 0.0));
}

/// Four tokens of four features attend to themselves, or to `keys` from another input. The outputs are the states, and
/// the first token's state, which is as long as the sequence.
fn attention(mask_name: &str, padded: f64, is_cross: bool) -> Imported {
    let mut g = Graph::default();
    let ty = TensorType::new(DType::Int64, [1, 4]);
    let [ids, other_ids, mask] =
        ["ids", "other_ids", mask_name].map(|name| g.add_model_input(name, ty.clone()).unwrap());
    let table = g.table(DType::Float32, &[9, 4], |at| (at as f64).sin()).unwrap();
    let [queries, others] = [ids, other_ids].map(|ids| g.apply(Gather { axis: 0 }, &[table, ids]).unwrap());
    let keys: Value = if is_cross { others } else { queries };
    let transposed = g.swap_axes(keys, 1, 2).unwrap();
    let scores = g.matmul(queries, transposed).unwrap();
    let flags = g.cast(mask, DType::Float32).unwrap();
    let bias = g
        .affine(flags, 1e4 * (1.0 - 2.0 * padded), 1e4 * (padded - 1.0))
        .unwrap();
    let bias = g.reshape(bias, &[1, 1, 4]).unwrap();
    let scores = g.add(scores, bias).unwrap();
    let weights = g.apply(Softmax { axis: 2, log: false }, &[scores]).unwrap();
    let states = g.matmul(weights, keys).unwrap();
    let first = g.at(states, 1, 0).unwrap();
    g.add_output("hidden", states);
    g.add_output("pooled", first);
    g.into()
}

#[test]
fn only_the_positions_that_a_mask_hides_are_padding() {
    let inputs = |mask: [i64; 4]| {
        [[1, 2, 3, 4], [4, 3, 2, 1], mask].map(|ids| Tensor::from_integers(DType::Int64, &[1, 4], ids))
    };
    let counted = |model: &Imported, mask| {
        let paddings = Padding::of_outputs(model);
        Vec::from_iter(paddings.iter().map(|padding| padding.counted(&inputs(mask))))
    };
    let three_tokens = Some(Vec::from_iter((0..16).map(|at| at < 12)));
    let model = attention("attention_mask", 0.0, false);
    assert_eq!(counted(&model, [1, 1, 1, 0]), [three_tokens.clone(), None]);
    assert_eq!(counted(&model, [0; 4]), [None, None]);
    assert_eq!(
        counted(&attention("key_padding_mask", 1.0, false), [0, 0, 0, 1]),
        [three_tokens.clone(), None]
    );
    assert_eq!(
        counted(&attention("attention_mask", 0.0, true), [1, 1, 1, 0]),
        [None, None]
    );

    let inputs = inputs([1, 1, 1, 0]);
    let expected = model.run(&inputs).unwrap();
    let spoiled = |token: usize| {
        let values = expected[0].to_f32().into_iter().enumerate();
        floats(
            &[1, 4, 4],
            values.map(|(at, value)| if at / 4 == token { -value } else { value }),
        )
    };
    for (token, is_harmless) in [(3, true), (2, false)] {
        let actual = [spoiled(token), expected[1].clone()];
        let mut scorer = Task::of(&model).scorer(&["cosine".parse().unwrap()]).unwrap();
        scorer
            .add(ScoredSample {
                inputs: &inputs,
                ..sample(&actual, &expected)
            })
            .unwrap();
        assert_eq!(scorer.passes(), is_harmless);
        let pairs = [(spoiled(token), expected[0].clone())];
        let closeness = Closeness::of_counted(&Parts::whole(&[1, 4, 4]), &pairs, std::slice::from_ref(&three_tokens));
        assert_eq!(closeness.relative_error == 0.0, is_harmless);
    }
}

#[test]
fn the_kind_of_an_output_is_told_from_the_graph() {
    let mut g = Graph::default();
    let x = g
        .add_model_input("x", TensorType::new(DType::Float32, [1, 4, 6]))
        .unwrap();
    let scores = g.unary(Unary::Sigmoid, x).unwrap();
    let detections = g.concat(&[x, scores], 1).unwrap();
    let classes = g.apply(Softmax { axis: 1, log: false }, &[x]).unwrap();
    let other = g.scale(x, 2.0).unwrap();
    for (name, value) in [("a", detections), ("b", classes), ("c", other), ("text_embeds", x)] {
        g.add_output(name, value);
    }
    let plain = Task::of(&g.into()).plain_metrics();
    assert_eq!(
        Vec::from_iter(plain.iter().map(Metric::to_string)),
        ["a:boxes=0.9", "b:top1=0.97", "text_embeds:cosine=0.99"]
    );
}

#[test]
fn a_function_is_averaged_and_must_be_finite() {
    let function = MetricFunction::new("first", |sample| Ok(sample.actual[0].1.to_f64()[0]));
    let port = Port {
        name: "y".to_owned(),
        ty: TensorType::new(DType::Float32, [1]),
    };
    let task = Task::of(&Imported::default()).with_outputs(vec![port]);
    let mut scorer = task.scorer(&[Metric::custom(function, 2.5)]).unwrap();
    let mut add = |value: f32| scorer.add(sample(&[floats(&[1], [value])], &[floats(&[1], [0.0])]));
    add(1.0).unwrap();
    add(3.0).unwrap();
    assert_eq!(add(f32::NAN).unwrap_err().code(), Code::MetricFailed);
    let score = scorer.scores().remove(0);
    assert_eq!((score.name.as_str(), score.value, score.passed), ("first", 2.0, false));
}
