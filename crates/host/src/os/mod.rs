//! Everything that differs between operating systems. No other module asks which one it is on.
//!
//! Each system's file offers the items that are listed here. What Linux and macOS share is in `unix`.

cfg_select! {
    target_os = "linux" => {
        mod linux;
        mod unix;
        use linux as system;
        use unix as family;
    }
    target_os = "macos" => {
        mod macos;
        mod unix;
        use macos as system;
        use unix as family;
    }
    windows => {
        mod windows;
        use windows as system;
        use windows as family;
    }
    _ => {
        compile_error!("gantrain runs on Linux, macOS and Windows");
    }
}

pub(crate) use family::{
    SCRATCH_FOLDERS, SPLITS_MAPPINGS, declare_refusal, free_space, open_file, read_at,
    scratch_file, sync_file, sync_folder, unmap, write_at,
};
pub use family::{
    Watch, arguments, declare_ending, describe_crash, exit_at_once, exit_on_signals, host_name,
    is_held_open, limit_file_size, load_library, lock_folder, page_size, quote, run_main,
    signal_launcher, stop_flag,
};
pub use system::{
    HAS_UNIFIED_MEMORY, IGNORES_CASE, KILLS_WHEN_SHORT, NVIDIA, allowed_cores, configure_malloc,
    die_with, peak_resident, prepare_launcher, program, resident, room_on_card,
};
pub(crate) use system::{
    code_allowance, extend, fixed_limits, is_in_memory, map, resident_data, shared_limits,
    trim_heap,
};

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Who asked a run to stop. If several did, the later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stopper {
    /// USR1, Slurm's warning that the time limit is near.
    TimeLimit,
    /// TERM, which may mean a time-out, preemption or a cancellation.
    Scheduler,
    User,
}

/// How a worker's process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    Exited(u8),
    /// A request to stop came before it could handle one.
    Interrupted,
    Killed,
    /// The cgroup's count of OOM kills rose while it ran.
    KilledInCgroup,
    /// SIGABRT, which Rust raises when an allocation fails.
    Aborted,
    /// Windows had no memory to commit.
    Refused,
    /// The signal, or Windows' exception code.
    Crashed(i32),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Finished {
    pub end: End,
    pub peak_resident: u64,
    /// The limit of `ulimit -t`, if the worker has reached it.
    pub exhausted_cpu_seconds: Option<u64>,
}

/// What an MPI launcher is asked to do.
#[derive(Clone, Copy)]
pub enum Request {
    StopRanks,
    Terminate,
    Kill,
}

/// The names and places of NVIDIA's libraries. `#` stands for CUDA's major version.
pub struct Nvidia {
    pub driver: &'static str,
    pub cudnn: &'static str,
    pub cublas_lt: &'static str,
    /// The interpreter whose packages are searched.
    pub python: &'static str,
    /// Folders among those packages.
    pub cudnn_packages: &'static [&'static str],
    /// Folders, from cuDNN's own.
    pub cublas_packages: &'static [&'static str],
    /// Where NVIDIA's installers put cuDNN and cuBLAS for this version of CUDA, if the system's
    /// loader does not look there by itself.
    pub installed: fn(usize) -> Vec<PathBuf>,
    /// Where burn looks for the toolkit, if `CUDA_PATH` is not set.
    pub toolkits: &'static [&'static str],
}
