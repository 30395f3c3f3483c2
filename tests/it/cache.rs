//! The cache of compiles.

use hexlift_onnx::GraphBuilder;

use crate::{
    models::{classifier, product, ramp, tower, with_data},
    support::{Folder, Outcome, home},
};

/// A folder with a home of its own, which shares the SDKs but not the cache.
struct Cached(Folder);

impl Cached {
    fn new(folder: Folder) -> Self {
        fs_err::create_dir(folder.path("home")).unwrap();
        for name in ["sdks", "onnxruntime"] {
            std::os::unix::fs::symlink(home().join(name), folder.path("home").join(name)).unwrap();
        }
        Self(folder)
    }

    fn of(model: &GraphBuilder) -> Self {
        Self::new(Folder::with_model(model))
    }

    fn command(&self, arguments: &str) -> std::process::Command {
        let mut command = self.0.command(&format!("{arguments} --json"));
        command
            .env("HEXLIFT_HOME", self.0.path("home"))
            .env_remove("HEXLIFT_CACHE_SIZE");
        command
    }

    fn hexlift(&self, arguments: &str) -> Outcome {
        self.0.execute(&mut self.command(arguments))
    }

    fn hits(&self, flags: &str) -> bool {
        self.hexlift(&format!("compile model.onnx {flags}")).json()["cached"]
            .as_bool()
            .unwrap()
    }

    fn entries(&self) -> u64 {
        self.hexlift("cache show").ok().json()["entries"].as_u64().unwrap()
    }
}

#[test]
fn a_rebuild_gives_the_same_files_and_result_in_any_folder() {
    let cached = Cached::new(with_data(&tower()));
    for flags in [
        "-o DIR/m.pte",
        "-o DIR/m.onnx --no-embed --precision w8a8 --calibration data",
        "-o DIR/m.bin --tune",
    ] {
        let [mut first, second] = ["first", "second"].map(|name| {
            fs_err::create_dir_all(cached.0.path(name)).unwrap();
            let command = format!("compile model.onnx --soc SM8550,SM8650 {}", flags.replace("DIR", name));
            cached
                .hexlift(&command)
                .ok()
                .stdout
                .replace(&format!("{name}/"), "")
                .parse::<serde_json::Value>()
                .unwrap()
        });
        assert_eq!(std::mem::replace(&mut first["cached"], true.into()), false);
        assert_eq!(first, second);
        let contents = |name: &str| {
            Vec::from_iter(
                cached
                    .0
                    .list(name)
                    .into_iter()
                    .map(|it| (cached.0.read(&format!("{name}/{it}")), it)),
            )
        };
        assert!(contents("first") == contents("second"), "{flags}");
    }
}

#[test]
fn any_change_of_a_flag_or_a_file_is_a_miss() {
    let cached = Cached::of(&product(0.5));
    let sample = |last| [("x", ramp(&[1, 32], 0.0, last))];
    cached.0.write_npz("data/a.npz", &sample(1.0));
    cached.0.write("list.txt", "x := my data.raw\n");
    cached.0.write("my data.raw", sample(1.0)[0].1.to_bytes());
    cached.0.write(
        "choices.json",
        r#"{"hexlift_choices_version": 1, "optimization_level": 2}"#,
    );
    let variants = [
        "--soc SM8650",
        "--soc SM8750",
        "--soc SM8650 --no-verify",
        "--soc SM8650 --tolerance 1",
        "--soc SM8650 -o model.pte",
        "--soc SM8650 --choices choices.json",
        "--soc SM8650 --input list.txt",
        "--soc SM8650 --precision w8a16 --calibration data",
        "--soc SM8650 --precision w8a16 --calibration data --rounding gptq",
        "--soc SM8650 --disable-rule pool-mean",
    ];
    assert_eq!(variants.map(|flags| cached.hits(flags)), [false; 10]);
    assert_eq!(variants.map(|flags| cached.hits(flags)), [true; 10]);

    cached.0.write(
        "choices.json",
        r#"{"hexlift_choices_version": 1, "optimization_level": 1}"#,
    );
    cached.0.write("my data.raw", sample(2.0)[0].1.to_bytes());
    cached.0.write_npz("data/a.npz", &sample(2.0));
    assert_eq!([5, 6, 7].map(|at| cached.hits(variants[at])), [false; 3]);
    cached.0.write_npz("data/b.npz", &sample(3.0));
    assert!(!cached.hits(variants[7]));

    // Only the contents count, and not the time or the size.
    cached.0.write("model.onnx", product(0.5).to_bytes());
    assert!(cached.hits(variants[0]));
    cached.0.write("model.onnx", product(0.25).to_bytes());
    assert!(!cached.hits(variants[0]));
}

#[test]
fn a_failure_is_not_kept_and_no_cache_neither_reads_nor_writes() {
    let cached = Cached::of(&classifier());
    cached
        .hexlift("compile model.onnx --soc SM8650 --tolerance 0")
        .fails(1, "verification-failed");
    assert!(!cached.hits("--soc SM8650 --no-cache"));
    assert_eq!(cached.entries(), 0);
    assert_eq!(
        ["", "--no-cache"].map(|flag| cached.hits(&format!("--soc SM8650 {flag}"))),
        [false; 2]
    );
}

#[test]
fn runs_side_by_side_all_succeed_within_the_bound() {
    let cached = Cached::of(&classifier());
    cached.hexlift("compile model.onnx --soc SM8650 --no-verify").ok();
    let one = cached.hexlift("cache clear").ok().json()["bytes"].as_u64().unwrap();
    let start = |index: usize| {
        let mut command = cached.command(&format!(
            "compile model.onnx --soc SM8650 --no-verify -o {}.bin",
            index % 4
        ));
        command
            .env("HEXLIFT_CACHE_SIZE", format!("{}MB", 2.5 * one as f64 / 1e6))
            .spawn()
            .unwrap()
    };
    for child in Vec::from_iter((0..8).map(start)) {
        let path = cached.0.finish(child).ok().json()["outputs"][0]["path"].take();
        assert!(cached.0.read(path.as_str().unwrap()) == cached.0.read("model.bin"));
    }
    assert!((1..=2).contains(&cached.entries()));
}

#[test]
fn a_damaged_or_unusable_cache_only_costs_time() {
    let cached = Cached::of(&classifier());
    assert!(!cached.hits("--soc SM8650"));
    let entry = format!("home/cache/{}", cached.0.list("home/cache")[0]);
    let mut contents = cached.0.read(&entry);
    let middle = contents.len() / 2;
    contents[middle] ^= 1;
    cached.0.write(&entry, contents);
    assert_eq!([(); 2].map(|()| cached.hits("--soc SM8650")), [false, true]);

    cached.0.write("home/cache/notes.txt", "mine");
    assert_eq!(cached.hexlift("cache clear").ok().json()["entries"], 1);
    assert_eq!(cached.0.list("home/cache"), ["notes.txt"]);

    fs_err::remove_dir_all(cached.0.path("home/cache")).unwrap();
    cached.0.write("home/cache", "");
    assert!(!cached.hits("--soc SM8650"));
    cached
        .0
        .execute(
            cached
                .command("compile model.onnx --soc SM8650")
                .env("HEXLIFT_CACHE_SIZE", "5"),
        )
        .fails(2, "usage");
}

#[test]
fn data_counts_by_its_use_and_not_by_its_folder() {
    let cached = Cached::of(&product(0.5));
    let put = |name: &str, last| cached.0.write_npz(name, &[("x", ramp(&[1, 32], 0.0, last))]);
    for (name, last) in [
        ("a/1.npz", 1.0),
        ("a/2.npz", 2.0),
        ("b/3.npz", 0.5),
        ("copy/3.npz", 0.5),
    ] {
        put(name, last);
    }
    let hits = |input: &str| {
        cached.hits(&format!(
            "--soc SM8650 --precision w8a16 --calibration a --input {input}"
        ))
    };
    assert_eq!(["b", "copy"].map(hits), [false, true]);
    assert_eq!(
        [(); 2].map(|()| cached.hits("--soc SM8650 --encodings model.bin.encodings")),
        [false, true]
    );
    fs_err::rename(cached.0.path("a/2.npz"), cached.0.path("b/2.npz")).unwrap();
    assert!(!hits("b"));
}

#[test]
fn a_cached_build_gives_the_same_report() {
    let cached = Cached::of(&classifier());
    assert!(!cached.hits("--soc SM8650"));
    // The first report is worked out from the cached recipe, and the second is in the cache itself.
    for (page, measures) in [("first.html", true), ("second.html", false)] {
        let outcome = cached
            .hexlift(&format!("compile model.onnx --soc SM8650 --report {page}"))
            .ok();
        assert_eq!(
            (&outcome.json()["cached"], outcome.stderr.contains("Measuring")),
            (&true.into(), measures)
        );
    }
    assert!(!cached.hits("--soc SM8650 --report fresh.html --no-cache"));
    let fresh = cached.0.read("fresh.html");
    assert!(cached.0.read("first.html") == fresh && cached.0.read("second.html") == fresh);
    assert!(!cached.hits("--soc SM8650 --disable-rule nine-by-nine"));
}

#[test]
fn metrics_and_labels_are_part_of_the_key() {
    let cached = Cached::new(with_data(&classifier()));
    let flags = "--soc SM8650 --input data --labels labels.txt";
    let compile = |more: &str| {
        let report = cached
            .hexlift(&format!("compile model.onnx {flags} {more}"))
            .ok()
            .json();
        (report["cached"] == true, report["verification"]["metrics"].clone())
    };
    cached.0.write("labels.txt", "0\n".repeat(8));
    let (_, first) = compile("");
    assert!(first[0]["accuracy"]["after"].is_number(), "{first}");
    assert_eq!(compile(""), (true, first));
    cached.0.write("labels.txt", "1\n".repeat(8));
    assert!(!compile("").0);
    let hits = |limit: f64| cached.hits(&format!("--soc SM8650 --metric cosine={limit}"));
    assert_eq!([0.9, 0.9, 0.95].map(hits), [false, true, false]);
}
