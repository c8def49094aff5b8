//! Keeps an unattended run going: the supervisor, crash analysis and Slurm.

mod crash_analysis;
mod heartbeat;
#[cfg(target_os = "linux")]
mod launcher;
mod signals;
pub mod slurm;
pub mod supervisor;
#[cfg(target_os = "linux")]
mod worker;

pub use crash_analysis::{CrashAnalysis, WorkerExit};
pub use heartbeat::{Heartbeat, WorkerStatus};
pub use signals::{exit_on_signals, stop_flag, survive_file_size_limit};
