//! Runs one kernel's tasks on all threads.
//!
//! A small model launches tens of thousands of kernels in a second. Between them rayon's threads
//! would call the scheduler, or sleep. So they are lent to a loop that waits a moment for the next
//! kernel without either, as OpenMP's threads do.

use std::any::Any;
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// About what it costs to put a thread to sleep and wake it.
const PATIENCE: Duration = Duration::from_micros(100);
const MOST_PARTS: usize = 512;
const PARTS_PER_THREAD: usize = 8;

static IS_BUSY: AtomicBool = AtomicBool::new(false);
static JOB: AtomicPtr<Job<'static>> = AtomicPtr::new(null_mut());
/// The number of jobs so far, by which a helper knows a new one.
static JOBS: AtomicUsize = AtomicUsize::new(0);
/// The threads that are lent, and those of them that may be reading [`JOB`].
static HELPERS: AtomicUsize = AtomicUsize::new(0);
static READERS: AtomicUsize = AtomicUsize::new(0);

struct Job<'j> {
    run: &'j (dyn Fn(usize) + Sync),
    tasks: usize,
    threads: usize,
    /// A part is some tasks in a row.
    is_taken: &'j [AtomicBool],
    joined: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    caller: Thread,
}

/// Calls `run` once with each number below `tasks`. While another call has the threads, it uses only its own.
pub fn for_each(tasks: usize, run: &(dyn Fn(usize) + Sync)) {
    let threads = if tasks > 1 { rayon::current_num_threads().min(tasks) } else { 1 };
    if threads == 1 || IS_BUSY.swap(true, SeqCst) {
        return (0..tasks).for_each(run);
    }
    let is_taken = [const { AtomicBool::new(false) }; MOST_PARTS];
    let is_taken = &is_taken[..tasks.min(PARTS_PER_THREAD * threads).min(MOST_PARTS)];
    let (joined, panic, caller) = (AtomicUsize::new(1), Mutex::new(None), thread::current());
    let job = Job { run, tasks, threads, is_taken, joined, panic, caller };
    JOB.store((&raw const job).cast_mut().cast(), SeqCst);
    JOBS.fetch_add(1, SeqCst);
    while HELPERS.load(SeqCst) + 1 < threads {
        HELPERS.fetch_add(1, SeqCst);
        rayon::spawn(help);
    }
    job.work(0);
    JOB.store(null_mut(), SeqCst);
    let is_done = || READERS.load(SeqCst) == 0;
    if !spin_until(is_done) {
        while !is_done() {
            // A reader that found no job cannot say when it has gone.
            thread::park_timeout(10 * PATIENCE);
        }
    }
    IS_BUSY.store(false, SeqCst);
    if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(panic)
    }
}

impl Job<'_> {
    /// Each thread starts in its own share, which its cache may still hold from the last kernel.
    fn work(&self, member: usize) {
        let parts = self.is_taken.len();
        let first = member % self.threads * parts / self.threads;
        let done = catch_unwind(AssertUnwindSafe(|| {
            for part in (first..parts).chain((0..first).rev()) {
                if !self.is_taken[part].swap(true, Relaxed) {
                    (part * self.tasks / parts..(part + 1) * self.tasks / parts).for_each(self.run);
                }
            }
        }));
        if let Err(panic) = done {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

fn help() {
    loop {
        let seen = JOBS.load(SeqCst);
        READERS.fetch_add(1, SeqCst);
        // SAFETY: a job is withdrawn before its caller waits for the readers to leave, and it lives
        // until they have. This thread was a reader before it looked.
        let job = unsafe { JOB.load(SeqCst).as_ref() };
        let caller = job.map(|job| {
            job.work(job.joined.fetch_add(1, Relaxed));
            job.caller.clone()
        });
        READERS.fetch_sub(1, SeqCst);
        caller.inspect(Thread::unpark);
        if !spin_until(|| JOBS.load(SeqCst) != seen) {
            HELPERS.fetch_sub(1, SeqCst);
            // A job that has come just now counted on this thread.
            if JOBS.load(SeqCst) == seen {
                return;
            }
            HELPERS.fetch_add(1, SeqCst);
        }
    }
}

/// Gives up after [`PATIENCE`].
fn spin_until(is_so: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if is_so() {
                return true;
            }
            spin_loop();
        }
        if started.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            return false;
        }
    }
}

#[test]
fn every_task_runs_once_whoever_else_is_calling_and_a_panic_reaches_the_caller() {
    let call = |round: usize| {
        let counts = Vec::from_iter((0..round % 70).map(|_| AtomicUsize::new(0)));
        for_each(counts.len(), &|task| for_each(3, &|_| _ = counts[task].fetch_add(1, Relaxed)));
        assert!(counts.iter().all(|count| count.load(Relaxed) == 3), "round {round}");
    };
    thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| (0..5000).for_each(call))));
    assert!(catch_unwind(|| for_each(64, &|task| assert!(task < 63))).is_err());
    (0..100).for_each(call);
}
