//! A tensor for the whole batch, held as separate chunks so that each can be freed or offloaded.

use std::ops::Range;

use gantrain_device::{Device, Result, SavedTensor};

use crate::tape::{DualTensor, Slot, Tape, Variable, gather};

/// A value that is waiting for its next use, on the device or off it.
pub type SavedDual = DualTensor<SavedTensor>;

#[derive(Clone, Default)]
pub struct ChunkedTensor {
    pub chunks: Vec<SavedDual>,
    /// The tensor has no batch axis, and its first chunk serves for all.
    pub is_shared: bool,
}

impl SavedDual {
    pub fn of(tensor: SavedTensor) -> Self {
        Self { primal: Variable { tensor, slot: None }, tangent: None }
    }

    /// The same value, through which no gradient flows.
    pub fn detached(self) -> Self {
        Self::of(self.primal.tensor)
    }

    pub fn load(self, device: &Device) -> Result<DualTensor> {
        self.convert(|saved| saved.load(device))
    }
}

impl DualTensor {
    pub fn save(self) -> SavedDual {
        let save = |Variable { tensor, slot }: Variable| Variable { tensor: tensor.into(), slot };
        SavedDual { primal: save(self.primal), tangent: self.tangent.map(save) }
    }
}

impl ChunkedTensor {
    pub fn of(chunks: Vec<SavedDual>) -> Self {
        Self { chunks, is_shared: false }
    }

    pub fn slots(&mut self) -> impl Iterator<Item = &mut Option<Slot>> {
        self.chunks.iter_mut().flat_map(DualTensor::slots)
    }

    /// The rows in each chunk, counted from 0.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        let next = |end: &mut usize, chunk: &SavedDual| {
            Some(std::mem::replace(end, *end + chunk.primal.tensor.dims()[0])..*end)
        };
        self.chunks.iter().scan(0, next).collect()
    }

    /// Gathers these rows, whichever chunks hold them.
    pub fn rows(&self, wanted: &Range<usize>, tape: &Tape) -> Result<SavedTensor> {
        // Only the last chunk may be shorter than the first.
        let rows = |chunk: &SavedDual| chunk.primal.tensor.dims()[0];
        let size = rows(&self.chunks[0]);
        let (tensors, ranges): (Vec<_>, Vec<_>) = (wanted.start / size..wanted.end.div_ceil(size))
            .map(|at| (&self.chunks[at], at * size))
            .map(|(chunk, start)| (chunk.primal.tensor.clone(), start..start + rows(chunk)))
            .unzip();
        let device = tape.device;
        let [_, channels, height, width] = tensors[0].dims();
        let dims = [wanted.len(), channels, height, width];
        if !tape.is_tiled(dims) {
            return gather(device, &tensors, &ranges, wanted).map(SavedTensor::from);
        } else if ranges[0] == *wanted {
            return Ok(tensors[0].clone());
        }
        tape.by_tiles(dims, &|rows| {
            let tile =
                |whole: &SavedTensor| whole.rows(device, rows.clone()).map(SavedTensor::from);
            gather(device, &tensors.iter().map(tile).collect::<Result<Vec<_>>>()?, &ranges, wanted)
        })
    }
}

impl Tape<'_> {
    /// Offloads the value if the plan says so, or else packs it to 16 bits if that loses nothing.
    pub(crate) fn shrink(&self, value: &SavedDual) -> Result<()> {
        let mut parts = [&value.primal].into_iter().chain(&value.tangent);
        parts.try_for_each(|part| match self.offloads(part.tensor.dims()) {
            true => part.tensor.offload(self.device),
            false => part.tensor.pack(self.device),
        })
    }
}
