//! Reads a checkpoint of a run that may be training, and removing old checkpoints, meanwhile.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gantrain_device::Device;
use gantrain_engine::StateEntry;
use gantrain_host::error::bad_input;

use super::manifest::{CheckpointInfo, Manifest};
use super::store::{self, OPTIMIZER, WEIGHTS, is_damage};
use super::tensor_file::{self, Contents};
use crate::folder::CHECKPOINTS;

const TRIES: usize = 20;
const BETWEEN_TRIES: Duration = Duration::from_millis(2);

/// Its files are open or read already, so it stays whole even if its folder is removed.
pub struct OpenCheckpoint {
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub config: String,
    weights: File,
    /// Someone who only wants the weights may have removed this file.
    optimizer: Option<File>,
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
        let (manifest, config) = Manifest::read(folder)?;
        let weights = File::open(folder.join(WEIGHTS)).context(WEIGHTS)?;
        let optimizer = File::open(folder.join(OPTIMIZER)).ok();
        let is_same = Manifest::read(folder)?.0.weights_crc32 == manifest.weights_crc32;
        ensure!(is_same, "it is being replaced");
        Ok(Self { folder: folder.to_owned(), manifest, config, weights, optimizer })
    }

    /// Checks one of the two files, and lists its tensors.
    pub fn contents(&self, name: &'static str) -> Result<Contents<'_>> {
        let (file, checksum) = match &self.optimizer {
            _ if name == WEIGHTS => (&self.weights, self.manifest.weights_crc32),
            Some(file) => (file, self.manifest.optimizer_crc32),
            None => {
                let folder = self.folder.display();
                return Err(bad_input!("{folder} has no {name}; pass --reset-optimizer"));
            }
        };
        Contents::of(file, checksum).context(name).map_err(|error| unreadable(&self.folder, error))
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
            self.manifest.weights_crc32,
            device,
            wanted,
            &mut |_, tensor| Ok(tensor.offload_beyond(device, room)?),
        );
        read.context(WEIGHTS).map_err(|error| unreadable(&self.folder, error))
    }
}

/// What a run's newest intact manifest says.
pub fn newest_info(run: &Path) -> Option<CheckpointInfo> {
    let read = || {
        let saved = store::list(&run.join(CHECKPOINTS))?;
        let intact = saved.iter().rev().find_map(|folder| Manifest::read(folder).ok());
        ensure!(intact.is_some() || saved.is_empty(), "no manifest is intact");
        Ok(intact.map(|(manifest, _)| manifest.info))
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
            "{} is damaged ({error:#}); choose another checkpoint with --step or @STEP",
            folder.display()
        ),
        false => error.context(format!("loading {}", folder.display())),
    }
}
