//! The run folder: who may write to it, and how a file gets there whole.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use gantrain_host::error::bad_input;
use gantrain_host::files::{starts_with, write_text};

pub const CONFIG: &str = "config.toml";
pub const FIT: &str = "fit.toml";
/// A copy of the file that `--fit` named, for a worker that is restarted.
pub const GIVEN_FIT: &str = "given-fit.toml";
pub const METRICS: &str = "metrics.jsonl";
pub const EVENTS: &str = "events.jsonl";
pub const CHECKPOINTS: &str = "checkpoints";
pub const SAMPLES: &str = "samples";
pub const SCORES: &str = "eval.jsonl";
pub const TENSORBOARD: &str = "tensorboard";
pub const LOCK: &str = "lock";
/// Tells our `config.toml` from a user's own.
pub const CONFIG_HEADING: &str = "# Written by gantrain: every setting of this run.\n";

pub struct RunFolder {
    root: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    _lock: Option<File>,
    pub lockable: bool,
}

impl RunFolder {
    pub fn check_ours(root: &Path) -> Result<()> {
        let name = root.display();
        let is_ours = match root.join(CONFIG).exists() {
            true => starts_with(&root.join(CONFIG), CONFIG_HEADING.trim_end()),
            false => root.join(LOCK).exists() && root.join(EVENTS).exists(),
        };
        if let Some(taken) = [CONFIG, FIT, METRICS, EVENTS, CHECKPOINTS, SAMPLES]
            .iter()
            .find(|file| !is_ours && root.join(file).exists())
        {
            return Err(bad_input!(
                "{name} is not a gantrain run, and its {taken} would be overwritten; choose another folder with --out"
            ));
        }
        Ok(())
    }

    pub fn open(root: &Path) -> Result<Self> {
        Self::check_ours(root)?;
        let name = root.display();
        let lock = fs::create_dir_all(root)
            .and_then(|()| {
                OpenOptions::new().create(true).truncate(false).write(true).open(root.join(LOCK))
            })
            .map_err(|error| {
                bad_input!(
                    "cannot write to the run folder {name}: {error}; choose another with --out"
                )
            })?;
        let lockable = match wait_for(&lock) {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => {
                return Err(bad_input!(
                    "another gantrain process is training in {name}; wait for it, or choose another folder with --out"
                ));
            }
            // Some cluster file systems are mounted without locks.
            Err(TryLockError::Error(_)) => false,
        };
        Ok(Self { root: root.to_owned(), _lock: Some(lock), lockable })
    }

    /// For a rank that only reads the folder, under the leader's lock.
    pub fn unlocked(root: &Path) -> Self {
        Self { root: root.to_owned(), _lock: None, lockable: true }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn write_text(&self, name: &str, text: &str) -> Result<()> {
        write_text(&self.path(name), text)
    }
}

/// A process that has just been killed, or `gantrain status`, may hold the lock for a moment.
fn wait_for(lock: &File) -> Result<(), TryLockError> {
    for _ in 0..40 {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(50)),
            locked => return locked,
        }
    }
    lock.try_lock()
}

pub fn is_in_use(root: &Path) -> bool {
    File::open(root.join(LOCK))
        .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
