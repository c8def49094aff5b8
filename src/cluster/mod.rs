//! Keeps a run going when nobody watches: a supervisor, what it learns from kills, and Slurm.

mod inquest;
mod pulse;
mod signals;
pub mod slurm;
pub mod supervisor;

pub use inquest::{Death, Inquest};
pub use pulse::{Beat, Pulse};
pub use signals::{exit_on_signals, stop_flag};
