//! `--ranks`, and the part that this process plays among several.
//!
//! A supervisor starts the launcher. That starts a monitor for each rank, which starts the worker,
//! and lives to say how it died.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::Result;
use gantrain_cluster::supervisor::{self, Ending, WorkerArgs};
use gantrain_fit::{conclude, ending_of};
use gantrain_host::error::bad_input;
use gantrain_ranks::{Launch, Ranks};

use super::terminal::{check_output, fall_silent, say};
use super::{FAILED, STOPPED, exit_code};

const MOST_RANKS: u64 = 4096;

thread_local! {
    static RANKS: OnceCell<Rc<Ranks>> = const { OnceCell::new() };
}

pub fn how_many() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=MOST_RANKS).into()
}

#[derive(Clone, Copy, clap::Args)]
pub struct RankFlags {
    /// Share the work among N processes, one for each card, through MPI [default: as many as mpirun or srun has started]
    #[arg(long, value_name = "N", value_parser = how_many())]
    ranks: Option<usize>,
}

pub enum Role {
    /// It has so many ranks to start.
    Supervisor(usize),
    Monitor(Launch),
    Worker(WorkerArgs),
}

impl RankFlags {
    pub fn role(self) -> Result<Role> {
        if let Some(worker_args) = supervisor::worker_args() {
            return Ok(Role::Worker(worker_args));
        }
        match (Launch::detect(), self.ranks) {
            (None, count) | (_, count @ Some(1)) => Ok(Role::Supervisor(count.unwrap_or(1))),
            (Some(launch), Some(count)) if count != launch.count => Err(bad_input!(
                "the launcher has started {} processes, and --ranks says {count}; leave out one of the two",
                launch.count
            )),
            (Some(launch), _) => Ok(Role::Monitor(launch)),
        }
    }

    /// Runs a command that has nothing to resume, and so is never restarted. Returns the exit code.
    pub fn run(self, command: impl FnOnce() -> Result<()>) -> Result<u8> {
        let command = || command().and_then(|()| check_output());
        let code_of = |ending| match ending {
            Ending::Exited(code) => code,
            Ending::GaveUp(message, _) => {
                say(&format!("error: {message}"));
                FAILED
            }
            Ending::Unsaved | Ending::OutOfCpuTime(..) => STOPPED,
        };
        match self.role()? {
            Role::Supervisor(1) => command().map(|()| 0),
            Role::Supervisor(count) => supervisor::launch_once(count).map(code_of),
            Role::Monitor(launch) => monitor(&launch, &code_of),
            Role::Worker(worker_args) => work(&worker_args, command, &|_| {}),
        }
    }
}

/// The ranks that this process is one of.
pub fn current() -> Rc<Ranks> {
    RANKS.with(|ranks| ranks.get_or_init(Ranks::alone).clone())
}

/// Under the user's own launcher, `code_of` has the last word.
pub fn monitor(launch: &Launch, code_of: &dyn Fn(Ending) -> u8) -> Result<u8> {
    Ok(match supervisor::monitor(launch)? {
        Ok(ending) => {
            // An exit code is the same on every rank.
            if launch.index > 0 && matches!(ending, Ending::Exited(_)) {
                fall_silent();
            }
            code_of(ending)
        }
        Err(code) => code,
    })
}

/// Runs `command` as a worker, and returns the exit code. The leader shows `note` any error.
pub fn work(
    worker_args: &WorkerArgs,
    command: impl FnOnce() -> Result<()>,
    note: &dyn Fn(&anyhow::Error),
) -> Result<u8> {
    let ranks = match Launch::detect().filter(|_| worker_args.is_rank) {
        Some(launch) => Ranks::join(&launch)?,
        None => Ranks::alone(),
    };
    RANKS.with(|own| own.get_or_init(|| ranks.clone()).rank());
    let is_leader = ranks.rank().is_leader();
    if !is_leader {
        fall_silent();
    }
    let result = conclude(&ranks, command());
    result.as_ref().err().filter(|_| is_leader).into_iter().for_each(note);
    let ending = result.as_ref().err().map(ending_of);
    let code = exit_code(result.map(|()| 0));
    let code =
        if ending == Some(gantrain_host::Ending::Poisoned) { supervisor::POISONED } else { code };
    let code = supervisor::hand_over(worker_args, code);
    // A launcher ends all ranks when one fails, and the leader may not have printed yet.
    let _ = ranks.barrier("exit");
    ranks.close(code);
    Ok(code)
}
