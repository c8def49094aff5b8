//! From TOML to validated settings. These are the keys that every recipe shares; each recipe
//! reads its own from the same [`Document`].

mod cluster;
mod data;
mod document;
mod eval;
mod overrides;
mod per_resolution;
mod sweep;
mod wording;

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use cluster::Cluster;
pub use data::validate as validate_data;
pub use document::Document;
pub use eval::{Eval, Features, MOST_IMAGES, Metric, Protocol, SsimWindow, is_hub_name};
pub use overrides::Override;
pub use per_resolution::PerResolution;
pub use sweep::Sweep;

pub use gantrain_data::{DataOptions, DataPath, expand_home};
use gantrain_host::Precision;
use gantrain_host::size::Size;

const FORMAT: u32 = 1;
const MOST_SAMPLES: usize = 4096;

pub struct Config {
    pub train: Train,
    pub data: DataPath,
    pub data_options: DataOptions,
    pub fit: Fit,
    pub cluster: Cluster,
    pub eval: Eval,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    recipe: Option<String>,
}

/// `batch_size` is in this table too, but the recipe reads it, since it knows the default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Train {
    pub seed: u64,
    pub precision: Precision,
    /// Whether an NVIDIA card may multiply in TF32 inside convolutions.
    pub tf32: bool,
    pub log_every: u64,
    pub sample_every: u64,
    pub sample_count: usize,
    pub checkpoint_every: u64,
    pub checkpoint_minutes: f64,
    pub keep_checkpoints: usize,
    /// Steps between the checkpoints that are kept for good, where 0 is never.
    pub keep_every: u64,
    /// Files of weights to start from, instead of random ones.
    pub initial_weights: Vec<PathBuf>,
}

impl Default for Train {
    fn default() -> Self {
        Self {
            seed: 1000,
            precision: Precision::F32,
            tf32: true,
            log_every: 100,
            sample_every: 1000,
            sample_count: 64,
            checkpoint_every: 5000,
            checkpoint_minutes: 30.0,
            keep_checkpoints: 5,
            keep_every: 0,
            initial_weights: Vec::new(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fit {
    pub memory: Option<Size>,
    pub remedies: Vec<Remedy>,
    pub patience_seconds: u64,
    /// How long a rank waits for another before the job is ended.
    pub stall_seconds: u64,
    pub scratch_dir: Option<PathBuf>,
}

impl Default for Fit {
    fn default() -> Self {
        use Remedy::*;
        Self {
            memory: None,
            remedies: vec![Split, Recompute, Shard, Offload, Tile, ShrinkBatch, DropPenalty],
            patience_seconds: 300,
            stall_seconds: 600,
            scratch_dir: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Remedy {
    Split,
    Recompute,
    Shard,
    Offload,
    Tile,
    ShrinkBatch,
    DropPenalty,
}

impl Remedy {
    pub fn is_exact(self) -> bool {
        !matches!(self, Self::ShrinkBatch | Self::DropPenalty)
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl Config {
    pub fn recipe_name(document: &mut Document) -> Result<String> {
        let header = document.section("", Header { format: FORMAT, recipe: None })?;
        document.require(
            "format",
            header.format == FORMAT,
            format!("{FORMAT}; a later format needs a newer gantrain"),
        )?;
        Ok(header.recipe.unwrap_or_default())
    }

    /// `sample_count` is the recipe's default.
    pub fn read(document: &mut Document, sample_count: usize) -> Result<Self> {
        let mut fit: Fit = document.section("fit", Fit::default())?;
        if fit.scratch_dir.as_deref().is_some_and(gantrain_host::files::is_on_foreign_drive) {
            let problem = "is on a Windows drive; name a folder of this machine with --set fit.scratch_dir=FOLDER";
            return Err(document.invalid("fit.scratch_dir", problem));
        }
        fit.scratch_dir = fit
            .scratch_dir
            .map(|folder| document.resolve_path("fit.scratch_dir", &folder))
            .transpose()?;
        let mut train = document.section("train", Train { sample_count, ..Train::default() })?;
        train.initial_weights =
            document.resolve_paths("train.initial_weights", &train.initial_weights)?;
        Ok(Self {
            train,
            eval: Eval::read(document)?,
            data: data::read_path(document)?,
            data_options: document.section("data", DataOptions::default())?,
            fit,
            cluster: document.section("cluster", Cluster::default())?,
        })
    }

    pub fn validate(&self, document: &Document) -> Result<()> {
        let Self { train, data, eval, .. } = self;
        eval.validate(document)?;
        data::validate(&self.data_options, document)?;
        document.require(
            "data.path",
            *data != DataPath::Missing,
            "set, or given with --data: an image folder, a zip, IDX or .npy file, or \"synthetic\"",
        )?;
        document.require(
            "train.sample_count",
            (1..=MOST_SAMPLES).contains(&train.sample_count),
            format!("from 1 to {MOST_SAMPLES}"),
        )?;
        document.require(
            "train.checkpoint_minutes",
            (0.0..=1e6).contains(&train.checkpoint_minutes),
            "from 0 (never) to 1000000",
        )
    }

    /// Whether a key can change between a stop and a resume without changing what is trained.
    /// The data is compared by content instead of by path and layout.
    pub fn is_incidental(key: &str) -> bool {
        let in_train = [
            "tf32",
            "log_every",
            "sample_every",
            "sample_count",
            "checkpoint_every",
            "checkpoint_minutes",
            "keep_checkpoints",
            "keep_every",
        ];
        ["data.path", "data.layout", "data.sides", "data.preview_bands"].contains(&key)
            || ["sample.", "cluster.", "eval."].iter().any(|table| key.starts_with(table))
            || key.starts_with("fit.")
            || key.strip_prefix("train.").is_some_and(|key| in_train.contains(&key))
    }
}
