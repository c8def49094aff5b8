//! The arguments that name trained weights, which `sample`, `eval` and `export` take.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::Override;
use gantrain_data::{Loader, Ranges};
use gantrain_device::Device;
use gantrain_eval::pipeline::Pipeline;
use gantrain_fit::{DoesNotFit, Executor};
use gantrain_host::error::bad_input;
use gantrain_recipe::{Experiment, SampleOptions};
use gantrain_train::LoadedModel;

use super::setup::Setup;
use super::terminal::{ConsoleListener, say};

#[derive(clap::Args)]
#[command(mut_arg("config", |config| config.value_name("RUN").help("A run folder or one of its checkpoints; or a config, for the weights that it starts from")))]
pub struct ModelFlags {
    #[command(flatten)]
    pub setup: Setup,

    /// Use the checkpoint of step N [default: the newest]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
}

/// What to make of an input image.
#[derive(Clone, clap::Args)]
pub struct TaskFlags {
    /// CycleGAN: translate from the second domain to the first
    #[arg(long)]
    reverse: bool,

    /// HiSD: give the image this attribute, such as Bangs=with; repeatable
    #[arg(long, value_name = "TAG=ATTRIBUTE", value_parser = pair)]
    tag: Vec<(String, String)>,
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(tag, value)| (tag.to_owned(), value.to_owned()))
        .ok_or("write a tag's name, then =, then the value")
}

impl From<TaskFlags> for SampleOptions {
    fn from(TaskFlags { reverse, tag }: TaskFlags) -> Self {
        Self { reversed: reverse, attributes: tag, references: Vec::new() }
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
        let shapes_weights =
            |key: &&str| key.starts_with("model") || ["recipe", "train.precision"].contains(key);
        if let Some(key) =
            self.setup.keys_set().find(shapes_weights).filter(|_| trained.is_checkpoint())
        {
            return Err(bad_input!(
                "--set cannot change the network that was trained; leave out `{key}`"
            ));
        }
        let (experiment, device) =
            self.setup.open_config(&trained.config, trained.config_text(), more, on_cpu)?;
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
        work: impl FnOnce(&mut Pipeline) -> Result<T>,
    ) -> Result<T> {
        let Self { trained, experiment, device } = self;
        let stage = &*trained.stage(experiment);
        let generator = &stage.generator_for(options)?;
        trained.describe(experiment, generator.network)?.iter().for_each(|line| say(line));
        let executor = &mut Executor::fitting(&device.alone(), &experiment.config.fit);
        let room = executor.room_for_state();
        let state = &trained.generator(experiment, generator.network, device, room)?;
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
        result.map_err(|mut error| {
            error.downcast_mut().into_iter().for_each(DoesNotFit::forget_training);
            error
        })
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
