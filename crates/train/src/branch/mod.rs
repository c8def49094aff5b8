//! Starts a run from another's checkpoint.
//!
//! The branch gets a first checkpoint of its own, made from the parent's. From then on it resumes
//! like any run, and needs the parent no more.

mod pinned;
mod record;
mod tensors;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Document, Override};
use gantrain_data::{Dataset, Fingerprint};
use gantrain_device::Device;
use gantrain_fit::{Deviation, FitFile};
use gantrain_host::Rank;
use gantrain_host::error::{BadInput, bad_input};
use gantrain_host::files::{real_path, resolved_path};
use gantrain_recipe::{Experiment, SchedulePoint};

pub use record::{Change, Parent};

use crate::checkpoint::choice::StepChoice;
use crate::checkpoint::identity::{check_config, differences};
use crate::checkpoint::loaded_model::open_checkpoint;
use crate::checkpoint::manifest::CheckpointInfo;
use crate::checkpoint::progress::Progress;
use crate::checkpoint::reader::{OpenCheckpoint, newest_info};
use crate::checkpoint::store::{self, Checkpoints, OPTIMIZER, READ_IMAGES, WEIGHTS, is_checkpoint};
use crate::folder::{CHECKPOINTS, CONFIG, FIT, METRICS, RunFolder};
use crate::run::start::CHECKED_AT_RESUME;

const INHERITED: &str = "the parent was not exact";

/// What `--from` and its flags ask for.
#[derive(Clone, Debug)]
pub struct Branch {
    /// A run folder, or one checkpoint.
    pub source: PathBuf,
    pub step: Option<StepChoice>,
    pub reset_optimizer: bool,
    pub reset_schedule: bool,
}

/// A branch whose parent's files are open, and whose networks fit them.
pub(crate) struct OpenBranch<'b> {
    branch: &'b Branch,
    experiment: &'b Experiment,
    run: Option<PathBuf>,
    checkpoint: OpenCheckpoint,
    before: Experiment,
}

impl Branch {
    /// Fails if training in `out` would write to the parent.
    pub fn check_place(&self, out: &Path) -> Result<()> {
        let source = resolved_path(&self.source);
        let run =
            source.ancestors().nth(2).filter(|run| is_checkpoint(&source) && crate::is_run(run));
        if resolved_path(out).starts_with(run.unwrap_or(&source)) {
            return Err(bad_input!(
                "a branch never writes to its parent, so it cannot train in {}; give it a folder of its own with --out",
                out.display()
            ));
        }
        Ok(())
    }

    /// The run whose settings stand in for those that a config took from its initial weights.
    pub fn run_to_follow(&self, out: &Path) -> PathBuf {
        if crate::has_checkpoint(out) { out } else { &self.source }.to_owned()
    }

    /// Takes the step at which one of these runs has branched, since the parent may have gone on.
    pub fn follow<'r>(&mut self, runs: impl Iterator<Item = &'r Path>) {
        let mut parents = runs.filter_map(|run| newest_info(run)?.parent);
        let parent = parents.find(|parent| parent.answers(self) && !is_checkpoint(&self.source));
        self.step = parent.map(|parent| StepChoice::Number(parent.step)).or(self.step);
    }

    /// Checks the branch, and fixes the step of one that has yet to start. Returns whether it has.
    pub fn pin(&mut self, experiment: &Experiment, out: &Path) -> Result<bool> {
        let step = self.open(experiment, out)?.map(|open| StepChoice::Number(open.step()));
        self.step = step.filter(|_| !is_checkpoint(&self.source)).or(self.step);
        Ok(step.is_some())
    }

    /// Keeps the pinned checkpoint until the branch in `out` has started.
    pub fn hold_for(&self, out: &Path) {
        if let Some(StepChoice::Number(step)) = self.step
            && !has_stepped(out)
            && let Ok((_, checkpoint)) = open_checkpoint(&self.source, self.step)
        {
            pinned::hold(&checkpoint.folder, (&self.source, step), out);
        }
    }

    fn open_parent(&self, out: &Path) -> Result<(Option<PathBuf>, OpenCheckpoint)> {
        open_checkpoint(&self.source, self.step).or_else(|error| {
            let Some(StepChoice::Number(step)) = self.step else { return Err(error) };
            let held = pinned::find((&self.source, step), out).ok_or(error)?;
            Ok((Some(self.source.clone()), OpenCheckpoint::open(&|| Ok(held.clone()))?))
        })
    }

    /// `None` if `out` holds this branch already. Nothing is changed.
    pub(crate) fn open<'b>(
        &'b self,
        experiment: &'b Experiment,
        out: &Path,
    ) -> Result<Option<OpenBranch<'b>>> {
        self.check_place(out)?;
        let info = newest_info(out);
        let is_same = |parent: &Parent| {
            let saved = store::list(&out.join(CHECKPOINTS)).unwrap_or_default();
            parent.answers(self) && check_config(out, &saved, experiment).is_ok()
        };
        // A branch that has taken no step has nothing to lose, and may begin again in another way.
        let begins_again = !has_stepped(out)
            && info
                .as_ref()
                .is_none_or(|info| info.parent.as_ref().is_some_and(|own| !is_same(own)));
        if !begins_again {
            return match info.and_then(|info| info.parent) {
                Some(parent) if parent.answers(self) => Ok(None),
                other => Err(bad_input!(
                    "{} already holds {}. Start the new branch in another folder with --out, or leave out --from to resume. Nothing was changed.",
                    out.display(),
                    other.map_or("a run of its own".to_owned(), |own| format!("a branch of {own}"))
                )),
            };
        }
        if self.source.is_file() {
            return Err(bad_input!(
                "--from takes a run folder or a checkpoint, and {} is a file. To start from a file of weights, set `train.initial_weights`",
                self.source.display()
            ));
        }
        let (run, checkpoint) = self.open_parent(out)?;
        let before = read(experiment, &checkpoint, &[])?;
        let branch = OpenBranch { branch: self, experiment, run, checkpoint, before };
        branch.check_shapes().map(|()| Some(branch))
    }
}

impl OpenBranch<'_> {
    fn folder(&self) -> &Path {
        &self.checkpoint.folder
    }

    fn step(&self) -> u64 {
        self.checkpoint.manifest.info.progress.step_reached()
    }

    pub(crate) fn data(&self) -> &Fingerprint {
        &self.checkpoint.manifest.info.data
    }

    /// A network that grows has other layers at each stage, so only those that both have must agree.
    fn check_shapes(&self) -> Result<()> {
        let [before, now] = [&self.before, self.experiment].map(|own| {
            let stages = own.recipe.stage_starts(1).into_iter();
            let stages = stages.map(|start| own.recipe.stage(SchedulePoint::after(start, 1)));
            let params = stages.flat_map(|stage| stage.spec().params);
            BTreeMap::from_iter(params.map(|param| (param.name.to_string(), param)))
        });
        let grows = [&self.before, self.experiment].iter().any(|own| own.recipe.grows());
        let misfit = before.keys().chain(now.keys()).find_map(|name| {
            let found = [before.get(name), now.get(name)];
            match found.map(|param| param.map(|own| &own.shape)).into() {
                _ if found.iter().flatten().all(|param| param.is_buffer) => None,
                (Some(old), Some(new)) => {
                    (old != new).then(|| format!("`{name}` is {old:?} there, and {new:?} here"))
                }
                _ if grows => None,
                (old, _) => {
                    Some(format!("only {} has `{name}`", old.map_or("the config", |_| "it")))
                }
            }
        });
        let changes = differences(&self.before, self.experiment);
        let has_recipe = changes.iter().any(|change| change.key == "recipe");
        let Some(misfit) = has_recipe.then(|| "it is another recipe's".to_owned()).or(misfit)
        else {
            return Ok(());
        };
        let is_cause = |key: &str| key == "recipe" || (!has_recipe && key.starts_with("model."));
        let has_cause = changes.iter().any(|change| is_cause(&change.key));
        let causes = changes.iter().filter(|change| !has_cause || is_cause(&change.key));
        Err(bad_input!(
            "{} does not fit this config's networks: {misfit}.{}\nA branch keeps the networks' shapes. Restore these settings, or leave out --from to start afresh.",
            self.folder().display(),
            String::from_iter(causes.map(|change| format!("\n  {change}")))
        ))
    }

    /// Works out the branch's first checkpoint. On the parent's data, it also takes that one's ranges.
    pub(crate) fn first_info(
        &self,
        dataset: &mut Dataset,
        last_step: Option<u64>,
        device: &Device,
    ) -> Result<CheckpointInfo> {
        let Self { branch, experiment, checkpoint, .. } = self;
        let info = &checkpoint.manifest.info;
        checkpoint.contents(WEIGHTS)?;
        (!branch.reset_optimizer).then(|| checkpoint.contents(OPTIMIZER)).transpose()?;
        let mut changes = differences(&self.before, experiment);
        if dataset.fingerprint().matches(&info.data) && self.has_same_pixels(device)? {
            let (options, kind) =
                (&experiment.config.data_options, experiment.recipe.dataset_kind());
            dataset.use_ranges(info.data.ranges.with_stated(options, &kind));
        } else {
            changes.push(Change::of_data(
                [&self.before, experiment],
                [&info.data, &dataset.fingerprint()],
            ));
        }
        let data = dataset.fingerprint();
        let mut parent = Parent::new(self.name(), self.step(), branch, changes);
        let (progress, deviations) = match parent.is_continuation() {
            true => (info.progress.clone(), info.deviations.clone()),
            false => {
                let progress = self.place(&data)?;
                let inherited = info.deviations.iter().map(|own| inherited(own, progress.step));
                let deviations = inherited.collect();
                (progress, deviations)
            }
        };
        let recipe = &experiment.recipe;
        let [from, to] =
            [(&self.before, &info.progress), (experiment, &progress)].map(|(own, at)| {
                let at = SchedulePoint::new(at.schedule_images, at.step, data.images as u64);
                Some(own.recipe.stage(at).name()).filter(|_| recipe.grows())
            });
        parent.changes.extend((from != to).then(|| Change { key: "stage".to_owned(), from, to }));
        if let Some(last) = last_step.filter(|&last| last <= progress.step) {
            return Err(bad_input!(
                "the branch starts after step {}, so --steps {last} leaves it nothing to train; steps count on from the parent's",
                progress.step
            ));
        }
        if progress.next_update == 0
            && progress.step.is_multiple_of(recipe.schedule_period())
            && progress.images >= recipe.total_images(data.images as u64)
        {
            return Err(bad_input!(
                "the schedule has ended by step {} of {}, so the branch would have nothing to train. Lengthen {}, choose an earlier step with @STEP, or pass --reset-schedule",
                self.step(),
                branch.source.display(),
                recipe.length_key().map_or("`[schedule]`".to_owned(), |key| format!("`{key}`"))
            ));
        }
        Ok(CheckpointInfo { progress, data, deviations, parent: Some(parent) })
    }

    /// Checks some of the images that the parent has read, as a resume does.
    fn has_same_pixels(&self, device: &Device) -> Result<bool> {
        let Ok(file) = File::open(self.folder().join(READ_IMAGES)) else { return Ok(true) };
        // The branch's own data set must start with no image noted.
        let dataset = self.experiment.dataset(device).ok();
        let Some(dataset) = dataset.filter(|own| own.fingerprint().matches(self.data())) else {
            return Ok(true);
        };
        let images = dataset.track_reads(Rank::ALONE, device)?;
        images.read(&mut BufReader::new(file))?;
        match images.check_again(CHECKED_AT_RESUME, device) {
            Err(error) if error.is::<BadInput>() => Ok(false),
            checked => checked.map(|()| true),
        }
    }

    fn name(&self) -> String {
        let path = self.run.as_deref().unwrap_or(self.folder());
        real_path(path).unwrap_or_else(|_| resolved_path(path)).display().to_string()
    }

    /// Where a branch that changes something starts. An unfinished step is taken again. A schedule
    /// that counts steps or epochs keeps its place, though those now have more or fewer images.
    fn place(&self, data: &Fingerprint) -> Result<Progress> {
        if self.branch.reset_schedule {
            return Ok(Progress::default());
        }
        let CheckpointInfo { progress, data: old_data, .. } = &self.checkpoint.manifest.info;
        let key = "train.batch_size";
        let batch = self.experiment.setting(key).cloned();
        let batch = Vec::from_iter(batch.map(|own| Override::from_value(String::new(), key, own)));
        let resized = read(self.experiment, &self.checkpoint, &batch);
        let new = resized.as_ref().unwrap_or(&self.before).recipe.total_images(data.images as u64);
        let old = self.before.recipe.total_images(old_data.images as u64);
        let scaled = |images: u64| (u128::from(images) * u128::from(new) / u128::from(old)) as u64;
        Ok(Progress {
            step: progress.step,
            images: scaled(progress.images),
            schedule_images: scaled(progress.schedule_images),
            seconds: progress.seconds,
            ..Progress::default()
        })
    }

    /// Writes the first checkpoint, and the parent's plans to start from.
    pub(crate) fn write(
        &self,
        info: CheckpointInfo,
        checkpoints: &Checkpoints,
        folder: &RunFolder,
        device: &Device,
    ) -> Result<()> {
        if let Some(plans) = self.run.as_ref().and_then(|run| FitFile::read(&run.join(FIT)).ok()) {
            let is_same = info.parent.as_ref().is_some_and(Parent::is_continuation);
            let plans = if is_same { plans } else { plans.untried() };
            folder.write_text(FIT, &plans.deviating(&info.deviations).to_toml()?)?;
        }
        let Progress { schedule_images, step, .. } = info.progress;
        let at = SchedulePoint::new(schedule_images, step, info.data.images as u64);
        let stage = self.experiment.recipe.stage(at);
        let spec = stage.spec();
        let copy = tensors::Copy {
            parent: &self.checkpoint,
            spec: &spec,
            batch_size: stage.request().batch_size,
            device,
        };
        let first = checkpoints
            .add(info.progress.step_reached(), &|partial| copy.write(partial, info.clone()))?;
        let mut stale = store::list(&folder.path(CHECKPOINTS))?;
        stale.retain(|own| store::step_at(own) != store::step_at(&first));
        checkpoints.remove(&stale)
    }

    /// Lets go of the parent. On Windows and NFS, a folder cannot be removed while its files are open.
    pub(crate) fn close(self, out: &Path) {
        drop(self);
        pinned::release(out);
    }
}

pub(crate) fn has_stepped(run: &Path) -> bool {
    run.join(METRICS).metadata().is_ok_and(|file| file.len() > 0)
        || store::saved_steps(run).len() > 1
}

fn read(like: &Experiment, checkpoint: &OpenCheckpoint, with: &[Override]) -> Result<Experiment> {
    let document = Document::parse(&checkpoint.folder.join(CONFIG), &checkpoint.config, with)?;
    Experiment::read(&like.registry, document)
}

/// A deviation as a mark that stays, but as no remedy that is in force.
fn inherited(deviation: &Deviation, first_step: u64) -> Deviation {
    let change = match deviation.change.starts_with(INHERITED) {
        true => deviation.change.clone(),
        false => format!("{INHERITED} ({})", deviation.change),
    };
    let (step, stage) = (deviation.step.min(first_step), deviation.stage.clone());
    Deviation { step, stage, remedy: None, change, batch_size: None }
}
