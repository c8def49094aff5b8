//! Everything that training changes: weights, their EMAs, buffers and optimizer moments.

use std::cell::{Cell, RefCell};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use gantrain_device::{Device, Dims, Result, SavedTensor, TileSum};
use gantrain_host::LARGE_PICTURE;
use gantrain_host::random::RngKey;

use gantrain_graph::{Init, ModelSpec, POOL_PREFIX, Param};

use crate::init::first_value;
use crate::{LossScale, Offload, Shards};

/// The EMA of `gen.x` is the weight `ema.gen.x`.
pub(crate) const EMA_PREFIX: &str = "ema.";

/// The prefix of values that one update stashes for a later one of the same step.
pub(crate) const STASH_PREFIX: &str = "carried.";

#[derive(Clone)]
pub struct StateEntry {
    pub shape: Vec<usize>,
    pub tensor: SavedTensor,
}

impl StateEntry {
    /// The dimensions in which a weight of this shape is held, whatever layer uses it.
    pub fn dims_for(shape: &[usize]) -> Dims {
        [1, 1, 1, shape.iter().product()]
    }
}

/// Adam's state for one weight.
#[derive(Clone)]
pub struct AdamState {
    /// The first moment. With `beta1 = 0` it is just the latest gradient, and is not kept.
    pub first: Option<SavedTensor>,
    pub second: SavedTensor,
    pub steps: u64,
}

impl AdamState {
    fn zeros(device: &Device, dims: Dims, has_first: bool) -> Result<Self> {
        let first = has_first.then(|| device.full(dims, 0.0)).transpose()?;
        let second = device.full(dims, 0.0)?;
        device.verify(&Vec::from_iter(first.iter().chain([&second])))?;
        Ok(Self { first: first.map(SavedTensor::from), second: second.into(), steps: 0 })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &SavedTensor> {
        self.first.iter().chain([&self.second])
    }
}

/// The names in a state.
pub struct Contents {
    weights: BTreeSet<String>,
    moments: BTreeSet<String>,
}

#[derive(Clone, Default)]
pub struct State {
    pub weights: BTreeMap<String, StateEntry>,
    pub moments: BTreeMap<String, AdamState>,
    /// The [`ModelSpec::optimizer_resets`] that the moments belong to.
    pub optimizer_resets: u64,
    /// In fp16, each update's loss scale, by its name.
    pub loss_scales: BTreeMap<String, LossScale>,
    pub offloaded: Cell<Offload>,
    pub shards: RefCell<Option<Shards>>,
}

impl State {
    /// Allocates whatever `spec` needs and the state lacks, so that the stage's first step shows
    /// its real memory use. A weight's first value depends only on `key` and its name. This only
    /// adds, so [`Self::roll_back`] undoes it.
    pub fn prepare(&mut self, device: &Device, spec: &ModelSpec, key: RngKey) -> Result<()> {
        if self.moments.is_empty() {
            self.optimizer_resets = spec.optimizer_resets;
        }
        for param in &spec.params {
            let name = param.name.to_string();
            let average = spec.has_ema(param).then(|| ema_name(&name));
            for name in average.into_iter().chain([name.clone()]) {
                self.ensure(name, param, key, device)?;
            }
            let update = spec.updates.iter().find(|update| update.trains(param));
            if let Some(update) = update.filter(|_| !self.moments.contains_key(&name)) {
                let dims = StateEntry::dims_for(&param.shape);
                let moments = AdamState::zeros(device, dims, update.adam.beta1 > 0.0)?;
                self.moments.insert(name.clone(), moments);
            }
            [ema_name(&name), name].iter().try_for_each(|name| self.offload_new(device, name))?;
        }
        Ok(())
    }

    /// Notes what the state holds now.
    pub fn contents(&self) -> Contents {
        Contents {
            weights: self.weights.keys().cloned().collect(),
            moments: self.moments.keys().cloned().collect(),
        }
    }

    /// Removes what has been added since.
    pub fn roll_back(&mut self, before: &Contents) {
        self.weights.retain(|name, _| before.weights.contains(name));
        self.moments.retain(|name, _| before.moments.contains(name));
    }

    /// Starts the optimizers afresh, if `spec` says so. This cannot be undone, so it belongs to a
    /// step's first commit. After an error, calling it again continues where it stopped.
    pub fn reset_optimizers(&mut self, device: &Device, spec: &ModelSpec) -> Result<()> {
        if self.optimizer_resets == spec.optimizer_resets {
            return Ok(());
        }
        let current = BTreeSet::from_iter(spec.params.iter().map(|param| &*param.name));
        self.moments.retain(|name, _| current.contains(name.as_str()));
        for name in current {
            if let Some(old) = self.moments.get_mut(name).filter(|old| old.steps > 0) {
                *old = AdamState::zeros(device, old.second.dims(), old.first.is_some())?;
            }
            self.offload_new(device, name)?;
        }
        self.optimizer_resets = spec.optimizer_resets;
        Ok(())
    }

    /// Gives `name`, which is `param` or its EMA, the first value of both, unless it has one.
    pub fn ensure(
        &mut self,
        name: String,
        param: &Param,
        key: RngKey,
        device: &Device,
    ) -> Result<()> {
        if let Entry::Vacant(entry) = self.weights.entry(name) {
            let dims = StateEntry::dims_for(&param.shape);
            let is_empty_slot = matches!(param.init, Init::Constant(0.0))
                && self.offloaded.get().covers(&param.name)
                && Self::is_large_picture(&param.name, dims, device);
            let tensor = if is_empty_slot {
                TileSum::new(device, dims)?.finish(device)?
            } else {
                let tensor = first_value(param, device, key.named(&param.name))?;
                device.verify(&[&tensor]).map(|()| tensor.into())?
            };
            entry.insert(StateEntry { shape: param.shape.clone(), tensor });
        }
        Ok(())
    }

    /// Whether a weight of this name, like every moment, takes no part in most passes.
    pub fn is_idle(name: &str) -> bool {
        name.starts_with(EMA_PREFIX) || name.starts_with(POOL_PREFIX)
    }

    pub fn is_stash(name: &str) -> bool {
        name.starts_with(STASH_PREFIX)
    }

    /// Whether an entry is a picture that should not pass through the device's memory whole.
    pub fn is_large_picture(name: &str, dims: Dims, device: &Device) -> bool {
        (name.starts_with(POOL_PREFIX) || name.starts_with(STASH_PREFIX))
            && device.precision().bytes(dims) >= LARGE_PICTURE
            && device.offload_target().is_some()
    }

    /// Offloads what this level covers, and reloads the rest.
    pub fn set_offloaded(&self, device: &Device, level: Offload) -> Result<()> {
        let parts = |is_covered: bool| {
            let parts =
                self.movable_parts().filter(move |(from, _)| (level >= *from) == is_covered);
            parts.map(|(_, part)| part)
        };
        parts(true).try_for_each(|part| part.offload(device))?;
        let [_, reloaded] = self.bytes_to_move(device, level);
        if reloaded > 0 {
            // If only some of it fitted, that would have to be offloaded again.
            device.reserve_on_device(reloaded)?;
        }
        self.offloaded.set(level);
        parts(false).try_for_each(|part| part.reload(device))
    }

    /// The memory that going to this level frees, and the memory that it takes.
    pub fn bytes_to_move(&self, device: &Device, level: Offload) -> [u64; 2] {
        [true, false].map(|leaves| {
            let parts = self.movable_parts().filter(|(from, part)| {
                (level >= *from) == leaves && part.on_device().is_some() == leaves
            });
            parts.map(|(_, part)| device.footprint(part.dims())).sum()
        })
    }

    /// The bytes that are off the device at this level.
    pub fn bytes_offloaded(&self, device: &Device, level: Offload) -> u64 {
        let parts = self.movable_parts().filter(|(from, _)| level >= *from);
        parts.map(|(_, part)| device.precision().bytes(part.dims()) as u64).sum()
    }

    /// The bytes that each step's commits write off the device at this level.
    pub fn bytes_rewritten(&self, device: &Device, level: Offload) -> u64 {
        let pools = self.weights.iter().filter(|(name, _)| name.starts_with(POOL_PREFIX));
        let pools = pools.map(|(_, slot)| device.precision().bytes(slot.tensor.dims()) as u64);
        self.bytes_offloaded(device, level).saturating_sub(pools.sum())
    }

    /// The memory of all of the state that is on the device.
    pub fn bytes_on_device(&self, device: &Device) -> u64 {
        self.tensors()
            .filter_map(SavedTensor::on_device)
            .map(|part| device.footprint(part.dims()))
            .sum()
    }

    /// The bytes that the state takes in a checkpoint.
    pub fn stored_bytes(&self, device: &Device) -> u64 {
        self.tensors().map(|part| device.precision().bytes(part.dims()) as u64).sum()
    }

    pub fn tensors(&self) -> impl Iterator<Item = &SavedTensor> {
        self.moments
            .values()
            .flat_map(AdamState::tensors)
            .chain(self.weights.values().map(|weight| &weight.tensor))
    }

    pub fn end_step(&mut self) {
        self.weights.retain(|name, _| !name.starts_with(STASH_PREFIX));
    }

    pub(crate) fn averages(&self) -> impl Iterator<Item = (&String, &StateEntry)> {
        self.weights.iter().filter(|(name, _)| name.starts_with(EMA_PREFIX))
    }

    /// Frees or offloads what is new under this name, if the state is sharded or offloaded.
    pub(crate) fn offload_new(&self, device: &Device, name: &str) -> Result<()> {
        self.release(name);
        let level = self.offloaded.get();
        let weight = self
            .weights
            .get(name)
            .filter(|_| level.covers(name) && !name.starts_with(STASH_PREFIX));
        let moments = self.moments.get(name).filter(|_| level >= Offload::State);
        let mut parts =
            moments.into_iter().flat_map(AdamState::tensors).chain(weight.map(|own| &own.tensor));
        parts.try_for_each(|part| part.offload(device))
    }

    /// Each part with the level from which it is offloaded. A stash stays where its pass left it.
    fn movable_parts(&self) -> impl Iterator<Item = (Offload, &SavedTensor)> {
        let weights = self.weights.iter().filter(|(name, _)| !name.starts_with(STASH_PREFIX));
        let weights = weights.map(|(name, weight)| (Offload::needed_for(name), &weight.tensor));
        let moments = self.moments.values().flat_map(AdamState::tensors);
        (moments.map(|part| (Offload::State, part)).chain(weights))
            .filter(|(_, part)| part.is_worth_offloading() && part.owner().is_none())
    }

    pub(crate) fn entry(&self, name: &str) -> &StateEntry {
        self.weights.get(name).unwrap_or_else(|| {
            panic!(
                "`{name}` is used, but it is not in the stage's spec, or else sampling needs it \
                 and it is outside the network that `Stage::generator` names"
            )
        })
    }

    pub(crate) fn weight(&self, name: &str) -> &SavedTensor {
        &self.entry(name).tensor
    }

    pub(crate) fn ema_weight(&self, name: &str) -> &SavedTensor {
        self.sampled_weight(name).1
    }

    /// The weight's EMA, or else the weight itself, with its name.
    pub(crate) fn sampled_weight<'s: 'n, 'n>(
        &'s self,
        name: &'n str,
    ) -> (&'n str, &'s SavedTensor) {
        match self.weights.get_key_value(&ema_name(name)) {
            Some((name, average)) => (name, &average.tensor),
            None => (name, self.weight(name)),
        }
    }

    pub(crate) fn largest_weight(&self, device: &Device, network: &str) -> u64 {
        let weights = self.weights.iter().filter(|(name, _)| name.starts_with(network));
        weights.map(|(_, weight)| device.footprint(weight.tensor.dims())).max().unwrap_or(0)
    }
}

pub fn ema_name(name: &str) -> String {
    format!("{EMA_PREFIX}{name}")
}
