//! How a pass is computed. No plan changes what is computed.

use std::collections::BTreeMap;
use std::fmt;

use gantrain_host::size::Size;
use serde::{Deserialize, Serialize};

use crate::State;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The most samples computed at once. `None` is the whole batch.
    pub chunk: Option<usize>,
    /// How many levels of nested segments are checkpointed, and so recomputed in backward.
    pub recompute: u8,
    pub offload: Offload,
    /// An image's activations that are larger than this many bytes stay off the device, and are
    /// computed in tiles of about this size.
    pub tile: Option<u64>,
    /// Shards the optimizer state and the EMA across ranks. Once chosen, that holds for the whole run.
    pub shards: bool,
}

/// What is offloaded from the device. Each level includes the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Offload {
    #[default]
    Nothing,
    /// Optimizer moments, EMAs and pools. If one pass of a stage offloads them, all passes do.
    State,
    /// The saved inputs of checkpointed segments.
    #[serde(rename = "borders")]
    Activations,
    /// The weights and their gradients, which are loaded layer by layer. This too holds for all passes.
    Weights,
}

impl Offload {
    /// The level that decides where the state is.
    pub fn highest(plans: &Plans) -> Self {
        plans.values().map(|plan| plan.offload).max().unwrap_or_default()
    }

    /// Whether the weight, EMA or buffer of this name is offloaded.
    pub fn covers(self, name: &str) -> bool {
        self >= Self::needed_for(name)
    }

    pub(crate) fn needed_for(name: &str) -> Self {
        if State::is_idle(name) { Self::State } else { Self::Weights }
    }
}

/// Plans by the name of their pass. A pass that is not listed runs whole.
pub type Plans = BTreeMap<String, Plan>;

impl Plan {
    /// Checkpoints nest this deep: blocks, and the layers in them.
    pub const DEEPEST: u8 = 2;

    pub fn moves_off_device(self) -> bool {
        self.offload != Offload::Nothing || self.tile.is_some()
    }

    pub fn chunk_of(self, batch_size: usize) -> usize {
        self.chunk.map_or(batch_size, |chunk| chunk.min(batch_size))
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.chunk {
            Some(chunk) => write!(f, "chunks of {chunk}")?,
            None => write!(f, "the whole batch")?,
        }
        if let Some(bytes) = self.tile {
            write!(f, " in tiles of {}", Size(bytes))?;
        }
        f.write_str(match self.recompute {
            0 => "",
            1 => ", recomputing each block",
            _ => ", recomputing each layer",
        })?;
        f.write_str(match self.offload {
            Offload::Nothing if self.shards => ", sharding the optimizer state",
            Offload::Nothing => "",
            Offload::State => ", offloading the optimizer state",
            Offload::Activations => ", offloading the optimizer state and activations",
            Offload::Weights => ", offloading the optimizer state, activations and weights",
        })
    }
}
