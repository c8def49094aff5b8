//! A value for every sample, held as separate chunks so that none pins the rest and each can be parked.

use std::ops::Range;

use gantrain_device::{Dims, Result, SavedTensor};

use super::tape::{DualTensor, Tape, Variable};

/// A value at the border of a region.
pub(super) type SavedDual = DualTensor<SavedTensor>;

#[derive(Clone, Default)]
pub struct ChunkedTensor {
    pub(super) chunks: Vec<SavedDual>,
}

impl ChunkedTensor {
    /// Constants, in order.
    pub fn of(chunks: impl IntoIterator<Item = SavedTensor>) -> Self {
        let constant = |array| DualTensor { primal: Variable { array, slot: None }, tangent: None };
        Self { chunks: chunks.into_iter().map(constant).collect() }
    }

    /// The same values, through which no gradient flows.
    pub fn detached(&self) -> Self {
        Self::of(self.arrays())
    }

    /// Those of its first chunk.
    pub fn dims(&self) -> Dims {
        self.chunks[0].primal.array.dims()
    }

    /// The length of the first axis, over all chunks.
    pub fn rows(&self) -> usize {
        self.arrays().map(|array| array.dims()[0]).sum()
    }

    pub(super) fn arrays(&self) -> impl Iterator<Item = SavedTensor> {
        self.chunks.iter().map(|chunk| chunk.primal.array.clone())
    }

    /// The samples in each chunk, counted from 0.
    pub(super) fn ranges(&self) -> Vec<Range<usize>> {
        let next = |end: &mut usize, array: SavedTensor| {
            Some(std::mem::replace(end, *end + array.dims()[0])..*end)
        };
        self.arrays().scan(0, next).collect()
    }
}

impl Tape<'_> {
    /// Parks the value if the plan says so, and packs it if it can.
    pub(super) fn keep(&self, value: DualTensor) -> Result<SavedDual> {
        value.convert(|array| {
            let stored = SavedTensor::from(array);
            match self.offloads_activations {
                true => stored.offload(self.device)?,
                false => stored.pack(self.device)?,
            }
            Ok(stored)
        })
    }

    pub(super) fn restore(&self, kept: SavedDual) -> Result<DualTensor> {
        kept.convert(|stored| stored.load(self.device))
    }
}

/// `array::try_map`, which is not stable.
pub(super) fn try_map<A, B, const N: usize>(
    items: [A; N],
    change: impl FnMut(A) -> Result<B>,
) -> Result<[B; N]> {
    let mut changed = items.into_iter().map(change).collect::<Result<Vec<_>>>()?.into_iter();
    Ok(std::array::from_fn(|_| changed.next().expect("there is one for each item")))
}
