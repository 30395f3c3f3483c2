//! Checks against a phone's layout. Files with only the headers and ids of Android's libraries stand in for them.

use crate::{
    bench::{Bench, SM8650, SM8750},
    fixtures::{OLD_BUILD, android_libraries, pinned_build, write_all},
};

#[test]
fn files_for_another_chip_let_the_phones_older_stub_in() {
    let bench = Bench::new("adb", SM8750).posing_as_aarch64();
    write_all(&bench, "root/odm/lib64", &android_libraries(OLD_BUILD, &[79])[2..3]);
    write_all(&bench, "pushed", &android_libraries(pinned_build(), &[75]));
    insta::assert_snapshot!(bench.on_device("check model.bin --libs pushed -q"));
    bench
        .on_device("deploy model.bin --libs pushed --json")
        .fails(1, "vendor-lib-shadowing");
    assert_eq!(bench.shell("ls /data/local/tmp").stdout, "");

    write_all(&bench, "sdk", &android_libraries(pinned_build(), &[75, 79]));
    bench.on_device("compile model.onnx --no-verify").ok();
    let folder = bench.on_device("deploy model.bin --libs sdk --json").ok().json()["folder"].take();
    let checked = bench
        .on_device(&format!(
            "check model.bin --json --libs device:{}",
            folder.as_str().unwrap()
        ))
        .ok();
    assert_eq!(checked.codes(), ["note vendor-lib-shadowing"]);
    assert!(
        bench
            .on_device("doctor")
            .stdout
            .contains(&format!("/odm/lib64/libQnnHtpV79Stub.so: {OLD_BUILD}"))
    );
}

#[test]
fn a_pte_from_a_newer_sdk_than_the_devices_libraries_is_caught() {
    let bench = Bench::new("adb", SM8650).posing_as_aarch64();
    write_all(&bench, "root/opt/my app", &android_libraries(OLD_BUILD, &[75]));
    bench
        .hexlift("compile model.onnx --soc SM8650 --no-verify -o model.pte")
        .ok();
    let outcome = bench.execute(
        bench
            .reaching("check model.pte --json --device adb --libs")
            .arg("/opt/my app"),
    );
    let message = outcome.fails(1, "context-newer-than-runtime")["message"].to_string();
    assert!(
        message.contains("QAIRT 2.51.0") && message.contains("2.37.0"),
        "{message}"
    );
}

#[test]
fn a_phone_without_libraries_or_a_runner_is_told_what_to_get() {
    let bench = Bench::new("adb", SM8650).posing_as_aarch64();
    assert_eq!(
        bench.on_device("check model.bin --json").ok().codes(),
        ["warning libraries-missing"]
    );
    let fix = bench.on_device("deploy model.bin --json").fails(1, "libraries-missing")["fix"].to_string();
    assert!(fix.contains("com.qualcomm.qti:qnn-runtime"), "{fix}");
    write_all(&bench, "libs", &android_libraries(pinned_build(), &[75]));
    bench
        .on_device("run model.bin --input x.npz -o y.npz --libs libs --json")
        .fails(1, "runner-missing");
}
