//! Sharding: each weight's moments and EMA live on one rank, which updates it for all.

use std::collections::{BTreeMap, VecDeque};

use gantrain_device::{Device, Received, Result, SavedTensor};
use gantrain_host::Rank;

use crate::state::EMA_PREFIX;
use crate::{AdamState, State};

#[derive(Clone)]
pub struct Shards {
    rank: Rank,
    owners: BTreeMap<String, usize>,
    /// The elements of the weights that each rank owns.
    loads: Vec<usize>,
}

impl Shards {
    pub fn new(rank: Rank) -> Self {
        Self { rank, owners: BTreeMap::new(), loads: vec![0; rank.count] }
    }

    /// The other rank that owns a moment or the EMA of this weight, if this one does not. A new
    /// weight goes to the rank that has least, so all ranks must meet them in the same order.
    pub fn other_owner(&mut self, name: &str, part: &SavedTensor) -> Option<usize> {
        let name = name.strip_prefix(EMA_PREFIX).unwrap_or(name);
        let owner = self.owners.get(name).copied().unwrap_or_else(|| {
            let owner = (0..self.rank.count).min_by_key(|&rank| self.loads[rank]).unwrap_or(0);
            self.loads[owner] += part.dims().iter().product::<usize>();
            *self.owners.entry(name.to_owned()).or_insert(owner)
        });
        (owner != self.rank.index).then_some(owner)
    }

    /// Frees a moment or the EMA of this weight, if another rank owns it.
    pub fn release(&mut self, name: &str, part: &SavedTensor) {
        self.other_owner(name, part).inspect(|&owner| part.leave_to(owner));
    }
}

impl State {
    pub fn is_sharded(&self) -> bool {
        self.shards.borrow().is_some()
    }

    /// Frees what other ranks own. All ranks must do this at the same point.
    pub fn shard(&self, rank: Rank) {
        let mut shards = self.shards.borrow_mut();
        let shards = shards.get_or_insert_with(|| Shards::new(rank));
        self.shardable().for_each(|(name, part)| shards.release(name, part));
    }

    /// The memory that [`Self::shard`] would save, were none of it offloaded.
    pub fn bytes_of_others(&self, device: &Device) -> u64 {
        let mut shards = Shards::new(device.rank());
        let parts = self.shardable().filter(|_| !self.is_sharded());
        let others = parts.filter(|(name, part)| shards.other_owner(name, part).is_some());
        others.map(|(_, part)| device.footprint(part.dims())).sum()
    }

    pub(crate) fn release(&self, name: &str) {
        let Some(shards) = &mut *self.shards.borrow_mut() else { return };
        let average = self.weights.get(name).filter(|_| name.starts_with(EMA_PREFIX));
        let moments = self.moments.get(name).into_iter().flat_map(AdamState::tensors);
        moments.chain(average.map(|own| &own.tensor)).for_each(|part| shards.release(name, part));
    }

    fn shardable(&self) -> impl Iterator<Item = (&str, &SavedTensor)> {
        let moments = self.moments.iter();
        let moments =
            moments.flat_map(|(name, own)| own.tensors().map(move |part| (&**name, part)));
        moments.chain(self.averages().map(|(name, average)| (&**name, &average.tensor)))
    }
}

/// Entries of the state that their owners have yet to send to the other ranks.
#[derive(Default)]
pub struct Broadcasts {
    waiting: VecDeque<(String, usize)>,
    /// What the latest broadcast brought for the first of those.
    received: VecDeque<Option<Received>>,
    /// The most elements in one broadcast: those of the largest entry, for which a commit has room.
    most: usize,
}

impl Broadcasts {
    /// Sampling needs all of the EMA. [`State::shard`] frees it again.
    pub fn of_averages(state: &State) -> Self {
        Self::new(state, state.averages().map(|(name, _)| name.as_str()))
    }

    pub(crate) fn new<'n>(state: &State, names: impl Iterator<Item = &'n str>) -> Self {
        let Some(shards) = &*state.shards.borrow() else { return Self::default() };
        let owner = |name: &str| shards.owners.get(name.strip_prefix(EMA_PREFIX).unwrap_or(name));
        let waiting = names.filter_map(|name| Some((name.to_owned(), *owner(name)?)));
        let waiting = VecDeque::from_iter(waiting);
        let most = waiting.iter().map(|(name, _)| state.weight(name).dims()[3]).max().unwrap_or(0);
        Self { waiting, received: VecDeque::new(), most }
    }

    /// After an error of this rank's own, calling this again continues where it stopped. The other
    /// ranks wait meanwhile.
    pub fn apply(&mut self, device: &Device, state: &State) -> Result<()> {
        let elements = |name: &str| state.weight(name).dims()[3];
        while let Some((name, _)) = self.waiting.front() {
            let Some(received) = self.received.front() else {
                let mut total = 0;
                let group = self.waiting.iter().take_while(|(name, _)| {
                    total += elements(name);
                    total <= self.most
                });
                let items = Vec::from_iter(group.map(|(name, owner)| (*owner, state.weight(name))));
                self.received = device.broadcast(&items, true)?.into();
                continue;
            };
            if let Some(received) = received {
                let tensor = state.weight(name);
                tensor.replace(device.take_in(received)?);
                if state.offloaded.get().covers(name) {
                    tensor.offload(device)?;
                }
            }
            self.waiting.pop_front();
            self.received.pop_front();
        }
        Ok(())
    }
}
