//! Opens a run, new or resumed. Nothing in its folder changes until every check has passed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use gantrain_cluster::{CrashAnalysis, Heartbeat, WorkerExit};
use gantrain_config::Fit;
use gantrain_data::{Dataset, DatasetKind, Fingerprint, ReadImages};
use gantrain_device::Device;
use gantrain_engine::State;
use gantrain_eval::MetricWeights;
use gantrain_fit::{Deviation, Executor, FitFile, FitPolicy};
use gantrain_host::error::{BadInput, bad_input};
use gantrain_host::random::RngKey;
use gantrain_recipe::{Experiment, SchedulePoint};
use gantrain_weights::InitialWeights;

use crate::branch::{Branch, has_stepped};
use crate::checkpoint::identity;
use crate::checkpoint::progress::Progress;
use crate::checkpoint::store::{self, Checkpoints, READ_IMAGES, Restored};
use crate::folder::{
    CHECKPOINTS, CONFIG, CONFIG_HEADING, EVENTS, FIT, GIVEN_FIT, METRICS, RunFolder,
};
use crate::log::event::Event;
use crate::log::logger::{Display, RunLogger, has_saved};
use crate::log::status::json_lines;
use crate::run::preflight::{FEWEST_STEPS, StageSpan};
use crate::run::ranks;
use crate::run::trainer::{Logging, Saving, Start, Trainer};

/// How many of the images that a run has read are checked when it resumes. Training checks the rest.
pub(crate) const CHECKED_AT_RESUME: usize = 64;

#[derive(Clone)]
pub struct Options {
    pub out: PathBuf,
    pub auto_fit: bool,
    pub last_step: Option<u64>,
    pub fit_file: Option<PathBuf>,
    pub allows_changed_data: bool,
    pub branch: Option<Branch>,
    /// How the supervisor saw the last worker end.
    pub worker_exit: Option<WorkerExit>,
}

impl<'s> Trainer<'s> {
    pub fn start(
        experiment: &'s Experiment,
        options: Options,
        device: Device,
        display: &'s mut dyn Display,
    ) -> Result<Self> {
        let Experiment { config, recipe, resolved, .. } = experiment;
        let rank = device.rank();
        let imported = import_record(options.fit_file.as_deref(), &config.fit)?;
        let Options { out, auto_fit, last_step, allows_changed_data, .. } = &options;
        let command = (out, auto_fit, last_step, allows_changed_data, &imported.deviations);
        ranks::check_commands(experiment, &command, &device)?;
        let metric_weights =
            MetricWeights::for_training(experiment, &device, &mut |line| display.line(line))?;
        let open_branch =
            || options.branch.as_ref().map_or(Ok(None), |own| own.open(experiment, out));
        let branch = if rank.is_leader() { open_branch()? } else { None };
        // A layout that is now refused as unclear stays good for a run that has trained on it.
        let mut dataset = experiment.dataset(&device).or_else(|error| {
            let has_run = store::has_checkpoint(out) || options.branch.is_some();
            has_run.then(|| experiment.earlier_datasets(&device).next()).flatten().ok_or(error)
        })?;
        if let Some(branch) = &branch {
            dataset = as_found_before(dataset, branch.data(), experiment, &device);
        }
        gantrain_eval::check_for_training(experiment, &dataset)?;
        gantrain_eval::doubt_about_best(experiment, &device).inspect(|line| display.line(line));
        let first_info =
            branch.as_ref().map(|own| own.first_info(&mut dataset, *last_step, &device));
        let first_info = first_info.transpose()?;

        let config_text = format!("{CONFIG_HEADING}{}", toml::to_string(resolved)?);
        let checkpoints = Checkpoints::new(options.out.join(CHECKPOINTS), config_text.clone());
        let folder = open_folder(out, &checkpoints, &device, &|folder| {
            let new = branch.as_ref().zip(first_info.clone());
            let Some((branch, info)) = new.filter(|_| !has_stepped(out)) else {
                return Ok(());
            };
            folder.write_text(CONFIG, &config_text)?;
            branch.write(info, &checkpoints, folder, &device)
        })?;
        branch.into_iter().for_each(|own| own.close(out));
        let has_trained = check_history(folder.root(), experiment)?;
        let worker_exit = options.worker_exit.as_ref();
        let crash_analysis =
            CrashAnalysis::analyze(folder.root(), worker_exit, options.auto_fit, &device);
        let has_record = has_trained && folder.path(FIT).exists();
        let record =
            if has_record { FitFile::read(&folder.path(FIT))? } else { FitFile::default() };
        let mut record = record.for_rank(rank);
        record.import_plans(imported.clone().for_rank(rank), device.limit().bytes);
        let policy = FitPolicy::new(options.auto_fit, &config.fit, &device);
        let need = device.occupied() + checkpoints.newest_bytes()?;
        record.sharded = policy.shards(&record, need, &device)?;
        let restored = device.retry_autotune(|| {
            checkpoints.restore(&device, policy.room_for_state(&record, &device), record.sharded)
        })?;
        if let Some(before) = restored.as_ref().map(|restored| &restored.info.data) {
            dataset = as_found_before(dataset, before, experiment, &device);
            dataset.use_ranges(before.ranges);
        }
        let data = dataset.fingerprint();
        let read_images = dataset.track_reads(rank, &device)?;
        let check = |restored| check_data(restored, &data, &read_images, &options, &device);
        let has_new_data = restored.as_ref().map(check).transpose()? == Some(true);
        let has_new_data = device.ranks().any("changed data", has_new_data)?;
        if has_new_data {
            read_images.forget();
        }
        let begun = restored.as_ref().map(|own| own.info.progress.clone()).unwrap_or_default();
        let steps_left = options.last_step.unwrap_or(u64::MAX).saturating_sub(begun.step);
        let spans = StageSpan::all_ahead(&**recipe, data.images as u64, begun.images, steps_left);
        ranks::check_batches(&**recipe, &spans, rank.count)?;
        let initial = restored.is_none().then(|| InitialWeights::open(experiment)).transpose()?;
        let load = |initial: &InitialWeights| {
            device
                .retry_autotune(|| {
                    initial.load(&|_| true, &device, policy.room_for_state(&record, &device))
                })
                .context("loading `train.initial_weights`")
        };
        let first_weights = initial.as_ref().map(load).transpose()?;
        // The checkpoint says which deviations its weights have been through.
        record.deviations =
            restored.as_ref().map(|restored| restored.info.deviations.clone()).unwrap_or_default();
        let saved_deviations = record.deviations.len();
        if let Some(Restored { info, .. }) = restored.as_ref().filter(|_| has_new_data) {
            let Progress { schedule_images, step, .. } = info.progress;
            let stage = recipe.stage(SchedulePoint::new(schedule_images, step, data.images as u64));
            record.deviations.push(Deviation::changed_data(step + 1, stage.name()));
        }
        let key = RngKey::new(config.train.seed);
        let about_data = dataset.describe();
        let loader = experiment.loader(dataset, &device)?;

        ranks::check_findings(&data, begun.position(), &device)?;
        if rank.is_leader() {
            folder.write_text(CONFIG, &config_text)?;
            if options.fit_file.is_some() {
                folder.write_text(GIVEN_FIT, &imported.to_toml()?)?;
            }
        }
        introduce(display, experiment, &data, &folder, &device);
        about_data.iter().for_each(|line| display.line(line));
        initial
            .into_iter()
            .flat_map(|initial| initial.describe())
            .for_each(|line| display.line(&line));
        if has_trained && restored.is_none() {
            display.line("the last run here ended before its first checkpoint, so this one starts from step 1");
        }
        record.deviations.iter().for_each(|deviation| {
            display.line(&format!("WARNING: this run is not exact: {deviation}"))
        });
        let mut logger = RunLogger::open(&folder, begun.step, device.ranks(), display)?;
        let last_checkpoint = restored.as_ref().map(|restored| restored.path.clone());
        crash_analysis.record()?;
        if let Some(diagnosis) = crash_analysis.diagnosis {
            let worker_status = diagnosis.worker_status;
            let restart = Event::Restart {
                cause: diagnosis.cause,
                pass: worker_status.pass,
                stage: worker_status.stage,
                resident_bytes: worker_status.resident_bytes,
                limit_bytes: worker_status.limit_bytes,
                tightened_to_bytes: diagnosis.tightened_to,
            };
            logger.event(worker_status.step, restart)?;
        }
        let parent = restored.as_ref().and_then(|restored| restored.info.parent.clone());
        let (mut state, progress) =
            begin(restored, &folder, &checkpoints, &mut logger, &data, &device)?;
        state.weights.extend(first_weights.into_iter().flatten());
        let heartbeat = Heartbeat::start(folder.root(), progress.step, &device)?;
        // A rank that has failed by now has no trainer to take part in saving with.
        device.ranks().barrier("start")?;

        Ok(Self {
            experiment,
            options,
            heartbeat,
            executor: Executor::new(device.clone(), policy, record, imported.deviations),
            device,
            key,
            data,
            read_images,
            loader,
            metric_weights: metric_weights.into(),
            parent,
            folder,
            state,
            start: Start {
                time: Instant::now(),
                first_step: progress.step + 1,
                seconds_before: progress.seconds,
            },
            saving: Saving {
                checkpoints,
                torn: false,
                saved_at: Instant::now(),
                saved_position: progress.position(),
                saved_deviations,
                saved_plans: None,
                last_checkpoint,
            },
            log: Logging {
                logger,
                unlogged: None,
                since_last_line: (0.0, 0.0),
                last_samples: None,
            },
            progress,
            prepared_stage: None,
            updates_until_stop: None,
            fewest_preflight_steps: FEWEST_STEPS,
        })
    }
}

/// The data as an earlier release found it, if only that has this fingerprint.
fn as_found_before(
    dataset: Dataset,
    before: &Fingerprint,
    experiment: &Experiment,
    device: &Device,
) -> Dataset {
    let is_same = |dataset: &Dataset| dataset.fingerprint().matches(before);
    match is_same(&dataset) {
        true => dataset,
        false => experiment.earlier_datasets(device).find(is_same).unwrap_or(dataset),
    }
}

/// The leader locks, tidies and prepares the folder before any other rank reads it.
fn open_folder(
    root: &Path,
    checkpoints: &Checkpoints,
    device: &Device,
    prepare: &dyn Fn(&RunFolder) -> Result<()>,
) -> Result<RunFolder> {
    let is_leader = device.rank().is_leader();
    let folder = if is_leader { RunFolder::open(root)? } else { RunFolder::unlocked(root) };
    if is_leader {
        checkpoints.tidy().and_then(|()| prepare(&folder))?;
    }
    device.ranks().patiently(|| device.ranks().barrier("folder"))?;
    Ok(folder)
}

/// Whether the data has changed since the checkpoint, which is an error unless the user allows it.
fn check_data(
    restored: &Restored,
    data: &Fingerprint,
    read_images: &ReadImages,
    options: &Options,
    device: &Device,
) -> Result<bool> {
    let checked = identity::check_data(&options.out, &restored.info.data, data).and_then(|()| {
        let path = restored.path.join(READ_IMAGES);
        if path.exists() {
            File::open(&path)
                .and_then(|file| read_images.read(&mut BufReader::new(file)))
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        let most = if options.allows_changed_data { usize::MAX } else { CHECKED_AT_RESUME };
        read_images.check_again(most, device)
    });
    match checked {
        Err(error) if options.allows_changed_data && error.is::<BadInput>() => Ok(true),
        checked => checked.map(|()| false),
    }
}

/// Fails if the folder's contents would stop this experiment from training there. It changes
/// nothing.
pub fn check_folder(root: &Path, experiment: &Experiment, is_new_branch: bool) -> Result<()> {
    RunFolder::check_ours(root)?;
    if !(is_new_branch || check_history(root, experiment)?) {
        InitialWeights::open(experiment)?;
    }
    Ok(())
}

/// Whether the folder holds any training. If not it has nothing to lose, and its config may change.
pub(crate) fn check_history(root: &Path, experiment: &Experiment) -> Result<bool> {
    let saved = store::list(&root.join(CHECKPOINTS))?;
    if saved.is_empty() && has_saved(root) {
        return Err(bad_input!(
            "the checkpoints of {} are gone, and starting again would overwrite its logs. Put them back, or choose another folder with --out",
            root.display()
        ));
    }
    let has_trained =
        !saved.is_empty() || fs::metadata(root.join(METRICS)).is_ok_and(|file| file.len() > 0);
    if has_trained {
        identity::check_config(root, &saved, experiment)?;
    }
    Ok(has_trained)
}

pub(crate) fn import_record(file: Option<&Path>, fit: &Fit) -> Result<FitFile> {
    let Some(path) = file else { return Ok(FitFile::default()) };
    let mut record = FitFile::read(path)?;
    record.deviations.retain(|deviation| deviation.remedy.is_some());
    for deviation in &record.deviations {
        if let Some(remedy) = deviation.remedy.filter(|remedy| !fit.remedies.contains(remedy)) {
            return Err(bad_input!(
                "{} is not exact ({deviation}), and `fit.remedies` does not allow \"{remedy}\". Allow it, or leave out --fit and let --auto-fit find a plan",
                path.display()
            ));
        }
    }
    Ok(record)
}

fn introduce(
    display: &mut dyn Display,
    experiment: &Experiment,
    data: &Fingerprint,
    folder: &RunFolder,
    device: &Device,
) {
    let images = match experiment.recipe.dataset_kind() {
        _ if data.synthetic => "synthetic images".to_owned(),
        DatasetKind::Paired { .. } => format!("{} pairs", data.images),
        DatasetKind::Unpaired { .. } => format!("two domains of up to {} images", data.images),
        DatasetKind::Lists(_) => format!("{} listed images", data.images),
        _ => format!("{} images", data.images),
    };
    display.line(&format!(
        "{} on {images}, in {}",
        experiment.recipe.describe(),
        folder.root().display()
    ));
    let ranks = device.ranks();
    let hosts = BTreeSet::from_iter((0..ranks.rank().count).map(|rank| ranks.host(rank)));
    let among = match (ranks.rank().count, hosts.len()) {
        (1, _) => String::new(),
        (count, 1) => format!("{count} ranks, the first on "),
        (count, hosts) => format!("{count} ranks on {hosts} hosts, the first on "),
    };
    display.line(&format!("{among}{}; memory limit {}", device.describe(), device.limit()));
    if !folder.lockable {
        display.line("WARNING: this file system has no locks, so nothing keeps a second process out of the run folder");
    }
}

fn begin(
    restored: Option<Restored>,
    folder: &RunFolder,
    checkpoints: &Checkpoints,
    logger: &mut RunLogger,
    data: &Fingerprint,
    device: &Device,
) -> Result<(State, Progress)> {
    let limit_bytes = device.limit().bytes;
    let rank = device.rank();
    let ranks = (rank.count > 1).then_some(rank.count);
    let device = device.name();
    let (synthetic, epoch) = (data.synthetic, data.images);
    let start = Event::Start { device: device.clone(), limit_bytes, synthetic, epoch, ranks };
    let Some(Restored { path, state, info, damaged }) = restored else {
        return logger.event(0, start).map(|()| Default::default());
    };
    let step = info.progress.step;
    for (path, cause) in damaged.into_iter().filter(|_| rank.is_leader()) {
        let moved_to = checkpoints.set_aside(&path)?.display().to_string();
        logger.event(step, Event::DamagedCheckpoint { moved_to, cause: format!("{cause:#}") })?;
    }
    let has_started = || json_lines(&folder.path(EVENTS)).any(|own| own["event"] == "branch");
    match info.parent.filter(|_| !has_started()) {
        Some(parent) => {
            logger.event(step, start)?;
            logger.event(step, Event::Branch { parent })?;
        }
        None => {
            let checkpoint = path.display().to_string();
            logger.event(step, Event::Resume { device, limit_bytes, checkpoint, epoch, ranks })?;
        }
    }
    Ok((state, info.progress))
}
