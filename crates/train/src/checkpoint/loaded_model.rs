//! The weights that sampling, evaluation and export start from.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_data::Ranges;
use gantrain_device::Device;
use gantrain_engine::{ModelSpec, State, StateEntry, ema_name};
use gantrain_fit::Deviation;
use gantrain_host::error::bad_input;
use gantrain_host::random::RngKey;
use gantrain_recipe::{Experiment, SchedulePoint, Stage};
use gantrain_weights::InitialWeights;

use super::manifest::CheckpointInfo;
use super::reader::OpenCheckpoint;
use super::store::{self, step_of};
use crate::folder::{CHECKPOINTS, CONFIG};

/// A checkpoint, or else a config's weights before its first step.
pub struct LoadedModel {
    pub config: PathBuf,
    /// The run folder, if the checkpoint is still in one.
    pub run: Option<PathBuf>,
    checkpoint: Option<OpenCheckpoint>,
    /// A config's `train.initial_weights`, opened on first use.
    initial: OnceCell<InitialWeights>,
}

impl LoadedModel {
    /// `path` is a run folder, one of its checkpoints, or a config.
    pub fn find(path: &Path, step: Option<u64>) -> Result<Self> {
        let name = path.display();
        if step.is_some() && (path.is_file() || store::is_checkpoint(path)) {
            return Err(bad_input!(
                "--step chooses among the checkpoints of a run folder, and {name} is not one"
            ));
        }
        if path.is_file() {
            if path.extension().is_some_and(|extension| {
                ["safetensors", "pt", "pth"].iter().any(|known| extension == *known)
            }) {
                return Err(bad_input!(
                    "{name} holds only weights. Name a run folder, or make a config for them with `gantrain import SOURCE --weights FILE`"
                ));
            }
            return Ok(Self {
                config: path.to_owned(),
                run: None,
                checkpoint: None,
                initial: OnceCell::new(),
            });
        }
        let (run, checkpoint) = if store::is_checkpoint(path) {
            let run_of = |path: &Path| {
                Some(
                    path.parent()
                        .filter(|parent| parent.ends_with(CHECKPOINTS))?
                        .parent()?
                        .to_owned(),
                )
            };
            let run = run_of(path).or_else(|| run_of(&path.canonicalize().ok()?));
            (run, OpenCheckpoint::open(&|| Ok(path.to_owned()))?)
        } else {
            (Some(path.to_owned()), OpenCheckpoint::open(&|| choose(path, step))?)
        };
        Ok(Self {
            config: checkpoint.folder.join(CONFIG),
            run,
            checkpoint: Some(checkpoint),
            initial: OnceCell::new(),
        })
    }

    /// What a checkpoint's config held when it was opened.
    pub fn config_text(&self) -> Option<&str> {
        self.checkpoint.as_ref().map(|own| own.config.as_str())
    }

    pub fn is_checkpoint(&self) -> bool {
        self.checkpoint.is_some()
    }

    pub fn step(&self) -> u64 {
        self.checkpoint.as_ref().map_or(0, |own| own.info.progress.step_reached())
    }

    pub fn deviations(&self) -> &[Deviation] {
        self.checkpoint.as_ref().map_or(&[], |own| &own.info.deviations)
    }

    /// The ranges of the data's values: the checkpoint's, unless the config states others.
    pub fn ranges(&self, Experiment { config, recipe, .. }: &Experiment) -> Ranges {
        let recorded = self.checkpoint.as_ref().map(|own| own.info.data.ranges);
        recorded.unwrap_or_default().with_stated(&config.data_options, &recipe.dataset_kind())
    }

    /// The checkpoint's stage, or the last stage of a config.
    pub fn stage<'e>(&self, Experiment { recipe, .. }: &'e Experiment) -> Box<dyn Stage + 'e> {
        recipe.stage(match &self.checkpoint {
            Some(OpenCheckpoint { info: CheckpointInfo { progress, data, .. }, .. }) => {
                SchedulePoint::new(progress.schedule_images, progress.step, data.images as u64)
            }
            None => SchedulePoint::after(recipe.total_images(1) - 1, 1),
        })
    }

    fn initial(&self, experiment: &Experiment) -> Result<&InitialWeights> {
        match self.initial.get() {
            Some(initial) => Ok(initial),
            None => {
                InitialWeights::open(experiment).map(|opened| self.initial.get_or_init(|| opened))
            }
        }
    }

    /// What a person should know about the weights of this network, or of them all if it is empty.
    pub fn describe(&self, experiment: &Experiment, network: &str) -> Result<Vec<String>> {
        let Some(OpenCheckpoint { folder, info, .. }) = &self.checkpoint else {
            let initial = self.initial(experiment)?;
            let mut lines = initial.describe();
            if lines.is_empty() {
                lines.push(format!("WARNING: {} is a config, so these weights are untrained; name a run folder for trained ones", self.config.display()));
            } else if !(network.is_empty() || initial.has(network)) {
                lines.push(format!("WARNING: these pictures come from {}, which is untrained, since no file of `train.initial_weights` holds it", network.trim_end_matches('.')));
            }
            return Ok(lines);
        };
        let warnings = info
            .deviations
            .iter()
            .map(|deviation| format!("WARNING: this run is not exact: {deviation}"));
        Ok([format!("weights from {}", folder.display())].into_iter().chain(warnings).collect())
    }

    pub fn weights(
        &self,
        experiment: &Experiment,
        wanted: &dyn Fn(&str) -> bool,
        device: &Device,
        room: u64,
    ) -> Result<BTreeMap<String, StateEntry>> {
        if let Some(checkpoint) = &self.checkpoint {
            return checkpoint.weights(wanted, device, room);
        }
        let mut state = State {
            weights: self.initial(experiment)?.load(wanted, device, room)?,
            ..State::default()
        };
        let spec = self.stage(experiment).spec();
        for param in &spec.params {
            let names =
                [Some(param.name.to_string()), spec.has_ema(param).then(|| ema_name(&param.name))];
            for name in names.into_iter().flatten().filter(|name| wanted(name)) {
                state.ensure(
                    name.clone(),
                    param,
                    RngKey::new(experiment.config.train.seed).named("weights"),
                    device,
                )?;
                state.weights[&name].tensor.offload_beyond(device, room)?;
            }
        }
        Ok(state.weights)
    }

    /// Loads only the weights that sampling from this network reads: its EMA, if it has one.
    pub fn generator(
        &self,
        experiment: &Experiment,
        network: &str,
        device: &Device,
        room: u64,
    ) -> Result<State> {
        let spec = self.stage(experiment).spec();
        let names = sampled_names(&spec, network);
        let weights = device.retry_autotune(|| {
            self.weights(experiment, &|name| names.contains_key(name), device, room)
        })?;
        match names
            .iter()
            .find(|(name, shape)| weights.get(*name).is_none_or(|weight| weight.shape != **shape))
        {
            Some((name, shape)) => Err(bad_input!(
                "the checkpoint has no `{name}` of {shape:?}; --set cannot change the network that was trained"
            )),
            None => Ok(State { weights, ..State::default() }),
        }
    }
}

fn sampled_names<'l>(spec: &'l ModelSpec, network: &str) -> BTreeMap<String, &'l [usize]> {
    let params = spec.params.iter().filter(|param| param.name.starts_with(network));
    params
        .map(|param| {
            (
                if spec.has_ema(param) { ema_name(&param.name) } else { param.name.to_string() },
                &param.shape[..],
            )
        })
        .collect()
}

fn choose(run: &Path, step: Option<u64>) -> Result<PathBuf> {
    let name = run.display();
    let saved = store::list(&run.join(CHECKPOINTS))?;
    let step_at = |folder: &PathBuf| step_of(folder.file_name()?.to_str()?);
    match saved.iter().rfind(|folder| step.is_none() || step_at(folder) == step) {
        Some(folder) => Ok(folder.clone()),
        None if !saved.is_empty() => {
            let steps =
                Vec::from_iter(saved.iter().filter_map(step_at).map(|step| step.to_string()));
            Err(bad_input!(
                "{name} has no checkpoint at that step; choose from {}",
                steps.join(", ")
            ))
        }
        None if run.join(CONFIG).exists() => {
            Err(bad_input!("{name} has no checkpoint yet; train it further first"))
        }
        None => Err(bad_input!(
            "{name} is not a run folder, a checkpoint or a config; give a folder such as runs/quickstart"
        )),
    }
}
