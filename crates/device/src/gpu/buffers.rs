//! A GPU's buffers, and a cache of freed ones, like PyTorch's caching allocator.
//!
//! cubecl walks every live buffer for each allocation. A step asks for the sizes that the last one
//! freed, so most allocations end here. The cache only fills the gap between what is in use and
//! the most that has been, so it adds nothing to what a plan needs.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use cubecl::prelude::{BufferArg, Client};
use cubecl::server::Handle;

use crate::gpu_memory::{self, SMALL};

/// So many bytes of the smallest buffers may stay in the cache at the peak, also within the slack.
const ALWAYS_KEPT: u64 = 4 << 20;

/// Room for `len` 32-bit elements.
pub struct Buffer {
    pub handle: Handle,
    pub len: usize,
    /// Where the buffer goes when it is dropped, unless burn or an upload allocated it.
    cache: Option<Rc<Cache>>,
}

#[derive(Default)]
pub struct Cache {
    by_len: RefCell<BTreeMap<usize, Vec<Handle>>>,
    bytes: Cell<u64>,
    /// The highest reservation since the cache was last cleared, and how far below it the latest was.
    peak: Cell<u64>,
    room: Cell<u64>,
}

impl Buffer {
    pub fn adopt(handle: Handle, len: usize) -> Rc<Self> {
        Rc::new(Self { handle, len, cache: None })
    }

    pub fn is_large(&self) -> bool {
        self.len > SMALL
    }

    pub fn arg(&self) -> BufferArg {
        // SAFETY: the handle was allocated for `len` elements.
        unsafe { BufferArg::from_raw_parts(self.handle.clone(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // All work is on one stream, so the next user comes after every earlier one.
        if let Some(cache) = &self.cache {
            cache.by_len.borrow_mut().entry(self.len).or_default().push(self.handle.clone());
            cache.bytes.set(cache.bytes.get() + 4 * self.len as u64);
        }
    }
}

impl Cache {
    pub fn allocate(self: &Rc<Self>, client: &Client, len: usize) -> Rc<Buffer> {
        let handle = self.take(len).unwrap_or_else(|| {
            self.trim();
            client.empty(4 * len)
        });
        Rc::new(Buffer { handle, len, cache: Some(self.clone()) })
    }

    /// Notes that the next operation may bring the GPU to `occupied`, without the cache.
    pub fn note_reservation(&self, occupied: u64, limit: u64) {
        self.peak.set(self.peak.get().max(occupied).min(limit));
        self.room.set(gpu_memory::tensors_in(self.peak.get().saturating_sub(occupied)));
    }

    /// Frees what the latest reservation has no room for. Large buffers go first, being few.
    pub fn trim(&self) {
        while self.bytes.get() > self.room.get() + ALWAYS_KEPT {
            let largest = self.by_len.borrow().last_key_value().map(|(&len, _)| len);
            self.take(largest.expect("the cache holds something"));
        }
    }

    pub fn clear(&self) {
        self.by_len.take();
        [&self.bytes, &self.peak, &self.room].into_iter().for_each(|count| count.set(0));
    }

    fn take(&self, len: usize) -> Option<Handle> {
        let mut by_len = self.by_len.borrow_mut();
        let handles = by_len.get_mut(&len)?;
        let handle = handles.pop();
        if handles.is_empty() {
            by_len.remove(&len);
        }
        self.bytes.set(self.bytes.get() - 4 * len as u64);
        handle
    }
}
