//! Turns the signals that ask a job to end into a flag that training watches.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// A repeated signal does no more than the first, since schedulers and `cargo run` send several.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::<AtomicBool>::default();
    for signal in stopping() {
        flag::register(signal, stop.clone())?;
    }
    Ok(stop)
}

/// Exits at once on a signal, for work that has nothing to save and may be waiting for input.
pub fn exit_on_signals(code: u8) -> Result<()> {
    for signal in stopping() {
        flag::register_conditional_shutdown(signal, code.into(), Arc::new(true.into()))?;
    }
    Ok(())
}

/// A write past `ulimit -f` then fails with an error that names its file, instead of killing the process.
pub fn survive_file_size_limit() {
    #[cfg(unix)]
    let _ = flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
}

pub fn stopping() -> impl Iterator<Item = i32> {
    [SIGINT, SIGTERM].into_iter().chain(other_signals())
}

/// A hang-up is left alone if it is being ignored, as under `nohup`.
#[cfg(unix)]
fn other_signals() -> impl Iterator<Item = i32> {
    use signal_hook::consts::{SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    let ignored = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    };
    [SIGUSR1, SIGUSR2, SIGXCPU].into_iter().chain((!ignored).then_some(SIGHUP))
}

#[cfg(not(unix))]
fn other_signals() -> impl Iterator<Item = i32> {
    std::iter::empty()
}
