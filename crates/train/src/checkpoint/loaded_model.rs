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

use super::choice::{StepChoice, best_step, choose};
use super::manifest::CheckpointInfo;
use super::reader::OpenCheckpoint;
use super::store;
use crate::branch::Parent;
use crate::folder::{CHECKPOINTS, CONFIG};

/// A checkpoint, or else a config's weights before its first step.
pub struct LoadedModel {
    pub config: PathBuf,
    /// The run folder, if the checkpoint is still in one.
    pub run: Option<PathBuf>,
    checkpoint: Option<OpenCheckpoint>,
    /// Why `--step best` chose the checkpoint.
    reason: Option<String>,
    /// A config's `train.initial_weights`, opened on first use.
    initial: OnceCell<InitialWeights>,
}

impl LoadedModel {
    /// `path` is a run folder, perhaps with `@STEP`, one of its checkpoints, or a config.
    pub fn find(path: &Path, step: Option<StepChoice>) -> Result<Self> {
        let (path, appended) = StepChoice::split(path)?;
        let (path, name) = (&*path, path.display());
        if let Some((step, appended)) = step.zip(appended).filter(|(a, b)| a != b) {
            return Err(bad_input!("--step says {step}, and the @ says {appended}; leave one out"));
        }
        let step = step.or(appended);
        if path.is_file() && step.is_none() {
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
                reason: None,
                initial: OnceCell::new(),
            });
        }
        let (run, checkpoint) = open_checkpoint(path, step)?;
        Ok(Self {
            config: checkpoint.folder.join(CONFIG),
            run,
            reason: (step == Some(StepChoice::Best))
                .then(|| best_step(path))
                .transpose()?
                .map(|own| own.1),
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

    fn info(&self) -> Option<&CheckpointInfo> {
        self.checkpoint.as_ref().map(|own| &own.manifest.info)
    }

    pub fn parent(&self) -> Option<&Parent> {
        self.info()?.parent.as_ref()
    }

    pub fn step(&self) -> u64 {
        self.info().map_or(0, |info| info.progress.step_reached())
    }

    pub fn deviations(&self) -> &[Deviation] {
        self.info().map_or(&[], |info| &info.deviations)
    }

    /// The ranges of the data's values: the checkpoint's, unless the config states others.
    pub fn ranges(&self, Experiment { config, recipe, .. }: &Experiment) -> Ranges {
        let recorded = self.info().map(|info| info.data.ranges);
        recorded.unwrap_or_default().with_stated(&config.data_options, &recipe.dataset_kind())
    }

    /// The checkpoint's stage, or the last stage of a config.
    pub fn stage<'e>(&self, Experiment { recipe, .. }: &'e Experiment) -> Box<dyn Stage + 'e> {
        recipe.stage(match self.info() {
            Some(CheckpointInfo { progress, data, .. }) => {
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
        let Some(OpenCheckpoint { folder, .. }) = &self.checkpoint else {
            let initial = self.initial(experiment)?;
            let mut lines = initial.describe();
            if lines.is_empty() {
                lines.push(format!("WARNING: {} is a config, so these weights are untrained; name a run folder for trained ones", self.config.display()));
            } else if !(network.is_empty() || initial.has(network)) {
                lines.push(format!("WARNING: these pictures come from {}, which is untrained, since no file of `train.initial_weights` holds it", network.trim_end_matches('.')));
            }
            return Ok(lines);
        };
        let warnings = self
            .deviations()
            .iter()
            .map(|deviation| format!("WARNING: this run is not exact: {deviation}"));
        let source = format!("weights from {}", folder.display());
        Ok(self.reason.clone().into_iter().chain([source]).chain(warnings).collect())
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

/// Opens a checkpoint folder, or one of a run's. Also returns the run, if it is in one.
pub fn open_checkpoint(
    path: &Path,
    step: Option<StepChoice>,
) -> Result<(Option<PathBuf>, OpenCheckpoint)> {
    let is_checkpoint = store::is_checkpoint(path);
    if step.is_some() && (path.is_file() || is_checkpoint) {
        return Err(bad_input!(
            "--step and @ choose among the checkpoints of a run folder, and {} is not one",
            path.display()
        ));
    }
    if !is_checkpoint {
        return Ok((Some(path.to_owned()), OpenCheckpoint::open(&|| choose(path, step))?));
    }
    let run_of = |path: &Path| {
        let run = path.parent().filter(|parent| parent.ends_with(CHECKPOINTS))?.parent()?;
        (run != "").then(|| run.to_owned())
    };
    let run = run_of(path).or_else(|| run_of(&path.canonicalize().ok()?));
    Ok((run, OpenCheckpoint::open(&|| Ok(path.to_owned()))?))
}
