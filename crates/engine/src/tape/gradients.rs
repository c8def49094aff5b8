//! The gradients that accumulate during backward.

use gantrain_device::{Dims, RawTensor, Result, SavedTensor};

use super::{Slot, Tape, Variable};
use crate::Offload;

impl Tape<'_> {
    pub(crate) fn add_gradient(&mut self, slot: &Slot, gradient: RawTensor) -> Result<()> {
        let total = match self.take_gradient(slot)? {
            Some(earlier) => self.device.add(earlier, &gradient, 1.0)?,
            None => gradient,
        };
        match slot {
            Slot::Param(name) => drop(self.weight_gradients.insert(name.clone(), total.into())),
            Slot::Activation(id) => drop(self.activation_gradients.insert(*id, total)),
        }
        Ok(())
    }

    /// Like [`Self::add_gradient`], but an offloaded gradient stays so if it is the first, or tiled.
    pub(crate) fn add_saved_gradient(&mut self, slot: &Slot, gradient: SavedTensor) -> Result<()> {
        match slot {
            Slot::Activation(id)
                if gradient.on_device().is_none()
                    && !self.activation_gradients.contains_key(id)
                    && !self.offloaded_gradients.contains_key(id) =>
            {
                self.offloaded_gradients.insert(*id, gradient);
                Ok(())
            }
            Slot::Activation(id)
                if gradient.on_device().is_none() && self.is_tiled(gradient.dims()) =>
            {
                let mut sum = self.open_gradient(slot, gradient.dims())?;
                self.add_tiles(&mut sum, &gradient)?;
                self.offloaded_gradients.insert(*id, sum.finish(self.device)?);
                Ok(())
            }
            _ => {
                let loaded = { gradient }.load(self.device)?;
                self.add_gradient(slot, loaded)
            }
        }
    }

    /// Lets `add` work on the gradient so far, or on zeros, which saves a tensor for the new term.
    pub(crate) fn add_to_gradient(
        &mut self,
        slot: &Slot,
        dims: Dims,
        add: impl FnOnce(RawTensor) -> Result<RawTensor>,
    ) -> Result<()> {
        let total = self.take_gradient(slot)?.map_or_else(|| self.device.full(dims, 0.0), Ok)?;
        self.add_gradient(slot, add(total)?)
    }

    pub(crate) fn take_gradient(&mut self, slot: &Slot) -> Result<Option<RawTensor>> {
        self.take_saved_gradient(slot).map(|saved| saved.load(self.device)).transpose()
    }

    pub(crate) fn take_saved_gradient(&mut self, slot: &Slot) -> Option<SavedTensor> {
        match slot {
            Slot::Param(name) => self.weight_gradients.remove(name),
            Slot::Activation(id) => match self.activation_gradients.remove(id) {
                Some(gradient) => Some(gradient.into()),
                None => self.offloaded_gradients.remove(id),
            },
        }
    }

    /// Offloads the gradients that wait for their turn, as far as the plan says so.
    pub(crate) fn offload_gradients(&mut self) -> Result<()> {
        let (all, tile) = (self.offloads_activations, self.tile);
        let is_due = |_: &_, gradient: &mut RawTensor| {
            all || tile.is_some_and(|tile| tile.splits(gradient.dims()))
        };
        for (id, gradient) in self.activation_gradients.extract_if(is_due) {
            let gradient = SavedTensor::from(gradient);
            gradient.offload(self.device)?;
            self.offloaded_gradients.insert(id, gradient);
        }
        if self.state_offload == Offload::Weights {
            self.weight_gradients.values().try_for_each(|own| own.offload(self.device))?;
        }
        Ok(())
    }

    /// Adds `weight` times the sum of `var`'s elements, and times the loss scale, to what is being
    /// differentiated.
    pub(crate) fn seed(&mut self, var: &Variable<SavedTensor>, weight: f64) -> Result<()> {
        let weight = weight * self.produced.loss_factor();
        match &var.slot {
            Some(slot) => {
                self.add_saved_gradient(slot, self.saved_full(var.tensor.dims(), weight)?)
            }
            None => Ok(()),
        }
    }
}
