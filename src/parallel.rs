//! A queue for jobs that start worker processes, bounded by cores and memory. Plain computation uses rayon.
//!
//! A worker dies with the thread that started it, so each job keeps one thread from start to end. Rayon cannot bound
//! these jobs: a thread of its pool that waits takes up another.

use std::{
    num::NonZero,
    panic::resume_unwind,
    sync::{Mutex, PoisonError},
    thread,
};

use sysinfo::System;

/// How many compiles of graphs with this many bytes of weights can run at once.
pub(crate) fn count(weight_bytes: u64) -> usize {
    fitting(weight_bytes, free_memory()).min(thread::available_parallelism().map_or(1, NonZero::get))
}

/// The bytes that this process can still get, within its control group.
pub(crate) fn free_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let in_cgroup = system
        .cgroup_limits()
        .map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(in_cgroup)
}

fn fitting(weight_bytes: u64, free_bytes: u64) -> usize {
    /// Qualcomm's compiler takes this much, and about four times the weights.
    const BASE_BYTES: u64 = 300 << 20;
    (free_bytes / (BASE_BYTES + 4 * weight_bytes)).max(1) as usize
}

/// Runs at most `job_count` jobs at once. The results are in the jobs' order. After a failure no other job is begun.
pub(crate) fn run<J: Send, R: Send, E: Send>(
    jobs: Vec<J>,
    job_count: usize,
    work: impl Fn(J) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let extra_threads = job_count.min(jobs.len()).saturating_sub(1);
    let queue = Mutex::new(jobs.into_iter().enumerate());
    let waiting = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let drain_queue = || {
        let mut results = Vec::new();
        for (index, job) in std::iter::from_fn(|| waiting().next()) {
            let result = work(job);
            if result.is_err() {
                waiting().by_ref().for_each(drop);
            }
            results.push((index, result));
        }
        results
    };
    let mut results = thread::scope(|scope| {
        let threads: Vec<_> = (0..extra_threads).map(|_| scope.spawn(drain_queue)).collect();
        let mut results = drain_queue();
        for thread in threads {
            results.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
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
    fn memory_limits_the_jobs_but_one_always_runs() {
        assert_eq!([1, 9, 64].map(|free| fitting(1 << 30, free << 30)), [1, 2, 14]);
    }

    #[test]
    fn jobs_overlap_and_keep_their_order() {
        let both = Barrier::new(2);
        assert_eq!(
            run(vec![1, 2, 3, 4], 2, |job| Ok::<_, Error>((both.wait(), job * 10).1)),
            Ok(vec![10, 20, 30, 40])
        );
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
