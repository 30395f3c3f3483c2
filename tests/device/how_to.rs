//! The pages of `docs/how-to` that need a device.

use crate::{
    bench::{Bench, SM8550, SM8650, SM8750},
    fixtures::{OLD_BUILD, android_libraries, pinned_build, runtime_aar, write_all},
    page::follow,
};

#[test]
fn find_why_a_pte_will_not_load() {
    let bench = Bench::new("adb", SM8550).posing_as_aarch64();
    bench.write("deeplabv3.onnx", bench.read("model.onnx"));
    bench
        .hexlift("compile deeplabv3.onnx --soc SM8550 --no-verify -o deeplabv3.pte")
        .ok();
    bench.remove("deeplabv3.pte.manifest.json");
    push(&bench, &android_libraries("v2.47.0.260601114230", &[73]));
    follow(&bench, "find-why-a-pte-will-not-load.md");
}

#[test]
fn ship_the_libraries_for_a_phone() {
    let bench = Bench::new("adb", SM8750).posing_as_aarch64();
    bench
        .hexlift("compile model.onnx --soc SM8650 --no-verify -o model.pte")
        .ok();
    write_all(&bench, "root/odm/lib64", &android_libraries(OLD_BUILD, &[79])[2..3]);
    push(&bench, &android_libraries(pinned_build(), &[75]));
    bench.write("qnn-runtime-2.51.0.aar", runtime_aar(&[75, 79]));
    follow(&bench, "ship-the-libraries-for-a-phone.md");
}

#[test]
fn tell_a_broken_setup_from_a_bug() {
    follow(&Bench::new("adb", SM8650), "tell-a-broken-setup-from-a-bug.md");
}

/// The device's `/data/local/tmp` is a mount that only the device sees.
fn push(bench: &Bench, libraries: &[(String, Vec<u8>)]) {
    write_all(bench, "root/tmp/app", libraries);
    bench.shell("cp -r /tmp/app /data/local/tmp").ok();
}
