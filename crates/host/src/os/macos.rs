//! macOS: available memory, and the footprint that Activity Monitor shows.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::Nvidia;
pub use super::unix::map;
use crate::system_limits::with_kernel_share;
use crate::{Limit, LimitSource};

/// An integrated GPU's buffers are part of the process's footprint.
pub const HAS_UNIFIED_MEMORY: bool = true;
pub const KILLS_WHEN_SHORT: bool = true;
pub const IGNORES_CASE: bool = true;
pub const MAXRSS_UNIT: u64 = 1;
/// NVIDIA has no CUDA 12 for macOS, so none of these is found.
pub const NVIDIA: Nvidia = Nvidia {
    driver: "libcuda",
    cudnn: "libcudnn.9.dylib",
    cublas_lt: "libcublasLt.#.dylib",
    python: "python3",
    cudnn_packages: &[],
    cublas_packages: &[],
    installed: |_| Vec::new(),
    toolkits: &[],
};

fn usage() -> Option<libc::rusage_info_v4> {
    // SAFETY: all zeros is a valid record, and the call fills in one of the version that is named.
    unsafe {
        let mut usage: libc::rusage_info_v4 = std::mem::zeroed();
        let id = std::process::id().cast_signed();
        let status = libc::proc_pid_rusage(id, libc::RUSAGE_INFO_V4, (&raw mut usage).cast());
        (status == 0).then_some(usage)
    }
}

/// The footprint. Unlike the resident size, it does not fall when pages are compressed.
pub fn resident() -> Option<u64> {
    Some(usage()?.ri_phys_footprint)
}

pub use resident as resident_data;

pub fn peak_resident() -> Option<u64> {
    Some(usage()?.ri_lifetime_max_phys_footprint)
}

/// Code is no part of the footprint.
pub fn code_allowance() -> Option<u64> {
    None
}

/// macOS enforces no rlimit on memory.
pub fn fixed_limits() -> Vec<Limit> {
    Vec::new()
}

pub fn shared_limits(own: u64) -> Vec<Limit> {
    let mut system = sysinfo::System::new();
    system.refresh_memory_specifics(sysinfo::MemoryRefreshKind::nothing().with_ram());
    let available = system.total_memory().saturating_sub(system.used_memory());
    vec![with_kernel_share(available + own, LimitSource::FreeMemory)]
}

/// The system kills with SIGKILL when memory is short, and keeps no count of that.
pub fn kills_for_memory() -> Option<u64> {
    None
}

pub fn room_on_card(_luid: impl FnOnce() -> Option<[u8; 8]>) -> Option<(i64, LimitSource)> {
    None
}

pub fn allowed_cores() -> String {
    String::new()
}

/// Large blocks bypass malloc, which would keep them after they are freed.
pub fn configure_malloc() {}

pub fn trim_heap() {}

/// # Safety
/// None is needed: this system cannot move pages.
pub unsafe fn extend(_pages: *mut u8, _len: usize, _new_len: usize) -> Option<*mut u8> {
    None
}

pub fn is_in_memory(_: &File) -> bool {
    false
}

pub fn program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// An orphan gets a new parent.
pub fn die_with(parent: u32) {
    let _ = std::thread::Builder::new().stack_size(1 << 16).spawn(move || {
        while std::os::unix::process::parent_id() == parent {
            std::thread::sleep(Duration::from_millis(50));
        }
        super::exit_at_once(1)
    });
}

pub fn prepare_launcher() -> Option<fn(&mut Command)> {
    None
}
