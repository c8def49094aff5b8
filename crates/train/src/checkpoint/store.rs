//! Checkpoints. Each is built under a hidden name and then renamed, so it exists whole or not at all.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::{CrcReader, CrcWriter};
use gantrain_data::ReadImages;
use gantrain_device::{Device, DeviceError, HostTensor, SavedTensor};
use gantrain_engine::{AdamState, Offload, Shards, State, StateEntry, ema_name};
use gantrain_host::error::{BadInput, bad_input};
use gantrain_host::files::{hidden_sibling, rename, sync_folder, when_released, write_durably};
use gantrain_host::os;

use super::manifest::{CheckpointInfo, FORMAT, MANIFEST, Manifest};
use super::tensor_file;
use crate::Diverged;
use crate::folder::CHECKPOINTS;

pub const WEIGHTS: &str = "weights.safetensors";
pub const OPTIMIZER: &str = "optimizer.safetensors";
pub const READ_IMAGES: &str = "data.crc32";
pub const FIRST_MOMENT: &str = "first.";
pub const SECOND_MOMENT: &str = "second.";
const REPLACED: &str = "replaced";
const DELETED: &str = "deleted";

pub struct Restored {
    pub path: PathBuf,
    pub state: State,
    pub info: CheckpointInfo,
    /// Newer checkpoints that could not be read, and why.
    pub damaged: Vec<(PathBuf, anyhow::Error)>,
}

pub struct Checkpoints {
    folder: PathBuf,
    /// The resolved config, of which each checkpoint has a copy.
    config: String,
}

impl Checkpoints {
    pub fn new(folder: PathBuf, config: String) -> Self {
        Self { folder, config }
    }

    /// Finishes or undoes what a killed process left half done. The caller holds the run's lock.
    pub fn tidy(&self) -> Result<()> {
        self.tidy_hidden(|_| true)
    }

    fn tidy_hidden(&self, is_wanted: fn(&str) -> bool) -> Result<()> {
        let folder = &self.folder;
        for (name, path) in entries(folder)? {
            let Some((original, suffix)) = name
                .strip_prefix('.')
                .and_then(|name| name.split_once('.'))
                .filter(|(name, suffix)| step_of(name).is_some() && is_wanted(suffix))
            else {
                continue;
            };
            let original = folder.join(original);
            let tidied = if suffix == REPLACED && !original.exists() {
                rename(&path, &original)
            } else {
                unless_held_open(fs::remove_dir_all(&path))
            };
            tidied.with_context(|| format!("cannot clear {}", path.display()))?;
        }
        Ok(())
    }

    /// The size of the newest checkpoint's tensors.
    pub fn newest_bytes(&self) -> Result<u64> {
        Ok(list(&self.folder)?.last().map_or(0, |path| file_sizes(path).iter().sum()))
    }

    /// A checkpoint taken between two updates has its step's name, until the finished step's
    /// checkpoint replaces it.
    pub fn save(
        &self,
        state: &State,
        info: CheckpointInfo,
        images: &ReadImages,
        device: &Device,
    ) -> Result<PathBuf> {
        let step = info.progress.step_reached();
        self.add(step, &|folder| write(folder, state, info.clone(), images, device))
    }

    /// `write` fills a folder with tensors, and returns their manifest.
    pub fn add(&self, step: u64, write: &dyn Fn(&Path) -> Result<Manifest>) -> Result<PathBuf> {
        let path = self.folder.join(format!("step-{step:08}"));
        let partial = hidden_sibling(&path, "partial");
        let replaced = hidden_sibling(&path, REPLACED);
        let saved = fs::create_dir_all(&partial)
            .map_err(Into::into)
            .and_then(|()| write(&partial)?.write(&partial, &self.config))
            .and_then(|()| {
                sync_folder(&partial);
                if path.exists() {
                    if replaced.exists() {
                        when_released(|| fs::remove_dir_all(&replaced))?;
                    }
                    rename(&path, &replaced)?;
                }
                Ok(rename(&partial, &path)?)
            });
        sync_folder(&self.folder);
        let _ = fs::remove_dir_all(if saved.is_ok() { replaced } else { partial });
        saved.map(|()| path.clone()).with_context(|| {
            format!("cannot save {} (earlier checkpoints are intact)", path.display())
        })
    }

    pub fn remove(&self, checkpoints: &[PathBuf]) -> Result<()> {
        for old in checkpoints {
            let doomed = hidden_sibling(old, DELETED);
            unless_held_open(fs::rename(old, doomed))
                .with_context(|| format!("cannot remove {}", old.display()))?;
        }
        self.tidy_hidden(|suffix| suffix == DELETED)
    }

    /// Loads the newest intact checkpoint. If it would take the device past `room`, it is loaded
    /// offloaded.
    pub fn restore(
        &self,
        device: &Device,
        room: u64,
        is_sharded: bool,
    ) -> Result<Option<Restored>> {
        let mut damaged = Vec::new();
        for path in list(&self.folder)?.into_iter().rev() {
            match read(&path, device, room, is_sharded) {
                Ok((state, info)) => return Ok(Some(Restored { path, state, info, damaged })),
                Err(error) if is_damage(&error) => damaged.push((path, error)),
                Err(error) => return Err(error.context(format!("loading {}", path.display()))),
            }
        }
        match damaged.first() {
            Some((path, error)) => Err(bad_input!(
                "{} is damaged ({error:#}), and there is no intact checkpoint before it. Restore it from a copy, or start again in another folder with --out",
                path.display()
            )),
            None => Ok(None),
        }
    }

    /// Moves a damaged checkpoint out of the sequence without deleting it.
    pub fn set_aside(&self, path: &Path) -> Result<PathBuf> {
        let name = path.file_name().unwrap_or_default().display();
        let mut places = (1..).map(|count| self.folder.join(format!("damaged-{count}-{name}")));
        let place = places.find(|place| !place.exists()).unwrap_or_default();
        rename(path, &place).with_context(|| format!("cannot move {} aside", path.display()))?;
        Ok(place)
    }
}

/// Training does not wait to remove what another program has open. The next checkpoint tries again.
fn unless_held_open(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if os::is_held_open(&error) { Ok(()) } else { Err(error) })
}

/// The checkpoints in a run's folder of them, oldest first.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let numbered =
        entries(folder)?.into_iter().filter_map(|(name, path)| Some((step_of(&name)?, path)));
    Ok(BTreeMap::from_iter(numbered).into_values().collect())
}

/// The steps of a run's checkpoints, in order.
pub fn saved_steps(run: &Path) -> Vec<u64> {
    list(&run.join(CHECKPOINTS)).iter().flatten().filter_map(|own| step_at(own)).collect()
}

/// The step of a run's newest checkpoint, or 0.
pub fn newest_step(run: &Path) -> u64 {
    saved_steps(run).pop().unwrap_or(0)
}

/// A branch that resets its schedule has one at step 0.
pub fn has_checkpoint(run: &Path) -> bool {
    !saved_steps(run).is_empty()
}

/// Only damage justifies using an older checkpoint. A newer format, too little memory or a missing
/// permission does not.
pub fn is_damage(error: &anyhow::Error) -> bool {
    let is_lost = |error: &io::Error| {
        matches!(
            error.kind(),
            io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof | io::ErrorKind::FileTooLarge
        )
    };
    !error.is::<DeviceError>()
        && !error.is::<BadInput>()
        && error.downcast_ref().is_none_or(is_lost)
}

pub fn step_at(checkpoint: &Path) -> Option<u64> {
    step_of(checkpoint.file_name()?.to_str()?)
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok()
}

fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let listed = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let listed = listed.with_context(|| format!("cannot list {}", folder.display()))?;
    Ok(listed
        .into_iter()
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
        .collect())
}

fn write(
    folder: &Path,
    state: &State,
    info: CheckpointInfo,
    images: &ReadImages,
    device: &Device,
) -> Result<Manifest> {
    let mut moments = BTreeMap::new();
    for (name, AdamState { first, second, .. }) in &state.moments {
        for (prefix, tensor) in
            first.iter().map(|first| (FIRST_MOMENT, first)).chain([(SECOND_MOMENT, second)])
        {
            moments.insert(
                format!("{prefix}{name}"),
                StateEntry { shape: state.weights[name].shape.clone(), tensor: tensor.clone() },
            );
        }
    }
    let exact = info.deviations.is_empty();
    let write_tensors =
        |file, tensors, inspect: &mut dyn FnMut(&str, &HostTensor) -> Result<()>| {
            let metadata = [("exact".to_owned(), exact.to_string())].into();
            write_durably(&folder.join(file), |file| {
                tensor_file::write(file, tensors, &[], metadata, inspect, device)
            })
        };
    let mut largest_weight = 0.0;
    let weights_crc32 = write_tensors(WEIGHTS, &state.weights, &mut |name, values| {
        let largest = values.largest_magnitude();
        largest_weight = largest.max(largest_weight);
        let step = info.progress.step_reached();
        ensure!(largest.is_finite(), Diverged { step, what: format!("`{name}` holds {largest}") });
        Ok(())
    })?;
    let write_images = || {
        write_durably(&folder.join(READ_IMAGES), |file| {
            let mut file = CrcWriter::new(file);
            Ok(images.write(&mut file).map(|()| file.crc().sum())?)
        })
    };
    let steps = state.moments.iter().map(|(name, moments)| (name.clone(), moments.steps));
    Ok(Manifest {
        format: FORMAT,
        exact,
        info,
        weights_crc32,
        optimizer_crc32: write_tensors(OPTIMIZER, &moments, &mut |_, _| Ok(()))?,
        optimizer_era: state.optimizer_resets,
        optimizer_steps: steps.collect(),
        loss_scales: state.loss_scales.clone(),
        largest_weight: Some(largest_weight),
        data_crc32: (!images.is_empty()).then(write_images).transpose()?,
        config_crc32: None,
        manifest_crc32: None,
    })
}

pub fn is_checkpoint(folder: &Path) -> bool {
    folder.join(MANIFEST).is_file()
}

fn file_sizes(folder: &Path) -> [u64; 2] {
    [WEIGHTS, OPTIMIZER].map(|file| fs::metadata(folder.join(file)).map_or(0, |file| file.len()))
}

fn read(
    folder: &Path,
    device: &Device,
    room: u64,
    is_sharded: bool,
) -> Result<(State, CheckpointInfo)> {
    let (manifest, _) = Manifest::read(folder)?;
    let open = |name: &'static str| File::open(folder.join(name)).context(name);
    if let Some(checksum) = manifest.data_crc32 {
        let mut file = CrcReader::new(open(READ_IMAGES)?);
        io::copy(&mut file, &mut io::sink()).context(READ_IMAGES)?;
        ensure!(file.crc().sum() == checksum, "{READ_IMAGES}: its checksum is wrong");
    }
    let step = manifest.info.progress.step_reached();
    ensure!(step_at(folder) == Some(step), "{MANIFEST} is for another step");
    let sizes = file_sizes(folder);
    let sharers = if is_sharded { device.rank().count as u64 } else { 1 };
    let offloaded = device.occupied() + sizes[0] + sizes[1] / sharers > room;
    let mut shards = is_sharded.then(|| Shards::new(device.rank()));
    let mut place = |weight: Option<&str>, is_idle: bool, tensor: &SavedTensor| {
        shards.as_mut().zip(weight).into_iter().for_each(|(own, name)| own.release(name, tensor));
        if offloaded && is_idle {
            tensor.offload(device)?;
        }
        Ok(tensor.offload_beyond(device, room)?)
    };
    let weights = tensor_file::read(
        &open(WEIGHTS)?,
        manifest.weights_crc32,
        device,
        |_| true,
        &mut |name, tensor| place(name.strip_prefix(&ema_name("")), State::is_idle(name), tensor),
    )
    .context(WEIGHTS)?;
    let mut stored = tensor_file::read(
        &open(OPTIMIZER)?,
        manifest.optimizer_crc32,
        device,
        |_| true,
        &mut |name, tensor| place(name.split_once('.').map(|(_, weight)| weight), true, tensor),
    )
    .context(OPTIMIZER)?;
    let mut moments = BTreeMap::new();
    for (name, steps) in manifest.optimizer_steps {
        let mut take =
            |prefix| stored.remove(&format!("{prefix}{name}")).map(|moment| moment.tensor);
        let first = take(FIRST_MOMENT);
        let second = take(SECOND_MOMENT).with_context(|| format!("`{name}` has no moments"))?;
        moments.insert(name, AdamState { first, second, steps });
    }
    ensure!(stored.is_empty(), "{MANIFEST} does not list everything in {OPTIMIZER}");
    Ok((
        State {
            weights,
            moments,
            optimizer_resets: manifest.optimizer_era,
            loss_scales: manifest.loss_scales,
            offloaded: if offloaded { Offload::State } else { Offload::Nothing }.into(),
            shards: shards.into(),
        },
        manifest.info,
    ))
}
