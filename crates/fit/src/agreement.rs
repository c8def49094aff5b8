//! What all ranks must do alike: inexact remedies, sharding, and how they end.

use anyhow::{Result, ensure};
use gantrain_config::Remedy;
use gantrain_device::{DeviceError, Ranks};
use gantrain_engine::State;
use gantrain_host::Ending;
use gantrain_host::error::BadInput;

use super::executor::{Executor, Task};
use super::recovery::Next;
use super::{Deviation, DoesNotFit};

impl Executor {
    /// Every rank calls this after a failed attempt, once it has chosen its own remedy. Plans stay
    /// each rank's own. Of the other remedies, the strongest that any rank chose holds for all.
    pub(super) fn agree(&mut self, task: &Task, has_failed: bool, own: Next) -> Result<Next> {
        let Task { step, stage, batch_size, .. } = *task;
        let record = &mut self.record;
        let size = record.batch_size(stage, batch_size);
        let choices = (has_failed, size, record.penalty_dropped(stage), record.sharded);
        let all = self.device.ranks().all_gather("remedies", &choices)?;
        ensure!(
            all.iter().any(|choices| choices.0),
            "the ranks have gradients for different weights; a recipe must describe the same step on each"
        );
        if task.accepts_batch.is_none() {
            return Ok(own);
        }
        if all.iter().any(|choices| choices.2) && !choices.2 {
            record.deviations.push(Deviation::dropped_penalty(step, stage));
        }
        record.sharded = all.iter().any(|choices| choices.3);
        if record.sharded {
            task.state.shard(self.device.rank());
        }
        let smallest = all.iter().map(|choices| choices.1).fold(size, usize::min);
        if smallest < size {
            record.deviations.push(Deviation::shrunk_batch(step, stage, size, smallest));
        }
        Ok(if smallest < size { Next::SmallerBatch } else { own })
    }

    /// Shards a state that is about to take `bytes`, if that is too much for any rank.
    pub fn shard_if_large(&mut self, state: &State, bytes: u64) -> Result<()> {
        self.record.sharded = self.policy.shards(&self.record, bytes, &self.device)?;
        if self.record.sharded {
            state.shard(self.device.rank());
        }
        Ok(())
    }

    /// Runs work that this rank does by itself, with its usual plans.
    pub fn alone<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let alone = self.device.alone();
        let device = std::mem::replace(&mut self.device, alone);
        let result = work(self);
        self.device = device;
        result
    }
}

impl super::FitPolicy {
    /// Whether the state is sharded from the start. All ranks must ask, and get the same answer.
    pub fn shards(
        &self,
        record: &super::FitFile,
        bytes: u64,
        device: &gantrain_device::Device,
    ) -> Result<bool> {
        let may_shard = self.auto_fit && self.remedies.contains(&Remedy::Shard);
        let is_large = bytes > device.limit().bytes / 4 * 3;
        let wants = record.sharded || (may_shard && is_large);
        Ok(device.rank().count > 1 && device.ranks().any("sharding", wants)?)
    }
}

/// The kind of an error, which decides the exit code.
pub fn ending_of(error: &anyhow::Error) -> Ending {
    match error.downcast_ref() {
        Some(DeviceError::Stopped) => Ending::Stopped,
        Some(DeviceError::Poisoned(_)) => Ending::Poisoned,
        Some(DeviceError::OutOfMemory { .. }) => Ending::DoesNotFit,
        Some(&DeviceError::RankEnded(ending, _)) => ending,
        _ if error.is::<DoesNotFit>() => Ending::DoesNotFit,
        _ if error.is::<BadInput>() => Ending::BadInput,
        _ => Ending::Failed,
    }
}

/// Adds advice to a bare refusal of memory.
pub fn explained(error: anyhow::Error) -> anyhow::Error {
    let Some(&DeviceError::OutOfMemory { needed, limit }) = error.downcast_ref() else {
        return error;
    };
    let what = if error.chain().count() > 1 { error.to_string() } else { "starting up".to_owned() };
    DoesNotFit::outside_passes(&what, needed, limit).into()
}

/// Every rank calls this at the end of some work. If any has an error, all get the same one.
pub fn conclude(ranks: &Ranks, result: Result<()>) -> Result<()> {
    if !ranks.is_connected() {
        return result;
    }
    let own = result.map_err(explained).err();
    let Some(departure) =
        ranks.conclude(own.as_ref().map(|error| (ending_of(error), format!("{error:#}"))))
    else {
        return Ok(());
    };
    let is_own = departure.rank == ranks.rank().index && departure.ending != Ending::Stopped;
    Err(match (own.filter(|_| is_own), &departure.name) {
        (Some(error), Some(name)) => error.context(name.clone()),
        (Some(error), None) => error,
        (None, _) => departure.error().into(),
    })
}
