//! What the operating system knows about this process's memory. Elsewhere than on Linux the answers
//! are `None`, and only the allocator's count is used.

use std::fs;

use crate::size::{KIB, MIB};

/// Code and constants that a run may yet touch for the first time.
const CODE_STILL_TO_LOAD: u64 = 16 * MIB;
/// A program up to this size counts whole, so that what fits is the same in every process.
const SMALL_PROGRAM: u64 = 48 * MIB;

/// The value in bytes of a `Name: 123 kB` line.
pub fn kilobyte_field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(KIB)
}

/// A field of `/proc/self/status`, in bytes.
pub fn status(name: &str) -> Option<u64> {
    kilobyte_field(&fs::read_to_string("/proc/self/status").ok()?, name)
}

/// Resident memory that no file backs. NVIDIA's driver maps its pinned buffers as shared.
pub fn resident_data() -> Option<u64> {
    let pinned = cfg!(feature = "cuda").then(|| status("RssShmem")).flatten();
    Some(status("RssAnon")? + pinned.unwrap_or(0))
}

/// The most resident memory the process has had.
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

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod heap {
    /// Left alone, glibc raises its mapping threshold and then keeps freed tensors resident, and
    /// reserves 64 MiB of address space for each thread.
    pub fn configure_malloc() {
        // SAFETY: mallopt only sets allocator parameters, under the allocator's own lock.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, crate::meter::LARGE_BLOCK as i32);
            libc::mallopt(libc::M_MMAP_MAX, 1 << 20);
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }

    /// Hands the heap's free pages back to the system.
    pub fn trim_heap() {
        // SAFETY: malloc_trim releases only pages that hold no allocation.
        unsafe { libc::malloc_trim(0) };
    }

    /// With huge pages, a fresh block faults in 2 MiB at a time, and striding across its channels
    /// misses the TLB less.
    pub fn ask_for_huge_pages(block: *mut u8, len: usize) {
        let offset = block.addr() % 4096;
        // SAFETY: this advice changes no contents, and is refused where it does not apply.
        unsafe {
            libc::madvise(block.wrapping_sub(offset).cast(), offset + len, libc::MADV_HUGEPAGE)
        };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod heap {
    pub fn configure_malloc() {}
    pub fn trim_heap() {}
    pub fn ask_for_huge_pages(_: *mut u8, _: usize) {}
}

pub use heap::{ask_for_huge_pages, configure_malloc, trim_heap};
