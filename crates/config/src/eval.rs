//! The `[eval]` table.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Document;

/// The most images that one evaluation or one `gantrain sample` may make.
pub const MOST_IMAGES: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Swd,
    Fid,
    Kid,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Eval {
    /// Training steps between evaluations, where 0 is never.
    pub every: u64,
    pub count: usize,
    pub metrics: Vec<Metric>,
    pub inception_weights: Option<PathBuf>,
}

impl Eval {
    pub(super) fn read(document: &mut Document) -> Result<Self> {
        let defaults =
            Self { every: 0, count: 2048, metrics: vec![Metric::Swd], inception_weights: None };
        let mut eval = document.section("eval", defaults)?;
        let resolve = |file: PathBuf| document.resolve_path("eval.inception_weights", &file);
        eval.inception_weights = eval.inception_weights.map(resolve).transpose()?;
        Ok(eval)
    }

    pub(super) fn validate(&self, document: &Document) -> Result<()> {
        document.require(
            "eval.count",
            (2..=MOST_IMAGES).contains(&self.count),
            format!("from 2 to {MOST_IMAGES}"),
        )?;
        document.require(
            "eval.metrics",
            !self.metrics.is_empty(),
            "a list of some of \"swd\", \"fid\" and \"kid\"",
        )
    }

    pub fn needs_inception(&self) -> bool {
        self.metrics.iter().any(|&metric| metric != Metric::Swd)
    }
}
