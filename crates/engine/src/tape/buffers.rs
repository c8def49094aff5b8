//! What a pass produces besides gradients: losses, and new values of buffers, which are staged
//! until the update commits.

use gantrain_device::{RawTensor, Result, SavedTensor};
use gantrain_graph::Param;

use super::{Tape, Variable};
use crate::StateEntry;

impl Tape<'_> {
    /// Adds `factor · weight` times the batch mean of `losses`, one for each sample of the chunk, to
    /// what the update minimizes. It is logged without `weight`.
    pub fn minimize(
        &mut self,
        name: &'static str,
        losses: &Variable,
        factor: f64,
        weight: f64,
    ) -> Result<()> {
        let device = self.device;
        let share = factor / self.batch_size as f64;
        let seeded = Variable { tensor: losses.tensor.clone().into(), slot: losses.slot.clone() };
        self.seed(&seeded, factor * weight / self.batch_size as f64)?;
        let sum = device.sum(&losses.tensor)?;
        let total = match self.produced.losses.get(name) {
            Some(total) => device.weighted_sum((total, 1.0), (&sum, share))?,
            None => device.scale(sum, share)?,
        };
        self.produced.losses.insert(name, total);
        Ok(())
    }

    /// Copies the elements to the host, and passes them to `visit` in order.
    pub fn to_host(&self, x: &Variable, visit: &mut dyn FnMut(f64)) -> Result<()> {
        self.saved_to_host(&x.tensor.clone().into(), visit)
    }

    pub(crate) fn saved_to_host(&self, x: &SavedTensor, visit: &mut dyn FnMut(f64)) -> Result<()> {
        let device = self.device;
        if !self.is_tiled(x.dims()) {
            return device.fetch_one(&x.load(device)?).map(|values| values.for_each(visit));
        }
        let [samples, channels, height, width] = x.dims();
        let x = x.clone().reshape([1, 1, samples * channels * height, width]);
        self.tiles(x.dims()).try_for_each(|rows| {
            device.fetch_one(&x.rows(device, rows)?).map(|values| values.for_each(&mut *visit))
        })
    }

    /// A buffer's latest value: staged by this attempt, or else committed.
    pub(crate) fn latest(&self, name: &str) -> Option<&StateEntry> {
        self.produced.staged.get(name).or_else(|| self.state.weights.get(name))
    }

    pub(crate) fn read(&self, buffer: &Param) -> Result<RawTensor> {
        match self.produced.staged.get(&*buffer.name) {
            Some(staged) => Ok(staged.tensor.load(self.device)?.reshape(buffer.dims)),
            None => Ok(self.param(buffer)?.tensor),
        }
    }

    pub(crate) fn set_buffer(&mut self, name: &str, shape: &[usize], value: SavedTensor) {
        let tensor = value.reshape(StateEntry::dims_for(shape));
        self.produced.staged.insert(name.to_owned(), StateEntry { shape: shape.to_vec(), tensor });
    }
}
