//! Copies a parent's tensors, from file to file, into the state that a branch's config calls for.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use anyhow::Result;
use gantrain_device::Device;
use gantrain_engine::{ModelSpec, POOL_PREFIX, State, ema_name};
use gantrain_host::files::write_durably;

use crate::checkpoint::manifest::{CheckpointInfo, FORMAT, Manifest};
use crate::checkpoint::reader::OpenCheckpoint;
use crate::checkpoint::store::{FIRST_MOMENT, OPTIMIZER, SECOND_MOMENT, WEIGHTS};
use crate::checkpoint::tensor_file::{self, Contents, StoredTensor};

pub struct Copy<'c> {
    pub parent: &'c OpenCheckpoint,
    /// The branch's first stage.
    pub spec: &'c ModelSpec,
    pub batch_size: usize,
    pub device: &'c Device,
}

/// The new tensors by name, each with its source, and whether it takes only the shape from that.
type Sources<'s> = BTreeMap<String, (&'s StoredTensor, bool)>;

impl Copy<'_> {
    /// Writes the tensors into `folder`, and returns their manifest.
    pub fn write(&self, folder: &Path, info: CheckpointInfo) -> Result<Manifest> {
        let is_kept = info.parent.as_ref().is_some_and(|parent| !parent.reset_optimizer);
        let is_same = info.parent.as_ref().is_some_and(|parent| parent.is_continuation());
        let exact = info.deviations.is_empty();
        let weights = self.parent.contents(WEIGHTS)?;
        let moments = is_kept.then(|| self.parent.contents(OPTIMIZER)).transpose()?;
        let old = &self.parent.manifest;
        let copy = |name, contents: &Contents, sources: Sources| {
            write_durably(&folder.join(name), |file| {
                let shapes = sources.iter().map(|(name, (own, _))| (name, &own.shape[..]));
                let metadata = [("exact".to_owned(), exact.to_string())].into();
                let mut file =
                    tensor_file::begin(file, shapes.collect(), &[], metadata, self.device)?;
                for &(source, is_zeros) in sources.values() {
                    let bytes = source.elements() * self.device.precision().bytes([1; 4]);
                    match is_zeros {
                        true => _ = io::copy(&mut io::repeat(0).take(bytes as u64), &mut file)?,
                        false => contents.copy(source, &mut file, self.device)?,
                    }
                }
                Ok(file.crc().sum())
            })
        };
        let mut optimizer_steps = old.optimizer_steps.clone();
        optimizer_steps.retain(|weight, _| is_kept && !self.is_frozen(weight));
        Ok(Manifest {
            format: FORMAT,
            exact,
            weights_crc32: copy(WEIGHTS, &weights, self.weights(&weights, is_same))?,
            optimizer_crc32: match &moments {
                Some(moments) => copy(OPTIMIZER, moments, self.moments(moments))?,
                None => copy(OPTIMIZER, &weights, Sources::new())?,
            },
            info,
            optimizer_era: if is_same { old.optimizer_era } else { self.spec.optimizer_resets },
            optimizer_steps,
            loss_scales: if is_kept { old.loss_scales.clone() } else { BTreeMap::new() },
            largest_weight: old.largest_weight,
            data_crc32: None,
            config_crc32: None,
            manifest_crc32: None,
        })
    }

    fn is_frozen(&self, weight: &str) -> bool {
        self.spec.params.iter().any(|param| param.is_buffer && *param.name == *weight)
    }

    /// An EMA that the parent did not keep starts as the weights.
    fn weights<'s>(&self, Contents { tensors, .. }: &'s Contents, is_same: bool) -> Sources<'s> {
        let mut sources = Sources::new();
        for (name, stored) in tensors {
            let is_kept = match name {
                _ if is_same => true,
                // Only an image that is alone in its batch can give way to one of another size.
                name if name.starts_with(POOL_PREFIX) => self.spec.params.iter().any(|slot| {
                    *slot.name == **name && (self.batch_size == 1 || slot.shape == stored.shape)
                }),
                name => !(State::is_stash(name) || State::is_idle(name)),
            };
            sources.extend(is_kept.then(|| (name.clone(), (stored, false))));
            if !is_same && self.spec.averages(name) {
                let average = tensors.get(&ema_name(name)).unwrap_or(stored);
                sources.insert(ema_name(name), (average, false));
            }
        }
        sources
    }

    /// Adam has a first moment only if `beta1` is above 0. One that the parent lacks starts at zero.
    /// A weight that is now frozen has none.
    fn moments<'s>(&self, Contents { tensors, .. }: &'s Contents) -> Sources<'s> {
        let mut sources = Sources::new();
        for (name, second) in tensors {
            let Some(weight) = name.strip_prefix(SECOND_MOMENT) else { continue };
            if self.is_frozen(weight) {
                continue;
            }
            sources.insert(name.clone(), (second, false));
            let update = self.spec.updates.iter().find(|own| weight.starts_with(own.network));
            if update.is_some_and(|update| update.adam.beta1 > 0.0) {
                let name = format!("{FIRST_MOMENT}{weight}");
                let first = tensors.get(&name).map_or((second, true), |first| (first, false));
                sources.insert(name, first);
            }
        }
        sources
    }
}
