//! A small process that runs the same command as a worker, and starts it again when it dies.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::WorkerExit;

const VARIABLE: &str = "GANTRAIN_WORKER";
/// The exit code with which a worker asks to be restarted. Users never see it.
pub const POISONED: u8 = 70;

/// What the supervisor passes to a worker, in an environment variable.
#[derive(Serialize, Deserialize)]
pub struct WorkerArgs {
    supervisor: u32,
    pub worker_exit: Option<WorkerExit>,
}

pub enum Ending {
    Exited(u8),
    /// The message, and whether memory seems to be the cause.
    GaveUp(String, bool),
    /// The worker was asked to stop, and died before it had saved.
    Unsaved,
    /// The worker used up this many seconds of processor time, and whether it could still save.
    OutOfCpuTime(u64, bool),
}

pub struct SupervisorOutcome {
    pub ending: Ending,
    pub stopped_by: Option<Stopper>,
}

/// Who sent a signal. If several did, the later variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stopper {
    /// USR1, Slurm's warning that the time limit is near.
    TimeLimit,
    /// TERM, which may mean a time-out, preemption or a cancellation.
    Scheduler,
    User,
}

/// `None` unless this process is a worker. A worker is also set to die with its supervisor.
pub fn worker_args() -> Option<WorkerArgs> {
    let worker_args: WorkerArgs = serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok()?;
    system::die_with(worker_args.supervisor);
    Some(worker_args)
}

/// Runs workers until one exits. `newest_step` tells whether restarts make progress. Returns `None`
/// on systems other than Linux, which have no supervisor.
pub fn supervise(run: &Path, newest_step: &dyn Fn() -> u64) -> Option<Result<SupervisorOutcome>> {
    system::supervise(run, newest_step)
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn die_with(_: u32) {}

    pub fn supervise(
        _: &super::Path,
        _: &dyn Fn() -> u64,
    ) -> Option<super::Result<super::SupervisorOutcome>> {
        None
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::{Command, ExitStatus};

    use anyhow::Context;
    use signal_hook::consts::{SIGABRT, SIGCHLD, SIGKILL, SIGTERM, SIGUSR1};
    use signal_hook::iterator::Signals;

    use super::*;
    use crate::crash_analysis::ExitKind;
    use crate::{WorkerStatus, signals};
    use gantrain_device::cgroup_kills;
    use gantrain_host::size::{KIB, Size};

    const STOPPED: u8 = 75;
    /// The most crashes in a row with no new checkpoint: under one budget, and in all.
    const MOST_DEATHS: (usize, usize) = (3, 16);

    pub fn die_with(supervisor: u32) {
        // SAFETY: these calls take plain numbers, and touch no memory of ours.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::c_ulong::from(SIGKILL.unsigned_abs()));
            // The supervisor may have died before that took effect.
            if libc::getppid().unsigned_abs() != supervisor {
                libc::raise(SIGKILL);
            }
        }
    }

    pub fn supervise(
        run: &Path,
        newest_step: &dyn Fn() -> u64,
    ) -> Option<Result<SupervisorOutcome>> {
        let mut received = Vec::new();
        let stopper = |&signal: &i32| match signal {
            SIGUSR1 => Stopper::TimeLimit,
            SIGTERM => Stopper::Scheduler,
            _ => Stopper::User,
        };
        Some(keep_alive(run, newest_step, &mut received).map(|ending| SupervisorOutcome {
            ending,
            stopped_by: received.iter().map(stopper).max(),
        }))
    }

    fn keep_alive(
        run: &Path,
        newest_step: &dyn Fn() -> u64,
        received: &mut Vec<i32>,
    ) -> Result<Ending> {
        let mut signals = Signals::new(signals::stopping().chain([SIGCHLD]))?;
        let mut worker_exit = None::<WorkerExit>;
        let mut saved = newest_step();
        let mut limits = Vec::new();
        let mut device = None;
        let mut last_step = None::<u64>;
        loop {
            let kills = cgroup_kills(Path::new("/"));
            let stale = WorkerStatus::read(run);
            let (status, usage) = run_worker(worker_exit.take(), &mut signals, received)?;
            let peak_resident = usage.ru_maxrss.unsigned_abs() * KIB;
            let worker_status = WorkerStatus::read(run).filter(|own| Some(own) != stale.as_ref());
            let has_saved = status.code() == Some(STOPPED.into());
            if let Some(seconds) = exhausted_cpu_time(&usage)
                && received.is_empty()
                && (has_saved || status.code().is_none())
            {
                return Ok(Ending::OutOfCpuTime(seconds, has_saved));
            }
            let exit_kind = match (status.code(), status.signal()) {
                (Some(code), _) if code != i32::from(POISONED) => {
                    return Ok(Ending::Exited(code as u8));
                }
                _ if !received.is_empty() && worker_status.is_some() => return Ok(Ending::Unsaved),
                // It had not begun to train, so nothing is lost.
                _ if !received.is_empty() => return Ok(Ending::Exited(STOPPED)),
                (_, None) => ExitKind::Poisoned,
                (_, Some(signal)) if signals::stopping().any(|stopping| stopping == signal) => {
                    return Ok(Ending::Exited(STOPPED));
                }
                (_, Some(SIGKILL)) if cgroup_kills(Path::new("/")) > kills => {
                    ExitKind::KilledInCgroup
                }
                (_, Some(SIGKILL)) => ExitKind::Killed,
                (_, Some(SIGABRT)) => ExitKind::Aborted,
                (_, Some(signal)) => ExitKind::Crashed(signal),
            };
            if std::mem::replace(&mut saved, newest_step()) < saved {
                limits.clear();
            }
            let learnt = worker_status
                .as_ref()
                .filter(|worker_status| {
                    worker_status.limit_source == gantrain_device::LimitSource::Kills
                })
                .map(|worker_status| worker_status.limit_bytes);
            limits.push(learnt);
            let step = worker_status.as_ref().map_or(0, |worker_status| worker_status.step);
            // Memory runs out at the same place each time, and an administrator's kills do not come there.
            let got_further = last_step
                .replace(step)
                .is_some_and(|last| step > last.saturating_add(crate::crash_analysis::FEW_STEPS));
            let is_for_memory = match exit_kind {
                ExitKind::Crashed(_) | ExitKind::Poisoned => false,
                ExitKind::Killed => !got_further,
                ExitKind::KilledInCgroup | ExitKind::Aborted => true,
            };
            if limits.iter().filter(|&&limit| limit == learnt).count() >= MOST_DEATHS.0
                || limits.len() >= MOST_DEATHS.1
            {
                let place = worker_status.map_or("while starting".to_owned(), |worker_status| {
                    format!(
                        "in `{}` at {}, step {}",
                        worker_status.pass, worker_status.stage, worker_status.step
                    )
                });
                let message = format!(
                    "giving up: the worker died {} times without reaching a new checkpoint. The last one {} {place}, having held {}",
                    limits.len(),
                    exit_kind.describe(),
                    Size(peak_resident)
                );
                return Ok(Ending::GaveUp(message, is_for_memory));
            }
            let had_started = worker_status.is_some();
            device = device.or(worker_status.map(|worker_status| worker_status.device));
            worker_exit =
                Some(WorkerExit { exit_kind, peak_resident, had_started, device: device.clone() });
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

    /// Runs one worker, forwarding signals. Returns its exit status and what it used.
    fn run_worker(
        worker_exit: Option<WorkerExit>,
        signals: &mut Signals,
        received: &mut Vec<i32>,
    ) -> Result<(ExitStatus, libc::rusage)> {
        let worker_args =
            serde_json::to_string(&WorkerArgs { supervisor: std::process::id(), worker_exit })?;
        let mut arguments = std::env::args_os();
        // A long run outlives its executable when gantrain is rebuilt.
        let program = std::env::current_exe()
            .ok()
            .filter(|path| path.exists())
            .unwrap_or("/proc/self/exe".into());
        let worker = Command::new(program)
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(VARIABLE, worker_args)
            .spawn();
        let id = worker.context("cannot start the worker")?.id().cast_signed();
        loop {
            for signal in signals.wait().filter(|&signal| signal != SIGCHLD) {
                received.push(signal);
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
                0 => {}
                -1 => {
                    return Err(std::io::Error::last_os_error())
                        .context("cannot wait for the worker");
                }
                _ => return Ok((ExitStatus::from_raw(status), usage)),
            }
        }
    }
}
