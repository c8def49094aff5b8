//! What follows a failed attempt: another try, a wait, a remedy, or an error.

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use anyhow::Result;
use gantrain_config::Remedy;
use gantrain_device::{AutotuneRetries, DeviceError, Limit, LimitSource};
use gantrain_engine::{Offload, Plan, RunMode, State};
use gantrain_host::HostMemory;
use gantrain_host::size::Size;

use super::event::{Cause, Event, Listener};
use super::executor::{Executor, Task};
use super::remedy::Change;
use super::{Deviation, DoesNotFit};

const POLL: Duration = Duration::from_millis(200);
/// Steps before a tightened plan may relax. It doubles each time that relaxing has been undone.
const BACK_OFF: u64 = 4;
const MOST_DOUBLINGS: u32 = 14;
/// How often work that should fit is retried after it runs out of memory.
const MOST_SURPRISES: usize = 2;

/// Work outside any pass, such as loading a batch.
#[derive(Clone, Copy)]
pub struct AuxTask<'c> {
    pub name: &'static str,
    /// Describes the work in an error: "`what` needs at least ...".
    pub what: &'static str,
    pub stage: &'c str,
    pub step: u64,
    /// Giving up would lose training, so a signal does not end its wait for memory.
    pub must_finish: bool,
}

/// The retries that one task has used so far.
#[derive(Default)]
pub(super) struct RetryHistory {
    retries: AutotuneRetries,
    surprises: usize,
    waited: bool,
}

#[derive(PartialEq)]
pub(super) enum Next {
    Retry,
    SmallerBatch,
}

impl Executor {
    /// Runs repeatable work whose memory no plan changes. It fails only if the memory is not there
    /// after cleaning up, and after waiting for any that another process has taken.
    pub fn retry<T>(
        &self,
        aux_task: AuxTask,
        listener: &mut dyn Listener,
        mut work: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let AuxTask { name, what, stage, step, must_finish } = aux_task;
        let mut history = RetryHistory::default();
        self.device.activity().set(name);
        loop {
            let error = match work() {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            let Some(device_error) = error.downcast_ref::<DeviceError>() else { return Err(error) };
            let Some((needed, limit)) = self.clear_up(device_error.clone(), &mut history)? else {
                continue;
            };
            listener.notify(step, Event::out_of_memory(name, stage, needed, limit))?;
            let had_enough = self
                .pass_history
                .values()
                .any(|pass| pass.fitted.is_some_and(|(_, before)| before >= needed));
            if self.device.raise_learnt_limit(limit, needed) {
                continue;
            }
            if needed <= limit.bytes && history.surprises < MOST_SURPRISES {
                history.surprises += 1;
            } else if needed > limit.bytes
                && limit == self.device.limit()
                && had_enough
                && !history.waited
            {
                history.waited = true;
                listener.notify(step, self.wait_event(name, stage))?;
                self.wait_for(needed, must_finish)?;
            } else {
                let detail =
                    if error.chain().count() > 1 { format!(" ({error})") } else { String::new() };
                return Err(DoesNotFit::outside_passes(
                    &format!("at {stage}, {what}{detail}"),
                    needed,
                    limit,
                )
                .into());
            }
        }
    }

    /// Runs work that reads no weights, such as decoding a large picture. If it runs out of memory,
    /// it gets that of the state, where that may be offloaded. The next attempt reloads it.
    pub fn making_room<T>(&self, state: &State, work: &mut dyn FnMut() -> Result<T>) -> Result<T> {
        let error = match work() {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let Some(&DeviceError::OutOfMemory { needed, limit }) = error.downcast_ref() else {
            return Err(error);
        };
        let is_short = limit.memory == self.device.limit().memory && needed > limit.bytes;
        let may_offload = self.room_for_state() < u64::MAX && !self.device.is_dry_run();
        let [freed, _] = state.bytes_to_move(&self.device, Offload::Weights);
        if !(is_short && may_offload && freed > 0) {
            return Err(error);
        }
        state.set_offloaded(&self.device, Offload::Weights)?;
        work()
    }

    pub(super) fn recover(
        &mut self,
        task: &Task,
        latest_pass: &'static str,
        device_error: DeviceError,
        history: &mut RetryHistory,
        listener: &mut dyn Listener,
    ) -> Result<Next> {
        let Some((refused, limit)) = self.clear_up(device_error, history)? else {
            return Ok(Next::Retry);
        };
        let step = task.step;
        let stage = task.stage;
        let has_fitted = self.history_of(stage, latest_pass).fitted.is_some();
        if let Some(leak) = self.leak().filter(|leak| has_fitted && leak.memory == limit.memory) {
            listener.notify(step, Event::out_of_memory(latest_pass, stage, refused, limit))?;
            return Err(leak.into());
        }
        if limit.memory != self.device.limit().memory {
            listener.notify(step, Event::out_of_memory(latest_pass, stage, refused, limit))?;
            if self.device.raise_learnt_limit(limit, refused) {
                return Ok(Next::Retry);
            }
            history.surprises += 1;
            let doing = if self.plans(task).values().any(|plan| plan.moves_off_device()) {
                "offloading from"
            } else {
                "feeding"
            };
            let shortage = || {
                DoesNotFit::outside_passes(
                    &format!("at {stage}, {doing} the {latest_pass} pass"),
                    refused,
                    limit,
                )
            };
            return if history.surprises <= MOST_SURPRISES {
                Ok(Next::Retry)
            } else {
                Err(shortage().into())
            };
        }

        // A GPU reports failures late. If the latest pass should fit, blame the one with the
        // highest peak.
        let peaks = self.predict(task);
        let latest = peaks.get_key_value(latest_pass).filter(|(_, peak)| **peak > limit.bytes);
        let Some((&pass, &predicted)) = latest.or(peaks.iter().max_by_key(|(_, peak)| **peak))
        else {
            return Err(DeviceError::Stopped.into());
        };
        listener.notify(step, Event::out_of_memory(pass, stage, predicted, limit))?;
        let surprising = predicted <= limit.bytes;
        if surprising && history.surprises == 0 {
            history.surprises += 1;
            listener
                .notify(step, Event::Retry { pass: pass.to_owned(), stage: stage.to_owned() })?;
            return Ok(Next::Retry);
        }

        // This search is the slowest, and a plain shortage does not need it.
        let fitted_at = self.history_of(stage, pass).fitted.map(|(_, before)| before);
        let least = LazyCell::new(|| {
            self.search(task, pass, limit.bytes, |search| {
                search.leanest(&self.policy.remedies, task.batch_size).1
            })
        });
        if limit.source == LimitSource::Kills && self.device.raise_learnt_limit(limit, *least) {
            return Ok(Next::Retry);
        }
        // The driver has less than it seemed to, by an unknown amount: aim for half.
        let halved = || self.device.occupied().midpoint(predicted).max(*least).min(predicted - 1);
        let ceiling = if surprising { halved() } else { limit.bytes };
        let change = self
            .search(task, pass, ceiling, |search| {
                self.policy.auto_fit.then(|| search.choose(&self.policy.remedies))
            })
            .flatten();
        if self.device.stop_requested() {
            return Err(DeviceError::Stopped.into());
        }

        if fitted_at.is_some_and(|before| before > limit.bytes)
            && !history.waited
            && !matches!(change, Some(Change::Replan(_)))
        {
            history.waited = true;
            listener.notify(step, self.wait_event(pass, stage))?;
            self.wait_for(if self.policy.auto_fit { *least } else { predicted }, false)?;
            return Ok(Next::Retry);
        }
        let change = match change {
            None if self.policy.auto_fit => self.plan_for_a_larger_disk(task, pass, ceiling)?,
            found => found,
        };
        let Some(change) = change else {
            return Err(self.does_not_fit(task, pass, ceiling, surprising).into());
        };
        let cause = if surprising {
            Cause::Refused
        } else {
            Cause::OutOfMemory { needed: Size(predicted), limit: Size(limit.bytes) }
        };
        self.apply(task, pass, change, ceiling, cause, listener)
    }

    /// Applies the imported deviations of this stage, with a warning. Call it at a step boundary.
    pub fn adopt_deviations(
        &mut self,
        step: u64,
        stage: &str,
        batch_size: usize,
        accepts_batch: &dyn Fn(usize) -> bool,
        listener: &mut dyn Listener,
    ) -> Result<()> {
        let due: Vec<_> =
            self.imported.extract_if(.., |deviation| deviation.stage == stage).collect();
        for imported in due {
            let current = self.record.batch_size(stage, batch_size);
            let deviation = match (imported.remedy, imported.batch_size) {
                (Some(Remedy::ShrinkBatch), Some(size))
                    if (1..current).contains(&size) && accepts_batch(size) =>
                {
                    Deviation::shrunk_batch(step, stage, current, size)
                }
                (Some(Remedy::DropPenalty), _) if !self.record.penalty_dropped(stage) => {
                    Deviation::dropped_penalty(step, stage)
                }
                _ => continue,
            };
            self.deviate(deviation, "", Cause::FitFile, listener)?;
        }
        Ok(())
    }

    /// Recovers the device. After running out of memory, returns the bytes needed and the current
    /// limit. `None` means that autotuning left the result unconfirmed, so the work should be
    /// repeated. Any other failure is returned as an error.
    fn clear_up(
        &self,
        device_error: DeviceError,
        history: &mut RetryHistory,
    ) -> Result<Option<(u64, Limit)>> {
        self.device.recover();
        if matches!(device_error, DeviceError::Unconfirmed(_))
            && history.retries.allow_retry(&self.device)
        {
            return Ok(None);
        }
        // Another plan has other shapes to tune.
        history.retries = AutotuneRetries::default();
        match device_error {
            DeviceError::OutOfMemory { needed, limit }
                if limit.memory == self.device.limit().memory =>
            {
                Ok(Some((needed, self.device.limit())))
            }
            DeviceError::OutOfMemory { needed, limit } => Ok(Some((needed, limit))),
            device_error => Err(device_error.into()),
        }
    }

    fn apply(
        &mut self,
        task: &Task,
        pass: &'static str,
        change: Change,
        ceiling: u64,
        cause: Cause,
        listener: &mut dyn Listener,
    ) -> Result<Next> {
        let Task { step, stage, batch_size, .. } = *task;
        let pass_history = self.history_of(stage, pass);
        pass_history.may_relax_from =
            step + (BACK_OFF << pass_history.times_relaxed.min(MOST_DOUBLINGS));
        match change {
            Change::Replan(plan) => {
                let old = self.record.plan(stage, pass);
                let remedy = match plan {
                    _ if plan.shards => Remedy::Shard,
                    _ if plan.tile.is_some() => Remedy::Tile,
                    _ if plan.offload > old.offload => Remedy::Offload,
                    _ if plan.recompute > old.recompute => Remedy::Recompute,
                    _ => Remedy::Split,
                };
                self.record.choose(stage, pass, batch_size, plan, ceiling);
                let change = self.describe_plan(task, pass, plan);
                let exact = self.record.deviations.is_empty();
                listener.notify(
                    step,
                    Event::Remedy {
                        remedy,
                        pass: pass.to_owned(),
                        stage: stage.to_owned(),
                        change,
                        exact,
                        cause,
                    },
                )?;
            }
            Change::ShrinkBatch { batch_size: smaller, plan } => {
                self.record.choose(stage, pass, smaller, plan, ceiling);
                self.deviate(
                    Deviation::shrunk_batch(step, stage, batch_size, smaller),
                    pass,
                    cause,
                    listener,
                )?;
                return Ok(Next::SmallerBatch);
            }
            Change::DropPenalty => {
                self.deviate(Deviation::dropped_penalty(step, stage), pass, cause, listener)?
            }
        }
        Ok(Next::Retry)
    }

    fn describe_plan(&self, task: &Task, pass: &str, plan: Plan) -> String {
        let forecast = self.dry_run(task, &self.plans(task), task.batch_size);
        let text = format!("now {plan} ({})", Size(forecast.peaks.get(pass).copied().unwrap_or(0)));
        let Some(place) = self.device.offload_target().filter(|_| plan.moves_off_device()) else {
            return text;
        };
        let (state, turn) = match task.run_mode {
            RunMode::Training { .. } => {
                (task.state.bytes_rewritten(&self.device, plan.offload), "step")
            }
            RunMode::Sampling => (0, "preview"),
        };
        format!(
            "{text}, which writes {} to {place} at each {turn}",
            Size(state + forecast.offloaded_bytes)
        )
    }

    fn deviate(
        &mut self,
        deviation: Deviation,
        pass: &str,
        cause: Cause,
        listener: &mut dyn Listener,
    ) -> Result<()> {
        let Deviation { step, stage, remedy, change, .. } = deviation.clone();
        let remedy = remedy.expect("the executor deviates only by remedies");
        self.record.deviations.push(deviation);
        listener.notify(
            step,
            Event::Remedy { remedy, pass: pass.to_owned(), stage, change, exact: false, cause },
        )
    }

    fn wait_event(&self, pass: &str, stage: &str) -> Event {
        Event::Wait {
            pass: pass.to_owned(),
            stage: stage.to_owned(),
            seconds: self.policy.patience.as_secs(),
        }
    }

    fn wait_for(&self, bytes: u64, despite_signals: bool) -> Result<()> {
        let started = Instant::now();
        while self.device.limit().bytes < bytes && started.elapsed() < self.policy.patience {
            if self.device.stop_requested() && !despite_signals {
                return Err(DeviceError::Stopped.into());
            }
            std::thread::sleep(POLL);
            self.device.reconcile();
        }
        Ok(())
    }
}
