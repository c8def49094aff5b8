//! A small process that runs the same command as a worker, and starts it again when it dies.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use gantrain_host::os::{self, End, Finished, Watch};
use gantrain_host::size::Size;
use gantrain_ranks::{Launch, STALLED};
use serde::{Deserialize, Serialize};

use crate::crash_analysis::ExitKind;
use crate::heartbeat::folder_of;
use crate::{WorkerExit, WorkerStatus, launcher};

const WORKER: &str = "GANTRAIN_WORKER";
/// Tells a rank's monitor that a supervisor started the launcher, and how the last ranks ended.
pub(crate) const SUPERVISED: &str = "GANTRAIN_SUPERVISED";
/// What comes before a [`Report`] in a line of a rank's standard output.
pub(crate) const REPORT: &str = "gantrain-rank-ended ";
/// The exit code with which a worker asks to be restarted. Users never see it.
pub const POISONED: u8 = 70;
const STOPPED: u8 = 75;
/// The most crashes in a row with no new checkpoint: under one budget, and in all.
const MOST_DEATHS: (usize, usize) = (3, 16);
/// Settings for a rank's libraries, unless the user has others. UCX would take over the hang-up
/// signal. NCCL would allocate its buffers at their first use, when the card may be full.
const FOR_RANKS: [(&str, &str); 2] = [("UCX_DEBUG_SIGNO", "0"), ("NCCL_RUNTIME_CONNECT", "0")];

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

/// How a worker ended, if that is known.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub end: Option<End>,
    pub peak_resident: u64,
    pub exhausted_cpu_seconds: Option<u64>,
    /// Its rank and host, if it ended by itself and not by agreement.
    pub rank: Option<(usize, String)>,
}

impl Report {
    pub fn exited(code: u8) -> Self {
        Self { end: Some(End::Exited(code)), ..Self::default() }
    }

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

/// `None` unless this process is a worker. A worker is also set to die with its supervisor.
pub fn worker_args() -> Option<WorkerArgs> {
    let worker_args: WorkerArgs = serde_json::from_str(&std::env::var(WORKER).ok()?).ok()?;
    os::die_with(worker_args.supervisor);
    Some(worker_args)
}

/// Gives the code that a worker should exit with. A launcher would complain of any but 0, so a
/// supervisor is told the real one in another way.
pub fn hand_over(worker_args: &WorkerArgs, code: u8) -> u8 {
    if !worker_args.reports {
        return code;
    }
    Report::exited(code).print();
    0
}

/// Runs this program again as a worker.
fn run_worker(worker_args: &WorkerArgs, flags: &[String], watch: &mut Watch) -> Result<Report> {
    let mut command = Command::new(os::program()?);
    command
        .args(flags)
        .args(std::env::args_os().skip(1))
        .env(WORKER, serde_json::to_string(worker_args)?);
    launcher::set_defaults(&mut command, if worker_args.is_rank { &FOR_RANKS } else { &[] });
    let Finished { end, peak_resident, exhausted_cpu_seconds } =
        watch.run(&mut command).context("cannot run the worker")?;
    Ok(Report { end: Some(end), peak_resident, exhausted_cpu_seconds, rank: None })
}

pub fn launch_once(ranks: usize) -> Result<Ending> {
    let mut watch = Watch::new()?;
    let report = launcher::run(ranks, &[], None, &mut watch)?;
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
    let report = run_worker(&worker_args, &[], &mut watch)?;
    let report = Report { rank: Some((launch.index, os::host_name())), ..report };
    Ok(match report.end {
        _ if !worker_args.reports => {
            Ok(report.ending(&watch, true).unwrap_or_else(|kind| report.as_failure(kind)))
        }
        Some(End::Exited(0)) => Err(0),
        _ => {
            report.print();
            Err(1)
        }
    })
}

impl Report {
    /// The run's ending, or else the way in which the worker died.
    fn ending(&self, watch: &Watch, had_started: bool) -> Result<Ending, ExitKind> {
        let was_stopped = watch.stopped_by().is_some();
        let has_saved = self.end == Some(End::Exited(STOPPED));
        if let Some(seconds) = self.exhausted_cpu_seconds
            && !was_stopped
            && (has_saved || !matches!(self.end, Some(End::Exited(_))))
        {
            return Ok(Ending::OutOfCpuTime(seconds, has_saved));
        }
        match self.end {
            Some(End::Exited(code)) if ![POISONED, STALLED].contains(&code) => {
                Ok(Ending::Exited(code))
            }
            _ if was_stopped && had_started => Ok(Ending::Unsaved),
            // It had not begun to train, so nothing is lost.
            _ if was_stopped => Ok(Ending::Exited(STOPPED)),
            None => Err(ExitKind::Lost),
            Some(End::Exited(POISONED)) => Err(ExitKind::Poisoned),
            Some(End::Exited(_)) => Err(ExitKind::Stalled),
            Some(End::Interrupted) => Ok(Ending::Exited(STOPPED)),
            Some(End::KilledInCgroup) => Err(ExitKind::KilledInCgroup),
            Some(End::Killed) => Err(ExitKind::Killed),
            Some(End::Aborted) => Err(ExitKind::Aborted),
            Some(End::Refused) => Err(ExitKind::Refused),
            Some(End::Crashed(cause)) => Err(ExitKind::Crashed(cause)),
        }
    }

    fn describe(&self, kind: ExitKind) -> String {
        let who = self.rank.as_ref().map(|(rank, host)| format!("rank {rank} on {host}"));
        format!("{} {}", who.unwrap_or("a rank".to_owned()), kind.describe())
    }

    fn as_failure(&self, kind: ExitKind) -> Ending {
        Ending::GaveUp(
            self.describe(kind),
            matches!(kind, ExitKind::KilledInCgroup | ExitKind::Aborted | ExitKind::Refused),
        )
    }
}

/// Runs workers, or so many ranks, until they exit. They get `flags` before this process's arguments.
/// `newest_step` tells whether restarts make progress.
pub fn supervise(
    run: &Path,
    ranks: usize,
    flags: &[String],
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
            launcher::run(ranks, flags, worker_exit.as_ref(), watch)?
        } else {
            let (supervisor, worker_exit) = (std::process::id(), worker_exit.take());
            run_worker(
                &WorkerArgs { supervisor, worker_exit, is_rank: false, reports: false },
                flags,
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
            ExitKind::Crashed(_) | ExitKind::Poisoned | ExitKind::Stalled | ExitKind::Lost => false,
            ExitKind::Killed => !got_further,
            ExitKind::KilledInCgroup | ExitKind::Aborted | ExitKind::Refused => true,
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
