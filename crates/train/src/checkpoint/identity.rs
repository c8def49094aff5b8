//! Keeps a run folder to one experiment.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::Config;
use gantrain_data::Fingerprint;
use gantrain_host::error::bad_input;
use gantrain_recipe::Experiment;
use toml::{Table, Value};

use super::manifest::Manifest;
use super::store::is_damage;
use crate::branch::Change;
use crate::folder::CONFIG;

/// Fails if the run holds another experiment. The stored config is resolved again, so that keys
/// added since it was written take their defaults. A checkpoint's copy comes first, since the run's
/// own may be the very file that the user edited.
pub fn check_config(run: &Path, checkpoints: &[PathBuf], experiment: &Experiment) -> Result<()> {
    let copies = checkpoints
        .iter()
        .rev()
        .filter(|checkpoint| !Manifest::read(checkpoint).is_err_and(|error| is_damage(&error)))
        .map(|checkpoint| checkpoint.join(CONFIG))
        .chain([run.join(CONFIG)]);
    let Some(stored) =
        copies.into_iter().find_map(|path| Experiment::open(&experiment.registry, &path, &[]).ok())
    else {
        return Err(bad_input!(
            "{} has no {CONFIG} that this gantrain can read, so its experiment is unknown. Restore the file, use the gantrain that wrote it, or choose another folder with --out",
            run.display()
        ));
    };
    let lengthened = experiment.recipe.total_images(1) >= stored.recipe.total_images(1);
    let mut changes = differences(&stored, experiment);
    changes.retain(|own| !(lengthened && Some(&*own.key) == experiment.recipe.length_key()));
    if changes.is_empty() {
        return Ok(());
    }
    Err(bad_input!(
        "{} holds a different experiment:{}\nRestore these settings to resume, or start the new one in another folder with --out. With `--from {0}` it goes on from this run's checkpoint. Nothing was changed.",
        run.display(),
        String::from_iter(changes.iter().map(|change| format!("\n  {change}")))
    ))
}

/// The settings that differ, among those that decide what is trained.
pub fn differences(before: &Experiment, now: &Experiment) -> Vec<Change> {
    // The files have done their job by the first checkpoint, and may have been moved since.
    let [old, new] = [before, now].map(|own| &own.config.train.initial_weights);
    // The old path may be another system's.
    let name = |path: &Path| path.to_string_lossy().rsplit(['/', '\\']).next().map(str::to_owned);
    let is_same_file =
        |(old, new): (&PathBuf, &PathBuf)| old == new || (!old.exists() && name(old) == name(new));
    let has_same_start = old.len() == new.len() && old.iter().zip(new).all(is_same_file);
    let matters = |key: &&String| {
        !(Config::is_incidental(key) || (has_same_start && *key == "train.initial_weights"))
    };
    let [before, now] = [before, now].map(|own| flatten(&own.resolved));
    let change = |key: &String| {
        let [from, to] = [&before, &now].map(|own| own.get(key).map(ToString::to_string));
        Change { key: key.clone(), from, to }
    };
    BTreeSet::from_iter(before.keys().chain(now.keys()))
        .into_iter()
        .filter(matters)
        .filter(|key| before.get(*key) != now.get(*key))
        .map(change)
        .collect()
}

pub fn describe_data(data: &Fingerprint) -> String {
    match data.synthetic {
        true => "synthetic images".to_owned(),
        false => format!("{} images with checksum {:08x}", data.images, data.checksum),
    }
}

pub fn check_data(run: &Path, before: &Fingerprint, now: &Fingerprint) -> Result<()> {
    if now.matches(before) {
        return Ok(());
    }
    let is_regrouped = describe_data(before) == describe_data(now);
    Err(bad_input!(
        "{} holds a different experiment: it was trained on {}, but `data.path` now gives {}.\nRestore the data to resume, go on with it through --allow-changed-data, or start the new one in another folder with --out. With `--from {0}` that goes on from this run's checkpoint. Nothing was changed.",
        run.display(),
        describe_data(before),
        if is_regrouped {
            "the same images in other classes".to_owned()
        } else {
            describe_data(now)
        }
    ))
}

/// Each value under its whole key.
pub fn flatten(config: &Table) -> BTreeMap<String, &Value> {
    let entries = config.iter().flat_map(|(name, value)| match value {
        Value::Table(table) => {
            table.iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
        }
        _ => vec![(name.clone(), value)],
    });
    entries.collect()
}
