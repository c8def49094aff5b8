//! Checks that the scratch disk can hold what a plan offloads, before anything is written to it.

use gantrain_device::{Device, DeviceError};
use gantrain_engine::{GRAPH_BYTES, Plans};
use gantrain_host::HostMemory;
use gantrain_host::size::Size;

use super::executor::{Executor, Task};

/// Freed parts of the file are not always of a size that is needed again.
const ONE_PART_UNUSED_IN: u64 = 8;

/// Fails if `bytes` cannot be offloaded at once. `what` is the subject of the message.
pub fn check_scratch(device: &Device, bytes: u64, what: &str) -> Result<(), DeviceError> {
    let needed = bytes.saturating_add(bytes / ONE_PART_UNUSED_IN);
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
        self.device.reserve_on_host(GRAPH_BYTES)?;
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
