//! Runs jobs side by side, as far as cores and memory allow.

use std::{
    num::NonZero,
    panic::resume_unwind,
    sync::{Mutex, PoisonError},
    thread,
};

use hexlift_diag::Result;
use sysinfo::System;

/// How many compiles of graphs with this many bytes of weights can run at once.
pub(crate) fn count(weight_bytes: u64) -> usize {
    fitting(weight_bytes, free_memory()).min(thread::available_parallelism().map_or(1, NonZero::get))
}

/// The bytes that this process can still get, within its control group.
pub(crate) fn free_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let in_cgroup = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_cgroup)
}

fn fitting(weight_bytes: u64, free_bytes: u64) -> usize {
    /// Qualcomm's compiler takes this much, and about four times the weights.
    const BASE_BYTES: u64 = 300 << 20;
    (free_bytes / (BASE_BYTES + 4 * weight_bytes)).max(1) as usize
}

/// The results are in the jobs' order. After a failure no other job is begun.
pub(crate) fn run<J: Send, R: Send>(
    jobs: Vec<J>,
    lanes: usize,
    work: impl Fn(J) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let helpers = lanes.min(jobs.len()).saturating_sub(1);
    let queue = Mutex::new(jobs.into_iter().enumerate());
    let waiting = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let lane = || {
        let jobs = std::iter::from_fn(|| waiting().next());
        jobs.map(|(index, job)| (index, work(job).inspect_err(|_| waiting().by_ref().for_each(drop))))
            .collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        let helpers: Vec<_> = (0..helpers).map(|_| scope.spawn(lane)).collect();
        let mut results = lane();
        results.extend(helpers.into_iter().flat_map(|helper| helper.join().unwrap_or_else(|it| resume_unwind(it))));
        results
    });
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use hexlift_diag::Error;

    #[test]
    fn memory_limits_the_lanes_but_one_always_runs() {
        assert_eq!([1, 9, 64].map(|free| fitting(1 << 30, free << 30)), [1, 2, 14]);
    }

    #[test]
    fn jobs_overlap_and_keep_their_order() {
        let both = Barrier::new(2);
        assert_eq!(run(vec![1, 2, 3, 4], 2, |job| Ok((both.wait(), job * 10).1)), Ok(vec![10, 20, 30, 40]));
    }

    #[test]
    fn a_failure_ends_the_queue() {
        let begun = Mutex::new(Vec::new());
        let work = |job| {
            begun.lock().unwrap().push(job);
            if job == 2 { Err(Error::internal("two")) } else { Ok(()) }
        };
        assert_eq!(run(vec![1, 2, 3], 1, work), Err(Error::internal("two")));
        assert_eq!(*begun.lock().unwrap(), [1, 2]);
    }
}
