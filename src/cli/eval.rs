//! `gantrain eval`: how close generated images are to real ones.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::builder::PossibleValue;
use gantrain_config::{DataOptions, Eval, Features, Fit, MOST_IMAGES, Metric, Override, Protocol};
use gantrain_data::{DatasetKind, MOST_BANDS, Ranges};
use gantrain_device::Device;
use gantrain_engine::State;
use gantrain_eval::pipeline::Runner;
use gantrain_eval::{Evaluation, ImageFolder, MetricWeights, Scores, check_metrics, feature_files};
use gantrain_fit::{DoesNotFit, EVAL, Executor};
use gantrain_host::error::bad_input;
use gantrain_host::files::prepare_folder;
use gantrain_train::{Display, record_scores, scores_as_json};

use super::model::{ModelFlags, SplitFlag, TaskFlags, warn_of_damage};
use super::ranks::RankFlags;
use super::terminal::{ConsoleListener, Terminal, print, say, table};

const EXAMPLES: &str = "\
Examples:
  gantrain eval runs/quickstart                  SWD, which needs no download
  gantrain eval quickstart.toml                  the same before training, to compare with
  gantrain eval runs/faces --metrics fid,kid,precision,recall --count 50000
  gantrain eval runs/faces --metrics fd_dinov2 --step best
  gantrain eval runs/facades --metrics psnr,ssim,lpips --split test
  gantrain eval runs/flowers --metrics fid,lpips --protocol few-shot
  gantrain eval --real photos/ --fake fakes/ --metrics fid";

fn metrics() -> [PossibleValue; 9] {
    ["swd", "fid", "kid", "fd_dinov2", "precision", "recall", "lpips", "psnr", "ssim"]
        .map(|name| PossibleValue::new(name).aliases((name == "fd_dinov2").then_some("fd-dinov2")))
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(mut_arg("config", |config| config.required(false).required_unless_present_any(["real", "fake"])))]
pub struct Arguments {
    /// What to measure [default: `eval.metrics`, which is swd]
    #[arg(long, alias = "metric", value_name = "LIST", value_delimiter = ',', ignore_case = true, value_parser = metrics())]
    metrics: Vec<String>,

    /// How many generated images to compare with as many real ones [default: `eval.count`, which is 2048; all of a split or folder]
    #[arg(long, value_name = "N")]
    count: Option<u32>,

    /// Which images are compared; few-shot is LoFGAN's, on unseen classes [default: `eval.protocol`, which is pooled]
    #[arg(long, value_parser = ["pooled", "few-shot"])]
    protocol: Option<String>,

    #[command(flatten)]
    split: SplitFlag,

    /// Compare the images in this folder or zip with those of --fake, with no run
    #[arg(long, value_name = "DIR", requires = "fake", conflicts_with_all = ["config", "step", "split", "data", "reverse", "tag"])]
    real: Option<PathBuf>,

    /// The generated images, for --real
    #[arg(long, value_name = "DIR", requires = "real")]
    fake: Option<PathBuf>,

    /// The weights for FID and KID [default: from the cache, or else downloaded]
    #[arg(long, value_name = "FILE")]
    inception: Option<PathBuf>,

    /// DINOv2, by its name on the Hugging Face hub or as a folder [default: `eval.dinov2`, which is facebook/dinov2-large]
    #[arg(long, value_name = "MODEL")]
    dinov2: Option<String>,

    /// The features for precision and recall [default: `eval.features`, which is inception]
    #[arg(long, value_parser = ["inception", "dinov2"])]
    features: Option<String>,

    /// Also write each image's Inception or DINOv2 features there, as .npy files
    #[arg(long, value_name = "DIR")]
    save_features: Option<PathBuf>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    task: TaskFlags,

    #[command(flatten)]
    source: ModelFlags,

    #[command(flatten)]
    pub ranks: RankFlags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    match arguments.real.as_deref().zip(arguments.fake.as_deref()) {
        Some((real, fake)) => arguments.of_folders([real, fake]),
        None => arguments.of_run(),
    }
}

impl Arguments {
    fn overrides(&self) -> Vec<Override> {
        let names = self.metrics.iter().map(|name| name.to_lowercase().replace('-', "_"));
        let names = Vec::from_iter(names);
        let metrics = (!names.is_empty())
            .then(|| Override::from_value("--metrics".to_owned(), "eval.metrics", names.into()));
        let takes_all = (self.real.is_some() || self.split.split.is_some())
            && self.source.setup.keys_set().all(|key| key != "eval.count");
        let count = self.count.or(takes_all.then_some(MOST_IMAGES as u32)).map(|count| {
            Override::from_value(format!("--count {count}"), "eval.count", count.into())
        });
        let inception = self.inception.as_ref().map(|file| file.to_string_lossy().into_owned());
        let texts = [
            ("--inception", "eval.inception_weights", &inception),
            ("--dinov2", "eval.dinov2", &self.dinov2),
            ("--features", "eval.features", &self.features),
            ("--protocol", "eval.protocol", &self.protocol),
        ];
        let texts =
            texts.map(|(flag, key, text)| Some(Override::from_flag(flag, key, text.as_ref()?)));
        [metrics, count].into_iter().chain(texts).flatten().collect()
    }

    /// A flag that would change nothing is a mistake.
    fn check(&self, settings: &Eval, kind: Option<&DatasetKind>) -> Result<()> {
        check_metrics(settings, kind)?;
        let problem = if self.inception.is_some() && !settings.needs(Features::Inception) {
            "only FID and KID use --inception, and precision and recall by default; add --metrics fid,kid"
        } else if self.dinov2.is_some() && !settings.needs(Features::Dinov2) {
            "these metrics do not use --dinov2; add --metrics fd_dinov2, or --features dinov2 for precision and recall"
        } else if self.features.is_some() && !settings.has_precision_or_recall() {
            "only precision and recall use --features; add --metrics precision,recall"
        } else if self.protocol.as_ref().is_some_and(|own| *own != settings.protocol.to_string()) {
            "LoFGAN's test split is the few-shot protocol; leave out --protocol or --split"
        } else if self.count.is_some() && settings.protocol == Protocol::FewShot {
            "the few-shot protocol counts by class; leave out --count, and set `eval.per_class`"
        } else {
            return self
                .save_features
                .iter()
                .try_for_each(|folder| prepare_for_features(folder, settings));
        };
        Err(bad_input!("{problem}"))
    }

    fn of_run(&self) -> Result<()> {
        let mut model = self.source.open(&self.overrides(), false)?;
        self.split.apply(&mut model.experiment)?;
        self.check(&model.experiment.config.eval, Some(&model.experiment.recipe.dataset_kind()))?;
        let (settings, device) = (&model.experiment.config.eval, &model.device);
        let mut loader = model.loader()?;
        let weights = &MetricWeights::find(settings, device, &mut say)?;
        let scores = model.with_pipeline(EVAL, &self.task.clone().into(), weights, |pipeline| {
            let terminal = Terminal::new();
            let on_progress = &terminal.on_progress("evaluating".to_owned());
            Evaluation {
                settings,
                weights,
                features_folder: self.save_features.as_deref(),
                device,
                on_progress,
            }
            .of_generator(pipeline, &mut loader)
        })?;
        warn_of_damage(Some(&mut loader), device)?;
        self.show(&scores, Some(scores.step), device)?;
        match model.trained.run.as_ref().filter(|_| device.rank().is_leader()) {
            Some(_) if self.source.setup.overrides_anything() => say(
                "These scores are not added to the run's, since --data or --set changed what is compared.",
            ),
            // Only warn: the scores are printed already, and someone else's run may be read-only.
            Some(run) => record_scores(run, &scores)
                .unwrap_or_else(|error| say(&format!("WARNING: {error:#}"))),
            None => {}
        }
        Ok(())
    }

    fn of_folders(&self, paths: [&Path; 2]) -> Result<()> {
        let setup = &self.source.setup;
        let mut document = setup.overrides_alone(&self.overrides())?;
        let settings = &Eval::read(&mut document)?;
        let fit = document.section("fit", Fit::default())?;
        let range = document.get("data.range", None)?;
        let channels = document.get("model.channels", 3)?;
        let is_allowed = (1..=MOST_BANDS).contains(&channels);
        document.require("model.channels", is_allowed, format!("from 1 to {MOST_BANDS}"))?;
        document.reject_unknown_keys()?;
        settings.validate(&document)?;
        let options = DataOptions { range, ..DataOptions::default() };
        gantrain_config::validate_data(&options, &document)?;
        self.check(settings, None)?;

        let device = &setup.open_without_config(&fit)?;
        let range = Ranges::default().with_stated(&options, &DatasetKind::Single).of_part(0);
        let [real, fake] =
            paths.map(|path| ImageFolder::open(path, (channels, range), device, &say));
        let folders = [&real?, &fake?];
        let weights = &MetricWeights::find(settings, device, &mut say)?;
        let executor = &mut Executor::fitting(&device.alone(), &fit);
        let state = &State {
            weights: weights.load(device, executor.room_for_state())?,
            ..State::default()
        };
        let (listener, stage) = (&mut ConsoleListener, "the folders".to_owned());
        let runner = &mut Runner { executor, listener, stage, state, step: 0, memory_only: false };
        let terminal = Terminal::new();
        let on_progress = &terminal.on_progress("evaluating".to_owned());
        let scores = Evaluation {
            settings,
            weights,
            features_folder: self.save_features.as_deref(),
            device,
            on_progress,
        }
        .of_folders(runner, folders);
        drop(terminal);
        self.show(&scores.map_err(DoesNotFit::without_training)?, None, device)
    }

    fn show(&self, scores: &Scores, step: Option<u64>, device: &Device) -> Result<()> {
        if device.rank().is_leader() {
            print(&if self.json { scores_as_json(scores)? } else { describe(scores, step) });
        }
        Ok(())
    }
}

fn prepare_for_features(folder: &Path, settings: &Eval) -> Result<()> {
    let used =
        [Features::Inception, Features::Dinov2].into_iter().filter(|&own| settings.needs(own));
    let files = Vec::from_iter(used.flat_map(|features| feature_files(folder, features)));
    match files.iter().find(|file| file.exists()) {
        _ if files.is_empty() => Err(bad_input!(
            "these metrics have no features to save; add --metrics fid or fd_dinov2"
        )),
        Some(file) => Err(bad_input!(
            "{} would be overwritten; remove it, or choose another folder with --save-features",
            file.display()
        )),
        None => prepare_folder(folder),
    }
}

fn describe(scores: &Scores, step: Option<u64>) -> String {
    let levels = scores.swd_levels.iter().rev().map(|(side, own)| format!("{own:.2} at {side} px"));
    let levels = format!("  (×1000; {})", Vec::from_iter(levels).join(", "));
    let mut rows = Vec::from_iter(scores.named().map(|(metric, score)| {
        let detail = if metric == Metric::Swd { &levels } else { "" };
        (metric.to_string(), format!("{}{detail}", metric.show(score)))
    }));
    let mut methods = Vec::from_iter(scores.named().map(|(metric, _)| scores.method(metric)));
    methods.dedup();
    if let Some(step) = step {
        let Scores { generated, real, pairs, size, .. } = scores;
        let kind = if scores.held_out { "held-out" } else { "training" };
        let [generated, real] = [generated, real].map(|count| count.max(pairs));
        let from =
            format!("{generated} pictures at step {step} ({size}), against {real} {kind} images");
        rows.push(("from".to_owned(), from));
    }
    rows.extend(methods.into_iter().map(|method| ("method".to_owned(), method)));
    rows.extend(scores.weights.iter().map(|(name, used)| (name.clone(), used.source.clone())));
    table(&Vec::from_iter(rows.into_iter().map(|(label, text)| vec![label, text])))
}
