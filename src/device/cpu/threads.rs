//! Sharing a kernel's work between threads.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

/// Starts the pool, with the calling thread as a member so that small kernels wake nobody.
/// `RAYON_NUM_THREADS` overrides the count.
pub fn start_threads(at_most: usize) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let requested = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    let count = requested.filter(|&count| count > 0).unwrap_or(cores.min(at_most));
    // If the pool cannot be built, rayon falls back to one of its own.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(count).use_current_thread().build_global();
}

/// Compiles `work`, and what is inlined into it, for AVX2 too, and runs that where the processor has it.
#[inline(always)]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = pulp::x86::V3::try_new() {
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
    (0..workers_for(tasks)).into_par_iter().for_each(|_| {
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

/// The `index`th run of `size` items out of `total`.
pub fn block(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// An output whose tasks write interleaved parts, which `split_at_mut` cannot express.
pub struct SharedOutput<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through `part`, whose callers keep the parts disjoint.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No other part that overlaps this one may be in use at the same time.
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the part is in bounds, and the caller guarantees that it is not aliased.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
