//! The error when nothing that is allowed fits, with what the user can do about it.

use std::fmt;

use gantrain_config::Remedy::{self, DropPenalty, Recompute, ShrinkBatch, Split};
use gantrain_device::{GPU_CONTEXT, Limit, LimitSource, Memory, Precision};
use gantrain_engine::{Offload, Plan};
use gantrain_host::size::{MIB, Size};

use super::executor::{Executor, Task};
use super::remedy::{Change, Search};

#[derive(Debug, thiserror::Error)]
pub struct DoesNotFit {
    problem: String,
    advice: Vec<String>,
    /// The parts of the advice that hold outside training too.
    remedy: Option<String>,
    more_memory: String,
    /// The line of advice that gives a figure, what was needed, and the limit.
    figure: Option<(usize, u64, Limit)>,
}

impl fmt::Display for DoesNotFit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.problem)?;
        self.advice.iter().try_for_each(|advice| write!(f, "\n  - {advice}"))
    }
}

impl DoesNotFit {
    pub fn advise(&mut self, advice: &str) {
        self.advice.push(advice.to_owned());
    }

    /// How much of this memory would have been enough, if a larger limit would help.
    pub fn needed(&self, memory: Memory) -> Option<u64> {
        self.figure.filter(|(.., limit)| limit.memory == memory).map(|(_, needed, _)| needed)
    }

    /// Replaces the figure by one that the rest of the run is known to fit.
    pub fn cover_schedule(&mut self, needed: u64) {
        if let Some((line, _, limit)) = self.figure {
            let advice = more_memory(needed, limit);
            self.advice[line] = format!("{advice}. That is enough for the whole schedule.");
        }
    }

    /// Takes the advice about training out of an error, if it is one of these.
    pub fn without_training(mut error: anyhow::Error) -> anyhow::Error {
        if let Some(own) = error.downcast_mut::<Self>() {
            own.figure = None;
            own.advice =
                own.remedy.take().into_iter().chain([format!("{}.", own.more_memory)]).collect();
        }
        error
    }

    /// The error for memory that no plan can reduce. It reads "`what` needs at least ...".
    pub fn outside_passes(what: &str, needed: u64, limit: Limit) -> Self {
        let size = Size(needed);
        let memory = limit.memory;
        if needed <= limit.bytes {
            let more_memory = after_refusal(memory).to_owned();
            return Self {
                problem: format!(
                    "out of memory: {what} was refused {memory} memory, although {size} should fit in the limit of {limit}"
                ),
                advice: vec![format!("{more_memory}.")],
                remedy: None,
                more_memory,
                figure: None,
            };
        }
        Self {
            problem: format!(
                "out of memory: {what} needs at least {size} of {memory} memory, and the limit is {limit}"
            ),
            advice: vec![format!(
                "{}. What follows needs more on top of that.",
                more_memory(needed, limit)
            )],
            remedy: None,
            more_memory: more_memory(needed, limit),
            figure: Some((0, needed, limit)),
        }
    }
}

impl Executor {
    /// `refused` says that the driver said no although the budget had room.
    pub(super) fn does_not_fit(
        &self,
        task: &Task,
        pass: &str,
        ceiling: u64,
        refused: bool,
    ) -> DoesNotFit {
        let &Task { stage, step, batch_size, .. } = task;
        let limit = self.device.limit();
        let best_for = |pass: &str, peak: u64| match self.policy.auto_fit {
            true => self.search(task, pass, ceiling, |search| {
                search.leanest(&self.policy.exact_remedies(), batch_size)
            }),
            false => (self.record.plan(stage, pass), peak),
        };
        let needs: Vec<_> = self
            .predict(task)
            .into_iter()
            .map(|(pass, peak)| (pass, best_for(pass, peak)))
            .collect();
        let (plan, needed) =
            needs.iter().find(|(name, _)| *name == pass).map(|(_, need)| *need).unwrap_or_default();
        let most = needs.iter().map(|(_, (_, needed))| *needed).fold(needed, u64::max);

        let verdict = if refused { "the device refused that, although" } else { "and" };
        let problem = format!(
            "out of memory in the {pass} pass at {stage}, step {step}: with {plan}, it needs {} of {} memory, {verdict} the limit is {limit}",
            Size(needed),
            limit.memory
        );
        let remedy = self.search(task, pass, ceiling, |search| self.remedy_advice(search));
        let mut advice = Vec::from_iter(remedy.clone());
        advice.extend(limit.largest_tensor.map(|largest| {
            format!(
                "One tensor on this device holds at most {}; a larger one counts as over the limit.",
                Size(largest)
            )
        }));
        let figure = (!refused).then_some((advice.len(), most, limit));
        if !refused {
            advice.push(format!(
                "{}. That covers this update; later ones may need more.",
                more_memory(most, limit)
            ));
        }
        advice.extend(self.precision_advice(task, pass, ceiling));
        advice.push(SMALLER_MODEL.to_owned());
        DoesNotFit { problem, advice, remedy, more_memory: more_memory(most, limit), figure }
    }

    fn precision_advice(&self, task: &Task, pass: &str, ceiling: u64) -> Option<String> {
        let device = self.device.in_bf16().filter(|_| self.device.precision() == Precision::F32)?;
        let fork = self.fork(device);
        let needed = match self.policy.auto_fit {
            true => fork.search(task, pass, ceiling, |search| {
                search.leanest(&self.policy.exact_remedies(), task.batch_size).1
            }),
            false => *fork.predict(task).get(pass)?,
        };
        (needed <= ceiling).then(|| format!("With `train.precision = \"bf16\"` this pass would need {}. That rounds activations, and is another experiment.", Size(needed)))
    }

    fn remedy_advice(&self, search: &Search) -> Option<String> {
        let allowed = &self.policy.remedies;
        let auto_fit = self.policy.auto_fit;
        if let Some(change) = search.choose(allowed).filter(|_| !auto_fit) {
            return Some(format!("Run again with --auto-fit. {}", outlook(change)));
        }
        let Some(change) = search.choose(&[
            Split,
            Recompute,
            Remedy::Offload,
            Remedy::Tile,
            ShrinkBatch,
            DropPenalty,
        ]) else {
            let least = Size(search.leanest(allowed, search.batch_size).1);
            return (!auto_fit).then(|| {
                format!("With --auto-fit it would need {least}, which is still too much.")
            });
        };
        let missing = remedies_in(change).into_iter().filter(|remedy| !allowed.contains(remedy));
        let missing =
            missing.map(|remedy| format!("\"{remedy}\"")).reduce(|a, b| format!("{a} and {b}"))?;
        let with_flag = if auto_fit { "" } else { "pass --auto-fit and " };
        let has_nowhere =
            remedies_in(change).iter().any(|own| matches!(own, Remedy::Offload | Remedy::Tile))
                && self.device.offload_target().is_none();
        let with_disk = if has_nowhere {
            ", and set `fit.scratch_dir` to a folder on a disk, since the temporary ones are in memory"
        } else {
            ""
        };
        Some(format!(
            "You can {with_flag}add {missing} to `fit.remedies`{with_disk}. {}",
            outlook(change)
        ))
    }
}

const SMALLER_MODEL: &str = "Or train a smaller experiment: a lower resolution or fewer channels.";

fn outlook(change: Change) -> String {
    match change {
        Change::Replan(plan) => format!("That would compute the same step with {plan}."),
        Change::ShrinkBatch { batch_size, .. } => format!(
            "That would lower the batch size to {batch_size}, which changes the experiment."
        ),
        Change::DropPenalty => {
            "That would skip the gradient penalty, which changes the experiment.".to_owned()
        }
    }
}

fn remedies_in(change: Change) -> Vec<Remedy> {
    let of_plan = |plan: Plan| {
        plan.chunk
            .map(|_| Split)
            .into_iter()
            .chain((plan.recompute > 0).then_some(Recompute))
            .chain((plan.offload != Offload::Nothing).then_some(Remedy::Offload))
            .chain(plan.tile.map(|_| Remedy::Tile))
    };
    match change {
        Change::Replan(plan) => of_plan(plan).collect(),
        Change::ShrinkBatch { plan, .. } => of_plan(plan).chain([ShrinkBatch]).collect(),
        Change::DropPenalty => vec![DropPenalty],
    }
}

/// Advice for when there is less memory than the system reports, so no figure would help.
fn after_refusal(memory: Memory) -> &'static str {
    match memory {
        Memory::Host => "Close other programs, or give the job more host memory",
        Memory::Device => "Stop other programs on the card, or use another card",
    }
}

fn more_memory(needed: u64, limit: Limit) -> String {
    let megabytes = (needed.max(limit.bytes) as f64 * 1.05 / MIB as f64).ceil();
    match limit.source {
        LimitSource::Flag | LimitSource::Config => {
            format!("Allow more memory, if the machine has it: --memory {megabytes}M")
        }
        LimitSource::HostFlag => {
            format!("Allow more memory, if the machine has it: --host-memory {megabytes}M")
        }
        LimitSource::Slurm => format!("Ask Slurm for more memory: --mem={megabytes}M"),
        LimitSource::Cgroup | LimitSource::JobObject => {
            format!("Give the job or container at least {megabytes} MiB")
        }
        LimitSource::AddressSpace | LimitSource::DataSegment => {
            format!("Raise or remove {}", limit.source)
        }
        LimitSource::FreeMemory => {
            format!("Close other programs, or use a machine with {megabytes} MiB free")
        }
        LimitSource::CommitLimit => format!(
            "Close other programs, or make the paging file at least {} MiB larger: search Windows for \"Adjust the appearance and performance\", then Advanced, Virtual memory",
            megabytes - (limit.bytes / MIB) as f64
        ),
        LimitSource::FreeOnGpu => {
            format!("Stop other programs on the card, or use one with {megabytes} MiB free")
        }
        LimitSource::Kills => format!(
            "Give the job at least {megabytes} MiB. If memory was not why it was killed, remove kills.json from the run folder"
        ),
        LimitSource::ForGpu => {
            format!("Plan for a larger card: --for-gpu {}M", megabytes + (GPU_CONTEXT / MIB) as f64)
        }
        LimitSource::Assumed => format!("Say how much memory there is: --memory {megabytes}M"),
    }
}
