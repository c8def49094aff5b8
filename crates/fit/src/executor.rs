//! Attempts work until it fits. What to do after each failure is in `recovery.rs`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::{DINOV2, EVAL, INCEPTION, LPIPS, SAMPLE};
use anyhow::Result;
use gantrain_config::{Fit, Remedy};
use gantrain_device::{self as device, Device, DeviceError};
use gantrain_engine::{Attempt, Offload, Outcome, PENALTY, Plan, Plans, RunMode, State};
use gantrain_host::HostMemory;
use gantrain_host::random::RngKey;

use super::FitFile;
use super::event::{Event, Listener};
use super::leak::{Leak, LeakWatch};
use super::record::Deviation;
use super::recovery::{Next, RetryHistory};
use super::remedy::{Change, Need, Search};
use super::scratch::check_scratch;

/// A plan is reconsidered when the limit is this much above the one that it was chosen for.
const WORTH_RELAXING: f64 = 1.1;

#[derive(Clone)]
pub struct FitPolicy {
    /// Whether plans may change.
    pub auto_fit: bool,
    pub remedies: Vec<Remedy>,
    /// How long to wait for memory that something else has taken.
    pub patience: Duration,
}

impl FitPolicy {
    pub fn new(auto_fit: bool, fit: &Fit, device: &Device) -> Self {
        let is_possible = |remedy: &Remedy| match remedy {
            Remedy::Offload | Remedy::Tile => device.offload_target().is_some(),
            Remedy::Shard => device.rank().count > 1,
            _ => true,
        };
        Self {
            auto_fit,
            remedies: fit.remedies.iter().copied().filter(is_possible).collect(),
            patience: Duration::from_secs(fit.patience_seconds),
        }
    }

    /// The size above which the state should be created, or loaded, already offloaded.
    pub fn room_for_state(&self, record: &FitFile, device: &Device) -> u64 {
        let may_offload =
            record.offloads() || (self.auto_fit && self.remedies.contains(&Remedy::Offload));
        if may_offload { device.limit().bytes / 4 * 3 } else { u64::MAX }
    }
    pub(super) fn exact_remedies(&self) -> Vec<Remedy> {
        self.remedies.iter().copied().filter(|remedy| remedy.is_exact()).collect()
    }
}

/// An update or a sampling, which gives the same result however often it is tried.
pub struct Task<'t> {
    pub step: u64,
    pub stage: &'t str,
    pub run_mode: RunMode,
    pub batch_size: usize,
    /// The actual number of samples, which is below `batch_size` at the end of an epoch.
    pub samples: usize,
    /// Only the memory matters, so long loops are cut short.
    pub memory_only: bool,
    /// The sizes that the batch may shrink to. `None` if it may not.
    pub accepts_batch: Option<&'t dyn Fn(usize) -> bool>,
    pub state: &'t State,
    pub work: &'t dyn Fn(&mut Attempt) -> device::Result<()>,
}

/// What this process has learnt about one pass in one stage.
#[derive(Default)]
pub(super) struct PassHistory {
    /// The run mode of the pass's task, and the limit when it last fitted.
    pub fitted: Option<(RunMode, u64)>,
    pub times_relaxed: u32,
    pub may_relax_from: u64,
}

pub(super) struct DryRun {
    pub peaks: BTreeMap<&'static str, u64>,
    /// The bytes of activations that the task offloads.
    pub offloaded_bytes: u64,
    /// The most bytes that are offloaded at once, with the state's.
    pub offloaded_peak: u64,
    pub has_tiled: bool,
}

pub struct Executor {
    pub(super) device: Device,
    pub(super) policy: FitPolicy,
    pub(super) record: FitFile,
    /// Deviations from a `--fit` file, waiting for their stage.
    pub(super) imported: Vec<Deviation>,
    /// Keyed by stage and pass.
    pub(super) pass_history: BTreeMap<(String, &'static str), PassHistory>,
    /// One for the device's memory, and one for the host's in a GPU run.
    watches: [LeakWatch; 2],
    pub(super) most_offloaded: u64,
    /// The stages and plans that the scratch disk is known to be large enough for.
    pub(super) checked: Vec<(String, RunMode, Plans)>,
}

impl Executor {
    pub fn new(
        device: Device,
        policy: FitPolicy,
        mut record: FitFile,
        imported: Vec<Deviation>,
    ) -> Self {
        device.forget_results();
        record.tf32 = device.uses_tf32();
        record.set_ranks(device.rank().count);
        record.move_to(device.name(), device.threads(), device.limit().bytes);
        Self {
            device,
            policy,
            record,
            imported,
            pass_history: BTreeMap::new(),
            watches: Default::default(),
            most_offloaded: 0,
            checked: Vec::new(),
        }
    }

    /// An executor that starts from the fastest plans, and changes them when memory runs out.
    pub fn fitting(device: &Device, fit: &Fit) -> Self {
        Self::new(device.clone(), FitPolicy::new(true, fit, device), FitFile::default(), Vec::new())
    }

    /// Another executor with the same plans and policy, whose changes do not affect this one.
    pub fn fork(&self, device: Device) -> Self {
        Self::new(device, self.policy.clone(), self.record.clone(), Vec::new())
    }

    /// A fork that takes no inexact remedy, and holds to none.
    pub fn exact_fork(&self) -> Self {
        let mut fork = self.fork(self.device.clone());
        fork.policy.remedies = self.policy.exact_remedies();
        fork.record.deviations.clear();
        fork
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Takes a fork's plans for the stages where it needed no new deviation.
    pub fn adopt_plans(&mut self, fork: &Self) {
        let is_exact = |stage: &str| {
            !fork.record.deviations.iter().any(|deviation| {
                deviation.stage == stage && !self.record.deviations.contains(deviation)
            })
        };
        let found =
            Vec::from_iter(fork.record.passes.iter().filter(|pass| is_exact(&pass.stage)).cloned());
        self.record.replace_passes(found);
        self.record.sharded = fork.record.sharded;
    }

    /// On the leader, takes note of another rank's plans.
    pub fn note_rank(&mut self, rank: usize, record: FitFile) {
        self.record.note_rank(rank, self.device.ranks().host(rank), record);
    }

    pub fn room_for_state(&self) -> u64 {
        self.policy.room_for_state(&self.record, &self.device)
    }

    pub fn record(&self) -> &FitFile {
        &self.record
    }

    /// Call it after each step. It warns when a leak first shows.
    pub fn watch_for_leaks(
        &mut self,
        step: u64,
        is_new_stage: bool,
        state: &State,
        listener: &mut dyn Listener,
    ) -> Result<()> {
        if is_new_stage {
            self.watches = Default::default();
        }
        let known = self.leak().is_some();
        self.watches[0]
            .observe(self.device.occupied().saturating_sub(state.bytes_on_device(&self.device)));
        if self.device.is_on_gpu() {
            self.watches[1].observe(self.device.occupied_on_host());
        }
        match self.leak() {
            Some(Leak { memory, bytes, steps }) if !known => {
                listener.notify(step, Event::Leak { memory, bytes, steps })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn leak(&self) -> Option<Leak> {
        let memories = [self.device.limit().memory, self.device.host_limit().memory];
        self.watches.iter().zip(memories).find_map(|(watch, memory)| watch.verdict(memory))
    }

    /// Forgets the deviations that no committed update has used.
    pub fn forget_deviations_from(&mut self, step: u64) {
        self.record.deviations.retain(|deviation| deviation.step < step);
    }

    /// Attempts the task until it fits. `None` means that the batch has shrunk, and the task must
    /// be made again.
    pub fn run(&mut self, task: &Task, listener: &mut dyn Listener) -> Result<Option<Outcome>> {
        self.relax(task, listener)?;
        self.forget_plans_beyond_the_disk(task);
        let mut history = RetryHistory::default();
        loop {
            let plans = self.plans(task);
            let (pass, computed) = match self.check_offloading(task, &plans) {
                Ok(()) => {
                    let attempt = self.begin(&self.device, task, &plans, task.batch_size);
                    self.complete(task, &plans, attempt.reusing_results())
                }
                Err(device_error) => ("", Err(device_error)),
            };
            let device_error = match computed {
                Ok(outcome) => {
                    self.note_success(task, &plans, &outcome);
                    return Ok(Some(outcome));
                }
                Err(device_error) => device_error,
            };
            self.device.forget_results();
            self.device.ranks().abandon()?;
            let has_failed = device_error != DeviceError::Abandoned;
            let next = match has_failed {
                true => self.recover(task, pass, device_error, &mut history, listener)?,
                false => Next::Retry,
            };
            if self.agree(task, has_failed, next)? == Next::SmallerBatch {
                return Ok(None);
            }
        }
    }

    /// Attempts the task once. Also returns the pass that it had reached.
    pub fn attempt(
        &self,
        task: &Task,
        plans: &Plans,
        jitter: Option<RngKey>,
    ) -> (&'static str, device::Result<Outcome>) {
        self.complete(
            task,
            plans,
            self.begin(&self.device, task, plans, task.batch_size).jittering(jitter),
        )
    }

    fn complete(
        &self,
        task: &Task,
        plans: &Plans,
        mut attempt: Attempt,
    ) -> (&'static str, device::Result<Outcome>) {
        let computed = task
            .state
            .set_offloaded(&self.device, Offload::highest(plans))
            .and_then(|()| (task.work)(&mut attempt));
        (attempt.latest_pass().unwrap_or_default(), computed.and_then(|()| attempt.finish()))
    }

    /// The plans in force. Training ignores those of sampling, so that they do not offload its
    /// state.
    pub fn plans(&self, task: &Task) -> Plans {
        let mut plans = self.record.plans(task.stage);
        plans.retain(|pass, _| {
            task.run_mode == RunMode::Sampling
                || ![SAMPLE, EVAL, INCEPTION, DINOV2, LPIPS].contains(&pass.as_str())
        });
        plans
    }

    /// Whether the task might end in a smaller batch. It then has to be tried before its step
    /// commits anything.
    pub fn may_shrink_batch(&self, task: &Task) -> bool {
        let remedies = &self.policy.remedies;
        let position = remedies.iter().position(|&remedy| remedy == Remedy::ShrinkBatch);
        let Some(position) = position.filter(|_| self.policy.auto_fit) else { return false };
        let limit = self.device.limit().bytes;
        let mut over = self.predict(task).into_iter().filter(|(_, peak)| *peak > limit);
        over.any(|(pass, _)| {
            self.search(task, pass, limit, |search| search.choose(&remedies[..position]).is_none())
        })
    }

    /// Goes back to faster plans when memory has returned.
    fn relax(&mut self, task: &Task, listener: &mut dyn Listener) -> Result<()> {
        let limit = self.device.limit().bytes;
        let is_due = |((stage, pass), pass_history): (&(String, &'static str), &PassHistory)| {
            let ours = stage == task.stage
                && pass_history.fitted.is_some_and(|(run_mode, _)| run_mode == task.run_mode);
            let chosen_for = self.record.pass(stage, pass).filter(|_| ours)?.chosen_for_bytes?;
            (task.step >= pass_history.may_relax_from
                && limit as f64 > WORTH_RELAXING * chosen_for as f64)
                .then_some(*pass)
        };
        let due: Vec<_> =
            self.pass_history.iter().filter(|_| self.policy.auto_fit).filter_map(is_due).collect();
        for pass in due {
            let old = self.record.plan(task.stage, pass);
            // Sharding takes all ranks, and relaxing is this one's own affair.
            let mut remedies = self.policy.exact_remedies();
            remedies.retain(|&remedy| remedy != Remedy::Shard);
            let found = self.search(task, pass, limit, |search| search.choose(&remedies));
            let plan = if let Some(Change::Replan(plan)) = found { plan } else { old };
            self.record.choose(task.stage, pass, task.batch_size, plan, limit);
            if plan != old {
                self.history_of(task.stage, pass).times_relaxed += 1;
                let pass = pass.to_owned();
                let stage = task.stage.to_owned();
                let change = format!("now {plan}");
                listener
                    .notify(task.step, Event::Relax { pass, stage, change, limit_bytes: limit })?;
            }
        }
        Ok(())
    }

    fn note_success(&mut self, task: &Task, plans: &Plans, outcome: &Outcome) {
        let limit = self.device.limit().bytes;
        self.record.limit_bytes = limit;
        for (&pass, &peak) in &outcome.peaks {
            let plan = plans.get(pass).copied().unwrap_or_default();
            self.record.note_fit(task.stage, pass, task.batch_size, plan, peak);
            self.history_of(task.stage, pass).fitted = Some((task.run_mode, limit));
        }
    }

    pub(super) fn history_of(&mut self, stage: &str, pass: &'static str) -> &mut PassHistory {
        self.pass_history.entry((stage.to_owned(), pass)).or_default()
    }

    /// Calls `consult` with a search among the plans for one pass.
    pub(super) fn search<T>(
        &self,
        task: &Task,
        pass: &str,
        ceiling: u64,
        consult: impl FnOnce(&Search) -> T,
    ) -> T {
        let known = RefCell::new(Vec::<((Plan, usize), Need)>::new());
        let need = |plan: Plan, batch_size| {
            if let Some(&(_, need)) = known.borrow().iter().find(|own| own.0 == (plan, batch_size))
            {
                return need;
            }
            let mut plans = self.plans(task);
            plans.insert(pass.to_owned(), plan);
            let DryRun { peaks, offloaded_peak, .. } = self.dry_run(task, &plans, batch_size);
            let need = Need {
                // After a signal a dry run gives no peaks, so nothing fits and the search soon ends.
                peak: peaks.get(pass).copied().unwrap_or(u64::MAX),
                fits_on_disk: check_scratch(&self.device, offloaded_peak, "").is_ok(),
            };
            known.borrow_mut().push(((plan, batch_size), need));
            need
        };
        consult(&Search {
            has_penalty: pass.ends_with(PENALTY) && !self.record.penalty_dropped(task.stage),
            batch_size: task.batch_size,
            rank: self.device.rank(),
            accepts_batch: task.accepts_batch,
            need: &need,
            ceiling,
            ignores_disk: false,
        })
    }

    /// Each pass's peak under the current plans.
    pub(super) fn predict(&self, task: &Task) -> BTreeMap<&'static str, u64> {
        self.dry_run(task, &self.plans(task), task.batch_size).peaks
    }

    pub(super) fn dry_run(&self, task: &Task, plans: &Plans, batch_size: usize) -> DryRun {
        let device = self.device.dry_run();
        let mut attempt = self.begin(&device, task, plans, batch_size);
        let (has_tiled, mut peaks) = match (task.work)(&mut attempt).and_then(|()| attempt.finish())
        {
            Ok(outcome) => (outcome.has_tiled(), outcome.peaks),
            Err(DeviceError::Stopped) => (false, BTreeMap::new()),
            Err(device_error) => unreachable!("only a signal halts a dry run: {device_error}"),
        };
        // The state stays where it is for a dry run, so moving it is counted here.
        let level = Offload::highest(plans);
        let [freed, taken] = task.state.bytes_to_move(&device, level);
        let shards = task.run_mode != RunMode::Sampling
            && level == Offload::Nothing
            && (self.record.sharded || plans.values().any(|plan| plan.shards));
        let of_others = if shards { task.state.bytes_of_others(&device) } else { 0 };
        for peak in peaks.values_mut() {
            *peak = peak.saturating_add(taken).saturating_sub(freed + of_others);
        }
        let of_state = task.state.bytes_offloaded(&device, level);
        DryRun {
            peaks,
            offloaded_bytes: device.offloaded_bytes(),
            offloaded_peak: device.offloaded_peak().saturating_add(of_state),
            has_tiled,
        }
    }

    fn begin<'a>(
        &self,
        device: &'a Device,
        task: &Task<'a>,
        plans: &'a Plans,
        batch_size: usize,
    ) -> Attempt<'a> {
        Attempt::new(device, task.state, plans, task.run_mode, batch_size.min(task.samples))
            .memory_only(task.memory_only)
            .dropping_penalty(self.record.penalty_dropped(task.stage))
    }
}
