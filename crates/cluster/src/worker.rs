//! Runs this program again as a worker, and finds out how that ended.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use gantrain_device::cgroup_kills;
use gantrain_host::size::KIB;
use signal_hook::consts::{SIGCHLD, SIGKILL};
use signal_hook::iterator::Signals;

use crate::signals;
use crate::supervisor::{Report, WORKER, WorkerArgs};

/// Settings for a rank's libraries, unless the user has others. UCX would take over the hang-up
/// signal. NCCL would allocate its buffers at their first use, when the card may be full.
const FOR_RANKS: [(&str, &str); 2] = [("UCX_DEBUG_SIGNO", "0"), ("NCCL_RUNTIME_CONNECT", "0")];

/// The signals that ask to stop, and those that have come.
pub struct Watch {
    pub signals: Signals,
    pub received: Vec<i32>,
}

impl Watch {
    pub fn new() -> Result<Self> {
        Ok(Self {
            signals: Signals::new(signals::stopping().chain([SIGCHLD]))?,
            received: Vec::new(),
        })
    }
}

/// Has this process get `signal` when its parent dies.
pub fn die_with(parent: u32, signal: i32) {
    // SAFETY: these calls take plain numbers, touch no memory of ours, and may follow a fork.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::c_ulong::from(signal.unsigned_abs()));
        // The parent may have died before that took effect.
        if libc::getppid().unsigned_abs() != parent {
            libc::raise(SIGKILL);
        }
    }
}

/// A long run outlives its executable when gantrain is rebuilt.
pub fn program() -> PathBuf {
    let gone = || format!("/proc/{}/exe", std::process::id()).into();
    std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(gone)
}

pub fn set_defaults(command: &mut Command, defaults: &[(&str, &str)]) {
    command.envs(defaults.iter().copied().filter(|(name, _)| std::env::var_os(name).is_none()));
}

/// Runs one worker, forwarding signals.
pub fn run(worker_args: &WorkerArgs, watch: &mut Watch) -> Result<Report> {
    let kills = cgroup_kills(Path::new("/"));
    let mut arguments = std::env::args_os();
    let mut command = Command::new(program());
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    command.env(WORKER, serde_json::to_string(worker_args)?);
    set_defaults(&mut command, if worker_args.is_rank { &FOR_RANKS } else { &[] });
    let id = command.spawn().context("cannot start the worker")?.id().cast_signed();
    loop {
        for signal in watch.signals.wait().filter(|&signal| signal != SIGCHLD) {
            watch.received.push(signal);
            // SAFETY: the worker has not been reaped, so the id is still its own.
            unsafe { libc::kill(id, signal) };
        }
        // SAFETY: all zeros is a valid `rusage`, and both pointers are to live locals.
        let (reaped, status, usage) = unsafe {
            let mut status = 0;
            let mut usage = std::mem::zeroed::<libc::rusage>();
            (libc::wait4(id, &raw mut status, libc::WNOHANG, &raw mut usage), status, usage)
        };
        match reaped {
            0 => continue,
            -1 => {
                return Err(std::io::Error::last_os_error()).context("cannot wait for the worker");
            }
            _ => {}
        }
        let status = ExitStatus::from_raw(status);
        return Ok(Report {
            code: status.code().map(|code| code as u8),
            signal: status.signal(),
            peak_resident: usage.ru_maxrss.unsigned_abs() * KIB,
            was_killed_in_cgroup: cgroup_kills(Path::new("/")) > kills,
            exhausted_cpu_seconds: exhausted_cpu_time(&usage),
            rank: None,
        });
    }
}

/// The limit of `ulimit -t`, if the worker has reached it.
fn exhausted_cpu_time(usage: &libc::rusage) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call only fills in a live local.
    unsafe { libc::getrlimit(libc::RLIMIT_CPU, &raw mut limit) };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let used = seconds(usage.ru_utime) + seconds(usage.ru_stime);
    // The kernel enforces the limit by a coarser clock than the one that it reports.
    (used >= 0.95 * limit.rlim_cur as f64 - 0.1).then_some(limit.rlim_cur)
}
