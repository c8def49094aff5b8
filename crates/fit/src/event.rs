//! The events that the executor reports. Each is a line of `events.jsonl`.

use gantrain_config::Remedy;
use gantrain_device::{Limit, Memory};
use gantrain_host::size::Size;
use serde::Serialize;

use super::Leak;

pub trait Listener {
    fn notify(&mut self, step: u64, event: Event) -> anyhow::Result<()>;
}

pub struct NoListener;

impl Listener for NoListener {
    fn notify(&mut self, _step: u64, _event: Event) -> anyhow::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// `needed_bytes` is the pass's whole peak, not only what it had reached when it was refused.
    OutOfMemory {
        pass: String,
        stage: String,
        memory: Memory,
        needed_bytes: u64,
        limit_bytes: u64,
    },
    Remedy {
        remedy: Remedy,
        pass: String,
        stage: String,
        change: String,
        /// Whether this remedy, and every one before it, kept the experiment.
        exact: bool,
        #[serde(skip)]
        cause: Cause,
    },
    /// Memory has returned, and the pass has a faster plan again.
    Relax {
        pass: String,
        stage: String,
        change: String,
        limit_bytes: u64,
    },
    /// The pass should fit as it is, so it is tried again unchanged.
    Retry {
        pass: String,
        stage: String,
    },
    Wait {
        pass: String,
        stage: String,
        seconds: u64,
    },
    Leak {
        memory: Memory,
        bytes: u64,
        steps: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Cause {
    OutOfMemory {
        needed: Size,
        limit: Size,
    },
    /// The driver refused memory, although the budget had room.
    Refused,
    FitFile,
}

impl Event {
    pub(super) fn out_of_memory(pass: &str, stage: &str, needed_bytes: u64, limit: Limit) -> Self {
        Self::OutOfMemory {
            pass: pass.to_owned(),
            stage: stage.to_owned(),
            memory: limit.memory,
            needed_bytes,
            limit_bytes: limit.bytes,
        }
    }

    /// The line for the terminal. `OutOfMemory` has none: the remedy's line, or the error, covers
    /// it.
    pub fn line(&self) -> Option<String> {
        match self {
            Self::OutOfMemory { .. } => None,
            Self::Remedy { remedy, pass, stage, change, exact, cause } => {
                let cause = match cause {
                    Cause::OutOfMemory { needed, limit } => format!(
                        "{pass} ran out of memory at {stage} (needs {needed}, limit {limit})"
                    ),
                    Cause::Refused => format!("{pass} was refused memory at {stage}"),
                    Cause::FitFile => format!("the --fit file has a deviation at {stage}"),
                };
                let verdict = match (exact, remedy.is_exact()) {
                    (true, _) => "still exact",
                    (false, true) => "this change is exact, but the run already is not",
                    (false, false) => {
                        "WARNING: no longer exact, this is not the configured experiment"
                    }
                };
                Some(format!("{cause}; {change}; {verdict}"))
            }
            Self::Relax { pass, stage, change, limit_bytes } => Some(format!(
                "{pass} has more memory at {stage} (limit {}); {change}",
                Size(*limit_bytes)
            )),
            &Self::Leak { memory, bytes, steps } => {
                Some(format!("WARNING: {}", Leak { memory, bytes, steps }))
            }
            Self::Retry { pass, stage } => Some(format!(
                "{pass} ran out of memory at {stage} but should fit; trying again unchanged"
            )),
            Self::Wait { pass, stage, seconds } => Some(format!(
                "{pass} ran out of memory at {stage} because something else has taken some; waiting up to {seconds} s for it"
            )),
        }
    }
}
