//! The runs of `--sweep`, which training takes one after another and `submit` as a job array.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gantrain_config::{DataPath, Override, Sweep};
use gantrain_host::error::bad_input;
use gantrain_recipe::Experiment;
use gantrain_train::{Branch, check_folder};

use super::setup::Setup;

const MOST_RUNS: usize = 1000;

/// Each run's folder and overrides. Without sweeps there is one, in `out` itself.
pub fn runs(sweeps: &[Sweep], out: &Path) -> Result<Vec<(PathBuf, Vec<Override>)>> {
    let place = |name: String| if name.is_empty() { out.to_owned() } else { out.join(name) };
    let runs = Sweep::combine(sweeps, MOST_RUNS)?.into_iter();
    Ok(runs.map(|(name, changes)| (place(name), changes)).collect())
}

/// A run's experiment, checked as far as that goes without reading its data. A branch that has yet
/// to start gets the step that it would take now.
pub fn check(
    setup: &Setup,
    run: &Path,
    changes: &[Override],
    branch: Option<&mut Branch>,
) -> Result<Experiment> {
    let source = branch.as_ref().map(|branch| branch.run_to_follow(run));
    let experiment = setup.experiment(Some(source.as_deref().unwrap_or(run)), changes)?;
    let is_new_branch = branch.map_or(Ok(false), |branch| branch.pin(&experiment, run))?;
    check_folder(run, &experiment, is_new_branch).map(|()| experiment)
}

pub fn check_data_exists(experiment: &Experiment) -> Result<()> {
    match &experiment.config.data {
        DataPath::Path(data) if !data.exists() => {
            Err(bad_input!("there is no data at {}; set `data.path` or --data", data.display()))
        }
        _ => Ok(()),
    }
}
