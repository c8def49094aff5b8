//! What several run folders say, side by side.

mod page;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{Config, Metric};
use gantrain_host::error::bad_input;
use gantrain_recipe::Experiment;
use gantrain_train::{CONFIG, RunStatus, ScoreSeries, StepChoice, best_step, flatten, saved_steps};

use crate::report::RunHistory;

/// These are no part of the experiment, and still change the scores.
const SHOWN: [&str; 3] = ["data.path", "sample.", "train.tf32"];

pub struct Comparison {
    runs: Vec<Run>,
    /// The keys whose values differ.
    keys: Vec<String>,
    /// Each metric, once for each way in which it was measured.
    columns: Vec<(Metric, String)>,
}

struct Run {
    path: PathBuf,
    /// The step that was asked for.
    chosen: Option<u64>,
    status: RunStatus,
    settings: BTreeMap<String, toml::Value>,
    history: RunHistory,
    /// Only those that have the chosen step, or else the metric's latest.
    series: Vec<ScoreSeries>,
}

/// A step and its score.
type Scored = (u64, f64);

impl Comparison {
    pub fn read(paths: &[PathBuf], step: Option<StepChoice>) -> Result<Self> {
        let mut runs = Vec::new();
        for path in paths {
            let (path, appended) = StepChoice::split(path)?;
            for status in RunStatus::read_all(&path, crate::registry())? {
                runs.push(Run::read(status, appended.or(step))?);
            }
        }
        // Scores on other data do not compare.
        if BTreeSet::from_iter(runs.iter().filter_map(|run| run.status.data.as_ref())).len() > 1 {
            for Run { status, series, .. } in &mut runs {
                let data = status.data.as_deref().unwrap_or("unknown data");
                series.iter_mut().for_each(|own| own.method += &format!(", of runs on {data}"));
            }
        }
        let all_keys = BTreeSet::from_iter(runs.iter().flat_map(|run| run.settings.keys()));
        let values = |key: &str| Vec::from_iter(runs.iter().map(|run| run.settings.get(key)));
        let differs = |key: &str| values(key).windows(2).any(|pair| pair[0] != pair[1]);
        // Most keys of one recipe mean nothing to another.
        let is_shown = |key: &&String| {
            (!Config::is_incidental(key) || SHOWN.iter().any(|start| key.starts_with(start)))
                && differs(key)
                && !(differs("recipe") && values(key).contains(&None))
        };
        let keys = all_keys.into_iter().filter(is_shown).cloned().collect();
        let series = runs.iter().flat_map(|run| &run.series);
        let columns = BTreeSet::from_iter(series.map(|own| (own.metric, own.method.clone())));
        Ok(Self { keys, columns: columns.into_iter().collect(), runs })
    }

    /// The metric's name, with a number if it was measured in several ways.
    fn heading(&self, column: &(Metric, String)) -> String {
        let namesakes = Vec::from_iter(self.columns.iter().filter(|own| own.0 == column.0));
        match namesakes.iter().position(|own| *own == column) {
            Some(index) if namesakes.len() > 1 => format!("{} ({})", column.0, index + 1),
            _ => column.0.to_string(),
        }
    }

    /// For each column of scores: how it was measured, and which checkpoint has the best.
    pub fn notes(&self) -> Vec<String> {
        let note = |column: &(Metric, String)| {
            let series = || self.runs.iter().filter_map(|run| Some((run, run.series_for(column)?)));
            let is_higher = series().any(|(_, series)| series.is_higher_better());
            let kept = series().filter_map(|(run, series)| {
                let saved = saved_steps(&run.path);
                let (step, score) = series.best_of(&|step| saved.contains(&step))?;
                Some((if is_higher { -score } else { score }, format!("{}@{step}", run.status.run)))
            });
            let best = kept.min_by(|a, b| a.0.total_cmp(&b.0));
            format!(
                "{}: {}. {} is better.{}",
                self.heading(column),
                column.1,
                if is_higher { "Higher" } else { "Lower" },
                best.map_or(String::new(), |(_, name)| format!(
                    " The best checkpoint that is kept is {name}"
                ))
            )
        };
        let inexact = self.runs.iter().flat_map(|run| {
            run.status
                .deviations
                .iter()
                .map(|own| format!("{} is not exact: {own}", run.status.run))
        });
        self.columns.iter().map(note).chain(inexact).collect()
    }
}

impl Run {
    fn read(status: RunStatus, choice: Option<StepChoice>) -> Result<Self> {
        let path = status.path.clone();
        let mut series = ScoreSeries::read_all(&path);
        let chosen = match choice {
            Some(StepChoice::Best) => Some(best_step(&path)?.0),
            Some(StepChoice::Number(step)) => {
                let scored = series.iter().flat_map(|own| own.by_step.keys().copied());
                let steps = BTreeSet::from_iter(scored.chain(saved_steps(&path)));
                if !steps.contains(&step) {
                    return Err(bad_input!(
                        "{} has no checkpoint or score at step {step}; choose from {}",
                        status.run,
                        Vec::from_iter(steps.iter().map(u64::to_string)).join(", ")
                    ));
                }
                Some(step)
            }
            None => None,
        };
        // A network that grows has a series for each size, and only the last is wanted.
        let last_step = |own: &ScoreSeries| own.by_step.keys().next_back().copied();
        let latest =
            series.iter().max_by_key(|own| last_step(own)).map(|own| own.line.size.clone());
        series.retain(|own| match chosen {
            Some(step) => own.by_step.contains_key(&step),
            None => Some(&own.line.size) == latest.as_ref(),
        });
        let history = RunHistory::read(&path, chosen.unwrap_or(u64::MAX));
        Ok(Self { settings: settings(&path), history, path, chosen, status, series })
    }

    fn name(&self) -> String {
        self.chosen.map_or(self.status.run.clone(), |step| format!("{}@{step}", self.status.run))
    }

    /// What a branch started afresh.
    fn resets(&self) -> Option<String> {
        let parent = self.status.parent.as_ref()?;
        let all = [(parent.reset_optimizer, "optimizer"), (parent.reset_schedule, "schedule")];
        let resets = Vec::from_iter(all.into_iter().filter(|own| own.0).map(|own| own.1));
        (!resets.is_empty()).then(|| resets.join("+"))
    }

    fn step(&self) -> u64 {
        self.chosen.unwrap_or(self.status.step)
    }

    fn series_for(&self, (metric, method): &(Metric, String)) -> Option<&ScoreSeries> {
        self.series.iter().find(|own| own.metric == *metric && own.method == *method)
    }

    /// The score at the chosen or latest step, and the best of all.
    fn scores(&self, column: &(Metric, String)) -> Option<[Scored; 2]> {
        let series = self.series_for(column)?;
        let (&step, &score) =
            series.by_step.range(..=self.chosen.unwrap_or(u64::MAX)).next_back()?;
        Some([(step, score), series.best_of(&|_| true)?])
    }
}

/// With the defaults of keys that are newer than the run, unless this program lacks its recipe.
fn settings(run: &Path) -> BTreeMap<String, toml::Value> {
    let config = run.join(CONFIG);
    let table = Experiment::open(crate::registry(), &config, &[]).map(|own| own.resolved).ok();
    let table = table.or_else(|| gantrain_host::files::read_small_text(&config).ok()?.parse().ok());
    flatten(&table.unwrap_or_default())
        .into_iter()
        .map(|(key, value)| (key, value.clone()))
        .collect()
}
