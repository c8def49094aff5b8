//! The global allocator: counts live bytes, and recycles large blocks within the budget.
//!
//! It never refuses a request, because a failed allocation aborts the process. The
//! host's budget reads its count and refuses beforehand.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use crate::os;
use crate::spare::{self, Pages};

/// Blocks from this size up are mapped one by one, so freeing them lowers resident memory.
pub const LARGE_BLOCK: usize = 32 << 10;
const ALLOCATOR_HEADER: usize = 32;

// Signed, since a small block may be added to one counter and freed by a thread that uses the
// other.
static LIVE: AtomicI64 = AtomicI64::new(0);
static LIVE_IN_BACKGROUND: AtomicI64 = AtomicI64::new(0);
static HIGHEST: AtomicI64 = AtomicI64::new(0);
static CEILING: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

#[global_allocator]
static METER: Meter = Meter;

/// The memory that an allocation of `bytes` occupies.
pub fn footprint(bytes: usize) -> u64 {
    let with_header = bytes.saturating_add(ALLOCATOR_HEADER);
    if bytes >= LARGE_BLOCK {
        let page = os::page_size();
        (with_header.div_ceil(page) as u64).saturating_mul(page as u64)
    } else {
        with_header as u64
    }
}

/// Whether a block has pages of its own.
fn is_mapped(layout: Layout) -> bool {
    layout.size() >= LARGE_BLOCK && layout.align() <= os::page_size()
}

/// Bytes in use, apart from those of background threads.
pub fn live() -> u64 {
    LIVE.load(Relaxed).max(0) as u64
}

/// Everything the meter knows to be held from the system.
pub fn held() -> u64 {
    (LIVE.load(Relaxed) + LIVE_IN_BACKGROUND.load(Relaxed)).max(0) as u64 + spare::bytes()
}

/// The most that was live since the last call.
pub fn take_highest() -> u64 {
    HIGHEST.swap(LIVE.load(Relaxed), Relaxed).max(0) as u64
}

/// Moves this thread's allocations out of [`live`]. Whoever starts such a thread sets an allowance
/// aside for it, so that what fits does not depend on the thread's timing.
pub fn count_thread_as_background() {
    IN_BACKGROUND.set(true);
}

/// Keeps live and recycled blocks together under `bytes`.
pub fn set_ceiling(bytes: u64) {
    CEILING.store(bytes, Relaxed);
    if spare::bytes() > bytes.saturating_sub(live()) {
        spare::with(|list| list.shrink_to(bytes.saturating_sub(live())));
    }
}

/// How many bytes of freed blocks may be cached. Fresh pages are slow, but caching far past the
/// peak gains nothing.
fn room_for_spares() -> u64 {
    let highest = HIGHEST.load(Relaxed).max(0) as u64;
    let ceiling = CEILING.load(Relaxed).min(highest + highest / 4);
    ceiling.saturating_sub(live())
}

struct Meter;

impl Meter {
    /// # Safety
    /// The size must not be zero.
    unsafe fn allocate(layout: Layout, is_zeroed: bool) -> *mut u8 {
        let bytes = footprint(layout.size());
        let is_background = IN_BACKGROUND.get();
        if is_background {
            LIVE_IN_BACKGROUND.fetch_add(bytes as i64, Relaxed);
        } else {
            let live = LIVE.fetch_add(bytes as i64, Relaxed).wrapping_add(bytes as i64);
            if live > HIGHEST.load(Relaxed) {
                HIGHEST.fetch_max(live, Relaxed);
            }
        }
        let recycled = || spare::with(|list| list.take(bytes as usize, room_for_spares()));
        // SAFETY: the caller guarantees a size above zero. Recycled pages hold the
        // layout, and have no other owner.
        let block = unsafe {
            if !is_mapped(layout) {
                if is_zeroed { System.alloc_zeroed(layout) } else { System.alloc(layout) }
            } else if !is_background && let Some(pages) = recycled() {
                pages.pointer().write_bytes(0, if is_zeroed { layout.size() } else { 0 });
                pages.pointer()
            } else {
                os::map(bytes as usize)
            }
        };
        if block.is_null() {
            Self::discharge(layout);
            os::declare_refusal();
        }
        block
    }

    fn discharge(layout: Layout) {
        let account = if IN_BACKGROUND.get() { &LIVE_IN_BACKGROUND } else { &LIVE };
        account.fetch_sub(footprint(layout.size()) as i64, Relaxed);
    }
}

// SAFETY: a small block is the system allocator's. A large one is whole pages, which are either
// with one caller or in the spare list. The layout says which kind a block is.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees a size above zero.
        unsafe { Self::allocate(layout, false) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees a size above zero.
        unsafe { Self::allocate(layout, true) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        Self::discharge(layout);
        let bytes = footprint(layout.size());
        let pages = Pages { start: block.expose_provenance(), len: bytes as usize };
        // SAFETY: the caller guarantees that the block is ours, has this layout, and is not used again.
        unsafe {
            if !is_mapped(layout) {
                System.dealloc(block, layout)
            } else if IN_BACKGROUND.get() {
                os::unmap(block, pages.len)
            } else {
                spare::with(|list| {
                    list.put(pages);
                    list.shrink_to(room_for_spares())
                })
            }
        }
    }
}
