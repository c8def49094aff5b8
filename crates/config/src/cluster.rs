//! What `gantrain submit` asks Slurm for.

use std::num::NonZeroU16;

use gantrain_host::size::Size;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Cluster {
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub constraint: Option<String>,
    pub time: Option<Text>,
    pub memory: Option<Size>,
    pub cpus: Option<usize>,
    pub gpus: Option<Text>,
    pub nodes: Option<NonZeroU16>,
    pub ranks_per_node: Option<NonZeroU16>,
    /// Further arguments of sbatch.
    pub options: Vec<String>,
    /// Lines of shell that run before gantrain.
    pub setup: Vec<String>,
    /// How long before the time limit the run saves and requeues.
    pub save_seconds: u16,
    /// The most jobs that may resume the run after Slurm has killed one.
    pub follow_ups: u16,
}

impl Cluster {
    /// The cards on each node.
    pub fn gpu_count(&self) -> usize {
        let gpus = self.gpus.as_ref().map(ToString::to_string);
        gpus.map_or(0, |gpus| gpus.rsplit(':').next().and_then(|own| own.parse().ok()).unwrap_or(1))
    }

    /// The nodes and the ranks on each, if either is given. By default each card gets a rank.
    pub fn layout(&self) -> Option<(usize, usize)> {
        let [nodes, each] =
            [self.nodes, self.ranks_per_node].map(|own| Some(usize::from(own?.get())));
        nodes.or(each).map(|_| (nodes.unwrap_or(1), each.unwrap_or(self.gpu_count().max(1))))
    }
}

/// Text that people may write as a bare number.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "text in quotes, or a whole number")]
pub enum Text {
    Number(u64),
    Words(String),
}

impl std::fmt::Display for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Words(words) => words.fmt(f),
        }
    }
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            partition: None,
            account: None,
            qos: None,
            constraint: None,
            time: None,
            memory: None,
            cpus: None,
            gpus: None,
            nodes: None,
            ranks_per_node: None,
            options: Vec::new(),
            setup: Vec::new(),
            save_seconds: 180,
            follow_ups: 3,
        }
    }
}
