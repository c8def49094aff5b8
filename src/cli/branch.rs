//! The flags that start a run from another's checkpoint.

use std::path::PathBuf;

use anyhow::Result;
use gantrain_train::{Branch, StepChoice};

#[derive(clap::Args)]
pub struct BranchFlags {
    /// Start a new run from another's checkpoint: its newest, or that of @STEP or @best
    #[arg(long, value_name = "RUN[@STEP]")]
    from: Option<PathBuf>,

    /// With --from, start Adam afresh
    #[arg(long, requires = "from", alias = "reset-optimiser")]
    reset_optimizer: bool,

    /// With --from, start the schedule, the data order and the step count from the beginning
    #[arg(long, requires = "from")]
    reset_schedule: bool,
}

impl BranchFlags {
    pub fn branch(&self) -> Result<Option<Branch>> {
        let Self { reset_optimizer, reset_schedule, .. } = *self;
        let split = self.from.as_deref().map(StepChoice::split).transpose()?;
        Ok(split.map(|(source, step)| Branch { source, step, reset_optimizer, reset_schedule }))
    }
}

/// The flags for another process, which may have another working folder.
pub fn flags_for(
    Branch { source, step, reset_optimizer, reset_schedule }: &Branch,
) -> Result<Vec<String>> {
    let step = step.map_or(String::new(), |step| format!("@{step}"));
    let source = PathBuf::from_iter(std::path::absolute(source)?.components());
    let resets = [(reset_optimizer, "--reset-optimizer"), (reset_schedule, "--reset-schedule")];
    let resets = resets.into_iter().filter(|own| *own.0).map(|own| own.1.to_owned());
    Ok(["--from".to_owned(), format!("{}{step}", source.display())]
        .into_iter()
        .chain(resets)
        .collect())
}
