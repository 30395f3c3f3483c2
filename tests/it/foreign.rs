//! `run` and `verify` on artifacts that another tool made: ONNX Runtime's QNN provider.

use hexlift::{DType, Data, RunOptions, Tensor};
use hexlift_onnx::GraphBuilder;
use insta::assert_snapshot;

use crate::{
    fixtures::one_of_each,
    models::ramp,
    stock,
    support::{Folder, named, session},
};

/// A folder with `model.onnx`, and `ctx.onnx` and `ctx_qnn.bin` made from it.
fn compiled_by_peer(model: &GraphBuilder) -> Folder {
    let folder = Folder::with_model(model);
    folder
        .execute(stock::python(&folder, "make_epcontext.py").args(["model.onnx", "ctx.onnx"]))
        .ok();
    folder
}

fn fake_quant(g: &mut GraphBuilder, value: &str, scale: f32, zero_point: i64) -> String {
    let scale = g.scalar(scale);
    let zero_point = g.constant(Tensor::from_integers(DType::Uint8, &[], [zero_point]));
    let quantized = g.op("QuantizeLinear", [value, &scale, &zero_point]);
    g.op("DequantizeLinear", [&quantized, &scale, &zero_point])
}

#[test]
fn floats_are_converted_to_and_from_quantized_inputs_and_outputs() {
    let mut g = GraphBuilder::new(20);
    let x = g.input("x", &[1, 5]);
    let x = fake_quant(&mut g, &x, 1.0 / 32.0, 100);
    let sum = g.op("Add", [&x, &x]);
    fake_quant(&mut g, &sum, 1.0 / 16.0, 120);
    g.graph.nodes.last_mut().unwrap().outputs = vec!["y".to_owned()];
    g.graph
        .outputs
        .push(GraphBuilder::value_info("y", DType::Float32, &[1, 5]));
    let folder = compiled_by_peer(&g);
    let encoding = session().inspect(&folder.path("ctx.onnx")).unwrap().contexts[0].graphs[0].inputs[0].encoding;
    assert_eq!(encoding, Some(hexlift::Encoding::new(8, 1.0 / 32.0, 100)));

    for file in ["ctx.onnx", "ctx_qnn.bin"] {
        folder.hexlift(&format!("verify {file} --against model.onnx")).ok();
        let run = |x| {
            let data = Data::Samples(vec![named(&[("arr_0", x)])]);
            let ran = session().run(&RunOptions::new(folder.path(file), data)).unwrap();
            (
                ran.samples[0][0].1.to_f32(),
                Vec::from_iter(ran.findings.into_iter().map(|finding| finding.severity)),
            )
        };
        let doubled = vec![-2.0, -1.0, 0.0, 1.0, 2.0];
        let quantized = [68, 84, 100, 116, 132];
        assert_eq!(run(ramp(&[1, 5], -1.0, 1.0)), (doubled.clone(), vec![]));
        assert_eq!(
            run(Tensor::from_integers(DType::Uint8, &[1, 5], quantized)),
            (doubled, vec![hexlift::Severity::Note])
        );
        assert_eq!(run(ramp(&[1, 5], 0.0, 255.0)).1, [hexlift::Severity::Warning]);
    }
}

#[test]
fn the_nodes_that_were_left_to_the_cpu_run_there() {
    let mut g = GraphBuilder::new(20);
    let x = g.input("x", &[2, 3, 3]);
    let x = g.op("Tanh", [&x]);
    let x = g.op("Det", [&x]);
    let y = g.op("Sigmoid", [&x]);
    g.output("y", &y);
    let folder = compiled_by_peer(&g);
    let method = session().inspect(&folder.path("ctx.onnx")).unwrap().methods.remove(0);
    assert_eq!(
        (method.partitions.len(), method.cpu_operators.get("Det")),
        (2, Some(&1))
    );
    folder.hexlift("verify ctx.onnx --against model.onnx").ok();
}

#[test]
fn each_kind_of_file_is_run_or_refused_with_the_reason() {
    let (folder, names) = one_of_each();
    let verify = |name| folder.hexlift(&format!("verify {name} --against model.onnx -q"));
    names[..5].iter().for_each(|name| drop(verify(name).ok()));
    assert_snapshot!(
        names[5..]
            .iter()
            .map(|name| verify(name).to_string())
            .collect::<String>()
    );
}
