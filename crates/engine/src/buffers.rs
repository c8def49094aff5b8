//! State that changes without a gradient. New values are staged, and land when the update commits.

use gantrain_device::{Device, RawTensor, Result, SavedTensor};

use super::join::gather;
use super::state::{CARRIED_PREFIX, StateEntry};
use super::tape::{Mode, Slot};
use super::{ChunkedTensor, Param, Pass, RunMode, Variable};

impl<'a> Pass<'a> {
    pub fn device(&self) -> &'a Device {
        self.tape.device
    }

    pub fn is_sampling(&self) -> bool {
        self.tape.role == RunMode::Sampling
    }

    /// The latest value: staged by this attempt, or else committed.
    pub fn read(&self, param: &Param) -> Result<RawTensor> {
        Ok(self.latest(&param.name).array.load(self.device())?.reshape(param.dims))
    }

    pub fn stage(&mut self, buffer: &Param, value: RawTensor) {
        let array = value.reshape(StateEntry::dims_for(&buffer.shape)).into();
        self.produced
            .staged
            .insert(buffer.name.to_string(), StateEntry { shape: buffer.shape.clone(), array });
    }

    /// The buffer keeps a share `decay` of itself, and takes the rest from `factor · value`.
    /// Recomputation, tangent sweeps and sampling advance nothing.
    pub fn advance_mean(
        &mut self,
        buffer: &Param,
        (value, factor): (&Variable, f64),
        decay: f64,
    ) -> Result<()> {
        if !self.tape.mode.repeating && !self.is_sampling() {
            let new = self.device().weighted_sum(
                (&self.read(buffer)?, decay),
                (&value.array, (1.0 - decay) * factor),
            )?;
            self.stage(buffer, new);
        }
        Ok(())
    }

    /// Runs a forward that another update of this step makes too, and that advances buffers there.
    pub fn repeating<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.in_mode(Mode { repeating: true, ..self.tape.mode }, work)
    }

    /// Replaces the gradient that a weight has gathered so far, if it has any.
    pub fn change_gradient(
        &mut self,
        weight: &Param,
        change: impl FnOnce(RawTensor) -> Result<RawTensor>,
    ) -> Result<()> {
        let slot = Slot::Param(weight.name.clone());
        match self.tape.take_gradient(&slot) {
            Some(gradient) => self.tape.add_gradient(&slot, change(gradient)?),
            None => Ok(()),
        }
    }

    /// Hands a whole batch to the later updates of this step. A checkpoint between them holds it.
    pub fn carry(&mut self, name: &str, batch: ChunkedTensor) -> Result<()> {
        let (arrays, held) = (Vec::from_iter(batch.arrays()), batch.ranges());
        for sample in 0..self.batch_size() {
            let array =
                SavedTensor::from(gather(self.device(), &arrays, &held, &(sample..sample + 1))?);
            if self.tape.offloads_activations {
                array.offload(self.device())?;
            }
            self.hold_sample(carried_name(name, sample), array);
        }
        Ok(())
    }

    /// Each sample of what was [carried](Self::carry). A rehearsal of this update, before the
    /// earlier one has run, gets zeros.
    pub fn carried(
        &self,
        name: &str,
        [channels, height, width]: [usize; 3],
    ) -> Result<Vec<SavedTensor>> {
        let sample = |sample| match self.find(&carried_name(name, sample)) {
            Some(carried) => Ok(carried.as_sample()),
            None => self.device().full([1, channels, height, width], 0.0).map(SavedTensor::from),
        };
        (0..self.batch_size()).map(sample).collect()
    }

    /// The latest value of a buffer that holds one sample, of any size.
    pub fn held_sample(&self, name: &str) -> SavedTensor {
        self.latest(name).as_sample()
    }

    /// Puts one sample in such a buffer.
    pub fn hold_sample(&mut self, name: String, sample: SavedTensor) {
        let shape = sample.dims()[1..].to_vec();
        let array = sample.reshape(StateEntry::dims_for(&shape));
        self.produced.staged.insert(name, StateEntry { shape, array });
    }

    fn latest(&self, name: &str) -> &StateEntry {
        self.find(name).unwrap_or_else(|| self.tape.state.entry(name))
    }

    fn find(&self, name: &str) -> Option<&StateEntry> {
        self.produced.staged.get(name).or_else(|| self.tape.state.weights.get(name))
    }
}

fn carried_name(name: &str, sample: usize) -> String {
    format!("{CARRIED_PREFIX}{name}.{sample}")
}

impl StateEntry {
    fn as_sample(&self) -> SavedTensor {
        self.array.clone().reshape([1, self.shape[0], self.shape[1], self.shape[2]])
    }
}
