//! The operations on the tape that look at other ranks' samples.

use std::ops::Range;

use gantrain_device::{Axis, Dims, RawTensor, Result, SavedTensor};
use gantrain_graph::Param;

use super::{Tape, Variable};

/// Whether a block is recomputed is each rank's own choice, so a second run must not communicate.
#[derive(Default)]
pub(crate) enum SumLog {
    #[default]
    Off,
    Noting(Vec<RawTensor>),
    Replaying(std::vec::IntoIter<RawTensor>),
}

impl Tape<'_> {
    /// The samples that this rank computes.
    pub(crate) fn own_samples(&self) -> Range<usize> {
        self.device.rank().computed(self.batch_size)
    }

    pub(crate) fn has_other_ranks(&self) -> bool {
        self.device.rank().count > 1
    }

    /// The mean over the whole batch, given this rank's samples.
    pub(crate) fn batch_mean(&mut self, x: Variable, dims: Dims) -> Result<Variable> {
        if !self.has_other_ranks() {
            return self.mean_to(x, dims);
        }
        let (original, samples) = (x.dims(), self.batch_size);
        let elements = x.tensor.elements() / self.own_samples().len() * samples;
        let share = dims.iter().product::<usize>() as f64 / elements as f64;
        let sum = self.sum_over_ranks(self.device.sum_to(&x.tensor, dims)?)?;
        self.record_unary(x.slot, self.device.scale(sum, share)?, move |device, upstream| {
            device.expand(&device.scale(device.all_reduce(upstream, samples)?, share)?, original)
        })
    }

    /// Every rank's samples, given this one's.
    pub(crate) fn all_gather(&mut self, x: Variable) -> Result<Variable> {
        let (own, samples) = (self.own_samples(), self.batch_size);
        let [rows, channels, height, width] = x.dims();
        let each = rows / own.len();
        let [before, after] = [own.start * each, (samples - own.end) * each];
        let zeros = self.device.full([before.max(after).max(1), channels, height, width], 0.0)?;
        let parts = [(&zeros, 0..before), (&x.tensor, 0..rows), (&zeros, 0..after)];
        let parts = Vec::from_iter(parts.into_iter().filter(|(_, range)| !range.is_empty()));
        let whole = self.sum_over_ranks(self.device.cat(Axis::Samples, &parts)?)?;
        Ok(self.record_as_it_is(whole, x.slot.is_some(), move |tape, upstream| {
            let total = tape.device.all_reduce(upstream, samples)?;
            let gradient = tape.device.cat(Axis::Samples, &[(&total, before..before + rows)])?;
            x.slot.map_or(Ok(()), |slot| tape.add_gradient(&slot, gradient))
        }))
    }

    /// This rank's samples of a tensor that has the whole batch.
    pub(crate) fn own_part(&mut self, whole: Variable) -> Result<Variable> {
        let (own, each) = (self.own_samples(), whole.dims()[0] / self.batch_size);
        self.narrow_unrounded(whole, Axis::Samples, own.start * each..own.end * each)
    }

    /// Each sample of the batch as a constant, given this rank's.
    pub(crate) fn all_samples(&self, own: Vec<SavedTensor>) -> Result<Vec<SavedTensor>> {
        if !self.has_other_ranks() {
            return Ok(own);
        }
        let (device, first) = (self.device, self.own_samples().start);
        let fetch = |sample: usize| {
            let local = own.get(sample.wrapping_sub(first)).unwrap_or(&own[0]);
            let owner = device.rank().owner(sample, self.batch_size);
            let Some(received) = device.broadcast(&[(owner, local)], false)?.remove(0) else {
                return Ok(local.clone());
            };
            let sample = SavedTensor::from(device.take_in(&received)?);
            if self.offloads(local.dims()) {
                sample.offload(device)?;
            }
            Ok(sample)
        };
        (0..self.batch_size).map(fetch).collect()
    }

    fn sum_over_ranks(&mut self, term: RawTensor) -> Result<RawTensor> {
        if let SumLog::Replaying(noted) = &mut self.sum_log {
            return Ok(noted.next().expect("a block does the same each time"));
        }
        let sum = self.device.all_reduce(term, self.batch_size)?;
        if let SumLog::Noting(noted) = &mut self.sum_log {
            noted.push(sum.clone());
        }
        Ok(sum)
    }

    /// Leaves a node that runs once this use of a weight has given all of its gradient.
    pub(crate) fn watch_use(&mut self, param: &Param) {
        if self.produced.buckets.is_some() && self.trains(param) {
            let (name, samples) = (param.name.clone(), self.mode.samples);
            self.push(move |tape| match &mut tape.produced.buckets {
                Some(buckets) => buckets.count(&name, samples, tape.weight_gradients),
                None => Ok(()),
            });
        }
    }

    pub(crate) fn end_group(&mut self, group: usize) -> Result<()> {
        let buckets = self.produced.buckets.as_mut();
        buckets.map_or(Ok(()), |buckets| buckets.end_group(group, self.weight_gradients))
    }
}
