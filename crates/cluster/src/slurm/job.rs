//! What the supervisor does about the Slurm job that it runs in.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{JobRecord, ask, sbatch, state_of};
use crate::WorkerStatus;

const MOST_IDLE_REQUEUES: u32 = 3;
const RESUMED_STATES: [&str; 6] =
    ["FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT", "PREEMPTED"];

pub struct Job {
    run: PathBuf,
    job_record: JobRecord,
}

impl Job {
    /// Submits the job that resumes the run if this one is killed. `None` means that this is such
    /// a job, and that there is nothing for it to do.
    pub fn begin(
        run: &Path,
        script: &Path,
        follow_ups: u16,
        after: Option<&str>,
        say: &dyn Fn(&str),
    ) -> Result<Option<Self>> {
        let variable = |name| std::env::var(name).ok();
        let task = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"));
        // The last task shares its plain id with the whole array.
        let Some(id) = task
            .as_ref()
            .map(|(array, task)| format!("{array}_{task}"))
            .or(variable("SLURM_JOB_ID"))
        else {
            return Ok(Some(Self { run: run.into(), job_record: JobRecord::default() }));
        };
        let earlier = JobRecord::read(run);
        let is_requeued = earlier.as_ref().is_some_and(|job_record| job_record.id == id);
        if let Some(before) = after.filter(|_| !is_requeued) {
            let state = state_of(before);
            // If Slurm has forgotten, a cancelled worker had time to end by itself.
            let was_killed = state.as_deref().map_or_else(
                || WorkerStatus::read(run).is_some_and(|worker_status| !worker_status.ended),
                |state| RESUMED_STATES.contains(&state),
            );
            let state = state.unwrap_or("unknown".to_owned());
            if !was_killed || earlier.as_ref().is_some_and(|job_record| job_record.id != before) {
                say(&format!("job {before} ended as {state}, and is not resumed"));
                return Ok(None);
            }
            say(&format!("job {before} ended as {state}, so this job resumes the run"));
        }
        let mut job_record =
            earlier.filter(|_| is_requeued).unwrap_or_else(|| JobRecord::new(id.clone()));
        if let Some(left) = follow_ups.checked_sub(1).filter(|_| job_record.follow_up.is_none()) {
            let mut options = vec![
                format!("--dependency=afternotok:{id}"),
                "--kill-on-invalid-dep=yes".to_owned(),
            ];
            options.extend(task.iter().map(|(_, task)| format!("--array={task}")));
            match sbatch(&options, script, &[left.to_string(), id]) {
                Ok(next) => {
                    job_record.follow_up =
                        Some(task.map_or(next.clone(), |(_, task)| format!("{next}_{task}")))
                }
                Err(error) => say(&format!(
                    "WARNING: nothing will resume the run if Slurm kills this job: {error:#}"
                )),
            }
        }
        job_record.write(run)?;
        Ok(Some(Self { run: run.into(), job_record }))
    }

    /// Cancels the follow-up job, once the run has finished or failed in a way that would repeat.
    pub fn dismiss_follow_up(&mut self) -> Result<()> {
        let Some(id) = self.job_record.follow_up.take() else { return Ok(()) };
        ask("scancel", &[&id])?;
        self.job_record.write(&self.run)
    }

    /// Requeues this job. Slurm then ends this process, so everything must already be saved.
    pub fn requeue(&mut self, has_progressed: bool) -> Result<()> {
        self.job_record.idle_requeues =
            if has_progressed { 0 } else { self.job_record.idle_requeues + 1 };
        if self.job_record.idle_requeues >= MOST_IDLE_REQUEUES {
            self.dismiss_follow_up()?;
            bail!(
                "giving up: {MOST_IDLE_REQUEUES} jobs in a row ran out of time before a step was done. Raise `cluster.time`"
            );
        }
        self.job_record.write(&self.run)?;
        ask("scontrol", &["requeue", &self.job_record.id]).map(drop)
    }
}
