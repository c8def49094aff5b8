//! What `gantrain submit` asks Slurm for.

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
    /// Further arguments of sbatch.
    pub options: Vec<String>,
    /// Lines of shell that run before gantrain.
    pub setup: Vec<String>,
    /// How long before the time limit the run saves and requeues.
    pub save_seconds: u16,
    /// The most jobs that may resume the run after Slurm has killed one.
    pub follow_ups: u16,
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
            options: Vec::new(),
            setup: Vec::new(),
            save_seconds: 180,
            follow_ups: 3,
        }
    }
}
