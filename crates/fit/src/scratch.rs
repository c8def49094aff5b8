//! Checks that the scratch disk can hold what a plan offloads, before anything is written to it.

use gantrain_device::{Device, DeviceError};
use gantrain_engine::{GRAPH_BYTES, Offload, Plans};
use gantrain_host::HostMemory;
use gantrain_host::size::Size;

use super::executor::{Executor, Task};
use super::remedy::{Change, Search};

/// The space for offloading so much at once. Freed parts of the file are not always of a size that
/// is needed again.
pub fn scratch_needed(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 8)
}

/// Fails if `bytes` cannot be offloaded at once. `what` is the subject of the message.
pub fn check_scratch(device: &Device, bytes: u64, what: &str) -> Result<(), DeviceError> {
    let needed = scratch_needed(bytes);
    match device.scratch_capacity().zip(device.offload_target()) {
        Some((free, folder)) if needed > free => Err(DeviceError::Scratch(format!(
            "{what} has to offload {} to {folder}, which has {} free. Make room there, set `fit.scratch_dir` to another disk, or allow more memory",
            Size(needed),
            Size(free)
        ))),
        _ => Ok(()),
    }
}

impl Executor {
    /// The most bytes that are offloaded at once in any task so far, the state's included.
    pub fn most_offloaded(&self) -> u64 {
        self.most_offloaded
    }

    /// Plans from another machine, or from a time when the disk had more room, are chosen again.
    pub(super) fn forget_plans_beyond_the_disk(&mut self, task: &Task) {
        let plans = self.plans(task);
        let is_new = !self.checked.iter().any(|own| own.0 == task.stage && own.1 == task.run_mode);
        if self.policy.auto_fit
            && is_new
            && let Err(DeviceError::Scratch(_)) = self.check_offloading(task, &plans)
        {
            self.record
                .passes
                .retain(|own| own.stage != task.stage || !plans.contains_key(&own.name));
        }
    }

    /// The exact plan that would fit if the disk were larger. Only a dry run may take it, in order
    /// to say what a machine needs; for a real run this is the error that says so.
    pub(super) fn plan_for_a_larger_disk(
        &self,
        task: &Task,
        pass: &str,
        ceiling: u64,
    ) -> Result<Option<Change>, DeviceError> {
        let change = self.search(task, pass, ceiling, |search| {
            Search { ignores_disk: true, ..*search }.choose(&self.policy.exact_remedies())
        });
        if let Some(Change::Replan(plan)) = change.filter(|_| !self.device.is_dry_run()) {
            let mut plans = self.plans(task);
            plans.insert(pass.to_owned(), plan);
            let bytes = self.dry_run(task, &plans, task.batch_size).offloaded_peak;
            check_scratch(&self.device, bytes, &format!("at {}, the {pass} pass", task.stage))?;
        }
        Ok(change)
    }

    /// It takes a dry run, so it is done once for each task and its plans.
    pub(super) fn check_offloading(
        &mut self,
        task: &Task,
        plans: &Plans,
    ) -> Result<(), DeviceError> {
        if !plans.values().any(|plan| plan.moves_off_device()) {
            return Ok(());
        }
        let case = (task.stage.to_owned(), task.run_mode, plans.clone());
        if self.checked.contains(&case) {
            return Ok(());
        }
        if self.device.reserve_on_host(GRAPH_BYTES).is_err() {
            // Until it is offloaded, the state may leave no room even for a dry run.
            task.state.set_offloaded(&self.device, Offload::highest(plans))?;
            self.device.reserve_on_host(GRAPH_BYTES)?;
        }
        let bytes = self.dry_run(task, plans, task.batch_size).offloaded_peak;
        self.most_offloaded = self.most_offloaded.max(bytes);
        if !self.device.is_dry_run() {
            check_scratch(&self.device, bytes, &format!("at {}, the plan", task.stage))?;
        }
        self.checked.retain(|(stage, run_mode, _)| (stage, run_mode) != (&case.0, &case.1));
        self.checked.push(case);
        Ok(())
    }
}

#[test]
fn a_disk_that_is_too_small_is_named_with_what_is_needed() {
    use gantrain_host::size::{GIB, MIB};

    let device = Device::for_tests(gantrain_device::Precision::F32);
    assert_eq!(check_scratch(&device, MIB, "it"), Ok(()));
    let message = check_scratch(&device, GIB << 30, "the plan").unwrap_err().to_string();
    let needed = Size((GIB << 30) / 8 * 9);
    let start = format!("the plan has to offload {needed} to {}", device.offload_target().unwrap());
    assert!(message.starts_with(&start) && message.contains("`fit.scratch_dir`"), "{message}");
}

#[test]
fn a_state_that_fills_the_budget_is_offloaded_before_its_plan_is_checked() {
    use gantrain_engine::{Plan, RunMode, State, StateEntry};

    let device = Device::for_tests(gantrain_device::Precision::F32);
    let tensor = device.full([1, 1, 1, 1000], 1.0).unwrap().into();
    let weights = [("pool.A.0".to_owned(), StateEntry { shape: vec![1000], tensor })].into();
    let state = std::rc::Rc::new(State { weights, ..State::default() });
    let (watched, limit) = (state.clone(), device.limit());
    let device = device.on_reserve(move |needed| match watched.offloaded.get() {
        Offload::Nothing if needed > 0 => Err(DeviceError::OutOfMemory { needed, limit }),
        _ => Ok(()),
    });
    let task = Task {
        step: 1,
        stage: "",
        run_mode: RunMode::Sampling,
        batch_size: 1,
        samples: 1,
        memory_only: false,
        accepts_batch: None,
        state: &state,
        work: &|_| Ok(()),
    };
    let plans = [("pass".to_owned(), Plan { offload: Offload::State, ..Plan::default() })].into();
    let mut executor = Executor::fitting(&device, &Default::default());
    assert_eq!(executor.check_offloading(&task, &plans), Ok(()));
}
