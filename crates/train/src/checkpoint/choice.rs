//! Names one checkpoint of a run: by its step, as the best, or as the newest.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;
use gantrain_config::{Document, Eval};
use gantrain_host::error::bad_input;

use super::store::{self, step_at};
use crate::folder::{CHECKPOINTS, CONFIG};
use crate::log::scores::ScoreSeries;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepChoice {
    Number(u64),
    Best,
}

impl FromStr for StepChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.trim().trim_start_matches("step-").replace([',', '_'], "");
        match digits.parse() {
            _ if digits.eq_ignore_ascii_case("best") => Ok(Self::Best),
            number => number.map(Self::Number).map_err(|_| "write a step's number, or `best`"),
        }
    }
}

impl fmt::Display for StepChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(step) => step.fmt(f),
            Self::Best => f.write_str("best"),
        }
    }
}

impl StepChoice {
    /// Splits `RUN@STEP`. A path that exists is taken as it is.
    pub fn split(path: &Path) -> Result<(PathBuf, Option<Self>)> {
        let parts = path.to_str().filter(|_| !path.exists()).and_then(|text| text.rsplit_once('@'));
        match parts.map(|(run, step)| (Path::new(run), step.parse())) {
            Some((run, Ok(step))) => Ok((run.to_owned(), Some(step))),
            Some((run, Err(advice))) if run.is_dir() => {
                Err(bad_input!("{}: after the @, {advice}", path.display()))
            }
            _ => Ok((path.to_owned(), None)),
        }
    }
}

/// The `[eval]` table of a config that gantrain has written.
fn eval_settings(config: &Path) -> Result<Eval> {
    let mut document = Document::open(config, &[])?;
    let settings = Eval::read(&mut document)?;
    settings.validate(&document).map(|()| settings)
}

/// The step of the best checkpoint that the run has, and a line that says why it is that.
pub fn best_step(run: &Path) -> Result<(u64, String)> {
    let saved = store::saved_steps(run);
    let mut settings = eval_settings(&run.join(CONFIG))?;
    let all = ScoreSeries::read_all(run);
    // `gantrain eval --metrics` may have measured what the config does not name.
    if settings.best.is_none() && all.iter().all(|own| own.metric != settings.ranking()) {
        settings.best = all.first().map(|series| series.metric);
    }
    let ranking = ScoreSeries::ranking(run, &settings);
    let bests = |series: ScoreSeries| {
        Some((
            series.metric,
            series.best_of(&|step| saved.contains(&step))?,
            series.best_of(&|_| true)?,
        ))
    };
    match ranking.and_then(bests) {
        Some((metric, (step, score), (first, _))) if first == step => {
            Ok((step, format!("step {step} is the best by {metric}, with {}", metric.show(score))))
        }
        Some((metric, (step, score), (first, top))) => Ok((
            step,
            format!(
                "WARNING: step {first} had the best {metric}, {}, and has no checkpoint; taking step {step}, with {}. `eval.best` keeps the best",
                metric.show(top),
                metric.show(score)
            ),
        )),
        None => Err(bad_input!(
            "no checkpoint of {} has a score by {}, so none is the best. Train with `eval.every` and `eval.best`, score some with `gantrain eval --step N`, or choose from {}",
            run.display(),
            settings.ranking(),
            listed(&saved)
        )),
    }
}

/// The folder of the chosen checkpoint, or else of the newest.
pub fn choose(run: &Path, choice: Option<StepChoice>) -> Result<PathBuf> {
    let name = run.display();
    let saved = store::list(&run.join(CHECKPOINTS))?;
    let step = match choice {
        _ if saved.is_empty() && run.join(CONFIG).exists() => {
            return Err(bad_input!("{name} has no checkpoint yet; train it further first"));
        }
        _ if saved.is_empty() => {
            return Err(bad_input!(
                "{name} is not a run folder, a checkpoint or a config; {}",
                runs_beside(run)
            ));
        }
        Some(StepChoice::Best) => Some(best_step(run)?.0),
        Some(StepChoice::Number(step)) => Some(step),
        None => None,
    };
    let found = saved.iter().rfind(|folder| step.is_none() || step_at(folder) == step);
    found.cloned().ok_or_else(|| {
        let steps = store::saved_steps(run);
        let step = step.unwrap_or_default();
        bad_input!("{name} has no checkpoint at step {step}; choose from {}", listed(&steps))
    })
}

fn listed(steps: &[u64]) -> String {
    Vec::from_iter(steps.iter().map(u64::to_string)).join(", ")
}

/// Advice for a path that is no run: the runs in it, or else those next to it.
pub(crate) fn runs_beside(path: &Path) -> String {
    const MOST_NAMED: usize = 12;
    let folders = [Some(path), path.parent(), Some(Path::new("runs"))].into_iter().flatten();
    match folders.map(crate::log::status::runs_in).find(|runs| !runs.is_empty()) {
        Some(runs) => {
            let names = runs.iter().take(MOST_NAMED).map(|run| run.display().to_string());
            format!("the runs here include {}", Vec::from_iter(names).join(", "))
        }
        None => "give a folder such as runs/quickstart".to_owned(),
    }
}
