//! Reads a checkpoint of a run that may be training, and removing old checkpoints, meanwhile.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gantrain_device::Device;
use gantrain_engine::StateEntry;
use gantrain_fit::Deviation;
use gantrain_host::error::bad_input;

use super::manifest::{CheckpointInfo, Manifest};
use super::store::{self, WEIGHTS, is_damage};
use super::tensor_file;
use crate::folder::CHECKPOINTS;

const TRIES: usize = 20;
const BETWEEN_TRIES: Duration = Duration::from_millis(2);

/// Its files are open or read already, so it stays whole even if its folder is removed.
pub struct OpenCheckpoint {
    pub folder: PathBuf,
    pub info: CheckpointInfo,
    pub config: String,
    weights: File,
    weights_crc32: u32,
}

impl OpenCheckpoint {
    /// `choose` is asked again if its checkpoint goes away before it is open.
    pub fn open(choose: &dyn Fn() -> Result<PathBuf>) -> Result<Self> {
        with_retries(&|| {
            let folder = choose()?;
            Self::open_once(&folder).map_err(|error| unreadable(&folder, error))
        })
    }

    fn open_once(folder: &Path) -> Result<Self> {
        let (Manifest { info, weights_crc32, .. }, config) = Manifest::read(folder)?;
        let weights = File::open(folder.join(WEIGHTS)).context(WEIGHTS)?;
        ensure!(Manifest::read(folder)?.0.weights_crc32 == weights_crc32, "it is being replaced");
        Ok(Self { folder: folder.to_owned(), info, config, weights, weights_crc32 })
    }

    /// Those that would take the device past `room` are offloaded.
    pub fn weights(
        &self,
        wanted: &dyn Fn(&str) -> bool,
        device: &Device,
        room: u64,
    ) -> Result<BTreeMap<String, StateEntry>> {
        let read = tensor_file::read(
            &self.weights,
            self.weights_crc32,
            device,
            wanted,
            &mut |_, tensor| Ok(tensor.offload_beyond(device, room)?),
        );
        read.context(WEIGHTS).map_err(|error| unreadable(&self.folder, error))
    }
}

/// How a run has departed from its config, by its newest manifest that is intact.
pub fn saved_deviations(run: &Path) -> Option<Vec<Deviation>> {
    let read = || {
        let saved = store::list(&run.join(CHECKPOINTS))?;
        let intact = saved.iter().rev().find_map(|folder| Manifest::read(folder).ok());
        ensure!(intact.is_some() || saved.is_empty(), "no manifest is intact");
        Ok(intact.map(|(manifest, _)| manifest.info.deviations))
    };
    with_retries(&read).ok()?
}

fn with_retries<T>(read: &dyn Fn() -> Result<T>) -> Result<T> {
    let success =
        (1..TRIES).find_map(|_| read().inspect_err(|_| std::thread::sleep(BETWEEN_TRIES)).ok());
    success.map_or_else(read, Ok)
}

fn unreadable(folder: &Path, error: anyhow::Error) -> anyhow::Error {
    match is_damage(&error) {
        true => bad_input!(
            "{} is damaged ({error:#}); choose another checkpoint with --step",
            folder.display()
        ),
        false => error.context(format!("loading {}", folder.display())),
    }
}
