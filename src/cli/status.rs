//! `gantrain status`: a line for each run.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_train::RunStatus;

use super::terminal::{print, table};

const EXAMPLES: &str = "\
Examples:
  gantrain status runs
  gantrain status runs/quickstart --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Run folders, or folders that hold runs
    #[arg(value_name = "RUN", default_value = "runs")]
    runs: Vec<PathBuf>,

    /// Print one JSON object for each run, a line each
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { runs, json }: Arguments) -> Result<()> {
    let mut found = Vec::new();
    let mut first_error = None;
    for run in runs {
        match RunStatus::read_all(&run, crate::registry()) {
            Ok(statuses) => found.extend(statuses),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    if json {
        found
            .iter()
            .try_for_each(|status| serde_json::to_string(status).map(|line| print(&line)))?;
    } else if !found.is_empty() {
        let heading = ["run", "state", "step", "done", "recoveries", "restarts", "exact", ""]
            .map(String::from)
            .into();
        print(&table(&Vec::from_iter([heading].into_iter().chain(found.iter().map(row)))));
    }
    first_error.map_or(Ok(()), Err)
}

fn row(status: &RunStatus) -> Vec<String> {
    let cause = status
        .cause
        .as_deref()
        .filter(|_| status.state == "failed")
        .and_then(|cause| cause.lines().next())
        .map(String::from);
    let job = status
        .slurm_job
        .as_ref()
        .filter(|_| ["queued", "running"].contains(&status.state))
        .map(|id| format!("job {id}"));
    vec![
        status.run.clone(),
        status.state.to_owned(),
        status.step.to_string(),
        status.progress.map_or("-".to_owned(), |share| format!("{:.0}%", (100.0 * share).floor())),
        status.recoveries.to_string(),
        status.restarts.to_string(),
        if status.exact { "yes" } else { "NO" }.to_owned(),
        Vec::from_iter(
            job.into_iter().chain(cause).chain(status.deviations.iter().map(ToString::to_string)),
        )
        .join("; "),
    ]
}
