//! Reserving host memory, and the error that a refusal gives.

use std::fs::File;

use serde::{Deserialize, Serialize};

use crate::Limit;
use crate::size::Size;

/// Why a computation ended early. It has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    #[error("out of {} memory: needs at least {}, and the limit is {limit}", limit.memory, Size(*needed))]
    OutOfMemory { needed: u64, limit: Limit },
    #[error("stopped by a signal")]
    Stopped,
    /// Something failed on the GPU, but perhaps only a kernel that autotune was trying.
    #[error("the device keeps reporting a failure that is not about memory: {0}")]
    Unconfirmed(String),
    #[error("the device failed, and not for lack of memory: {0}")]
    Fault(String),
    #[error("the device can no longer be used by this process: {0}")]
    Poisoned(String),
    #[error("{0}")]
    Scratch(String),
    /// Another rank's attempt has failed, so all of them try again.
    #[error("another rank could not finish its part")]
    Abandoned,
    /// A rank has come to an error, which ends all of them.
    #[error("{1}")]
    RankEnded(Ending, String),
}

/// The kinds of error that have an exit code of their own. A later one outweighs an earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Stopped,
    DoesNotFit,
    BadInput,
    Failed,
    Poisoned,
}

/// The host's budget, for code that allocates and does not compute.
pub trait HostMemory {
    /// Checks that `bytes` more may be allocated.
    fn reserve_on_host(&self, bytes: u64) -> Result<(), DeviceError>;

    /// Takes `bytes` out of the budget for good, as the allowance of background threads.
    fn set_aside(&self, bytes: u64) -> Result<(), DeviceError>;

    fn host_limit(&self) -> Limit;

    fn room_on_host(&self) -> u64;

    fn threads(&self) -> usize;

    fn stop_requested(&self) -> bool;

    /// An anonymous file on the scratch disk, if there is one.
    fn temporary_file(&self) -> Option<File>;
}
