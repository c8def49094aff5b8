//! How a pass is computed. No plan changes what is computed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The most samples computed at once. `None` is the whole batch.
    pub chunk: Option<usize>,
    /// How many levels of nested segments are checkpointed, and so recomputed in backward.
    pub recompute: u8,
    pub offload: Offload,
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
}

impl Offload {
    pub const ALL: [Self; 3] = [Self::Nothing, Self::State, Self::Activations];

    pub fn offloads_state(plans: &Plans) -> bool {
        plans.values().any(|plan| plan.offload >= Self::State)
    }
}

/// Plans by the name of their pass. A pass that is not listed runs whole.
pub type Plans = BTreeMap<String, Plan>;

impl Plan {
    /// Checkpoints nest this deep: blocks, and the layers in them.
    pub const DEEPEST: u8 = 2;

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
        })
    }
}
