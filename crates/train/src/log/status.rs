//! A run's status, read from its folder.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_cluster::{WorkerStatus, slurm};
use gantrain_fit::{Deviation, FitFile};
use gantrain_host::error::bad_input;
use gantrain_host::files::starts_with;
use gantrain_recipe::{Experiment, Registry};
use serde::Serialize;
use serde_json::Value;

use super::logger::has_saved;
use crate::branch::Parent;
use crate::checkpoint::choice::runs_beside;
use crate::checkpoint::identity::describe_data;
use crate::checkpoint::reader::newest_info;
use crate::folder::{CONFIG, CONFIG_HEADING, EVENTS, FIT, LOCK, METRICS, is_in_use};

const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct RunStatus {
    format: u32,
    pub run: String,
    #[serde(skip)]
    pub path: PathBuf,
    /// `new`, `queued`, `running`, `stopped`, `killed`, `failed` or `finished`.
    pub state: &'static str,
    /// Why it stopped or failed.
    pub cause: Option<String>,
    pub step: u64,
    pub images: u64,
    /// The share of the run's total images seen so far, from 0 to 1.
    pub progress: Option<f64>,
    pub recoveries: usize,
    pub restarts: usize,
    pub exact: bool,
    pub deviations: Vec<Deviation>,
    pub slurm_job: Option<String>,
    /// The training data, in words.
    #[serde(skip)]
    pub data: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
}

impl RunStatus {
    /// The status of a run, or of each run in a folder of them.
    pub fn read_all(path: &Path, registry: &Registry) -> Result<Vec<Self>> {
        let runs = if is_run(path) { vec![path.to_owned()] } else { runs_in(path) };
        match runs.is_empty() {
            true => Err(bad_input!(
                "{} is not a gantrain run, or a folder of runs; {}",
                path.display(),
                runs_beside(path)
            )),
            false => runs.iter().map(|run| Self::read(run, registry)).collect(),
        }
    }

    pub fn read(run: &Path, registry: &Registry) -> Result<Self> {
        let mut recoveries = 0;
        let mut restarts = 0;
        let mut epoch = None;
        let mut ending = None;
        for event in json_lines(&run.join(EVENTS)) {
            match event["event"].as_str().unwrap_or_default() {
                "remedy" => recoveries += 1,
                "restart" => restarts += 1,
                "start" | "resume" => {
                    (epoch, ending) = (event["epoch"].as_u64().or(epoch), Some(Value::Null))
                }
                "finish" | "stop" => ending = Some(event),
                _ => {}
            }
        }
        let job = slurm::JobRecord::read(run);
        let logged = json_lines(&run.join(METRICS)).last().unwrap_or_default();
        let state = match &ending {
            _ if is_in_use(run) => "running",
            Some(event) if event["event"] == "finish" => "finished",
            _ if job.as_ref().is_some_and(slurm::JobRecord::is_queued) => "queued",
            None => "new",
            Some(Value::Null) => "killed",
            Some(event) if event["failed"] == true => "failed",
            Some(_) => "stopped",
        };
        // Checkpoints say whether a run is exact. `fit.toml` has a copy, for when they are gone.
        let info = newest_info(run);
        let data = info.as_ref().map(|own| describe_data(&own.data));
        let saved = info.as_ref().map(|own| own.progress.clone()).unwrap_or_default();
        let (deviations, parent) = info.map(|own| (own.deviations, own.parent)).unzip();
        let deviations = deviations.or_else(|| match has_saved(run) {
            true => FitFile::read(&run.join(FIT)).ok().map(|record| record.deviations),
            false => Some(Vec::new()),
        });
        let images = logged["images"].as_u64().unwrap_or(saved.images);
        let in_flight = WorkerStatus::read(run)
            .filter(|_| state == "running")
            .map_or(0, |worker_status| worker_status.step);
        let total = Experiment::open(registry, &run.join(CONFIG), &[])
            .ok()
            .map(|experiment| experiment.recipe.total_images(epoch.unwrap_or(1)));
        Ok(Self {
            format: FORMAT,
            run: run.display().to_string(),
            path: run.to_owned(),
            state,
            cause: ending.and_then(|event| Some(event["cause"].as_str()?.to_owned())),
            step: logged["step"].as_u64().unwrap_or(saved.step).max(in_flight.saturating_sub(1)),
            images,
            progress: total.map(|total| (images as f64 / total as f64).min(1.0)),
            recoveries,
            restarts,
            exact: deviations.as_ref().is_some_and(Vec::is_empty),
            deviations: deviations.unwrap_or_default(),
            slurm_job: job.map(|job| job.id),
            data,
            parent: parent.flatten(),
        })
    }
}

/// The runs in a folder and in its sweeps' folders, by name.
pub fn runs_in(folder: &Path) -> Vec<PathBuf> {
    let inside =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|own| own.path());
    let all = inside(folder).flat_map(|path| inside(&path).chain([path]));
    let mut runs = Vec::from_iter(all.filter(|path| is_run(path)));
    runs.sort();
    runs
}

pub fn is_run(path: &Path) -> bool {
    let has_our_config = starts_with(&path.join(CONFIG), CONFIG_HEADING.trim_end());
    (has_our_config && path.join(FIT).exists())
        || (path.join(EVENTS).exists() && path.join(LOCK).exists())
        || slurm::JobRecord::read(path).is_some()
}

/// Parses a JSON Lines file, skipping damaged lines.
pub fn json_lines(path: &Path) -> impl Iterator<Item = Value> + use<> {
    let mut reader = File::open(path).ok().map(BufReader::new);
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        gantrain_host::files::read_line(reader.as_mut()?, &mut line).ok()?.then_some(line)
    });
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}
