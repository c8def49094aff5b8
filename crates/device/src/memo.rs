//! Results that a step will need again, kept only in memory that nothing else wants.
//!
//! They are copies, and count against no budget: any operation that needs their room drops them all.
//! So plans and their peaks are the same with and without them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use super::{Axis, Device, RawTensor, Result};

/// Names a result, with all that its bits depend on.
pub type MemoKey = [usize; 3];

#[derive(Default)]
pub(super) struct Memo {
    results: RefCell<BTreeMap<MemoKey, RawTensor>>,
    pub bytes: Cell<u64>,
}

impl Device {
    /// Keeps a copy, if the process then takes no more than half of its limit. A GPU keeps none:
    /// launching the copy would cost its host as much as launching the operation again.
    pub fn remember(&self, key: MemoKey, result: &RawTensor) -> Result<()> {
        let bytes = self.footprint(result.dims());
        let has_room = self.occupied_with(bytes + self.memo.bytes.get()) <= self.limit().bytes / 2;
        if self.is_on_gpu() || self.is_dry_run() || !has_room {
            return Ok(());
        }
        let peak = self.peak.get();
        let copy = self.cat(Axis::Samples, &[(result, 0..result.samples())])?;
        self.peak.set(peak);
        if self.memo.results.borrow_mut().insert(key, copy).is_none() {
            self.memo.bytes.update(|total| total + bytes);
        }
        Ok(())
    }

    /// Takes a result, if it is still there.
    pub fn recall(&self, key: MemoKey) -> Option<RawTensor> {
        let result =
            (!self.is_dry_run()).then(|| self.memo.results.borrow_mut().remove(&key))??;
        self.memo.bytes.update(|total| total - self.footprint(result.dims()));
        Some(result)
    }

    pub fn forget_results(&self) {
        if !self.is_dry_run() {
            self.memo.results.take();
            self.memo.bytes.set(0);
        }
    }
}
