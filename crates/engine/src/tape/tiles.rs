//! What the tape does to a tensor that is too large to load: it goes through it tile by tile.

use std::ops::Range;

use gantrain_device::{Axis, Dims, RawTensor, Result, SavedTensor, TileSum};

use super::{Slot, Tape, Variable};
use crate::schedule::TileSize;

impl<'a> Tape<'a> {
    pub(crate) fn is_tiled(&self, dims: Dims) -> bool {
        self.tile.is_some_and(|tile| tile.splits(dims))
    }

    /// Whether an activation of this size is offloaded while it waits.
    pub(crate) fn offloads(&self, dims: Dims) -> bool {
        self.offloads_activations || self.is_tiled(dims)
    }

    /// The rows of each tile. A tensor that is not tiled has one.
    pub(crate) fn tiles(&self, dims: Dims) -> impl Iterator<Item = Range<usize>> + use<> {
        let height = dims[2];
        let step = height.div_ceil(self.tile.map_or(1, |tile: TileSize| tile.count(dims)));
        (0..height).step_by(step).map(move |start| start..height.min(start + step))
    }

    /// The tensor whose rows `make` gives. If it is tiled, it is offloaded.
    pub(crate) fn by_tiles(
        &self,
        dims: Dims,
        make: &dyn Fn(Range<usize>) -> Result<RawTensor>,
    ) -> Result<SavedTensor> {
        if !self.is_tiled(dims) {
            return make(0..dims[2]).map(SavedTensor::from);
        }
        let mut sum = TileSum::new(self.device, dims)?;
        self.tiles(dims).try_for_each(|rows| sum.add(self.device, rows.start, &make(rows)?))?;
        sum.finish(self.device)
    }

    pub(crate) fn saved_full(&self, dims: Dims, value: f64) -> Result<SavedTensor> {
        self.by_tiles(dims, &|rows| {
            self.device.full([dims[0], dims[1], rows.len(), dims[3]], value)
        })
    }

    pub(crate) fn scale_saved(&self, x: SavedTensor, factor: f64) -> Result<SavedTensor> {
        let device = self.device;
        if self.is_tiled(x.dims()) {
            return self.by_tiles(x.dims(), &|rows| device.scale(x.rows(device, rows)?, factor));
        }
        let loaded = { x }.load(device)?;
        device.scale(loaded, factor).map(SavedTensor::from)
    }

    /// Takes the slot's gradient so far, so that tiles can be added to it.
    pub(crate) fn open_gradient(&mut self, slot: &Slot, dims: Dims) -> Result<TileSum> {
        let earlier = match self.take_saved_gradient(slot).map(SavedTensor::into_sum) {
            Some(Ok(sum)) => return Ok(sum),
            Some(Err(shared)) => Some(shared),
            None => None,
        };
        let mut sum = TileSum::new(self.device, dims)?;
        earlier.map_or(Ok(()), |earlier| self.add_tiles(&mut sum, &earlier))?;
        Ok(sum)
    }

    pub(super) fn add_tiles(&self, sum: &mut TileSum, term: &SavedTensor) -> Result<()> {
        let device = self.device;
        let mut tiles = self.tiles(term.dims());
        tiles.try_for_each(|rows| sum.add(device, rows.start, &term.rows(device, rows)?))
    }

    /// Like [`Self::reshape`], without loading the tensor or its gradient.
    pub(crate) fn reshape_saved(
        &mut self,
        x: Variable<SavedTensor>,
        dims: Dims,
    ) -> Variable<SavedTensor> {
        let original = x.tensor.dims();
        let slots = x.slot.map(|input| (input, self.new_slot()));
        let slot = slots.as_ref().map(|(_, output)| output.clone());
        if let Some((input, output)) = slots {
            self.push(move |tape| match tape.take_saved_gradient(&output) {
                Some(upstream) => tape.add_saved_gradient(&input, upstream.reshape(original)),
                None => Ok(()),
            });
        }
        Variable { tensor: x.tensor.reshape(dims), slot }
    }

    /// The `wanted` rows of a tile that has the rows `held`.
    pub(crate) fn crop(
        &mut self,
        x: Variable,
        held: &Range<usize>,
        wanted: &Range<usize>,
    ) -> Result<Variable> {
        if held == wanted {
            return Ok(x);
        }
        self.narrow_unrounded(x, Axis::Rows, wanted.start - held.start..wanted.end - held.start)
    }
}
