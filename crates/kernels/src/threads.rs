//! Sharing a kernel's work between threads.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::matrix::SharedOutput;
use super::team;

/// Fewer elements than this are not worth handing to another thread.
pub const GRAIN: usize = 16 << 10;

/// Starts the pool, with the calling thread as a member so that small kernels wake nobody.
pub fn start_threads(count: usize) -> Result<(), rayon::ThreadPoolBuildError> {
    match rayon::ThreadPoolBuilder::new().num_threads(count).use_current_thread().build_global() {
        // An error without a cause says that there is a pool already.
        Err(error) if std::error::Error::source(&error).is_some() => Err(error),
        _ => Ok(()),
    }
}

/// Compiles `work`, and what is inlined into it, for AVX-512 and AVX2 too, and runs the best that the processor has.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = pulp::x86::V4::try_new() {
        return avx512.vectorize(work);
    } else if let Some(avx2) = pulp::x86::V3::try_new() {
        return avx2.vectorize(work);
    }
    work()
}

/// How many threads [`share`] puts on this many tasks.
pub fn workers_for(tasks: usize) -> usize {
    tasks.min(rayon::current_num_threads())
}

/// Runs each task once. A worker makes its scratch space once and reuses it.
pub fn share<S>(tasks: usize, scratch: impl Fn() -> S + Sync, run: impl Fn(&mut S, usize) + Sync) {
    let next = AtomicUsize::new(0);
    team::for_each(workers_for(tasks), &|_| {
        let mut space = None;
        loop {
            let task = next.fetch_add(1, Ordering::Relaxed);
            if task >= tasks {
                break;
            }
            run(space.get_or_insert_with(&scratch), task);
        }
    });
}

/// Runs `count` tasks of about `cost` elements each, on as many threads as that is worth.
pub fn each_task(count: usize, cost: usize, run: impl Fn(usize) + Sync) {
    let together = GRAIN.div_ceil(cost.max(1));
    team::for_each(count.div_ceil(together), &|group| block(group, together, count).for_each(&run))
}

/// Gives `change` each run of `len` values with its number. The last may be shorter. A run costs
/// as much as `cost` elements.
pub fn each_run<T: Send>(
    values: &mut [T],
    [len, cost]: [usize; 2],
    change: impl Fn(usize, &mut [T]) + Sync,
) {
    let total = values.len();
    let output = SharedOutput::new(values);
    each_task(total.div_ceil(len), cost, |index| {
        let run = block(index, len, total);
        // SAFETY: each task has its own run.
        change(index, unsafe { output.part(run.start, run.len()) })
    })
}

/// The value of each of `count` tasks of about `cost` elements.
pub fn collected<T: Default + Copy + Send>(
    count: usize,
    cost: usize,
    value: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let mut values = vec![T::default(); count];
    each_run(&mut values, [1, cost], |index, own| own[0] = value(index));
    values
}

/// Scratch space that lasts over several rounds of [`share`].
pub struct Spaces<S, F> {
    idle: Mutex<Vec<S>>,
    make: F,
}

impl<S: Send, F: Fn() -> S + Sync> Spaces<S, F> {
    pub fn new(make: F) -> Self {
        Self { idle: Mutex::default(), make }
    }

    pub fn share(&self, tasks: usize, run: impl Fn(&mut S, usize) + Sync) {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let run_in_a_space = |(): &mut (), task| {
            let found = idle().pop();
            let mut space = found.unwrap_or_else(&self.make);
            run(&mut space, task);
            idle().push(space);
        };
        share(tasks, || (), run_in_a_space);
    }
}

/// The `index`th run of `size` items out of `total`.
pub fn block(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// `range` in runs of `size`, the last of which may be shorter.
#[inline]
pub fn runs(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// A vector of one value, written by all the threads.
pub fn filled<T: Copy + Send + Sync>(len: usize, value: T) -> Vec<T> {
    filled_in_runs([len, 4 * GRAIN], value, &|_, _| ())
}

/// Like [`filled`], but `change` gets each run of `run_len` values with its number, while the cache still holds it.
pub fn filled_in_runs<T: Copy + Send + Sync>(
    [len, run_len]: [usize; 2],
    value: T,
    change: &(dyn Fn(usize, &mut [T]) + Sync),
) -> Vec<T> {
    let mut values = Vec::with_capacity(len);
    each_run(&mut values.spare_capacity_mut()[..len], [run_len; 2], |index, run| {
        run.fill(MaybeUninit::new(value));
        // SAFETY: the whole run has just been written.
        change(index, unsafe { run.assume_init_mut() })
    });
    // SAFETY: the runs cover the first `len` elements.
    unsafe { values.set_len(len) };
    values
}
