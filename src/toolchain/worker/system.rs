//! What workers ask of Linux. Other systems have no SDK, and so never start one.

#[cfg(target_os = "linux")]
pub(super) use self::linux::*;
#[cfg(not(target_os = "linux"))]
pub(super) use self::other::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::{
        fs::File,
        io,
        os::{fd::AsFd, unix::process::ExitStatusExt},
        process::{ChildStdin, ChildStdout, ExitStatus},
    };

    use rustix::{
        pipe::fcntl_setpipe_size,
        process::{
            Resource, Rlimit, Signal, getpid, getppid, getrlimit, kill_process, set_parent_process_death_signal,
            setrlimit,
        },
    };

    /// Ties this process to its parent, and returns the pipes for requests and replies.
    pub fn attach_to(parent: Option<i32>) -> io::Result<(File, File)> {
        // However hexlift ends, a compile of many minutes must not go on without it.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid().map(|pid| pid.as_raw_pid()) != parent {
            return Err(io::Error::other("hexlift ended before its worker began"));
        }
        // When memory runs out, the worker should be the one to go, so that hexlift can say so. It is only a preference.
        let _ = std::fs::write("/proc/self/oom_score_adj", "500");
        let requests = io::stdin().as_fd().try_clone_to_owned()?;
        let replies = io::stdout().as_fd().try_clone_to_owned()?;
        // The libraries print to standard output, which must not mix with the replies.
        rustix::stdio::dup2_stdout(io::stderr())?;
        Ok((requests.into(), replies.into()))
    }

    /// Bounds this process's memory and processor time, and forbids a core dump.
    pub fn limit_to(bytes: u64, seconds: u64) -> io::Result<()> {
        for (resource, most) in [(Resource::Data, bytes), (Resource::Cpu, seconds), (Resource::Core, 0)] {
            let limit = Some(getrlimit(resource).maximum.map_or(most, |maximum| maximum.min(most)));
            setrlimit(
                resource,
                Rlimit {
                    current: limit,
                    maximum: limit,
                },
            )?;
        }
        Ok(())
    }

    /// Sets or lifts a limit on processor time, which unlike a clock does not depend on the machine's load.
    pub fn end_at_cpu_seconds(seconds: Option<u64>) -> io::Result<()> {
        let maximum = getrlimit(Resource::Cpu).maximum;
        if seconds.is_some() {
            // The signal would dump the core.
            let core = getrlimit(Resource::Core);
            setrlimit(
                Resource::Core,
                Rlimit {
                    current: Some(0),
                    ..core
                },
            )?;
        }
        let current = seconds.into_iter().chain(maximum).min();
        Ok(setrlimit(Resource::Cpu, Rlimit { current, maximum })?)
    }

    pub fn ran_out_of_time(status: ExitStatus) -> bool {
        status.signal() == Some(Signal::XCPU.as_raw())
    }

    /// Weights go one way and the binary the other. Wider pipes are only faster, so a refusal does not matter.
    pub fn widen(requests: &ChildStdin, replies: &ChildStdout) {
        let _ = (
            fcntl_setpipe_size(requests, 1 << 20),
            fcntl_setpipe_size(replies, 1 << 20),
        );
    }

    /// A plain exit would run the libraries' destructors under a call that is still going on.
    pub fn kill_self() {
        let _ = kill_process(getpid(), Signal::KILL);
    }

    pub fn was_killed(status: ExitStatus) -> bool {
        status.signal() == Some(Signal::KILL.as_raw())
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use std::{
        fs::File,
        io,
        process::{ChildStdin, ChildStdout, ExitStatus},
    };

    pub fn attach_to(_parent: Option<i32>) -> io::Result<(File, File)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn limit_to(_bytes: u64, _seconds: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn end_at_cpu_seconds(_seconds: Option<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn ran_out_of_time(_status: ExitStatus) -> bool {
        false
    }

    pub fn widen(_requests: &ChildStdin, _replies: &ChildStdout) {}

    pub fn kill_self() {}

    pub fn was_killed(_status: ExitStatus) -> bool {
        false
    }
}
