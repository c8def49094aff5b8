//! Which checkpoints are no longer needed.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Config, Document, Eval, Train};

use super::manifest::Manifest;
use super::store::{self, step_at};
use crate::folder::CHECKPOINTS;
use crate::log::scores::ScoreSeries;

/// Weights that grow by this factor from one checkpoint to the next may have diverged. A false
/// alarm only keeps one more checkpoint.
const BLOW_UP: f64 = 10.0;

/// All but the newest, the milestones, the best, and the last one before the weights blew up. A
/// checkpoint also stays if the settings that it was saved under keep it, so that a forgotten
/// `--set` deletes nothing.
pub fn surplus(run: &Path, config: &Config) -> Result<Vec<PathBuf>> {
    let saved = store::list(&run.join(CHECKPOINTS))?;
    let is_saved = |step| saved.iter().any(|folder| step_at(folder) == Some(step));
    let is_surplus = |&(index, folder): &(usize, &PathBuf)| {
        let (step, newer) = (step_at(folder).unwrap_or(0), saved.len() - 1 - index);
        let keeps = |train: &Train, eval: &Eval| {
            let best = || ScoreSeries::ranking(run, eval)?.best_of(&is_saved);
            !(1..=newer).contains(&train.keep_checkpoints)
                || (train.keep_every > 0 && step.is_multiple_of(train.keep_every))
                || (eval.best.is_some() && best().is_some_and(|(best, _)| best == step))
        };
        let has_blown_up = || {
            let [before, after] = [folder, &saved[index + 1]].map(|own| largest_weight(own));
            before.zip(after).is_some_and(|(before, after)| after > BLOW_UP * before)
        };
        !(keeps(&config.train, &config.eval)
            || own_settings(folder).is_some_and(|(train, eval)| keeps(&train, &eval))
            || has_blown_up())
    };
    Ok(saved.iter().enumerate().filter(is_surplus).map(|(_, folder)| folder.clone()).collect())
}

fn own_settings(checkpoint: &Path) -> Option<(Train, Eval)> {
    let mut document =
        Document::parse(checkpoint, &Manifest::read(checkpoint).ok()?.1, &[]).ok()?;
    Some((document.section("train", Train::default()).ok()?, Eval::read(&mut document).ok()?))
}

fn largest_weight(checkpoint: &Path) -> Option<f64> {
    Manifest::read(checkpoint).ok()?.0.largest_weight
}
