//! `gantrain CONFIG`: trains, or resumes.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::setup::Setup;
use super::terminal::{Terminal, say, summarise};
use crate::device::Halt;
use crate::error::bad_input;
use crate::train::{Diverged, Options, Session};

#[derive(clap::Args)]
pub struct Arguments {
    /// On running out of memory, change how the step is computed and try again
    #[arg(long)]
    auto_fit: bool,

    /// The run folder [default: runs/<config name>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// Stop after step N, with a checkpoint; schedules are unchanged
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,

    /// Start from the plans in another run's fit.toml
    #[arg(long, value_name = "FILE")]
    fit: Option<PathBuf>,

    #[command(flatten)]
    setup: Setup,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (experiment, device) = arguments.setup.open()?;
    let out = arguments.out.map_or_else(|| default_folder(&arguments.setup.config()), Ok)?;
    let options = Options {
        out,
        auto_fit: arguments.auto_fit,
        last_step: arguments.steps,
        fit_file: arguments.fit,
    };
    let mut terminal = Terminal::new();
    let (summary, result) = Session::start(&experiment, options, device, &mut terminal)?.run();
    drop(terminal);
    let stopped = result.as_ref().is_err_and(|error| error.downcast_ref() == Some(&Halt::Stopped));
    if result.is_ok() || stopped {
        say(&summarise(&summary, stopped));
    } else if let Some(checkpoint) = summary.checkpoint
        && !result.as_ref().is_err_and(anyhow::Error::is::<Diverged>)
    {
        say(&format!(
            "The run so far is saved in {}, and resumes from there.",
            checkpoint.display()
        ));
    }
    result
}

fn default_folder(config: &Path) -> Result<PathBuf> {
    let name = config.file_stem().ok_or_else(|| {
        bad_input!("{} has no name to give the run; pass --out", config.display())
    })?;
    Ok(Path::new("runs").join(name))
}
