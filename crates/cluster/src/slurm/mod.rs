//! Submitting a run to Slurm, and carrying it from one job to the next.

mod job;
mod script;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

pub use job::Job;
pub use script::{JobCommand, Script};

use gantrain_host::error::bad_input;
use gantrain_host::files::write_text;

const JOB_RECORD: &str = "job.json";
const FORMAT: u32 = 1;

/// The latest job that a run was given to.
#[derive(Default, Serialize, Deserialize)]
pub struct JobRecord {
    format: u32,
    /// Slurm's job id, as `ARRAY_TASK` in a job array.
    pub id: String,
    /// The job that waits for this one to fail.
    follow_up: Option<String>,
    /// Requeues in a row that saved nothing new.
    idle_requeues: u32,
}

impl JobRecord {
    pub fn new(id: String) -> Self {
        Self { format: FORMAT, id, ..Self::default() }
    }

    pub fn read(run: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(run.join(JOB_RECORD)).ok()?)
            .ok()
            .filter(|job_record: &Self| job_record.format == FORMAT)
    }

    pub fn write(&self, run: &Path) -> Result<()> {
        fs::create_dir_all(run).with_context(|| format!("cannot create {}", run.display()))?;
        write_text(&run.join(JOB_RECORD), &serde_json::to_string_pretty(self)?)
    }

    /// Whether the job or its follow-up is pending or running.
    pub fn is_queued(&self) -> bool {
        let is_live = |id: &String| {
            state_of(id).is_some_and(|state| {
                ["PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "REQUEUED"]
                    .contains(&state.as_str())
            })
        };
        is_live(&self.id)
            || (self.follow_up.iter().any(is_live)
                && state_of(&self.id).as_deref() != Some("CANCELLED"))
    }
}

/// Submits the script and returns the job's id. On a refusal, the error has sbatch's message.
pub fn sbatch(options: &[String], script: &Path, arguments: &[String]) -> Result<String> {
    let output = gantrain_ranks::Launch::hide_from(&mut Command::new("sbatch"))
        .arg("--parsable")
        .args(options)
        .arg(script)
        .args(arguments)
        .stdin(Stdio::null())
        .output();
    let output = output.map_err(|error| bad_input!("cannot run sbatch: {error}. Submit from a login node of the cluster, or print the script with --dry-run"))?;
    let [answer, complaint] = [&output.stdout, &output.stderr]
        .map(|text| String::from_utf8_lossy(text).trim().to_owned());
    // A site may print other lines first, and the id may be followed by its cluster.
    match answer
        .lines()
        .last()
        .and_then(|line| line.split(';').next())
        .filter(|id| output.status.success() && id.parse::<u64>().is_ok())
    {
        Some(id) => Ok(id.to_owned()),
        None => Err(bad_input!(
            "sbatch refused the job; see the [cluster] table of the config.\n{complaint}{answer}"
        )),
    }
}

fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    if !output.status.success() {
        bail!(
            "{program} {}: {}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Asks squeue, then sacct: the first soon forgets a finished job, and not every site has the
/// second.
fn state_of(id: &str) -> Option<String> {
    let first_word =
        |answer: Result<String>| Some(answer.ok()?.split_whitespace().next()?.to_owned());
    first_word(ask("squeue", &["--noheader", "--states=all", "--format=%T", "--jobs", id])).or_else(
        || {
            first_word(ask(
                "sacct",
                &["--noheader", "--allocations", "--parsable2", "--format=State", "--jobs", id],
            ))
        },
    )
}
