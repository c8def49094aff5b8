//! A small process that runs the same command as a worker, and starts it again when it dies.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use gantrain_ranks::Launch;
use serde::{Deserialize, Serialize};

use super::WorkerExit;

pub(crate) const WORKER: &str = "GANTRAIN_WORKER";
/// Tells a rank's monitor that a supervisor started the launcher, and how the last ranks ended.
#[cfg(target_os = "linux")]
pub(crate) const SUPERVISED: &str = "GANTRAIN_SUPERVISED";
/// What comes before a [`Report`] in a line of a rank's standard output.
pub(crate) const REPORT: &str = "gantrain-rank-ended ";
/// The exit code with which a worker asks to be restarted. Users never see it.
pub const POISONED: u8 = 70;

/// What the supervisor passes to a worker, in an environment variable.
#[derive(Serialize, Deserialize)]
pub struct WorkerArgs {
    supervisor: u32,
    pub worker_exit: Option<WorkerExit>,
    /// The worker is one of several ranks, and its parent is a monitor.
    pub is_rank: bool,
    /// A supervisor waits for this rank's report.
    reports: bool,
}

/// How a worker ended. With neither a code nor a signal, that is not known.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub code: Option<u8>,
    pub signal: Option<i32>,
    pub peak_resident: u64,
    pub was_killed_in_cgroup: bool,
    pub exhausted_cpu_seconds: Option<u64>,
    /// Its rank and host, if it ended by itself and not by agreement.
    pub rank: Option<(usize, String)>,
}

impl Report {
    fn print(&self) {
        let _ = writeln!(
            std::io::stdout(),
            "{REPORT}{}",
            serde_json::to_string(self).unwrap_or_default()
        );
    }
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
    let worker_args: WorkerArgs = serde_json::from_str(&std::env::var(WORKER).ok()?).ok()?;
    system::die_with(worker_args.supervisor);
    Some(worker_args)
}

/// Gives the code that a worker should exit with. A launcher would complain of any but 0, so a
/// supervisor is told the real one in another way.
pub fn hand_over(worker_args: &WorkerArgs, code: u8) -> u8 {
    if !worker_args.reports {
        return code;
    }
    Report { code: Some(code), ..Report::default() }.print();
    0
}

pub use system::{launch_once, monitor, supervise};

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    const LINUX_ONLY: &str = "several ranks need Linux";

    pub fn die_with(_: u32) {}

    /// There is no supervisor here.
    pub fn supervise(
        _: &Path,
        ranks: usize,
        _: &dyn Fn() -> u64,
        _: &dyn Fn(&str),
    ) -> Option<Result<SupervisorOutcome>> {
        (ranks > 1).then(|| anyhow::bail!(LINUX_ONLY))
    }

    pub fn launch_once(_: usize) -> Result<Ending> {
        anyhow::bail!(LINUX_ONLY)
    }

    pub fn monitor(_: &Launch) -> Result<Result<Ending, u8>> {
        anyhow::bail!(LINUX_ONLY)
    }
}

#[cfg(target_os = "linux")]
mod system {
    use gantrain_host::size::Size;
    use gantrain_ranks::{STALLED, host_name};
    use signal_hook::consts::{SIGABRT, SIGKILL, SIGTERM, SIGUSR1};

    use super::*;
    use crate::crash_analysis::ExitKind;
    use crate::heartbeat::folder_of;
    use crate::worker::{self, Watch};
    use crate::{WorkerStatus, launcher, signals};

    const STOPPED: u8 = 75;
    /// The most crashes in a row with no new checkpoint: under one budget, and in all.
    const MOST_DEATHS: (usize, usize) = (3, 16);

    pub fn die_with(supervisor: u32) {
        worker::die_with(supervisor, SIGKILL)
    }

    /// Runs workers, or so many ranks, until they exit. `newest_step` tells whether restarts make
    /// progress. Systems other than Linux have no supervisor, and give `None`.
    pub fn supervise(
        run: &Path,
        ranks: usize,
        newest_step: &dyn Fn() -> u64,
        say: &dyn Fn(&str),
    ) -> Option<Result<SupervisorOutcome>> {
        let stopper = |&signal: &i32| match signal {
            SIGUSR1 => Stopper::TimeLimit,
            SIGTERM => Stopper::Scheduler,
            _ => Stopper::User,
        };
        Some(Watch::new().and_then(|mut watch| {
            let ending = keep_alive(run, ranks, newest_step, say, &mut watch)?;
            Ok(SupervisorOutcome { ending, stopped_by: watch.received.iter().map(stopper).max() })
        }))
    }

    pub fn launch_once(ranks: usize) -> Result<Ending> {
        let mut watch = Watch::new()?;
        let report = launcher::run(ranks, None, &mut watch)?;
        Ok(report.ending(&watch, false).unwrap_or_else(|kind| report.as_failure(kind)))
    }

    /// Runs the worker of one rank, which cannot be restarted by itself. Under a supervisor it
    /// gives only the code to exit with.
    pub fn monitor(launch: &Launch) -> Result<Result<Ending, u8>> {
        let supervised = std::env::var(SUPERVISED).ok();
        let worker_args = WorkerArgs {
            supervisor: std::process::id(),
            worker_exit: supervised.as_ref().and_then(|json| serde_json::from_str(json).ok()),
            is_rank: true,
            reports: supervised.is_some(),
        };
        let mut watch = Watch::new()?;
        let report = worker::run(&worker_args, &mut watch)?;
        let report = Report { rank: Some((launch.index, host_name())), ..report };
        Ok(match report.code {
            _ if !worker_args.reports => {
                Ok(report.ending(&watch, true).unwrap_or_else(|kind| report.as_failure(kind)))
            }
            Some(0) => Err(0),
            _ => {
                report.print();
                Err(1)
            }
        })
    }

    impl Report {
        /// The run's ending, or else the way in which the worker died.
        fn ending(&self, watch: &Watch, had_started: bool) -> Result<Ending, ExitKind> {
            let was_stopped = !watch.received.is_empty();
            let has_saved = self.code == Some(STOPPED);
            if let Some(seconds) = self.exhausted_cpu_seconds
                && !was_stopped
                && (has_saved || self.code.is_none())
            {
                return Ok(Ending::OutOfCpuTime(seconds, has_saved));
            }
            match (self.code, self.signal) {
                (Some(code), _) if ![POISONED, STALLED].contains(&code) => Ok(Ending::Exited(code)),
                _ if was_stopped && had_started => Ok(Ending::Unsaved),
                // It had not begun to train, so nothing is lost.
                _ if was_stopped => Ok(Ending::Exited(STOPPED)),
                (Some(POISONED), _) => Err(ExitKind::Poisoned),
                (Some(_), _) => Err(ExitKind::Stalled),
                (_, None) => Err(ExitKind::Lost),
                (_, Some(signal)) if signals::stopping().any(|stopping| stopping == signal) => {
                    Ok(Ending::Exited(STOPPED))
                }
                (_, Some(SIGKILL)) if self.was_killed_in_cgroup => Err(ExitKind::KilledInCgroup),
                (_, Some(SIGKILL)) => Err(ExitKind::Killed),
                (_, Some(SIGABRT)) => Err(ExitKind::Aborted),
                (_, Some(signal)) => Err(ExitKind::Crashed(signal)),
            }
        }

        fn describe(&self, kind: ExitKind) -> String {
            let who = self.rank.as_ref().map(|(rank, host)| format!("rank {rank} on {host}"));
            format!("{} {}", who.unwrap_or("a rank".to_owned()), kind.describe())
        }

        fn as_failure(&self, kind: ExitKind) -> Ending {
            Ending::GaveUp(
                self.describe(kind),
                matches!(kind, ExitKind::KilledInCgroup | ExitKind::Aborted),
            )
        }
    }

    fn keep_alive(
        run: &Path,
        ranks: usize,
        newest_step: &dyn Fn() -> u64,
        say: &dyn Fn(&str),
        watch: &mut Watch,
    ) -> Result<Ending> {
        let mut worker_exit = None::<WorkerExit>;
        let mut saved = newest_step();
        let mut limits = Vec::new();
        let mut device = None;
        let mut last_step = None::<u64>;
        loop {
            let stale = WorkerStatus::read(run);
            let report = if ranks > 1 {
                launcher::run(ranks, worker_exit.as_ref(), watch)?
            } else {
                let (supervisor, worker_exit) = (std::process::id(), worker_exit.take());
                worker::run(
                    &WorkerArgs { supervisor, worker_exit, is_rank: false, reports: false },
                    watch,
                )?
            };
            let of_leader = WorkerStatus::read(run).filter(|own| Some(own) != stale.as_ref());
            let exit_kind = match report.ending(watch, of_leader.is_some()) {
                Ok(ending) => return Ok(ending),
                Err(ExitKind::Lost) if of_leader.is_none() && worker_exit.is_none() => {
                    let message = "MPI could not start the ranks, and its own message is above";
                    return Ok(Ending::GaveUp(message.to_owned(), false));
                }
                Err(exit_kind) => exit_kind,
            };
            let (rank, peak_resident) =
                (report.rank.as_ref().map_or(0, |own| own.0), report.peak_resident);
            let worker_status =
                of_leader.as_ref().and_then(|_| WorkerStatus::read(&folder_of(run, rank)));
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
                ExitKind::Crashed(_) | ExitKind::Poisoned | ExitKind::Stalled | ExitKind::Lost => {
                    false
                }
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
                    "giving up: the worker died {} times without reaching a new checkpoint. {} {place}, having held {}",
                    limits.len(),
                    match ranks {
                        1 => format!("The last one {}", exit_kind.describe()),
                        _ => format!("The last time, {}", report.describe(exit_kind)),
                    },
                    Size(peak_resident)
                );
                return Ok(Ending::GaveUp(message, is_for_memory));
            }
            if ranks > 1 {
                say(&format!("{}, so all ranks start again", report.describe(exit_kind)));
            }
            let had_started = worker_status.is_some();
            device = device.or(of_leader.map(|worker_status| worker_status.device));
            let device = device.clone();
            worker_exit = Some(WorkerExit { exit_kind, peak_resident, had_started, device, rank });
        }
    }
}
