//! What happens when a worker, or hexlift itself, is ended from outside.

use std::process::Child;

use hexlift_onnx::GraphBuilder;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Folder, PROGRAM, wait_for};

/// Starts a compile that keeps Qualcomm's compiler busy for many seconds. Returns once the worker is in that step.
fn slow_compile() -> (Folder, Child, Pid) {
    let mut g = GraphBuilder::new(20);
    let mut x = g.input("x", &[1, 32, 512, 512]);
    let kernel = g.random(&[32, 32, 3, 3]);
    for _ in 0..100 {
        x = g.node("Conv", [&x, &kernel]).attr("pads", [1; 4]).finish();
    }
    g.output("y", &x);
    let folder = Folder::with_model(&g);
    // Tests that a script runs in the background inherit an ignored SIGINT.
    let mut command = folder.program("env");
    command
        .args(["--default-signal", PROGRAM])
        .args("compile model.onnx --soc SM8650 --no-verify --json".split(' '));
    let child = command.spawn().unwrap();
    let worker = wait_for(|| {
        let children = fs_err::read_to_string(format!("/proc/{0}/task/{0}/children", child.id())).ok()?;
        Pid::from_raw(children.trim().parse().ok()?)
    });
    // Everything before finalize takes a small part of a second of CPU time, however busy the machine is.
    const USER_TICKS: usize = 11;
    wait_for(|| {
        status(worker)?[USER_TICKS]
            .parse()
            .ok()
            .filter(|&ticks: &u32| ticks > 100)
    });
    (folder, child, worker)
}

/// The fields of a process's `stat`, from its state on.
fn status(process: Pid) -> Option<Vec<String>> {
    let stat = fs_err::read_to_string(format!("/proc/{}/stat", process.as_raw_pid())).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

#[test]
fn a_crash_is_reported_with_its_stage() {
    let (folder, child, worker) = slow_compile();
    kill_process(worker, Signal::ABORT).unwrap();
    let message = folder.finish(child).fails(3, "worker-crashed")["message"].to_string();
    assert!(message.contains("SIGABRT") && message.contains("finalize"), "{message}");
    assert_eq!(folder.list("."), ["model.onnx"]);
}

#[test]
fn a_kill_is_put_down_to_memory() {
    let (folder, child, worker) = slow_compile();
    kill_process(worker, Signal::KILL).unwrap();
    let message = folder.finish(child).fails(3, "host-oom")["message"].to_string();
    assert!(
        message.contains("out-of-memory killer") && message.contains("finalize"),
        "{message}"
    );
}

#[test]
fn running_out_of_memory_shows_the_end_of_the_log() {
    let (folder, child, worker) = slow_compile();
    let nothing = rustix::process::Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    rustix::process::prlimit(Some(worker), rustix::process::Resource::As, nothing).unwrap();
    let finding = folder.finish(child).json()["findings"][0].clone();
    assert_eq!(finding["code"], "host-oom", "{finding}");
    assert!(finding["evidence"].to_string().contains("bad_alloc"), "{finding}");
}

#[test]
fn no_worker_outlives_hexlift() {
    for signal in [Signal::INT, Signal::KILL] {
        let (folder, child, worker) = slow_compile();
        // A stopped worker cannot end by finishing its job.
        kill_process(worker, Signal::STOP).unwrap();
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(folder.finish(child).status, None);
        wait_for(|| status(worker).is_none_or(|fields| fields[0] == "Z").then_some(()));
        assert_eq!(folder.list("."), ["model.onnx"]);
    }
}
