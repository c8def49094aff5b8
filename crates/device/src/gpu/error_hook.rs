//! Catches failures on the GPU runtime's threads, from logs and panics, and classifies them.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, Once, PoisonError};

/// The environment variable that prints every message caught, for bug reports.
const VERBOSE: &str = "GANTRAIN_GPU_LOG";
const LONGEST_QUOTE: usize = 400;

/// Kinds of failure, in rising precedence: running out of memory causes other failures, and so does
/// poisoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Other,
    /// A kernel cannot run on a shape this large.
    TooLargeToLaunch,
    GpuMemory,
    HostMemory,
    Poisoned,
}

/// burn flattens its errors to text, so they are classified by their wording.
const WORDINGS: [(Kind, &[&str]); 4] = [
    (Kind::Poisoned, &["device is poisoned", "device was poisoned", "device was lost"]),
    (Kind::HostMemory, &["unable to reserve pinned memory", "out of host memory"]),
    (
        Kind::GpuMemory,
        &[
            "out of device memory",
            "out of memory",
            "out-of-memory",
            "out_of_memory",
            "not enough memory",
            "reclaiming and retrying",
            "can't allocate buffer of size",
            "every page size the memory tracks",
            "couldn't map storage",
            "memory location was never initialized",
            "never allocated",
        ],
    ),
    (Kind::TooLargeToLaunch, &["cube count too big"]),
];

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: Kind,
    pub quote: String,
    /// Whether a result is known to be lost. Otherwise the failure was only reported, and may be
    /// harmless.
    pub lost_results: bool,
}

impl Failure {
    pub fn from_text(text: &str) -> Self {
        let lowercase = text.to_lowercase();
        let matching = WORDINGS
            .iter()
            .find(|(_, wordings)| wordings.iter().any(|wording| lowercase.contains(wording)));
        let quote = root_cause(text);
        Self { kind: matching.map_or(Kind::Other, |(kind, _)| *kind), quote, lost_results: false }
    }
}

/// The innermost of burn's nested errors, on one line and without its backtrace.
fn root_cause(text: &str) -> String {
    let endings = ["Backtrace", "backtrace", "Asked at:"].map(|ending| text.find(ending));
    let chain = &text[..endings.into_iter().flatten().min().unwrap_or(text.len())];
    let words = chain.rsplit("Caused by:").next().unwrap_or_default().split_whitespace();
    Vec::from_iter(words).join(" ").chars().take(LONGEST_QUOTE).collect()
}

static WORST: Mutex<Option<Failure>> = Mutex::new(None);

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// The worst failure since [`reset`].
pub fn worst() -> Option<Failure> {
    WORST.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

pub fn reset() {
    *WORST.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

pub fn raise(failure: Failure) {
    let mut worst = WORST.lock().unwrap_or_else(PoisonError::into_inner);
    let lost_results =
        failure.lost_results || worst.as_ref().is_some_and(|worst| worst.lost_results);
    // The latest of a kind is nearest to the loss; earlier ones may be autotune candidates.
    let kept = worst.take().filter(|worst| worst.kind > failure.kind).unwrap_or(failure);
    *worst = Some(Failure { lost_results, ..kept });
}

/// Runs calls into burn, which panics on some of a GPU's failures. A panic is recorded with
/// [`raise`] instead of being printed.
pub fn catching<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    let report = |panic: Box<dyn Any + Send>| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        raise(Failure { lost_results: true, ..Failure::from_text(text.unwrap_or("a panic")) });
    };
    result.map_err(report).ok()
}

/// Opens a GPU. A panic becomes the error, and failures recorded meanwhile are cleared.
pub fn starting<T>(open: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    let opened = catching(open).unwrap_or_else(|| {
        Err(format!(
            "it failed to start: {}",
            worst().map(|failure| failure.quote).unwrap_or_default()
        ))
    });
    reset();
    opened
}

pub fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::set_logger(&Listener).expect("nothing else sets a logger");
        log::set_max_level(log::LevelFilter::Warn);
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            // These are cubecl's names for its threads, which survive their tasks' panics.
            let on_gpu_thread = std::thread::current()
                .name()
                .is_some_and(|name| name.starts_with("DSD-") || name.starts_with("DSU-"));
            match on_gpu_thread || CATCHING.get() {
                true => handle_message(
                    &panic.location().map(ToString::to_string).unwrap_or_default(),
                    panic.payload_as_str().unwrap_or("a panic"),
                    true,
                ),
                false => usual(panic),
            }
        }));
    });
}

fn handle_message(source: &str, text: &str, is_failure: bool) {
    let failure = Failure::from_text(text);
    if std::env::var_os(VERBOSE).is_some() {
        eprintln!("[{source}] {}", failure.quote);
    }
    match failure.kind {
        // This is routine for an autotune candidate. If a result was lost, reading it reports that.
        Kind::TooLargeToLaunch => raise(Failure { kind: Kind::Other, ..failure }),
        Kind::Other if !is_failure => {}
        _ => raise(failure),
    }
}

struct Listener;

impl log::Log for Listener {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= log::Level::Warn
            && ["cubecl", "burn"].iter().any(|name| metadata.target().starts_with(name))
    }

    fn log(&self, record: &log::Record) {
        // The modules that report failed launches and tasks. The rest is about
        // timing.
        const FAILURES: [&str; 3] = [
            "cubecl_runtime::logging::server",
            "cubecl_common::device",
            "cubecl_wgpu::compute::stream",
        ];
        if self.enabled(record.metadata()) {
            let is_failure = FAILURES.iter().any(|module| record.target().starts_with(module));
            handle_message(record.target(), &record.args().to_string(), is_failure);
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_the_kinds_of_failure_apart() {
        for (text, kind) in [
            (
                "An IO error happened\nCaused by:\n  out of device memory allocating 1024 bytes",
                Kind::GpuMemory,
            ),
            ("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")", Kind::GpuMemory),
            ("Unable to reserve pinned memory: CUDA_ERROR_OUT_OF_MEMORY", Kind::HostMemory),
            (
                "The device is poisoned\nCaused by:\n  CUDA_ERROR_ILLEGAL_ADDRESS; never allocated",
                Kind::Poisoned,
            ),
            ("Should run when selected by autotune.: Cube count too big", Kind::TooLargeToLaunch),
            ("Should run when selected by autotune.: libdevice.10.bc was not found", Kind::Other),
            ("index out of bounds: the len is 3", Kind::Other),
        ] {
            assert_eq!(Failure::from_text(text).kind, kind, "{text}");
        }
    }
}
