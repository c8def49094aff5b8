//! Linux: `/proc`, cgroups, rlimits and glibc's heap.

mod cgroup;

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Resource, getrlimit};

use super::Nvidia;
use crate::size::{KIB, MIB};
use crate::system_limits::with_kernel_share;
use crate::{Limit, LimitSource};

pub const HAS_UNIFIED_MEMORY: bool = false;
/// Whether a process may be killed when free memory runs out.
pub const KILLS_WHEN_SHORT: bool = true;
/// Whether the usual file system takes `A` and `a` for the same name.
pub const IGNORES_CASE: bool = false;
pub const MAXRSS_UNIT: u64 = KIB;
pub const NVIDIA: Nvidia = Nvidia {
    driver: "libcuda",
    cudnn: "libcudnn.so.9",
    cublas_lt: "libcublasLt.so.#",
    python: "python3",
    cudnn_packages: &["nvidia/cudnn/lib", "torch/lib"],
    cublas_packages: &["../../cublas/lib", "../../cu#/lib"],
    installed: |_| Vec::new(),
    toolkits: &["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"],
};

/// Code and constants that a run may yet touch for the first time.
const CODE_STILL_TO_LOAD: u64 = 16 * MIB;
/// A program up to this size counts whole, so that what fits is the same in every process.
const SMALL_PROGRAM: u64 = 48 * MIB;
/// Address space for the stacks of threads that start after the limit is read.
const STACKS: u64 = 24 * MIB;
const STACK_PER_CORE: u64 = 2 * MIB;
const HUGE_BLOCK: usize = 4 << 20;

/// What follows `Name:` in a file of `/proc`.
fn field(file: &Path, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.to_owned())
}

fn bytes_in(file: &Path, name: &str) -> Option<u64> {
    field(file, name)?.parse::<u64>().ok()?.checked_mul(KIB)
}

fn status(name: &str) -> Option<u64> {
    bytes_in(Path::new("/proc/self/status"), name)
}

/// The same text for processes that may run on the same cores.
pub fn allowed_cores() -> String {
    field(Path::new("/proc/self/status"), "Cpus_allowed_list").unwrap_or_default()
}

pub fn resident() -> Option<u64> {
    status("VmRSS")
}

/// Resident memory that no file backs. NVIDIA's driver maps its pinned buffers as shared.
pub fn resident_data() -> Option<u64> {
    let pinned = cfg!(feature = "cuda").then(|| status("RssShmem")).flatten();
    Some(status("RssAnon")? + pinned.unwrap_or(0))
}

pub fn peak_resident() -> Option<u64> {
    status("VmHWM")
}

/// An upper bound on the resident pages of the program and its libraries.
pub fn code_allowance() -> Option<u64> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mapped = maps.lines().filter(|line| line.contains('/')).filter_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        u64::from_str_radix(end, 16).ok()?.checked_sub(u64::from_str_radix(start, 16).ok()?)
    });
    match mapped.sum() {
        mapped @ ..=SMALL_PROGRAM => Some(mapped),
        mapped => Some(mapped.min(status("RssFile")? + CODE_STILL_TO_LOAD)),
    }
}

pub fn fixed_limits() -> Vec<Limit> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let kinds = [
        (Resource::As, "VmSize", LimitSource::AddressSpace),
        (Resource::Data, "VmData", LimitSource::DataSegment),
    ];
    let limit = |(resource, field, source)| {
        let soft = getrlimit(resource).current?;
        let not_resident = status(field)?.saturating_sub(resident()?);
        let bytes = soft.saturating_sub(not_resident + STACKS + cores * STACK_PER_CORE);
        Some(with_kernel_share(bytes, source))
    };
    kinds.into_iter().filter_map(limit).collect()
}

/// The limits that change with what other processes hold. This one holds `own`.
pub fn shared_limits(own: u64) -> Vec<Limit> {
    limits_under(Path::new("/"), own)
}

fn limits_under(root: &Path, own: u64) -> Vec<Limit> {
    let free = bytes_in(&root.join("proc/meminfo"), "MemAvailable").map(|bytes| bytes + own);
    let limits = [(cgroup::room(root, own), LimitSource::Cgroup), (free, LimitSource::FreeMemory)];
    let limit = |(bytes, source): (Option<u64>, _)| Some(with_kernel_share(bytes?, source));
    limits.into_iter().filter_map(limit).collect()
}

pub fn kills_for_memory() -> Option<u64> {
    cgroup::kills(Path::new("/"))
}

/// The driver refuses what the card has no room for, so its own figure is all that counts.
pub fn room_on_card(_luid: impl FnOnce() -> Option<[u8; 8]>) -> Option<(i64, LimitSource)> {
    None
}

/// Left alone, glibc raises its mapping threshold and then keeps freed tensors resident, and
/// reserves 64 MiB of address space for each thread. musl does neither.
pub fn configure_malloc() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt only sets allocator parameters, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, crate::meter::LARGE_BLOCK as i32);
        libc::mallopt(libc::M_MMAP_MAX, 1 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Hands the heap's free pages back to the system.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim releases only pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0)
    };
}

pub fn map(len: usize) -> *mut u8 {
    let pages = super::unix::map(len);
    ask_for_huge_pages(pages, len);
    pages
}

/// Makes mapped pages the start of a longer mapping, without copying them, if the system can.
///
/// # Safety
/// The pages must be the caller's alone. If this succeeds, they are at the new address only.
pub unsafe fn extend(pages: *mut u8, len: usize, new_len: usize) -> Option<*mut u8> {
    // SAFETY: the caller vouches for them. A failure leaves them as they were.
    let moved = unsafe { libc::mremap(pages.cast(), len, new_len, libc::MREMAP_MAYMOVE) };
    (moved != libc::MAP_FAILED).then(|| moved.cast()).inspect(|&own| ask_for_huge_pages(own, new_len))
}

/// With huge pages, a fresh block faults in 2 MiB at a time, and striding across its channels
/// misses the TLB less.
fn ask_for_huge_pages(pages: *mut u8, len: usize) {
    if len >= HUGE_BLOCK && !pages.is_null() {
        // SAFETY: this advice changes no contents, and is refused where it does not apply.
        unsafe { libc::madvise(pages.cast(), len, libc::MADV_HUGEPAGE) };
    }
}

pub fn is_in_memory(file: &File) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    rustix::fs::fstatfs(file).is_ok_and(|system| [TMPFS, RAMFS].contains(&(system.f_type as u32)))
}

/// A long run outlives its executable when gantrain is rebuilt.
pub fn program() -> io::Result<PathBuf> {
    let gone = || format!("/proc/{}/exe", std::process::id()).into();
    Ok(std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(gone))
}

/// Ends this process when its parent dies.
pub fn die_with(parent: u32) {
    signal_at_death_of(parent, libc::SIGKILL)
}

fn signal_at_death_of(parent: u32, signal: i32) {
    // SAFETY: these calls take plain numbers, touch no memory of ours, and may follow a fork.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::c_ulong::from(signal.unsigned_abs()));
        // The parent may have died before that took effect.
        if libc::getppid().unsigned_abs() != parent {
            libc::raise(libc::SIGKILL);
        }
    }
}

/// Has an MPI launcher end with this process. In a group of its own, it does not get the
/// terminal's Ctrl-C. `None` where ranks are not supported.
pub fn prepare_launcher() -> Option<fn(&mut Command)> {
    Some(|command| {
        let supervisor = std::process::id();
        // SAFETY: the closure makes only system calls that may follow a fork.
        unsafe {
            command.process_group(0).pre_exec(move || {
                signal_at_death_of(supervisor, libc::SIGTERM);
                Ok(())
            })
        };
    })
}
