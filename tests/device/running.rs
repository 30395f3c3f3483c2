//! Real graphs on the x86 runner, behind each transport.

use serde_json::Value;

use crate::{
    bench::{Bench, SM8650, SM8750, TRANSPORTS},
    models::{mixed_inputs, mixed_types, ramp, tower},
    seeded_llm,
};

fn sent(deployed: &Value) -> Vec<&str> {
    let files = deployed["files"].as_array().unwrap().iter();
    files
        .filter(|file| file["sent"] == true)
        .map(|file| file["path"].as_str().unwrap())
        .collect()
}

#[test]
fn only_what_changed_is_sent() {
    for transport in TRANSPORTS {
        let bench = Bench::new(transport, SM8650);
        let deploy = || bench.on_device("deploy model.bin --json").ok().json();
        let first = deploy();
        assert!(
            ["lib/libQnnHtp.so", "bin/hexlift-runner", "models/model.bin"]
                .iter()
                .all(|file| sent(&first).contains(file))
        );
        assert_eq!(sent(&deploy()), [""; 0]);

        // The size and the time stay as they were.
        let file = format!("{}/models/model.bin", first["folder"].as_str().unwrap());
        bench
            .shell(&format!(
                "touch -r {file} /tmp/t; printf x | dd of={file} conv=notrunc; touch -r /tmp/t {file}"
            ))
            .ok();
        assert_eq!(sent(&deploy()), ["models/model.bin"]);
        assert!(
            bench
                .shell(first["command"].as_str().unwrap())
                .ok()
                .stdout
                .contains(r#""error":null"#)
        );
    }
}

#[test]
fn a_run_gives_the_emulators_outputs_with_times_and_libraries() {
    for transport in TRANSPORTS {
        let bench = Bench::new(transport, SM8650);
        bench.write("mixed.onnx", mixed_types().to_bytes());
        bench.write_npz("data/a.npz", &mixed_inputs());
        bench.write_npz("data/b.npz", &mixed_inputs());
        for artifact in ["out.bin", "out.pte", "out.onnx --no-embed"] {
            bench
                .hexlift(&format!("compile mixed.onnx --soc SM8650 --no-verify -o {artifact}"))
                .ok();
            let run = format!("run {} --input data --json -o", artifact.split(' ').next().unwrap());
            bench.hexlift(&format!("{run} here.npz")).ok();
            let device = bench
                .on_device(&format!("{run} there.npz --warmup 1 --repeats 3"))
                .ok()
                .json()["device"]
                .take();
            assert!(bench.read("here.npz") == bench.read("there.npz"), "{artifact}");
            assert_eq!(device["latency"]["times_us"].as_array().unwrap().len(), 3);
            assert_eq!(
                device["libraries"][0],
                format!("{}/lib/libQnnHtp.so", device["folder"].as_str().unwrap())
            );
        }
        let verified = bench.on_device("verify model.bin --against model.onnx").ok().stdout;
        assert!(
            verified.starts_with("Error of the emulator on ") && verified.ends_with("passed\n"),
            "{verified}"
        );
        assert_eq!(
            bench
                .shell("find /data /home -name 'scratch.*' -o -name '*.part.*'")
                .stdout,
            ""
        );
    }
}

#[test]
fn a_bundle_answers_on_a_device_as_on_the_emulator() {
    for transport in TRANSPORTS {
        let bench = Bench::new(transport, SM8650);
        let chat = "llm chat bundle --prompt Hello --max-tokens 5 --json";
        seeded_llm::write_model(&bench, "qwen3");
        seeded_llm::build(&bench, "--no-share --no-verify").ok();
        let [here, there] =
            [bench.hexlift(chat), bench.on_device(chat)].map(|outcome| outcome.ok().json()["answers"].take());
        assert!(here == there && here[0]["tokens"][4].is_u64(), "{here} {there}");
        // One runner answers both questions.
        bench.write("questions", "Hello\nAnd?\n");
        let turns = "llm chat bundle --max-tokens 3 --temperature 0.8 --json";
        let mut on_device = bench.reaching(&format!("{turns} --device"));
        on_device.arg(bench.device);
        let [here, there] = [bench.command(turns), on_device].map(|mut command| {
            command.stdin(std::fs::File::open(bench.path("questions")).unwrap());
            bench.execute(&mut command).ok().json()["answers"].take()
        });
        assert!(here == there && here[1]["tokens"][2].is_u64(), "{here} {there}");
        assert_eq!(sent(&bench.on_device("deploy bundle --json").ok().json()), [""; 0]);
    }
}

#[test]
fn the_chip_is_read_from_its_number() {
    let bench = Bench::new("adb", SM8750);
    assert_eq!(
        bench.on_device("compile model.onnx --no-verify --json").ok().json()["outputs"][0]["soc"],
        "SM8750"
    );
    bench.on_device("check model.bin --soc SM8650 --json").fails(2, "usage");
}

#[test]
fn names_stay_text() {
    const NAME: &str = r#"-it's "a" $(touch pwned) `touch pwned` é*"#;
    for transport in TRANSPORTS {
        let bench = Bench::new(transport, SM8650);
        let file = format!("./{NAME}.bin");
        bench.write(&file, bench.read("model.bin"));
        let mut run = bench.reaching("run --input x.npz -o y.npz --device");
        bench
            .execute(run.args([bench.device, &file, "--device-dir", &format!("/tmp/{NAME}")]))
            .ok();
        let build = bench.list(&format!("root/tmp/{NAME}")).remove(0);
        assert_eq!(
            bench.list(&format!("root/tmp/{NAME}/{build}/models")),
            [format!("{NAME}.bin")]
        );
        assert_eq!(
            bench
                .shell("find / -xdev -name pwned; find /data /home -name pwned")
                .stdout,
            ""
        );
    }
}

/// The tests install neither program. Stand-ins keep to their documented files and flags, around the real runner.
#[test]
fn other_runners_get_and_give_files_as_they_document() {
    let bench = Bench::new("adb", SM8650);
    bench.write_npz("data/a.npz", &[("x", ramp(&[1, 32], -1.0, 1.0))]);
    bench.write_npz("data/b.npz", &[("x", ramp(&[1, 32], 2.0, 0.0))]);
    bench
        .hexlift("compile model.onnx --soc SM8650 --no-verify -o model.pte")
        .ok();
    bench.on_device("deploy model.bin").ok();
    let each_line = |flag: &str, step: &str| {
        let flags =
            "while [ $# -gt 0 ]; do case $1 in --*) flag=${1#--} ;; *) eval \"$flag=\\$1\" ;; esac; shift; done";
        format!("set -e; {flags}; n=0\nwhile read -r line; do {step}; n=$((n + 1)); done < ${flag}")
    };
    let net_run = r#"mkdir $output_dir/Result_$n
        hexlift-runner $retrieve_context --inputs "${line#x:=}" --outputs $output_dir/Result_$n/y_native.raw"#;
    bench.script("qnn-net-run", &each_line("input_list", net_run));
    // Each run takes 1.5 ms, and the real program writes the sum over a sample's iterations.
    let executor = r#"echo $((1500 * iteration))e-3 > $output_folder_path/inference_speed.txt
        hexlift-runner ${model_path%.pte}.bin --inputs "$line" --outputs $output_folder_path/output_${n}_0.raw"#;
    bench.script("qnn_executor_runner", &each_line("input_list_path", executor));
    bench.write("libqnn_executorch_backend.so", "");

    bench.hexlift("run model.pte --input data -o here.npz").ok();
    for (artifact, runner, mean) in [
        ("model.bin", "qnn-net-run", None),
        ("model.pte", "qnn_executor_runner --repeats 10", Some(1500)),
    ] {
        let ran = bench
            .on_device(&format!(
                "run {artifact} --input data -o there.npz --json --runner {runner}"
            ))
            .ok()
            .json();
        assert!(bench.read("here.npz") == bench.read("there.npz"), "{runner}");
        assert_eq!(ran["device"]["mean_us"].as_u64(), mean);
    }
}

#[test]
fn the_doctor_runs_a_graph_there_and_names_nobody() {
    for transport in TRANSPORTS {
        let report = Bench::new(transport, SM8650).on_device("doctor").ok().to_string();
        assert!(
            report.contains("HTP V75, 8 MB of VTCM, with fp16") && report.contains("ran rightly on the emulator"),
            "{report}"
        );
        assert!(
            ["127.0.0.1", "board", "[home]"]
                .iter()
                .all(|secret| !report.replace("boards", "").contains(secret)),
            "{report}"
        );
    }
}

#[test]
fn the_selftest_runs_its_cases_there() {
    for transport in TRANSPORTS {
        let report = Bench::new(transport, SM8750)
            .on_device("selftest Tile Softsign --json")
            .ok()
            .json();
        let cases = report["cases"].as_array().unwrap();
        assert_eq!((&report["soc"], cases.len()), (&"SM8750".into(), 2));
        assert!(
            cases
                .iter()
                .all(|case| case["status"] == "passed" && case["command"].as_str().unwrap().contains("--device"))
        );
    }
}

#[test]
fn tuning_ranks_by_the_devices_own_latency() {
    let bench = Bench::new("ssh", SM8650);
    let tuned = bench.on_device("compile model.onnx --tune --json").ok().json();
    assert_eq!(
        (&tuned["tuning"]["measured"], &tuned["tuning"]["soc"]),
        (&true.into(), &"SM8650".into())
    );
    let trials = tuned["tuning"]["trials"].as_array().unwrap();
    assert!(
        !trials.is_empty() && trials.iter().all(|trial| trial["microseconds"].as_u64() > Some(0)),
        "{tuned:#}"
    );
    assert_eq!(
        (&tuned["verification"]["passed"], &tuned["findings"]),
        (&true.into(), &serde_json::json!([]))
    );
}

#[test]
fn a_profile_has_qnns_own_times_under_the_models_names() {
    let bench = Bench::new("ssh", SM8650);
    bench.write("tower.onnx", tower().to_bytes());
    for chip in ["", "--soc SM8650 --report page.html"] {
        let outcome = bench.on_device(&format!("profile tower.onnx {chip} --json")).ok();
        let profile = outcome.json();
        assert_eq!(profile["measured_us"], profile["device"]["latency"]["median_us"]);
        let layers = profile["layers"].as_array().unwrap();
        let us = |layer: &Value| layer["us"].as_f64().unwrap();
        let sum: f64 = layers.iter().map(us).sum();
        assert!(
            (sum - profile["measured_us"].as_f64().unwrap()).abs() < 0.01,
            "{outcome}"
        );
        let head = layers.iter().find(|layer| layer["node"] == "head").unwrap();
        assert!(us(head) > 0.0 && head["us"] != head["simulated_us"], "{outcome}");
        // The device is the emulator.
        assert_eq!(outcome.codes(), ["warning profile-uncertain"]);
    }
    let page = String::from_utf8(bench.read("page.html")).unwrap();
    assert!(page.contains("Time by layer, measured"));
}
