//! Windows' memory. An allocation is charged when it is made, touched or not, against the commit
//! limit (RAM plus the paging file) and against a Job Object's limits. Past one of them it fails.

use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use windows_sys::Wdk::Graphics::Direct3D::*;
use windows_sys::Win32::Foundation::{HANDLE, LUID};
use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::Memory::*;
use windows_sys::Win32::System::ProcessStatus::*;
use windows_sys::Win32::System::SystemInformation::*;
use windows_sys::Win32::System::Threading::*;

use crate::size::MIB;
use crate::system_limits::with_kernel_share;
use crate::{Limit, LimitSource};

const MOST_IN_JOB: usize = 256;

/// The allocator asks for every large block, so the answer is kept.
pub fn page_size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    if SIZE.load(Relaxed) == 0 {
        let mut system = SYSTEM_INFO::default();
        // SAFETY: the call only fills in a live local.
        unsafe { GetSystemInfo(&raw mut system) };
        SIZE.store(system.dwPageSize as usize, Relaxed);
    }
    SIZE.load(Relaxed)
}

fn counters(process: HANDLE) -> Option<PROCESS_MEMORY_COUNTERS> {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    let size = size_of_val(&counters) as u32;
    // SAFETY: the call only fills in a live local of that size.
    (unsafe { GetProcessMemoryInfo(process, &raw mut counters, size) } != 0).then_some(counters)
}

fn own_counters() -> Option<PROCESS_MEMORY_COUNTERS> {
    // SAFETY: this only returns a constant.
    counters(unsafe { GetCurrentProcess() })
}

/// Private memory that is in RAM, or a little more. The working set also has code, and the commit
/// charge also has what is on a card.
pub fn resident() -> Option<u64> {
    own_counters().map(|own| own.WorkingSetSize.min(own.PagefileUsage) as u64)
}

pub use resident as resident_data;

pub(super) fn peak_of(process: HANDLE) -> Option<u64> {
    counters(process).map(|own| own.PeakWorkingSetSize.min(own.PeakPagefileUsage) as u64)
}

pub fn peak_resident() -> Option<u64> {
    // SAFETY: this only returns a constant.
    peak_of(unsafe { GetCurrentProcess() })
}

pub fn code_allowance() -> Option<u64> {
    None
}

pub fn fixed_limits() -> Vec<Limit> {
    Vec::new()
}

fn system_memory() -> Option<MEMORYSTATUSEX> {
    let size = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: size, ..Default::default() };
    // SAFETY: the call only fills in a live local of that size.
    (unsafe { GlobalMemoryStatusEx(&raw mut status) } != 0).then_some(status)
}

/// # Safety
/// `T` must be the record of this class.
unsafe fn of_own_job<T: Default>(class: JOBOBJECTINFOCLASS) -> Option<T> {
    let mut record = T::default();
    let (into, size) = ((&raw mut record).cast(), size_of::<T>() as u32);
    // SAFETY: the caller vouches for the type. A null handle means this process's job.
    (unsafe { QueryInformationJobObject(null_mut(), class, into, size, null_mut()) } != 0)
        .then_some(record)
}

/// What the processes of this one's job have committed, which Windows does not add up for us.
fn committed_in_job() -> u64 {
    #[repr(C)]
    struct Members([u32; 2], [usize; MOST_IN_JOB]);
    impl Default for Members {
        fn default() -> Self {
            Self([0; 2], [0; MOST_IN_JOB])
        }
    }
    let committed = |&id: &usize| {
        // SAFETY: the result is null, or a new handle that nothing else owns.
        let process = unsafe {
            let process = OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, 0, id as u32);
            OwnedHandle::try_from(HandleOrNull::from_raw_handle(process)).ok()?
        };
        Some(counters(process.as_raw_handle())?.PagefileUsage as u64)
    };
    // SAFETY: this is JOBOBJECT_BASIC_PROCESS_ID_LIST, with room for its list.
    let Members([_, listed], ids) =
        unsafe { of_own_job(JobObjectBasicProcessIdList) }.unwrap_or_default();
    ids.iter().take(listed as usize).filter_map(committed).sum()
}

/// How much more this process may commit in its Job Object.
fn room_in_job() -> Option<u64> {
    // SAFETY: that is the class's record.
    let job: JOBOBJECT_EXTENDED_LIMIT_INFORMATION =
        unsafe { of_own_job(JobObjectExtendedLimitInformation) }?;
    let has = |flag| job.BasicLimitInformation.LimitFlags & flag != 0;
    let own = own_counters()?.PagefileUsage as u64;
    let of_process = has(JOB_OBJECT_LIMIT_PROCESS_MEMORY)
        .then(|| (job.ProcessMemoryLimit as u64).saturating_sub(own));
    let of_all = has(JOB_OBJECT_LIMIT_JOB_MEMORY)
        .then(|| (job.JobMemoryLimit as u64).saturating_sub(committed_in_job().max(own)));
    of_process.into_iter().chain(of_all).min()
}

/// A job's limit on one process also lowers what the system reports, so it is named first.
fn room_to_commit() -> impl Iterator<Item = (u64, LimitSource)> {
    let in_job = room_in_job();
    let in_system = system_memory().map(|system| system.ullAvailPageFile);
    let in_system = in_system.filter(|&room| in_job.is_none_or(|in_job| room + MIB < in_job));
    let in_job = in_job.map(|room| (room, LimitSource::JobObject));
    in_job.into_iter().chain(in_system.map(|room| (room, LimitSource::CommitLimit)))
}

pub fn shared_limits(own: u64) -> Vec<Limit> {
    let free = system_memory().map(|system| (system.ullAvailPhys, LimitSource::FreeMemory));
    let rooms = free.into_iter().chain(room_to_commit());
    rooms.map(|(room, source)| with_kernel_share(room + own, source)).collect()
}

/// How much more this process may put on a card, which is negative once it is over its budget.
///
/// Past that budget Windows moves buffers to system memory, and NVIDIA's driver allocates there,
/// so nothing fails and everything crawls. A card's buffers are also committed, in case of that.
/// `None` for a card that Windows does not manage, in TCC mode.
pub fn room_on_card(luid: impl FnOnce() -> Option<[u8; 8]>) -> Option<(i64, LimitSource)> {
    let luid = u64::from_le_bytes(luid()?);
    let luid = LUID { LowPart: luid as u32, HighPart: (luid >> 32) as i32 };
    let mut adapter = D3DKMT_OPENADAPTERFROMLUID { AdapterLuid: luid, hAdapter: 0 };
    // SAFETY: each call only reads or fills in a live local.
    let memory = unsafe {
        (D3DKMTOpenAdapterFromLuid(&raw mut adapter) == 0).then_some(())?;
        let mut memory = D3DKMT_QUERYVIDEOMEMORYINFO {
            hAdapter: adapter.hAdapter,
            MemorySegmentGroup: D3DKMT_MEMORY_SEGMENT_GROUP_LOCAL,
            ..Default::default()
        };
        let status = D3DKMTQueryVideoMemoryInfo(&raw mut memory);
        D3DKMTCloseAdapter(&D3DKMT_CLOSEADAPTER { hAdapter: adapter.hAdapter });
        (status == 0).then_some(memory)?
    };
    let in_budget = (memory.Budget as i64 - memory.CurrentUsage as i64, LimitSource::FreeOnGpu);
    let to_commit = room_to_commit().map(|(room, source)| (room as i64, source));
    to_commit.chain([in_budget]).min_by_key(|(room, _)| *room)
}

/// Large blocks bypass the heap, which would keep them committed after they are freed.
pub fn configure_malloc() {}

pub fn trim_heap() {
    // SAFETY: this only merges and decommits the heap's free blocks, under its lock.
    unsafe { HeapCompact(GetProcessHeap(), 0) };
}

/// Whether a part of a mapping can be given back, and so used, by itself.
pub const SPLITS_MAPPINGS: bool = false;

/// Fresh pages of zeros, or null.
pub fn map(len: usize) -> *mut u8 {
    // SAFETY: a new mapping, at a place that the system chooses, touches no other.
    unsafe { VirtualAlloc(null(), len, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE).cast() }
}

/// # Safety
/// These must be all the pages of one [`map`], and nothing may use them again.
pub unsafe fn unmap(pages: *mut u8, _len: usize) {
    // SAFETY: the caller vouches for them.
    unsafe { VirtualFree(pages.cast(), 0, MEM_RELEASE) };
}

/// # Safety
/// None is needed: this system cannot move pages.
pub unsafe fn extend(_pages: *mut u8, _len: usize, _new_len: usize) -> Option<*mut u8> {
    None
}
