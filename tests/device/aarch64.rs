//! The aarch64 runner under qemu, with Qualcomm's real libraries for Linux boards, up to where a DSP is needed.

use std::{env, path::PathBuf, sync::LazyLock};

use crate::{
    bench::{Bench, SM8550, SM8650, SM8750, tools},
    support::{Folder, home},
};

const RUN: &str = "run model.bin --input x.npz -o y.npz --json --runner qemu";

/// A board with the runner behind qemu. The runner is built as a user builds it, with the oldest Rust that is supported.
fn board(soc_id: u32) -> Bench {
    static RUNNER: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let folder = Folder::new();
        let path = format!("{}:{}", tools().join("rust/bin").display(), env::var("PATH").unwrap());
        let mut build = folder.command("runner build aarch64-linux --json");
        build
            .env("PATH", path)
            .env("HEXLIFT_HOME", folder.path("home"))
            .env_remove("RUSTC");
        folder.read(
            &folder.execute(&mut build).ok().json()["path"]
                .as_str()
                .unwrap()
                .replace("[folder]/", ""),
        )
    });
    let bench = Bench::new("ssh", soc_id).posing_as_aarch64();
    bench.write("root/runner", &*RUNNER);
    bench.set_mode("root/runner", 0o755);
    bench.script("qemu", r#"exec qemu-aarch64 -L /usr/aarch64-linux-gnu /runner "$@""#);
    bench
}

fn real_library(bench: &Bench, version: &str, name: &str) -> PathBuf {
    bench.hexlift(&format!("check model.bin --soc SM8650 --os linux --sdk {version}"));
    home().join("linux").join(version).join("onnxruntime_qnn").join(name)
}

#[test]
fn the_real_library_meets_the_devices_older_stub_until_the_right_files_are_deployed() {
    let bench = board(SM8750);
    let copy = |version, name: &str, folder: &str| {
        bench.write(
            &format!("{folder}/{name}"),
            fs_err::read(real_library(&bench, version, name)).unwrap(),
        );
    };
    copy("2.47.0", "libQnnHtpV79Stub.so", "root/odm/lib64");
    for name in [
        "libQnnHtp.so",
        "libQnnSystem.so",
        "libQnnHtpV75Stub.so",
        "libQnnHtpV75Skel.so",
    ] {
        copy("2.51.0", name, "pushed");
    }
    let checked = bench.on_device("check model.bin --libs pushed --json");
    assert!(
        checked.fails(1, "vendor-lib-shadowing")["message"]
            .to_string()
            .contains("Stub.so` (v2.47.0.")
    );
    assert!(
        checked.codes().contains(&"warning wrong-soc-target".to_owned()),
        "{checked}"
    );

    let before = bench.on_device(&format!("{RUN} --libs pushed --no-check"));
    assert!(
        before.fails(1, "vendor-lib-shadowing")["message"]
            .to_string()
            .contains("/odm/lib64/libQnnHtpV79Stub.so")
    );
    assert!(before.kept_log().contains("Stub lib id mismatch"), "{before}");

    bench.on_device("compile model.onnx --no-verify").ok();
    bench.on_device("check model.bin").ok();
    let after = bench.on_device(RUN);
    after.fails(1, "dsp-session-failed");
    assert!(
        after.kept_log().contains("qnn_open failed") && !after.kept_log().contains("mismatch"),
        "{after}"
    );
}

#[test]
fn check_foresees_what_the_real_library_then_reports() {
    let bench = board(SM8650);
    let both_say = |code| {
        bench.on_device("check model.bin --json").fails(1, code);
        bench.on_device(&format!("{RUN} --no-check")).fails(1, code);
    };
    fs_err::rename(
        bench.path("root/odm/lib64/libcdsprpc.so"),
        bench.path("root/odm/lib64/libcdsprpc.so.1"),
    )
    .unwrap();
    both_say("cdsprpc-not-visible");
    bench.write("root/sys/devices/soc0/soc_id", SM8550.to_string());
    bench.on_device("compile model.onnx --no-verify").ok();
    both_say("soc-unsupported");
}

#[test]
fn fastrpc_must_be_there_and_open_to_the_user() {
    let bench = Bench::new("ssh", SM8650).posing_as_aarch64();
    assert_eq!(bench.on_device("check model.bin --json").ok().codes(), [""; 0]);
    bench.set_mode("root/dev/fastrpc-cdsp", 0o660);
    bench
        .on_device("check model.bin --json")
        .fails(1, "dsp-permission-denied");
    bench.on_device("doctor --json").fails(1, "dsp-permission-denied");
    bench.remove("root/dev/fastrpc-cdsp");
    bench.on_device("check model.bin --json").fails(1, "dsp-session-failed");
}
