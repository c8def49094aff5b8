//! The arguments that name trained weights, which `sample`, `eval` and `export` take.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Override, Protocol};
use gantrain_data::{DatasetKind, Loader, Ranges, Split};
use gantrain_device::{Device, Precision};
use gantrain_eval::MetricWeights;
use gantrain_eval::pipeline::Pipeline;
use gantrain_fit::{DoesNotFit, Executor};
use gantrain_host::error::bad_input;
use gantrain_recipe::{Experiment, SampleOptions, StyleOptions};
use gantrain_train::{LoadedModel, StepChoice};

use super::setup::Setup;
use super::terminal::{ConsoleListener, say};
use crate::import;

#[derive(clap::Args)]
#[command(mut_arg("config", |config| config.value_name("RUN").help("A run folder or one of its checkpoints; a StyleGAN2 .pkl; or a config, for the weights that it starts from")))]
pub struct ModelFlags {
    #[command(flatten)]
    pub setup: Setup,

    /// Use the checkpoint of step N, or the one with the best score [default: the newest]
    #[arg(long, value_name = "N|best")]
    step: Option<StepChoice>,
}

#[derive(clap::Args)]
pub struct SplitFlag {
    /// Take all of this part of the pairs or domains, in order; LoFGAN's test is the few-shot protocol
    #[arg(long, value_name = "train|val|test", value_parser = split)]
    pub split: Option<Split>,
}

fn split(text: &str) -> Result<Split, &'static str> {
    let text = if text.starts_with("valid") { "val" } else { text };
    Split::ALL.into_iter().find(|own| own.to_string() == text).ok_or("choose train, val or test")
}

impl SplitFlag {
    pub fn apply(&self, experiment: &mut Experiment) -> Result<()> {
        match (self.split, experiment.recipe.dataset_kind()) {
            (None, _) | (_, DatasetKind::Paired { .. } | DatasetKind::Unpaired { .. }) => {}
            (Some(Split::Test), DatasetKind::Classes { .. }) => {
                experiment.config.eval.protocol = Protocol::FewShot;
                return Ok(());
            }
            _ => {
                return Err(bad_input!(
                    "pix2pix and CycleGAN have the splits train, val and test, and LoFGAN has test; leave out --split, and name other images with --data"
                ));
            }
        }
        experiment.config.data_options.split = self.split;
        Ok(())
    }
}

/// What a generator is to make.
#[derive(Clone, clap::Args)]
pub struct TaskFlags {
    /// CycleGAN: translate from the second domain to the first
    #[arg(long)]
    reverse: bool,

    /// HiSD: give the image this attribute, such as Bangs=with; repeatable
    #[arg(long, value_name = "TAG=ATTRIBUTE", value_parser = pair)]
    tag: Vec<(String, String)>,

    /// StyleGAN2: the class of every image, from 0 [default: the seed modulo the number of classes]
    #[arg(long, value_name = "N")]
    class: Option<usize>,

    /// StyleGAN2: pull each style towards the mean; 0.7 trades variety for quality [default: 1]
    #[arg(long, alias = "trunc", value_name = "PSI", value_parser = finite, allow_negative_numbers = true)]
    truncation: Option<f64>,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|psi: &f64| psi.abs() <= 100.0)
        .ok_or("write a number from -100 to 100, such as 0.7")
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(tag, value)| (tag.to_owned(), value.to_owned()))
        .ok_or("write a tag's name, then =, then the value")
}

impl From<TaskFlags> for SampleOptions {
    fn from(TaskFlags { reverse, tag, class, truncation }: TaskFlags) -> Self {
        let style = StyleOptions {
            class,
            truncation: truncation.filter(|&psi| psi != 1.0),
            mixed: Vec::new(),
        };
        Self { reversed: reverse, attributes: tag, references: Vec::new(), style }
    }
}

pub struct Model {
    pub trained: LoadedModel,
    pub experiment: Experiment,
    pub device: Device,
}

impl ModelFlags {
    pub fn open(&self, more: &[Override], on_cpu: bool) -> Result<Model> {
        let trained = LoadedModel::find(&self.setup.config(), self.step)?;
        let shapes_weights = |key: &&str| key.starts_with("model") || *key == "recipe";
        if let Some(key) =
            self.setup.keys_set().find(shapes_weights).filter(|_| trained.is_checkpoint())
        {
            return Err(bad_input!(
                "--set cannot change the network that was trained; leave out `{key}`"
            ));
        }
        let of_snapshot = import::is_snapshot(&trained.config)
            .then(|| import::config_of_snapshot(&trained.config))
            .transpose()?;
        let text = of_snapshot.as_deref().or(trained.config_text());
        let (experiment, device) = self.setup.open_config(&trained.config, text, more, on_cpu)?;
        // The other precisions all have their weights in f32.
        let is_wide = device.precision() == Precision::F64;
        let stored = trained.config_text().and_then(|text| text.parse::<toml::Table>().ok());
        let stored = stored.as_ref().and_then(|own| own.get("train")?.get("precision")?.as_str());
        if stored.is_some_and(|stored| (stored == "f64") != is_wide) {
            return Err(bad_input!(
                "--set cannot change the network that was trained, to or from f64; leave out `train.precision`"
            ));
        }
        gantrain_train::check_commands(
            &experiment,
            &(trained.step(), shared_arguments()),
            &device,
        )?;
        Ok(Model { trained, experiment, device })
    }
}

/// The command line, without what each rank may have its own of.
fn shared_arguments() -> Vec<String> {
    let mut words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let mut shared = Vec::new();
    while let Some(word) = words.next() {
        let (name, is_whole) = word.split_once('=').map_or((&*word, false), |own| (own.0, true));
        if !["--memory", "--host-memory", "--device", "--data"].contains(&name) {
            shared.push(word);
        } else if !is_whole {
            words.next();
        }
    }
    shared
}

impl Model {
    /// The default output path: in the run folder if there is one, and named for the weights and
    /// the task.
    pub fn default_place(&self, folder: &str, task: &str) -> PathBuf {
        let LoadedModel { run, config, .. } = &self.trained;
        let weights = match self.trained.is_checkpoint() {
            true => format!("step-{:08}", self.trained.step()),
            false => config.file_stem().unwrap_or_default().to_string_lossy().into_owned(),
        };
        let name = format!("{weights} {task}")
            .trim_end()
            .replace(|letter: char| !letter.is_alphanumeric() && letter != '_', "-");
        run.as_deref().unwrap_or(Path::new("")).join(folder).join(name)
    }

    pub fn ranges(&self) -> Ranges {
        self.trained.ranges(&self.experiment)
    }

    pub fn loader(&self) -> Result<Loader> {
        let mut dataset = self.experiment.dataset(&self.device)?;
        if let Some(split) =
            self.experiment.config.data_options.split.filter(|&own| !dataset.has_split(own))
        {
            let others = Split::ALL
                .into_iter()
                .filter(|&other| self.experiment.has_split(other, &self.device));
            return Err(bad_input!(
                "the data has no {split} pictures of both sides, which would be in a folder called {split}; translate inputs alone with `sample --input`, or choose --split from {}",
                Vec::from_iter(others.map(|own| own.to_string())).join(", ")
            ));
        }
        if self.trained.is_checkpoint() {
            dataset.use_ranges(self.ranges());
        }
        if dataset.fingerprint().synthetic {
            say("WARNING: the data is synthetic, so the real images are only noise");
        }
        self.experiment.loader(dataset, &self.device)
    }

    /// Loads the generator, and calls `work` with its pipeline. Auto-fit is always on.
    pub fn with_pipeline<T>(
        &self,
        pass: &'static str,
        options: &SampleOptions,
        metric_weights: &MetricWeights,
        work: impl FnOnce(&mut Pipeline) -> Result<T>,
    ) -> Result<T> {
        let Self { trained, experiment, device } = self;
        let stage = &*trained.stage(experiment);
        let generator = &stage.generator_for(options)?;
        trained.describe(experiment, generator.network)?.iter().for_each(|line| say(line));
        let executor = &mut Executor::fitting(&device.alone(), &experiment.config.fit);
        let room = executor.room_for_state();
        let state = &mut trained.generator(experiment, generator.network, device, room)?;
        state.weights.extend(device.retry_autotune(|| metric_weights.load(device, room))?);
        let result = work(&mut Pipeline {
            executor,
            listener: &mut ConsoleListener,
            stage,
            state,
            step: trained.step(),
            options,
            generator,
            pass,
            keeps_floats: false,
            memory_only: false,
        });
        result.map_err(DoesNotFit::without_training)
    }
}

/// All ranks call this at their end. It waits for the slowest, and the leader speaks for all.
pub fn warn_of_damage(loader: Option<&mut Loader>, device: &Device) -> Result<()> {
    let own = loader.map_or(Vec::new(), |loader| {
        let damaged = loader.take_newly_damaged().into_iter().map(|(path, cause)| {
            format!("WARNING: skipped {path}, which cannot be decoded: {cause}")
        });
        damaged.chain(loader.take_warnings()).collect()
    });
    let all = device.ranks().patiently(|| device.ranks().all_gather("warnings", &own))?;
    let mut said = BTreeSet::new();
    all.iter().flatten().filter(|&warning| said.insert(warning)).for_each(|warning| say(warning));
    Ok(())
}
