//! `gantrain CONFIG`: trains, or resumes.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use gantrain_cluster::WorkerExit;
use gantrain_cluster::slurm::Job;
use gantrain_cluster::supervisor::{self, Ending};
use gantrain_config::Sweep;
use gantrain_device::DeviceError;
use gantrain_host::error::bad_input;
use gantrain_host::os::{Stopper, Watch};
use gantrain_train::{
    Diverged, GIVEN_FIT, Options, StepChoice, Trainer, has_checkpoint, is_run, newest_step,
    note_failure,
};

use super::branch::BranchFlags;
use super::ranks::{self, RankFlags, Role};
use super::setup::Setup;
use super::terminal::{Terminal, quoted, say, summarize};
use super::{BAD_INPUT, DOES_NOT_FIT, FAILED, STOPPED, sweep};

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

    /// Resume although the data has changed, which marks the run as not exact
    #[arg(long)]
    allow_changed_data: bool,

    #[command(flatten)]
    branch: BranchFlags,

    /// A run for each value, one after another, in folders under --out; repeat it for every combination
    #[arg(long, value_name = "KEY=A,B,C")]
    sweep: Vec<Sweep>,

    #[command(flatten)]
    setup: Setup,

    #[command(flatten)]
    ranks: RankFlags,

    /// Set for the workers of a sweep, with the step that all its runs branch from
    #[arg(long, hide = true, requires = "sweep")]
    sweep_index: Option<usize>,
    #[arg(long, hide = true, requires = "sweep")]
    sweep_from: Option<StepChoice>,
    #[arg(long, hide = true, requires = "sweep")]
    sweep_config: Option<PathBuf>,

    /// Set by the script of `gantrain submit`, with the two below
    #[arg(long, hide = true)]
    job_script: Option<PathBuf>,
    #[arg(long, hide = true, default_value_t = 0)]
    follow_ups: u16,
    #[arg(long, hide = true)]
    after_job: Option<String>,
}

/// Returns the exit code.
pub fn run(mut arguments: Arguments) -> Result<u8> {
    let mut out = arguments.setup.folder(arguments.out.clone())?;
    arguments.branch.branch()?.iter().try_for_each(|branch| branch.check_place(&out))?;
    if let Some((index, config)) = arguments.sweep_index.zip(arguments.sweep_config.clone()) {
        let run = sweep::runs(&arguments.sweep, &out)?.into_iter().nth(index);
        out = run.ok_or_else(|| bad_input!("the sweep has no run {index}"))?.0;
        arguments.setup.use_resolved(config);
    }
    let count = match arguments.ranks.role()? {
        Role::Worker(worker_args) => {
            let worker_exit = worker_args.worker_exit.clone();
            let is_unattended = arguments.job_script.is_some() || worker_exit.is_some();
            let note = |error: &anyhow::Error| {
                if is_unattended && error.downcast_ref() != Some(&DeviceError::Stopped) {
                    note_failure(&out, &format!("{error:#}"));
                }
            };
            return ranks::work(&worker_args, || train(arguments, out.clone(), worker_exit), &note);
        }
        Role::Monitor(_) if !arguments.sweep.is_empty() && arguments.sweep_index.is_none() => {
            return Err(bad_input!(
                "--sweep starts each run's ranks itself; leave out the launcher, and pass --ranks"
            ));
        }
        Role::Monitor(launch) => {
            return ranks::monitor(&launch, &|ending| {
                let code = conclude(ending, arguments.auto_fit, &out);
                if launch.index == 0 {
                    leave_report(&out, code);
                }
                code
            });
        }
        Role::Supervisor(count) => count,
    };
    match arguments.sweep.is_empty() {
        true => supervise(&arguments, &out, count, &[], &mut Watch::new()?),
        false => run_sweep(&arguments, &out, count),
    }
}

/// A run that fails does not hold up the rest. The exit code is that of the first that did.
fn run_sweep(arguments: &Arguments, out: &Path, ranks: usize) -> Result<u8> {
    let runs = sweep::runs(&arguments.sweep, out)?;
    if is_run(out) && !runs.iter().any(|(run, _)| is_run(run)) {
        return Err(bad_input!(
            "{} holds a run, and a sweep needs a folder for its own; choose one with --out",
            out.display()
        ));
    }
    let mut branch = arguments.branch.branch()?;
    branch.iter_mut().for_each(|branch| branch.follow(runs.iter().map(|(run, _)| &**run)));
    // The user may edit the config long before the last run starts.
    let frozen = tempfile::tempdir()?;
    let config_of = |index: usize| frozen.path().join(format!("{index}.toml"));
    for (index, (run, changes)) in runs.iter().enumerate() {
        let experiment = sweep::check(&arguments.setup, run, changes, branch.as_mut())?;
        sweep::check_data_exists(&experiment)?;
        std::fs::write(config_of(index), toml::to_string(&experiment.resolved)?)?;
    }
    branch.iter().for_each(|branch| runs.iter().for_each(|(run, _)| branch.hold_for(run)));
    let pinned = branch.and_then(|branch| branch.step).map(|step| format!("--sweep-from={step}"));
    let mut watch = Watch::new()?;
    let mut failures = Vec::new();
    for (index, (run, _)) in runs.iter().enumerate() {
        say(&format!("run {} of {}: {}", index + 1, runs.len(), run.display()));
        let own = [
            format!("--sweep-index={index}"),
            format!("--sweep-config={}", config_of(index).display()),
        ];
        let flags = Vec::from_iter(pinned.clone().into_iter().chain(own));
        let code = supervise(arguments, run, ranks, &flags, &mut watch)?;
        watch.poll();
        if code == STOPPED || watch.stopped_by().is_some() {
            say("The sweep is stopped. Run the same command to resume.");
            return Ok(if code == 0 { STOPPED } else { code });
        }
        failures.extend((code != 0).then_some((run, code)));
    }
    failures
        .iter()
        .for_each(|(run, code)| say(&format!("{} ended with exit code {code}", run.display())));
    say(&format!("Compare the runs with: gantrain compare {}", quoted(out)));
    Ok(failures.first().map_or(0, |failure| failure.1))
}

/// Trains one run in workers that get these `flags` too.
fn supervise(
    arguments: &Arguments,
    out: &Path,
    ranks: usize,
    flags: &[String],
    watch: &mut Watch,
) -> Result<u8> {
    let mut job = match &arguments.job_script {
        Some(script) => match Job::begin(
            out,
            script,
            arguments.follow_ups,
            arguments.after_job.as_deref(),
            &say,
        )? {
            None => return Ok(0),
            job => job,
        },
        None => None,
    };
    let saved = newest_step(out);
    let ending = supervisor::supervise(out, ranks, flags, &|| newest_step(out), &say, watch)?;
    let stopped_by = watch.stopped_by();
    let was_stopped = matches!(ending, Ending::Exited(STOPPED) | Ending::Unsaved);
    let code = conclude(ending, arguments.auto_fit, out);
    match &mut job {
        Some(job) if was_stopped && stopped_by == Some(Stopper::TimeLimit) => {
            say("the time limit is near, so the job goes back in the queue");
            job.requeue(newest_step(out) > saved)?
        }
        Some(job) if !was_stopped || stopped_by == Some(Stopper::User) => {
            job.dismiss_follow_up().unwrap_or_else(|error| say(&format!("WARNING: {error:#}")))
        }
        // Only the follow-up job can tell a time-out from a cancellation.
        _ => {}
    }
    if !was_stopped {
        leave_report(out, code);
    }
    Ok(code)
}

/// Exit 75 promises a checkpoint.
fn stopped(out: &Path) -> u8 {
    if has_checkpoint(out) {
        return STOPPED;
    }
    say("error: the run was stopped before its first step, so there is no checkpoint");
    FAILED
}

/// Writes the report, once the worker has freed its memory. After a signal there is no time for it,
/// and bad input has changed nothing.
fn leave_report(run: &Path, code: u8) {
    if ![STOPPED, BAD_INPUT].contains(&code) {
        super::report::after_training(run, code == 0);
    }
}

fn conclude(ending: Ending, auto_fit: bool, out: &Path) -> u8 {
    let (message, is_for_memory) = match ending {
        Ending::Exited(STOPPED) => return stopped(out),
        Ending::Exited(code) => return code,
        Ending::Unsaved => {
            ("the worker was asked to stop, and died before it had saved".to_owned(), false)
        }
        Ending::OutOfCpuTime(seconds, has_saved) => {
            let message = format!(
                "the worker used up its {seconds} s of processor time. Raise `ulimit -t`, or train on a compute node"
            );
            if has_saved {
                say(&message);
                return stopped(out);
            }
            (message, false)
        }
        Ending::GaveUp(message, is_for_memory) => (message, is_for_memory),
    };
    let advice = match (is_for_memory, auto_fit) {
        (true, true) => {
            "If memory is why, give the job more, or say how much there is with --memory. "
        }
        (true, false) => "If memory is why, run again with --auto-fit. ",
        (false, _) => "",
    };
    note_failure(out, &message);
    let saved = match newest_step(out) {
        0 => "Nothing was saved".to_owned(),
        step => format!("{} resumes from step {step}", out.display()),
    };
    say(&format!("error: {message}. {advice}{saved}."));
    if is_for_memory { DOES_NOT_FIT } else { FAILED }
}

fn train(mut arguments: Arguments, out: PathBuf, worker_exit: Option<WorkerExit>) -> Result<()> {
    let same_device =
        worker_exit.as_ref().and_then(|worker_exit| worker_exit.device.as_ref()?.parse().ok());
    if let Some(device) = same_device {
        arguments.setup.continue_run(&out, device);
        arguments.fit = arguments.fit.map(|_| out.join(GIVEN_FIT));
    }
    let mut branch = arguments.branch.branch()?;
    branch.iter_mut().for_each(|branch| branch.step = arguments.sweep_from.or(branch.step));
    arguments.setup.run = Some(branch.as_ref().map_or(out.clone(), |own| own.run_to_follow(&out)));
    // After a restart, what the user gave is known to be sound.
    let (experiment, device) = arguments
        .setup
        .open()
        .map_err(|error| if same_device.is_some() { anyhow!("{error:#}") } else { error })?;
    let options = Options {
        out,
        auto_fit: arguments.auto_fit,
        last_step: arguments.steps,
        fit_file: arguments.fit,
        allows_changed_data: arguments.allow_changed_data,
        branch,
        worker_exit: worker_exit.filter(|worker_exit| worker_exit.had_started),
    };
    let mut terminal = Terminal::new();
    let (summary, result) = Trainer::start(&experiment, options, device, &mut terminal)?.run();
    drop(terminal);
    let stopped =
        result.as_ref().is_err_and(|error| error.downcast_ref() == Some(&DeviceError::Stopped));
    if result.is_ok() || stopped {
        say(&summarize(&summary, stopped));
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
