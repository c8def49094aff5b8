//! A preflight without training, which forecasts a run's memory and time and writes its plans.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_device::{Device, Traffic};
use gantrain_eval::MetricWeights;
use gantrain_fit::SAMPLE;
use gantrain_fit::{Executor, FitFile, Listener};
use gantrain_host::random::RngKey;
use gantrain_recipe::Experiment;

use crate::folder::{CONFIG, CONFIG_HEADING, FIT, RunFolder};
use crate::run::preflight::{Preflight, Seconds, StageSpan};
use crate::run::ranks::check_batches;
use crate::run::start::check_history;

/// Where the plans go in a folder whose `fit.toml` belongs to its training.
const PLANNED_FIT: &str = "planned-fit.toml";

pub struct RunForecast {
    pub record: FitFile,
    pub fit_file: PathBuf,
    pub steps: u64,
    pub checkpoint_bytes: u64,
    /// An upper bound on the bytes offloaded at once.
    pub offloaded_bytes: u64,
    /// The stage that was really tried, and its times.
    pub timed: Option<(String, Seconds)>,
    pub total_seconds: Option<f64>,
    /// With several ranks, what each exchanges in a step of the last stage.
    pub traffic: Option<Traffic>,
}

/// Forecasts the run. Without `measures` it only dry-runs, and gives no times.
pub fn plan(
    experiment: &Experiment,
    out: &Path,
    last_step: Option<u64>,
    measures: bool,
    device: &Device,
    listener: &mut dyn Listener,
) -> Result<RunForecast> {
    let Experiment { config, recipe, resolved, .. } = experiment;
    let dataset = experiment.dataset(device)?;
    gantrain_eval::check_for_training(experiment, &dataset)?;
    let epoch = dataset.fingerprint().images as u64;
    let key = RngKey::new(config.train.seed);
    let folder = RunFolder::open(out)?;
    let has_trained = check_history(out, experiment)?;
    let mut loader = experiment.loader(dataset, device)?;

    let mut executor = Executor::fitting(device, &config.fit);
    let spans = StageSpan::all_ahead(&**recipe, epoch, 0, last_step.unwrap_or(u64::MAX));
    check_batches(&**recipe, &spans, device.rank().count)?;
    let metric_weights = MetricWeights::for_training(experiment, device, &mut |_| {})?;
    let mut preflight = Preflight {
        experiment,
        metric_weights: &metric_weights,
        loader: &mut loader,
        device,
        key,
        step: 1,
    };
    let (dry_executor, checkpoint_bytes) = preflight
        .dry_run(&executor, &spans, 0, 0)
        .map_err(|error| preflight.with_budget_advice(error, &executor, &spans, 0))?;
    let last = spans.last().filter(|_| device.rank().count > 1);
    let traffic = last.map(|&last| preflight.traffic(&dry_executor, last)).transpose()?;
    let mut record = dry_executor.record().clone();
    let steps = spans.iter().map(|span| span.steps).sum::<u64>();
    let offloaded_bytes = dry_executor.most_offloaded();
    let mut timed = None;
    let mut total_seconds = None;
    if let Some(&last) = spans.last().filter(|_| measures) {
        executor = dry_executor.fork(device.clone());
        let seconds = preflight.run_stage(&mut executor, listener, last, true)?;
        let sampling = seconds[SAMPLE];
        let step = seconds.values().sum::<f64>() - seconds[SAMPLE];
        let previews = 1 + steps.checked_div(config.train.sample_every).unwrap_or(0);
        // Earlier stages cost in proportion to their arithmetic.
        let full_steps = last.steps as f64 * recipe.work_until(last.end)
            / (recipe.work_until(last.end) - recipe.work_until(last.start));
        total_seconds = Some(full_steps * (step + sampling * previews as f64 / steps as f64));
        (record, timed) =
            (executor.record().clone(), Some((recipe.stage(last.position()).name(), seconds)));
    }

    if !has_trained {
        folder.write_text(CONFIG, &format!("{CONFIG_HEADING}{}", toml::to_string(resolved)?))?;
    }
    let name = if has_trained { PLANNED_FIT } else { FIT };
    folder.write_text(name, &record.to_toml()?)?;
    Ok(RunForecast {
        record,
        fit_file: folder.path(name),
        steps,
        checkpoint_bytes,
        offloaded_bytes,
        timed,
        total_seconds,
        traffic,
    })
}
