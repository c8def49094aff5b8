//! Takes the settings that a config leaves out from the weights that it starts from.

use std::path::Path;

use gantrain_config::Override;
use gantrain_recipe::{Experiment, Implied};
use gantrain_train::CONFIG;
use gantrain_weights::InitialWeights;
use toml::Value;

use super::terminal::say;

const SOURCE: &str = "the initial weights";

/// `run` is the folder to train in, if there is one. Files that cannot be read give nothing here, and
/// an error when they are loaded.
pub fn settings(experiment: &Experiment, run: Option<&Path>) -> Vec<Override> {
    if experiment.config.train.initial_weights.is_empty() {
        return Vec::new();
    }
    if let Some(run) = run.filter(|run| gantrain_train::has_checkpoint(run)) {
        return as_before(experiment, run);
    }
    let mut adopted = Vec::new();
    for Implied { key, value, is_certain } in
        InitialWeights::implied(experiment).unwrap_or_default()
    {
        if value.as_str() == Some(Implied::UNKNOWN) {
            say(&format!(
                "WARNING: {SOURCE} were trained with a `{key}` that gantrain does not have"
            ));
        } else if !experiment.states(&key) {
            say(&format!("{key} = {value}, as in {SOURCE}"));
            adopted.push(Override::from_value(SOURCE.to_owned(), &key, value));
        } else if is_certain && !key.starts_with("model.") {
            say(&format!(
                "WARNING: {SOURCE} were trained with `{key} = {value}`, and the config differs"
            ));
        }
    }
    adopted
}

/// A run keeps what it took at its start, though the files may have gone since.
fn as_before(experiment: &Experiment, run: &Path) -> Vec<Override> {
    let stored = Experiment::open(&experiment.registry, &run.join(CONFIG), &[]);
    let tables = stored.map(|stored| stored.resolved).unwrap_or_default();
    let keys = tables.into_iter().flat_map(|(name, table)| {
        let table = if let Value::Table(table) = table { table } else { toml::Table::new() };
        table.into_iter().map(move |(leaf, value)| (format!("{name}.{leaf}"), value))
    });
    let may_be_implied = |key: &str| {
        ["model.", "diffusion.", "optimizer.ema_steps", "data.range", "data.nodata"]
            .iter()
            .any(|start| key.starts_with(start))
    };
    let kept = keys.filter(|(key, _)| may_be_implied(key) && !experiment.states(key));
    kept.map(|(key, value)| Override::from_value(SOURCE.to_owned(), &key, value)).collect()
}
