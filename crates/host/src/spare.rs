//! Freed pages that the allocator keeps, since a fresh page costs a fault and has to be zeroed.
//!
//! Where the system allows it, neighbouring ranges are joined and large ones are split, so pages
//! serve tensors of any size.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::os::{self, SPLITS_MAPPINGS};

const SLOTS: usize = 512;

static BYTES: AtomicU64 = AtomicU64::new(0);
static SHARED: Locked =
    Locked { is_locked: AtomicBool::new(false), list: UnsafeCell::new(SpareList::EMPTY) };

/// Whole pages that are mapped, and that only the holder may use.
#[derive(Clone, Copy)]
pub struct Pages {
    pub start: usize,
    pub len: usize,
}

/// The ranges, oldest first.
pub struct SpareList {
    ranges: [Pages; SLOTS],
    count: usize,
    bytes: u64,
}

/// A spin lock, because on some systems `Mutex` allocates.
struct Locked {
    is_locked: AtomicBool,
    list: UnsafeCell<SpareList>,
}

// SAFETY: `list` is reached only through `with`, under the lock, and its pages belong to no thread.
unsafe impl Sync for Locked {}

pub fn bytes() -> u64 {
    BYTES.load(Relaxed)
}

pub fn with<R>(action: impl FnOnce(&mut SpareList) -> R) -> R {
    while SHARED.is_locked.swap(true, Acquire) {
        std::thread::yield_now();
    }
    // SAFETY: this thread holds the lock, so the reference is unique.
    let list = unsafe { &mut *SHARED.list.get() };
    let result = action(list);
    BYTES.store(list.bytes, Relaxed);
    SHARED.is_locked.store(false, Release);
    result
}

impl Pages {
    pub fn pointer(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    fn end(self) -> usize {
        self.start + self.len
    }
}

impl SpareList {
    const EMPTY: Self = Self { ranges: [Pages { start: 0, len: 0 }; SLOTS], count: 0, bytes: 0 };

    /// So many bytes of pages, if that needs fewer fresh ones than a new mapping. It leaves at most
    /// `room` bytes in the list.
    pub fn take(&mut self, len: usize, room: u64) -> Option<Pages> {
        let fits = |&index: &usize| match SPLITS_MAPPINGS {
            true => self.ranges[index].len >= len,
            false => self.ranges[index].len == len,
        };
        // Of equal ranges, the latest is the likeliest to be in the processor's cache.
        let best = (0..self.count).rev().filter(fits).min_by_key(|&index| self.ranges[index].len);
        let pages = match best {
            Some(index) => Some(self.cut(index, len)),
            None if self.bytes > room => self.extend_largest(len),
            None => None,
        };
        self.shrink_to(room);
        pages
    }

    /// # Safety
    /// The pages must have come from [`os::map`] or [`Self::take`], and have no other user.
    pub unsafe fn put(&mut self, mut pages: Pages) {
        let touches = |a: Pages, b: Pages| a.end() == b.start || b.end() == a.start;
        while SPLITS_MAPPINGS
            && let Some(index) = (0..self.count).find(|&index| touches(self.ranges[index], pages))
        {
            let other = self.cut(index, self.ranges[index].len);
            pages = Pages { start: pages.start.min(other.start), len: pages.len + other.len };
        }
        if self.count == SLOTS {
            self.release(0, self.ranges[0].len);
        }
        self.ranges[self.count] = pages;
        self.count += 1;
        self.bytes += pages.len as u64;
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        while self.bytes > bytes {
            if SPLITS_MAPPINGS {
                // Small pieces are the least use.
                let index =
                    (0..self.count).min_by_key(|&index| self.ranges[index].len).unwrap_or(0);
                let excess = ((self.bytes - bytes) as usize).next_multiple_of(os::page_size());
                self.release(index, self.ranges[index].len.min(excess));
            } else {
                self.release(0, self.ranges[0].len);
            }
        }
    }

    /// Pages that would have to be given back anyway become the start of a larger range.
    fn extend_largest(&mut self, len: usize) -> Option<Pages> {
        let index = (0..self.count).max_by_key(|&index| self.ranges[index].len)?;
        let old = self.ranges[index];
        // SAFETY: the list owns these pages, and forgets them if they have moved.
        let start = unsafe { os::extend(old.pointer(), old.len, len) }?;
        self.cut(index, old.len);
        Some(Pages { start: start.expose_provenance(), len })
    }

    fn release(&mut self, index: usize, len: usize) {
        let pages = self.cut(index, len);
        // SAFETY: the list was their only owner. They are a part of a mapping only where that is allowed.
        unsafe { os::unmap(pages.pointer(), pages.len) }
    }

    /// Takes the start of a range out of the list.
    fn cut(&mut self, index: usize, len: usize) -> Pages {
        let Pages { start, len: whole } = self.ranges[index];
        self.ranges[index] = Pages { start: start + len, len: whole - len };
        if len == whole {
            self.ranges.copy_within(index + 1..self.count, index);
            self.count -= 1;
        }
        self.bytes -= len as u64;
        Pages { start, len }
    }
}

#[test]
fn pages_are_never_handed_out_twice_and_the_list_stays_within_its_room() {
    let (key, page) = (crate::random::RngKey::new(4), os::page_size());
    let room = 40 * page as u64;
    let mut list = SpareList::EMPTY;
    let mut held = Vec::<(Pages, u8)>::new();
    let mut recycled = 0;
    for round in 0..3000 {
        let len = page * (1 + key.at(round).below(12) as usize);
        let found = list.take(len, room).inspect(|_| recycled += 1);
        let pages = found.unwrap_or_else(|| Pages { start: os::map(len).expose_provenance(), len });
        assert!(pages.len == len && list.bytes <= room);
        // SAFETY: these pages are mapped, and this test's alone.
        unsafe { pages.pointer().write_bytes(round as u8, len) };
        held.push((pages, round as u8));
        if held.len() > 6 {
            let (pages, mark) = held.swap_remove(key.at(round).at(1).below(7) as usize);
            // SAFETY: as above. They are not used after they have been put back.
            unsafe {
                let bytes = std::slice::from_raw_parts(pages.pointer(), pages.len);
                assert!(bytes.iter().all(|&byte| byte == mark), "round {round}");
                list.put(pages);
            }
        }
    }
    assert!(recycled > if SPLITS_MAPPINGS { 2700 } else { 600 }, "{recycled}");
    list.shrink_to(0);
    assert_eq!(list.count, 0);
}
