//! Devices that are absent, full, lost or hung.

use crate::{
    bench::{Bench, SM8650, TRANSPORTS},
    support::wait_for,
};

const RUN: &str = "run model.bin --input x.npz -o y.npz --json";

#[test]
fn adb_must_see_exactly_one_device() {
    let bench = Bench::new("adb", SM8650);
    let adb = |words: &[&str]| bench.execute(bench.program(bench.path("bin/adb")).args(words)).ok();
    let check = |device| bench.execute(&mut bench.reaching(&format!("check model.bin --json --device {device}")));
    adb(&["connect", "localhost:6555"]);
    check("adb").fails(2, "device-ambiguous");
    check("adb:127.0.0.1:6555").ok();
    let report = bench.on_device("doctor --json");
    report.fails(1, "device-ambiguous");
    assert!(!report.to_string().contains("6555"), "{report}");
    adb(&["disconnect"]);
    check("adb").fails(2, "device-not-found");
}

#[test]
fn ssh_tells_a_refused_login_from_a_closed_port() {
    let bench = Bench::new("ssh", SM8650);
    for (device, code) in [
        ("ssh:stranger@board", "device-unauthorized"),
        ("ssh://board:2223", "device-unreachable"),
    ] {
        bench
            .execute(&mut bench.reaching(&format!("check model.bin --json --device {device}")))
            .fails(2, code);
    }
}

#[test]
fn a_full_disk_is_found_before_or_during_the_transfer() {
    for transport in TRANSPORTS {
        let bench = Bench::with_room(transport, SM8650, "20m");
        bench.on_device("check model.bin --json").fails(1, "disk-full");
        bench.on_device("deploy model.bin --json").fails(1, "disk-full");
        // As if something else filled it after the check.
        bench.script("root/system/bin/df", "echo disk 9 9 9999999 1% /");
        bench.on_device("deploy model.bin --json").fails(2, "disk-full");
        assert_eq!(bench.shell("find /data /home -type f").stdout, "");
    }
}

#[test]
fn an_interrupted_transfer_leaves_no_partial_file_in_use() {
    for transport in TRANSPORTS {
        let bench = Bench::new(transport, SM8650);
        // The transfer stalls after its first bytes.
        bench.script(
            "root/system/bin/cat",
            "[ $# = 0 ] || exec /bin/cat \"$@\"\nhead -c 100; touch /tmp/begun; sleep 1",
        );
        let mut deploy = bench
            .reaching("deploy model.bin --device")
            .arg(bench.device)
            .spawn()
            .unwrap();
        wait_for(|| bench.path("root/tmp/begun").exists().then_some(()));
        deploy.kill().and_then(|()| deploy.wait()).unwrap();
        bench.remove("root/system/bin/cat");
        assert_eq!(bench.shell("find /data /home -name '*.so'").stdout, "");
        bench.on_device(RUN).ok();
    }
}

#[test]
fn a_link_that_dies_in_a_command_is_not_a_success() {
    for transport in TRANSPORTS {
        let bench = Bench::new(transport, SM8650);
        let find_server =
            "until grep -qE '^(adbd|sshd)' /proc/$pid/comm; do pid=$(cut -d' ' -f4 /proc/$pid/stat); done";
        bench.script("runner", &format!("pid=$$; {find_server}; kill -9 $pid"));
        bench
            .on_device(&format!("{RUN} --runner runner"))
            .fails(2, "device-link-lost");
        assert!(!bench.path("y.npz").exists());
    }
}

#[test]
fn a_runner_that_hangs_or_dies_is_reported_with_its_log() {
    let bench = Bench::new("ssh", SM8650);
    for (script, status, code) in [
        ("exec sleep 100", 1, "device-timeout"),
        ("kill -SEGV $$", 3, "worker-crashed"),
        ("exit 9", 1, "unknown-failure"),
    ] {
        bench.script("runner", &format!("echo last words >&2; {script}"));
        let outcome = bench.on_device(&format!("{RUN} --runner runner --timeout 1"));
        outcome.fails(status, code);
        assert!(outcome.kept_log().contains("last words"), "{outcome}");
    }
    // The real runner stops by itself, here while it waits for its binary.
    let folder = bench.on_device("deploy model.bin --json").ok().json()["folder"].take();
    let hung = bench.shell(&format!(
        "mkfifo /tmp/never; sh {folder}/run.sh hexlift-runner /tmp/never --timeout 1"
    ));
    assert_eq!(hung.status, Some(124), "{hung}");
}
