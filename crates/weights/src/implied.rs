//! The settings that a config's initial weights were trained with, as far as their files show them.

use std::collections::BTreeSet;

use anyhow::Result;
use gantrain_config::{Document, Override};
use gantrain_recipe::{Experiment, Implied};
use toml::Value;

use super::InitialWeights;

/// The values to try for settings that are not numbers. A recipe refuses those that are not its own.
const CHOICES: [(&str, &str); 5] = [
    ("norm", r#"["batch", "instance", "none"]"#),
    ("variant", r#"["rms_norm", "group_norm"]"#),
    ("generator", r#"["unet_256", "unet_128", "resnet_9blocks", "resnet_6blocks"]"#),
    ("discriminator", r#"["basic", "pixel"]"#),
    ("multipliers", "[[1], [1, 2], [1, 2, 4], [1, 2, 4, 8], [1, 2, 2, 2], [1, 2, 4, 8, 16]]"),
];
const MOST_CHANGES: usize = 5;
const MOST_SIZES: usize = 16;
const LONGEST_CONFIG: usize = 1 << 16;

impl InitialWeights {
    /// The settings that the files call for, and that differ from the experiment's.
    pub fn implied(experiment: &Experiment) -> Result<Vec<Implied>> {
        if experiment.config.train.initial_weights.is_empty() {
            return Ok(Vec::new());
        }
        let mut weights = Self::unplaced(experiment)?;
        let mut implied = weights.changes_that_fit(experiment);
        let numbers = |name: &str| weights.files.iter().find_map(|file| file.numbers(name));
        implied.extend(experiment.recipe.implied_by(&numbers));
        implied.extend(weights.exported_ranges(experiment));
        implied.retain(|own| experiment.setting(&own.key) != Some(&own.value));
        Ok(implied)
    }

    /// An export's values have their units only in the ranges that it was trained with.
    fn exported_ranges(&self, experiment: &Experiment) -> Vec<Implied> {
        let configs = self.files.iter().filter_map(|file| file.metadata.get("config"));
        let config = configs
            .filter(|text| text.len() <= LONGEST_CONFIG)
            .find_map(|text| text.parse::<toml::Table>().ok());
        // A side's range would override the one that the user has stated.
        let data = config
            .as_ref()
            .and_then(|own| own.get("data"))
            .filter(|_| !experiment.states("data.range"));
        let found = ["range", "range_a", "range_b", "nodata"].into_iter().filter_map(|key| {
            Some(Implied::certain(&format!("data.{key}"), data?.get(key)?.clone()))
        });
        found.collect()
    }

    /// Changes one `[model]` key at a time, as long as that leaves fewer tensors that do not fit.
    /// It gives nothing unless they all fit in the end.
    pub(super) fn changes_that_fit(&mut self, experiment: &Experiment) -> Vec<Implied> {
        let mut changes: Vec<Implied> = Vec::new();
        let mut misfits = self.misfits_for(experiment);
        if let Some(found) = (misfits > 0).then(|| self.changes_by_shapes(experiment)).flatten() {
            return found;
        }
        // A change that makes a network unrecognisable has not made it fit.
        let claimed = self.claimed();
        let candidates = self.candidates(experiment);
        while misfits > 0 && changes.len() < MOST_CHANGES {
            let mut misfits_with = |change: &Implied| {
                let changed = with(experiment, changes.iter().chain([change]))?;
                Some(self.misfits_for(&changed)).filter(|_| self.claimed() >= claimed)
            };
            let tried =
                candidates.iter().filter_map(|change| Some((misfits_with(change)?, change)));
            match tried.min_by_key(|(count, _)| *count) {
                Some((count, change)) if count < misfits => {
                    changes.retain(|earlier| earlier.key != change.key);
                    changes.push(change.clone());
                    misfits = count;
                }
                _ => break,
            }
        }
        if misfits == 0 { changes } else { Vec::new() }
    }

    fn of_shapes(&self, experiment: &Experiment) -> Vec<Implied> {
        // Networks in files of their own have the same names, so each file gets a prefix.
        let tensors = Vec::from_iter(self.files.iter().enumerate().flat_map(|(at, file)| {
            file.tensors.iter().map(move |(name, entry)| (format!("{at}.{name}"), &entry.shape[..]))
        }));
        let shapes = Vec::from_iter(tensors.iter().map(|(name, shape)| (name.as_str(), *shape)));
        experiment.recipe.implied_by_shapes(&shapes)
    }

    /// The experiment with the recipe's own reading of the shapes.
    pub(super) fn nearest(&self, experiment: &Experiment) -> Option<Experiment> {
        with(experiment, Some(self.of_shapes(experiment)).filter(|own| !own.is_empty())?.iter())
    }

    /// As much of that reading as all tensors need in order to fit.
    fn changes_by_shapes(&mut self, experiment: &Experiment) -> Option<Vec<Implied>> {
        let mut changes = self.of_shapes(experiment);
        let mut fit = |changes: &[Implied], without: &str| {
            let changed = with(experiment, changes.iter().filter(|own| own.key != without));
            changed.is_some_and(|own| self.misfits_for(&own) == 0)
        };
        if changes.is_empty() || !fit(&changes, "") {
            self.misfits_for(experiment);
            return None;
        }
        for Implied { key, .. } in changes.clone() {
            if fit(&changes, &key) {
                changes.retain(|own| own.key != key);
            }
        }
        Some(changes)
    }

    fn candidates(&self, experiment: &Experiment) -> Vec<Implied> {
        let shapes = self.files.iter().flat_map(|file| file.tensors.values());
        let sizes = BTreeSet::from_iter(shapes.flat_map(|own| own.shape.iter().take(2).copied()));
        let sizes = sizes.iter().take(MOST_SIZES).map(|&size| Value::Integer(size as i64));
        let model = experiment.resolved.get("model").and_then(Value::as_table);
        let values = model.into_iter().flatten().flat_map(|(name, value)| {
            let listed = CHOICES.iter().find(|(own, _)| own == name);
            let values = match (value, listed.and_then(|(_, list)| list.parse().ok())) {
                (Value::Boolean(flag), _) => vec![Value::Boolean(!flag)],
                (Value::Integer(_), _) => sizes.clone().collect(),
                (_, Some(Value::Array(values))) => values,
                _ => Vec::new(),
            };
            values.into_iter().map(move |value| Implied::certain(&format!("model.{name}"), value))
        });
        values.collect()
    }
}

fn with<'i>(
    experiment: &Experiment,
    changes: impl Iterator<Item = &'i Implied>,
) -> Option<Experiment> {
    let overrides = Vec::from_iter(
        changes.map(|own| Override::from_value(String::new(), &own.key, own.value.clone())),
    );
    let text = toml::to_string(&experiment.resolved).ok()?;
    Experiment::read(&experiment.registry, Document::parse("".as_ref(), &text, &overrides).ok()?)
        .ok()
}
